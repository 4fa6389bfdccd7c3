//! The two ends of a mailbox. `mesh_core::mailbox` has the layout and the protocol.

mod client;
mod server;

pub use client::Client;
pub use server::Server;

/// Every offset in a mailbox is far below 4 GiB.
#[inline]
pub fn offset(field: u64) -> usize {
    usize::try_from(field).unwrap_or(usize::MAX)
}
