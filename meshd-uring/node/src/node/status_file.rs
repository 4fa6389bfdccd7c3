//! Writes the status block. `mesh_core::status` has its layout.

use std::fs::{self, File, Metadata, Permissions};
use std::io::Write;
use std::mem::offset_of;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::atomic::{Ordering, fence};

use anyhow::{Context, Result};
use mesh_core::limits::{MAX_GROUPS, MAX_MEMBERS};
use mesh_core::status::{self, GroupRecord, Header, MemberRecord, Table, TailRecord};
use mesh_core::{Instant, MemberSet};
use meshd_base::memory::Shared;
use meshd_base::run_dir::{RunDir, STATUS};
use zerocopy::{FromZeros, IntoBytes};

use crate::links::Core;
use crate::timeline::{MAX_TIMELINES, Timelines};

const DRAFT: &str = "status.new";

pub struct StatusFile {
    pub dir: RunDir,
    memory: Shared,
    identity: Metadata,
    pid: u32,
}

impl StatusFile {
    pub(super) fn create(
        path: &Path,
        now: Instant,
        core: &Core,
        timelines: &Timelines,
    ) -> Result<Self> {
        let dir = RunDir::claim(path)?;
        let cannot = || format!("cannot write a status block in {path:?}; choose another --dir");
        let (memory, identity) = draft(&dir, core).with_context(cannot)?;
        let file = Self { dir, memory, identity, pid: std::process::id() };
        file.announce(now, core, timelines).with_context(cannot)?;
        Ok(file)
    }

    /// Puts the file back if someone removed it.
    pub(super) fn restore(
        &mut self,
        now: Instant,
        core: &Core,
        timelines: &Timelines,
    ) -> Result<()> {
        self.dir.restore()?;
        if !self.dir.holds(STATUS, &self.identity) {
            self.ready(false);
            (self.memory, self.identity) = draft(&self.dir, core)?;
            self.announce(now, core, timelines)?;
        }
        Ok(())
    }

    /// A rename leaves whole the block that readers of a dead member have mapped.
    fn announce(&self, now: Instant, core: &Core, timelines: &Timelines) -> Result<()> {
        self.update(now, core, timelines);
        self.ready(true);
        Ok(fs::rename(self.dir.entry(DRAFT), self.dir.entry(STATUS))?)
    }

    fn ready(&self, ready: bool) {
        self.memory.word(offset_of!(Header, ready)).store(ready.into(), Ordering::Release);
    }

    pub(super) fn update(&self, now: Instant, core: &Core, timelines: &Timelines) {
        for member in MemberSet::first(core.config().roster_size).iter() {
            let offset = status::MEMBERS_OFFSET + member.index() * size_of::<MemberRecord>();
            let record = core.member_record(now, member);
            self.put(offset, record.as_bytes(), offset_of!(MemberRecord, sequence));
        }
        for (index, group) in core.groups().enumerate() {
            let offset = status::GROUPS_OFFSET + index * size_of::<GroupRecord>();
            let record = core.group_record(now, group);
            self.put(offset, record.as_bytes(), offset_of!(GroupRecord, sequence));
        }
        for (index, record) in timelines.tails().enumerate() {
            let offset = status::TAILS_OFFSET + index * size_of::<TailRecord>();
            self.put(offset, record.as_bytes(), offset_of!(TailRecord, sequence));
        }
        let mut header = header(now, core, timelines);
        header.pid = self.pid;
        header.ready = self.memory.word(offset_of!(Header, ready)).load(Ordering::Relaxed);
        self.put(0, header.as_bytes(), offset_of!(Header, sequence));
    }

    /// Writes a record around its sequence counter, which is odd meanwhile.
    fn put(&self, offset: usize, record: &[u8], sequence_at: usize) {
        let sequence = self.memory.word(offset + sequence_at);
        let before = sequence.load(Ordering::Relaxed);
        sequence.store(before.wrapping_add(1), Ordering::Relaxed);
        fence(Ordering::Release);
        // Word by word, so that even a reader who ignores the counter sees whole numbers.
        for (at, word) in (0..).step_by(4).zip(record.as_chunks().0) {
            if at != sequence_at {
                self.memory.word(offset + at).store(u32::from_le_bytes(*word), Ordering::Relaxed);
            }
        }
        sequence.store(before.wrapping_add(2), Ordering::Release);
    }
}

impl Drop for StatusFile {
    fn drop(&mut self) {
        self.ready(false);
        let _ = fs::remove_file(self.dir.entry(STATUS));
    }
}

fn tail_capacity(core: &Core) -> usize {
    MAX_TIMELINES * core.config().roster_size
}

fn block_size(core: &Core) -> usize {
    status::TAILS_OFFSET + tail_capacity(core) * size_of::<TailRecord>()
}

fn draft(dir: &RunDir, core: &Core) -> Result<(Shared, Metadata)> {
    let _ = fs::remove_file(dir.entry(DRAFT));
    let mut file = File::create_new(dir.entry(DRAFT))?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    // Written, not just sized: a full file system would otherwise show as SIGBUS.
    file.write_all(&vec![0; block_size(core)])?;
    Ok((Shared::map(&file, block_size(core))?, file.metadata()?))
}

fn header(now: Instant, core: &Core, timelines: &Timelines) -> Header {
    let word = |value: usize| u32::try_from(value).expect("the block is small");
    let table = |offset, record_size, capacity, count| Table {
        offset: word(offset),
        record_size: word(record_size),
        capacity: word(capacity),
        count: word(count),
    };
    let (config, (view, members)) = (core.config(), core.view().unwrap_or_default());
    let mut header = Header {
        magic: status::MAGIC,
        version: status::VERSION,
        size: word(block_size(core)),
        id: config.id.into(),
        heartbeat_ns: now.0,
        dead_time_ns: (Instant(0) + config.dead_time).0,
        view: view.number,
        view_members: members.bits(),
        view_proposer: view.proposer.into(),
        quorum: core.has_quorum().into(),
        waiting_for: core.waiting_for(now).map_or(status::NOBODY, u32::from),
        table_count: 3,
        worst_stall_ns: (Instant(0) + timelines.worst_stall.0).0,
        worst_stall_at_ns: timelines.worst_stall.1.0,
        ..Header::new_zeroed()
    };
    header.tables[status::MEMBER_TABLE] =
        table(status::MEMBERS_OFFSET, size_of::<MemberRecord>(), MAX_MEMBERS, config.roster_size);
    header.tables[status::GROUP_TABLE] =
        table(status::GROUPS_OFFSET, size_of::<GroupRecord>(), MAX_GROUPS, core.groups().count());
    header.tables[status::TAIL_TABLE] = table(
        status::TAILS_OFFSET,
        size_of::<TailRecord>(),
        tail_capacity(core),
        timelines.tails().count(),
    );
    header
}
