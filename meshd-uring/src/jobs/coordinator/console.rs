//! The coordinator's standard output and error, or a detached job's spool. A thread writes them, so a slow reader delays only
//! the ranks' output, and never their fences or their end.

use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, mpsc};

use mesh_core::job::Rank;
use meshd_base::user_text::printable;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::News;
use crate::exec::{LineWriter, Stream};
use crate::jobs::spool::Spool;
use crate::supervise::inbox::Post;

struct Piece {
    /// A node and a rank, or nobody for a line of our own.
    author: Option<(usize, Rank)>,
    stream: Stream,
    bytes: Vec<u8>,
}

struct Writer {
    tags: bool,
    lines: [LineWriter; 2],
    spool: Option<Spool>,
    post: Post<News>,
}

pub(super) struct Console {
    writer: Arc<Mutex<Writer>>,
    /// To the thread, once there has been something to write.
    pieces: Option<mpsc::Sender<Piece>>,
    /// Pieces for which no [`News::Written`] has come.
    pub unwritten: usize,
}

impl Console {
    pub(super) fn new(tags: bool, post: Post<News>) -> Self {
        let writer =
            Arc::new(Mutex::new(Writer { tags, lines: Default::default(), spool: None, post }));
        Self { writer, pieces: None, unwritten: 0 }
    }

    pub(super) fn spool_to(&mut self, spool: Spool) {
        self.writer.lock().expect("nobody panics").spool = Some(spool);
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
        if self.pieces.is_none() {
            let ((pieces, queue), writer) = (mpsc::channel(), self.writer.clone());
            let work = move || queue.iter().for_each(|piece| write(&writer, piece));
            self.pieces = meshd_base::threads::spawn(work).is_ok().then_some(pieces);
        }
        self.unwritten += 1;
        match &self.pieces {
            Some(pieces) => pieces.send(piece).expect("the thread outlives us"),
            // At the limit on processes, which the ranks may have used up.
            None => write(&self.writer, piece),
        }
    }
}

/// The rows and columns of standard output, or zeros if it is no terminal.
pub(super) fn terminal_size() -> (u16, u16) {
    rustix::termios::tcgetwinsize(io::stdout()).map_or((0, 0), |size| (size.ws_row, size.ws_col))
}

fn write(writer: &Mutex<Writer>, Piece { author, stream, bytes }: Piece) {
    let Writer { tags, lines, spool, post } = &mut *writer.lock().expect("nobody panics");
    let to = match stream {
        Stream::Out => rustix::stdio::stdout(),
        Stream::Err => rustix::stdio::stderr(),
    };
    let rank = author.map(|(_, rank)| rank.0);
    let outcome = match spool {
        Some(spool) => {
            spool.add(rank, stream, &bytes);
            spool
                .missing()
                .filter(|_| rank.is_some())
                .into_iter()
                .for_each(|it| post.send(News::Missing(it)));
            Ok(())
        }
        None => lines[stream as usize].write(rank.map(u64::from), *tags, &bytes, Patient(to)),
    };
    let output = author.map(|(node, _)| (node, stream, bytes.len()));
    post.send(News::Written { output, outcome });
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
