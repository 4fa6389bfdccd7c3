//! The handshake's two messages, on a socket in the ring.

use super::Ring;
use crate::ring::Socket;
use crate::secure::{self, Initiator, Key, Lane, Noise, Rejection, Session, Terms};

/// What our side brings to a handshake.
pub(super) struct Credentials {
    pub key: Key,
    pub plain_rounds: bool,
}

/// Our side of one handshake.
pub(super) enum Handshake {
    /// Of a dial that has yet to be taken.
    Unsent(Lane),
    Initiator(Box<Initiator>),
    Responder,
}

impl Handshake {
    pub(super) fn send_hello(&mut self, ring: &mut Ring, socket: &Socket, ours: &Credentials) {
        let Self::Unsent(lane) = *self else { return };
        let terms = Terms { lane, plain_rounds: ours.plain_rounds };
        let (initiator, hello) = Initiator::hello(Noise::initiator(&ours.key), terms);
        ring.write(socket, &hello);
        ring.receive(socket);
        *self = Self::Initiator(Box::new(initiator));
    }

    /// Reads the other end's message, and answers a caller's. `None` until all of it is there.
    pub(super) fn receive(
        &mut self,
        ring: &mut Ring,
        socket: &Socket,
        ours: &Credentials,
    ) -> Result<Option<(Session, Terms)>, Rejection> {
        let agreement = match self {
            Self::Unsent(_) => None,
            Self::Initiator(initiator) => initiator.finish(ring.inbox(socket))?,
            Self::Responder => {
                let responder = || Noise::responder(&ours.key);
                let answer = secure::answer(responder, ours.plain_rounds, ring.inbox(socket));
                if let Err(rejection) = answer {
                    ring.write(socket, rejection.notice());
                }
                answer?
            }
        };
        if let Some(agreement) = &agreement {
            ring.consume(socket, agreement.consumed);
            ring.write(socket, agreement.reply.as_slice().as_flattened());
        }
        ring.receive(socket);
        Ok(agreement.map(|agreement| (agreement.session, agreement.terms)))
    }
}
