//! Frames on a round link.
//!
//! A frame is its length (`u16`), its kind (`u8`), the length of its head (`u8`), the head and a
//! payload. Heads grow only at the end: a reader ignores a tail or a kind that it does not know,
//! and reads a missing tail as zeros.

mod codec;
mod heads;
mod join;
#[cfg(test)]
mod tests;

use codec::{Codec, Reader};
pub(crate) use heads::*;
pub use join::{Join, Refusal};

use crate::MemberSet;

/// Changes only when growing at the end will not do. Members that differ in it do not link.
pub(crate) const VERSION: u32 = 1;

const PREFIX_LEN: usize = 4;
/// The prefix and a head.
type Head = heapless::Vec<u8, { PREFIX_LEN + u8::MAX as usize }>;
/// Room enough for the prefix and head of a frame that carries a round's bytes.
pub(crate) const DATA_HEAD_ROOM: usize = 64;

const JOIN: u8 = 1;
const BEAT: u8 = 2;
const ECHO: u8 = 3;
const GOODBYE: u8 = 4;
const STANCE: u8 = 5;
const VIEW: u8 = 6;
const REPORT: u8 = 7;
const ROLL: u8 = 8;
const PART: u8 = 9;
const HANDOVER: u8 = 10;
const SHARD: u8 = 11;
const TEMPO: u8 = 12;
// The kinds from 128 up are left to hosts, for their transports.

/// A peer sent what no member would. The host closes the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a malformed frame")]
pub struct Malformed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    Beat(Beat),
    Echo(Echo),
    Goodbye { halt: bool },
    Stance(Stance),
    View(ViewHead, &'a [u8]),
    Report(NamedReport),
    Roll(Roll),
    Part(Stage, Part, &'a [u8]),
    Handover(Handover, &'a [u8]),
    Tempo(Tempo),
}

// Frames are large values, which a call would move. Firmware has no flash to spare for inlining.
impl<'a> Frame<'a> {
    /// `None` for a kind from a later release.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn parse(frame: &'a [u8], roster: MemberSet) -> Result<Option<Self>, Malformed> {
        let (kind, head, payload) = split(frame)?;
        let mut head = Reader::new(head, roster);
        let parsed = match kind {
            BEAT => head.take().map(Self::Beat),
            ECHO => head.take().map(Self::Echo),
            GOODBYE => head.take().map(|halt| Self::Goodbye { halt }),
            STANCE => head.take().map(Self::Stance),
            VIEW => head.take().map(|view| Self::View(view, payload)),
            REPORT => head.take().map(Self::Report),
            ROLL => head.take().map(Self::Roll),
            PART => head.take().map(|part| Self::Part(Stage::Part, part, payload)),
            SHARD => head.take().map(|part| Self::Part(Stage::Reduced, part, payload)),
            HANDOVER => head.take().map(|handover| Self::Handover(handover, payload)),
            TEMPO => head.take().map(Self::Tempo),
            _ => return Ok(None),
        };
        parsed.map(Some).ok_or(Malformed)
    }

    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn encode(&self) -> Transmit<'a> {
        match *self {
            Self::Beat(beat) => Transmit::new(BEAT, &beat, &[]),
            Self::Echo(echo) => Transmit::new(ECHO, &echo, &[]),
            Self::Goodbye { halt } => Transmit::new(GOODBYE, &halt, &[]),
            Self::Stance(stance) => Transmit::new(STANCE, &stance, &[]),
            Self::View(view, payload) => Transmit::new(VIEW, &view, payload),
            Self::Report(report) => Transmit::new(REPORT, &report, &[]),
            Self::Roll(roll) => Transmit::new(ROLL, &roll, &[]),
            Self::Part(Stage::Part, part, payload) => Transmit::new(PART, &part, payload),
            Self::Part(Stage::Reduced, part, payload) => Transmit::new(SHARD, &part, payload),
            Self::Handover(handover, payload) => Transmit::new(HANDOVER, &handover, payload),
            Self::Tempo(tempo) => Transmit::new(TEMPO, &tempo, &[]),
        }
    }

    /// With a round's bytes behind the frame rather than in it.
    #[cfg_attr(not(target_os = "none"), inline(always))]
    pub(crate) fn encode_trailing(&self) -> Transmit<'a> {
        let Self::Part(stage, part, payload) = *self else { return self.encode() };
        let mut frame = Self::Part(stage, Part { trailing: payload.len(), ..part }, &[]).encode();
        (frame.payload, frame.trails) = (payload, true);
        frame
    }
}

/// A frame's kind, head and payload.
#[inline]
fn split(frame: &[u8]) -> Result<(u8, &[u8], &[u8]), Malformed> {
    let (&[low, high, kind, head_len], rest) = frame.split_first_chunk().ok_or(Malformed)?;
    let (head, payload) = rest.split_at_checked(head_len.into()).ok_or(Malformed)?;
    let whole = usize::from(u16::from_le_bytes([low, high])) == frame.len();
    whole.then_some((kind, head, payload)).ok_or(Malformed)
}

/// A frame to send: [`head`](Self::head), then [`payload`](Self::payload).
#[derive(Clone, Debug)]
pub struct Transmit<'a> {
    head: Head,
    payload: &'a [u8],
    trails: bool,
}

impl<'a> Transmit<'a> {
    #[cfg_attr(not(target_os = "none"), inline(always))]
    fn new(kind: u8, fields: &impl Codec, payload: &'a [u8]) -> Self {
        let mut this = Self { head: Head::new(), payload, trails: false };
        let head = &mut this.head;
        [0; PREFIX_LEN].put(head);
        fields.put(head);
        let len = u16::try_from(head.len() + payload.len()).expect("payloads are cut to fit");
        let head_len = u8::try_from(head.len() - PREFIX_LEN).expect("a head holds no more");
        let [low, high] = len.to_le_bytes();
        head[..PREFIX_LEN].copy_from_slice(&[low, high, kind, head_len]);
        this
    }

    /// The frame's first bytes. They begin with its whole length, a little-endian `u16`.
    #[inline]
    pub fn head(&self) -> &[u8] {
        &self.head
    }

    /// The rest of the frame.
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// Whether it only shows that the link works. Such a frame may pass others, or fall behind them.
    #[inline]
    pub fn is_heartbeat(&self) -> bool {
        matches!(self.head[2], BEAT | ECHO)
    }

    /// Whether the head is the whole frame, and the payload goes behind it unprotected.
    pub fn payload_trails(&self) -> bool {
        self.trails
    }
}
