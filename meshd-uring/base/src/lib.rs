//! What a node and a client both stand on.
//!
//! This crate is no part of the interface. Users get its public items from `meshd-uring`.

#![allow(missing_docs, reason = "most of what is `pub` here is for our other crates")]

pub mod adaptive_copy;
pub mod clock;
pub mod copy;
mod error;
pub mod fifo;
pub mod hosts;
pub mod memory;
pub mod predecessor;
pub mod random;
pub mod rank_page;
pub mod remedy;
pub mod run_dir;
pub mod slab;
pub mod spinner;
pub mod status;
pub mod threads;
pub mod user_text;

pub use error::{Error, RankError, RankErrorKind};

/// Where the `mesh` command looks for its daemon: `MESH_DIR`, or else `/dev/shm/mesh-UID`.
pub fn default_dir() -> std::path::PathBuf {
    run_dir::default_path()
}
