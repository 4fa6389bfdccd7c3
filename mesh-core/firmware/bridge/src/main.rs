//! Holds the TCP connections of the Cortex-M example, at the other end of its serial line. It has no
//! key, so it sees what any router would. It ends when the line does.

#[path = "../../cortex-m/src/packet.rs"]
mod packet;

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use packet::{MAX_DATA, MAX_PACKET, Packet, Socket};

const USAGE: &str = "usage: mesh-bridge SERIAL_SOCKET ID HOST:PORT...";
/// A peer that does not read must not hold up the others for longer.
const WRITE_TIMEOUT: Duration = Duration::from_millis(100);

struct Bridge {
    roster: Vec<String>,
    line: Mutex<UnixStream>,
    streams: Mutex<HashMap<Socket, Arc<TcpStream>>>,
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().context(USAGE)?;
    let id: usize = arguments.next().and_then(|id| id.parse().ok()).context(USAGE)?;
    let roster: Vec<_> = arguments.collect();
    let address = roster.get(id).context(USAGE)?;
    let listener =
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    let line = UnixStream::connect(&path)
        .with_context(|| format!("cannot connect to {path}; start QEMU first"))?;

    let packets = BufReader::new(line.try_clone()?).split(0);
    let bridge = Bridge { roster, line: line.into(), streams: Mutex::default() };
    let bridge: &Bridge = Box::leak(Box::new(bridge));
    thread::spawn(move || {
        for (socket, stream) in (1..).step_by(2).zip(listener.incoming().flatten()) {
            thread::spawn(move || bridge.carry(socket, stream, Packet::Accepted));
        }
    });
    for mut bytes in packets.map_while(Result::ok) {
        match packet::decode(&mut bytes) {
            Some((socket, Packet::Dial(id))) => {
                drop(thread::spawn(move || bridge.dial(socket, id)))
            }
            Some((socket, Packet::Data(bytes))) => bridge.write(socket, bytes),
            Some((socket, Packet::Closed)) => bridge.close(socket),
            _ => {}
        }
    }
    Ok(())
}

impl Bridge {
    fn dial(&self, socket: Socket, id: usize) {
        let address = self.roster.get(id).ok_or(io::Error::from(ErrorKind::InvalidInput));
        match address.and_then(TcpStream::connect) {
            Ok(stream) => self.carry(socket, stream, Packet::Connected),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                self.tell(socket, Packet::Refused);
            }
            Err(_) => self.tell(socket, Packet::Closed),
        }
    }

    /// Gives the board all that comes on a connection, from the `first` news of it to its end.
    fn carry(&self, socket: Socket, stream: TcpStream, first: Packet<'_>) {
        let _ = (stream.set_nodelay(true), stream.set_write_timeout(Some(WRITE_TIMEOUT)));
        let (stream, mut bytes) = (Arc::new(stream), [0; MAX_DATA]);
        self.streams.lock().unwrap().insert(socket, stream.clone());
        self.tell(socket, first);
        while let Ok(len @ 1..) = (&*stream).read(&mut bytes) {
            self.tell(socket, Packet::Data(&bytes[..len]));
        }
        self.close(socket);
        self.tell(socket, Packet::Closed);
    }

    fn write(&self, socket: Socket, bytes: &[u8]) {
        let stream = self.streams.lock().unwrap().get(&socket).cloned();
        if stream.is_some_and(|stream| (&*stream).write_all(bytes).is_err()) {
            self.close(socket);
        }
    }

    fn close(&self, socket: Socket) {
        if let Some(stream) = self.streams.lock().unwrap().remove(&socket) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    /// A broken line is for the main thread to find.
    fn tell(&self, socket: Socket, packet: Packet<'_>) {
        let mut out = [0; MAX_PACKET];
        let _ = self.line.lock().unwrap().write_all(packet::encode(socket, packet, &mut out));
    }
}
