//! The two ends of a mailbox. `mesh_core::mailbox` has the layout and the protocol.

mod blocks;
mod client;
mod server;

pub use blocks::Blocks;
pub use client::Client;
pub use server::Server;

/// An offset that does not fit is past any mapping.
#[inline]
pub fn offset(field: u64) -> usize {
    usize::try_from(field).unwrap_or(usize::MAX)
}

/// How much of a part a daemon takes at a time, which is a group's default `step_len`.
pub const STEP: usize = 1 << 20;
