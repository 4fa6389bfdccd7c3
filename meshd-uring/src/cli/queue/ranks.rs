//! The process of a task with several ranks. It is `mesh run`, with the batch's flags.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, bail};
use mesh_core::MemberSet;

use crate::cli::fleet::Target;
use crate::cli::run;
use crate::queue::agent::template::Launch;

pub(in crate::cli) fn main() -> Result<()> {
    let words: Vec<_> = env::args_os().skip(1).collect();
    let [launch, command @ ..] = &words[..] else { bail!("only an agent starts this") };
    let Launch { daemon_dir, ranks, mut variables } = serde_json::from_slice(launch.as_bytes())?;
    let mut flags = vec![OsString::from("--stdin=none")];
    let mut add = |flag: &str, value: &dyn AsRef<OsStr>| {
        flags.push([flag.as_ref(), value.as_ref()].join("=".as_ref()))
    };
    add("--np", &ranks.count.to_string());
    add("--grace", &humantime::format_duration(ranks.grace).to_string());
    ranks.gpus.iter().for_each(|gpus| add("--gpus", &gpus.to_string()));
    if ranks.gpu_memory > 0 {
        add("--gpu-mem", &ranks.gpu_memory.to_string());
    }
    if let Some(on) = ranks.on {
        let members: Vec<_> = MemberSet::from_bits(on).iter().map(|it| it.to_string()).collect();
        add("--hosts", &members.join(","));
        add("--min-nodes", &"1");
    }
    if let Some(root) = env::var_os("MESH_SYNC") {
        add("--sync", &root);
        add("--include", &"**");
    } else {
        ranks.after.iter().for_each(|it| add("--after", &it.id));
    }
    ranks.kept.directories().iter().for_each(|directory| add("--keep", directory));
    let is_tasks = |name: &OsString| {
        ["MESH_BATCH", "MESH_TASK", "MESH_ATTEMPT"].iter().any(|it| name == it)
            || name.as_bytes().starts_with(b"MESH_GRID_")
    };
    variables.extend(env::vars_os().map(|(name, _)| name).filter(is_tasks));
    variables.iter().for_each(|name| add("-x", name));

    let words = flags.into_iter().chain(["--".into()]).chain(command.iter().cloned());
    let mut arguments = run::Arguments::parse(words)?;
    arguments.is_of_task = true;
    run::main(&Target { dir: daemon_dir.into(), local: None }, &arguments)
}
