//! The flags that say where a rank or a task runs, and with what.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::builder::{OsStringValueParser, TypedValueParser};
use mesh_core::Capabilities;
use mesh_core::job::{Attribute, Edit, Owner, Scope};
use meshd_base::run_dir;
use meshd_client::control::{Daemon, Daemons};

use super::{jobs, wrong_call};
use crate::after::Prerequisite;
use crate::exec::{AttributeList, environment, limits};
use crate::files::kept::Kept;
use crate::files::listing::Selection;

const YEAR: Duration = Duration::from_secs(366 * 86_400);

#[derive(clap::Args)]
pub(super) struct ExecFlags {
    /// Pass NAME on, or set NAME=VALUE. NAME^=DIR prepends to a search path, and NAME+=DIR appends
    #[arg(short = 'x', value_name = "NAME[=VALUE]", value_parser = assignment())]
    variables: Vec<Assignment>,
    /// GPUs for each process, which may be 0 [default: 1, where a member has any]
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,
    /// Take only GPUs with this much memory, such as 40GB
    #[arg(long, value_name = "SIZE")]
    gpu_mem: Option<ByteSize>,
    /// The working directory on the members [default: this one]
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Run in a copy of this directory as it is now, less what .gitignore names
    #[arg(long, value_name = "DIR")]
    sync: Option<PathBuf>,
    /// Copy what this matches too, though .gitignore names it. It is written as a line of that file
    #[arg(long, value_name = "PATTERN", requires = "sync")]
    include: Vec<String>,
    /// Save this directory on two members as it is written, and restore it for each new attempt
    #[arg(long, value_name = "DIR")]
    keep: Vec<PathBuf>,
    /// Start once that has succeeded, with what it has kept, and fail if it fails
    #[arg(long, value_name = "JOB|BATCH")]
    after: Vec<String>,
    /// How long a member may be silent before what runs on it is given up
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = grace)]
    pub grace: Duration,
}

#[derive(Clone)]
pub(super) struct Assignment {
    edit: Edit,
    name: Vec<u8>,
    value: Option<Vec<u8>>,
}

pub(super) fn assignment() -> impl TypedValueParser<Value = Assignment> {
    OsStringValueParser::new().try_map(|text| {
        let mut halves = text.as_bytes().splitn(2, |&byte| byte == b'=');
        let (name, value) = (halves.next().unwrap_or_default(), halves.next());
        let (edit, name) = match (name, value) {
            ([name @ .., b'^'], Some(_)) => (Edit::Prepend, name),
            ([name @ .., b'+'], Some(_)) => (Edit::Append, name),
            _ => (Edit::Set, name),
        };
        ensure!(!name.is_empty(), "start it with the variable's name");
        Ok(Assignment { edit, name: name.into(), value: value.map(Vec::from) })
    })
}

pub(super) fn assign(all: &[Assignment], owner: Owner, to: &mut AttributeList) -> Result<()> {
    for Assignment { edit, name, value } in all {
        let own = || std::env::var_os(OsString::from_vec(name.clone())).map(OsString::into_vec);
        let value = value.clone().or_else(own).ok_or_else(|| {
            let name = String::from_utf8_lossy(name);
            wrong_call(format!(
                "-x names {name}, which is not set here; export it, or write {name}=VALUE"
            ))
        })?;
        to.add(owner, Scope::Sent, Attribute::Variable(*edit, name, &value));
    }
    Ok(())
}

pub(super) fn time(text: &str) -> Result<Duration> {
    let time = humantime::parse_duration(text).ok().context("write it like 30s or 2h")?;
    ensure!(time <= YEAR, "choose a year at most");
    Ok(time)
}

fn grace(text: &str) -> Result<Duration> {
    Some(time(text)?).filter(|time| time.as_millis() >= 100).context("choose 100ms or more")
}

/// As the shell spells it, since a link may lead somewhere else on each machine.
fn working_directory() -> Result<PathBuf> {
    let real = std::env::current_dir().context("change to a directory that still exists")?;
    let is_here = |path: &PathBuf| {
        path.is_absolute() && real.metadata().is_ok_and(|it| run_dir::is_at(&it, path))
    };
    Ok(std::env::var_os("PWD").map(PathBuf::from).filter(is_here).unwrap_or(real))
}

