//! Groups of ranks. The daemon keeps each group's table with the other daemons, and gives its ranks their
//! fifos. It never looks at their data.

mod follow;
mod group;
mod local;
mod table;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mesh_core::Instant;
use mesh_core::limits::MAX_RANKS;
use meshd_base::{Error, clock, random};
use meshd_client::control::RankGroupStatus;
use meshd_client::control::call::Call;
use meshd_client::ranks::protocol::{Notice, Request, TakeSeat};
use meshd_node::node::Engine;
use meshd_node::ring::Socket;

use super::events::{Failures, RankEvent};
use follow::Follower;
use group::Group;
use local::Local;

/// How soon a rank whose socket was full is tried again.
const RETRY: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct Ranks {
    groups: Vec<Group>,
    follower: Follower,
}

impl Ranks {
    /// Replies, and returns the rank's id.
    pub(super) fn seat(
        &mut self,
        engine: &mut Engine,
        socket: &Socket,
        asked: &TakeSeat,
    ) -> Result<u64> {
        let TakeSeat { group: name, rank, size, progress } = asked;
        ensure!(rank < size && *size as usize <= MAX_RANKS, "a group of {size} has no rank {rank}");
        let known = self.groups.iter().position(|group| group.name == *name);
        let at = known.unwrap_or(self.groups.len());
        if known.is_none() {
            self.groups.push(Group::join(engine, name, *size).map_err(Error::Join)?);
        }
        let group = &mut self.groups[at];
        let (id, now) = (u64::from_le_bytes(random::bytes()).max(1), engine.now);
        let socket: BorrowedFd<'_> = engine.links.ring.fd(socket);
        let mut local = Local::new(now, *rank, *progress, socket)
            .context("cannot take another rank; raise the daemon's `ulimit -n`")?;
        // Nothing has been sent on this socket, so it has room. If the rank has gone, the next receive says so.
        let _ = TakeSeat::reply_at_once(socket, &id, Some(&local.page_file));
        let others = group.table.seats.len();
        if others != *size as usize {
            local.dismiss(Notice::NameInUse(format!(
                "the group {name:?} has {others} ranks, not {size}; give all its ranks the same size"
            )));
        }
        group.add(engine, id, local);
        Ok(id)
    }

    fn group_of(&mut self, id: u64) -> Option<&mut Group> {
        self.groups.iter_mut().find(|group| group.locals.contains_key(&id))
    }

    pub(super) fn take_request(&mut self, engine: &mut Engine, id: u64, request: Request) {
        if let Some(group) = self.group_of(id) {
            group.take_request(engine, id, request);
        }
    }

    pub(super) fn remove(&mut self, engine: &mut Engine, id: u64) {
        if let Some(group) = self.group_of(id) {
            group.remove(engine, id);
        }
    }

    /// Does a bounded amount of work.
    pub(super) fn serve(&mut self, engine: &mut Engine, failures: &mut Failures) {
        if engine.links.fifos.wake_ranks() {
            engine.pace.expect_part(engine.now);
        }
        if std::mem::take(&mut engine.links.fifos.has_moved) {
            engine.pace.worked(engine.now);
        }
        for (ends, file) in engine.links.fifos.arrivals.drain(..) {
            if let Some(group) = self.group_of(ends.to) {
                group.give_fifo(
                    ends.to,
                    Notice::Incoming(ends.from),
                    file.map(|file| vec![file.into()]),
                );
            }
        }
        let mut senders_core = None;
        self.groups.retain_mut(|group| {
            if group.serve(engine, failures) {
                engine.pace.worked(engine.now);
            }
            for local in group.locals.values_mut() {
                let news = local.page.take_news();
                if !news.is_empty() {
                    engine.links.fifos.look_at(news);
                    senders_core = local.page.core();
                }
                local.flush();
            }
            let is_over = group.is_over(engine.links.core.config().id);
            if is_over {
                group.leave(engine);
            }
            !is_over
        });
        if let Some(wanted) = senders_core {
            let locals = self.groups.iter().flat_map(|group| group.locals.values());
            self.follower.follow(engine.now, wanted, locals.filter_map(|local| local.page.core()));
        }
    }

    fn locals(&self) -> impl Iterator<Item = &Local> {
        self.groups.iter().flat_map(|group| group.locals.values())
    }

    /// Says whether [`serve`](Self::serve) has work to do at once.
    pub(super) fn set_asleep(&self, engine: &Engine, asleep: bool) -> bool {
        self.locals().filter(|local| local.page.set_daemon_asleep(asleep)).count() > 0
            || self.groups.iter().any(|group| group.has_notice(engine))
    }

    pub(super) fn due_at(&self, now: Instant) -> Instant {
        if self.locals().any(Local::has_unsent) { now + RETRY } else { clock::NEVER }
    }

    pub(super) fn statuses(&self) -> Vec<RankGroupStatus> {
        self.groups.iter().map(Group::status).collect()
    }

    /// Those that still go on.
    pub(super) fn stalls(&self, now: Instant) -> impl Iterator<Item = RankEvent> {
        self.groups.iter().flat_map(move |group| group.stalls(now))
    }
}

#[test]
fn the_messages_are_as_released() {
    golden::check(
        "ranks.txt",
        &[("request", golden::message::<Request>), ("notice", golden::message::<Notice>)],
    );
}
