//! Taking part in a group through the daemon on this machine.

#![allow(unsafe_code)]

mod doorbell;
#[doc(hidden)]
pub mod early_copy;
#[doc(hidden)]
pub mod foreign;
pub mod signals;

use std::io::Read;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mesh_core::limits::MAX_MEMBERS;
use mesh_core::mailbox::{CLOSE, ENTER};
use mesh_core::{Completion, Entry, Epoch, GroupSpec, MemberId, MemberSet, Notice, Operation};
use mesh_core::{PublishError, Round};
use meshd_base::Error;
use meshd_base::adaptive_copy::AdaptiveCopy;

use crate::control::call::Cause;
use crate::control::protocol::Attach;
use crate::control::{Attachment, Daemon, Extensions};
use crate::mailbox::{Client, offset};
use doorbell::Doorbell;
use foreign::Memory;

/// How long a participant that leaves waits for a daemon that may be stopped.
const FAREWELL: Duration = Duration::from_secs(1);

/// A process's place in a group that its daemon serves.
///
/// Unlike a `Node`, it may compute for as long as it likes between calls, and may
/// move between threads. Dropping it leaves the group at once, and the others go on as if it were
/// lost. A forked child cannot use it, and does not keep it in the group.
#[must_use = "the group waits for this participant until it is dropped"]
pub struct Participant {
    client: Arc<Client>,
    memory: Memory,
    id: MemberId,
    stage: Stage,
    entry: Option<Entry>,
    timeout: Option<Duration>,
    copier: AdaptiveCopy,
}

enum Stage {
    Outside,
    Entering,
    BetweenRounds,
    /// With the request's operation word.
    InRound(u32),
    /// A kernel makes the requests.
    Lent {
        _doorbell: Doorbell,
    },
    /// Nobody can enter the group any more, so further rounds would shut out whoever returns.
    Closed,
    /// The daemon has died.
    Orphaned,
}

/// A completed round. It is stable once the next has completed.
#[non_exhaustive]
pub struct Outcome<'a> {
    /// Its number.
    pub round: Round,
    /// Its epoch.
    pub epoch: Epoch,
    /// Whose parts are in it. Ours is not if it was late and skipped.
    pub participants: MemberSet,
    /// The result, where the daemon made or wrote it. It is aligned to 64 bytes.
    pub bytes: &'a [u8],
    /// [The state](Participant::state), so that the result can be applied to it.
    pub state: &'a mut [u8],
    /// By member id. Empty unless the round was an all-gather.
    lengths: &'a [[u8; 4]],
}

impl<'a> Outcome<'a> {
    /// After an all-gather: the part of `member`, if it is in the result.
    pub fn part(&self, member: MemberId) -> Option<&'a [u8]> {
        let len = |id: MemberId| Some(u32::from_le_bytes(*self.lengths.get(id.index())?) as usize);
        let before = self.participants.iter().take_while(|&other| other < member);
        let start: usize = before.map(len).sum::<Option<_>>()?;
        self.bytes.get(start..start + len(member)?).filter(|_| self.participants.contains(member))
    }
}

impl Participant {
    /// Announces this participant through the daemon in `dir`. [`enter`](Self::enter) follows.
    ///
    /// A group that is under way waits for it from here on, so slow preparations come first.
    pub fn join(dir: impl AsRef<Path>, spec: &GroupSpec<'_>) -> Result<Self, Error> {
        spec.memory_len(MAX_MEMBERS)?;
        let extensions = Extensions { writes_in_steps: true, borrows: true, keeps_state: false };
        let attachment = Attachment { extensions, ..spec.into() };
        if spec.step_len != attachment.spec().step_len {
            return Err(Error::Setup("a daemon serves only the default step_len; leave it".into()));
        }
        let daemon = Daemon { dir: dir.as_ref().into() };
        let attached = signals::deferred(|| daemon.hold_file(&Attach(attachment)));
        let (file, socket) = attached.map_err(|error| match error.cause {
            Cause::Refused(Some(kind)) => Error::Join(kind.into()),
            _ => daemon.library_error(error),
        })?;
        let unusable = |error: std::io::Error| Error::Setup(error.to_string());
        let mut client = Client::new(&file, socket).map_err(unusable)?;
        signals::deferred(|| client.take_loan()).map_err(unusable)?;
        let client = Arc::new(client);
        Ok(Self {
            id: MemberId::new(client.header().member as usize).ok_or_else(other_release)?,
            memory: Memory::new(&client),
            client,
            stage: Stage::Outside,
            entry: None,
            timeout: None,
            copier: AdaptiveCopy::default(),
        })
    }

