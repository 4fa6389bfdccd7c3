//! Cryptography with no allocator: `noise-protocol` over the RustCrypto and dalek crates.
//!
//! It is public for the tests that set it against the daemon's, and no part of the interface.

use aes_gcm::{AeadInOut, Aes256Gcm, KeyInit};
use mesh_core::Incarnation;
use mesh_core::secure::{self, Forged, PROLOGUE, TAG_LEN};
use noise_protocol::{Cipher, DH, HandshakeState, Hash, patterns};
use sha2::Digest;
use x25519_dalek::{X25519_BASEPOINT_BYTES, x25519};

/// The fleet's key, and the source of all that must be random.
pub struct Secrets {
    key: [u8; 32],
    seed: [u8; 32],
}

impl Secrets {
    /// `entropy` is random, and is never used again.
    pub fn new(key: &[u8; 32], entropy: &[u8; 32]) -> Self {
        Self { key: *key, seed: *entropy }
    }

    /// Noise's HKDF replaces the seed each time, so the seed tells nothing of earlier draws.
    fn draw(&mut self) -> [u8; 32] {
        let drawn;
        (self.seed, drawn) = Sha256::hkdf(&self.seed, &[]);
        drawn
    }

    pub(crate) fn incarnation(&mut self) -> Incarnation {
        Incarnation(u64::from_le_bytes(self.draw().as_chunks().0[0]).max(1))
    }

    /// The side of a handshake that dials.
    pub fn initiator(&mut self) -> Noise {
        self.noise(true)
    }

    /// The side of a handshake that listens.
    pub fn responder(&mut self) -> Noise {
        self.noise(false)
    }

    fn noise(&mut self, dials: bool) -> Noise {
        let (pattern, ephemeral) = (patterns::noise_nn_psk0(), Some(self.draw()));
        let mut state = HandshakeState::new(pattern, dials, PROLOGUE, None, ephemeral, None, None);
        state.push_psk(&self.key);
        Noise(state)
    }
}

/// One side of a handshake.
pub struct Noise(HandshakeState<X25519, Aead, Sha256>);

impl secure::Noise for Noise {
    type Aead = Aead;

    fn write(&mut self, payload: &[u8], message: &mut [u8]) {
        assert!(self.0.write_message(payload, message).is_ok(), "it has the key");
    }

    fn read(&mut self, message: &[u8], payload: &mut [u8]) -> Result<(), Forged> {
        self.0.read_message(message, payload).map_err(|_| Forged)
    }

    fn split(&mut self) -> [[u8; 32]; 2] {
        <[_; 2]>::from(self.0.get_ciphers()).map(|cipher| cipher.extract().0)
    }
}

/// AES-256-GCM. The key is expanded for each use, as the expansion is over fifteen times its size.
pub struct Aead([u8; 32]);

fn seal(key: &[u8; 32], nonce: [u8; 12], associated: &[u8], text: &mut [u8]) -> [u8; TAG_LEN] {
    let cipher = Aes256Gcm::new(key.into());
    let tag = cipher.encrypt_inout_detached(&nonce.into(), associated, text.into());
    tag.expect("a frame is short").into()
}

fn open(
    key: &[u8; 32],
    nonce: [u8; 12],
    associated: &[u8],
    text: &mut [u8],
    tag: &[u8; TAG_LEN],
) -> Result<(), ()> {
    let cipher = Aes256Gcm::new(key.into());
    cipher.decrypt_inout_detached(&nonce.into(), associated, text.into(), tag.into()).map_err(drop)
}

impl secure::Aead for Aead {
    fn new(key: &[u8; 32]) -> Self {
        Self(*key)
    }

    fn seal(&self, nonce: [u8; 12], text: &mut [u8]) -> [u8; TAG_LEN] {
        seal(&self.0, nonce, &[], text)
    }

    fn open(&self, nonce: [u8; 12], text: &mut [u8], tag: [u8; TAG_LEN]) -> Result<(), Forged> {
        open(&self.0, nonce, &[], text, &tag).map_err(|()| Forged)
    }
}

impl Cipher for Aead {
    type Key = [u8; 32];

    fn name() -> &'static str {
        "AESGCM"
    }

    fn encrypt(key: &[u8; 32], count: u64, associated: &[u8], text: &[u8], out: &mut [u8]) {
        out[..text.len()].copy_from_slice(text);
        Self::encrypt_in_place(key, count, associated, out, text.len());
    }

    fn encrypt_in_place(
        key: &[u8; 32],
        count: u64,
        ad: &[u8],
        all: &mut [u8],
        len: usize,
    ) -> usize {
        let (text, tag) = all[..len + TAG_LEN].split_at_mut(len);
        tag.copy_from_slice(&seal(key, secure::nonce(count), ad, text));
        len + TAG_LEN
    }

    fn decrypt(
        key: &[u8; 32],
        count: u64,
        ad: &[u8],
        all: &[u8],
        out: &mut [u8],
    ) -> Result<(), ()> {
        let (text, tag) = all.split_last_chunk().ok_or(())?;
        out.copy_from_slice(text);
        open(key, secure::nonce(count), ad, out, tag)
    }

    fn decrypt_in_place(
        key: &[u8; 32],
        count: u64,
        associated: &[u8],
        all: &mut [u8],
        len: usize,
    ) -> Result<usize, ()> {
        let (text, tag) = all[..len].split_last_chunk_mut().ok_or(())?;
        open(key, secure::nonce(count), associated, text, tag).map(|()| text.len())
    }
}

struct X25519;

impl DH for X25519 {
    type Key = [u8; 32];
    type Pubkey = [u8; 32];
    type Output = [u8; 32];

    fn name() -> &'static str {
        "25519"
    }

    fn genkey() -> [u8; 32] {
        unreachable!("every handshake is given its ephemeral key")
    }

    fn pubkey(secret: &[u8; 32]) -> [u8; 32] {
        x25519(*secret, X25519_BASEPOINT_BYTES)
    }

    fn dh(secret: &[u8; 32], public: &[u8; 32]) -> Result<[u8; 32], ()> {
        Ok(x25519(*secret, *public))
    }
}

#[derive(Default)]
struct Sha256(sha2::Sha256);

impl Hash for Sha256 {
    type Block = [u8; 64];
    type Output = [u8; 32];

    fn name() -> &'static str {
        "SHA256"
    }

    fn input(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn result(&mut self) -> [u8; 32] {
        self.0.finalize_reset().into()
    }
}
