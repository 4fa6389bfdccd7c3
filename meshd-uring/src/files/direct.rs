//! Writing a large file past the page cache, which would cost a copy and the finding of pages for it.
//!
//! Each such write waits for the disk. So a thread does them, while the caller fills the next buffer.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use anyhow::Result;
use meshd_base::memory::Pages;
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

/// The length of a write, and what its place must be a multiple of.
pub(super) const WRITE: usize = 4 << 20;
const BUFFERS: usize = 4;

pub(super) struct DirectWriter {
    filling: Option<Pages>,
    filled: usize,
    full: Sender<Pages>,
    empty: Receiver<Pages>,
    /// It gives the place at which it has stopped.
    thread: JoinHandle<io::Result<u64>>,
}

fn set_direct(file: &File, is_direct: bool) -> io::Result<()> {
    let mut flags = fcntl_getfl(file)?;
    flags.set(OFlags::DIRECT, is_direct);
    Ok(fcntl_setfl(file, flags)?)
}

impl DirectWriter {
    /// It fails where the file system cannot do it. Nobody else may use `file` until the finish.
    pub(super) fn start(file: &File, mut at: u64) -> Result<Self> {
        let ((full, to_write), (written, empty)) = (mpsc::channel::<Pages>(), mpsc::channel());
        for _ in 0..BUFFERS {
            written.send(Pages::new(WRITE)?.prefer_huge()).expect("we have the receiver");
        }
        let shared = file.try_clone()?;
        let thread = meshd_base::threads::spawn(move || {
            for buffer in to_write {
                shared.write_all_at(buffer.as_ref(), at)?;
                at += WRITE as u64;
                let _ = written.send(buffer);
            }
            Ok(at)
        })?;
        set_direct(file, true)?;
        Ok(Self { filling: None, filled: 0, full, empty, thread })
    }

    /// Says whether it goes on. If not, the finish gives the cause.
    pub(super) fn write(&mut self, mut bytes: &[u8]) -> bool {
        while !bytes.is_empty() {
            let Some(mut buffer) = self.filling.take().or_else(|| self.empty.recv().ok()) else {
                return false;
            };
            let piece;
            (piece, bytes) = bytes.split_at(bytes.len().min(WRITE - self.filled));
            buffer.as_mut()[self.filled..][..piece.len()].copy_from_slice(piece);
            self.filled = (self.filled + piece.len()) % WRITE;
            if self.filled > 0 {
                self.filling = Some(buffer);
            } else if self.full.send(buffer).is_err() {
                return false;
            }
        }
        true
    }

    /// Returns once all is written.
    pub(super) fn finish(self, file: &File) -> io::Result<()> {
        drop(self.full);
        let at = self.thread.join().expect("nobody panics");
        set_direct(file, false)?;
        let rest = self.filling.as_ref().map_or(&[][..], |it| &it.as_ref()[..self.filled]);
        file.write_all_at(rest, at?)
    }
}

#[test]
fn pieces_of_any_length_land_in_order_behind_what_was_there() {
    // A temporary directory in memory may refuse direct writes.
    let beside_this_test = std::env::current_exe().unwrap();
    let file = tempfile::tempfile_in(beside_this_test.parent().unwrap()).unwrap();
    let bytes: Vec<u8> = (0..=250).cycle().take(7 * WRITE + 1234).collect();
    file.write_all_at(&bytes[..WRITE], 0).unwrap();

    let mut writer = DirectWriter::start(&file, WRITE as u64).unwrap();
    assert!(bytes[WRITE..].chunks(1_000_003).all(|piece| writer.write(piece)));
    writer.finish(&file).unwrap();

    let mut read = Vec::new();
    io::Read::read_to_end(&mut &file, &mut read).unwrap();
    assert!(read == bytes);
}