    /// The id of its daemon's member, which is its own in the group.
    pub fn id(&self) -> MemberId {
        self.id
    }

    /// Bounds every later wait. At first there is no bound, and with zero a wait only looks.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// What newcomers are handed. It starts as zeros, and is aligned to 64 bytes.
    ///
    /// It must follow from the results alone. The daemon has it while a round or an entry is under
    /// way, and the call fails then. It outlives the daemon.
    pub fn state(&mut self) -> Result<&mut [u8], Error> {
        self.client.socket().check()?;
        match self.stage {
            // SAFETY: the daemon touches it only during a request, which needs `self` back.
            Stage::Outside | Stage::BetweenRounds | Stage::Closed | Stage::Orphaned => unsafe {
                Ok(&mut *self.memory.state())
            },
            _ => Err(self.out_of_turn()),
        }
    }

    /// Waits until the participant is in, at first and after [`Error::Evicted`]. If the group is
    /// under way, its state replaces ours. A participant that is in gets its last entry again.
    pub fn enter(&mut self) -> Result<Entry, Error> {
        self.client.socket().check()?;
        loop {
            match (&self.stage, self.entry) {
                (Stage::BetweenRounds | Stage::InRound(_), Some(entry)) => return Ok(entry),
                (Stage::Outside, _) => {
                    self.client.request(ENTER, 0);
                    self.stage = Stage::Entering;
                }
                (Stage::Entering, _) => match self.await_notice()? {
                    Notice::Entered(entry) => self.entry = Some(entry),
                    Notice::Refused(members) => return Err(Error::Refused(members)),
                    _ => {}
                },
                _ => return Err(self.out_of_turn()),
            }
        }
    }

    /// In a group with a period: waits for the next round's start. An earlier part waits for that
    /// too, so this is for reading inputs on time.
    pub fn await_start(&mut self) -> Result<(), Error> {
        self.check_between_rounds()?;
        let waited = self.client.await_start(self.timeout.unwrap_or(Duration::MAX), || false);
        self.heed(waited)
    }

    /// Whether the next round has gone on without this participant already. It still runs that
    /// round to get the result, but nobody reads the bytes of its part.
    pub fn is_behind(&self) -> bool {
        matches!(self.stage, Stage::BetweenRounds) && self.client.latest_reply().behind != 0
    }

