//! Starting users' processes on this member, and leaving nothing of them. Ranks and tasks share it.

mod attributes;
mod display;
pub(crate) mod environment;
mod executor;
mod invocation;
pub(crate) mod limits;
pub(crate) mod oom;
pub(crate) mod parent;
mod parents;
mod pipes;
pub(crate) mod process_tree;
mod scratch;
mod setup;
mod spawn;

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
pub(crate) use attributes::AttributeList;
pub(crate) use display::{ErrorTail, LineWriter};
pub(crate) use environment::Environment;
pub(crate) use executor::{Event, Executor};
pub(crate) use invocation::Invocation;
use mesh_core::job::Attribute;
use meshd_client::control::Stock;
pub(crate) use parents::TaskEnd;
pub(crate) use pipes::{Pieces, Pipes, Stream};
pub(crate) use process_tree::Session;
use rustix::fs::Access;
pub(crate) use scratch::Scratch;
pub(crate) use spawn::{EXTRA_FD, Start};

/// How long what a process left running may go on writing, as a `tee` behind it does.
pub(crate) const LINGER: Duration = Duration::from_secs(1);

/// While this file is there, the member takes no new work. It outlasts the reboot that often follows.
pub(crate) fn drain_mark(stock: &Stock) -> PathBuf {
    Path::new(&stock.state_dir).join("drained")
}

/// The launcher of a task's ranks dies of this when a member is lost. Any exit code could be a rank's.
pub(crate) const MEMBER_LOST: nix::sys::signal::Signal = nix::sys::signal::Signal::SIGPWR;

/// The working directory. A relative one is in `root`, the copy that `--sync` made.
pub(crate) fn directory<'a>(
    root: Option<&OsStr>,
    attributes: impl Iterator<Item = Attribute<'a>>,
) -> Result<PathBuf> {
    let named = attributes.filter_map(|attribute| match attribute {
        Attribute::Directory(path) if !path.is_empty() => Some(OsStr::from_bytes(path)),
        _ => None,
    });
    let directory = PathBuf::from_iter(root.into_iter().chain(named.last()));
    ensure!(
        directory.is_dir(),
        "the directory {directory:?} is not there; make it, or give --cwd or --sync"
    );
    Ok(directory)
}

/// As a shell finds it, and like `mpirun` in the working directory last.
pub(crate) fn find_program(
    name: &[u8],
    environment: &Environment,
    directory: &Path,
) -> Result<CString> {
    let name = OsStr::from_bytes(name);
    let search = environment.get("PATH").unwrap_or(b"/usr/local/bin:/usr/bin:/bin");
    let search = if name.as_bytes().contains(&b'/') { &[] } else { search };
    let places = search.split(|&byte| byte == b':').chain([&[][..]]);
    let paths = places.map(|place| directory.join(OsStr::from_bytes(place)).join(name));
    let mut files = paths.filter(|path| path.is_file());
    let may_run = |path: &PathBuf| rustix::fs::access(path, Access::EXEC_OK).is_ok();
    let first = files.next().with_context(|| match search {
        [] => {
            format!("there is no program {:?}; put it there, or give --sync", directory.join(name))
        }
        _ => format!("{name:?} is not on the PATH; install it there, or give its path"),
    })?;
    let Some(path) = [first.clone()].into_iter().chain(files).find(may_run) else {
        bail!("{first:?} is not executable; chmod +x it, or name its interpreter first")
    };
    Ok(CString::new(path.into_os_string().into_vec())?)
}

/// `word` with each `{NAME}` that `value` knows replaced. What comes in is not looked at again.
pub(crate) fn fill_in<V: AsRef<[u8]>>(word: &[u8], value: impl Fn(&[u8]) -> Option<V>) -> Vec<u8> {
    let mut pieces = word.split(|&byte| byte == b'{');
    let mut filled = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let close = piece.iter().position(|&byte| byte == b'}');
        match close.and_then(|close| Some((value(&piece[..close])?, &piece[close + 1..]))) {
            Some((value, rest)) => filled.extend(value.as_ref().iter().chain(rest)),
            None => filled.extend(b"{".iter().chain(piece)),
        }
    }
    filled
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_names_are_filled_in_and_only_once() {
        let value = |name: &[u8]| (name == b"a").then_some("{a}$(x)");
        let filled = fill_in(br#"{"k": {a}} {b} {a {a}"#, value);
        assert_eq!(filled, br#"{"k": {a}$(x)} {b} {a {a}$(x)"#);
    }
}
