//! The handshake's messages and the records that follow, around cryptography that a host brings.
//!
//! The daemon brings fast implementations, and `mesh-endpoint` ones that need no allocator. Only
//! those two use this module, and it is no part of the interface.

mod handshake;
mod records;

pub use handshake::{Agreement, Initiator, Lane, Message, Noise, Rejection, Terms, answer};
pub use handshake::{MAX_MESSAGE, PROLOGUE};
pub use records::{Aead, Forged, RECORD_OVERHEAD, RECORDS_PER_KEY, Session, TAG_LEN};
pub use records::{first_record, nonce};
