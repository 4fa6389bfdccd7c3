//! Takes tasks from the segment for the whole fleet, through an agent on each member.

mod assign;
mod choice;
mod delivery;
mod doubts;
mod history;
mod ranks;
mod review;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use mesh_core::limits::MAX_MEMBERS;
use mesh_core::queue::Verdict;
use mesh_core::{MemberId, MemberSet};
use meshd_client::control::{MemberStatus, Stock};
use meshd_client::queue::segment::{Catalog, Offer, Urgency};

use super::protocol::{Adoptee, End, Order, Report, Resumed};
use super::recipe::Batch;
use super::shared::{SharedState, lock};
use crate::supervise::channel::{self, Channel, readable};
use crate::supervise::inbox::Inbox;
use crate::supervise::line::{Line, Loss, Whereabouts};
use crate::supervise::views::Views;
use doubts::{LostAgent, Unrecorded};
use history::History;
pub(super) use review::holder;

/// How often the members are looked at while there is work.
const REVIEW_PERIOD: Duration = Duration::from_millis(100);
/// How long a member that had no room after all is left alone.
const PAUSE: Duration = Duration::from_millis(50);
/// After this, a member that could not start a batch's tasks tries again.
const SECOND_CHANCE: Duration = Duration::from_secs(30);

/// From the server's other threads.
pub(super) enum News {
    Batch(Arc<Batch>),
    Over(u32),
    /// One task alone.
    Cancelled {
        slot: usize,
        batch: u32,
        index: u32,
    },
    /// By version.
    Commands(Vec<Vec<Vec<u8>>>),
    Filled,
    /// Of earlier servers.
    Inherited(Vec<Whereabouts>),
    /// An agent's name, and those of its tasks that have slots now.
    Adopted(String, Vec<(Resumed, Adoptee)>),
    /// The view has changed.
    View,
    Synced {
        member: MemberId,
        batch: u32,
        copy: Result<Option<OsString>>,
    },
}

/// What the fleet's time is divided among: an app, as submitted from one member.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Share {
    app: u16,
    member: usize,
}

impl From<&Batch> for Share {
    fn from(batch: &Batch) -> Self {
        Self { app: batch.app, member: batch.name.member }
    }
}

/// A batch with work left.
struct OpenBatch {
    batch: Arc<Batch>,
    /// Its present tasks as of the last filling, with the first last.
    offers: Vec<Offer>,
    /// The members that are up and could take them, as of the last review.
    candidates: MemberSet,
    /// Likewise those that could once they have room.
    able: MemberSet,
    /// Some member is absent, drained or not ready.
    may_gain_members: bool,
    /// Some member could start its tasks, so they never fail for want of one.
    is_startable: bool,
    /// Of its successes: how many, how long they took in seconds, and where.
    successes: (u32, f64, MemberSet),
    deliveries: Arc<delivery::Deliveries>,
}

#[derive(Default)]
struct Member {
    /// While it is present and no witness.
    status: Option<MemberStatus>,
    is_absent: bool,
    is_drained: bool,
    history: History,
    /// When it last ran a task to its end.
    ended_at: Option<Instant>,
    /// Until then it is sent no task ahead, since one came back.
    not_ahead_until: Option<Instant>,
    /// Why its last agent failed, and when to start another.
    trouble: Option<(String, Instant)>,
}

/// How far an agent is with a batch.
enum Briefing {
    /// It has to be briefed again.
    Stale,
    Syncing,
    Sent,
    Ready,
    Paused(Instant),
    Unable(String, Instant),
}

/// An agent. A member has one for each grace period that batches ask for.
struct AgentHandle {
    member: MemberId,
    whereabouts: Whereabouts,
    /// The first version of the agents that has it.
    noted_in: Option<u64>,
    /// An earlier server started it, and it may have tasks that we do not know.
    is_inherited: bool,
    unrecorded: Unrecorded,
    line: Line,
    /// Its last offer, which it does not repeat.
    stock: Option<Stock>,
    takes_runs_ahead: bool,
    briefings: HashMap<u32, Briefing>,
    /// By slot.
    running: HashMap<usize, Running>,
}

struct Running {
    /// 0 once it is cancelled, so that its end says nothing of the member.
    batch: u32,
    share: Share,
    gpus: u32,
    began: Instant,
    is_ahead: bool,
    /// What it has cost its share until it has run longer, in seconds.
    expected: f64,
}

