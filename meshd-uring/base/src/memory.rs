//! Mapped memory: private regions that cost nothing until touched, and regions shared with other
//! processes.

#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::c_void;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::copy::{CACHE_LINE, copy};

struct Mapping {
    base: NonNull<u8>,
    len: usize,
}

impl Mapping {
    fn new(base: *mut c_void, len: usize) -> Self {
        Self { base: NonNull::new(base.cast()).expect("mmap never picks address zero"), len }
    }

    fn of(file: impl AsFd, len: usize, access: ProtFlags, flags: MapFlags) -> io::Result<Self> {
        // Touching a page past the file's end would be SIGBUS.
        if fs::fstat(&file)?.st_size.cast_unsigned() < len as u64 {
            return Err(io::Error::other("the file is shorter than its mapping"));
        }
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { mm::mmap(ptr::null_mut(), len, access, flags, file, 0) }?;
        Ok(Self::new(base, len))
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "access past the mapping");
        self.base.as_ptr().wrapping_add(offset)
    }

    #[inline]
    fn words(&self, offset: usize, count: usize) -> &[AtomicU32] {
        assert!(offset.is_multiple_of(4), "misaligned word");
        // SAFETY: in bounds and aligned, and the mapping outlives the borrow.
        unsafe {
            std::slice::from_raw_parts(self.at(offset, count.saturating_mul(4)).cast(), count)
        }
    }

    #[inline]
    fn load<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        const { assert!(size_of::<T>().is_multiple_of(4)) };
        let mut value = T::new_zeroed();
        let copies = value.as_mut_bytes().as_chunks_mut().0;
        for (copy, word) in copies.iter_mut().zip(self.words(offset, size_of::<T>() / 4)) {
            *copy = word.load(Ordering::Relaxed).to_ne_bytes();
        }
        value
    }

    /// Unmapping takes about as long as a copy, so a large mapping is left to another thread.
    fn release_aside(self) {
        const STEP: usize = 16 << 20;
        if self.len <= STEP {
            return;
        }
        let _ = crate::threads::spawn(move || {
            // In steps, since no other thread can map anything during one.
            for at in (0..self.len).step_by(STEP) {
                let len = STEP.min(self.len - at);
                // SAFETY: the range is in our mapping, which nobody reads again. Locked pages would stay.
                unsafe {
                    let _ = mm::munlock(self.at(at, len).cast(), len);
                    let _ = mm::madvise(self.at(at, len).cast(), len, mm::Advice::LinuxDontNeed);
                }
            }
        });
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
        self.prefer_huge_past(0)
    }

    /// Likewise, but not for the whole pages within the first `len` bytes.
    pub fn prefer_huge_past(self, len: usize) -> Self {
        let start = len - len % rustix::param::page_size();
        let rest = self.0.len - start;
        // SAFETY: this advice changes no byte of our own mapping.
        let _ =
            unsafe { mm::madvise(self.0.at(start, rest).cast(), rest, mm::Advice::LinuxHugepage) };
        self
    }

    #[inline]
    pub fn base(&self) -> *mut u8 {
        self.0.base.as_ptr()
    }

    /// Drops it without waiting.
    pub fn release_aside(self) {
        self.0.release_aside();
    }

    /// With no borrow of the bytes, which a GPU may be writing.
    pub fn size(&self) -> usize {
        self.0.len
    }
}

impl AsRef<[u8]> for Pages {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the mapping is ours alone, and reads as zeros until written.
        unsafe { std::slice::from_raw_parts(self.base(), self.0.len) }
    }
}

impl AsMut<[u8]> for Pages {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `as_ref`, and `&mut self` rules out other borrows.
        unsafe { std::slice::from_raw_parts_mut(self.base(), self.0.len) }
    }
}

/// The way to stop another process from seeing what is written to the [`Pages`] that it was lent.
pub struct Loan {
    /// Of the same file, and copied on write. Until then it shows the same bytes.
    private: Mapping,
    lent: usize,
}

