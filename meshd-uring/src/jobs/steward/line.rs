//! The thread that gives waiting jobs their turns, one at a time. A detached job that waits has no process.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use mesh_core::{Capabilities, MemberId, MemberSet};
use meshd_base::user_text::printable;
use meshd_client::control::{Status, frame};

use super::order::{BEHIND, Choice, Need, Pass, Verdict};
use super::table::{Row, Table};
use super::{Steward, Turn, Waiter};
use crate::after::{self, Watcher};
use crate::jobs::coordinator::{AgentHandle, Requirements};
use crate::jobs::protocol::{Offer, Order, Report};
use crate::supervise::channel::{self, readable};
use crate::supervise::inbox::Inbox;

/// Between two looks at the members, doubling.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(2)..Duration::from_millis(200);
/// A job that takes longer over its turn, as one that is suspended does, is passed over.
const TURN_TIME: Duration = Duration::from_secs(5);
/// A member that takes longer over its offer is left out of that look.
const OFFER_TIME: Duration = Duration::from_secs(2);
/// That of the agents which make the offers.
const GRACE: Duration = Duration::from_secs(30);
/// Before a coordinator is started again.
const RESTART_PAUSE: Duration = Duration::from_secs(1);
/// No job starts for this long once `mesh down` has begun.
const HALT_TIME: Duration = Duration::from_secs(20);

pub(super) enum Event {
    /// With the stream on which its `mesh run` waits.
    Submitted(String, UnixStream),
    Joined(Waiter, Arc<UnixStream>),
    Left(Arc<UnixStream>),
    TurnTaken(String),
    /// It has a signal to act on.
    Signalled(String),
    CoordinatorEnded(String),
    /// On the work that it comes after.
    Verdict(String, after::Verdict),
    Halt,
}

struct Entry {
    waiter: Waiter,
    /// Its requirements in this roster, with its members.
    resolved: Option<(Requirements, Vec<Choice>)>,
    why: Option<String>,
    kind: Kind,
}

enum Kind {
    Connected(Arc<UnixStream>),
    Stored { starter: Option<UnixStream>, warning: Option<String>, deadline: Option<SystemTime> },
}

pub(super) struct Line {
    steward: Arc<Steward>,
    inbox: Inbox<Event>,
    entries: BTreeMap<(u64, String), Entry>,
    /// Those that wait for other work first, each with its deadline.
    blocked: HashMap<String, Option<Instant>>,
    watcher: Watcher<String>,
    /// The job that has it, with the stream on which it waited, and when it loses it.
    turn: Option<(String, Option<Arc<UnixStream>>, Instant)>,
    /// While jobs wait. They make the offers, and show that there is a line.
    agents: HashMap<MemberId, AgentHandle>,
    /// When to take up each job again whose coordinator has died.
    orphans: Vec<(Instant, String)>,
    pause: Duration,
    look_at: Instant,
    halted_until: Instant,
}

impl Line {
    pub(super) fn new(steward: Arc<Steward>, inbox: Inbox<Event>) -> Self {
        let (now, (entries, turn, agents, orphans)) = (Instant::now(), Default::default());
        let post = inbox.post();
        let tell = move |job, verdict| post.send(Event::Verdict(job, verdict));
        Self {
            watcher: Watcher::new(steward.daemon.clone().into(), tell),
            blocked: HashMap::new(),
            steward,
            inbox,
            entries,
            turn,
            agents,
            orphans,
            pause: PAUSES.start,
            look_at: now,
            halted_until: now,
        }
    }

    /// The thread starts their coordinators, since each ends with the thread that has started it.
    pub(super) fn take_up_all(&mut self) -> Result<()> {
        let open =
            self.steward.table.as_ref().map_or(Ok(Vec::new()), |table| table.summaries(true))?;
        self.orphans = open.into_iter().map(|job| (self.look_at, job.id)).collect();
        Ok(())
    }