struct Coordinator<'a> {
    shared: &'a Arc<SharedState>,
    catalog: Catalog,
    commands: Vec<Vec<Vec<u8>>>,
    batches: BTreeMap<u32, OpenBatch>,
    /// The filling that the batches' offers are from.
    seen: Option<u32>,
    members: [Member; MAX_MEMBERS],
    agents: Vec<AgentHandle>,
    lost: Vec<LostAgent>,
    /// By slot, the batch and the index of each cancelled task that has yet to end. Its retry waits for that.
    dying: HashMap<usize, (u32, u32)>,
    /// By share with work left: the seconds that its ended tasks have had, over its weight.
    usage: HashMap<Share, f64>,
    review_at: Option<Instant>,
    /// While there is work.
    views: Option<Views>,
}

pub(super) fn run(shared: &Arc<SharedState>, inbox: &Inbox<News>) -> Result<()> {
    let mut this = Coordinator::new(shared);
    let mut ready = vec![true];
    loop {
        if ready.pop() == Some(true) {
            inbox.take().into_iter().for_each(|news| this.take_news(news));
        }
        for index in (0..ready.len()).rev() {
            if ready[index] {
                this.agents[index].line.channel.receive();
            }
            this.hear(index);
        }
        let now = Instant::now();
        if this.review_at.take_if(|at| now >= *at).is_some() {
            this.review(now);
        }
        this.assign(now);

        this.agents.iter_mut().for_each(|agent| agent.line.channel.flush());
        let channels = || this.agents.iter().map(|agent| &agent.line.channel);
        let mut files: Vec<_> =
            channels().map(Channel::interest).chain([readable(inbox)]).collect();
        channel::wait(
            &mut files,
            channels().filter_map(Channel::due_at).chain(this.review_at).min(),
        )?;
        ready = files.iter().map(|file| !file.revents().is_empty()).collect();
    }
}

impl AgentHandle {
    fn new(member: MemberId, line: Line, whereabouts: Whereabouts) -> Self {
        Self {
            member,
            whereabouts,
            noted_in: None,
            is_inherited: false,
            unrecorded: Unrecorded::default(),
            line,
            stock: None,
            takes_runs_ahead: false,
            briefings: HashMap::new(),
            running: HashMap::new(),
        }
    }
}

impl OpenBatch {
    /// Of its tasks, in seconds, or 0.
    fn size(&self) -> f64 {
        let (count, total, _) = self.successes;
        self.batch.recipe.estimate.map_or(total / f64::from(count.max(1)), |it| it.as_secs_f64())
    }
}

impl<'a> Coordinator<'a> {
    fn new(shared: &'a Arc<SharedState>) -> Self {
        Self {
            shared,
            catalog: Catalog::default(),
            commands: Vec::new(),
            batches: BTreeMap::new(),
            seen: None,
            members: std::array::from_fn(|_| Member::default()),
            agents: Vec::new(),
            lost: Vec::new(),
            dying: HashMap::new(),
            usage: HashMap::new(),
            review_at: None,
            views: None,
        }
    }

    fn review_soon(&mut self) {
        self.review_at = Some(Instant::now());
    }

    fn take_news(&mut self, news: News) {
        match news {
            News::Batch(batch) => {
                self.admit(Share::from(&*batch));
                let (offers, candidates, able, successes, deliveries) = Default::default();
                self.batches.insert(
                    batch.id,
                    OpenBatch {
                        is_startable: batch.is_resumed,
                        batch,
                        offers,
                        candidates,
                        able,
                        may_gain_members: true,
                        successes,
                        deliveries,
                    },
                );
                self.seen = None;
                self.review_soon();
            }
            News::Over(batch) => {
                for agent in
                    self.agents.iter_mut().filter(|agent| agent.briefings.contains_key(&batch))
                {
                    agent.briefings.remove(&batch);
                    agent.line.channel.send(&Order::Forget { batch });
                }
                let lost = self.lost.iter_mut().flat_map(|it| &mut it.running);
                for (&slot, running) in
                    self.agents.iter_mut().flat_map(|it| &mut it.running).chain(lost)
                {
                    if running.batch == batch {
                        running.batch = 0;
                        self.dying.insert(slot, (batch, self.shared.segment.work(slot).index));
                    }
                }
                self.batches.remove(&batch);
                self.usage.retain(|share, _| {
                    self.batches.values().any(|it| Share::from(&*it.batch) == *share)
                });
                self.review_soon();
            }
            News::Cancelled { slot, batch, index } => self.cancel(slot, batch, index),
            News::Commands(commands) => {
                if commands != self.commands {
                    let briefings =
                        self.agents.iter_mut().flat_map(|agent| agent.briefings.values_mut());
                    briefings.for_each(|it| *it = Briefing::Stale);
                }
                self.commands = commands;
                self.review_soon();
            }
            // A review fails the tasks that nobody can start.
            News::Filled if self.batches.values().any(|it| it.candidates.is_empty()) => {
                self.review_soon()
            }
            News::Filled => {}
            News::Inherited(agents) => self.inherit(agents),
            News::Adopted(name, tasks) => self.resume(&name, tasks),
            News::View => self.review_soon(),
            News::Synced { member, batch, copy } => self.synced(member, batch, copy),
        }
    }

