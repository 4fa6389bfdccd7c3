//! Proof of the fleet's key, and the protection of what follows. No I/O but the key's file.
//!
//! The formats are the core's, which hosts with no allocator share.

pub mod aegis;
mod crypto;
mod key;

pub use crypto::Noise;
pub use key::Key;
pub use mesh_core::secure::{Forged, Lane, RECORD_OVERHEAD, Rejection, TAG_LEN, Terms, answer};

pub type Initiator = mesh_core::secure::Initiator<Noise>;
pub type Session = mesh_core::secure::Session<crypto::Aead>;

#[cfg(test)]
mod tests;