impl ExecFlags {
    /// Each process's GPUs, and their least memory.
    pub(super) fn gpus(&self) -> Result<(Option<u32>, u64)> {
        match (self.gpus, self.gpu_mem) {
            (Some(0), Some(_)) => Err(wrong_call("--gpu-mem needs a GPU; leave out --gpus 0")),
            (_, Some(ByteSize(1..1024))) => Err(wrong_call("give --gpu-mem a unit, as in 40GB")),
            (gpus, Some(memory)) => Ok((gpus.or(Some(1)), memory.0)),
            (gpus, None) => Ok((gpus, 0)),
        }
    }

    /// The values that are passed on as they are, each with its flag.
    pub(super) fn verbatim(&self) -> Vec<(&'static str, &[u8])> {
        let values = self.variables.iter().filter_map(|it| Some(("-x", it.value.as_deref()?)));
        values.chain(self.cwd.iter().map(|path| ("--cwd", path.as_os_str().as_bytes()))).collect()
    }

    /// Whether the caller has `name`, and has not passed it on with `-x`. A rank or a task has many such
    /// from mesh itself.
    pub(super) fn drops(&self, name: &str) -> bool {
        let is_nested = std::env::var_os("MESH_MEMBER").is_some();
        std::env::var_os(name).is_some()
            && !is_nested
            && self.variables.iter().all(|it| it.name != name.as_bytes())
    }

    /// A warning if the caller has chosen GPUs that the member has not.
    pub(super) fn unused_gpu_choice(&self, daemons: &Daemons) -> Option<String> {
        const NAME: &str = "CUDA_VISIBLE_DEVICES";
        let chosen = std::env::var(NAME).ok().filter(|_| self.drops(NAME))?;
        let stock = daemons.ask(Daemon::stock).ok()?;
        let gets_none = stock.gpus.is_empty() || self.gpus == Some(0);
        let is_so = stock.visible_devices.as_ref() == Some(&chosen)
            || gets_none && ["", "-1"].contains(&&*chosen);
        (!is_so).then(|| format!(
            "{NAME}={chosen} is not passed on, since each member lends its own GPUs; give --gpus N, \
             or --gpus 0 -x {NAME} to take those"
        ))
    }

    pub(super) fn prerequisites(&self, daemons: &Daemons) -> Result<Vec<Prerequisite>> {
        if !self.after.is_empty() {
            let status = daemons.status()?;
            let is_able = status.members[status.id].has(Capabilities::ADOPTION);
            ensure!(is_able, "this member's daemon is too old for --after; upgrade it");
        }
        self.after.iter().map(|name| jobs::find_work(daemons, name).context("--after")).collect()
    }

    pub(super) fn kept(&self) -> Result<Kept> {
        Kept::new(&self.keep).map_err(wrong_call)
    }

    /// Returns what to copy, with none of mesh's own directories named yet.
    pub(super) fn describe(&self, to: &mut AttributeList) -> Result<Option<Selection>> {
        for (name, value) in environment::portable() {
            let inherited = Attribute::Variable(Edit::Inherit, name.as_bytes(), value.as_bytes());
            to.add(Owner::Job, Scope::Sent, inherited);
        }
        for limit in limits::attributes() {
            to.add(Owner::Job, Scope::Sent, limit);
        }
        assign(&self.variables, Owner::Job, to)?;
        let root = self.sync.as_deref().map(|path| {
            let root = path.canonicalize().ok().filter(|root| root.is_dir());
            root.ok_or_else(|| {
                wrong_call(format!("--sync names {path:?}, which is no directory here; give one"))
            })
        });
        let root = root.transpose()?;
        let directory = self.directory(root.as_deref())?;
        to.add(Owner::Job, Scope::Sent, Attribute::Directory(directory.as_os_str().as_bytes()));
        to.add(Owner::Job, Scope::Local, Attribute::Grace(self.grace));
        Ok(root.map(|root| Selection { root, includes: self.include.clone(), own: Vec::new() }))
    }

    /// It is relative if it is in the copy of `root`.
    fn directory(&self, root: Option<&Path>) -> Result<PathBuf> {
        let directory = match &self.cwd {
            Some(path) if path.is_absolute() => path.clone(),
            Some(path) => std::path::absolute(working_directory()?.join(path))?,
            None => working_directory()?,
        };
        let Some(root) = root else { return Ok(directory) };
        let inside =
            directory.canonicalize().ok().and_then(|it| Some(it.strip_prefix(root).ok()?.into()));
        Ok(inside.unwrap_or(if self.cwd.is_some() { directory } else { PathBuf::new() }))
    }
}
