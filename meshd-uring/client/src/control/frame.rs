//! How the bytes between our own processes are cut into frames. Lengths are little-endian `u32`.
//!
//! | frame | layout |
//! |---|---|
//! | message | a length, then JSON. One or two descriptors may come with it |
//! | block | a length, then raw bytes. Two descriptors may come with it |
//! | pair | two lengths, then JSON, then raw bytes |
//! | last | JSON, up to the end of the stream |

use std::io::{self, BufReader, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Tables do not go in messages but after them, raw.
const MAX_LEN: usize = 256 << 10;
/// More than the arguments and variables that a kernel takes.
pub const MAX_BLOCK: usize = 16 << 20;

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    encode_json(&to_json(message))
}

pub(super) fn encode_json(json: &[u8]) -> Vec<u8> {
    [&len_of(json), json].concat()
}

pub fn to_json(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("our messages have string keys")
}

fn len_of(bytes: &[u8]) -> [u8; 4] {
    u32::try_from(bytes.len()).expect("a frame is under 4 GiB").to_le_bytes()
}

pub fn write(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all(&encode(message))
}

/// Reads nothing past the message.
pub fn read<T: DeserializeOwned>(from: impl Read) -> io::Result<T> {
    let json = read_up_to(MAX_LEN, from)?;
    serde_json::from_slice(&json).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

/// Raw bytes behind their length.
pub fn write_block(mut to: impl Write, bytes: &[u8]) -> io::Result<()> {
    to.write_all(&u32::try_from(bytes.len()).map_err(io::Error::other)?.to_le_bytes())?;
    to.write_all(bytes)
}

pub fn read_block(from: impl Read) -> io::Result<Vec<u8>> {
    read_up_to(MAX_BLOCK, from)
}

fn read_up_to(most: usize, mut from: impl Read) -> io::Result<Vec<u8>> {
    let mut len = [0; 4];
    from.read_exact(&mut len)?;
    let len = u32::from_le_bytes(len) as usize;
    if len > most {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the message is too long"));
    }
    let mut bytes = vec![0; len];
    from.read_exact(&mut bytes).map(|()| bytes)
}

pub fn put_pair(to: &mut Vec<u8>, json: &[u8], bytes: &[u8]) {
    for part in [&len_of(json), &len_of(bytes), json, bytes] {
        to.extend(part);
    }
}

/// If a whole pair is at the front of `from`, takes its JSON and its bytes off.
pub fn take_pair<'a>(from: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let (json_len, rest) = from.split_first_chunk()?;
    let (bytes_len, rest) = rest.split_first_chunk()?;
    let (json, rest) = rest.split_at_checked(u32::from_le_bytes(*json_len) as usize)?;
    let (bytes, rest) = rest.split_at_checked(u32::from_le_bytes(*bytes_len) as usize)?;
    *from = rest;
    Some((json, bytes))
}

pub(crate) fn write_last(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    to.write_all(&to_json(message))
}

pub(crate) fn read_last<T: DeserializeOwned>(from: impl Read) -> io::Result<T> {
    Ok(serde_json::from_reader(BufReader::new(from))?)
}

/// For a short message, with a descriptor. It fails rather than wait for room.
pub fn send(to: impl AsFd, message: &impl Serialize, file: Option<&OwnedFd>) -> io::Result<()> {
    send_with_files(to, message, file.map(AsFd::as_fd).as_slice())
}

/// [`send`] with up to two descriptors.
pub fn send_with_files(
    to: impl AsFd,
    message: &impl Serialize,
    files: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let bytes = encode(message);
    let sent = send_some(to, &bytes, files)?;
    if sent == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

/// [`write_block`] with descriptors, for a socket that has room.
pub fn send_block(mut to: &UnixStream, block: &[u8], files: [BorrowedFd<'_>; 2]) -> io::Result<()> {
    let bytes = [&len_of(block), block].concat();
    let sent = send_some(to, &bytes, &files)?;
    to.write_all(&bytes[sent..])
}

fn send_some(to: impl AsFd, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(files));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    Ok(net::sendmsg(to, &[IoSlice::new(bytes)], &mut ancillary, flags)?)
}

/// [`read`], with the descriptor that came along. A process at its limit of them gets none.
pub fn receive<T: DeserializeOwned>(from: &UnixStream) -> io::Result<(T, Option<OwnedFd>)> {
    receive_with_files(from).map(|(message, mut files)| (message, files.pop()))
}

pub(crate) fn receive_with_files<T: DeserializeOwned>(
    from: &UnixStream,
) -> io::Result<(T, Vec<OwnedFd>)> {
    let (frame, files) = receive_start(from)?;
    Ok((read(frame)?, files))
}

pub fn receive_block(from: &UnixStream) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let (frame, files) = receive_start(from)?;
    Ok((read_block(frame)?, files))
}

/// The next frame, and the descriptors that came with its first bytes.
fn receive_start(from: &UnixStream) -> io::Result<(impl Read, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let (mut len, mut ancillary) = ([0; 4], RecvAncillaryBuffer::new(&mut space));
    let received = rustix::io::retry_on_intr(|| {
        let buffers = &mut [IoSliceMut::new(&mut len)];
        net::recvmsg(from, buffers, &mut ancillary, RecvFlags::CMSG_CLOEXEC)
    })?;
    let files = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Some(files.collect()),
        _ => None,
    });
    let start = io::Cursor::new(len).take(received.bytes as u64);
    Ok((start.chain(from), files.unwrap_or_default()))
}
