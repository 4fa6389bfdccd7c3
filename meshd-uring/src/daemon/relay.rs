//! Copies between a local socket and a stream to another member, at the pace of the slower end.

use meshd_client::control::protocol::Token;
use meshd_node::links::Links;
use meshd_node::ring::Socket;
use meshd_node::streams::StreamId;

pub(super) struct Relay {
    pub stream: StreamId,
    pub token: Option<Token>,
    /// The local end has closed, though its last bytes may still be in the inbox.
    pub hung_up: bool,
}

impl Relay {
    pub(super) fn new(stream: StreamId, token: Option<Token>) -> Self {
        Self { stream, token, hung_up: false }
    }

    /// Moves what can move. Says whether the socket has more to do.
    pub(super) fn pump(&self, Links { ring, streams, .. }: &mut Links, socket: &Socket) -> bool {
        let open = streams.with(self.stream, |stream| {
            let taken = stream.write(ring.inbox(socket));
            ring.consume(socket, taken);
            if !self.hung_up {
                stream.read(|bytes| ring.write_through(socket, bytes));
                ring.receive(socket);
            } else if ring.inbox(socket).is_empty() {
                stream.close();
                return false;
            } else {
                stream.read(<[u8]>::len);
            }
            true
        });
        open.unwrap_or_else(|| {
            // A local end that is blocked in a write would never read the rest.
            let unwanted = ring.inbox(socket).len();
            ring.consume(socket, unwanted);
            ring.receive(socket);
            !self.hung_up && !ring.is_flushed(socket)
        })
    }
}
