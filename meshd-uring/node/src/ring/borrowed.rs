//! Sends and receives on the caller's own memory. They never wait, so the kernel is done with that
//! memory by the time they return.

use std::io::IoSlice;
use std::os::fd::AsFd;

use rustix::io::Errno;

use super::{Backend, Operation, Ring, Socket, epoll};

/// Fewer bytes are copied, so that one system call serves every peer.
const WORTH_A_CALL: usize = 32 << 10;

impl<Tag: Copy> Ring<Tag> {
    /// Puts `bytes`, for which the outbox has room, behind what is staged. What the socket takes at
    /// once is not copied.
    pub(crate) fn stage_or_send(&mut self, socket: &Socket, mut bytes: &[u8]) {
        if bytes.len() >= WORTH_A_CALL && !self.slot(socket).is_doing(Operation::Send) {
            bytes = &bytes[self.send_at_once(socket, bytes)..];
        }
        self.outbox(socket)[..bytes.len()].copy_from_slice(bytes);
        self.stage(socket, bytes.len());
    }

    /// As [`write`](Self::write), but of many bytes it takes little more than the socket takes at once,
    /// which spares their copy. [`Done::Sent`](super::Done::Sent) says when to offer the rest.
    pub fn write_through(&mut self, socket: &Socket, bytes: &[u8]) -> usize {
        /// Enough to have the ring wait for room.
        const LEFT_WAITING: usize = 64;
        if bytes.len() < WORTH_A_CALL {
            return self.write(socket, bytes);
        } else if !self.is_flushed(socket) {
            return 0;
        }
        let sent = self.send_at_once(socket, bytes);
        sent + self.write(socket, &bytes[sent..bytes.len().min(sent + LEFT_WAITING)])
    }

    /// Sends what is staged, and then `bytes`. Says how many of those the socket took.
    fn send_at_once(&mut self, socket: &Socket, bytes: &[u8]) -> usize {
        let (slot, backend) = self.slot_and_backend(socket);
        assert!(!slot.is_doing(Operation::Send), "bytes would change places");
        let (fd, staged) = (slot.fd.as_fd(), &*slot.outbox.filled());
        let (staged_len, pieces) = (staged.len(), [staged, bytes].map(IoSlice::new));
        let sent = match backend {
            Backend::Uring(uring) => uring.send_at_once(fd, &pieces),
            Backend::Epoll(_) => epoll::send_at_once(fd, &pieces),
        };
        // An error shows again when the outbox is flushed.
        let sent = sent.unwrap_or(0);
        slot.outbox.drain(sent.min(staged_len));
        slot.outbox.make_room();
        sent.saturating_sub(staged_len)
    }

    /// Receives what is there, past the inbox. It fails with `AGAIN` if nothing is.
    pub(crate) fn receive_into(
        &mut self,
        socket: &Socket,
        place: &mut [u8],
    ) -> Result<usize, Errno> {
        let (slot, backend) = self.slot_and_backend(socket);
        assert!(
            !slot.is_doing(Operation::Receive) && slot.inbox.is_empty(),
            "bytes would change places"
        );
        match backend {
            Backend::Uring(uring) => uring.receive_at_once(slot.fd.as_fd(), place),
            Backend::Epoll(_) => epoll::receive_at_once(slot.fd.as_fd(), place),
        }
    }
}
