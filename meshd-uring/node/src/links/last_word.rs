//! What an agent whose daemon has ended sends to its coordinator's daemon, in place of a handshake.
//!
//! The token is a secret that the coordinator gave it over a sealed stream. It is sent only once the
//! agent's processes are dead, so nobody can forge that news, and to repeat it does no harm.

use zerocopy::{FromBytes, Immutable, IntoBytes};

const MAGIC: [u8; 4] = *b"gone";

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct LastWord {
    magic: [u8; 4],
    pub token: [u8; 16],
    pub cause: u8,
}

impl LastWord {
    pub fn new(token: [u8; 16], cause: u8) -> Self {
        Self { magic: MAGIC, token, cause }
    }

    /// It is so short that it arrives whole.
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        Self::read_from_prefix(bytes).ok().map(|(word, _)| word).filter(|word| word.magic == MAGIC)
    }
}
