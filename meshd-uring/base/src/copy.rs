//! Copies of memory that other processes share, and of long parts.

#![allow(unsafe_code)]

use std::ffi::c_void;

pub(crate) const CACHE_LINE: usize = 64;
/// On AMD processors, glibc uses `rep movsb` only for less than a core's cache holds. Its other loop first fetches
/// each line that it writes over.
const PIECE: usize = 256 << 10;

/// As `copy_from_slice`, and faster for long slices.
#[inline]
pub fn copy_slice(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    // SAFETY: both are that long.
    unsafe { copy(to.as_mut_ptr(), from.as_ptr(), from.len()) }
}

/// The two may overlap. Another thread or process may be writing the bytes, which at worst gives wrong ones.
///
/// # Safety
/// `to` is valid for writes of `len` bytes, and `from` for reads.
#[inline]
pub unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    let spoils_later_pieces = to.addr().wrapping_sub(from.addr()) < len;
    // SAFETY: the caller's promise covers each piece.
    unsafe {
        if len <= PIECE || spoils_later_pieces {
            return memmove(to, from, len);
        }
        for at in (0..len).step_by(PIECE) {
            memmove(to.add(at), from.add(at), PIECE.min(len - at));
        }
    }
}

/// The compiler takes its own copies to be free of races, and atomics are too slow for megabytes. So this
/// calls C's `memmove` through a pointer that the compiler cannot see into.
///
/// # Safety
/// As for [`copy`].
#[inline]
unsafe fn memmove(to: *mut u8, from: *const u8, len: usize) {
    type Memmove = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    static MEMMOVE: Memmove = nix::libc::memmove;
    // SAFETY: the static is initialised, and the rest is the caller's promise.
    unsafe { (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), len) };
}

/// Copies in short chunks, and gives `work` each chunk's copy with its offset. A copy mostly waits for memory,
/// so work that only computes is done meanwhile.
#[inline]
pub fn copy_interleaved(to: &mut [u8], from: &[u8], mut work: impl FnMut(usize, &[u8])) {
    assert_eq!(to.len(), from.len());
    let done = std::cfg_select! {
        target_arch = "x86_64" => match is_x86_feature_detected!("avx") {
            // SAFETY: the processor has AVX.
            true => unsafe { copy_whole_chunks(to, from, &mut work) },
            false => 0,
        },
        _ => 0,
    };
    copy_slice(&mut to[done..], &from[done..]);
    work(done, &to[done..]);
}

/// Returns how much the whole chunks came to.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn copy_whole_chunks(to: &mut [u8], from: &[u8], work: &mut impl FnMut(usize, &[u8])) -> usize {
    /// The processor can have about so many stores under way. Shorter chunks only add calls.
    const CHUNK: usize = 1 << 10;

    let chunks = to.as_chunks_mut::<CHUNK>().0.iter_mut().zip(from.as_chunks::<CHUNK>().0);
    for (index, (to, from)) in chunks.enumerate() {
        for (to, from) in to.as_chunks_mut::<32>().0.iter_mut().zip(from.as_chunks::<32>().0) {
            // SAFETY: it copies those 32 bytes. Of anything but assembly the compiler would make a `memcpy`,
            // which at times goes downward, and writes the ends twice.
            unsafe {
                std::arch::asm!(
                    "vmovdqu {vector}, [{from}]",
                    "vmovdqu [{to}], {vector}",
                    from = in(reg) from.as_ptr(),
                    to = in(reg) to.as_mut_ptr(),
                    vector = out(ymm_reg) _,
                    options(nostack, preserves_flags),
                );
            }
        }
        work(index * CHUNK, to);
    }
    from.len() - from.len() % CHUNK
}

/// If not, the non-temporal copies here are ordinary ones.
pub(crate) fn has_non_temporal_stores() -> bool {
    std::cfg_select! {
        target_arch = "x86_64" => is_x86_feature_detected!("avx"),
        _ => false,
    }
}

/// What a non-temporal copy does with the lines that it reads.
#[derive(Clone, Copy)]
pub enum Source {
    /// They stay in the cache.
    Kept,
    /// They are too many for the cache, and would only push others out.
    Dropped,
}

/// Copies to memory that is not in this core's cache, and need not be afterwards. With AVX the stores go past the
/// caches, so no line is fetched just to be written over.
///
/// # Safety
/// `to` is valid for writes of `len` bytes, `from` is valid for reads, and they do not overlap.
pub unsafe fn copy_non_temporal(to: *mut u8, from: *const u8, len: usize, source: Source) {
    #[cfg(target_arch = "x86_64")]
    if has_non_temporal_stores() {
        // SAFETY: such a processor has AVX, and the rest is the caller's promise.
        return unsafe { copy_with_avx(to, from, len, source) };
    }
    // SAFETY: the caller's promise.
    unsafe { copy(to, from, len) }
}

