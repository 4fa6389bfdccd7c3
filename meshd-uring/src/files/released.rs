//! Copying a directory as the first release does, for its members and its commands.
//!
//! It has no hashes and no snapshots. It writes into the first tree of a place, and keeps a list of
//! what it last sent.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use meshd_client::control::call::Call;
use meshd_client::control::frame;
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::beneath::Beneath;
use super::directory::{Directory, There};
use super::manifest::{self, Entry, FileInfo, Hash, Manifest};
use super::trees::{self, FILES, LOCK, Place};
use super::walk::{Found, open_file, unless_gone};
use crate::supervise::retry_briefly;

/// In a place: what was last sent.
const LIST: &str = "list";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Kind {
    Directory,
    Link(OsString),
    File { len: u64, modified: SystemTime, mode: u32 },
}

impl From<&manifest::Kind> for Kind {
    fn from(kind: &manifest::Kind) -> Self {
        match kind {
            manifest::Kind::Directory { .. } => Self::Directory,
            manifest::Kind::Link(target) => Self::Link(target.clone()),
            manifest::Kind::File(file) => {
                Self::File { len: file.len, modified: file.modified_at(), mode: file.mode.into() }
            }
        }
    }
}

impl Kind {
    /// `None` for a socket, a device or a pipe.
    fn of(path: &Path) -> io::Result<Option<Self>> {
        let found = Found::new(path.as_os_str(), &rustix::fs::lstat(path)?, || Ok(path.into()))?;
        Ok(found.map(|found| (&found.entry.kind).into()))
    }
}

fn listed(Entry { path, kind }: &Entry) -> (OsString, Kind) {
    (path.clone(), kind.into())
}

/// Brings the copy of this name up to date. The entries follow it, and after the reply comes a bit
/// for each, set for the files that are wanted.
#[derive(Serialize, Deserialize)]
pub(crate) struct UpdateCopy(pub String);
impl_call!(UpdateCopy as "Sync" => ());

/// Removes from the copy of this name all that is still as it was sent. The reply is where the rest
/// stays, if programs wrote anything there.
#[derive(Serialize, Deserialize)]
pub(crate) struct RemoveCopy(pub String);
impl_call!(RemoveCopy as "Unsync" => Option<OsString>);

/// The wanted files, raw. The reply says where the copy is.
#[derive(Serialize)]
struct Contents;
impl_call!(Contents => OsString);

/// Brings the copy called `name` up to date with what was `found` in `root`, through a new helper.
/// Returns where it is.
pub(super) fn send(
    root: &Path,
    found: &[Found],
    name: &str,
    helper: &UnixStream,
) -> Result<OsString> {
    let entries: Vec<_> = found.iter().map(|found| listed(&found.entry)).collect();
    let mut to = BufWriter::new(helper);
    let sent = (|| -> Result<()> {
        UpdateCopy(name.into()).send(&mut to)?;
        write_entries(&mut to, &entries)?;
        // A bit for each entry.
        let mut wanted = vec![0u8; entries.len().div_ceil(8)];
        UpdateCopy::read_reply(helper)?;
        (&mut &*helper).read_exact(&mut wanted)?;
        for (index, (path, kind)) in entries.iter().enumerate() {
            if let (Kind::File { len, .. }, 1) = (kind, wanted[index / 8] >> (index % 8) & 1) {
                let path = root.join(path);
                let file = open_file(&path).with_context(|| format!("cannot read {path:?}"))?;
                let copied = io::copy(&mut file.take(*len), &mut to)?;
                ensure!(copied == *len, "{path:?} changed while it was copied; run it again");
            }
        }
        Ok(to.flush()?)
    })();
    let is_hang_up = |error: &anyhow::Error| {
        error.downcast_ref().is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe)
    };
    match sent {
        Err(error) if !is_hang_up(&error) => Err(error),
        // A helper that hung up has said why.
        _ => Ok(Contents::read_reply(helper)?),
    }
}

fn read_list(place: &Path) -> Option<Vec<(OsString, Kind)>> {
    open_file(&place.join(LIST)).and_then(|list| read_entries(BufReader::new(list))).ok()
}

fn last_sent(place: &Path) -> Vec<(OsString, Kind)> {
    let of_snapshot =
        || trees::stored_manifest(&place.join(FILES)).entries().iter().map(listed).collect();
    read_list(place).unwrap_or_else(of_snapshot)
}

/// The place of a tree that this protocol writes into.
fn place_of(root: &Path) -> Option<&Path> {
    root.parent().filter(|_| root.ends_with(FILES))
}

/// What this protocol last sent to a tree, if it was the last to. A file that has changed since has
/// no hash.
pub(super) fn sent_to(tree: &mut Directory) -> Result<Option<Manifest>> {
    let Some(list) = place_of(&tree.root).and_then(read_list) else { return Ok(None) };
    let mut entries = Vec::new();
    for (path, kind) in list {
        let kind = match &kind {
            Kind::Directory => manifest::Kind::USUAL_DIRECTORY,
            Kind::Link(target) => manifest::Kind::Link(target.clone()),
            &Kind::File { len, .. } => {
                let hash = match tree.look(&path)? {
                    There::Found(found) if listed(&found.entry).1 == kind => tree.hash(&found),
                    _ => None,
                };
                let hash = hash.unwrap_or(Hash::UNKNOWN);
                manifest::Kind::File(FileInfo { hash, len, modified: 0, mode: 0 })
            }
        };
        entries.push(Entry { path, kind });
    }
    Ok(Some(entries.into_iter().collect()))
}

