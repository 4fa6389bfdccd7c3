use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use ::aegis::aegis128x2::Aegis128X2;
use mesh_core::secure::{Message, RECORDS_PER_KEY, Session as AnySession, TAG_LEN};
use mesh_endpoint::crypto::Secrets;

use super::*;

type Agreement = mesh_core::secure::Agreement<crypto::Aead>;

fn answer(key: &Key, plain_rounds: bool, input: &[u8]) -> Result<Option<Agreement>, Rejection> {
    super::answer(|| Noise::responder(key), plain_rounds, input)
}

fn hello(key: &Key, plain_rounds: bool) -> (Initiator, Message) {
    Initiator::hello(Noise::initiator(key), Terms { lane: Lane::Bulk, plain_rounds })
}

fn agreements(plain: [bool; 2]) -> [Agreement; 2] {
    let key = Key::generate();
    let (mut initiator, hello) = hello(&key, plain[0]);
    assert!(answer(&key, plain[1], &hello[..hello.len() - 1]).unwrap().is_none());
    let listener = answer(&key, plain[1], &hello).unwrap().unwrap();
    assert_eq!(listener.consumed, hello.len());
    [initiator.finish(&listener.reply.unwrap()).unwrap().unwrap(), listener]
}

fn sessions() -> (Session, Session) {
    agreements([false; 2]).map(|agreement| agreement.session).into()
}

fn seal(session: &mut Session) -> Vec<u8> {
    let mut record = vec![0; 64];
    let len = session.seal(b"the head", b"the payload", &mut record);
    record.truncate(len);
    record
}

#[test]
fn rounds_are_plain_only_if_both_ends_ask() {
    for asked in [[false, false], [false, true], [true, false], [true, true]] {
        let terms = Terms { lane: Lane::Bulk, plain_rounds: asked == [true, true] };
        assert_eq!(agreements(asked).map(|agreement| agreement.terms), [terms; 2]);
    }
}

#[test]
fn a_record_hides_its_frame_from_all_but_the_peer() {
    let (mut dialler, mut listener) = sessions();
    let mut record = seal(&mut dialler);
    assert!(!record.windows(4).any(|bytes| bytes == b"head" || bytes == b"load"));
    assert_eq!(listener.open(&mut record).unwrap().unwrap(), b"the headthe payload");
    assert!(dialler.open(&mut seal(&mut listener)).unwrap().is_some());
}

#[test]
fn a_changed_repeated_or_reflected_record_does_not_open() {
    for byte in 0..RECORD_OVERHEAD + 19 {
        let (mut dialler, mut listener) = sessions();
        let mut record = seal(&mut dialler);
        record[byte] ^= 1;
        record.resize(1024, 0);
        assert_eq!(listener.open(&mut record), Err(Forged), "byte {byte}");
    }
    let (mut dialler, mut listener) = sessions();
    let record = seal(&mut dialler);
    assert!(listener.open(&mut record.clone()).is_ok());
    assert_eq!(listener.open(&mut record.clone()), Err(Forged));
    assert_eq!(dialler.open(&mut record.clone()), Err(Forged));
}

#[test]
fn aegis_has_a_key_for_each_direction_of_each_connection() {
    let [(mut dialler, mut listener), (_, mut stranger)] =
        [sessions(), sessions()].map(|(dialler, listener)| {
            (
                aegis::Session::after(&dialler, aegis::Version::X4),
                aegis::Session::after(&listener, aegis::Version::X4),
            )
        });
    let mut record = [0; RECORD_OVERHEAD + 4];
    dialler.seal(b"he", b"ad", &mut record);
    assert_eq!(dialler.open(&mut record.clone()), Err(Forged));
    assert_eq!(stranger.open(&mut record.clone()), Err(Forged));
    assert_eq!(listener.open(&mut record), Ok(Some(&b"head"[..])));
}

#[test]
fn a_replayed_hello_leads_to_other_keys() {
    let key = Key::generate();
    let (mut initiator, hello) = hello(&key, false);
    let [first, mut replay] = [(); 2].map(|()| answer(&key, false, &hello).unwrap().unwrap());
    let mut dialler = initiator.finish(&first.reply.unwrap()).unwrap().unwrap().session;
    assert_eq!(replay.session.open(&mut seal(&mut dialler)), Err(Forged));
}

#[test]
fn both_ends_learn_that_the_keys_differ() {
    let (mut initiator, hello) = hello(&Key::generate(), false);
    let rejection = answer(&Key::generate(), false, &hello).err().unwrap();
    assert_eq!(rejection, Rejection::KeysDiffer);
    assert_eq!(initiator.finish(rejection.notice()).err(), Some(Rejection::KeysDiffer));
    assert_eq!(initiator.finish(b"SSH-2.0-").err(), Some(Rejection::NotMesh));
}

#[test]
fn records_open_across_a_change_of_key() {
    let (mut dialler, mut listener) = sessions();
    let mut record = [0; RECORD_OVERHEAD + 1];
    for _ in 0..RECORDS_PER_KEY + 2 {
        dialler.seal(&[7], &[], &mut record);
        assert_eq!(listener.open(&mut record), Ok(Some(&[7][..])));
    }
}

