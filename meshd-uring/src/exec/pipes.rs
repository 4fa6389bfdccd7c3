//! The output of many processes, read in pieces that others' output may safely follow.

use std::io::{PipeReader, PipeWriter, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use meshd_base::slab;
use rustix::event::{Timespec, epoll};
use rustix::pty::{self, OpenptFlags};
use rustix::termios;
use serde::{Deserialize, Serialize};

/// What a pipe holds.
const READ: usize = 64 << 10;
/// The pipes that are read in one turn.
const TURN: usize = 16;
/// How long a prompt or a progress bar waits for the end of its line.
const HOLD: Duration = Duration::from_millis(100);
/// The longest line that stays whole.
const MAX_LINE: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stream {
    Out,
    Err,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pieces {
    /// Lines, unless their end is slow to come.
    Prompt,
    WholeLines,
}

struct Source {
    pipe: PipeReader,
    owner: u64,
    stream: Stream,
    /// The start of a line.
    held: Vec<u8>,
    release_at: Option<Instant>,
}

pub(crate) struct Pipes {
    epoll: OwnedFd,
    sources: Vec<Option<Source>>,
    pieces: Pieces,
    buffer: Vec<u8>,
    /// Rows and columns.
    terminal_size: (u16, u16),
}

impl Pipes {
    pub(crate) fn new(pieces: Pieces) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { epoll, sources: Vec::new(), pieces, buffer: Vec::new(), terminal_size: (0, 0) })
    }

    /// A process's standard output and error. C's library holds back output that is not to a
    /// terminal, and a killed process loses it.
    pub(crate) fn open(&mut self, owner: u64, is_terminal: bool) -> Result<[PipeWriter; 2]> {
        let mut open = |stream| -> Result<_> {
            let terminal = (is_terminal && stream == Stream::Out)
                .then(|| terminal(self.terminal_size).ok())
                .flatten();
            let (pipe, writer) = terminal
                .map_or_else(std::io::pipe, Ok)
                .context("raise the daemon's hard `ulimit -n`, for a pipe")?;
            let index = slab::vacancy(&mut self.sources);
            let data = epoll::EventData::new_u64(index as u64);
            epoll::add(&self.epoll, &pipe, data, epoll::EventFlags::IN)?;
            self.sources[index] =
                Some(Source { pipe, owner, stream, held: vec![], release_at: None });
            Ok(writer)
        };
        Ok([open(Stream::Out)?, open(Stream::Err)?])
    }

    /// Of the terminals that are open, and of later ones.
    pub(crate) fn resize(&mut self, size: (u16, u16)) {
        self.terminal_size = size;
        for source in self.sources.iter().flatten() {
            // A pipe refuses.
            let _ = set_size(&source.pipe, size);
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    /// Whether any process may still write to one of its pipes.
    pub(crate) fn has(&self, owner: u64) -> bool {
        self.sources.iter().flatten().any(|source| source.owner == owner)
    }

    pub(crate) fn due_at(&self) -> Option<Instant> {
        self.sources.iter().flatten().filter_map(|source| source.release_at).min()
    }

    /// Reads a bounded amount. Says whether there was any.
    pub(crate) fn read(&mut self, mut emit: impl FnMut(u64, Stream, &[u8])) -> Result<bool> {
        let mut events = [MaybeUninit::uninit(); TURN];
        let (ready, _) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))?;
        let now = Instant::now();
        for event in &*ready {
            let index = usize::try_from(event.data.u64())?;
            let Some(source) = &mut self.sources[index] else { continue };
            self.buffer.clear();
            self.buffer.reserve(READ);
            // A terminal ends with an error.
            match rustix::io::read(&source.pipe, rustix::buffer::spare_capacity(&mut self.buffer))
                .unwrap_or(0)
            {
                0 => self.close(index, &mut emit),
                len => source.take(now, &self.buffer[..len], self.pieces, &mut emit),
            }
        }
        // Otherwise the rest of a line may be in a pipe that had no turn.
        if ready.len() < TURN {
            let sources = self.sources.iter_mut().flatten();
            let stale = sources.filter(|source| source.release_at.is_some_and(|at| at <= now));
            stale.for_each(|source| source.release(&mut emit));
        }
        Ok(!ready.is_empty())
    }

    /// Gives what those processes have left, and waits for no stranger that shares their pipes.
    pub(crate) fn finish(
        &mut self,
        whose: impl Fn(u64) -> bool,
        mut emit: impl FnMut(u64, Stream, &[u8]),
    ) {
        for index in (0..self.sources.len()).rev() {
            let Some(Some(source)) = self.sources.get_mut(index) else { continue };
            if whose(source.owner) {
                let left = rustix::io::ioctl_fionread(&source.pipe).unwrap_or(0);
                let _ = (&source.pipe).take(left).read_to_end(&mut source.held);
                self.close(index, &mut emit);
            }
        }
    }

    fn close(&mut self, index: usize, emit: &mut impl FnMut(u64, Stream, &[u8])) {
        if let Some(mut source) = self.sources[index].take() {
            // A child that has not yet closed its copy would keep it in the set.
            let _ = epoll::delete(&self.epoll, &source.pipe);
            source.release(emit);
        }
        while self.sources.pop_if(|last| last.is_none()).is_some() {}
    }
}

/// One that changes no byte. A machine has only so many.
fn terminal(size: (u16, u16)) -> rustix::io::Result<(PipeReader, PipeWriter)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = pty::openpt(flags)?;
    pty::unlockpt(&ours)?;
    set_size(&ours, size)?;
    let theirs = pty::ioctl_tiocgptpeer(&ours, flags)?;
    let mut modes = termios::tcgetattr(&theirs)?;
    modes.make_raw();
    termios::tcsetattr(&theirs, termios::OptionalActions::Now, &modes)?;
    Ok((ours.into(), theirs.into()))
}

fn set_size(terminal: impl AsFd, (ws_row, ws_col): (u16, u16)) -> rustix::io::Result<()> {
    termios::tcsetwinsize(terminal, termios::Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })
}

impl AsFd for Pipes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Source {
    fn take(
        &mut self,
        now: Instant,
        bytes: &[u8],
        pieces: Pieces,
        emit: &mut impl FnMut(u64, Stream, &[u8]),
    ) {
        let whole = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let (lines, rest) = bytes.split_at(whole);
        if !lines.is_empty() {
            self.held.extend(lines);
            self.release(emit);
        }
        self.held.extend(rest);
        if self.held.len() >= if pieces == Pieces::WholeLines { MAX_LINE } else { 2 * READ } {
            self.release(emit);
        } else if !rest.is_empty() && (pieces == Pieces::Prompt || rest.contains(&b'\r')) {
            self.release_at.get_or_insert(now + HOLD);
        }
    }

    fn release(&mut self, emit: &mut impl FnMut(u64, Stream, &[u8])) {
        self.release_at = None;
        if !self.held.is_empty() {
            emit(self.owner, self.stream, &std::mem::take(&mut self.held));
        }
    }
}
