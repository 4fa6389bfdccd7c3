//! Reading the status block.

use std::ffi::c_char;
use std::ptr;

use meshd_client::status::{self, Block, GroupRecord, MemberRecord, TailRecord};

use crate::error::{Code, report, required};

/// The status block in a daemon's directory, mapped.
pub struct StatusBlock {
    block: Block,
    /// The latest copy, and its records.
    latest: Option<(Status, status::Status)>,
}

/// The fleet as one member sees it. It lasts until the block is read again. Text in the records has
/// no NUL if it fills its field.
#[repr(C)]
pub struct Status {
    /// That member.
    pub id: u32,
    /// Its process.
    pub pid: u32,
    /// The number of the view that it is in, or 0.
    pub view: u64,
    /// The view's members.
    pub view_members: u64,
    /// Whether it is in the view and hears a quorum of it.
    pub quorum: bool,
    /// The member that holds up the rounds, or MESHD_NOBODY.
    pub waiting_for: u32,
    /// The whole roster, by member id.
    pub members: *const MemberRecord,
    /// How many those are.
    pub member_count: usize,
    /// The groups that it has a participant in.
    pub groups: *const GroupRecord,
    /// How many those are.
    pub group_count: usize,
    /// How each member has kept time in those, and in the last four that it has left.
    pub tails: *const TailRecord,
    /// How many those are.
    pub tail_count: usize,
    /// The longest that its loop was kept from its sockets.
    pub worst_stall_ns: u64,
}

/// Maps and verifies the status block in dir, and sets *block, to NULL on failure. dir may be NULL,
/// as in a spec.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_status_open(
    dir: *const c_char,
    block: Option<&mut *mut StatusBlock>,
) -> Code {
    report(|| {
        let place = required(block)?;
        *place = ptr::null_mut();
        // SAFETY: the header asks for a string or null.
        let block = Block::open(unsafe { crate::dir_or_default(dir) })?;
        *place = Box::into_raw(Box::new(StatusBlock { block, latest: None }));
        Ok(())
    })
}

/// Copies the block, with no system call while its daemon keeps it current. It is MESHD_NO_DAEMON
/// once the daemon has been dead for 250 ms, or stopped for its dead time. A later call finds a
/// daemon that was started in its place.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_status_read(
    block: Option<&mut StatusBlock>,
    status: Option<&mut *const Status>,
) -> Code {
    report(|| {
        let (block, place) = (required(block)?, required(status)?);
        let read = block.block.read()?;
        let (view, view_members) = read.view.unwrap_or_default();
        let status = Status {
            id: read.id.into(),
            pid: read.pid,
            view: view.number,
            view_members: view_members.bits(),
            quorum: read.quorum,
            waiting_for: read.waiting_for.map_or(u32::MAX, u32::from),
            members: read.members.as_ptr(),
            member_count: read.members.len(),
            groups: read.groups.as_ptr(),
            group_count: read.groups.len(),
            tails: read.tails.as_ptr(),
            tail_count: read.tails.len(),
            worst_stall_ns: read.worst_stall.as_nanos().try_into().unwrap_or(u64::MAX),
        };
        *place = &block.latest.insert((status, read)).0;
        Ok(())
    })
}

/// Frees the block, which may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_status_close(block: Option<Box<StatusBlock>>) {
    drop(block);
}
