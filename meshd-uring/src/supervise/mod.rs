//! What lies between a coordinator and its agents.

pub(crate) mod channel;
pub(crate) mod inbox;
