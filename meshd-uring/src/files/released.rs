//! Copying a directory to a member: only what has changed.
//!
//! The copy lives in the member's state directory, so no file of the user's is ever replaced.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use meshd_client::control::call::Call;
use meshd_client::control::frame;
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::beneath::Beneath;
use super::listing::{Kind, Listing, open_file};

/// In a copy's place: the copy, and what was last sent.
pub(super) const FILES: &str = "files";
pub(super) const LIST: &str = "list";
pub(super) const LOCK: &str = "lock";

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

/// Where a member keeps the copy of that name.
pub(crate) fn place(state_dir: &Path, name: &str) -> PathBuf {
    state_dir.join(meshd_base::run_dir::COPIES).join(name)
}

impl Listing {
    /// The same for every run from this directory of this machine.
    pub(crate) fn copy_name(&self) -> String {
        let source =
            [meshd_base::hosts::hostname().as_bytes(), self.root.as_os_str().as_bytes()].join(&0);
        hex::encode(&ring::digest::digest(&ring::digest::SHA256, &source).as_ref()[..8])
    }

    /// Brings the copy called `name` up to date, through a new helper. Returns where it is.
    pub(crate) fn send(&self, name: &str, helper: &UnixStream) -> Result<OsString> {
        let mut to = BufWriter::new(helper);
        let sent = (|| -> Result<()> {
            UpdateCopy(name.into()).send(&mut to)?;
            write_entries(&mut to, &self.entries)?;
            // A bit for each entry.
            let mut wanted = vec![0u8; self.entries.len().div_ceil(8)];
            UpdateCopy::read_reply(helper)?;
            (&mut &*helper).read_exact(&mut wanted)?;
            for (index, (path, kind)) in self.entries.iter().enumerate() {
                if let (Kind::File { len, .. }, 1) = (kind, wanted[index / 8] >> (index % 8) & 1) {
                    let path = self.root.join(path);
                    let file = open_file(&path).with_context(|| format!("cannot read {path:?}"))?;
                    let copied = io::copy(&mut file.take(*len), &mut to)?;
                    ensure!(copied == *len, "{path:?} changed while it was copied; run it again");
                }
            }
            Ok(to.flush()?)
        })();
        let is_hang_up = |error: &anyhow::Error| {
            error
                .downcast_ref()
                .is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe)
        };
        match sent {
            Err(error) if !is_hang_up(&error) => Err(error),
            // A helper that hung up has said why.
            _ => Ok(Contents::read_reply(helper)?),
        }
    }
}

fn last_sent(place: &Path) -> Vec<(OsString, Kind)> {
    open_file(&place.join(LIST))
        .and_then(|list| read_entries(BufReader::new(list)))
        .unwrap_or_default()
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
    Ok(Contents::reply(stream, &copy.into())?)
}

/// The helper's side of [`RemoveCopy`].
pub(crate) fn remove(place: &Path) -> Option<OsString> {
    let copy = place.join(FILES);
    let mut inside = Beneath::open(&copy).ok()?;
    for (name, kind) in last_sent(place).into_iter().rev() {
        if let Ok(path) = inside.reach(name.as_ref())
            && Kind::of(&path).is_ok_and(|there| there == Some(kind))
        {
            let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir(&path));
        }
    }
    fs::remove_dir(&copy).and_then(|()| fs::remove_dir_all(place)).is_err().then(|| copy.into())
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
