//! Resident programs. `mesh program` is the coordinator, and each member has an agent for each program.
//!
//! The agent holds the program's SMs, its input and its code, and answers for it. The user's code runs
//! in a runner, so that a crash or a hang leaves the agent to report it. On the CPU a program has a
//! runner to itself. On a GPU all share one, since processes there take turns.

pub(crate) mod agent;
pub(crate) mod arrays;
pub(crate) mod backend;
pub(crate) mod compile;
pub(crate) mod coordinator;
pub(crate) mod input;
pub(crate) mod output;
mod printing;
pub(crate) mod probe;
pub(crate) mod protocol;
pub(crate) mod recipe;
pub(crate) mod recording;
pub(crate) mod replay;
pub(crate) mod requests;
pub(crate) mod runner;
pub(crate) mod save;
mod stored;
pub(crate) mod table;

#[test]
fn the_messages_are_as_released() {
    golden::check(
        "programs.txt",
        &[
            ("recipe", golden::message::<recipe::Recipe>),
            ("target of a build", golden::message::<backend::Target>),
            ("start", golden::message::<protocol::Start>),
            ("lasting", golden::message::<protocol::Lasting>),
            ("report of an agent", golden::message::<protocol::Report>),
            ("question to an agent", golden::message::<requests::Request>),
            ("summary", golden::message::<requests::Summary>),
            ("what has resumed", golden::message::<requests::Resumed>),
            ("output", golden::message::<(u64, protocol::Shape)>),
            ("first message to a runner", golden::message::<runner::RunnerBrief>),
            ("order to a runner", golden::message::<runner::Order>),
            ("report of a runner", golden::message::<runner::RunnerReport>),
            ("options", golden::message::<protocol::Options>),
            ("what was captured", golden::message::<requests::Captured>),
            ("request for bytes of a field", golden::message::<backend::field::GetBytes>),
            ("entry of a recording", golden::message::<recording::Entry>),
        ],
    );
}