    pub(super) fn run(mut self) -> Result<()> {
        loop {
            let now = Instant::now();
            for (_, job) in self.orphans.extract_if(.., |(at, _)| now >= *at).collect::<Vec<_>>() {
                self.take_up(job, None);
            }
            let is_overdue = |it: &(&String, &Option<Instant>)| it.1.is_some_and(|at| now >= at);
            for job in Vec::from_iter(self.blocked.iter().filter(is_overdue).map(|it| it.0.clone()))
            {
                self.unblock(job, false);
            }
            self.inbox.take().into_iter().for_each(|event| self.take_event(event));
            self.turn.take_if(|(.., until)| now >= *until);
            if self.entries.is_empty() && self.turn.is_none() {
                self.agents.clear();
            } else if self.turn.is_none() && Instant::now() >= self.look_at.max(self.halted_until) {
                self.look();
                self.pause = PAUSES.end.min(2 * self.pause);
                self.look_at = Instant::now() + self.pause;
            }
            let look_at = (!self.entries.is_empty()).then(|| self.look_at.max(self.halted_until));
            let times = self.turn.as_ref().map(|(.., until)| *until).or(look_at).into_iter();
            let times = times.chain(self.blocked.values().flatten().copied());
            channel::wait(
                &mut [readable(&self.inbox)],
                times.chain(self.orphans.iter().map(|it| it.0)).min(),
            )?;
        }
    }

    fn take_event(&mut self, event: Event) {
        (self.pause, self.look_at) = (PAUSES.start, Instant::now());
        match event {
            Event::Submitted(job, starter) => self.take_up(job, Some(starter)),
            Event::Joined(waiter, stream) => {
                self.turn.take_if(|(job, ..)| *job == waiter.job);
                self.add(waiter, Kind::Connected(stream));
            }
            Event::Left(stream) => {
                let is_it = |other: &Arc<UnixStream>| Arc::ptr_eq(other, &stream);
                self.turn.take_if(|(_, its, _)| its.as_ref().is_some_and(is_it));
                self.entries
                    .retain(|_, it| !matches!(&it.kind, Kind::Connected(its) if is_it(its)));
            }
            Event::TurnTaken(job) => {
                _ = self.turn.take_if(|(its, stream, _)| *its == job && stream.is_none())
            }
            Event::Signalled(job) => {
                let is_it = |(_, its): &(u64, String), it: &mut Entry| {
                    *its == job && matches!(it.kind, Kind::Stored { .. })
                };
                for (_, entry) in self.entries.extract_if(.., is_it).collect::<Vec<_>>() {
                    self.admit(entry, None);
                }
                self.unblock(job, false);
            }
            Event::Verdict(job, verdict) => self.unblock(job, verdict.is_ok()),
            Event::CoordinatorEnded(job) => {
                self.turn.take_if(|(its, ..)| *its == job);
                self.orphans.push((Instant::now() + RESTART_PAUSE, job));
            }
            Event::Halt => self.halted_until = Instant::now() + HALT_TIME,
        }
    }

    /// A job of the record's that has no coordinator.
    fn take_up(&mut self, job: String, starter: Option<UnixStream>) {
        let Some(Ok(row)) = self.steward.table.as_ref().map(|table| table.row(&job)) else {
            return;
        };
        let Ok(status) = self.steward.daemon.status() else {
            return self.orphans.push((Instant::now() + RESTART_PAUSE, job));
        };
        if row.record.summary.ended.is_some() {
            return;
        } else if row.progress.has_run || row.signal.is_some() {
            return self.start(job, None, None);
        } else if !row.progress.is_unblocked && !row.submission.after.is_empty() {
            return self.block(job, row);
        }
        let longest_run = row.submission.spec(row.attributes, &status).longest_run();
        let waiter = Waiter {
            job,
            ticket: Some(row.ticket),
            requirements: row.submission.requirements,
            may_shrink: false,
            longest_run,
        };
        self.add(
            waiter,
            Kind::Stored {
                starter,
                warning: row.submission.warning,
                deadline: row.progress.deadline,
            },
        );
    }