/// # Safety
/// As for [`copy_non_temporal`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_with_avx(to: *mut u8, from: *const u8, len: usize, source: Source) {
    use std::arch::x86_64::{
        __m256i, _MM_HINT_NTA, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256,
    };
    // Reading ahead saves a fifth of the copy. A prefetch past the end does not fault.
    const AHEAD: usize = 1 << 10;

    let start = to.align_offset(CACHE_LINE).min(len);
    let end = len - (len - start) % CACHE_LINE;
    // SAFETY: the caller's promise covers each range, and the stores are aligned.
    unsafe {
        copy(to, from, start);
        for line in (start..end).step_by(CACHE_LINE) {
            if let Source::Dropped = source {
                _mm_prefetch::<_MM_HINT_NTA>(from.wrapping_add(line + AHEAD).cast());
            }
            let (to, from) = (to.add(line).cast::<__m256i>(), from.add(line).cast::<__m256i>());
            for at in 0..CACHE_LINE / size_of::<__m256i>() {
                _mm256_stream_si256(to.add(at), _mm256_loadu_si256(from.add(at)));
            }
        }
        // Nothing else orders such stores before the word that announces them.
        _mm_sfence();
        copy(to.add(end), from.add(end), len - end);
    }
}

/// Copies `from` both to `kept`, and to `to` as [`copy_non_temporal`] does. The stores of the two overlap. Each byte
/// is read once, so they are equal even if another process writes to `from`.
///
/// # Safety
/// `to` is valid for writes of that length, and overlaps neither slice.
pub unsafe fn copy_twice(to: *mut u8, kept: &mut [u8], from: &[u8]) {
    assert_eq!(kept.len(), from.len());
    let done = std::cfg_select! {
        target_arch = "x86_64" => match has_non_temporal_stores() && to.addr().is_multiple_of(32) {
            // SAFETY: such a processor has AVX, and the rest is the caller's promise.
            true => unsafe { copy_whole_vectors_twice(to, kept, from) },
            false => 0,
        },
        _ => 0,
    };
    let rest = &mut kept[done..];
    copy_slice(rest, &from[done..]);
    // SAFETY: the caller's promise.
    unsafe { copy(to.add(done), rest.as_ptr(), rest.len()) }
}

/// Returns how much the whole vectors came to.
///
/// # Safety
/// As for [`copy_twice`], and `to` is aligned to a vector.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn copy_whole_vectors_twice(to: *mut u8, kept: &mut [u8], from: &[u8]) -> usize {
    let vectors = kept.as_chunks_mut::<32>().0.iter_mut().zip(from.as_chunks::<32>().0);
    for (index, (kept, from)) in vectors.enumerate() {
        // SAFETY: it copies those 32 bytes. Of anything but assembly the compiler might make two loads.
        unsafe {
            std::arch::asm!(
                "vmovdqu {vector}, [{from}]",
                "vmovntdq [{to}], {vector}",
                "vmovdqu [{kept}], {vector}",
                from = in(reg) from.as_ptr(),
                to = in(reg) to.add(index * 32),
                kept = in(reg) kept.as_mut_ptr(),
                vector = out(ymm_reg) _,
                options(nostack, preserves_flags),
            );
        }
    }
    std::arch::x86_64::_mm_sfence();
    from.len() - from.len() % 32
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn a_long_copy_is_right_however_its_ranges_overlap() {
        let len = 2 * PIECE + 100;
        let before: Vec<u8> = (0..=250).cycle().take(3 * len).collect();
        for to in [0, len - PIECE, len - 1, len, len + 1, len + PIECE, 2 * len - 1, 2 * len] {
            let (mut bytes, mut wanted) = (before.clone(), before.clone());
            let base = bytes.as_mut_ptr();
            // SAFETY: both ranges are within the bytes.
            unsafe { copy(base.add(to), base.add(len), len) };
            wanted.copy_within(len..2 * len, to);
            assert!(bytes == wanted, "to {to}");
        }
    }

    #[test]
    fn the_chunks_of_a_copy_come_in_order_and_make_up_all_of_it() {
        for len in [0, 1, 1023, 1024, 1025, 5000] {
            let from: Vec<u8> = (1..=251).cycle().take(len).collect();
            let (mut to, mut seen) = (vec![0; len], Vec::new());
            copy_interleaved(&mut to, &from, |at, copy| {
                assert_eq!(at, seen.len());
                seen.extend_from_slice(copy);
            });
            assert!(to == from && seen == from, "{len} bytes");
        }
    }

    #[test]
    fn two_copies_are_equal_however_their_source_changes() {
        const LEN: usize = 8192 + 7;
        let (memory, _file) = crate::memory::Shared::create("test", 4 * 8192).unwrap();
        let is_over = AtomicBool::new(false);
        let (mut kept, mut other) = (vec![0; LEN], vec![0; LEN]);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for byte in (0..=255).cycle().take_while(|_| !is_over.load(Relaxed)) {
                    memory.write(0, &[byte; LEN]);
                }
            });
            let differs = (0..20_000).any(|turn| {
                let to = 2 * 8192 + turn % 2;
                // SAFETY: the two regions are apart, and the first is only copied.
                unsafe {
                    copy_twice(memory.region(to, LEN).cast(), &mut kept, &*memory.region(0, LEN))
                };
                memory.read(to, &mut other);
                kept != other
            });
            is_over.store(true, Relaxed);
            assert!(!differs);
        });
    }

    #[test]
    fn a_non_temporal_copy_writes_just_its_range_at_any_alignment() {
        let from: Vec<u8> = (1..=255).collect();
        for start in 0..CACHE_LINE {
            for len in 0..from.len() {
                let mut to = vec![0; 400];
                // SAFETY: both are long enough.
                unsafe {
                    copy_non_temporal(
                        to[start..].as_mut_ptr(),
                        from[1..].as_ptr(),
                        len,
                        Source::Dropped,
                    )
                };
                assert_eq!(
                    to,
                    [&vec![0; start], &from[1..=len], &vec![0; 400 - start - len]].concat()
                );
            }
        }
    }
}