impl Loan {
    /// Zeros, and a descriptor by which another process can read them but never write.
    pub fn new(name: &str, len: usize) -> io::Result<(Self, Pages, OwnedFd)> {
        let (file, access) = (sealable(name, len)?, ProtFlags::READ | ProtFlags::WRITE);
        let pages = Pages(Mapping::of(&file, len, access, MapFlags::SHARED)?);
        let private = Mapping::of(&file, len, access, MapFlags::PRIVATE | MapFlags::NORESERVE)?;
        fs::fcntl_add_seals(&file, SealFlags::FUTURE_WRITE | SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok((Self { private, lent: pages.base().addr() }, pages, file))
    }

    /// `pages` keep their bytes, at another address. The borrower goes on seeing them as they are now.
    pub fn end(self, pages: &mut Pages) {
        assert_eq!(pages.base().addr(), self.lent, "these pages were not lent");
        std::mem::replace(&mut pages.0, self.private).release_aside();
    }
}

fn len_of(file: &OwnedFd) -> io::Result<usize> {
    usize::try_from(fs::fstat(file)?.st_size).map_err(io::Error::other)
}

fn sealable(name: &str, len: usize) -> io::Result<OwnedFd> {
    // Sizing the file past that limit would bring a signal.
    if getrlimit(Resource::Fsize).current.is_some_and(|most| most < len as u64) {
        return Err(Errno::FBIG.into());
    }
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, len as u64)?;
    Ok(file)
}

/// A process that could shrink a file could kill the others that map it with SIGBUS.
pub(crate) fn unshrinkable(name: &str, len: usize) -> io::Result<OwnedFd> {
    let file = sealable(name, len)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// A file mapped here and in other processes. They may write at any time, so bytes are only ever
/// copied in and out, and checked after the copy.
pub struct Shared(Mapping);

impl Shared {
    /// Zeros, and the descriptor by which another process maps them.
    pub fn create(name: &str, len: usize) -> io::Result<(Self, OwnedFd)> {
        let file = unshrinkable(name, len)?;
        Ok((Self::map(&file, len)?, file))
    }

    /// Maps a file of `head + ring` bytes, and then its last `ring` again. So bytes that wrap around
    /// there lie in one piece. Both lengths are whole pages.
    pub(crate) fn map_ring(file: &OwnedFd, head: usize, ring: usize) -> io::Result<Self> {
        if len_of(file)? != head + ring {
            return Err(io::Error::other("the shared memory is of another release"));
        }
        let (access, len) = (ProtFlags::READ | ProtFlags::WRITE, head + 2 * ring);
        // SAFETY: the kernel picks the first address. The second call replaces only the end of that
        // mapping, which lies past the file's end.
        unsafe {
            let base = mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0)?;
            let mapping = Mapping::new(base, len);
            let (end, flags) = (mapping.at(head + ring, ring), MapFlags::SHARED | MapFlags::FIXED);
            mm::mmap(end.cast(), ring, access, flags, file, head as u64)?;
            Ok(Self(mapping))
        }
    }

    pub fn map_whole(file: &OwnedFd) -> io::Result<Self> {
        Self::map(file, len_of(file)?)
    }

    /// Drops it without waiting.
    pub fn release_aside(self) {
        self.0.release_aside();
    }

    /// Maps the first `len` bytes of `file`.
    pub fn map(file: impl AsFd, len: usize) -> io::Result<Self> {
        Mapping::of(file, len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED).map(Self)
    }

    #[inline]
    pub fn base(&self) -> *mut u8 {
        self.0.base.as_ptr()
    }

    #[expect(clippy::len_without_is_empty, reason = "no mapping is empty")]
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// For a participant, whom the mailbox's protocol tells when the bytes are its own.
    #[inline]
    pub fn region(&self, offset: usize, len: usize) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.0.at(offset, len), len)
    }

    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU32 {
        &self.0.words(offset, 1)[0]
    }

    #[inline]
    pub fn long_words(&self, offset: usize, count: usize) -> &[AtomicU64] {
        assert!(offset.is_multiple_of(8), "misaligned word");
        // SAFETY: in bounds and aligned, and the mapping outlives the borrow.
        unsafe {
            std::slice::from_raw_parts(self.0.at(offset, count.saturating_mul(8)).cast(), count)
        }
    }

    /// Draws a line into this core's cache, beside the one that is being polled, so that the two
    /// misses overlap.
    #[inline]
    pub fn prefetch(&self, offset: usize) {
        if offset + 4 <= self.0.len {
            std::hint::black_box(self.word(offset).load(Ordering::Relaxed));
        }
    }

    /// Asks for a line that is about to be written. Stores take effect in order, so their own misses do
    /// not overlap.
    #[inline]
    pub fn prefetch_for_writing(&self, offset: usize) {
        let line = self.base().wrapping_add(offset);
        // SAFETY: a prefetch changes nothing, and never faults.
        unsafe {
            std::cfg_select! {
                target_arch = "x86_64" => asm!("prefetchw [{}]", in(reg) line, options(nostack)),
                target_arch = "aarch64" => asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack)),
                _ => _ = line,
            }
        }
    }

    /// What lies past the end is left out.
    #[inline]
    pub fn prefetch_range(&self, offset: usize, len: usize) {
        (offset..offset + len).step_by(CACHE_LINE).for_each(|at| self.prefetch(at));
    }

    /// Word by word, for a record that may be written meanwhile, as under a sequence lock.
    #[inline]
    pub fn load<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        self.0.load(offset)
    }

    /// Word by word, for records that may be loaded meanwhile.
    #[inline]
    pub fn store(&self, offset: usize, records: &(impl IntoBytes + Immutable + ?Sized)) {
        let (values, []) = records.as_bytes().as_chunks() else { panic!("not whole words") };
        for (&value, word) in values.iter().zip(self.0.words(offset, values.len())) {
            word.store(u32::from_ne_bytes(value), Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: both are valid for that length.
        unsafe { copy(into.as_mut_ptr(), self.0.at(offset, into.len()), into.len()) }
    }

    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: both are valid for that length, and a `Shared` is always mapped for writing.
        unsafe { copy(self.0.at(offset, bytes.len()), bytes.as_ptr(), bytes.len()) }
    }
}

