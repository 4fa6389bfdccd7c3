//! Moving a runner's events into the recording. The agent does it, so a crash loses none.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use meshd_client::control::frame;

use super::Agent;
use crate::programs::backend::EventRing;
use crate::programs::recipe::Recipe;
use crate::programs::recording::{Content, Entry, Reader};
use crate::programs::stored::checksum;

const DRAIN_PERIOD: Duration = Duration::from_millis(20);

pub(super) struct Recorder {
    /// `None` once a write has failed.
    open: Mutex<Option<Open>>,
    /// The steps that earlier runners lost.
    lost_before: AtomicU64,
    ring: Mutex<Option<Arc<EventRing>>>,
}

struct Open {
    file: File,
    /// The lost steps that the file tells of.
    lost: u64,
}

impl Recorder {
    /// Goes on behind the last whole entry, since an earlier agent may have died within one.
    pub(super) fn open(path: &str, group: &str) -> Result<Self> {
        let open = || -> Result<_> {
            let mut reader = Reader::new(File::open(path)?)?;
            ensure!(reader.header.group == group, "another program has recorded to it since");
            while reader.next_entry()?.is_some() {}
            let file = File::options().append(true).open(path)?;
            file.set_len(reader.at)?;
            Ok(Open { file, lost: 0 })
        };
        let open = open().with_context(|| format!("cannot record to {path:?}"))?;
        Ok(Self { open: Some(open).into(), lost_before: 0.into(), ring: None.into() })
    }

    fn ring(&self) -> Option<Arc<EventRing>> {
        self.ring.lock().expect("nobody panics").clone()
    }

    pub(super) fn lost(&self) -> u64 {
        self.lost_before.load(Ordering::Relaxed) + self.ring().map_or(0, |ring| ring.lost())
    }

    /// That of a new runner.
    pub(super) fn take_ring(&self, file: &OwnedFd) -> Result<()> {
        let (ring, drained) = (EventRing::map(file)?, self.drain());
        let last = self.ring.lock().expect("nobody panics").replace(ring.into());
        self.lost_before.fetch_add(last.map_or(0, |ring| ring.lost()), Ordering::Relaxed);
        drained
    }

    pub(super) fn add_edition(&self, recipe: &Recipe) -> Result<()> {
        let (mut package, settings) = (Vec::new(), recipe.version().settings.clone());
        recipe.package().write(&mut package)?;
        self.write(|open| open.add(Content::Edition { id: recipe.edition, settings }, &[&package]))
    }

    pub(super) fn drain(&self) -> Result<()> {
        self.write(|open| {
            let Some(ring) = self.ring() else { return Ok(()) };
            let lost = self.lost().saturating_sub(open.lost);
            open.lost += lost;
            ring.drain(|events| match events {
                [[], []] if lost == 0 => Ok(()),
                events => open.add(Content::Events { lost }, &events),
            })
        })
    }

    /// After a failure the ring fills, and so the steps are counted as lost.
    fn write(&self, write: impl FnOnce(&mut Open) -> Result<()>) -> Result<()> {
        let mut open = self.open.lock().expect("nobody panics");
        open.as_mut()
            .map_or(Ok(()), write)
            .inspect_err(|_| *open = None)
            .map_err(|error| anyhow!("{error:#}; make room for it"))
    }
}

impl Open {
    fn add(&mut self, content: Content, pieces: &[&[u8]]) -> Result<()> {
        let len = pieces.iter().map(|piece| piece.len() as u64).sum();
        frame::write(&self.file, &Entry { len, crc32: checksum(pieces), content })?;
        Ok(pieces.iter().try_for_each(|piece| self.file.write_all(piece))?)
    }
}

impl Agent {
    /// The program goes on whatever becomes of its recording.
    pub(super) fn record(&self, work: impl FnOnce(&Recorder) -> Result<()>) {
        if let Some(Err(error)) = self.recorder.as_ref().map(work) {
            self.log.add(&format!("mesh: the recording ends here: {error:#}\n"));
        }
    }

    pub(super) fn keep_recording(&self) {
        loop {
            std::thread::sleep(DRAIN_PERIOD);
            self.record(Recorder::drain);
        }
    }
}
