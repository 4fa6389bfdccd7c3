//! Local connections: those of the control socket, and those to workers that peers asked for.

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow, ensure};
use mesh_core::MemberId;
use serde::Serialize;

use super::Daemon;
use super::attached::Attached;
use super::ports::PortEnd;
use super::relay::Relay;
use crate::control::{Attachment, Event, Grant, Holder, Request, Status, Stock, frame};
use crate::links::Tag;
use crate::queue::door;
use crate::ring::{Done, Socket};
use crate::slab;
use crate::streams::{MAX_STREAMS, Stream};

/// Local connections at once.
const MAX_CLIENTS: usize = 512;

pub(super) struct Client {
    pub socket: Socket,
    pub purpose: Purpose,
}

pub(super) enum Purpose {
    /// Its request has yet to arrive whole.
    Asking,
    /// It is closed once the answer has gone.
    Answered,
    /// It stays open for as long as the daemon lives.
    AwaitingExit,
    Relay(Relay),
    Lease(Vec<u32>),
    Grant(Holder, Grant),
    Claim(Holder),
    Attached(Box<Attached>),
    /// It is sent the visitors to this name.
    Service(String),
    Port(PortEnd),
}

impl Daemon {
    pub(super) fn accept_clients(&mut self) {
        if let Some(socket) = self.control.accept(&mut self.engine) {
            let _ = self.add_client(socket, Purpose::Asking);
        }
    }

    /// Gives each stream that a peer has opened a worker.
    pub(super) fn accept_streams(&mut self) {
        while let Some(stream) = self.engine.links.streams.accept() {
            let started = UnixStream::pair().map_err(Into::into).and_then(|(ours, theirs)| {
                self.workers.spawn(theirs.into())?;
                self.add_client(ours.into(), Purpose::Relay(Relay::new(stream)))
            });
            if let Err(error) = started {
                tracing::warn!("cannot serve a peer's request: {error:#}");
                self.engine.links.streams.with(stream, Stream::close);
            }
        }
    }

    fn add_client(&mut self, socket: OwnedFd, purpose: Purpose) -> Result<()> {
        let (number, links) = (slab::vacancy(&mut self.clients), &mut self.engine.links);
        if number >= MAX_CLIENTS {
            let problem =
                format!("turned a client away: {MAX_CLIENTS} are connected (MAX_CLIENTS)");
            links.problems.report(self.engine.now, None, &problem);
            if matches!(purpose, Purpose::Asking) {
                let _ = frame::send(
                    &socket,
                    &Err::<(), _>(format!("the daemon {problem}; run less at once")),
                    None,
                );
            }
            return Err(anyhow!(problem));
        }
        let socket = links.ring.add(socket, Tag::Guest(number))?;
        links.ring.receive(&socket);
        self.clients[number] = Some(Client { socket, purpose });
        Ok(())
    }

    fn drop_client(&mut self, number: usize) {
        let Some(Client { socket, purpose }) = self.clients[number].take() else { return };
        self.engine.links.ring.close(socket);
        match purpose {
            Purpose::Lease(sms) => self.leases.give_back(sms),
            Purpose::Grant(holder, grant) => self.slots.take_back(holder, &grant),
            Purpose::Attached(attached) => self.engine.leave(attached.group),
            _ => {}
        }
        // The loop walks this list at every turn.
        while self.clients.pop_if(|last| last.is_none()).is_some() {}
    }

    /// Does what needs no completion: mailboxes have none, and streams move with the links.
    pub(super) fn serve_clients(&mut self) {
        for number in (0..self.clients.len()).rev() {
            let Some(Some(Client { socket, purpose })) = self.clients.get_mut(number) else {
                continue;
            };
            let engine = &mut self.engine;
            let keep = match purpose {
                Purpose::Attached(attached) => {
                    if attached.serve(engine) {
                        engine.pace.worked(engine.now);
                    }
                    true
                }
                Purpose::Relay(relay) => relay.pump(&mut engine.links, socket),
                Purpose::Answered => !engine.links.ring.is_flushed(socket),
                _ => true,
            };
            if !keep {
                self.drop_client(number);
            }
        }
    }

    pub(super) fn handle_client(&mut self, number: usize, done: Done) {
        let Some(Some(Client { socket, purpose })) = self.clients.get_mut(number) else { return };
        let ring = &mut self.engine.links.ring;
        match (purpose, done) {
            (Purpose::Relay(relay), Done::Ended(_)) => relay.hung_up = true,
            (Purpose::Relay(_), _) => {}
            (_, Done::Ended(_)) => self.drop_client(number),
            (Purpose::Asking, Done::Received) => self.take_request(number),
            // A doorbell has done its work by waking us.
            (_, Done::Received) => {
                let rings = ring.inbox(socket).len();
                ring.consume(socket, rings);
                ring.receive(socket);
            }
            _ => {}
        }
    }

