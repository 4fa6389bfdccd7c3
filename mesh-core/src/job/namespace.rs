//! Where each rank of a job is, looked up either way.

use heapless::Vec;

use super::{JobId, Name, Rank};
use crate::limits::{MAX_APPS, MAX_MEMBERS, MAX_RANKS};
use crate::{MemberId, MemberSet};

/// A node's position in its job. In the fleet it has a [`MemberId`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub u8);

impl NodeId {
    /// Its position in the job's tables.
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// A member that has ranks of the job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node<Host> {
    /// In the job.
    pub id: NodeId,
    /// In the fleet.
    pub member: MemberId,
    /// How many ranks it has.
    pub tasks: u32,
    /// No other node of the job has this name.
    pub host: Host,
}

/// One of a job's programs. Its ranks are consecutive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct App {
    /// Its position among them.
    pub index: u32,
    /// How many ranks it has.
    pub size: u32,
    /// How many ranks come before it.
    pub offset: u32,
}

impl App {
    /// Its lowest rank.
    pub const fn leader(self) -> Rank {
        Rank(self.offset)
    }
}

/// All that a job's map says of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    /// Its job and rank.
    pub name: Name,
    /// Where it is.
    pub node: NodeId,
    /// Its position among its job's ranks there.
    pub local_rank: u32,
    /// What it runs.
    pub app: App,
}

/// Why there is no such job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsound {
    /// More ranks than [`MAX_RANKS`].
    #[error("a job has at most {MAX_RANKS} ranks (MAX_RANKS); ask for fewer")]
    Ranks,
    /// More programs than [`MAX_APPS`].
    #[error("a job has at most {MAX_APPS} programs (MAX_APPS); give fewer")]
    Apps,
    /// A host or a member is there twice.
    #[error("the job's hosts are not distinct names")]
    Hosts,
    /// The map names a node that is not there, or leaves a node or a program without ranks.
    #[error("the job's map does not fit its nodes and programs")]
    Map,
}

/// What a namespace keeps of a rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    node: NodeId,
    local_rank: u16,
}

/// A job's nodes, programs and ranks. The host lends or gives it a [`Place`] for each rank, and the
/// names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Namespace<Places, Host> {
    job: JobId,
    universe_size: u32,
    nodes: Vec<Node<Host>, MAX_MEMBERS>,
    apps: Vec<App, MAX_APPS>,
    places: Places,
}

impl<Places: AsRef<[Place]> + AsMut<[Place]>, Host: AsRef<str>> Namespace<Places, Host> {
    /// `map` gives the node of each rank in turn, and may go on past the last. The universe is all
    /// the ranks that the members open to the job have slots for, and never less than the job.
    pub fn new(
        (job, universe_size): (JobId, u32),
        hosts: impl IntoIterator<Item = (MemberId, Host)>,
        app_sizes: impl IntoIterator<Item = u32>,
        map: impl IntoIterator<Item = NodeId>,
        places: Places,
    ) -> Result<Self, Unsound> {
        let mut this = Self { job, universe_size, nodes: Vec::new(), apps: Vec::new(), places };
        for ((member, host), id) in hosts.into_iter().zip((0..).map(NodeId)) {
            if this.node_named(host.as_ref()).is_some() || this.node_on(member).is_some() {
                return Err(Unsound::Hosts);
            }
            this.nodes.push(Node { id, member, tasks: 0, host }).map_err(|_| Unsound::Hosts)?;
        }
        for (size, index) in app_sizes.into_iter().zip(0..) {
            let offset = this.size();
            if (offset as usize).saturating_add(size as usize) > MAX_RANKS {
                return Err(Unsound::Ranks);
            }
            this.apps.push(App { index, size, offset }).map_err(|_| Unsound::Apps)?;
        }
        let mut map = map.into_iter();
        for place in this.places.as_mut() {
            let node =
                map.next().and_then(|id| this.nodes.get_mut(id.index())).ok_or(Unsound::Map)?;
            *place = Place {
                node: node.id,
                local_rank: node.tasks.try_into().map_err(|_| Unsound::Ranks)?,
            };
            node.tasks += 1;
        }
        let is_idle = this.nodes.iter().any(|node| node.tasks == 0)
            || this.apps.iter().any(|app| app.size == 0);
        if is_idle || this.apps.is_empty() || this.places.as_ref().len() != this.size() as usize {
            return Err(Unsound::Map);
        }
        this.universe_size = universe_size.max(this.size());
        Ok(this)
    }

    /// Whose it is.
    pub const fn job(&self) -> JobId {
        self.job
    }

    /// How many ranks it has.
    pub fn size(&self) -> u32 {
        self.apps.last().map_or(0, |app| app.offset + app.size)
    }

    /// How many ranks it could have had.
    pub const fn universe_size(&self) -> u32 {
        self.universe_size
    }

    /// Its hostlist, by [`NodeId`].
    pub fn nodes(&self) -> &[Node<Host>] {
        &self.nodes
    }

    /// Its programs.
    pub fn apps(&self) -> &[App] {
        &self.apps
    }

    /// The node that is this host.
    pub fn node_named(&self, host: &str) -> Option<&Node<Host>> {
        self.nodes.iter().find(|node| node.host.as_ref().eq_ignore_ascii_case(host))
    }

    /// The node that is this member.
    pub fn node_on(&self, member: MemberId) -> Option<&Node<Host>> {
        self.nodes.iter().find(|node| node.member == member)
    }

    /// The node that has this rank.
    pub fn node_of(&self, rank: Rank) -> Option<&Node<Host>> {
        Some(&self.nodes[self.places.as_ref().get(rank.index())?.node.index()])
    }

    /// The members that have any of these ranks. The wildcard is on all.
    pub fn members_of(&self, ranks: impl IntoIterator<Item = Rank>) -> MemberSet {
        let members = |rank| match rank {
            Rank::WILDCARD => self.nodes.iter().map(|node| node.member).collect(),
            rank => self.node_of(rank).map(|node| node.member).into_iter().collect(),
        };
        ranks.into_iter().map(members).fold(MemberSet::EMPTY, |all, some| all | some)
    }

    /// The process of this rank.
    pub fn process(&self, rank: Rank) -> Option<Process> {
        let Place { node, local_rank } = *self.places.as_ref().get(rank.index())?;
        let app = *self.apps.iter().rfind(|app| app.leader() <= rank)?;
        Some(Process {
            name: Name { job: self.job, rank },
            node,
            local_rank: local_rank.into(),
            app,
        })
    }

    /// All of them, by rank.
    pub fn processes(&self) -> impl Iterator<Item = Process> + Clone {
        (0..self.size()).filter_map(|rank| self.process(Rank(rank)))
    }

    /// Those that `name` covers.
    pub fn find(&self, name: Name) -> impl Iterator<Item = Process> {
        let ranks = if name.rank.is_one() { name.rank.0..name.rank.0 + 1 } else { 0..self.size() };
        ranks.filter_map(|rank| self.process(Rank(rank))).filter(move |it| name.covers(it.name))
    }

    /// Those on a node, by local rank.
    pub fn on(&self, node: NodeId) -> impl Iterator<Item = Process> + Clone {
        self.processes().filter(move |process| process.node == node)
    }

    /// The node of each rank in turn.
    pub fn map(&self) -> impl Iterator<Item = NodeId> + Clone {
        self.places.as_ref().iter().map(|place| place.node)
    }
}
