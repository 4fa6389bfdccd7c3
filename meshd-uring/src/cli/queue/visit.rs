//! One request to a member's queue server, and its replies.

use std::convert::Infallible;
use std::io::BufReader;
use std::marker::PhantomData;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use mesh_core::MemberId;
use meshd_client::control::call::{Call, CallError, Cause};
use meshd_client::control::{Daemons, frame};

use super::BatchId;
use crate::queue::requests::{GetOutput, Piece, ReachServer};

/// What may pass, as opposed to a server's refusal.
#[derive(Debug, thiserror::Error)]
#[error("the queue of member {0} is out of reach: {1}")]
pub(super) struct Unreachable(MemberId, String);

pub(super) struct Visit<C> {
    member: MemberId,
    pub stream: BufReader<UnixStream>,
    request: PhantomData<C>,
}

impl<C: Call<Kind = Infallible>> Visit<C> {
    /// `None` if the member has no queue.
    pub(super) fn begin(daemons: &Daemons, member: MemberId, request: &C) -> Result<Option<Self>> {
        Self::reach(daemons, member, request, false)
    }

    /// The member makes a queue if it has none.
    pub(super) fn making(daemons: &Daemons, member: MemberId, request: &C) -> Result<Self> {
        Self::reach(daemons, member, request, true)?.context("the member makes no queue")
    }

    pub(super) fn about(daemons: &Daemons, batch: BatchId, request: &C) -> Result<Self> {
        Self::begin(daemons, batch.member, request)?
            .with_context(|| format!("there is no batch {batch}; see `mesh queue list`"))
    }

    fn reach(
        daemons: &Daemons,
        member: MemberId,
        request: &C,
        makes: bool,
    ) -> Result<Option<Self>> {
        let reach = || -> Result<_> {
            let stream = daemons.open(member)?;
            Ok(ReachServer { makes }.call(&stream)?.then_some(stream))
        };
        let stream = reach().map_err(|error| Unreachable(member, format!("{error:#}")))?;
        let Some(stream) = stream else { return Ok(None) };
        // If it has hung up, the reply says why.
        let _ = request.send(&stream);
        Ok(Some(Self { member, stream: BufReader::new(stream), request: PhantomData }))
    }

    pub(super) fn reply(&mut self) -> Result<C::Reply> {
        C::read_reply(&mut self.stream).map_err(|error| self.explain(error))
    }

    pub(super) fn items<T>(mut self) -> impl Iterator<Item = Result<T>>
    where
        C: Call<Reply = Option<T>>,
    {
        std::iter::from_fn(move || self.reply().transpose()).fuse()
    }

    fn explain(&self, error: CallError) -> anyhow::Error {
        match error.cause {
            Cause::Refused(_) => error.into(),
            _ => {
                let why = format!("{error}, and `mesh queue list` for what it had done");
                Unreachable(self.member, why).into()
            }
        }
    }
}

impl Visit<GetOutput> {
    pub(super) fn piece(&mut self) -> Result<Option<(Piece, Vec<u8>)>> {
        let Some(piece) = self.reply()? else { return Ok(None) };
        let bytes = frame::read_block(&mut self.stream);
        Ok(Some((piece, bytes.map_err(|error| self.explain(error.into()))?)))
    }
}
