//! Warnings for what was typed, and will not have the effect that it seems to.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use meshd_base::hosts::Host;
use meshd_client::control::Status;

use crate::queue::recipe::{Tasks, around_escapes};

/// What a job's arguments may hold.
const OF_JOBS: [&str; 4] = ["node_rank", "nnodes", "master_addr", "master_port"];
/// A name with one of these in it is meant for a rank's number or the like.
const LIKE_THOSE: [&str; 5] = ["rank", "node", "master", "world", "host"];
/// GNU parallel's.
const FOREIGN: [&str; 6] = [".", "/", "//", "/.", "#", "%"];

/// The names between braces in `word`. After a `$` they are the shell's.
fn names(word: &[u8]) -> Vec<String> {
    let pieces = around_escapes(word).map(String::from_utf8_lossy);
    let in_piece = |piece: &str| -> Vec<String> {
        let is_plain = |name: &&str| {
            name.chars().all(|it| it.is_ascii_alphanumeric() || "_-./#%".contains(it))
        };
        let name = |(at, _)| {
            let name = piece[at + 1..].split_once('}').map(|(name, _)| name).filter(is_plain)?;
            Some(name.to_owned()).filter(|_| name.is_empty() || !piece[..at].ends_with('$'))
        };
        piece.match_indices('{').filter_map(name).collect()
    };
    pieces.flat_map(|piece| in_piece(&piece)).collect()
}

fn names_in(words: &[OsString]) -> Vec<String> {
    let mut all: Vec<_> = words.iter().flat_map(|word| names(word.as_bytes())).collect();
    all.sort();
    all.dedup();
    all
}

/// `flags` are the values in which nothing is filled in, each with its flag.
fn in_flags(flags: &[(&str, &[u8])], is_placeholder: impl Fn(&str) -> bool) -> Vec<String> {
    let line = |&(flag, value): &(&str, &[u8])| {
        let name = names(value).into_iter().find(|name| is_placeholder(name))?;
        let remedy = if flag == "-x" {
            format!("; start the command with `env NAME={{{name}}}`")
        } else {
            String::new()
        };
        Some(format!(
            "{{{name}}} stays as it is in {flag}, since only the command is filled in{remedy}"
        ))
    };
    flags.iter().filter_map(line).collect()
}

pub(super) fn of_job(command: &[OsString], flags: &[(&str, &[u8])]) -> Vec<String> {
    let is_alike = |name: &str| LIKE_THOSE.iter().any(|it| name.to_lowercase().contains(it));
    let unknown =
        names_in(command).into_iter().filter(|it| is_alike(it) && !OF_JOBS.contains(&&**it));
    let line = |name| {
        format!(
            "{{{name}}} stays as it is; a job has {{{}}}, and variables such as RANK",
            OF_JOBS.join("}, {")
        )
    };
    unknown.map(line).chain(in_flags(flags, is_alike)).collect()
}

/// `tasks` is `None` for a batch of one. An app's command may use what the batch's does not.
pub(super) fn of_batch(
    tasks: Option<&Tasks>,
    command: &[OsString],
    flags: &[(&str, &[u8])],
    has_app: bool,
) -> Vec<String> {
    let axes: Vec<_> = match tasks {
        Some(Tasks::Grid(axes)) => axes.iter().map(|(name, _)| name.as_str()).collect(),
        _ => Vec::new(),
    };
    let used = names_in(command);
    let is_used = |name: &str, variable: &str| {
        let mentions = |word: &OsString| word.to_string_lossy().contains(variable);
        has_app || used.iter().any(|it| it == name) || command.iter().any(mentions)
    };
    let mut lines =
        in_flags(flags, |name| tasks.is_some() && name.is_empty() || axes.contains(&name));
    let unused: Vec<_> =
        axes.iter().filter(|name| !is_used(name, &format!("MESH_GRID_{name}"))).collect();
    lines.extend(unused.iter().map(|name| {
        format!("the command has no {{{name}}}, so only MESH_GRID_{name} has that value")
    }));
    let is_uniform = tasks.is_some() && axes.is_empty() && !is_used("", "MESH_TASK");
    if is_uniform && tasks == Some(&Tasks::Lines) {
        lines.push("the command has no {}, so only MESH_TASK has each task's line".into());
    }
    for name in used.iter().filter(|name| !axes.contains(&name.as_str())) {
        let is_foreign = tasks.is_some() && FOREIGN.contains(&name.as_str());
        if name.is_empty() && tasks.is_none() {
            lines.push("{} becomes 1, the number of the one task; write {{}} to pass {} on".into());
        } else if !name.is_empty()
            && (is_foreign || is_uniform || !axes.is_empty() && name.parse::<u32>().is_err())
        {
            let known: String = axes.iter().map(|name| format!(" {{{name}}}")).collect();
            lines.push(format!("{{{name}}} stays as it is; this batch fills in {{}}{known}"));
        }
    }
    lines
}

/// What a job's own host list says of things that only the fleet's roster decides.
pub(super) fn of_hosts(hosts: &[Host], status: &Status) -> Vec<String> {
    let has_other_network = |host: &&Host| {
        let members = status.named(host).unwrap_or_default();
        host.fast.is_some() && members.iter().any(|member| member.fast != host.fast)
    };
    let network = hosts.iter().find(has_other_network).map(|host| {
        format!("the fast= or ifhn= of {host} has no effect on a job; give it in the hostfile of `mesh up`")
    });
    let me = std::env::var("USER").ok();
    let user = hosts.iter().find(|host| host.user.is_some() && host.user != me).map(|host| {
        format!("the user of {host} has no effect on a job, whose ranks run as their daemon's user")
    });
    network.into_iter().chain(user).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Vec<OsString> {
        text.split(' ').map(Into::into).collect()
    }

    #[test]
    fn each_placeholder_that_has_no_effect_gets_a_line_and_no_other_does() {
        let (grid, array) = (Tasks::Grid(vec![("seed".into(), vec![])]), Tasks::Array(vec![]));
        for (tasks, command, value, expected) in [
            (Some(&grid), r#"run {"seed":{seed}} ${HOME} a{3}"#, "", &[][..]),
            (Some(&grid), "run $MESH_GRID_seed", "", &[]),
            (Some(&grid), "run {sead}", "", &["no {seed}", "{sead} stays"]),
            (Some(&grid), "run", "{seed}", &["{seed} stays as it is in -x", "no {seed}"]),
            (Some(&Tasks::Lines), "run", "", &["no {}"]),
            (Some(&Tasks::Lines), "awk {print} {} {.}.out", "", &["{.} stays"]),
            (Some(&array), "run", "", &[]),
            (Some(&array), "run {i}", "{}", &["{} stays as it is in -x", "{i} stays"]),
            (None, "find -exec echo {} ;", "{}", &["write {{}}"]),
            (None, "find -exec echo {{}} ;", "", &[]),
        ] {
            let lines = of_batch(tasks, &words(command), &[("-x", value.as_bytes())], false);
            let is_so = lines.len() == expected.len()
                && lines.iter().zip(expected).all(|(line, it)| line.contains(it));
            assert!(is_so, "{command}: {lines:?}");
        }
        let lines =
            of_job(&words("awk {print} {nnodes} out-{rank} ${RANK}"), &[("--cwd", b"{node_rank}")]);
        assert!(
            matches!(&lines[..], [a, b] if a.starts_with("{rank}") && b.contains("--cwd")),
            "{lines:?}"
        );
    }
}
