//! Proof of the fleet's key, and the protection of what follows. No I/O but the key's file.
//!
//! The formats are the core's, which hosts with no allocator share.

mod crypto;
mod key;

pub(crate) use crypto::Noise;
pub use key::Key;
pub(crate) use mesh_core::secure::{Forged, Lane, RECORD_OVERHEAD, Rejection, Terms, answer};

pub(crate) type Initiator = mesh_core::secure::Initiator<Noise>;
pub(crate) type Session = mesh_core::secure::Session<crypto::Aead>;

#[cfg(test)]
mod tests;
