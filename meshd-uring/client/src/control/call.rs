//! Calls between our own processes. A request names its reply, and the kinds of its refusal.
//!
//! A request is a message of `{"NAME": its fields}`, or of `"NAME"` if it has none, so a server reads
//! all of its requests as one enum. A reply is `{"Ok": ...}`, and a refusal is `{"Err": "one line"}`.
//! A refusal's kind follows as a message of its own, which the first release does not read.

use std::convert::Infallible;
use std::fmt::{Debug, Display};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::frame;

pub type CallResult<Request, T> = Result<T, CallError<<Request as Call>::Kind>>;

/// A request. [`impl_call`](crate::impl_call) implements it.
pub trait Call: Serialize + Sized {
    /// Its variant in the server's enum, after those of any enums around that. A request that is
    /// the only one at its point in a conversation has none.
    const NAME: &[&str];
    /// Whether the reply may be longer than a message. It then ends the stream.
    const IS_LONG: bool = false;
    /// A list comes as a reply for each item, and then `None`.
    type Reply: Serialize + DeserializeOwned;
    type Kind: RefusalKind;

    fn send(&self, mut to: impl Write) -> CallResult<Self, ()> {
        Ok(to.write_all(&frame::encode_json(to_json(self).as_bytes()))?)
    }

    /// Sends it, and waits for the first reply.
    fn call(&self, stream: &UnixStream) -> CallResult<Self, Self::Reply> {
        self.send(stream).map_err(|error| Self::why_unsent(error, stream))?;
        Self::read_reply(stream)
    }

    /// For a failed write of the request, or of bytes behind it. A server that has hung up on them may
    /// have said why.
    fn why_unsent(
        error: impl Into<CallError<Self::Kind>>,
        stream: &UnixStream,
    ) -> CallError<Self::Kind> {
        match error.into() {
            // Replies may come before the refusal, and the stream's end is an error too.
            CallError { cause: Cause::Closed, .. } => loop {
                if let Err(error) = Self::read_reply(stream) {
                    return error;
                }
            },
            other => other,
        }
    }

    /// The same, with a timeout that stays on the stream.
    fn call_within(&self, timeout: Duration, stream: &UnixStream) -> CallResult<Self, Self::Reply> {
        stream.set_read_timeout(Some(timeout))?;
        self.call(stream)
    }

    fn read_reply(mut from: impl Read) -> CallResult<Self, Self::Reply> {
        if Self::IS_LONG {
            accept::<(), _>(frame::read(&mut from)?, &mut from)?;
            Ok(frame::read_last(from)?)
        } else {
            accept(frame::read(&mut from)?, from)
        }
    }

    /// With the descriptor that came along. A process at its limit of them gets none.
    fn receive_reply(from: &UnixStream) -> CallResult<Self, (Self::Reply, Option<OwnedFd>)> {
        let (reply, file) = frame::receive(from)?;
        Ok((accept(reply, from)?, file))
    }

    fn reply(mut to: impl Write, reply: &Self::Reply) -> io::Result<()> {
        if Self::IS_LONG {
            frame::write(&mut to, &Ok::<_, ()>(()))?;
            frame::write_last(to, reply)
        } else {
            frame::write(to, &Ok::<_, ()>(reply))
        }
    }

    /// A short reply, perhaps with a descriptor. It fails rather than wait for room.
    fn reply_at_once(to: impl AsFd, reply: &Self::Reply, file: Option<&OwnedFd>) -> io::Result<()> {
        frame::send(to, &Ok::<_, ()>(reply), file)
    }

    /// A server that gives a kind hangs up after it.
    fn refuse_as(mut to: impl Write, kind: Self::Kind, why: impl Display) -> io::Result<()>
    where
        Self::Kind: Serialize,
    {
        refuse(&mut to, why)?;
        frame::write(to, &kind)
    }
}

/// Makes a type a [`Call`]: `impl_call!(Request as "NAME" => Reply)`. The kinds of its refusal may follow
/// the reply, and `long` may come before it.
#[macro_export]
macro_rules! impl_call {
    ($request:ty => $reply:ty) => {
        $crate::impl_call!($request as => $reply);
    };
    ($request:ty as $($name:literal)/+ => long $reply:ty) => {
        impl $crate::control::call::Call for $request {
            const NAME: &[&str] = &[$($name),+];
            const IS_LONG: bool = true;
            type Reply = $reply;
            type Kind = std::convert::Infallible;
        }
    };
    ($request:ty as $($name:literal)/ * => $reply:ty) => {
        $crate::impl_call!($request as $($name)/ * => $reply, std::convert::Infallible);
    };
    ($request:ty as $($name:literal)/ * => $reply:ty, $kind:ty) => {
        impl $crate::control::call::Call for $request {
            const NAME: &[&str] = &[$($name),*];
            type Reply = $reply;
            type Kind = $kind;
        }
    };
}

/// The refusals of a request that its caller can tell apart.
pub trait RefusalKind: Debug + Send + Sync + Sized + 'static {
    /// Reads the kind that follows the refusal `text`, if it has one.
    fn read(from: impl Read, text: &str) -> Option<Self>;
}

impl RefusalKind for Infallible {
    fn read(_: impl Read, _: &str) -> Option<Self> {
        None
    }
}

