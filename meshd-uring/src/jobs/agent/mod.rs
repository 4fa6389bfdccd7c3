//! A job's agent on one member. It offers what the member has, holds what the job takes of that,
//! and then forks into the two processes that stand over the ranks.

mod input;
mod journal;
mod network;
mod pmi1;
mod pmix;
mod ranks;
mod running;
mod spooling;
mod variables;

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use mesh_core::job::{Attribute, Attributes, NodeId};
use meshd_client::control::protocol::{Claim, Reserve, Wait};
use meshd_client::control::{Daemon, Grant, Holder, Stock};

use super::Namespace;
use super::protocol::{LINE, Launch, Offer, Order, Report, Reservation};
use crate::exec::{self, AttributeList, Executor, Pieces, Scratch, Session};
use crate::files::trees;
use crate::supervise::agent::{self, Signals, Terms};
use crate::supervise::channel::Channel;
pub(crate) use pmix::version as pmix_version;
pub(super) use pmix::{ERR_NOT_FOUND, ERR_TIMEOUT};
use running::{Agent, Holdings};

/// All that is settled before the first rank starts.
struct LocalJob<'a> {
    launch: Launch,
    /// Without the caller's variables.
    attributes: Attributes<'a>,
    all_attributes: Attributes<'a>,
    namespace: Namespace,
    node: NodeId,
    stock: Stock,
    grant: Grant,
    /// The one that leads to the other nodes.
    interface: String,
    daemon_dir: PathBuf,
    temporary: PathBuf,
    shared_memory: PathBuf,
}

/// Lent for as long as any process has the socket, unless it is shut down.
struct Reserved {
    grant: Grant,
    interface: String,
    grant_socket: UnixStream,
}

pub(crate) fn serve(daemon: &Daemon, stream: UnixStream, terms: &Terms) {
    agent::serve(daemon, stream, terms, Report::Failed, |channel, signals| {
        negotiate(daemon, channel, signals)
    });
}

fn negotiate(daemon: &Daemon, channel: &mut Channel, signals: &Signals) -> Result<()> {
    let (mut stock, mut reserved, mut claim) = (Stock::default(), None::<Reserved>, None);
    let mut _line_mark = None;
    loop {
        let Some(order) = agent::await_order(channel, signals)? else {
            channel.send(&Report::Adopted(None));
            continue;
        };
        match order {
            (Order::Offer, _) => {
                reserved = None;
                stock = daemon.stock()?;
                let is_drained = exec::drain_mark(&stock).exists();
                let offer = Offer {
                    fast_peers: network::fast_peers(&stock),
                    is_drained,
                    resizes: true,
                    restarts_ranks: true,
                    stock: stock.clone(),
                };
                channel.send(&Report::Offer(offer.into()));
            }
            (Order::Claim(true), _) if claim.is_some() => {}
            (Order::Claim(claims), _) => {
                claim = claims.then(|| daemon.hold(&Claim(Holder::Job))).transpose()?
            }
            (Order::Reserve { demand, peer }, _) => {
                let (address, interface) = network::toward(peer.as_deref())?;
                let port = network::free_port(address)?;
                let (grant, grant_socket) = daemon.hold(&Reserve(demand))?;
                reserved = grant.map(|grant| Reserved { grant, interface, grant_socket });
                let reservation = reserved.as_ref().map(|it| Reservation {
                    grant: it.grant.clone(),
                    address,
                    port,
                });
                channel.send(&Report::Reserved(reservation));
            }
            (Order::Linger, _) => channel.is_worth_adopting = true,
            (Order::MarkLine, _) => {
                _line_mark = Some(daemon.hold(&Wait { work: LINE.into(), slots: 0 })?)
            }
            (Order::Suspend(is_suspended), _) => channel.excuse(is_suspended),
            (Order::Launch(launch), attributes) => {
                drop(claim);
                let reserved = reserved.context("nothing is reserved")?;
                return launch_ranks(
                    daemon,
                    channel,
                    signals,
                    stock,
                    reserved,
                    *launch,
                    &attributes,
                );
            }
            _ => bail!("it was told to go on before the launch"),
        }
    }
}

fn launch_ranks(
    daemon: &Daemon,
    channel: &mut Channel,
    signals: &Signals,
    stock: Stock,
    Reserved { grant, interface, grant_socket }: Reserved,
    launch: Launch,
    attributes: &[u8],
) -> Result<()> {
    let namespace = launch.namespace()?;
    let here = namespace.nodes().iter().find(|node| node.member.index() == stock.member);
    let replaced = launch.replaces.as_ref().map(|&(node, _)| NodeId(node));
    let node = replaced.or(here.map(|node| node.id)).context("the job has no rank here")?;
    let session = Session::for_ranks(namespace.on(node).count())?;
    let scratch = Scratch::new(&namespace.job().to_string())?;
    let tree = launch.root.as_ref().map(|root| trees::occupy(root.as_ref())).transpose()?;
    let all_attributes =
        Attributes::parse(attributes).ok().context("its attributes are malformed")?;
    let attributes = AttributeList::without_inherited(all_attributes.clone());
    let job = LocalJob {
        attributes: attributes.entries(),
        all_attributes,
        daemon_dir: daemon.dir.clone(),
        temporary: scratch.disk.path().into(),
        shared_memory: scratch.memory.path().into(),
        launch,
        namespace,
        node,
        stock,
        grant,
        interface,
    };
    let is_tagged = job.attributes.clone().any(|it| it.attribute == Attribute::WholeLines);
    let pieces = if is_tagged { Pieces::WholeLines } else { Pieces::Prompt };
    // Both processes hold the directories and the grant, so the survivor frees them last of all.
    let Some(executor) = Executor::new(channel, signals, pieces, session)? else { return Ok(()) };
    Agent::new(&job, executor, Holdings { scratch, grant_socket, tree })?.run()
}
