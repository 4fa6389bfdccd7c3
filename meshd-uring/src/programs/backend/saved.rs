//! Copies of the state: at a change, in case the new edition fails everywhere, and for `program save`.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use mesh_core::MemberSet;
use meshd_client::mailbox::{Client, offset};
use rustix::fs::{MemfdFlags, memfd_create};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::records::PROGRAM_STATE;

const PIECE: usize = 256 << 10;

/// `mesh_progress` in kernels/runtime/job.h, which every built program has.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Progress {
    pub edition: u64,
    pub state_bytes: u64,
    pub sharers: u64,
    pub steps: u64,
    pub done: u64,
    ballot: u64,
    discord: u64,
    purpose: u64,
}

impl Progress {
    /// At the start of a saved state.
    pub(crate) fn of(state: &[u8]) -> Self {
        Self::read_from_prefix(state).expect("a state has one").0
    }

    /// While no loop runs.
    pub(super) fn read(client: &Client) -> Self {
        client.memory().load(offset(client.header().state_offset))
    }
}

/// While no loop runs. `None` if the mailbox no longer has a state of `edition`.
pub(super) fn save(client: &Client, edition: u64) -> io::Result<Option<OwnedFd>> {
    let (memory, start) = (client.memory(), offset(client.header().state_offset));
    let progress = Progress::read(client);
    if progress.edition != edition {
        return Ok(None);
    }
    let len = (PROGRAM_STATE + offset(progress.state_bytes)).min(offset(client.header().state_len));
    let mut file = File::from(memfd_create("mesh-saved-state", MemfdFlags::CLOEXEC)?);
    let mut piece = vec![0; len.min(PIECE)];
    for at in (0..len).step_by(PIECE) {
        let piece = &mut piece[..PIECE.min(len - at)];
        memory.read(start + at, piece);
        file.write_all(piece)?;
    }
    // It was made for the ballot, which is over.
    file.write_all_at(Progress { ballot: 0, ..progress }.as_bytes(), 0)?;
    Ok(Some(file.into()))
}

/// Into a new mailbox. The loop then resumes from it, unless the group has a state of its own.
pub(crate) fn restore(client: &Client, saved: OwnedFd) -> io::Result<()> {
    let (file, mut piece, mut at) = (File::from(saved), vec![0; PIECE], 0);
    while let len @ 1.. = file.read_at(&mut piece, at as u64)? {
        client.memory().write(offset(client.header().state_offset) + at, &piece[..len]);
        at += len;
    }
    Ok(())
}

/// Into a new mailbox: a state that another run has saved, as that of `edition`.
pub(super) fn resume(client: &Client, edition: u64, state: &[u8]) {
    let (start, Progress { state_bytes, steps, .. }) =
        (offset(client.header().state_offset), Progress::of(state));
    client.memory().write(start, state);
    client.memory().store(start, &Progress { edition, state_bytes, steps, ..Progress::default() });
}

/// While no loop runs, and with the loop's own record.
pub(super) fn read(client: &Client) -> Vec<u8> {
    let mut state = vec![0; PROGRAM_STATE + offset(Progress::read(client).state_bytes)];
    client.memory().read(offset(client.header().state_offset), &mut state);
    state
}

/// After a field's pause: the edition in force goes on among `sharers`, from `state` if there is one.
pub(super) fn go_on(client: &Client, state: Option<&[u8]>, sharers: MemberSet) {
    let (start, edition) = (offset(client.header().state_offset), Progress::read(client).edition);
    client.memory().write(start, state.unwrap_or_default());
    let Progress { state_bytes, steps, done, .. } = Progress::read(client);
    let progress = Progress {
        edition,
        state_bytes,
        sharers: sharers.bits(),
        steps,
        done,
        ..Progress::default()
    };
    client.memory().store(start, &progress);
}
