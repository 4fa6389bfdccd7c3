//! The process that the daemon starts at the end of a stream. Its first request says what it does.
//!
//! Most requests go to a service. The rest, which serve the commands that watch a fleet, are here.

pub(crate) mod bench;
pub(crate) mod dial;
mod ends;
pub(crate) mod metrics;
pub(crate) mod overview;
pub(crate) mod server;
pub(crate) mod trace;
pub(crate) mod usage;

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use meshd_client::control::call::{self, Call};
use meshd_client::control::{Daemon, frame};
use serde::{Deserialize, Serialize};

use crate::after::ListEnds;
use crate::files::released::{self, RemoveCopy, UpdateCopy};
use crate::programs::requests::{ListPrograms, ReachAgent};
use crate::queue::requests::ReachServer;
use crate::record::requests::Knock;
use crate::supervise::adoption::{self, Adopt};
use crate::{files, jobs, process, programs, queue, record};
use dial::Dial;
use trace::ListRecordings;
use usage::GetUsage;

#[derive(Serialize, Deserialize)]
enum Request {
    Program(Box<programs::protocol::Brief>),
    GpuRunner,
    Visit(ReachAgent),
    Survey,
    Trace(ListRecordings),
    Bench(bench::Benchmark),
    #[serde(rename = "Shepherd")]
    JobAgent(jobs::protocol::StartAgent),
    Sync(UpdateCopy),
    Unsync(RemoveCopy),
    Jobs(jobs::requests::Request),
    Watch,
    Dial(Dial),
    Queue(ReachServer),
    #[serde(rename = "Foreman")]
    QueueAgent(queue::protocol::StartAgent),
    Files(files::helper::Request),
    Usage,
    Record(Knock),
    Adopt(Adopt),
    Ends(ListEnds),
}

pub(crate) fn main() -> Result<()> {
    let stream = std::io::stdin().as_fd().try_clone_to_owned()?.into();
    let daemon = process::become_helper()?;
    // The loss of a member is no failure of the request: the others go on.
    if let Err(error) = serve(&daemon, &stream)
        && daemon.status().is_ok()
    {
        let _ = call::refuse(&stream, error);
    }
    Ok(())
}

fn serve(daemon: &Daemon, stream: &UnixStream) -> Result<()> {
    match frame::read(stream).context("it does not know this request; run one release of mesh")? {
        Request::Program(brief) => programs::agent::serve(daemon, stream, *brief)?,
        Request::GpuRunner => programs::runner::serve_gpu(daemon, stream)?,
        Request::Visit(ReachAgent(group)) => programs::requests::forward(daemon, stream, &group)?,
        Request::Survey => ListPrograms::reply(stream, &programs::requests::list(daemon)?)?,
        Request::Trace(ListRecordings(prefix)) => trace::send(daemon, &prefix, stream)?,
        Request::Bench(benchmark) => bench::run(daemon, stream, &benchmark)?,
        Request::JobAgent(start) => jobs::agent::serve(daemon, stream.try_clone()?, &start.0),
        Request::Sync(UpdateCopy(name)) => released::receive(
            &files::trees::place(daemon.stock()?.state_dir.as_ref(), &name),
            stream,
        )?,
        Request::Unsync(RemoveCopy(name)) => RemoveCopy::reply(
            stream,
            &released::remove(daemon.stock()?.state_dir.as_ref(), &name)?,
        )?,
        Request::Files(request) => files::helper::serve(daemon, request, stream)?,
        Request::Jobs(request) => jobs::requests::serve(daemon, request, stream)?,
        Request::Watch => overview::keep_sending(daemon, stream)?,
        Request::Usage => GetUsage::reply(stream, &usage::take(daemon)?)?,
        Request::Dial(Dial(address)) => Dial::reply(stream, &dial::dial(&address)?)?,
        Request::Queue(ReachServer { makes }) => queue::server::forward(daemon, stream, makes)?,
        Request::QueueAgent(start) => queue::agent::serve(daemon, stream.try_clone()?, &start.0),
        Request::Record(knock) => record::route::pass_on(daemon, knock, stream)?,
        Request::Ends(ListEnds(sources)) => ListEnds::reply(
            stream,
            &sources.into_iter().map(|it| ends::list(daemon, it)).collect(),
        )?,
        Request::Adopt(request) => adoption::serve(daemon, stream, &request)?,
    }
    Ok(())
}

#[test]
fn the_messages_are_as_released() {
    golden::check(
        "helpers.txt",
        &[
            ("task", golden::message::<Request>),
            ("first message to a server", golden::message::<server::Visitor>),
            ("greeting to a service", golden::message::<server::Service>),
            ("overview", golden::message::<overview::Overview>),
            ("recording", golden::message::<Option<meshd_node::timeline::Recording>>),
            ("start of a benchmark", golden::message::<bench::Start>),
            ("report of a benchmark", golden::message::<bench::Report>),
        ],
    );
}
