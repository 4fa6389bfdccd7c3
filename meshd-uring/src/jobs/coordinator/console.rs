//! The coordinator's standard output and error. A thread writes them, so a slow reader delays only
//! the ranks' output, and never their fences or their end.

use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::sync::mpsc;

use mesh_core::job::Rank;
use meshd_base::user_text::printable;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::News;
use crate::exec::{LineWriter, Stream};
use crate::jobs::protocol::output_cost;
use crate::supervise::inbox::Post;

struct Piece {
    /// A node and a rank, or nobody for a line of our own.
    author: Option<(usize, Rank)>,
    stream: Stream,
    bytes: Vec<u8>,
}

pub(super) struct Console {
    pieces: mpsc::Sender<Piece>,
    /// The thread's work, until there is something to write.
    writer: Option<Box<dyn FnOnce() + Send>>,
    /// Pieces for which no [`News::Written`] has come.
    pub unwritten: usize,
}

impl Console {
    pub(super) fn new(tags: bool, post: Post<News>) -> Self {
        let (pieces, queue) = mpsc::channel::<Piece>();
        let writer = Box::new(move || {
            let mut writers = [LineWriter::default(), LineWriter::default()];
            for Piece { author, stream, bytes } in queue {
                let to = if stream == Stream::Out {
                    rustix::stdio::stdout()
                } else {
                    rustix::stdio::stderr()
                };
                let rank = author.map(|(_, rank)| rank.0.into());
                let outcome = writers[stream as usize].write(rank, tags, &bytes, Patient(to));
                let credit = author.map(|(node, _)| (node, output_cost(&bytes)));
                post.send(News::Written { credit, outcome });
            }
        });
        Self { pieces, writer: Some(writer), unwritten: 0 }
    }

    pub(super) fn output(&mut self, node: usize, rank: Rank, stream: Stream, bytes: Vec<u8>) {
        self.put(Piece { author: Some((node, rank)), stream, bytes });
    }

    /// One line on standard error.
    pub(super) fn note(&mut self, line: &str) {
        let bytes = format!("{}\n", printable(line)).into();
        self.put(Piece { author: None, stream: Stream::Err, bytes });
    }

    fn put(&mut self, piece: Piece) {
        self.writer.take().map(std::thread::spawn);
        self.unwritten += usize::from(self.pieces.send(piece).is_ok());
    }
}

/// Another process may have made the terminal that we share non-blocking.
struct Patient<'a>(BorrowedFd<'a>);

impl Write for Patient<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match rustix::io::write(self.0, bytes) {
                Err(Errno::AGAIN) => crate::supervise::channel::wait(
                    &mut [PollFd::new(&self.0, PollFlags::OUT)],
                    None,
                )?,
                written => return Ok(written?),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
