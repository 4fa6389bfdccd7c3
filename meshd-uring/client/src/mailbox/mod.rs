//! The two ends of a mailbox. `mesh_core::mailbox` has the layout and the protocol.

mod client;
mod server;

pub use client::Client;
pub use mesh_core::mailbox::PART_STEP as STEP;
pub use server::Server;

/// An offset that does not fit is past any mapping.
#[inline]
pub fn offset(field: u64) -> usize {
    usize::try_from(field).unwrap_or(usize::MAX)
}
