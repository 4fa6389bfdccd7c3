//! Runs a program as the only participant of its group, with a thread in place of the daemon.

use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use mesh_core::MemberId;
use mesh_core::mailbox::{ENTER, Reply, ReplyKind};
use meshd_base::clock;
use meshd_client::control::{Extensions, Uninherited};
use meshd_client::mailbox::{Client, Server};

use crate::programs::backend::{self, Outcome, Placement, Plan, Room};
use crate::programs::table::Table;

/// Looks at the mailbox between two looks at the socket, which cost a system call.
const POLLS: usize = 1000;
/// A kernel that makes no request for this long is stuck, and its daemon leaves to park it.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Returns when each request came, too. The daemon dies once it has answered `lifetime` of them.
pub(in crate::programs::backend) fn run(
    placement: &Placement,
    plan: &Arc<Plan>,
    input: &Table,
    lifetime: usize,
) -> Result<(Outcome, Vec<Instant>)> {
    serve(plan.room(), (lifetime, Duration::ZERO), |client| {
        backend::run(placement, plan, input, || Ok(client), drop)
    })
}

/// The same for any participant, which drops its client when it is done. Each round starts
/// a `pause` after the last, and the daemon dies if a request comes before that.
pub(super) fn serve<T>(
    room: Room,
    (lifetime, pause): (usize, Duration),
    take_part: impl FnOnce(Client) -> Result<T>,
) -> Result<(T, Vec<Instant>)> {
    let member = MemberId::new(0).expect("0 is an id");
    let (mut server, file) = Server::create(member, 1, room.part_capacity, room.state_len)?;
    server.agree_to(Extensions { keeps_state: true, ..Extensions::default() });
    let (socket, far_end) = UnixStream::pair()?;
    socket.set_nonblocking(true)?;
    let client = Client::new(&file, Uninherited::adopt(far_end)?)?;
    thread::scope(|scope| {
        let daemon = scope.spawn(move || answer(server, socket, lifetime, pause));
        let outcome = take_part(client)?;
        Ok((outcome, daemon.join().map_err(|_| anyhow!("the serving thread panicked"))?))
    })
}

/// With one participant, the result of any round is its part.
fn answer(
    mut server: Server,
    mut socket: UnixStream,
    lifetime: usize,
    pause: Duration,
) -> Vec<Instant> {
    let mut arrivals = Vec::new();
    let mut part = Vec::new();
    let mut heard_at = Instant::now();
    while arrivals.len() < lifetime {
        let Some(request) = (0..POLLS).find_map(|_| server.request()) else {
            let is_open = socket.read(&mut [0]).is_err_and(|e| e.kind() == ErrorKind::WouldBlock);
            if !is_open || heard_at.elapsed() > TIMEOUT {
                break;
            }
            thread::yield_now();
            continue;
        };
        heard_at = Instant::now();
        arrivals.push(heard_at);
        part.resize(request.len as usize, 0);
        server.read_part(0, &mut part);
        server.write_result(0, &part);
        let kind = if request.operation == ENTER { ReplyKind::Entered } else { ReplyKind::Result };
        let start = clock::now() + pause;
        server.reply(&Reply {
            sequence: request.sequence,
            kind: kind as u32,
            participants: 1,
            len: request.len.into(),
            operation: request.operation,
            start_ns: if pause.is_zero() { 0 } else { start.0 },
            ..Reply::default()
        });
        while !pause.is_zero() {
            match (server.request(), clock::now() < start) {
                (Some(_), true) => return arrivals,
                (None, true) => thread::yield_now(),
                (_, false) => break,
            }
        }
        server.mark_started();
    }
    arrivals
}