    fn cancel(&mut self, slot: usize, batch: u32, index: u32) {
        let lost = self.lost.iter_mut().map(|it| (None, &mut it.running));
        for (line, tasks) in
            self.agents.iter_mut().map(|it| (Some(&mut it.line), &mut it.running)).chain(lost)
        {
            // It may have ended, and another have its slot.
            let is_it = |it: &&mut Running| {
                it.batch == batch && self.shared.segment.work(slot).index == index
            };
            let Some(running) = tasks.get_mut(&slot).filter(is_it) else { continue };
            running.batch = 0;
            self.dying.insert(slot, (batch, index));
            line.into_iter().for_each(|line| line.channel.send(&Order::Kill { slot }));
        }
    }

    fn hear(&mut self, index: usize) {
        let end = loop {
            let agent = &mut self.agents[index];
            let member = &mut self.members[agent.member.index()];
            match agent.line.channel.next() {
                Ok(None) => return,
                Err(gone) => break Err(gone),
                Ok(Some((Report::Failed(cause), bytes))) => {
                    break Ok(Loss::reported(cause, &bytes));
                }
                Ok(Some((Report::Offer { stock, is_drained, takes_runs_ahead }, _))) => {
                    agent.takes_runs_ahead = takes_runs_ahead;

                    let is_news = agent.stock.is_none() || member.is_drained != is_drained;
                    (agent.stock, member.is_drained, member.trouble) =
                        (Some(*stock), is_drained, None);
                    if is_news {
                        self.review_soon();
                    }
                }
                Ok(Some((Report::Briefed { batch, obstacle }, _))) => {
                    let is_unable = obstacle.is_some();
                    self.batches.entry(batch).and_modify(|it| it.is_startable |= !is_unable);
                    if let Some(briefing @ Briefing::Sent) = agent.briefings.get_mut(&batch) {
                        *briefing = obstacle.map_or(Briefing::Ready, |it| {
                            Briefing::Unable(it, Instant::now() + SECOND_CHANCE)
                        });
                    }
                    if is_unable {
                        self.review_soon();
                    }
                }
                Ok(Some((Report::Output { slot, stream, cut }, bytes))) => {
                    let mut overflows = lock(&self.shared.overflows);
                    let log = &mut overflows.entry(slot).or_default().logs[stream as usize];
                    log.cut += cut;
                    log.push(&bytes);
                }
                Ok(Some((Report::Adopted(tasks), _))) => self.ask_for_slots(index, tasks),
                Ok(Some((Report::Resumed, _))) => {
                    (agent.is_inherited, agent.noted_in) = (false, Some(0));
                    let whereabouts = agent.whereabouts.clone();
                    self.settle_inheritance(&whereabouts);
                    self.review_soon();
                }
                Ok(Some((Report::Ended { slot, end, waited }, _))) => {
                    agent.running.entry(slot).and_modify(|running| running.began += waited);
                    agent.unrecorded.fresh += 1;
                    self.ended(index, slot, end)
                }
            }
        };
        let AgentHandle { member, whereabouts, is_inherited, line, running, .. } =
            self.agents.remove(index);
        let (loss, doubt) = end.map_or_else(|gone| line.explain(gone), |loss| (loss, None));
        let cause = match loss {
            Loss::OwnDaemon { .. } => format!("the daemon of the queue's server {loss}"),
            _ => format!("lost member {member}: {loss}"),
        };
        let state = &mut self.members[member.index()];
        if !is_inherited {
            state.trouble = Some((loss.to_string(), Instant::now() + 2 * REVIEW_PERIOD));
        }
        if !running.is_empty() {
            state.history.fail(Instant::now(), false);
        }
        if is_inherited || !running.is_empty() {
            let member = Some(member);
            self.lost.push(LostAgent { member, whereabouts, cause, doubt, running, is_inherited });
        }
        self.review_soon();
    }

