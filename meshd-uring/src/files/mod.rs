//! Bringing users' files to the members.

mod beneath;
pub(crate) mod sync;