    fn block(&mut self, job: String, Row { submission, progress, .. }: Row) {
        let time_left = |at: SystemTime| at.duration_since(SystemTime::now()).unwrap_or_default();
        self.steward.known().whys.insert(job.clone(), after::describe(&submission.after));
        match self.watcher.add(job.clone(), submission.after) {
            Ok(()) => {
                _ = self
                    .blocked
                    .insert(job, progress.deadline.map(|at| Instant::now() + time_left(at)))
            }
            Err(_) => self.orphans.push((Instant::now() + RESTART_PAUSE, job)),
        }
    }

    /// Unless it `may_run`, its coordinator finds out why, and ends it.
    fn unblock(&mut self, job: String, may_run: bool) {
        self.watcher.remove(&job);
        if self.blocked.remove(&job).is_none() {
            return;
        } else if !may_run {
            return self.start(job, None, None);
        }
        let store = |table: &Table| {
            let mut row = table.row(&job)?;
            row.progress.is_unblocked = true;
            table.update(&row.record, &row.progress)
        };
        match self.steward.table().and_then(store) {
            Ok(()) => self.take_up(job, None),
            Err(_) => self.orphans.push((Instant::now() + RESTART_PAUSE, job)),
        }
    }

    fn add(&mut self, waiter: Waiter, kind: Kind) {
        let key = (waiter.ticket.unwrap_or(u64::MAX), waiter.job.clone());
        let mut known = self.steward.known();
        known.last_ticket = known.last_ticket.max(key.0.min(crate::jobs::spool::now_us()));
        self.entries.insert(key, Entry { waiter, resolved: None, why: None, kind });
    }

    fn start(&mut self, job: String, turn: Option<MemberSet>, starter: Option<UnixStream>) {
        if let Err(error) = self.steward.start_coordinator(&job, turn, starter) {
            self.steward
                .known()
                .whys
                .insert(job.clone(), format!("waiting for its coordinator: {error:#}"));
            self.turn = None;
            self.orphans.push((Instant::now() + RESTART_PAUSE, job));
        }
    }

    /// Without a `turn`, it is only to end.
    fn admit(&mut self, Entry { waiter, kind, .. }: Entry, turn: Option<MemberSet>) {
        let mut holder = (waiter.job.clone(), None, Instant::now() + TURN_TIME);
        if let Kind::Connected(stream) = &kind {
            holder.1 = Some(stream.clone());
        }
        self.turn = turn.map(|_| holder).or(self.turn.take());
        match kind {
            Kind::Connected(stream) => {
                _ = frame::send(stream, &Turn::Go(turn.map_or(0, MemberSet::bits)), None)
            }
            Kind::Stored { starter, .. } => self.start(waiter.job, turn, starter),
        }
    }

    fn look(&mut self) {
        let now = SystemTime::now();
        let is_overdue = |_: &_, it: &mut Entry| matches!(it.kind, Kind::Stored { deadline: Some(at), .. } if now >= at);
        for (_, entry) in self.entries.extract_if(.., is_overdue).collect::<Vec<_>>() {
            self.admit(entry, None);
        }
        // A job that comes to an empty line looks for itself, which costs no agents of ours.
        let is_alone = self.entries.len() == 1 && self.agents.is_empty();
        if let Some(first) = self
            .entries
            .first_entry()
            .filter(|it| is_alone && matches!(it.get().kind, Kind::Stored { starter: Some(_), .. }))
        {
            let entry = first.remove();
            return self.admit(entry, Some(MemberSet::EMPTY));
        }
        let Ok(status) = self.steward.daemon.status() else { return };
        let offers = self.collect_offers(&status);
        let (mut pass, mut next) = (Pass::new(&offers, now), None);
        for (key, entry) in &mut self.entries {
            let is_new = entry.why.is_none();
            let why = match (is_new || !pass.is_closed_to(entry.waiter.longest_run))
                .then(|| entry.judge(&mut pass, &status))
            {
                Some(Verdict::Go(barred)) => Err(barred),
                // Its coordinator says why in full, and decides how long that is borne.
                Some(Verdict::Never(_))
                    if !matches!(entry.kind, Kind::Stored { starter: None, .. }) =>
                {
                    Err(MemberSet::first(status.members.len()))
                }
                Some(Verdict::Never(why)) => Ok(format!("waiting for members: {why}")),
                Some(Verdict::Wait(why)) => Ok(why),
                None => Ok(BEHIND.into()),
            };
            match why {
                Ok(why) => entry.tell(why, &self.steward),
                Err(barred) => {
                    next = Some((key.clone(), barred));
                    break;
                }
            }
        }
        if let Some((key, barred)) = next {
            let entry = self.entries.remove(&key).expect("it was just judged");
            return self.admit(entry, Some(barred));
        }
        for (member, agent) in &mut self.agents {
            agent.send(&Order::Claim(pass.claims.contains(*member)), &[]);
            agent.channel_mut().into_iter().for_each(|it| it.flush());
        }
    }