/// A file that others write and we only read.
pub struct ReadOnly(Mapping);

impl ReadOnly {
    pub fn map_whole(file: &OwnedFd) -> io::Result<Self> {
        Self::map(file, len_of(file)?)
    }

    /// Maps the first `len` bytes of `file`.
    pub fn map(file: impl AsFd, len: usize) -> io::Result<Self> {
        Mapping::of(file, len, ProtFlags::READ, MapFlags::SHARED).map(Self)
    }

    pub fn bytes(&self) -> *const [u8] {
        ptr::slice_from_raw_parts(self.0.base.as_ptr(), self.0.len)
    }

    /// Drops it without waiting.
    pub fn release_aside(self) {
        self.0.release_aside();
    }

    /// The writer may be changing the bytes, so the caller checks afterwards that it was not.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: both are valid for that length.
        unsafe { copy(into.as_mut_ptr(), self.0.at(offset, into.len()), into.len()) }
    }

    /// For bytes that the writer has promised to leave alone.
    pub fn region(&self, offset: usize, len: usize) -> *const [u8] {
        ptr::slice_from_raw_parts(self.0.at(offset, len), len)
    }

    /// Word by word, and relaxed, which is all that read-only memory allows.
    pub fn load<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        self.0.load(offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_borrower_cannot_write_and_sees_nothing_that_is_written_after_the_loan() {
        let (loan, mut pages, file) = Loan::new("test", 8192).unwrap();
        assert!(Shared::map_whole(&file).is_err());
        assert!(rustix::io::write(&file, &[1]).is_err() && fs::ftruncate(&file, 0).is_err());
        let borrowed = ReadOnly::map_whole(&file).unwrap();
        pages.as_mut().fill(1);
        assert_eq!(borrowed.load::<[u8; 4]>(0), [1; 4]);

        loan.end(&mut pages);
        pages.as_mut()[..2].fill(2);
        assert_eq!((&pages.as_ref()[..4], pages.as_ref()[8191]), (&[2, 2, 1, 1][..], 1));
        assert_eq!(borrowed.load::<[u8; 4]>(0), [1; 4]);
    }
}
