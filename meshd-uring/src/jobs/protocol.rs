//! What a coordinator and an agent say to each other. Bytes that go with a message are named "with".

use std::ffi::OsString;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use mesh_core::MemberId;
use mesh_core::job::{Exit, JobId, Packed, Place};
use meshd_client::control::{Demand, Grant, Holder, Stock};
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::Namespace;
use crate::exec::Stream;
use crate::supervise::agent::Terms;

/// The output that an agent may have sent and the coordinator not yet written.
pub(super) const OUTPUT_WINDOW: usize = 1 << 20;

/// What a piece of output takes of that, so that many small ones are bounded too.
pub(super) fn output_cost(len: usize) -> usize {
    len + 64
}

/// Makes a helper an agent. In place of a reply, the stream becomes a channel.
#[derive(Serialize, Deserialize)]
pub(crate) struct StartAgent(pub Terms);
impl_call!(StartAgent as "Shepherd" => ());

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Answered with [`Report::Offer`]. It gives back what was reserved.
    Offer,
    /// Whether queued tasks must give way to this job.
    Claim(bool),
    /// Answered with [`Report::Reserved`]. `peer` is another node's address on the job's network.
    Reserve {
        demand: Demand,
        peer: Option<String>,
    },
    /// With the attributes.
    Launch(Box<Launch>),
    /// With the next piece of standard input, which is empty at its end.
    Input,
    Written {
        cost: usize,
    },
    Signal(i32),
    /// Stops the ranks where they are. Answered with [`Report::Frozen`].
    Freeze,
    /// Ends the ranks with this signal, and after `within` with SIGKILL.
    Stop {
        signal: i32,
        within: Duration,
    },
    /// Whether the job is suspended.
    Suspend(bool),
    /// The rows and columns that the terminal now has. Only for an agent whose offer `resizes`.
    Resize(u16, u16),
    /// With the data that a fence or a fetch asked for.
    Answer {
        token: u64,
        status: i32,
    },
    /// Answered with [`Report::Fetched`].
    Fetch {
        asker: Asker,
        rank: u32,
    },
    /// In a job that restarts ranks, one of these two answers the news of each rank's failure.
    Restart(Restart),
    NoRestart,
    /// From now on, it waits for a successor if the coordinator dies.
    Linger,
    /// Shows in the member's stock, until the agent ends, that jobs wait in line.
    MarkLine,
}

