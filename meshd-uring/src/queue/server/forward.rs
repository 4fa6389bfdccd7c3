//! A helper's way to the queue, for a command that asks a particular member.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use meshd_client::control::call::{self, Call};
use meshd_client::control::protocol::ListNames;
use meshd_client::control::{Daemon, frame};
use meshd_client::queue::server::{self, Greeting};

use super::{has_own_file, joining};
use crate::files::trees;
use crate::queue::requests::{BatchListing, ListBatches, ReachServer, Request, Scope, Submit};
use crate::record::requests::Place;
use crate::record::route;
use crate::supervise::splice;

/// It first reports whether there is a queue, so that looking makes none. The command then sees the
/// batches that were submitted on this member.
pub(crate) fn forward(daemon: &Daemon, stream: &UnixStream, makes: bool) -> Result<()> {
    let stock = daemon.stock()?;
    let state_dir = Path::new(&stock.state_dir);
    if !makes && !has_own_file(state_dir) && !route::is_known(daemon)? {
        return Ok(ReachServer::reply(stream, &false)?);
    }
    let connection = route::connect(daemon)?;
    ReachServer::reply(stream, &true)?;
    if connection.place == Place::Alone {
        return Ok(frame::send(
            route::visit(daemon)?,
            &Greeting::Forwarded,
            Some(&stream.try_clone()?.into()),
        )?);
    }
    let mut request = frame::read(stream)?;
    if let Request::Submit(Submit(recipe)) = &mut request
        && let Some(name) = joining::store_released_copy(daemon, state_dir, recipe)?
    {
        let _ = std::fs::remove_dir_all(trees::place(state_dir, &name));
    }
    Scope { member: stock.member, lists_all: false }.send(&*connection.stream)?;
    frame::write(&*connection.stream, &request)?;
    splice(stream, &connection.stream)
}

/// Those with work left, if the queue's server is on this member. It starts none.
pub(crate) fn open_batches(daemon: &Daemon) -> Result<Vec<BatchListing>> {
    if !daemon.call(&ListNames)?.iter().any(|name| name == server::NAME) {
        return Ok(Vec::new());
    }
    let server = server::visit(daemon)?;
    server.set_read_timeout(Some(Duration::from_secs(2)))?;
    frame::write(&*server, &Greeting::Forwarded)?;
    ListBatches { only_open: true }.send(&*server)?;
    Ok(call::items::<ListBatches, _>(&*server).collect::<Result<_, _>>()?)
}