    fn ended(&mut self, index: usize, slot: usize, end: End) {
        let (agent, now) = (&mut self.agents[index], Instant::now());
        let (member, Some(running)) = (agent.member, agent.running.remove(&slot)) else { return };
        let (verdict, code, cause) = match end {
            // The batch may still have a slot that comes free.
            End::Refused if running.is_ahead => {
                self.members[member.index()].not_ahead_until = Some(now + assign::SHORT);
                return self.finish(slot, &running, Verdict::Returned, 0, None);
            }
            End::Refused => {
                if let Some(briefing @ Briefing::Ready) = agent.briefings.get_mut(&running.batch) {
                    *briefing = Briefing::Paused(now + PAUSE);
                }
                return self.finish(slot, &running, Verdict::Returned, 0, None);
            }
            End::Lost => {
                let cause = "a member with some of its ranks was lost".into();
                return self.finish(slot, &running, Verdict::Lost, 1, Some(cause));
            }
            End::Overdue => (Verdict::Overdue, 1, None),
            End::Exited { code, cause } => (Verdict::Exited, code, cause),
        };
        self.members[member.index()].ended_at = Some(now);
        let paused = agent.briefings.values_mut().filter(|it| matches!(it, Briefing::Paused(_)));
        paused.for_each(|briefing| *briefing = Briefing::Ready);
        let another_is_sound = code != 0
            && self.batches.get(&running.batch).is_some_and(|it| self.does_better(it, member));
        if let Some(open) = self.batches.get_mut(&running.batch) {
            let (history, (count, total, members)) =
                (&mut self.members[member.index()].history, &mut open.successes);
            if code == 0 {
                let took = (now - running.began).as_secs_f64();
                (*count, *total, *members) = (*count + 1, *total + took, members.with(member));
                history.succeed((members.len() > 1).then(|| *total / f64::from(*count) / took));
            } else {
                history.fail(now, another_is_sound);
            }
        }
        self.finish(slot, &running, verdict, code, cause);
    }

    fn finish(
        &mut self,
        slot: usize,
        running: &Running,
        verdict: Verdict,
        code: u8,
        cause: Option<String>,
    ) {
        self.dying.remove(&slot);
        let took = running.began.elapsed();
        let weight = self.weight(running.share);
        self.usage.entry(running.share).and_modify(|usage| *usage += took.as_secs_f64() / weight);
        if cause.is_some() {
            lock(&self.shared.overflows).entry(slot).or_default().cause = cause;
        }
        self.shared.segment.finish(slot, verdict, code, took, &[]);
        if self.batches.get(&running.batch).is_some_and(|open| open.offers.is_empty()) {
            self.shared.segment.ring(Urgency::Idle);
        }
    }

    fn weight(&self, Share { app, .. }: Share) -> f64 {
        self.catalog.apps.get(usize::from(app)).map_or(1.0, |app| app.weight)
    }

    /// By share, with what its running tasks have had.
    fn usages(&self, now: Instant) -> HashMap<Share, f64> {
        let mut usages = self.usage.clone();
        if usages.len() > 1 {
            self.add_running(&mut usages, now);
        }
        usages
    }

    fn add_running(&self, usages: &mut HashMap<Share, f64>, now: Instant) {
        for running in self.agents.iter().flat_map(|agent| agent.running.values()) {
            let cost =
                now.saturating_duration_since(running.began).as_secs_f64().max(running.expected);
            usages
                .entry(running.share)
                .and_modify(|usage| *usage += cost / self.weight(running.share));
        }
    }

    /// A share earns nothing while it has no work, so it starts level with those that run.
    fn admit(&mut self, share: Share) {
        let mut usages = self.usage.clone();
        self.add_running(&mut usages, Instant::now());
        let level = usages.into_values().max_by(f64::total_cmp).unwrap_or(0.0);
        self.usage.entry(share).or_insert(level);
    }
}
