//! What the board and its bridge say to each other on the serial line: `postcard` in COBS frames.

use serde::{Deserialize, Serialize};

/// The most bytes in a [`Packet::Data`].
pub const MAX_DATA: usize = 240;
/// The most bytes in an encoded packet, with the zero that ends it.
pub const MAX_PACKET: usize = 256;

/// Names a TCP connection: even if the board dialled it, and odd if the bridge accepted it. Numbers
/// ascend, so that a late packet is not taken for another connection's.
pub type Socket = u32;

/// News of one socket.
#[derive(Serialize, Deserialize)]
pub enum Packet<'a> {
    /// From the board: connect to the member with this id.
    Dial(usize),
    /// From the bridge: a dial got through.
    Connected,
    /// From the bridge: a dial found the port closed.
    Refused,
    /// From the bridge: someone has called the board's address.
    Accepted,
    Data(&'a [u8]),
    Closed,
}

pub fn encode<'a>(socket: Socket, packet: Packet<'_>, out: &'a mut [u8; MAX_PACKET]) -> &'a [u8] {
    postcard::to_slice_cobs(&(socket, packet), out).expect("packets are cut to fit")
}

pub fn decode(bytes: &mut [u8]) -> Option<(Socket, Packet<'_>)> {
    postcard::from_bytes_cobs(bytes).ok()
}
