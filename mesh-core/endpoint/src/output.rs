//! What an endpoint tells its host.

use mesh_core::secure::{Forged, Rejection};
use mesh_core::{Event, GroupId, Malformed, MemberId, Notice, Refusal};

/// An ordered byte stream that the host keeps, by a number below the roster's size.
///
/// It begins with [`Output::Dial`] or [`accept`](crate::Endpoint::accept), and ends with one
/// [`Output::Close`]. Its number is then free for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Connection(pub usize);

/// Something for the host to do or to know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Output {
    /// Connect to this member's address. If that fails, call [`refused`](crate::Endpoint::refused)
    /// or [`ended`](crate::Endpoint::ended).
    Dial(Connection, MemberId),
    /// Close this connection, once the bytes that were taken for it have gone.
    Close(Connection),
    /// News for the participant in a group.
    Notice(GroupId, Notice),
    /// A change in the fleet, for the record.
    Event(Event),
    /// Why there is no link with this member. It is told once, and the endpoint keeps trying.
    Problem(MemberId, Problem),
}

/// What keeps two members from linking, until a person mends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Problem {
    /// Something else answers at the member's address.
    #[error("{}", Rejection::NotMesh)]
    NotMesh,
    /// The member has another key.
    #[error("{}", Rejection::KeysDiffer)]
    KeysDiffer,
    /// It has the key, and is set up differently.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// Bytes were changed, lost or repeated on their way.
    #[error("{}", Forged)]
    Forged,
    /// It sent what no member would, or a frame that is too long.
    #[error("it sent a malformed frame; run one release of mesh on both")]
    Malformed,
}

impl Problem {
    pub(crate) fn rejected(rejection: Rejection) -> Self {
        match rejection {
            Rejection::NotMesh => Self::NotMesh,
            Rejection::KeysDiffer => Self::KeysDiffer,
        }
    }
}

impl From<Malformed> for Problem {
    fn from(Malformed: Malformed) -> Self {
        Self::Malformed
    }
}
