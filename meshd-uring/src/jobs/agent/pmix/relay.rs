//! Starts the library, and joins each rank's connection to the library's own port.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};

use super::description::Description;
use super::library::Server;
use super::upcalls::{POST, Upcall, post};
use crate::supervise::inbox::Post;

const STACK: usize = 128 << 10;

pub(super) fn run(
    listener: &TcpListener,
    library: &OsStr,
    description: &Description,
    to: Post<Upcall>,
) {
    let _ = POST.set(to);
    let relayed = Server::start(library, description).map(Arc::new).and_then(|server| {
        post(Upcall::Ready(server.clone()));
        let joined = listener.incoming().try_for_each(|rank| join(rank?, &server));
        joined.context("raise the daemon's `ulimit -n` and `ulimit -u`, for PMIx")
    });
    if let Err(error) = relayed {
        post(Upcall::Failed(format!("{error:#}")));
    }
}

fn join(rank: TcpStream, server: &Server) -> Result<()> {
    let [rank, server] = [rank, TcpStream::connect(server.address)?].map(Arc::new);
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