pub(super) fn forget_list(root: &Path) -> io::Result<()> {
    place_of(root).map_or(Ok(()), |place| unless_gone(fs::remove_file(place.join(LIST))).map(drop))
}

/// Entries, and then none.
fn read_entries(mut from: impl Read) -> io::Result<Vec<(OsString, Kind)>> {
    std::iter::from_fn(|| frame::read(&mut from).transpose()).collect()
}

fn write_entries(mut to: impl Write, entries: &[(OsString, Kind)]) -> io::Result<()> {
    entries.iter().map(Some).chain([None]).try_for_each(|entry| frame::write(&mut to, &entry))?;
    to.flush()
}

/// The helper's side. `place` holds the copy, and the list of what was last sent. Only a change at
/// the source changes the copy, so what the user's programs wrote there stays. The exception is a
/// link in the place of a directory, through which we would write and remove outside the copy.
pub(crate) fn receive(place: &Path, stream: &UnixStream) -> Result<()> {
    let mut from = BufReader::new(stream);
    let entries = read_entries(&mut from)?;
    let (copy, list, part) = (place.join(FILES), place.join(LIST), place.join("part"));
    meshd_base::run_dir::make_private(place)?;
    let lock = File::options().create(true).append(true).read(true).open(place.join(LOCK))?;
    lock.lock()?;
    if copy.is_symlink() {
        fs::remove_file(&copy)?;
    }
    meshd_base::run_dir::make_private(&copy)?;
    let mut inside = Beneath::open(&copy).with_context(|| format!("cannot open {copy:?}"))?;

    let before = last_sent(place);
    let paths: HashSet<_> = entries.iter().map(|(path, _)| path).collect();
    for (gone, _) in before.iter().rev().filter(|(path, _)| !paths.contains(path)) {
        if let Ok(gone) = inside.reach(gone.as_ref()) {
            let _ = fs::remove_file(&gone).or_else(|_| fs::remove_dir(&gone));
        }
    }
    let before: HashMap<_, _> = before.into_iter().collect();

    let (mut wanted, mut files) = (vec![0u8; entries.len().div_ceil(8)], Vec::new());
    for (index, (name, kind)) in entries.iter().enumerate() {
        let cannot_make = || format!("cannot make {:?}", copy.join(name));
        let path = inside.reach(name.as_ref()).with_context(cannot_make)?;
        let there = Kind::of(&path);
        // A pipe, a socket or a device.
        if matches!(there, Ok(None)) {
            fs::remove_file(&path).with_context(cannot_make)?;
        }
        let there = there.ok().flatten();
        let is_diverted = matches!((&there, kind), (Some(Kind::Link(_)), Kind::Directory));
        let is_kept = before.get(name) == Some(kind) && !is_diverted;
        if there.as_ref().is_some_and(|there| is_kept || there == kind) {
            continue;
        }
        let made = match (there, kind) {
            (Some(Kind::Directory), _) => fs::remove_dir_all(&path),
            (None, _) | (_, Kind::File { .. }) => Ok(()),
            _ => fs::remove_file(&path),
        };
        let made = made.and_then(|()| match kind {
            Kind::Directory => fs::create_dir(&path),
            Kind::Link(target) => std::os::unix::fs::symlink(target, &path),
            &Kind::File { len, modified, mode } => {
                wanted[index / 8] |= 1 << (index % 8);
                files.push((name, len, modified, mode));
                Ok(())
            }
        });
        made.with_context(cannot_make)?;
    }
    UpdateCopy::reply(stream, &())?;
    (&mut &*stream).write_all(&wanted)?;

    for (name, len, modified, mode) in files {
        // By a rename, since a running job may have the old one open.
        let mut write = || -> io::Result<()> {
            let _ = fs::remove_file(&part);
            let mut file = File::create(&part)?;
            if io::copy(&mut from.by_ref().take(len), &mut file)? < len {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            file.set_permissions(Permissions::from_mode(mode))?;
            file.set_modified(modified)?;
            fs::rename(&part, inside.reach(name.as_ref())?)
        };
        write().with_context(|| format!("cannot write {:?}", copy.join(name)))?;
    }
    let _ = fs::remove_file(&part);
    write_entries(BufWriter::new(File::create(&part)?), &entries)?;
    fs::rename(part, list)?;
    trees::forget_manifest(&copy)?;
    Ok(Contents::reply(stream, &copy.into())?)
}

/// The helper's side of [`RemoveCopy`].
pub(crate) fn remove(state_dir: &Path, name: &str) -> Result<Option<OsString>> {
    let place = trees::place(state_dir, name);
    if !place.exists() {
        return Ok(None);
    }
    let copy = place.join(FILES);
    // The agent may be yet to hear that the batch is over.
    let _ = retry_briefly(|| Place::is_idle(&copy).then_some(()).context("it is in use"));
    let stays = Place::lock(state_dir, name)?.strip(false)?;
    Ok(stays.then(|| if copy.exists() { copy } else { place }.into()))
}

#[test]
fn the_messages_are_as_released() {
    golden::check(
        "sync.txt",
        &[(
            "entry, also stored in the list of a copy",
            golden::message::<Option<(OsString, Kind)>>,
        )],
    );
}
