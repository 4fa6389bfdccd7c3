//! Tells ranks from strangers, starts the library for the first rank, and joins each rank's
//! connection to the library's own port.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};

use super::description::Description;
use super::library::Server;
use super::upcalls::{POST, Upcall, post};
use crate::supervise::channel::{self, readable};
use crate::supervise::inbox::Post;

const STACK: usize = 128 << 10;
/// A client's first message names its job well within this.
const MAX_GREETING: usize = 4096;
/// Callers that may be silent at once, beyond one for each rank.
const MAX_STRANGERS: usize = 64;
const NO_ROOM: &str = "raise the daemon's `ulimit -n` and `ulimit -u`, for PMIx";

pub(super) struct Relay {
    pub listener: TcpListener,
    pub library: OsString,
    pub description: Description,
    pub space_name: String,
    pub ranks: usize,
}

/// A connection that has yet to name the job.
struct Caller {
    stream: TcpStream,
    greeting: Vec<u8>,
}

impl Caller {
    /// Says whether it may yet turn out to be a rank.
    fn read(&mut self) -> bool {
        let mut bytes = [0; MAX_GREETING];
        let room = MAX_GREETING - self.greeting.len();
        let len = self.stream.read(&mut bytes[..room]).unwrap_or(0);
        self.greeting.extend(&bytes[..len]);
        len > 0
    }

    fn has_said(&self, name: &str) -> bool {
        self.greeting.windows(name.len()).any(|bytes| bytes == name.as_bytes())
    }
}

impl Relay {
    pub(super) fn run(&self, to: Post<Upcall>) {
        let _ = POST.set(to);
        if let Err(error) = self.serve() {
            post(Upcall::Failed(format!("{error:#}")));
        }
    }

    fn serve(&self) -> Result<()> {
        let mut callers = VecDeque::new();
        let mut rank = self.await_rank(&mut callers).context(NO_ROOM)?;
        let server = Arc::new(Server::start(&self.library, &self.description)?);
        post(Upcall::Ready(server.clone()));
        loop {
            join(rank, &server).context(NO_ROOM)?;
            rank = self.await_rank(&mut callers).context(NO_ROOM)?;
        }
    }

    fn await_rank(&self, callers: &mut VecDeque<Caller>) -> Result<Caller> {
        loop {
            let mut files: Vec<_> = callers.iter().map(|it| readable(&it.stream)).collect();
            files.push(readable(&self.listener));
            channel::wait(&mut files, None)?;
            let Some(index) = files.iter().position(|it| !it.revents().is_empty()) else {
                continue;
            };
            if let Some(mut caller) = callers.remove(index) {
                let may_be_rank = caller.read();
                if caller.has_said(&self.space_name) {
                    return Ok(caller);
                }
                callers.extend(may_be_rank.then_some(caller));
            } else {
                if callers.len() >= self.ranks + MAX_STRANGERS {
                    callers.pop_front();
                }
                callers.push_back(Caller { stream: self.listener.accept()?.0, greeting: vec![] });
            }
        }
    }
}

fn join(rank: Caller, server: &Server) -> Result<()> {
    let mut server = TcpStream::connect(server.address)?;
    server.write_all(&rank.greeting)?;
    let [rank, server] = [rank.stream, server].map(Arc::new);
    for (from, to) in [(rank.clone(), server.clone()), (server, rank)] {
        to.set_nodelay(true)?;
        thread::Builder::new().stack_size(STACK).spawn(move || {
            let mut bytes = [0; 16 << 10];
            while let Ok(len @ 1..) = (&*from).read(&mut bytes)
                && (&*to).write_all(&bytes[..len]).is_ok()
            {}
            let _ = to.shutdown(Shutdown::Both);
        })?;
    }
    Ok(())
}
