//! Serving the requests that come on the control socket.

use std::io::ErrorKind;

use anyhow::{Context, Result, anyhow, ensure};
use mesh_core::{Capabilities, JoinError, MemberId};
use meshd_client::control::call::{self, Call};
use meshd_client::control::protocol::{Attach, Claim, Down, GetStatus, GetStock, JoinRefusal};
use meshd_client::control::protocol::{GetLastWord, NoteFailure, Release, Serve, Visit, Wait};
use meshd_client::control::protocol::{Lease, ListNames, Open, Reserve, ResetTails, Retire};
use meshd_client::control::{Attachment, Presence, Status, Stock, frame};
use meshd_client::queue::server;
use meshd_node::links::Ring;
use meshd_node::ring::Socket;
use meshd_node::streams::MAX_STREAMS;
use serde::de::DeserializeOwned;

use super::attached::Attached;
use super::clients::{Client, MAX_CLIENTS, Purpose};
use super::events::Event;
use super::protocol::{ListEvents, ListFailures, NextRecorder, Request};
use super::relay::Relay;
use super::subscribers::MAX_SUBSCRIBERS;
use super::{Daemon, status};

impl Daemon {
    pub(super) fn take_requests(&mut self, number: usize) {
        let Some(Client { socket, mut purpose }) = self.clients[number].take() else { return };
        while matches!(purpose, Purpose::Asking | Purpose::Holding)
            && let Some(request) = next_request(&mut self.engine.links.ring, &socket)
        {
            let served = request.and_then(|request| self.serve(number, &socket, request));
            purpose = served.unwrap_or_else(|error| {
                self.write(&socket, |to| call::refuse(to, error));
                Purpose::Answered
            });
        }
        // A socket that a helper has taken over is not ours to read.
        if !matches!(purpose, Purpose::Answered) {
            self.engine.links.ring.receive(&socket);
        }
        self.clients[number] = Some(Client { socket, purpose });
    }

    fn serve(&mut self, number: usize, socket: &Socket, request: Request) -> Result<Purpose> {
        if number >= MAX_CLIENTS && request.stays_open(self.engine.links.core.config().id) {
            return Err(self.turn_away());
        }
        match request {
            Request::Status => {
                // The client may read the block next.
                self.engine.update_status();
                Ok(self.conclude::<GetStatus>(socket, &self.status()))
            }
            Request::Subscribe => {
                let is_subscriber = |it: &&Client| matches!(it.purpose, Purpose::Subscriber(_));
                let count = self.clients.iter().flatten().filter(is_subscriber).count();
                ensure!(count < MAX_SUBSCRIBERS, "the daemon has {count} subscribers; poll it");
                Ok(Purpose::Subscriber(self.send_view(socket)))
            }
            Request::ResetTails => {
                self.engine.timelines.reset();
                Ok(self.conclude::<ResetTails>(socket, &()))
            }
            Request::Recorder(NextRecorder { after }) => {
                let recorders = self.engine.timelines.all().map(|timeline| &timeline.recorder);
                let next =
                    recorders.filter(|it| it.label.number > after).min_by_key(|it| it.label.number);
                let (label, file) = next.map(|it| (it.label.clone(), &it.file)).unzip();
                NextRecorder::reply_at_once(self.engine.links.ring.fd(socket), &label, file)?;
                Ok(Purpose::Answered)
            }
            Request::Port(request) => self.give_port(socket, request),
            Request::Events => {
                let entries = self.engine.journal.entries(self.engine.now);
                let events = entries.map(|entry| Event::new(self.engine.now, entry)).collect();
                Ok(self.conclude::<ListEvents>(socket, &events))
            }
            Request::NoteFailure(failure) => {
                self.failures.add(self.engine.now, &self.engine.links.core, failure);
                Ok(self.conclude::<NoteFailure>(socket, &()))
            }
            Request::Failures => {
                let (now, core) = (self.engine.now, &self.engine.links.core);
                let events = self.failures.events(now, core, self.ranks.stalls(now));
                Ok(self.conclude::<ListFailures>(socket, &events))
            }
            Request::Down => {
                tracing::info!("stopping the fleet");
                (self.stopping, self.engine.halt_fleet) = (true, true);
                self.reply::<Down>(socket, &());
                Ok(Purpose::AwaitingExit)
            }
            Request::Open(request) => self.open(socket, request),
            Request::Stock => {
                let stock = self.stock();
                Ok(self.conclude::<GetStock>(socket, &stock))
            }
            Request::Reserve(Reserve(demand)) => {
                let grant = self.allocator.reserve(number, &demand);
                self.reply::<Reserve>(socket, &grant);
                Ok(Purpose::Holding)
            }
            Request::Release(Release(node_ranks)) => {
                for node_rank in node_ranks {
                    self.allocator.release(number, node_rank);
                }
                Ok(Purpose::Holding)
            }
            Request::Claim(Claim(holder)) => {
                self.allocator.claim(number, holder);
                self.reply::<Claim>(socket, &());
                Ok(Purpose::Holding)
            }
            Request::Wait(wait) => {
                self.allocator.note_wait(number, wait);
                self.reply::<Wait>(socket, &());
                Ok(Purpose::Holding)
            }
            Request::Lease(Lease { sms }) => {
                let placement = self.allocator.lease(number, sms)?;
                self.reply::<Lease>(socket, &placement);
                Ok(Purpose::Holding)
            }
            Request::Attach(Attach(attachment)) => self.attach(socket, &attachment),
            Request::TakeSeat(asked) => {
                self.ranks.seat(&mut self.engine, socket, &asked).map(Purpose::Rank)
            }
            Request::Serve(Serve(name)) => self.register(socket, name),
            Request::Visit(Visit(name)) => {
                let presence = self.introduce(socket, &name)?;
                if name == server::NAME && presence == Presence::Absent {
                    self.helpers.keep(crate::process::QUEUE_SERVER, None);
                }
                Ok(self.conclude::<Visit>(socket, &presence))
            }
            Request::LastWord(GetLastWord(token)) => {
                Ok(self.conclude::<GetLastWord>(socket, &self.last_words.cause(&token)))
            }
            Request::Services => Ok(self.conclude::<ListNames>(socket, &self.names())),
            Request::Retire(Retire(name)) => {
                self.retired.add(name);
                Ok(self.conclude::<Retire>(socket, &()))
            }
        }
    }