    fn take_request(&mut self, number: usize) {
        let Some(Client { socket, .. }) = self.clients[number].take() else { return };
        let ring = &mut self.engine.links.ring;
        let inbox = &*ring.inbox(&socket);
        let mut rest = inbox;
        let purpose = match frame::read(&mut rest) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(Purpose::Asking),
            Err(error) => {
                Err(anyhow!("the daemon does not know this request ({error}); restart it"))
            }
            Ok(request) => {
                let len = inbox.len() - rest.len();
                ring.consume(&socket, len);
                self.grant(&socket, request)
            }
        };
        let purpose = purpose.unwrap_or_else(|error| {
            let refusal = frame::encode(&Err::<(), _>(format!("{error:#}")));
            self.engine.links.ring.write(&socket, &refusal);
            Purpose::Answered
        });
        // A socket that a worker has taken over is not ours to read.
        if !matches!(purpose, Purpose::Answered) {
            self.engine.links.ring.receive(&socket);
        }
        self.clients[number] = Some(Client { socket, purpose });
    }

    fn grant(&mut self, socket: &Socket, request: Request) -> Result<Purpose> {
        match request {
            Request::Status => {
                // The asker may read the block next.
                self.engine.update_status();
                let status = Status::new(
                    self.engine.now,
                    &self.engine.links,
                    &self.roster,
                    self.slots.total(),
                );
                Ok(self.conclude(socket, Status { ports: self.port_statuses(), ..status }))
            }
            Request::ResetTails => {
                self.engine.timelines.reset();
                Ok(self.conclude(socket, ()))
            }
            Request::Recorder { after } => {
                let recorders = self.engine.timelines.all().map(|timeline| &timeline.recorder);
                let next =
                    recorders.filter(|it| it.label.number > after).min_by_key(|it| it.label.number);
                let (label, file) = next.map(|it| (&it.label, &it.file)).unzip();
                frame::send(self.engine.links.ring.fd(socket), &Ok::<_, ()>(label), file)?;
                Ok(Purpose::Answered)
            }
            Request::Port { name, writes, shape } => self.give_port(socket, name, writes, shape),
            Request::Events => {
                let entries = self.engine.journal.entries.iter();
                let events: Vec<_> =
                    entries.map(|entry| Event::new(self.engine.now, entry)).collect();
                Ok(self.conclude(socket, events))
            }
            Request::Down => {
                tracing::info!("stopping the fleet");
                (self.stopping, self.engine.halt_fleet) = (true, true);
                self.answer(socket, ());
                Ok(Purpose::AwaitingExit)
            }
            Request::Open { member, is_patient } => {
                let purpose = self.open(socket, member, is_patient)?;
                self.answer(socket, ());
                Ok(purpose)
            }
            Request::Stock => {
                let stock = self.stock();
                Ok(self.conclude(socket, stock))
            }
            Request::Reserve(demand) => {
                let goes_first = |client: &Client| match client.purpose {
                    Purpose::Claim(holder) => holder == Holder::Job || !demand.has_claim,
                    _ => false,
                };
                let gives_way =
                    demand.holder == Holder::Task && self.clients.iter().flatten().any(goes_first);
                let grant =
                    if gives_way { None } else { self.slots.lend(&demand, self.leases.resident()) };
                self.answer(socket, &grant);
                Ok(grant.map_or(Purpose::Answered, |grant| Purpose::Grant(demand.holder, grant)))
            }
            Request::Claim(holder) => {
                self.answer(socket, ());
                Ok(Purpose::Claim(holder))
            }
            Request::Lease { sms } => {
                ensure!(
                    !self.leases.gpu().is_some_and(|gpu| self.slots.is_lent(gpu)),
                    "a job or a task holds its GPU; see `mesh jobs`"
                );
                let placement = self.leases.take(sms)?;
                self.answer(socket, &placement);
                Ok(Purpose::Lease(placement.sms))
            }
            Request::Attach(attachment) => self.attach(socket, &attachment),
            Request::Serve(name) => self.register(socket, name),
            Request::Visit(name) => {
                let presence = self.introduce(socket, &name)?;
                if name == door::SERVICE {
                    self.workers.keep(crate::process::FEEDER, None)?;
                }
                Ok(self.conclude(socket, presence))
            }
            Request::Services => Ok(self.conclude(socket, self.service_names())),
            Request::Retire(name) => {
                self.retired.add(name);
                Ok(self.conclude(socket, ()))
            }
        }
    }

    fn stock(&mut self) -> Stock {
        let id = self.engine.links.core.config().id;
        Stock {
            member: id.index(),
            setup: self.roster.host(id).setup.clone(),
            fast: self.roster.host(id).fast.clone(),
            sources: self.engine.links.sources(),
            state_dir: self.state_dir.clone().into(),
            ..self.slots.stock(self.leases.resident())
        }
    }

    fn answer(&mut self, socket: &Socket, answer: impl Serialize) {
        self.engine.links.ring.write(socket, &frame::encode(&Ok::<_, ()>(answer)));
    }

    fn conclude(&mut self, socket: &Socket, answer: impl Serialize) -> Purpose {
        self.answer(socket, answer);
        Purpose::Answered
    }

    fn open(&mut self, socket: &Socket, member: usize, is_patient: bool) -> Result<Purpose> {
        let links = &mut self.engine.links;
        if member == links.core.config().id.index() {
            self.workers.spawn(links.ring.fd(socket).try_clone_to_owned()?)?;
            return Ok(Purpose::Answered);
        }
        let peer = MemberId::new(member).filter(|&peer| links.core.linked().contains(peer));
        let peer = peer.with_context(|| format!("member {member} is absent; see `mesh status`"))?;
        let stream = links.streams.open(peer, is_patient).with_context(|| {
            format!(
                "{MAX_STREAMS} streams to member {member} are open (MAX_STREAMS); run less at once"
            )
        })?;
        Ok(Purpose::Relay(Relay::new(stream)))
    }

    fn attach(&mut self, socket: &Socket, attachment: &Attachment) -> Result<Purpose> {
        let (attached, file) = Attached::new(&mut self.engine, attachment)?;
        // Nothing has been sent on this socket, so it has room. If the client has gone, the next
        // receive says so.
        let _ = frame::send(self.engine.links.ring.fd(socket), &Ok::<_, ()>(()), Some(&file));
        Ok(Purpose::Attached(Box::new(attached)))
    }
}
