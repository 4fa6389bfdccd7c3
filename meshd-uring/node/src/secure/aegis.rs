//! Records and trailers under AEGIS-128L, which is three times as fast as AES-GCM, and works out of place.
//!
//! A record has the form of AES-GCM's. A trailer is its ciphertext and then its tag. Each takes the next
//! nonce of its direction. Long ones are under the widest version that both ends have, since each doubling
//! of the width doubles the speed.

use aegis::aegis128l::{Aegis128L, Key};
use aegis::aegis128x2::Aegis128X2;
use aegis::aegis128x4::Aegis128X4;
use mesh_core::Capabilities;
use meshd_base::copy::copy_interleaved;

use super::{Forged, RECORD_OVERHEAD, TAG_LEN};

pub const NAME: &str = Version::L.name();

/// From this length on, a wide version makes up for its slower start. Both ends must agree on it.
const LONG: usize = 2048;
/// Up to this length, a copy and a call in place cost less than the incremental calls, which wipe their state.
const WORTH_A_COPY: usize = 16 << 10;

/// Each version is the slower one without its instructions.
pub fn capabilities() -> Capabilities {
    let has_instructions = std::cfg_select! {
        target_arch = "x86_64" => [
            is_x86_feature_detected!("aes") && is_x86_feature_detected!("avx"),
            is_x86_feature_detected!("vaes") && is_x86_feature_detected!("avx2"),
            is_x86_feature_detected!("avx512f"),
        ],
        target_arch = "aarch64" => [std::arch::is_aarch64_feature_detected!("aes"), false, false],
        _ => [false; 3],
    };
    let usable = Version::ALL.into_iter().zip(has_instructions).take_while(|&(_, has)| has);
    usable.fold(Capabilities::NONE, |all, (version, _)| all | version.capability())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    L,
    X2,
    X4,
}

impl Version {
    /// Each needs all that those before it need.
    const ALL: [Self; 3] = [Self::L, Self::X2, Self::X4];

    /// The widest that both ends of a link have.
    pub fn agreed(ends: [Capabilities; 2]) -> Option<Self> {
        let both_have = |version: &Self| ends.iter().all(|end| end.covers(version.capability()));
        Self::ALL.into_iter().take_while(both_have).last()
    }

    fn capability(self) -> Capabilities {
        match self {
            Self::L => Capabilities::AEGIS,
            Self::X2 => Capabilities::WIDE_AEGIS,
            Self::X4 => Capabilities::WIDEST_AEGIS,
        }
    }

    const fn name(self) -> &'static str {
        match self {
            Self::L => "aegis-128l",
            Self::X2 => "aegis-128x2",
            Self::X4 => "aegis-128x4",
        }
    }
}

struct Direction {
    /// For short texts, and for long ones.
    keys: [(Version, Key); 2],
    count: u128,
}

/// Evaluates `$work` with the direction's next cipher, for a text of `$len` bytes. The versions have the same
/// methods, but no trait.
macro_rules! with_next {
    ($direction:expr, $len:expr, |$cipher:ident| $work:expr) => {{
        let (version, key) = $direction.keys[usize::from($len >= LONG)];
        let nonce = $direction.count.to_be_bytes();
        $direction.count += 1;
        match version {
            Version::L => {
                let $cipher = Aegis128L::<TAG_LEN>::new(&key, &nonce);
                $work
            }
            Version::X2 => {
                let $cipher = Aegis128X2::<TAG_LEN>::new(&key, &nonce);
                $work
            }
            Version::X4 => {
                let $cipher = Aegis128X4::<TAG_LEN>::new(&key, &nonce);
                $work
            }
        }
    }};
}

impl Direction {
    /// `out` is as long as the two together. Another process may write to `payload` meanwhile. The tag
    /// then holds as long as the compiled cipher loads each byte once, which a test checks.
    fn seal(&mut self, head: &[u8], payload: &[u8], out: &mut [u8]) -> [u8; TAG_LEN] {
        let len = out.len();
        let (head_out, payload_out) = out.split_at_mut(head.len());
        if len <= WORTH_A_COPY {
            head_out.copy_from_slice(head);
            payload_out.copy_from_slice(payload);
            return with_next!(self, len, |cipher| cipher.encrypt_in_place(out, &[]));
        }
        with_next!(self, len, |cipher| {
            let mut encryptor = cipher.encryptor(&[]);
            encryptor.update(head, head_out);
            encryptor.update(payload, payload_out);
            encryptor.finalize()
        })
    }

