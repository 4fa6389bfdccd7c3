//! The two messages that open a connection: Noise NN with a pre-shared key.
//!
//! A message is `mesh`, its length as a `u16`, and the Noise message. Anyone can replay the first,
//! so the side that answers trusts nothing until a record has opened.

use super::{Aead, Forged, Session, TAG_LEN};

/// Noise's prologue, and the first bytes of each message.
pub const PROLOGUE: &[u8; 4] = b"mesh";
const PREFIX_LEN: usize = PROLOGUE.len() + 2;
/// What Noise adds to either payload: an ephemeral key and a tag.
const NOISE_OVERHEAD: usize = 32 + TAG_LEN;
/// With room for terms that later releases add at the end.
const MAX_NOISE: usize = 256;
/// The longest message that a peer may send.
pub const MAX_MESSAGE: usize = PREFIX_LEN + MAX_NOISE;

const TERMS_LEN: usize = 2;
/// A message of ours.
pub type Message = [u8; PREFIX_LEN + NOISE_OVERHEAD + TERMS_LEN];

/// One side of `Noise_NNpsk0_25519_AESGCM_SHA256`, set up with the fleet's key and [`PROLOGUE`].
pub trait Noise {
    /// What seals the records afterwards.
    type Aead: Aead;

    /// Fills `message`, which is as long as it must be.
    fn write(&mut self, payload: &[u8], message: &mut [u8]);
    /// Fills `payload`, which is as long as it must be.
    fn read(&mut self, message: &[u8], payload: &mut [u8]) -> Result<(), Forged>;
    /// After both messages: the initiator's key for sending, and the responder's.
    fn split(&mut self) -> [[u8; 32]; 2];
}

/// Which of a pair's two connections this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Heartbeats, views and rounds.
    Round = 0,
    /// Streams.
    Bulk = 1,
}

/// What a side asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The side that dials chooses.
    pub lane: Lane,
    /// Holds only if both sides ask for it.
    pub plain_rounds: bool,
}

/// Why a handshake failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    /// The bytes are no message.
    #[error("something other than mesh answers there; check the address and the port")]
    NotMesh,
    /// The message does not open, or says that ours did not.
    #[error("the keys differ; copy one key file to every member")]
    KeysDiffer,
}

impl Rejection {
    /// What the side that dialled is told: an empty message for a wrong key.
    pub fn notice(self) -> &'static [u8] {
        if self == Self::KeysDiffer { b"mesh\0\0" } else { b"" }
    }
}

/// A finished handshake.
pub struct Agreement<A> {
    /// For the records that follow.
    pub session: Session<A>,
    /// What both sides will keep to.
    pub terms: Terms,
    /// How much of the input it took.
    pub consumed: usize,
    /// What the side that listens sends before any record.
    pub reply: Option<Message>,
}

/// The side that dialled, between its hello and the answer.
pub struct Initiator<N> {
    noise: N,
    terms: Terms,
}

impl<N: Noise> Initiator<N> {
    /// Begins a handshake, and gives its first message.
    pub fn hello(mut noise: N, terms: Terms) -> (Self, Message) {
        let hello = write(&mut noise, terms);
        (Self { noise, terms }, hello)
    }

    /// `None` until `input` holds the whole answer.
    pub fn finish(&mut self, input: &[u8]) -> Result<Option<Agreement<N::Aead>>, Rejection> {
        let Some(message) = first_message(input)? else { return Ok(None) };
        let plain_rounds = read(&mut self.noise, message)?.plain_rounds && self.terms.plain_rounds;
        let [outgoing, incoming] = self.noise.split();
        Ok(Some(Agreement {
            session: Session::new(&outgoing, &incoming),
            terms: Terms { plain_rounds, ..self.terms },
            consumed: PREFIX_LEN + message.len(),
            reply: None,
        }))
    }
}

/// The side that listens. `None` until `input` holds the whole hello.
pub fn answer<N: Noise>(
    responder: impl FnOnce() -> N,
    plain_rounds: bool,
    input: &[u8],
) -> Result<Option<Agreement<N::Aead>>, Rejection> {
    let Some(message) = first_message(input)? else { return Ok(None) };
    let mut noise = responder();
    let theirs = read(&mut noise, message)?;
    let terms = Terms { plain_rounds: plain_rounds && theirs.plain_rounds, ..theirs };
    let reply = Some(write(&mut noise, terms));
    let [incoming, outgoing] = noise.split();
    let session = Session::new(&outgoing, &incoming);
    Ok(Some(Agreement { session, terms, consumed: PREFIX_LEN + message.len(), reply }))
}

fn write(noise: &mut impl Noise, terms: Terms) -> Message {
    let mut message: Message = [0; _];
    let (prefix, body) = message.split_at_mut(PREFIX_LEN);
    prefix[..PROLOGUE.len()].copy_from_slice(PROLOGUE);
    prefix[PROLOGUE.len()..].copy_from_slice(&body.len().to_le_bytes()[..2]);
    noise.write(&[terms.lane as u8, terms.plain_rounds.into()], body);
    message
}

/// The Noise message at the front of `input`, once all of it is there.
fn first_message(input: &[u8]) -> Result<Option<&[u8]>, Rejection> {
    let Some((&[magic @ .., low, high], rest)) = input.split_first_chunk::<PREFIX_LEN>() else {
        return Ok(None);
    };
    let len = usize::from(u16::from_le_bytes([low, high]));
    if magic != *PROLOGUE || len > MAX_NOISE {
        return Err(Rejection::NotMesh);
    }
    Ok(rest.get(..len))
}

fn read(noise: &mut impl Noise, message: &[u8]) -> Result<Terms, Rejection> {
    let len = message.len().checked_sub(NOISE_OVERHEAD).ok_or(Rejection::KeysDiffer)?;
    let mut payload = [0; MAX_NOISE - NOISE_OVERHEAD];
    noise.read(message, &mut payload[..len]).map_err(|Forged| Rejection::KeysDiffer)?;
    let lane = [Lane::Round, Lane::Bulk].get(usize::from(payload[0])).copied();
    Ok(Terms { lane: lane.ok_or(Rejection::NotMesh)?, plain_rounds: payload[1] != 0 })
}
