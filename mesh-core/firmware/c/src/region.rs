//! The host's memory, as a pointer and a length.

#![allow(unsafe_code)]

use core::ptr::NonNull;

use crate::error::Error;

/// It makes a slice only for the length of a call, so the host may use the bytes between calls.
pub struct Region(NonNull<[u8]>);

impl Region {
    /// # Safety
    ///
    /// Whenever the region is used, `start` is good for `len` bytes that nothing else is using.
    /// `as_mut` needs them to be writable.
    pub unsafe fn new<T>(start: *const T, len: usize) -> Result<Self, Error> {
        let start = if len == 0 { Some(NonNull::dangling()) } else { NonNull::new(start as _) };
        Ok(Self(NonNull::slice_from_raw_parts(start.ok_or(Error::Null)?, len)))
    }
}

impl AsRef<[u8]> for Region {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the caller of `new` vouched for the bytes.
        unsafe { self.0.as_ref() }
    }
}

impl AsMut<[u8]> for Region {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the caller of `new` vouched for the bytes, and `&mut self` makes this the only slice.
        unsafe { self.0.as_mut() }
    }
}