    fn open_in_place(&mut self, text: &mut [u8], tag: &[u8; TAG_LEN]) -> Result<(), Forged> {
        with_next!(self, text.len(), |cipher| cipher.decrypt_in_place(text, tag, &[]))
            .map_err(|_| Forged)
    }
}

pub struct Session {
    outgoing: Direction,
    incoming: Direction,
}

impl Session {
    /// With keys that are derived from the handshake's.
    pub fn after(first: &super::Session, widest: Version) -> Self {
        let [outgoing, incoming] = first.aeads().map(|aead| {
            let key = |version: Version| {
                let key = aead.derive_key(version.name());
                (version, *key.first_chunk().expect("it is twice as long"))
            };
            Direction { keys: [Version::L, widest].map(key), count: 0 }
        });
        Self { outgoing, incoming }
    }

    #[cfg(test)]
    pub(crate) fn widest(&self) -> Version {
        self.outgoing.keys[1].0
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
        self.incoming.open_in_place(frame, &tag)?;
        Ok(Some(frame))
    }

    /// Writes a trailer to the front of `out`, and returns its length.
    pub fn seal_trailer(&mut self, payload: &[u8], out: &mut [u8]) -> usize {
        let (text, tag) = out[..payload.len() + TAG_LEN].split_at_mut(payload.len());
        tag.copy_from_slice(&self.outgoing.seal(&[], payload, text));
        payload.len() + TAG_LEN
    }

    /// Likewise, for a copy of `payload` that it makes in `place`.
    pub fn copy_and_seal_trailer(
        &mut self,
        payload: &[u8],
        place: &mut [u8],
        out: &mut [u8],
    ) -> usize {
        let (text, tag) = out[..payload.len() + TAG_LEN].split_at_mut(payload.len());
        tag.copy_from_slice(&with_next!(self.outgoing, payload.len(), |cipher| {
            let mut encryptor = cipher.encryptor(&[]);
            copy_interleaved(place, payload, |at, copy| {
                encryptor.update(copy, &mut text[at..][..copy.len()]);
            });
            encryptor.finalize()
        }));
        payload.len() + TAG_LEN
    }

    /// Opens a whole trailer into `place`, or else where it is. A forged one leaves zeros there.
    pub fn open_trailer(
        &mut self,
        trailer: &mut [u8],
        place: Option<&mut [u8]>,
    ) -> Result<(), Forged> {
        let (text, tag) = trailer.split_last_chunk_mut().ok_or(Forged)?;
        let Some(place) = place else { return self.incoming.open_in_place(text, tag) };
        if text.len() <= WORTH_A_COPY {
            place.copy_from_slice(text);
            return self.incoming.open_in_place(place, tag);
        }
        with_next!(self.incoming, text.len(), |cipher| {
            let mut decryptor = cipher.decryptor(&[], place);
            decryptor.update(text).and_then(|()| decryptor.finalize(tag)).map(drop)
        })
        .map_err(|_| Forged)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;

    use mesh_core::limits::MAX_FRAME;
    use meshd_base::memory::Shared;

    use super::*;

    const KEY: Key = 0x1001_u128.wrapping_shl(112).to_be_bytes();
    const NONCE: u128 = 0x1000_0200 << 96;
    const WIDE_KEY: Key = 0x0001_0203_0405_0607_0809_0a0b_0c0d_0e0f_u128.to_be_bytes();

    fn session(widest: Version, count: u128) -> Session {
        let keys = [(Version::L, KEY), (widest, WIDE_KEY)];
        let [outgoing, incoming] = [(); 2].map(|()| Direction { keys, count });
        Session { outgoing, incoming }
    }

    /// Test vectors 1 and 2 of the AEGIS specification, appendix A.2: those with no associated data.
    #[test]
    fn trailers_are_as_the_specification_has_them() {
        for (message, sealed) in [
            (&[0; 16][..], "c1c0e58bd913006feba00f4b3cc3594eabe0ece80c24868a226a35d16bdae37a"),
            (&[], "c2b879a67def9d74e6c14f708bbcc9b4"),
        ] {
            let (mut session, mut out) = (session(Version::X4, NONCE), [0; 32]);
            let len = session.seal_trailer(message, &mut out);
            assert_eq!(hex::encode(&out[..len]), sealed);

            let mut opened = vec![7; message.len()];
            assert_eq!(session.open_trailer(&mut out[..len], Some(&mut opened)), Ok(()));
            assert_eq!(opened, message);
        }
    }

    /// The specification's test vector 1 for each wide version, whose text is too short to be under it here.
    #[test]
    fn long_texts_are_under_the_wide_versions_of_the_specification() {
        let nonce = 0x1011_1213_1415_1617_1819_1a1b_1c1d_1e1f;
        for (version, wanted) in [
            (Version::X2, "63117dc57756e402819a82e13eca8379"),
            (Version::X4, "5bef762d0947c00455b97bb3af30dfa3"),
        ] {
            let encrypt = |text: &[u8]| {
                let direction = &mut session(version, nonce).outgoing;
                with_next!(direction, LONG, |cipher| cipher.encrypt(text, &[]))
            };
            assert_eq!(hex::encode(encrypt(&[]).1), wanted);

            for (len, is_wide) in [(2047, false), (2048, true)] {
                let (mut sealed, message) = (vec![0; RECORD_OVERHEAD + len], vec![1; len]);
                let (text, tag) = encrypt(&message);
                session(version, nonce).seal_trailer(&message, &mut sealed);
                assert_eq!(sealed.starts_with(&[&text[..], &tag].concat()), is_wide);
                session(version, nonce).seal(&message[..22], &message[22..], &mut sealed);
                assert_eq!(sealed.ends_with(&[&tag[..], &text].concat()), is_wide);
            }
        }
    }

    #[test]
    fn a_frame_opens_whatever_its_length_and_its_cut() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut record = vec![0; RECORD_OVERHEAD + MAX_FRAME];
        for mut session in Version::ALL.map(|version| session(version, 0)) {
            for len in [0, 1, 33, LONG - 1, LONG, WORTH_A_COPY + 1, MAX_FRAME] {
                let frame: Vec<u8> = (0..len).map(|_| rng.u8(..)).collect();
                let (head, payload) = frame.split_at(len.min(22));
                let sealed = session.seal(head, payload, &mut record);
                assert_eq!(session.open(&mut record[..sealed - 1]), Ok(None));
                assert_eq!(session.open(&mut record), Ok(Some(&frame[..])));
            }
        }
    }

