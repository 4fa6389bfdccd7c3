//! The endpoint's connections, over one serial line to a bridge that holds the TCP sockets.

use mesh_core::{Instant, MemberId};
use mesh_endpoint::{Connection, MIN_ROOM};

use crate::board::Board;
use crate::packet::{self, MAX_DATA, MAX_PACKET, Packet, Socket};
use crate::{Endpoint, MEMBERS};

#[derive(Clone, Copy)]
struct Call {
    socket: Socket,
    is_connected: bool,
}

pub struct Modem {
    pub board: Board,
    /// By connection.
    calls: [Option<Call>; MEMBERS],
    last_dialled: Socket,
    /// The packet that is arriving.
    line: heapless::Vec<u8, MAX_PACKET>,
}

impl Modem {
    pub fn new(board: Board) -> Self {
        Self { board, calls: [None; MEMBERS], last_dialled: 0, line: heapless::Vec::new() }
    }

    pub fn dial(&mut self, Connection(index): Connection, member: MemberId) {
        self.last_dialled = self.last_dialled.wrapping_add(2);
        self.calls[index] = Some(Call { socket: self.last_dialled, is_connected: false });
        send(&mut self.board, self.last_dialled, Packet::Dial(member.index()));
    }

    pub fn close(&mut self, Connection(index): Connection) {
        if let Some(call) = self.calls[index].take() {
            send(&mut self.board, call.socket, Packet::Closed);
        }
    }

    /// Sends all that the endpoint has.
    pub fn transmit(&mut self, endpoint: &mut Endpoint<'_>) {
        let mut out = [0; MIN_ROOM];
        for (index, call) in self.calls.iter().enumerate() {
            let Some(Call { socket, is_connected: true }) = *call else { continue };
            while let len @ 1.. = endpoint.transmit(self.board.now(), Connection(index), &mut out) {
                for piece in out[..len].chunks(MAX_DATA) {
                    send(&mut self.board, socket, Packet::Data(piece));
                }
            }
        }
    }

    /// Gives the endpoint the next packet, if it comes by `deadline`.
    pub fn receive(&mut self, endpoint: &mut Endpoint<'_>, deadline: Instant) {
        while self.line.last() != Some(&0) {
            let Some(byte) = self.board.read(deadline) else { return };
            if self.line.push(byte).is_err() {
                self.line.clear();
            }
        }
        // A packet that noise has spoilt costs its connection, whose records then fail to open.
        if let Some((socket, packet)) = packet::decode(&mut core::mem::take(&mut self.line)) {
            self.handle(endpoint, socket, packet);
        }
    }

    fn handle(&mut self, endpoint: &mut Endpoint<'_>, socket: Socket, packet: Packet<'_>) {
        let now = self.board.now();
        let known = self.calls.iter().position(|call| call.is_some_and(|it| it.socket == socket));
        let connection = match packet {
            Packet::Accepted => endpoint.accept(now),
            _ => known.map(Connection),
        };
        match (packet, connection) {
            (Packet::Accepted | Packet::Connected, Some(Connection(index))) => {
                self.calls[index] = Some(Call { socket, is_connected: true });
            }
            (Packet::Accepted | Packet::Connected, None) => {
                send(&mut self.board, socket, Packet::Closed);
            }
            (Packet::Data(bytes), Some(connection)) => endpoint.receive(now, connection, bytes),
            (Packet::Refused, Some(connection)) => endpoint.refused(now, connection),
            (Packet::Closed, Some(connection)) => endpoint.ended(now, connection),
            _ => {}
        }
    }
}

fn send(board: &mut Board, socket: Socket, packet: Packet<'_>) {
    board.write(packet::encode(socket, packet, &mut [0; MAX_PACKET]));
}
