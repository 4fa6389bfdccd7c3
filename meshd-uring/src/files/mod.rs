//! Bringing users' files to the members.

mod beneath;
pub(crate) mod listing;
pub(crate) mod released;
