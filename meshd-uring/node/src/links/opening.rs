//! A connection on its way to being a link: connect, handshake, and the peer's JOIN.

use std::net::IpAddr;
use std::time::Duration;

use mesh_core::{Instant, Join, MemberId};
use rustix::io::Errno;

use super::Ring;
use super::link::Link;
use crate::ring::{Done, Socket};
use crate::secure::{self, Initiator, Key, Lane, Noise, Rejection, Terms};

/// Which end we are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Dialled(MemberId),
    Accepted(Option<IpAddr>),
}

pub(super) struct Opening {
    pub origin: Origin,
    /// For a connection that we accepted, known once the handshake is over.
    pub lane: Lane,
    pub began: Instant,
    /// How long this member has been held up since then.
    pub excused: Duration,
    stage: Stage,
}

enum Stage {
    Connecting(Socket),
    AwaitingHello(Socket),
    AwaitingAnswer(Socket, Box<Initiator>),
    AwaitingJoin(Box<Link>),
}

pub(super) enum Progress {
    Pending(Opening),
    Greeted(Box<Link>, Lane, Box<Join>),
    /// The socket is closed.
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    Connect(Errno),
    Broke,
    Rejected(Rejection),
}

/// What our side brings to a handshake.
pub(super) struct Credentials {
    pub key: Key,
    pub plain_rounds: bool,
}

impl Opening {
    pub(super) fn dialled(now: Instant, socket: Socket, peer: MemberId, lane: Lane) -> Self {
        let stage = Stage::Connecting(socket);
        Self { origin: Origin::Dialled(peer), lane, began: now, excused: Duration::ZERO, stage }
    }

    pub(super) fn accepted(now: Instant, socket: Socket, from: Option<IpAddr>) -> Self {
        let (origin, stage) = (Origin::Accepted(from), Stage::AwaitingHello(socket));
        Self { origin, lane: Lane::Round, began: now, excused: Duration::ZERO, stage }
    }

    pub(super) fn is_connecting(&self) -> bool {
        matches!(self.stage, Stage::Connecting(_))
    }

    /// Whether the other end has said nothing that takes the key.
    pub(super) fn is_mute(&self) -> bool {
        matches!(self.stage, Stage::AwaitingHello(_))
    }

    /// Whether the other end may already have made this its link.
    pub(super) fn is_binding(&self) -> bool {
        matches!(self.stage, Stage::AwaitingJoin(_))
    }

    pub(super) fn close(self, ring: &mut Ring) {
        ring.close(match self.stage {
            Stage::Connecting(socket) | Stage::AwaitingHello(socket) => socket,
            Stage::AwaitingAnswer(socket, _) => socket,
            Stage::AwaitingJoin(link) => link.socket,
        });
    }

    fn fail(self, ring: &mut Ring, failure: Failure) -> Progress {
        self.close(ring);
        Progress::Failed(failure)
    }

    /// The end that dialled sends its `greeting` first.
    pub(super) fn advance(
        mut self,
        ring: &mut Ring,
        done: Done,
        ours: &Credentials,
        greeting: impl FnOnce(MemberId) -> Join,
    ) -> Progress {
        match done {
            Done::Ended(Some(errno)) if self.is_connecting() => {
                return self.fail(ring, Failure::Connect(errno));
            }
            Done::Ended(_) => return self.fail(ring, Failure::Broke),
            Done::Sent | Done::Readable => return Progress::Pending(self),
            Done::Connected | Done::Received => {}
        }
        let (socket, agreement) = match self.stage {
            Stage::Connecting(socket) => {
                let terms = Terms { lane: self.lane, plain_rounds: ours.plain_rounds };
                let (initiator, hello) = Initiator::hello(Noise::initiator(&ours.key), terms);
                ring.write(&socket, &hello);
                ring.receive(&socket);
                self.stage = Stage::AwaitingAnswer(socket, Box::new(initiator));
                return Progress::Pending(self);
            }
            Stage::AwaitingHello(socket) => {
                let responder = || Noise::responder(&ours.key);
                let answer = secure::answer(responder, ours.plain_rounds, ring.inbox(&socket));
                let Some(answer) = answer.transpose() else {
                    ring.receive(&socket);
                    return Progress::Pending(Self { stage: Stage::AwaitingHello(socket), ..self });
                };
                if let Err(rejection) = answer {
                    ring.write(&socket, rejection.notice());
                }
                (socket, answer)
            }
            Stage::AwaitingAnswer(socket, mut initiator) => {
                let Some(finished) = initiator.finish(ring.inbox(&socket)).transpose() else {
                    ring.receive(&socket);
                    self.stage = Stage::AwaitingAnswer(socket, initiator);
                    return Progress::Pending(self);
                };
                (socket, finished)
            }
            Stage::AwaitingJoin(mut link) => {
                let join = link.next_frame(ring, Join::parse);
                if let Ok(Some(join)) = join {
                    return Progress::Greeted(link, self.lane, Box::new(join));
                }
                ring.receive(&link.socket);
                self.stage = Stage::AwaitingJoin(link);
                return match join {
                    Ok(_) => Progress::Pending(self),
                    Err(_) => self.fail(ring, Failure::Broke),
                };
            }
        };
        let agreement = match agreement {
            Ok(agreement) => agreement,
            Err(rejection) => {
                ring.close(socket);
                return Progress::Failed(Failure::Rejected(rejection));
            }
        };
        ring.consume(&socket, agreement.consumed);
        ring.write(&socket, agreement.reply.as_slice().as_flattened());
        ring.receive(&socket);
        let Terms { lane, plain_rounds } = agreement.terms;
        let mut link = Box::new(Link::new(socket, agreement.session, plain_rounds));
        if let Origin::Dialled(peer) = self.origin {
            send_join(&mut link, ring, &greeting(peer));
        }
        Progress::Pending(Self { lane, stage: Stage::AwaitingJoin(link), ..self })
    }
}

pub(super) fn send_join(link: &mut Link, ring: &mut Ring, join: &Join) {
    link.put(ring, join.frame().head(), &[]);
    link.flush(ring);
}
