//! Errors as codes, with their text kept for the thread to ask for.

use std::cell::RefCell;
use std::ffi::{CString, c_char};

use meshd_client::{Error, RankErrorKind};

/// How a call ended. Later versions may add codes.
#[repr(C)]
#[expect(clippy::enum_variant_names, reason = "C has one namespace for them all")]
pub enum Code {
    /// It did what was asked.
    MeshdOk = 0,
    /// An argument is wrong, or the call came at the wrong time. It did nothing.
    MeshdInvalid = 1,
    /// The group, the directory or the machine will not do.
    MeshdSetup = 2,
    /// No daemon runs in the directory, or it has died. A participant leaves, and joins anew.
    MeshdNoDaemon = 3,
    /// The group may have gone on without this participant, and its last result is void unless it
    /// was stable. It goes on by entering again.
    MeshdEvicted = 4,
    /// The timeout passed. What was waited for is still under way.
    MeshdTimedOut = 5,
    /// The round failed for all participants alike, and the next may follow.
    MeshdRoundFailed = 6,
    /// The port's maker is done with it.
    MeshdClosed = 7,
    /// Another rank has died or left.
    MeshdRankLost = 8,
    /// Another rank was too late or made another call. The call is given up.
    MeshdRankFailed = 9,
}

thread_local! {
    static LAST: RefCell<CString> = RefCell::default();
}

/// The cause and remedy of this thread's last failure, in one line. It lasts until the next.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_last_error() -> *const c_char {
    LAST.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub(crate) fn report(call: impl FnOnce() -> Result<(), Error>) -> Code {
    let Err(error) = call() else { return Code::MeshdOk };
    // A call from an exit handler can come after the thread's storage has gone.
    let _ = LAST.try_with(|last| last.replace(CString::new(error.to_string()).unwrap_or_default()));
    match error {
        Error::Publish(_) | Error::Misuse(_) => Code::MeshdInvalid,
        Error::NoDaemon(_) => Code::MeshdNoDaemon,
        Error::Evicted => Code::MeshdEvicted,
        Error::TimedOut => Code::MeshdTimedOut,
        Error::Round(_) => Code::MeshdRoundFailed,
        Error::Closed => Code::MeshdClosed,
        Error::Rank(error) if error.kind == RankErrorKind::Lost => Code::MeshdRankLost,
        Error::Rank(_) => Code::MeshdRankFailed,
        _ => Code::MeshdSetup,
    }
}

pub(crate) fn required<T>(pointer: Option<T>) -> Result<T, Error> {
    pointer.ok_or(Error::Misuse("an argument is NULL; see whether an earlier call failed"))
}
