//! Frames under AES-256-GCM, sealed and opened in place with Noise's keys, nonces and rekeying.
//!
//! A record is the frame's length as a `u32`, a tag, and the sealed frame.

use crate::limits::MAX_FRAME;

const LENGTH_LEN: usize = 4;
/// Bytes in an authentication tag.
pub const TAG_LEN: usize = 16;
/// How much longer a record is than its frame.
pub const RECORD_OVERHEAD: usize = LENGTH_LEN + TAG_LEN;
/// At most 64 GiB under one key, which is well within what GCM is good for.
pub const RECORDS_PER_KEY: u64 = 1 << 20;

/// Bytes that the peer did not seal, or not as its next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a record was changed on its way; check the network between the two")]
pub struct Forged;

/// AES-256-GCM under one key, with no associated data.
pub trait Aead {
    /// With that key.
    fn new(key: &[u8; 32]) -> Self;
    /// Encrypts `text` where it is, and returns the tag.
    fn seal(&self, nonce: [u8; 12], text: &mut [u8]) -> [u8; TAG_LEN];
    /// Decrypts `text` where it is.
    fn open(&self, nonce: [u8; 12], text: &mut [u8], tag: [u8; TAG_LEN]) -> Result<(), Forged>;
}

/// Noise's form of a counter for AES-GCM.
#[inline]
pub fn nonce(count: u64) -> [u8; 12] {
    let mut bytes = [0; 12];
    bytes[4..].copy_from_slice(&count.to_be_bytes());
    bytes
}

type Sealed<'a> = ([u8; TAG_LEN], &'a mut [u8]);

/// The tag and the sealed frame at the front of `input`, once all of it is there.
#[inline]
pub fn first_record(input: &mut [u8]) -> Result<Option<Sealed<'_>>, Forged> {
    let Some((&mut [a, b, c, d, tag @ ..], rest)) =
        input.split_first_chunk_mut::<RECORD_OVERHEAD>()
    else {
        return Ok(None);
    };
    let len = u32::from_le_bytes([a, b, c, d]) as usize;
    if len > MAX_FRAME {
        return Err(Forged);
    }
    Ok(rest.get_mut(..len).map(|frame| (tag, frame)))
}

/// One direction of a session.
struct Cipher<A> {
    aead: A,
    count: u64,
}

impl<A: Aead> Cipher<A> {
    /// Moves on to the next record, and returns its nonce.
    fn advance(&mut self) -> [u8; 12] {
        let count = self.count;
        if count > 0 && count.is_multiple_of(RECORDS_PER_KEY) {
            // Section 4.2 of the Noise specification: REKEY.
            let mut next = [0; 32];
            self.aead.seal(nonce(u64::MAX), &mut next);
            self.aead = A::new(&next);
        }
        self.count += 1;
        nonce(count)
    }
}

/// Both directions of a connection whose handshake is over.
pub struct Session<A> {
    outgoing: Cipher<A>,
    incoming: Cipher<A>,
}

impl<A: Aead> Session<A> {
    pub(super) fn new(outgoing: &[u8; 32], incoming: &[u8; 32]) -> Self {
        let cipher = |key| Cipher { aead: A::new(key), count: 0 };
        Self { outgoing: cipher(outgoing), incoming: cipher(incoming) }
    }

    /// What seals, and what opens.
    pub fn aeads(&self) -> [&A; 2] {
        [&self.outgoing.aead, &self.incoming.aead]
    }

    /// Writes the record of a frame to the front of `out`, and returns its length.
    pub fn seal(&mut self, head: &[u8], payload: &[u8], out: &mut [u8]) -> usize {
        let len = head.len() + payload.len();
        let (prefix, frame) = out[..RECORD_OVERHEAD + len].split_at_mut(RECORD_OVERHEAD);
        frame[..head.len()].copy_from_slice(head);
        frame[head.len()..].copy_from_slice(payload);
        let nonce = self.outgoing.advance();
        prefix[..LENGTH_LEN].copy_from_slice(&len.to_le_bytes()[..LENGTH_LEN]);
        prefix[LENGTH_LEN..].copy_from_slice(&self.outgoing.aead.seal(nonce, frame));
        RECORD_OVERHEAD + len
    }

    /// The frame in the first record of `input`, once all of it is there. The record is
    /// [`RECORD_OVERHEAD`] longer.
    pub fn open<'a>(&mut self, input: &'a mut [u8]) -> Result<Option<&'a [u8]>, Forged> {
        let Some((tag, frame)) = first_record(input)? else { return Ok(None) };
        let nonce = self.incoming.advance();
        self.incoming.aead.open(nonce, frame, tag)?;
        Ok(Some(frame))
    }
}
