//! The coordinator's standard input, on its way to the ranks here that read it.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Write};

use mesh_core::job::Rank;
use rustix::event::{PollFd, PollFlags};

struct Reader {
    rank: Rank,
    pipe: PipeWriter,
    taken: usize,
}

/// It holds one piece at a time, until the slowest reader has it.
#[derive(Default)]
pub(super) struct Input {
    readers: Vec<Reader>,
    piece: Option<Vec<u8>>,
}

impl Input {
    pub(super) fn open(&mut self, rank: Rank) -> io::Result<PipeReader> {
        let (reader, pipe) = io::pipe()?;
        rustix::io::ioctl_fionbio(&pipe, true)?;
        self.readers.push(Reader { rank, pipe, taken: 0 });
        Ok(reader)
    }

    pub(super) fn close(&mut self, rank: Rank) {
        self.readers.retain(|reader| reader.rank != rank);
    }

    /// An empty piece is the end.
    pub(super) fn offer(&mut self, piece: Vec<u8>) {
        if piece.is_empty() {
            self.readers.clear();
        }
        self.readers.iter_mut().for_each(|reader| reader.taken = 0);
        self.piece = Some(piece);
    }

    pub(super) fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        let len = self.piece.as_ref().map_or(0, Vec::len);
        let behind = self.readers.iter().filter(move |reader| reader.taken < len);
        behind.map(|reader| PollFd::new(&reader.pipe, PollFlags::OUT))
    }

    /// Once all have the piece, says whether any reader is left.
    pub(super) fn pump(&mut self) -> Option<bool> {
        let piece = self.piece.as_ref()?;
        self.readers.retain_mut(|reader| match reader.pipe.write(&piece[reader.taken..]) {
            Ok(len) => {
                reader.taken += len;
                true
            }
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        });
        let is_passed_on = self.interests().next().is_none();
        self.piece.take_if(|_| is_passed_on).map(|_| !self.readers.is_empty())
    }
}
