//! What `mesh jobs --json` prints.

use std::collections::BTreeSet;

use mesh_core::job::{Attribute, Edit, Entry, Owner, Scope};
use meshd_client::control::MemberStatus;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    pub id: String,
    pub name: String,
    pub state: String,
    /// Of `mesh run`, once the job has ended.
    pub exit_code: Option<u8>,
    /// Why it waits, or why it ended badly.
    pub cause: Option<String>,
    /// The one that it was launched from.
    pub member: usize,
    pub detached: bool,
    pub command: Vec<String>,
    pub started: String,
    pub ended: Option<String>,
    pub restarts: u32,
    pub size: u32,
    pub hostlist: Vec<String>,
    /// How much of a detached job's output could not be kept, and why.
    #[serde(default)]
    pub missing_output: Option<String>,
    /// How many times a rank was started again alone.
    #[serde(default)]
    pub rank_restarts: u32,
    /// Its `--keep` directories, and when their newest cut was made.
    #[serde(default)]
    pub kept: Vec<String>,
    #[serde(default)]
    pub newest_cut: Option<String>,
    /// How many ranks an earlier attempt had, while it has fewer.
    #[serde(default)]
    pub shrunk_from: Option<u32>,
    /// It is in the fleet's record, and so outlives the member that it was launched from.
    #[serde(default)]
    pub in_record: bool,
    /// The ids of the work that it comes after.
    #[serde(default)]
    pub after: Vec<String>,
}

/// The states of a job whose coordinator is stopped, and of one whose coordinator died.
pub(crate) const SUSPENDED: &str = "suspended";
pub(crate) const LOST: &str = "lost";

impl Summary {
    pub(crate) fn is_over(&self) -> bool {
        self.ended.is_some() || self.state == LOST
    }

    /// Such as `4`, or `4 of 6` once it has shrunk.
    pub(crate) fn ranks(&self) -> String {
        self.shrunk_from.map_or(self.size.to_string(), |full| format!("{} of {full}", self.size))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Record {
    #[serde(flatten)]
    pub summary: Summary,
    pub universe_size: u32,
    pub node_count: usize,
    pub tasks_per_node: Vec<u32>,
    pub packed_map: String,
    pub nodes: Vec<NodeRecord>,
    pub apps: Vec<AppRecord>,
    pub ranks: Vec<RankRecord>,
    pub attributes: Vec<AttributeRecord>,
    /// The members that have some of its output. `None` if that is in its folder, or was not kept.
    #[serde(default)]
    pub spoolers: Option<BTreeSet<Spooler>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Spooler {
    /// Its id at that time, and its entry in the roster.
    pub member: usize,
    pub host: String,
}

impl From<&MemberStatus> for Spooler {
    fn from(member: &MemberStatus) -> Self {
        Self { member: member.id, host: member.address.clone() }
    }
}

impl Record {
    /// Whether it was started with `--tag`.
    pub(super) fn has_tags(&self) -> bool {
        self.attributes.iter().any(|it| it.key == "tag")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NodeRecord {
    pub id: u8,
    pub member: usize,
    pub host: String,
    pub state: String,
    pub tasks: u32,
    pub gpus: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct AppRecord {
    pub index: u32,
    pub size: u32,
    pub offset: u32,
    pub leader: u32,
    pub command: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RankRecord {
    pub name: String,
    pub rank: u32,
    pub node: u8,
    pub member: usize,
    pub host: String,
    pub local_rank: u32,
    pub node_rank: u32,
    pub app: u32,
    pub state: String,
    pub pid: Option<i32>,
    pub exit_code: Option<u8>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct AttributeRecord {
    owner: String,
    scope: String,
    key: String,
    value: Value,
}

impl AttributeRecord {
    /// The inherited environment is left out, since it may hold secrets. Commands are with the apps.
    pub(in crate::jobs) fn of(entry: Entry<'_>) -> Option<Self> {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let variable = |name, value| json!({"name": text(name), "value": text(value)});
        let (key, value) = match entry.attribute {
            Attribute::Name(name) => ("name", name.into()),
            Attribute::Directory(path) => ("directory", text(path).into()),
            Attribute::Variable(Edit::Set, name, value) => ("set", variable(name, value)),
            Attribute::Variable(Edit::Prepend, name, value) => ("prepend", variable(name, value)),
            Attribute::Variable(Edit::Append, name, value) => ("append", variable(name, value)),
            Attribute::Input => ("stdin", true.into()),
            Attribute::Core(core) => ("core", core.into()),
            Attribute::Timeout(time) => ("timeout_s", time.as_secs_f64().into()),
            Attribute::Grace(time) => ("grace_s", time.as_secs_f64().into()),
            Attribute::Restarts(count) => ("restarts", count.into()),
            Attribute::KeepGoing => ("keep_going", true.into()),
            Attribute::WholeLines => ("tag", true.into()),
            _ => return None,
        };
        let owner = match entry.owner {
            Owner::Job => "job".into(),
            Owner::App(index) => format!("app {index}"),
            Owner::Rank(rank) => format!("rank {rank}"),
        };
        let scope = if entry.scope == Scope::Sent { "sent" } else { "local" };
        Some(Self { owner, scope: scope.into(), key: key.into(), value })
    }
}
