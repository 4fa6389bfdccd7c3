//! Writes the status block. `mesh_core::status` has its layout.
//!
//! Readers map the file. We do not, since whoever truncated it would then kill us with SIGBUS.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Write};
use std::mem::offset_of;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{Ordering, fence};

use anyhow::{Context, Result};
use mesh_core::limits::{MAX_GROUPS, MAX_MEMBERS};
use mesh_core::status::{self, GroupRecord, Header, MemberRecord, Table, TailRecord};
use mesh_core::{Instant, MemberSet};
use meshd_base::run_dir::{RunDir, STATUS};
use zerocopy::{FromZeros, IntoBytes};

use crate::links::Core;
use crate::timeline::{MAX_TIMELINES, Timelines};

const DRAFT: &str = "status.new";

pub struct StatusFile {
    pub dir: RunDir,
    file: File,
    identity: Metadata,
    pid: u32,
    /// What the file holds, up to the last record that was ever in use.
    image: Vec<u8>,
    /// Every record's counter.
    sequence: u32,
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
        let (file, identity) = draft(&dir, core).with_context(cannot)?;
        let image = vec![0; status::TAILS_OFFSET];
        let mut this = Self { dir, file, identity, pid: std::process::id(), image, sequence: 0 };
        this.announce(now, core, timelines).with_context(cannot)?;
        Ok(this)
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
            self.retire();
            (self.file, self.identity) = draft(&self.dir, core)?;
            self.announce(now, core, timelines)?;
        }
        Ok(())
    }

    /// A rename leaves whole the block that readers of a dead member have mapped.
    fn announce(&mut self, now: Instant, core: &Core, timelines: &Timelines) -> Result<()> {
        self.update(now, core, timelines)?;
        Ok(fs::rename(self.dir.entry(DRAFT), self.dir.entry(STATUS))?)
    }

    fn retire(&self) {
        let _ = self.file.write_all_at(0u32.as_bytes(), offset_of!(Header, ready) as u64);
    }

    /// It also mends a file that was cut short or written over.
    pub(super) fn update(
        &mut self,
        now: Instant,
        core: &Core,
        timelines: &Timelines,
    ) -> io::Result<()> {
        if self.file.metadata()?.len() != self.identity.len() {
            self.file.set_len(self.identity.len())?;
        }
        // The bytes of one write land in any order, so the counters change in writes of their own.
        self.sequence |= 1;
        self.write()?;
        self.fill(now, core, timelines);
        self.write()?;
        self.sequence = self.sequence.wrapping_add(1);
        self.write()
    }

    fn fill(&mut self, now: Instant, core: &Core, timelines: &Timelines) {
        for member in MemberSet::first(core.config().roster_size).iter() {
            let offset = status::MEMBERS_OFFSET + member.index() * size_of::<MemberRecord>();
            self.put(offset, core.member_record(now, member).as_bytes());
        }
        for (index, group) in core.groups().enumerate() {
            let offset = status::GROUPS_OFFSET + index * size_of::<GroupRecord>();
            self.put(offset, core.group_record(now, group).as_bytes());
        }
        for (index, record) in timelines.tails().enumerate() {
            self.put(status::TAILS_OFFSET + index * size_of::<TailRecord>(), record.as_bytes());
        }
        self.put(0, Header { pid: self.pid, ready: 1, ..header(now, core, timelines) }.as_bytes());
    }

    fn put(&mut self, offset: usize, bytes: &[u8]) {
        let end = offset + bytes.len();
        self.image.resize(self.image.len().max(end), 0);
        self.image[offset..end].copy_from_slice(bytes);
    }

    fn write(&mut self) -> io::Result<()> {
        let members = (status::MEMBERS_OFFSET + offset_of!(MemberRecord, sequence)
            ..status::GROUPS_OFFSET)
            .step_by(size_of::<MemberRecord>());
        let groups = (status::GROUPS_OFFSET + offset_of!(GroupRecord, sequence)
            ..status::TAILS_OFFSET)
            .step_by(size_of::<GroupRecord>());
        let tails = (status::TAILS_OFFSET + offset_of!(TailRecord, sequence)..self.image.len())
            .step_by(size_of::<TailRecord>());
        for counter in members.chain(groups).chain(tails).chain([offset_of!(Header, sequence)]) {
            self.put(counter, &self.sequence.to_le_bytes());
        }
        fence(Ordering::Release);
        self.file.write_all_at(&self.image, 0)
    }
}

impl Drop for StatusFile {
    fn drop(&mut self) {
        self.retire();
        let _ = fs::remove_file(self.dir.entry(STATUS));
    }
}

fn tail_capacity(core: &Core) -> usize {
    MAX_TIMELINES * core.config().roster_size
}

fn block_size(core: &Core) -> usize {
    status::TAILS_OFFSET + tail_capacity(core) * size_of::<TailRecord>()
}

fn draft(dir: &RunDir, core: &Core) -> Result<(File, Metadata)> {
    let _ = fs::remove_file(dir.entry(DRAFT));
    let mut file = File::create_new(dir.entry(DRAFT))?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    // Written, not just sized: a file system that fills later still has room for it.
    file.write_all(&vec![0; block_size(core)])?;
    let identity = file.metadata()?;
    Ok((file, identity))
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