    pub(super) fn status(&self) -> Status {
        let (now, links) = (self.engine.now, &self.engine.links);
        let status = status::describe(now, links, &self.roster, self.allocator.slots());
        Status { ports: self.port_statuses(), ranks: Some(self.ranks.statuses()), ..status }
    }

    fn stock(&mut self) -> Stock {
        let id = self.engine.links.core.config().id;
        Stock {
            member: id.index(),
            setup: self.roster.host(id).setup.clone(),
            fast: self.roster.host(id).fast.clone(),
            sources: self.engine.links.sources(),
            state_dir: self.state_dir.clone().into(),
            visible_devices: std::env::var("CUDA_VISIBLE_DEVICES").ok(),
            ..self.allocator.stock()
        }
    }

    /// Sends what `write` writes through the ring, so that the loop does not wait.
    pub(super) fn write(
        &mut self,
        socket: &Socket,
        write: impl FnOnce(&mut Vec<u8>) -> std::io::Result<()>,
    ) {
        let mut bytes = Vec::new();
        write(&mut bytes).expect("a vector takes any bytes");
        self.engine.links.ring.write(socket, &bytes);
    }

    pub(super) fn reply<C: Call>(&mut self, socket: &Socket, reply: &C::Reply) {
        self.write(socket, |to| C::reply(to, reply));
    }

    fn conclude<C: Call>(&mut self, socket: &Socket, reply: &C::Reply) -> Purpose {
        self.reply::<C>(socket, reply);
        Purpose::Answered
    }

    fn open(&mut self, socket: &Socket, request: Open) -> Result<Purpose> {
        let Open { member, is_patient, token } = request;
        let links = &mut self.engine.links;
        if member == links.core.config().id.index() {
            self.helpers.start_for_client(links.ring.fd(socket).try_clone_to_owned()?.into());
            return Ok(Purpose::Answered);
        }
        let peer = MemberId::new(member).filter(|&peer| links.core.linked().contains(peer));
        let peer = peer.with_context(|| format!("member {member} is absent; see `mesh status`"))?;
        let stream = links.streams.open(peer, is_patient).with_context(|| {
            format!(
                "{MAX_STREAMS} streams to member {member} are open (MAX_STREAMS); run less at once"
            )
        })?;
        let token = token.filter(|_| links.core.capabilities(peer).covers(Capabilities::LAST_WORD));
        links.streams.with(stream, |stream| stream.awaits_last_word = token.is_some());
        self.reply::<Open>(socket, &());
        Ok(Purpose::Relay(Relay::new(stream, token)))
    }

    fn attach(&mut self, socket: &Socket, attachment: &Attachment) -> Result<Purpose> {
        let (attached, file, lent) = match Attached::new(&mut self.engine, attachment) {
            Ok(joined) => joined,
            Err(error) => {
                let kind = error.downcast_ref::<JoinError>().copied().and_then(JoinRefusal::of);
                let Some(kind) = kind else { return Err(error) };
                self.write(socket, |to| Attach::refuse_as(to, kind, error));
                return Ok(Purpose::Answered);
            }
        };
        // Nothing has been sent on this socket, so it has room. If the client has gone, the next
        // receive says so.
        let socket = self.engine.links.ring.fd(socket);
        let _ = Attach::reply_at_once(socket, &(), Some(&file));
        if lent.is_some() {
            let _ = frame::send(socket, &(), lent.as_ref());
        }
        Ok(Purpose::Attached(Box::new(attached)))
    }
}

/// `None` until one has arrived whole.
pub(super) fn next_request<T: DeserializeOwned>(
    ring: &mut Ring,
    socket: &Socket,
) -> Option<Result<T>> {
    let inbox = &*ring.inbox(socket);
    let mut rest = inbox;
    match frame::read(&mut rest) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => None,
        Err(error) => {
            Some(Err(anyhow!("the daemon does not know this request ({error}); restart it")))
        }
        Ok(request) => {
            let len = inbox.len() - rest.len();
            ring.consume(socket, len);
            Some(Ok(request))
        }
    }
}