    fn collect_offers(&mut self, status: &Status) -> BTreeMap<MemberId, (String, Offer)> {
        let (daemons, present) = (self.steward.daemon.clone().into(), status.present());
        self.agents.retain(|member, agent| present.contains(*member) && agent.line.is_some());
        for member in present.iter().map(|it| &status.members[it.index()]) {
            if !self.agents.contains_key(&member.member())
                && let Ok(mut agent) = AgentHandle::start(
                    (&daemons, status, None),
                    (member, None),
                    &format!("the line in {}", std::process::id()),
                    GRACE,
                )
            {
                member.has(Capabilities::ADOPTION).then(|| agent.send(&Order::MarkLine, &[]));
                self.agents.insert(member.member(), agent);
            }
        }
        self.agents.values_mut().for_each(|agent| agent.send(&Order::Offer, &[]));
        let (until, mut offers) = (Instant::now() + OFFER_TIME, BTreeMap::new());
        loop {
            let mut awaited: Vec<_> = self
                .agents
                .iter_mut()
                .filter(|(it, _)| !offers.contains_key(*it))
                .filter_map(|(_, it)| it.channel_mut())
                .collect();
            awaited.iter_mut().for_each(|channel| channel.flush());
            let mut files: Vec<_> = awaited.iter().map(|channel| channel.interest()).collect();
            if files.is_empty()
                || Instant::now() >= until
                || channel::wait(&mut files, Some(until)).is_err()
            {
                break;
            }
            awaited.into_iter().for_each(|channel| channel.receive());
            for (member, agent) in &mut self.agents {
                while let Some(report) = agent.next() {
                    if let Ok((Report::Offer(mut offer), _)) = report {
                        offer.count_nested_as_tasks();
                        offers.insert(*member, (agent.label.clone(), *offer));
                    }
                }
            }
        }
        // A late offer would pass for the next.
        self.agents.retain(|member, _| offers.contains_key(member));
        offers
    }
}

impl Entry {
    fn judge(&mut self, pass: &mut Pass<'_>, status: &Status) -> Verdict {
        if self.resolved.is_none() {
            let requirements = self.waiter.requirements.among(status);
            let members = match requirements.chosen(status) {
                Ok(chosen) => chosen
                    .into_iter()
                    .map(|(it, listed)| (it.member(), listed.and_then(|it| it.slots)))
                    .collect(),
                Err(error) => return Verdict::Never(format!("{error:#}")),
            };
            self.resolved = Some((requirements, members));
        }
        let (requirements, members) = self.resolved.as_ref().expect("it has just been set");
        let Waiter { may_shrink, longest_run, .. } = self.waiter;
        pass.judge(&Need { requirements, members, may_shrink, longest_run })
    }

    fn tell(&mut self, why: String, steward: &Steward) {
        if self.why.as_ref() == Some(&why) {
            return;
        }
        self.why = Some(why.clone());
        match &mut self.kind {
            Kind::Connected(stream) => _ = frame::send(stream, &Turn::Wait(why), None),
            Kind::Stored { starter, warning, .. } => {
                steward.known().whys.insert(self.waiter.job.clone(), why);
                if let (Some(mut starter), Some(warning)) = (starter.take(), warning) {
                    let _ = writeln!(starter, "mesh: {}", printable(warning));
                }
            }
        }
    }
}