/// The name of that mark among a stock's waits.
pub(super) const LINE: &str = "the line of jobs";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Restart {
    pub rank: u32,
    /// Of this rank, from 1.
    pub count: u32,
    /// How many of the job's ranks have ended well.
    pub finished: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Report {
    Offer(Box<Offer>),
    Reserved(Option<Reservation>),
    /// By local rank.
    Started {
        pids: Vec<i32>,
    },
    /// The last that it says.
    Failed(String),
    /// With the bytes.
    Output {
        rank: u32,
        stream: Stream,
    },
    /// The last [`Order::Input`] is passed on.
    InputTaken {
        wants_more: bool,
    },
    Connected(u32),
    Finalized(u32),
    Ended {
        rank: u32,
        #[serde(with = "ExitFields")]
        exit: Exit,
        #[serde(rename = "by_launcher")]
        by_coordinator: bool,
        /// Whether the kernel has killed it for memory, if that is known.
        #[serde(default)]
        lacked_memory: Option<bool>,
    },
    /// With this node's data. All its ranks among these have arrived. `None` means the whole job.
    Fence {
        token: u64,
        ranks: Option<Vec<u32>>,
        timeout: Option<Duration>,
        /// Among this node's fences of those ranks, where a successor may be told of it again.
        #[serde(default)]
        number: Option<u64>,
    },
    Fetch {
        token: u64,
        rank: u32,
        timeout: Option<Duration>,
    },
    /// With the rank's data.
    Fetched {
        asker: Asker,
        status: i32,
    },
    Frozen,
    /// Nothing of the job is left here, and all its output is sent.
    Done,
    /// With the end of a failed rank's standard error, from an agent that spools.
    ErrorTail(u32),
    /// How much it could not spool.
    Missing(String),
    /// The first that it says to a successor, with nothing if it was never told to launch. What it has
    /// said of the ranks' present lives then follows again.
    Adopted(Option<Account>),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Account {
    /// By rank, of those that have started or will.
    pub lives: Vec<(u32, Life)>,
    /// In the order in which they will start.
    pub unstarted: Vec<u32>,
    /// It has been told to stop the ranks.
    pub is_stopping: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Life {
    pub pid: Option<i32>,
    /// How often the rank was started again alone.
    pub restarts: u32,
    /// It has failed, and was refused a restart.
    pub is_final: bool,
}

impl Offer {
    pub(super) fn shows_line(&self) -> bool {
        self.stock.waits.iter().any(|it| it.work == LINE)
    }

    /// Nested jobs pass the line, so a job gets their slots only by keeping new tasks out.
    pub(super) fn count_nested_as_tasks(&mut self) {
        let (nested, stock) = (self.stock.nested_ranks.min(self.stock.ranks), &mut self.stock);
        stock.ranks -= nested;
        stock.tasks += nested.saturating_sub(std::mem::take(&mut stock.loans));
        if nested > 0 && stock.ranks == 0 {
            stock.gpus.iter_mut().for_each(|(_, holder)| *holder = Holder::Task.min(*holder));
        }
    }

    /// As if jobs had all that is free.
    pub(super) fn occupy(&mut self) {
        (self.stock.ranks, self.stock.loans) = (self.stock.ranks.max(self.stock.slots), 0);
        self.stock.gpus.iter_mut().for_each(|(_, holder)| *holder = Holder::Job);
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Exit")]
enum ExitFields {
    Code(u8),
    Signal(u8),
    Abort(i32),
}

/// An agent that waits for an [`Order::Answer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Asker {
    pub node: usize,
    pub token: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Offer {
    pub stock: Stock,
    pub is_drained: bool,
    /// The members that it is linked to over its fast network, as bits.
    pub fast_peers: u64,
    #[serde(default)]
    pub resizes: bool,
    #[serde(default)]
    pub restarts_ranks: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Reservation {
    pub grant: Grant,
    /// Its own on the job's network, and a port that is free there.
    pub address: IpAddr,
    pub port: u16,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Launch {
    pub job: u32,
    pub attempt: u32,
    pub universe_size: u32,
    pub nodes: Vec<Node>,
    pub app_sizes: Vec<u32>,
    pub packed_map: String,
    pub master: (IpAddr, u16),
    /// In place of the member's own.
    pub setup: Option<String>,
    /// The copy that `--sync` made, where relative directories start.
    pub root: Option<OsString>,
    /// The rows and columns of the caller's terminal.
    #[serde(default)]
    pub terminal_size: (u16, u16),
    /// As `--restart-ranks` has it.
    #[serde(default)]
    pub restart_ranks: u32,
    /// For an agent in the place of a lost one: that one's node, and its ranks to start.
    #[serde(default)]
    pub replaces: Option<(u8, Vec<Restart>)>,
    /// The agent keeps the ranks' output on its member, and sends none.
    #[serde(default)]
    pub spools: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Node {
    pub member: usize,
    /// As in the roster.
    pub host: String,
    /// What the machine calls itself.
    pub hostname: String,
}

impl Launch {
    pub(super) fn namespace(&self) -> Result<Namespace> {
        let hosts =
            self.nodes.iter().filter_map(|it| Some((MemberId::new(it.member)?, it.host.clone())));
        let map = Packed::unpack(&self.packed_map).context("the job's map is malformed")?;
        let apps = self.app_sizes.iter().copied();
        let places = vec![Place::default(); apps.clone().map(|size| size as usize).sum()];
        Ok(Namespace::new((JobId(self.job), self.universe_size), hosts, apps, map, places)?)
    }
}
