//! The model of a launched job: its names, where its ranks are, their states and its attributes.

mod attributes;
mod name;
mod namespace;
mod packed;
mod spread;
mod state;

pub use attributes::{Attribute, Attributes, Edit, Entry, Owner, Scope};
pub use name::{JobId, Name, Rank};
pub use namespace::{App, Namespace, Node, NodeId, Place, Process, Unsound};
pub use packed::Packed;
pub use spread::MapBy;
pub use state::{Exit, JobState, NodeState, RankState, Standing};

#[cfg(test)]
mod tests;
