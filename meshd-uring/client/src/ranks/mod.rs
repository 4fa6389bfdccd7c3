//! Groups of ranks: several processes on each member, with calls of any length.
//!
//! The daemons agree in rounds on who is in such a group. Its data goes from rank to rank through fifos.
//!
//! | module | job |
//! |---|---|
//! | `fixed`, `elastic` | the two kinds of group |
//! | `call`, `reduce` | what a rank asks for, and the arithmetic |
//! | `plan` | a call as a list of sends, receives and reductions. No I/O |
//! | `transfer`, `peers` | carrying out one plan, in fragments on the fifos |
//! | `engine` | all calls in flight, and what the daemon's notices do to them |
//! | `connection` | the threads that drive the engine, and waiting |

mod call;
mod connection;
mod elastic;
mod engine;
mod fixed;
mod peers;
mod plan;
pub mod protocol;
mod reduce;
mod spec;
mod transfer;

pub use call::{Call, Operation, Span};
pub use elastic::ElasticGroup;
pub use fixed::{Completed, FixedGroup, Pending};
pub use reduce::{Element, Reduction};
pub use spec::RankSpec;

/// FNV-1a over whole words. Unlike `std`'s hashes, it is the same in every build.
fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    let step = |hash: u64, word: u64| (hash ^ word).wrapping_mul(0x0100_0000_01b3);
    words.into_iter().fold(0xcbf2_9ce4_8422_2325, step)
}
