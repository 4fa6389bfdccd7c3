//! One request to the queue's server, and its replies.
//!
//! That is the leader of the fleet's record, except for a member that keeps a queue of its own.

use std::io::BufReader;
use std::marker::PhantomData;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use mesh_core::{Capabilities, MemberId};
use meshd_client::control::call::{Call, CallError, Cause};
use meshd_client::control::{Daemon, Daemons, Status, frame};

use crate::queue::recipe::BatchId;
use crate::queue::requests::{GetOutput, Piece, ReachServer, Scope};
use crate::record::requests::Place;
use crate::record::route::{self, Connection};
use meshd_base::user_text::note;

/// What may pass, as opposed to a server's refusal.
#[derive(Debug, thiserror::Error)]
#[error("{0} is out of reach: {1}")]
pub(crate) struct Unreachable(String, String);

pub(crate) struct Visit<C> {
    /// For messages.
    queue: String,
    pub stream: BufReader<UnixStream>,
    connection: Option<Connection>,
    request: PhantomData<C>,
}

/// One that was never met is taken to be in the record, if there is one.
pub(crate) fn keeps_own_queue(status: &Status, member: MemberId) -> bool {
    status
        .members
        .get(member.index())
        .is_some_and(|it| it.backend.is_some() && !it.has(Capabilities::RECORD))
}

/// To the record's services, unless this member has no record with others.
fn connect(daemons: &Daemons, founds: bool) -> Result<Option<Connection>> {
    daemons.ask(|daemon: &Daemon| {
        let may = if founds { route::is_possible(daemon)? } else { route::is_known(daemon)? };
        Ok(may.then(|| route::connect(daemon)).transpose()?.filter(|it| it.place != Place::Alone))
    })
}

impl<C: Call> Visit<C> {
    /// `None` if the member has no queue.
    pub(crate) fn begin(daemons: &Daemons, member: MemberId, request: &C) -> Result<Option<Self>> {
        Self::reach(daemons, member, request, false)
    }

    /// The member makes a queue if it has none.
    pub(crate) fn making(daemons: &Daemons, member: MemberId, request: &C) -> Result<Self> {
        Self::reach(daemons, member, request, true)?.context("the member makes no queue")
    }

    pub(crate) fn about(daemons: &Daemons, batch: BatchId, request: &C) -> Result<Self> {
        Self::begin(daemons, batch.origin(), request)?
            .with_context(|| format!("there is no batch {batch}; see `mesh queue list`"))
    }

    /// For a list of all batches in the fleet's record. `None` if there is no record.
    pub(crate) fn all(daemons: &Daemons, request: &C) -> Result<Option<Self>> {
        let scope = Scope { member: 0, lists_all: true };
        connect(daemons, false)?
            .map(|connection| Self::in_record(connection, scope, request))
            .transpose()
    }

    fn reach(
        daemons: &Daemons,
        member: MemberId,
        request: &C,
        makes: bool,
    ) -> Result<Option<Self>> {
        let queue = format!("the queue of member {member}");
        let reach = || -> Result<_> {
            if !keeps_own_queue(&daemons.status()?, member)
                && let Some(connection) = connect(daemons, makes)?
            {
                let scope = Scope { member: member.index(), lists_all: false };
                return Self::in_record(connection, scope, request).map(Some);
            }
            if member.index() >= daemons.status()?.members.len() {
                return Ok(None);
            }
            let stream = daemons.open(member)?;
            Ok(ReachServer { makes }
                .call(&stream)?
                .then(|| Self::on(queue.clone(), stream, None, request)))
        };
        Ok(reach().map_err(|error| Unreachable(queue.clone(), format!("{error:#}")))?)
    }

    fn in_record(connection: Connection, scope: Scope, request: &C) -> Result<Self> {
        let stream = connection.stream.try_clone().context("raise `ulimit -n`")?;
        let _ = scope.send(&stream);
        Ok(Self::on("the queue".into(), stream, Some(connection), request))
    }

    fn on(queue: String, stream: UnixStream, connection: Option<Connection>, request: &C) -> Self {
        // If it has hung up, the reply says why.
        let _ = request.send(&stream);
        Self { queue, stream: BufReader::new(stream), connection, request: PhantomData }
    }

    /// Why it only reads this member's copy.
    pub(crate) fn staleness(&self) -> Option<&str> {
        if let Place::Nowhere(why) = &self.connection.as_ref()?.place { Some(why) } else { None }
    }

    /// For a command that shows what it reads.
    pub(crate) fn warning(self) -> Self {
        self.staleness()
            .into_iter()
            .for_each(|why| note(&format!("mesh: this may be old, since {why}")));
        self
    }

    pub(crate) fn reply(&mut self) -> Result<C::Reply> {
        C::read_reply(&mut self.stream).map_err(|error| self.explain(error))
    }

    pub(crate) fn items<T>(mut self) -> impl Iterator<Item = Result<T>>
    where
        C: Call<Reply = Option<T>>,
    {
        std::iter::from_fn(move || self.reply().transpose()).fuse()
    }

    fn explain(&self, error: CallError<C::Kind>) -> anyhow::Error {
        match error.cause {
            Cause::Refused(_) => error.into(),
            _ => {
                let why = format!("{error}, and `mesh queue list` for what it had done");
                Unreachable(self.queue.clone(), why).into()
            }
        }
    }
}

impl Visit<GetOutput> {
    pub(crate) fn piece(&mut self) -> Result<Option<(Piece, Vec<u8>)>> {
        let Some(piece) = self.reply()? else { return Ok(None) };
        let bytes = frame::read_block(&mut self.stream);
        Ok(Some((piece, bytes.map_err(|error| self.explain(error.into()))?)))
    }
}
