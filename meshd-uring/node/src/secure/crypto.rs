//! The daemon's cryptography: `snow` for the handshake, and `ring` for AES-GCM.

use mesh_core::secure::{self, Forged, PROLOGUE, TAG_LEN};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Prk, Salt};
use snow::{Builder, HandshakeState};

use super::Key;

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

pub struct Noise(pub(super) HandshakeState);

impl Noise {
    pub fn initiator(key: &Key) -> Self {
        Self(builder(key).build_initiator().expect("the protocol is built in"))
    }

    pub fn responder(key: &Key) -> Self {
        Self(builder(key).build_responder().expect("the protocol is built in"))
    }
}

fn builder(key: &Key) -> Builder<'_> {
    let builder = Builder::new(PROTOCOL.parse().expect("a valid name")).prologue(PROLOGUE);
    builder.and_then(|builder| builder.psk(0, &key.0)).expect("each is set once")
}

impl secure::Noise for Noise {
    type Aead = Aead;

    fn write(&mut self, payload: &[u8], message: &mut [u8]) {
        self.0.write_message(payload, message).expect("it is our turn, and it fits");
    }

    fn read(&mut self, message: &[u8], payload: &mut [u8]) -> Result<(), Forged> {
        self.0.read_message(message, payload).map(drop).map_err(|_| Forged)
    }

    fn split(&mut self) -> [[u8; 32]; 2] {
        self.0.dangerously_get_raw_split().into()
    }
}

pub struct Aead(LessSafeKey, Prk);

impl Aead {
    /// A key for another cipher in the same direction.
    pub(super) fn derive_key(&self, cipher: &str) -> [u8; 32] {
        let (mut key, info) = ([0; 32], [cipher.as_bytes()]);
        let filled = self.1.expand(&info, HKDF_SHA256).and_then(|output| output.fill(&mut key));
        filled.map(|()| key).expect("the length is SHA-256's")
    }
}

impl secure::Aead for Aead {
    fn new(key: &[u8; 32]) -> Self {
        let unbound = UnboundKey::new(&AES_256_GCM, key).expect("the length is right");
        Self(LessSafeKey::new(unbound), Salt::new(HKDF_SHA256, PROLOGUE).extract(key))
    }

    fn seal(&self, nonce: [u8; 12], text: &mut [u8]) -> [u8; TAG_LEN] {
        let nonce = Nonce::assume_unique_for_key(nonce);
        let tag = self.0.seal_in_place_separate_tag(nonce, Aad::empty(), text);
        tag.expect("a frame is short").as_ref().try_into().expect("the length of GCM's tags")
    }

    fn open(&self, nonce: [u8; 12], text: &mut [u8], tag: [u8; TAG_LEN]) -> Result<(), Forged> {
        let nonce = Nonce::assume_unique_for_key(nonce);
        let opened = self.0.open_in_place_separate_tag(nonce, Aad::empty(), tag.into(), text, 0..);
        opened.map(drop).map_err(|_| Forged)
    }
}
