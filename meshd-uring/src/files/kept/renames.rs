//! The renames of directories, as they happen. A name may come and go between two listings.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::Kept;
use crate::supervise::channel::{self, readable};

/// From and to.
pub(super) type Rename = (OsString, OsString);

/// A thread follows them for as long as the process lives.
pub(super) struct Renames(Arc<Mutex<State>>);

struct State {
    events: Arc<OwnedFd>,
    root: PathBuf,
    kept: Kept,
    /// By the number of its watch.
    directories: HashMap<i32, PathBuf>,
    /// The first half of a rename, with the cookie that the second will have.
    leaving: Option<(u32, PathBuf)>,
    renames: Vec<Rename>,
    /// Some may have been missed.
    has_gap: bool,
}

impl Renames {
    pub(super) fn follow(root: &Path, kept: &Kept) -> Result<Self> {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .context("cannot watch a directory; raise the sysctl fs.inotify.max_user_instances")?;
        let events = Arc::new(events);
        let (directories, leaving, renames, has_gap) = Default::default();
        let (root, kept) = (root.into(), kept.clone());
        let mut state =
            State { events: events.clone(), root, kept, directories, leaving, renames, has_gap };
        state.watch(PathBuf::new());
        let state = Arc::new(Mutex::new(state));
        let followed = state.clone();
        meshd_base::threads::spawn(move || {
            while channel::wait(&mut [readable(&events)], None).is_ok() {
                followed.lock().expect("nobody panics").catch_up();
            }
        })?;
        Ok(Self(state))
    }

    /// Those since the last call, and whether any may be missing.
    pub(super) fn take(&self) -> (Vec<Rename>, bool) {
        let mut state = self.0.lock().expect("nobody panics");
        state.catch_up();
        (std::mem::take(&mut state.renames), std::mem::take(&mut state.has_gap))
    }
}

impl State {
    /// With those below it. A directory that is watched already gets its present name.
    fn watch(&mut self, top: PathBuf) {
        let flags =
            WatchFlags::CREATE | WatchFlags::MOVE | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW;
        let mut pending = vec![top];
        while let Some(directory) = pending.pop() {
            if !self.kept.concerns(&directory) {
                continue;
            }
            let at = self.root.join(&directory);
            match inotify::add_watch(&self.events, &at, flags) {
                Ok(number) => _ = self.directories.insert(number, directory.clone()),
                Err(errno) => self.has_gap |= errno == Errno::NOSPC,
            }
            let inside = fs::read_dir(at).into_iter().flatten().flatten();
            let below = inside.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()));
            pending.extend(below.map(|it| directory.join(it.file_name())));
        }
    }

    fn catch_up(&mut self) {
        let (events, mut buffer) = (self.events.clone(), [MaybeUninit::uninit(); 8 << 10]);
        let mut reader = inotify::Reader::new(&events, &mut buffer);
        while let Ok(event) = reader.next() {
            let what = event.events();
            self.has_gap |= what.contains(ReadFlags::QUEUE_OVERFLOW);
            if what.contains(ReadFlags::IGNORED) {
                self.directories.remove(&event.wd());
            }
            let (Some(directory), Some(name), true) = (
                self.directories.get(&event.wd()),
                event.file_name(),
                what.contains(ReadFlags::ISDIR),
            ) else {
                continue;
            };
            let path = directory.join(OsStr::from_bytes(name.to_bytes()));
            if what.contains(ReadFlags::MOVED_FROM) {
                self.leaving = Some((event.cookie(), path));
                continue;
            }
            if let Some((_, from)) = self.leaving.take_if(|(cookie, _)| *cookie == event.cookie())
                && self.kept.holds(&from)
                && self.kept.holds(&path)
            {
                self.renames.push((from.into(), path.clone().into()));
            }
            self.watch(path);
        }
    }
}
