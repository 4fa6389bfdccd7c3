//! What other processes ask of a member's part in the record.

use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

/// Where the record's services are, as a member sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Place {
    /// The fleet has no common record, so this member serves its own work.
    Alone,
    Here,
    At(usize),
    /// With the cause. This member's copy can be read, and may be old.
    Nowhere(String),
}

/// To this member's server. After [`Place::At`] it hangs up once that has changed, and after any other
/// reply a service's greeting may follow.
#[derive(Serialize, Deserialize)]
pub(crate) struct Locate {
    /// Whether to wait for the members that are joining.
    pub whole: bool,
}
impl_call!(Locate as "Locate" => Place);

/// Has a helper pass its stream on to its member's server.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Knock {
    /// With the member that knocks. In place of a reply, the stream becomes a link.
    Peer(usize),
    /// The leader's copy follows, and then the reply.
    Snapshot,
    /// The reply says whether the server leads. If so, a service's greeting may follow.
    Client,
}
impl_call!(Knock as "Record" => bool);

#[derive(Serialize)]
pub(crate) struct Show;
impl_call!(Show as "Show" => Overview);

/// The reply is the member whose copy is taken.
#[derive(Serialize)]
pub(crate) struct Recover;
impl_call!(Recover as "Recover" => usize);

/// What `mesh record --json` prints.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Overview {
    pub id: Option<String>,
    pub leader: Option<usize>,
    /// Why there is none.
    pub problem: Option<String>,
    pub voters: Vec<usize>,
    /// Voters that are absent, or whose disks are gone.
    pub missing_voters: usize,
    /// By member, why it cannot write its copy.
    pub troubles: Vec<(usize, String)>,
    /// The files of other records on this member.
    pub set_aside: Vec<String>,
}