/// The dialler's, and the listener's.
type Sessions<D, L> = (AnySession<D>, AnySession<L>);

fn shake<D: mesh_core::secure::Noise, L: mesh_core::secure::Noise>(
    dialler: D,
    listener: L,
) -> Result<Sessions<D::Aead, L::Aead>, Rejection> {
    let terms = Terms { lane: Lane::Round, plain_rounds: false };
    let (mut initiator, hello) = mesh_core::secure::Initiator::hello(dialler, terms);
    let answered = super::answer(|| listener, false, &hello)?.unwrap();
    let finished = initiator.finish(&answered.reply.unwrap())?.unwrap();
    Ok((finished.session, answered.session))
}

#[test]
fn the_cryptography_with_no_allocator_shakes_hands_with_ours_from_either_end() {
    let (key, other) = (Key::generate(), Key::generate());
    let mut secrets = Secrets::new(&key.0, &meshd_base::random::bytes());
    let mut record = vec![0; RECORD_OVERHEAD + 300];
    let frame: Vec<u8> = (0..=255).cycle().take(300).collect();

    let (mut theirs, mut ours) = shake(secrets.initiator(), Noise::responder(&key)).unwrap();
    for len in 0..frame.len() {
        theirs.seal(&frame[..len], &[], &mut record);
        assert_eq!(ours.open(&mut record), Ok(Some(&frame[..len])));
    }
    let (mut ours, mut theirs) = shake(Noise::initiator(&key), secrets.responder()).unwrap();
    for len in 0..frame.len() {
        ours.seal(&frame[..len], &[], &mut record);
        assert_eq!(theirs.open(&mut record), Ok(Some(&frame[..len])));
    }
    ours.seal(&frame, &[], &mut record);
    record[100] ^= 1;
    assert_eq!(theirs.open(&mut record), Err(Forged));

    let differ = Some(Rejection::KeysDiffer);
    assert_eq!(shake(secrets.initiator(), Noise::responder(&other)).err(), differ);
    assert_eq!(shake(Noise::initiator(&other), secrets.responder()).err(), differ);
}

/// Both ends share the code that changes keys, so `snow`'s own transport is the judge of it.
#[test]
fn records_with_no_allocator_are_noises_across_a_change_of_key() {
    use mesh_core::secure::Noise as _;
    let key = Key::generate();
    let mut secrets = Secrets::new(&key.0, &meshd_base::random::bytes());
    let terms = Terms { lane: Lane::Round, plain_rounds: false };
    let (mut initiator, hello) = mesh_core::secure::Initiator::hello(secrets.initiator(), terms);
    let (mut snow, mut reply) = (Noise::responder(&key), hello);
    snow.read(&hello[6..], &mut [0; 2]).unwrap();
    snow.write(&[0; 2], &mut reply[6..]);
    let mut session = initiator.finish(&reply).unwrap().unwrap().session;
    let mut snow = snow.0.into_transport_mode().unwrap();

    let (mut record, mut message) = ([0; RECORD_OVERHEAD + 1], [0; 1 + TAG_LEN]);
    for count in 0..RECORDS_PER_KEY + 2 {
        if count == RECORDS_PER_KEY {
            snow.rekey_incoming();
            snow.rekey_outgoing();
        }
        // Noise puts the tag behind the text, and a record puts it before.
        session.seal(&[7], &[], &mut record);
        record[4..].rotate_right(1);
        assert_eq!((snow.read_message(&record[4..], &mut message), message[0]), (Ok(1), 7));
        snow.write_message(&[8], &mut record[4..]).unwrap();
        record[4..].rotate_left(1);
        assert_eq!(session.open(&mut record), Ok(Some(&[8][..])));
    }
}

#[test]
fn a_key_file_is_private_and_never_overwritten() {
    let dir = tempfile::tempdir().unwrap();
    let (path, key) = (dir.path().join("key"), Key::generate());
    let refusal = || Key::read(&path).unwrap_err().to_string();
    assert!(refusal().contains("mesh keygen"));
    key.write(&path).unwrap();
    assert!(Key::generate().write(&path).is_err());
    assert_eq!(Key::read(&path).unwrap().0, key.0);

    fs::write(&path, format!("\u{feff} {}\r\n\r\n", hex::encode_upper(key.0))).unwrap();
    assert_eq!(Key::read(&path).unwrap().0, key.0);
    fs::write(&path, "hunter2").unwrap();
    assert!(refusal().contains("64 hex digits") && !refusal().contains("hunter2"));
    fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
    assert!(refusal().contains("chmod 600"));
}

#[test]
fn the_wide_cipher_has_a_key_of_its_own() {
    let (dialler, _) = sessions();
    let mut sealed = vec![0; 2048 + TAG_LEN];
    aegis::Session::after(&dialler, aegis::Version::X2).seal_trailer(&[1; 2048], &mut sealed);
    let key = *dialler.aeads()[0].derive_key("aegis-128x2").first_chunk().unwrap();
    let (text, tag) = Aegis128X2::<TAG_LEN>::new(&key, &[0; 16]).encrypt(&[1; 2048], &[]);
    assert!(sealed == [&text[..], &tag].concat());
}