    /// Publishes `part` and waits for the result.
    pub fn round(&mut self, operation: Operation, part: &[u8]) -> Result<Outcome<'_>, Error> {
        self.start(operation, part)?;
        self.wait()
    }

    /// Publishes `part`. The daemon carries on with the round, and [`wait`](Self::wait) ends it.
    pub fn start(&mut self, operation: Operation, part: &[u8]) -> Result<(), Error> {
        // SAFETY: the bytes are a slice's.
        unsafe { foreign::start(self, operation, part) }
    }

    /// As [`start`](Self::start), with no copy: `write` makes the part of `len` bytes where the
    /// daemon reads it. The place holds the last part, and is aligned to 64 bytes.
    pub fn start_in_place(
        &mut self,
        operation: Operation,
        len: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Error> {
        let (place, len) = self.place_for(operation, len)?;
        // SAFETY: the place is that long, and the daemon reads it only during a request.
        write(unsafe { std::slice::from_raw_parts_mut(place, len as usize) });
        self.publish(operation.code(), len);
        Ok(())
    }

    /// Waits for the round that was started, or that ended in [`Error::TimedOut`].
    pub fn wait(&mut self) -> Result<Outcome<'_>, Error> {
        self.client.socket().check()?;
        let Stage::InRound(operation) = self.stage else {
            return Err(match self.stage {
                Stage::BetweenRounds => Error::Misuse("no round is in flight; start one first"),
                _ => self.out_of_turn(),
            });
        };
        let Notice::Completed(completion) = self.await_notice()? else {
            return Err(Error::Evicted);
        };
        let Completion { round, epoch, participants, error, .. } = completion;
        let len = error.map_or_else(|| Ok(offset(self.client.latest_reply().len)), Err)?;
        if operation == CLOSE {
            self.stage = Stage::Closed;
        }
        self.client.fetch_result();
        // SAFETY: the regions are apart, and are ours until the next request, which needs `self`.
        let (result, lengths, state) = unsafe {
            (&*self.memory.latest_result(), &*self.memory.lengths(), &mut *self.memory.state())
        };
        let gathered = operation == Operation::AllGather.code();
        let lengths = if gathered { lengths.as_chunks().0 } else { &[] };
        let bytes = result.get(..len).ok_or_else(other_release)?;
        Ok(Outcome { round, epoch, participants, bytes, state, lengths })
    }

    /// Runs a last barrier, which makes the round before it stable. No round may follow. Whoever
    /// joins meanwhile starts the next group of that name. After [`Error::TimedOut`], another call
    /// waits on.
    pub fn close(&mut self) -> Result<(), Error> {
        if !matches!(self.stage, Stage::InRound(CLOSE)) {
            self.check_between_rounds()?;
            self.publish(CLOSE, 0);
        }
        self.wait().map(drop)
    }

    fn check_between_rounds(&self) -> Result<(), Error> {
        self.client.socket().check()?;
        matches!(self.stage, Stage::BetweenRounds).then_some(()).ok_or_else(|| self.out_of_turn())
    }

    fn out_of_turn(&self) -> Error {
        match self.stage {
            Stage::InRound(_) => Error::Misuse("a round is in flight; wait for it first"),
            Stage::Entering => Error::Misuse("the entry is under way; enter the group again"),
            Stage::Lent { .. } => Error::Misuse("a kernel has the mailbox; reclaim it first"),
            Stage::Closed => Error::Misuse("the group is closed; leave it, and join anew"),
            Stage::Orphaned => {
                Error::NoDaemon("the daemon has stopped; start it again, and join anew".into())
            }
            Stage::Outside | Stage::BetweenRounds => PublishError::OutOfTurn.into(),
        }
    }

    /// Where a part of `len` bytes goes, if it may be published now.
    fn place_for(&self, operation: Operation, len: usize) -> Result<(*mut u8, u32), Error> {
        self.check_between_rounds()?;
        let place = self.memory.part();
        match (operation, u32::try_from(len)) {
            (Operation::AllReduce(_, element), _) if !len.is_multiple_of(element.size()) => {
                Err(PublishError::Ragged.into())
            }
            (_, Ok(word)) if len <= place.len() => Ok((place.cast(), word)),
            _ => Err(PublishError::TooLong.into()),
        }
    }

    fn publish(&mut self, operation: u32, len: u32) {
        self.client.request(operation, len);
        self.stage = Stage::InRound(operation);
    }

    fn await_notice(&mut self) -> Result<Notice, Error> {
        self.heed(self.client.await_reply(self.timeout.unwrap_or(Duration::MAX)))?;
        self.take_reply().ok_or_else(other_release)
    }

    fn heed(&mut self, waited: std::io::Result<bool>) -> Result<(), Error> {
        match waited {
            Ok(true) => Ok(()),
            Ok(false) => Err(Error::TimedOut),
            Err(_) => {
                self.stage = Stage::Orphaned;
                Err(self.out_of_turn())
            }
        }
    }

    /// Moves to the stage that follows the latest reply.
    fn take_reply(&mut self) -> Option<Notice> {
        let notice = self.client.latest_reply().notice();
        let is_outside = matches!(notice, Some(Notice::Evicted | Notice::Refused(_)));
        self.stage = if is_outside { Stage::Outside } else { Stage::BetweenRounds };
        notice
    }
}

impl Drop for Participant {
    fn drop(&mut self) {
        let stage = std::mem::replace(&mut self.stage, Stage::Orphaned);
        if self.client.socket().check().is_err() {
            // A doorbell's thread stayed in the parent, so it cannot be joined here.
            return std::mem::forget(stage);
        }
        drop(stage);
        hang_up(self.client.socket());
    }
}

/// The daemon hangs up in turn once it has let go, and only then is a name free again.
pub(crate) fn hang_up(mut socket: &UnixStream) {
    if socket
        .shutdown(Shutdown::Write)
        .and_then(|()| socket.set_read_timeout(Some(FAREWELL)))
        .is_ok()
    {
        let _ = signals::deferred(|| socket.read_exact(&mut [0]));
    }
}

fn other_release() -> Error {
    Error::Setup(
        "the daemon's answer makes no sense; use a daemon and a library of one release".into(),
    )
}
