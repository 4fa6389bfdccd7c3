//! How the two ends of a round link come to share memory, or find that they cannot.
//!
//! The lower id makes a memory file with a random name, and sends an OFFER that says where it is in
//! `/proc`. The kernel lets only the same user open it there, and only the offer tells the name. The
//! higher id sends an ANSWER. Nothing else is sent until then, so no frame can pass another.

use std::fs;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use mesh_core::Malformed;
use meshd_base::memory::Shared;
use meshd_base::random;
use rustix::fs::{Mode, OFlags, SealFlags};
use rustix::net::{getpeername, getsockname};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{ANSWER, OFFER, SharedMemory, frame, head_of, memory_len};
use crate::links::transport::{Context, Fault, Transport};

const RINGS: &str = "mesh-link";

/// Where a peer on this host finds a memory file of ours. All zeros offer nothing.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Offer {
    pid: U32,
    fd: U32,
    name: [u8; 16],
}

impl Offer {
    /// `create` makes the file under the name that it is given, which begins with `kind`.
    pub(super) fn make<T>(
        kind: &str,
        create: impl FnOnce(&str) -> io::Result<(T, OwnedFd)>,
    ) -> io::Result<(Self, T, OwnedFd)> {
        let mut offer =
            Self { pid: std::process::id().into(), fd: 0.into(), name: random::bytes() };
        let (memory, file) = create(&offer.file_name(kind))?;
        offer.fd = file.as_raw_fd().cast_unsigned().into();
        Ok((offer, memory, file))
    }

    fn file_name(&self, kind: &str) -> String {
        format!("{kind}-{}", hex::encode(self.name))
    }

    pub(super) fn open(&self, kind: &str, access: OFlags) -> io::Result<OwnedFd> {
        // From another host or pid namespace the path leads to anything, so this does not yet open it.
        let path = format!("/proc/{}/fd/{}", self.pid, self.fd);
        let handle = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
        if fs::read_link(&path)? != format!("/memfd:{} (deleted)", self.file_name(kind)) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let file = rustix::fs::open(path, access | OFlags::CLOEXEC, Mode::empty())?;
        if !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(file)
    }

    fn make_rings(len: usize) -> Option<(Self, Shared, OwnedFd)> {
        Self::make(RINGS, |name| Shared::create(name, len)).ok()
    }

    fn map(&self, len: usize) -> io::Result<Shared> {
        Shared::map(self.open(RINGS, OFlags::RDWR)?, len)
    }
}

/// Whether both ends of the connection are in this network namespace.
fn is_local(socket: BorrowedFd<'_>) -> bool {
    let ip = |address| Some(SocketAddr::try_from(address).ok()?.ip().to_canonical());
    let theirs = getpeername(socket).ok().flatten().and_then(ip);
    theirs.is_some_and(|it| it.is_loopback() || getsockname(socket).ok().and_then(ip) == theirs)
}

/// A round link's transport until the ANSWER.
pub(in crate::links) struct Negotiation {
    is_lower: bool,
    len: usize,
    /// With its descriptor, which the peer opens.
    offered: Option<(Shared, OwnedFd)>,
}

impl Negotiation {
    pub(in crate::links) fn begin(
        Context { link, ring, core, peer, .. }: &mut Context<'_>,
    ) -> Self {
        let (is_lower, len) = (core.config().id < *peer, memory_len(core.config().roster_size));
        let mut offered = None;
        if is_lower {
            let made = is_local(ring.fd(&link.socket)).then(|| Offer::make_rings(len)).flatten();
            let offer = made.map_or_else(Offer::new_zeroed, |(offer, memory, file)| {
                offered = Some((memory, file));
                offer
            });
            link.put(ring, &frame(OFFER, offer.as_bytes()), &[]);
            link.flush(ring);
        }
        Self { is_lower, len, offered }
    }

    /// The memory that the link is to use, if any.
    fn take(&mut self, frame: &[u8]) -> Result<Option<Shared>, Malformed> {
        if self.is_lower {
            let is_accepted = head_of(frame, ANSWER)?.starts_with(&[1]);
            let memory = self.offered.take().map(|(memory, _)| memory);
            return if is_accepted { memory.ok_or(Malformed).map(Some) } else { Ok(None) };
        }
        let (offer, _) = Offer::read_from_prefix(head_of(frame, OFFER)?).map_err(|_| Malformed)?;
        Ok(offer.map(self.len).ok())
    }

    /// Returns the transport that takes its place, once that is agreed on.
    pub(in crate::links) fn receive(
        &mut self,
        Context { link, ring, core, .. }: &mut Context<'_>,
    ) -> Result<Option<Transport>, Fault> {
        let Some(memory) = link.next_frame(ring, |frame| self.take(frame))? else {
            ring.receive(&link.socket);
            return Ok(None);
        };
        if !self.is_lower {
            link.put(ring, &frame(ANSWER, &[memory.is_some().into()]), &[]);
            link.flush(ring);
        }
        let Some(memory) = memory else { return Ok(Some(Transport::over_tcp(link))) };
        let shared = SharedMemory::new(memory, self.is_lower, core.config().roster_size);
        Ok(Some(Transport::Shared(shared)))
    }
}

#[test]
fn only_the_file_that_was_offered_is_mapped_and_only_while_it_is_open() {
    let (offer, memory, file) = Offer::make_rings(4096).unwrap();
    memory.write(0, b"same");
    assert_eq!(offer.map(4096).unwrap().load::<[u8; 4]>(0), *b"same");

    assert!(offer.map(8192).is_err());
    assert!(Offer { name: [0; 16], ..offer }.map(4096).is_err());
    assert!(Offer::new_zeroed().map(4096).is_err());
    drop(file);
    assert!(offer.map(4096).is_err());
}
