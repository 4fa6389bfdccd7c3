//! Records and trailers under AEGIS-128L, which is three times as fast as AES-GCM, and works out of place.
//!
//! A record has the form of AES-GCM's. A trailer is its ciphertext and then its tag. Each takes the next
//! nonce of its direction.

use aegis::aegis128l::{Aegis128L, Key};

use super::{Forged, RECORD_OVERHEAD, TAG_LEN};

pub const NAME: &str = "aegis-128l";

/// Up to this length, a copy and a call in place cost less than the incremental calls.
const SHORT: usize = 4096;

/// Without AES instructions it is the slower cipher.
pub fn is_fast_here() -> bool {
    std::cfg_select! {
        target_arch = "x86_64" => is_x86_feature_detected!("aes") && is_x86_feature_detected!("avx"),
        target_arch = "aarch64" => std::arch::is_aarch64_feature_detected!("aes"),
        _ => false,
    }
}

struct Direction {
    key: Key,
    count: u128,
}

impl Direction {
    fn next(&mut self) -> Aegis128L<TAG_LEN> {
        self.count += 1;
        Aegis128L::new(&self.key, &(self.count - 1).to_be_bytes())
    }

    /// `out` is as long as the two together.
    fn seal(&mut self, head: &[u8], payload: &[u8], out: &mut [u8]) -> [u8; TAG_LEN] {
        let (head_out, payload_out) = out.split_at_mut(head.len());
        if payload.len() <= SHORT {
            head_out.copy_from_slice(head);
            payload_out.copy_from_slice(payload);
            return self.next().encrypt_in_place(out, &[]);
        }
        let mut encryptor = self.next().encryptor(&[]);
        encryptor.update(head, head_out);
        encryptor.update(payload, payload_out);
        encryptor.finalize()
    }
}

pub struct Session {
    outgoing: Direction,
    incoming: Direction,
}

impl Session {
    /// With keys that are derived from the handshake's.
    pub fn after(first: &super::Session) -> Self {
        let [outgoing, incoming] = first.aeads().map(|aead| {
            let key = *aead.derive_key(NAME).first_chunk().expect("it is twice as long");
            Direction { key, count: 0 }
        });
        Self { outgoing, incoming }
    }

    /// Writes the record of a frame to the front of `out`, and returns its length.
    pub fn seal(&mut self, head: &[u8], payload: &[u8], out: &mut [u8]) -> usize {
        let len = head.len() + payload.len();
        let (prefix, frame) = out[..RECORD_OVERHEAD + len].split_at_mut(RECORD_OVERHEAD);
        let (length, tag) = prefix.split_at_mut(RECORD_OVERHEAD - TAG_LEN);
        length.copy_from_slice(&len.to_le_bytes()[..length.len()]);
        tag.copy_from_slice(&self.outgoing.seal(head, payload, frame));
        RECORD_OVERHEAD + len
    }

    /// The frame in the first record of `input`, once all of it is there.
    pub fn open<'a>(&mut self, input: &'a mut [u8]) -> Result<Option<&'a [u8]>, Forged> {
        let Some((tag, frame)) = mesh_core::secure::first_record(input)? else { return Ok(None) };
        self.incoming.next().decrypt_in_place(frame, &tag, &[]).map_err(|_| Forged)?;
        Ok(Some(frame))
    }

    /// Writes a trailer to the front of `out`, and returns its length.
    pub fn seal_trailer(&mut self, payload: &[u8], out: &mut [u8]) -> usize {
        let (text, tag) = out[..payload.len() + TAG_LEN].split_at_mut(payload.len());
        tag.copy_from_slice(&self.outgoing.seal(&[], payload, text));
        payload.len() + TAG_LEN
    }

    /// Opens a whole trailer into `place`, or else where it is. A forged one leaves zeros there.
    pub fn open_trailer(
        &mut self,
        trailer: &mut [u8],
        place: Option<&mut [u8]>,
    ) -> Result<(), Forged> {
        let ((text, tag), cipher) =
            (trailer.split_last_chunk_mut().ok_or(Forged)?, self.incoming.next());
        let Some(place) = place else {
            return cipher.decrypt_in_place(text, tag, &[]).map_err(|_| Forged);
        };
        let mut decryptor = cipher.decryptor(&[], place);
        decryptor.update(text).and_then(|()| decryptor.finalize(tag)).map(drop).map_err(|_| Forged)
    }
}

#[cfg(test)]
mod tests {
    use mesh_core::limits::MAX_FRAME;

    use super::*;

    const KEY: Key = 0x1001_u128.wrapping_shl(112).to_be_bytes();
    const NONCE: u128 = 0x1000_0200 << 96;

    fn session(count: u128) -> Session {
        let [outgoing, incoming] = [(); 2].map(|()| Direction { key: KEY, count });
        Session { outgoing, incoming }
    }

    /// Test vectors 1 and 2 of the AEGIS specification, appendix A.2: those with no associated data.
    #[test]
    fn trailers_are_as_the_specification_has_them() {
        for (message, sealed) in [
            (&[0; 16][..], "c1c0e58bd913006feba00f4b3cc3594eabe0ece80c24868a226a35d16bdae37a"),
            (&[], "c2b879a67def9d74e6c14f708bbcc9b4"),
        ] {
            let (mut session, mut out) = (session(NONCE), [0; 32]);
            let len = session.seal_trailer(message, &mut out);
            assert_eq!(hex::encode(&out[..len]), sealed);

            let mut opened = vec![7; message.len()];
            assert_eq!(session.open_trailer(&mut out[..len], Some(&mut opened)), Ok(()));
            assert_eq!(opened, message);
        }
    }

    #[test]
    fn a_frame_opens_whatever_its_length_and_its_cut() {
        let (mut session, mut rng) = (session(0), fastrand::Rng::with_seed(1));
        let mut record = vec![0; RECORD_OVERHEAD + MAX_FRAME];
        for len in [0, 1, 33, SHORT, SHORT + 100, MAX_FRAME] {
            let frame: Vec<u8> = (0..len).map(|_| rng.u8(..)).collect();
            let (head, payload) = frame.split_at(len.min(22));
            let sealed = session.seal(head, payload, &mut record);
            assert_eq!(session.open(&mut record[..sealed - 1]), Ok(None));
            assert_eq!(session.open(&mut record), Ok(Some(&frame[..])));
        }
    }

    #[test]
    fn a_changed_or_repeated_trailer_does_not_open_and_leaves_none_of_its_bytes() {
        let mut sealed = [0; 40 + TAG_LEN];
        session(0).seal_trailer(&[1; 40], &mut sealed);
        for byte in 0..sealed.len() {
            let (mut changed, mut place) = (sealed, [7; 40]);
            changed[byte] ^= 1;
            assert_eq!(session(0).open_trailer(&mut changed, Some(&mut place)), Err(Forged));
            assert_eq!(place, [0; 40]);
        }
        assert_eq!(session(1).open_trailer(&mut sealed, None), Err(Forged));
    }
}
