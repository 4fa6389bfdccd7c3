//! Bringing users' files to the members, and what ranks wrote back.
//!
//! A manifest lists a directory, and names each content by its hash. A transfer moves the contents
//! that its destination lacks, between directories and the members' stores. Snapshots, kept
//! directories, `mesh cp` and `mesh fetch` are all made of such transfers.

mod aside;
mod beneath;
pub(crate) mod chain;
pub(crate) mod copy;
mod direct;
mod directory;
pub(crate) mod fetch;
mod hashes;
pub(crate) mod helper;
pub(crate) mod holds;
pub(crate) mod kept;
mod layer;
pub(crate) mod listing;
pub(crate) mod manifest;
mod mark;
mod origin;
mod partial;
pub(crate) mod released;
pub(crate) mod remote;
pub(crate) mod snapshot;
mod staging;
pub(crate) mod store;
mod transfer;
pub(crate) mod trees;
pub(crate) mod usage;
pub(crate) mod walk;

#[test]
fn the_messages_are_as_released() {
    golden::check(
        "files.txt",
        &[
            ("news of a transfer", golden::message::<chain::News>),
            ("failures of a transfer", golden::message::<chain::Failures>),
            ("hold, whose purpose is stored in contents.db", golden::message::<store::Held>),
            ("tree", golden::message::<helper::CheckedOut>),
            ("start of a watch", golden::message::<kept::watcher::Watching>),
            ("sight of a kept directory", golden::message::<kept::watcher::Sight>),
            ("use of a disk", golden::message::<usage::Usage>),
        ],
    );
}
