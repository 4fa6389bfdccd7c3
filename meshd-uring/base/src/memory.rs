//! Mapped memory: private regions that cost nothing until touched, and regions shared with other
//! processes.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

struct Mapping {
    base: NonNull<u8>,
    len: usize,
}

impl Mapping {
    fn new(base: *mut std::ffi::c_void, len: usize) -> Self {
        Self { base: NonNull::new(base.cast()).expect("mmap never picks address zero"), len }
    }
}

// SAFETY: a mapping belongs to the process, not to the thread that made it.
unsafe impl Send for Mapping {}
// SAFETY: the wrappers below write through `&self` only to memory that is shared by design.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole of a mapping that we made, and every borrow of it has ended.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
    }
}

/// Zeroed private memory whose pages the kernel supplies on first touch.
pub struct Pages(Mapping);

impl Pages {
    pub fn new(len: usize) -> io::Result<Self> {
        let len = len.max(1);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, flags) }?;
        Ok(Self(Mapping::new(base, len)))
    }

    /// For memory that is copied through in bulk, where the kernel allows it.
    pub fn prefer_huge(self) -> Self {
        // SAFETY: this advice changes no byte of our own mapping.
        let _ = unsafe { mm::madvise(self.base().cast(), self.0.len, mm::Advice::LinuxHugepage) };
        self
    }

    pub fn base(&self) -> *mut u8 {
        self.0.base.as_ptr()
    }
}

impl AsRef<[u8]> for Pages {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the mapping is ours alone, and reads as zeros until written.
        unsafe { std::slice::from_raw_parts(self.base(), self.0.len) }
    }
}

impl AsMut<[u8]> for Pages {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `as_ref`, and `&mut self` rules out other borrows.
        unsafe { std::slice::from_raw_parts_mut(self.base(), self.0.len) }
    }
}

/// A file mapped here and in other processes. They may write at any time, so bytes are only ever
/// copied in and out, and checked after the copy.
pub struct Shared(Mapping);

impl Shared {
    /// Zeros, and the descriptor by which another process maps them.
    pub fn create(name: &str, len: usize) -> io::Result<(Self, OwnedFd)> {
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, len as u64)?;
        // A process that could shrink the file could kill us with SIGBUS.
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok((Self::map(&file, len)?, file))
    }

    pub fn map_whole(file: &OwnedFd) -> io::Result<Self> {
        Self::map(file, usize::try_from(fs::fstat(file)?.st_size).map_err(io::Error::other)?)
    }

    /// Maps the first `len` bytes of `file`, which must be that long.
    pub fn map(file: impl AsFd, len: usize) -> io::Result<Self> {
        Self::map_for(ProtFlags::READ | ProtFlags::WRITE, file, len)
    }

    /// The same for a reader, whose loads must all be relaxed.
    pub fn map_read_only(file: impl AsFd, len: usize) -> io::Result<Self> {
        Self::map_for(ProtFlags::READ, file, len)
    }

    fn map_for(access: ProtFlags, file: impl AsFd, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }?;
        Ok(Self(Mapping::new(base, len)))
    }

    pub fn base(&self) -> *mut u8 {
        self.0.base.as_ptr()
    }

    #[expect(clippy::len_without_is_empty, reason = "no mapping is empty")]
    pub fn len(&self) -> usize {
        self.0.len
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.0.len && len <= self.0.len - offset, "access past the mapping");
        self.base().wrapping_add(offset)
    }

    /// For a participant, whom the mailbox's protocol tells when the bytes are its own.
    pub fn region(&self, offset: usize, len: usize) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.at(offset, len), len)
    }

    pub fn word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4), "misaligned word");
        // SAFETY: in bounds and aligned, and the mapping outlives the borrow.
        unsafe { AtomicU32::from_ptr(self.at(offset, 4).cast()) }
    }

    pub fn long_words(&self, offset: usize, count: usize) -> &[AtomicU64] {
        assert!(offset.is_multiple_of(8), "misaligned word");
        // SAFETY: in bounds and aligned, and the mapping outlives the borrow.
        unsafe {
            std::slice::from_raw_parts(self.at(offset, count.saturating_mul(8)).cast(), count)
        }
    }

    /// Draws a line into this core's cache, beside the one that is being polled, so that the two
    /// misses overlap.
    pub fn prefetch(&self, offset: usize) {
        if offset + 4 <= self.0.len {
            std::hint::black_box(self.word(offset).load(Ordering::Relaxed));
        }
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: in bounds, and no slice of the mapping exists for `into` to overlap.
        unsafe { self.at(offset, into.len()).copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: in bounds, and no slice of the mapping exists for `bytes` to overlap.
        unsafe {
            self.at(offset, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }
}
