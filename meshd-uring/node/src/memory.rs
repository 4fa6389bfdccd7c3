//! The memory that a node gives its core.

#![allow(unsafe_code)]

use meshd_base::memory::Pages;

pub enum Memory {
    /// A group's.
    Own(Pages),
    Borrowed(BorrowedPart),
}

/// A part that the core reads where its participant has it.
#[derive(Clone, Copy)]
pub struct BorrowedPart(*const [u8]);

impl BorrowedPart {
    /// # Safety
    /// `bytes` stay readable until the round completes, or the participant is evicted or leaves, or the core
    /// [stops borrowing](mesh_core::Core::stop_borrowing). They are only copied, sealed and reduced, so another
    /// process that writes there changes the result at worst.
    pub unsafe fn new(bytes: *const [u8]) -> Self {
        Self(bytes)
    }
}

impl Memory {
    #[inline]
    pub fn pages(&mut self) -> &mut Pages {
        let Self::Own(pages) = self else { unreachable!("the core only reads a borrowed part") };
        pages
    }
}

impl AsRef<[u8]> for Memory {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Own(pages) => pages.as_ref(),
            // SAFETY: the promise of whoever made it.
            Self::Borrowed(BorrowedPart(bytes)) => unsafe { &**bytes },
        }
    }
}

impl AsMut<[u8]> for Memory {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        self.pages().as_mut()
    }
}
