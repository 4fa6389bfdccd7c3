//! A deterministic simulator: real [`mesh_core::Core`]s, a virtual clock and a hostile network.
//!
//! A seed decides everything, so a failure replays exactly. Broken contracts panic.

mod attachment;
mod coverage;
mod ledger;
mod model;
mod network;
mod participant;
mod process;
mod storm;
mod world;

pub use coverage::{Case, Coverage};
pub use model::{Mishap, Scenario};
pub use participant::PERIOD;
pub use storm::storm;
pub use world::{Fault, Setup, World};

use mesh_core::connect;
use mesh_core::limits::MAX_MEMBERS;

const GROUPS: usize = 3;
/// The group that has a period.
pub const PACED: usize = 2;

type Core = mesh_core::Core<Vec<u8>, MAX_MEMBERS, GROUPS>;
type Connector = connect::Connector<MAX_MEMBERS, { connect::full_capacity(MAX_MEMBERS) }>;

/// The member at `index`.
pub fn id(index: usize) -> mesh_core::MemberId {
    mesh_core::MemberId::new(index).expect("an index within the roster")
}

/// A span below `limit`, with short ones far likelier than long ones.
fn skewed(rng: &mut fastrand::Rng, limit: std::time::Duration) -> std::time::Duration {
    limit.mul_f64(rng.f64().powi(3))
}
