//! One connection's bytes: the handshake, and then records. It knows nothing of members.

use heapless::Vec;
use mesh_core::secure::{self, Initiator, Lane, Message, Rejection, Session, Terms};
use mesh_core::secure::{MAX_MESSAGE, RECORD_OVERHEAD};

use crate::crypto::{Aead, Noise, Secrets};
use crate::{MIN_ROOM, Problem};

const TERMS: Terms = Terms { lane: Lane::Round, plain_rounds: false };

/// A handshake and a record are never under way at once, so they share their memory.
#[expect(clippy::large_enum_variant, reason = "there is no heap")]
pub(crate) enum Pipe {
    /// The hello waits until the host has a connection for it, as it takes long to compute.
    Dialled,
    AwaitingAnswer(Initiator<Noise>, Vec<u8, MAX_MESSAGE>),
    AwaitingHello(Vec<u8, MAX_MESSAGE>),
    Rejected(Rejection),
    Secure {
        session: Session<Aead>,
        reply: Option<Message>,
        inbox: Vec<u8, MIN_ROOM>,
    },
}

impl Pipe {
    pub(crate) const fn accepted() -> Self {
        Self::AwaitingHello(Vec::new())
    }

    /// Takes from the front of `input` as far as the end of one message or record, and gives the
    /// record's frame to `take`.
    pub(crate) fn receive<T>(
        &mut self,
        secrets: &mut Secrets,
        input: &mut &[u8],
        take: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>, Problem> {
        let Self::Secure { session, inbox, .. } = self else {
            return self
                .receive_handshake(secrets, input)
                .map(|()| None)
                .map_err(Problem::rejected);
        };
        let taken = gather(inbox, input, |bytes| {
            let frame = session.open(bytes).map_err(|_| Problem::Forged)?;
            Ok::<_, Problem>(frame.map(|frame| (take(frame), RECORD_OVERHEAD + frame.len())))
        })?;
        if inbox.is_full() { Err(Problem::Malformed) } else { Ok(taken) }
    }

    fn receive_handshake(
        &mut self,
        secrets: &mut Secrets,
        input: &mut &[u8],
    ) -> Result<(), Rejection> {
        let measured = |agreement: Option<secure::Agreement<Aead>>| {
            agreement.map(|it| ((it.session, it.terms, it.reply), it.consumed))
        };
        let agreed = match self {
            Self::AwaitingAnswer(initiator, inbox) => {
                gather(inbox, input, |bytes| initiator.finish(bytes).map(measured))?
            }
            Self::AwaitingHello(inbox) => {
                let responder = || secrets.responder();
                gather(inbox, input, |bytes| secure::answer(responder, false, bytes).map(measured))
                    .inspect_err(|&rejection| *self = Self::Rejected(rejection))?
            }
            _ => return Err(Rejection::NotMesh),
        };
        match agreed {
            Some((session, TERMS, reply)) => {
                *self = Self::Secure { session, reply, inbox: Vec::new() };
                Ok(())
            }
            Some(_a_bulk_link) => Err(Rejection::NotMesh),
            None => Ok(()),
        }
    }

    /// Writes what the handshake has to say to the front of `out`, and returns its length.
    pub(crate) fn transmit_handshake(&mut self, secrets: &mut Secrets, out: &mut [u8]) -> usize {
        let mut put = |bytes: &[u8]| {
            out[..bytes.len()].copy_from_slice(bytes);
            bytes.len()
        };
        match self {
            Self::Dialled => {
                let (initiator, hello) = Initiator::hello(secrets.initiator(), TERMS);
                *self = Self::AwaitingAnswer(initiator, Vec::new());
                put(&hello)
            }
            Self::Rejected(rejection) => put(rejection.notice()),
            Self::Secure { reply, .. } => reply.take().map_or(0, |reply| put(&reply)),
            Self::AwaitingAnswer(..) | Self::AwaitingHello(_) => 0,
        }
    }

    /// Whether a caller has yet to be told that its key is wrong.
    pub(crate) fn owes_notice(&self) -> bool {
        matches!(self, Self::Rejected(Rejection::KeysDiffer))
    }

    pub(crate) fn session(&mut self) -> Option<&mut Session<Aead>> {
        if let Self::Secure { session, .. } = self { Some(session) } else { None }
    }
}

/// Moves `input` into `inbox` until `parse` finds an item there and gives its length. What lies
/// beyond the item stays in `input`.
fn gather<T, E, const N: usize>(
    inbox: &mut Vec<u8, N>,
    input: &mut &[u8],
    parse: impl FnOnce(&mut [u8]) -> Result<Option<(T, usize)>, E>,
) -> Result<Option<T>, E> {
    let held = inbox.len();
    let (offered, rest) = input.split_at(input.len().min(N - held));
    inbox.extend_from_slice(offered).expect("it was cut to fit");
    let Some((item, len)) = parse(inbox)? else {
        *input = rest;
        return Ok(None);
    };
    *input = &input[len - held..];
    inbox.clear();
    Ok(Some(item))
}