    #[test]
    fn a_trailer_that_is_copied_while_it_is_sealed_has_the_same_bytes() {
        let mut rng = fastrand::Rng::with_seed(1);
        for version in Version::ALL {
            for len in [1, 1024, LONG - 1, LONG, WORTH_A_COPY + 64, MAX_FRAME] {
                let payload: Vec<u8> = (0..len).map(|_| rng.u8(..)).collect();
                let [mut wanted, mut sealed] = [(); 2].map(|()| vec![0; len + TAG_LEN]);
                session(version, 9).seal_trailer(&payload, &mut wanted);
                let mut place = vec![0; len];
                let written =
                    session(version, 9).copy_and_seal_trailer(&payload, &mut place, &mut sealed);
                assert!(sealed[..written] == wanted && place == payload, "{len} bytes");
            }
        }
    }

    #[test]
    fn a_changed_or_repeated_trailer_does_not_open_and_leaves_none_of_its_bytes() {
        for (version, len) in
            [(Version::L, 40), (Version::X2, LONG), (Version::X4, WORTH_A_COPY + 40)]
        {
            let session = |count| session(version, count);
            let mut sealed = vec![0; len + TAG_LEN];
            session(0).seal_trailer(&vec![1; len], &mut sealed);
            for byte in (0..sealed.len()).rev().step_by(len.div_ceil(LONG)) {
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

    /// Or a process that scribbles over its mailbox or its fifo could break a link.
    #[test]
    #[expect(unsafe_code)]
    fn what_is_written_over_while_it_is_sealed_still_opens() {
        let (memory, _file) = Shared::create("test", WORTH_A_COPY + 128).unwrap();
        let (len, is_over) = (memory.len(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for byte in (0..=u8::MAX).cycle().take_while(|_| !is_over.load(Relaxed)) {
                    memory.write(0, &[byte; WORTH_A_COPY + 128]);
                }
            });
            let mut record = vec![0; RECORD_OVERHEAD + 22 + len];
            let all_open = Version::ALL.into_iter().all(|version| {
                let mut session = session(version, 0);
                (0..5000).all(|turn| {
                    // SAFETY: it is only sealed.
                    let payload = unsafe { &*memory.region(0, len - turn % 128) };
                    session.seal(&[0; 22][..turn % 2 * 22], payload, &mut record);
                    session.open(&mut record).is_ok()
                })
            });
            is_over.store(true, Relaxed);
            assert!(all_open);
        });
    }
}