/// Why a call has no reply. Code matches on the cause, and people read the text.
#[derive(Debug, thiserror::Error)]
#[error("{text}")]
pub struct CallError<Kind = Infallible> {
    pub cause: Cause<Kind>,
    pub text: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Cause<Kind> {
    Refused(Option<Kind>),
    /// No server is there.
    Absent,
    /// The server has died or hung up.
    Closed,
    TimedOut,
    /// The reply is not of the type that the request names.
    Garbled,
    /// The socket failed in another way.
    Other,
}

impl<Kind> From<io::Error> for CallError<Kind> {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        use io::ErrorKind::{InvalidData, NotADirectory, NotFound, WouldBlock};
        let (cause, text) = match error.kind() {
            NotFound | NotADirectory => (Cause::Absent, error.to_string()),
            BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof => {
                (Cause::Closed, "the connection to it has closed; see `mesh status`".into())
            }
            WouldBlock => (Cause::TimedOut, "it does not answer; see `mesh status`".into()),
            InvalidData => (Cause::Garbled, format!("it runs another release of mesh ({error})")),
            _ => (Cause::Other, error.to_string()),
        };
        Self { cause, text }
    }
}

/// The replies to a request for a list.
pub fn items<C: Call<Reply = Option<T>>, T>(
    mut from: impl Read,
) -> impl Iterator<Item = CallResult<C, T>> {
    std::iter::from_fn(move || C::read_reply(&mut from).transpose()).fuse()
}

/// Refuses any request, with no kind.
pub fn refuse(to: impl Write, why: impl Display) -> io::Result<()> {
    frame::write(to, &Err::<(), _>(format!("{why:#}")))
}

fn accept<Reply, Kind: RefusalKind>(
    reply: Result<Reply, String>,
    rest: impl Read,
) -> Result<Reply, CallError<Kind>> {
    reply.map_err(|text| CallError { cause: Cause::Refused(Kind::read(rest, &text)), text })
}

fn to_json<Request: Call>(request: &Request) -> String {
    let mut names = Request::NAME.iter().rev();
    let bare_name = if size_of::<Request>() == 0 { names.next() } else { None };
    let mut json = match bare_name {
        Some(name) => format!("\"{name}\""),
        None => serde_json::to_string(request).expect("our messages have string keys"),
    };
    for name in names {
        json = format!("{{\"{name}\":{json}}}");
    }
    json
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Serialize)]
    struct List;
    impl_call!(List as "Jobs" / "List" => long Vec<String>);

    #[derive(Serialize)]
    struct Take {
        count: u32,
    }
    impl_call!(Take as "Take" => u32, Shortage);

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Shortage(u32);

    impl RefusalKind for Shortage {
        fn read(from: impl Read, _: &str) -> Option<Self> {
            frame::read(from).ok()
        }
    }

    fn written(write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> Vec<u8> {
        let mut bytes = Vec::new();
        write(&mut bytes).unwrap();
        bytes
    }

    #[test]
    fn a_request_is_written_as_a_variant_of_an_enum() {
        #[derive(Serialize)]
        struct GoOn;
        impl_call!(GoOn => ());

        assert_eq!(to_json(&GoOn), "null");
        assert_eq!(to_json(&List), r#"{"Jobs":"List"}"#);
        assert_eq!(to_json(&Take { count: 3 }), r#"{"Take":{"count":3}}"#);
    }

    #[test]
    fn a_long_reply_may_pass_the_limit_of_a_message() {
        let names = vec!["x".repeat(1000); 1000];
        assert!(List::read_reply(&written(|to| List::reply(to, &names))[..]).unwrap() == names);
    }

    #[test]
    fn a_refusal_has_its_kind_and_the_first_release_reads_its_text() {
        let bytes = written(|to| Take::refuse_as(to, Shortage(2), "too few"));
        let CallError { cause, text } = Take::read_reply(&bytes[..]).unwrap_err();
        assert_eq!((cause, &*text), (Cause::Refused(Some(Shortage(2))), "too few"));
        assert_eq!(frame::read::<Result<u32, String>>(&bytes[..]).unwrap(), Err(text));
    }

    #[test]
    fn a_server_that_hangs_up_on_a_write_is_heard() {
        let (client, server) = UnixStream::pair().unwrap();
        Take::reply(&server, &1).unwrap();
        Take::refuse_as(&server, Shortage(2), "too few").unwrap();
        server.shutdown(std::net::Shutdown::Both).unwrap();
        let cause = || Take { count: 3 }.call(&client).unwrap_err().cause;
        assert_eq!([cause(), cause()], [Cause::Refused(Some(Shortage(2))), Cause::Closed]);
    }

    #[test]
    fn each_lack_of_a_reply_has_its_own_cause() {
        let cause = |bytes: &[u8]| Take::read_reply(bytes).unwrap_err().cause;
        assert_eq!(cause(&written(|to| refuse(to, "no"))), Cause::Refused(None));
        assert_eq!(cause(&[]), Cause::Closed);
        assert_eq!(cause(&frame::encode(&Ok::<_, ()>("three"))), Cause::Garbled);
        let (silent, _server) = UnixStream::pair().unwrap();
        silent.set_nonblocking(true).unwrap();
        assert_eq!(Take { count: 1 }.call(&silent).unwrap_err().cause, Cause::TimedOut);
    }
}
