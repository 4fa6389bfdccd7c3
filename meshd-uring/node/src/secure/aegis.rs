//! Records and trailers under AEGIS-128L, which is three times as fast as AES-GCM, and works out of place.
//!
//! A record has the form of AES-GCM's. A trailer is its ciphertext and then its tag. Each takes the next
//! nonce of its direction. A *wide* session seals long trailers under AEGIS-128X2, which is twice as fast again.

use aegis::aegis128l::{Aegis128L, Key};
use aegis::aegis128x2::Aegis128X2;
use mesh_core::Capabilities;

use super::{Forged, RECORD_OVERHEAD, TAG_LEN};

pub const NAME: &str = "aegis-128l";
const WIDE_NAME: &str = "aegis-128x2";

/// Up to this length, a copy and a call in place cost less than the incremental calls.
const SHORT: usize = 4096;
/// From this length of data on, the wide cipher makes up for its slower start. Both ends must agree on it.
const WIDE_FROM: usize = 2048;

/// Each cipher is the slower one without its instructions.
pub fn capabilities() -> Capabilities {
    let (is_fast, is_wide) = std::cfg_select! {
        target_arch = "x86_64" => (
            is_x86_feature_detected!("aes") && is_x86_feature_detected!("avx"),
            is_x86_feature_detected!("vaes") && is_x86_feature_detected!("avx2"),
        ),
        target_arch = "aarch64" => (std::arch::is_aarch64_feature_detected!("aes"), false),
        _ => (false, false),
    };
    match (is_fast, is_wide) {
        (true, true) => Capabilities::AEGIS | Capabilities::WIDE_AEGIS,
        (true, false) => Capabilities::AEGIS,
        (false, _) => Capabilities::NONE,
    }
}

struct Direction {
    key: Key,
    wide_key: Option<Key>,
    count: u128,
}

impl Direction {
    fn next_nonce(&mut self) -> [u8; 16] {
        self.count += 1;
        (self.count - 1).to_be_bytes()
    }

    fn next(&mut self) -> Aegis128L<TAG_LEN> {
        let nonce = self.next_nonce();
        Aegis128L::new(&self.key, &nonce)
    }

    /// In place of [`next`](Self::next), if a trailer of `len` bytes is under the wide cipher.
    fn next_wide(&mut self, len: usize) -> Option<Aegis128X2<TAG_LEN>> {
        let key = self.wide_key.filter(|_| len >= WIDE_FROM)?;
        Some(Aegis128X2::new(&key, &self.next_nonce()))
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
    pub fn after(first: &super::Session, is_wide: bool) -> Self {
        let [outgoing, incoming] = first.aeads().map(|aead| {
            let key = |name| *aead.derive_key(name).first_chunk().expect("it is twice as long");
            Direction { key: key(NAME), wide_key: is_wide.then(|| key(WIDE_NAME)), count: 0 }
        });
        Self { outgoing, incoming }
    }

    #[cfg(test)]
    pub(crate) fn is_wide(&self) -> bool {
        self.outgoing.wide_key.is_some()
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
        if let Some(cipher) = self.outgoing.next_wide(payload.len()) {
            let mut encryptor = cipher.encryptor(&[]);
            encryptor.update(payload, text);
            tag.copy_from_slice(&encryptor.finalize());
        } else {
            tag.copy_from_slice(&self.outgoing.seal(&[], payload, text));
        }
        payload.len() + TAG_LEN
    }

    /// Opens a whole trailer into `place`, or else where it is. A forged one leaves zeros there.
    pub fn open_trailer(
        &mut self,
        trailer: &mut [u8],
        place: Option<&mut [u8]>,
    ) -> Result<(), Forged> {
        let (text, tag) = trailer.split_last_chunk_mut().ok_or(Forged)?;
        // The two ciphers have the same methods, but no trait.
        macro_rules! open {
            ($cipher:expr) => {
                if let Some(place) = place {
                    let mut decryptor = $cipher.decryptor(&[], place);
                    decryptor.update(text).and_then(|()| decryptor.finalize(tag)).map(drop)
                } else {
                    $cipher.decrypt_in_place(text, tag, &[])
                }
            };
        }
        let opened = match self.incoming.next_wide(text.len()) {
            Some(cipher) => open!(cipher),
            None => open!(self.incoming.next()),
        };
        opened.map_err(|_| Forged)
    }
}

#[cfg(test)]
mod tests {
    use mesh_core::limits::MAX_FRAME;

    use super::*;

    const KEY: Key = 0x1001_u128.wrapping_shl(112).to_be_bytes();
    const NONCE: u128 = 0x1000_0200 << 96;

    fn session(count: u128) -> Session {
        let wide_key = Some(std::array::from_fn(|at| at.try_into().unwrap()));
        let [outgoing, incoming] = [(); 2].map(|()| Direction { key: KEY, wide_key, count });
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

    /// The specification's test vector 1 for AEGIS-128X2, which is too short to be a wide trailer.
    #[test]
    fn long_trailers_are_under_the_wide_cipher_of_the_specification() {
        let nonce = 0x1011_1213_1415_1617_1819_1a1b_1c1d_1e1f;
        let cipher = session(nonce).outgoing.next_wide(WIDE_FROM).unwrap();
        let tag = cipher.encrypt_in_place(&mut [], &[]);
        assert_eq!(hex::encode(tag), "63117dc57756e402819a82e13eca8379");

        for (len, is_wide) in [(2047, false), (2048, true)] {
            let (mut sealed, (text, tag)) =
                (vec![0; len + TAG_LEN], cipher.encrypt(&vec![1; len], &[]));
            session(nonce).seal_trailer(&vec![1; len], &mut sealed);
            assert_eq!(sealed == [&text[..], &tag].concat(), is_wide);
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
        for len in [40, WIDE_FROM + 40] {
            let mut sealed = vec![0; len + TAG_LEN];
            session(0).seal_trailer(&vec![1; len], &mut sealed);
            for byte in 0..sealed.len() {
                let (mut changed, mut place) = (sealed.clone(), vec![7; len]);
                changed[byte] ^= 1;
                assert_eq!(session(0).open_trailer(&mut changed, Some(&mut place)), Err(Forged));
                assert_eq!(place, vec![0; len]);
            }
            assert_eq!(session(1).open_trailer(&mut sealed.clone(), None), Err(Forged));
            assert_eq!(session(0).open_trailer(&mut sealed, None), Ok(()));
            assert_eq!(sealed[..len], vec![1; len]);
        }
    }
}
