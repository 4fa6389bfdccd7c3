//! Taking tasks from the work queue, with no process and no system call for each.
//!
//! ```no_run
//! let mut worker = meshd_uring::queue::Worker::open(meshd_uring::default_dir(), "upper")?;
//! while let Ok(task) = worker.reserve(None) {
//!     let output = task.input.to_ascii_uppercase();
//!     worker.complete(0, &output)?;
//! }
//! # Ok::<(), meshd_uring::Error>(())
//! ```

#[cfg(feature = "commands")]
pub(crate) mod agent;
#[cfg(feature = "commands")]
mod coordinator;
#[cfg(feature = "commands")]
mod log;
#[cfg(feature = "commands")]
pub(crate) mod protocol;
#[cfg(feature = "commands")]
pub(crate) mod recipe;
#[cfg(feature = "commands")]
pub(crate) mod requests;
#[cfg(feature = "commands")]
pub(crate) mod server;
#[cfg(feature = "commands")]
mod shared;
#[cfg(feature = "commands")]
mod store;
#[cfg(feature = "commands")]
pub(crate) mod visit;

pub use meshd_client::queue::{Task, Worker};

#[cfg(feature = "commands")]
#[test]
fn the_messages_are_as_released() {
    use meshd_client::queue::server;

    golden::check(
        "queue.txt",
        &[
            ("first message to a server", golden::message::<server::Greeting>),
            ("admission", golden::message::<server::Admission>),
            ("request of a long-lived worker", golden::message::<server::Transfer>),
            ("question to a server", golden::message::<requests::Request>),
            ("recipe, stored in queue.db", golden::message::<recipe::Recipe>),
            ("app", golden::message::<requests::AppListing>),
            ("batch", golden::message::<requests::BatchListing>),
            ("task", golden::message::<requests::TaskListing>),
            ("piece of output", golden::message::<requests::Piece>),
            ("order to an agent", golden::message::<protocol::Order>),
            ("report of an agent", golden::message::<protocol::Report>),
        ],
    );
}
