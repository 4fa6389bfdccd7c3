//! The flags of `mpirun` and `torchrun`, for users who give them to `mesh run`.

use std::ffi::OsString;

/// Their flags, less the dashes, and what to write instead.
const OURS: [(&[&str], &str); 14] = [
    (&["np", "c", "n", "ntasks"], "write -n RANKS"),
    (&["H", "host", "hosts"], "write --hosts LIST"),
    (&["hostfile", "machinefile", "f"], "write --hostfile FILE"),
    (&["ppn", "npernode", "N", "nproc-per-node", "ntasks-per-node"], "write --per-node RANKS"),
    (&["genv", "env"], "write -x NAME=VALUE"),
    (
        &["genvall", "envall", "allow-run-as-root", "standalone"],
        "leave it out, as it is the default",
    ),
    (&["m", "module"], "start the command with `python -m`"),
    (&["wdir", "wd"], "write --cwd DIR"),
    (&["tag-output", "prepend-rank", "l"], "write --tag"),
    (&["bind-to"], "write --bind core or --bind none"),
    (&["mca"], "write -x OMPI_MCA_NAME=VALUE"),
    (&["max-restarts"], "write --restarts N"),
    (&["nnodes"], "write --hosts LIST, or -n with --per-node"),
    (
        &["master-addr", "master-port", "node-rank", "rdzv-endpoint", "rdzv-backend", "rdzv-id"],
        "leave it out, since mesh chooses that",
    ),
];

/// What is wrong with the first flag that `command` does not have, if that is a known spelling or one of
/// ours with a dash too few. The parser would take `-hostfile` for `-h`, and print help.
pub(super) fn check(
    command: &clap::Command,
    words: impl Iterator<Item = OsString>,
) -> Option<String> {
    let mut words = words.map(|word| word.to_string_lossy().into_owned());
    let (mut command, mut flags) = (command.clone(), Vec::new());
    command.build();
    while let Some(word) = words.next().filter(|word| word != "--") {
        flags.extend(command.get_arguments().cloned());
        if !word.starts_with('-') {
            // What follows a job's program is the program's.
            command = command.find_subcommand(&word)?.clone();
            continue;
        }
        let typed = word.split('=').next()?;
        let name = typed.trim_start_matches('-');
        let long = flags.iter().find(|flag| flag.get_long() == Some(name));
        let short =
            flags.iter().find(|flag| flag.get_short().is_some_and(|it| typed == format!("-{it}")));
        if let Some(flag) = long.filter(|_| typed.starts_with("--")).or(short) {
            if flag.get_action().takes_values() && typed == word {
                words.next();
            }
            continue;
        }
        let is_it = |(names, _): &&(&[&str], _)| names.contains(&&*name.replace('_', "-"));
        match OURS.iter().find(is_it).filter(|_| command.get_name() == "run") {
            Some((_, ours)) => return Some(format!("{typed} is not a flag of `mesh run`; {ours}")),
            None if long.is_some() => return Some(format!("{typed} lacks a dash; write --{name}")),
            None if typed.starts_with("-h") || typed.starts_with("-V") => {
                return Some(format!("there is no flag {typed}; see --help"));
            }
            None => {}
        }
    }
    None
}
