//! What a member keeps of its rounds' times: each group's tails and flight recorder.

mod align;
mod recorder;
mod tail;
pub mod trace;

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use mesh_core::limits::{MAX_GROUP_NAME, MAX_GROUPS};
use mesh_core::status::TailRecord;
use mesh_core::{Completion, GroupId, Instant, MemberId, MemberSet, Notice, Round};

use crate::links::Core;
use recorder::Recorder;
pub use recorder::{Label, Recording};

/// How many groups are still shown after they were left.
const REMEMBERED: usize = 4;
pub(crate) const MAX_TIMELINES: usize = MAX_GROUPS + REMEMBERED;

pub struct Timelines {
    /// By the group's index.
    live: Vec<Option<Timeline>>,
    ended: VecDeque<Timeline>,
    made: u64,
    /// The longest that the loop was kept from its sockets, and when that ended.
    pub worst_stall: (Duration, Instant),
}

pub struct Timeline {
    /// By member id.
    tails: Vec<TailRecord>,
    /// By member id, while it is being skipped: the first such round, and since when it owed that.
    absences: Vec<Option<(Round, Instant)>>,
    pub recorder: Recorder,
    /// The first round after an entry times how we started up, and is left out.
    is_warm: bool,
}

impl Timelines {
    pub(crate) fn new() -> Self {
        let live = (0..MAX_GROUPS).map(|_| None).collect();
        Self { live, ended: VecDeque::new(), made: 0, worst_stall: Default::default() }
    }

    pub fn prepare(&mut self, name: &str, roster: MemberSet) -> io::Result<Timeline> {
        self.made += 1;
        let group: [u8; MAX_GROUP_NAME] = mesh_core::status::pad(name);
        Ok(Timeline {
            tails: roster.iter().map(|member| tail::blank(group, member.into())).collect(),
            absences: vec![None; roster.len()],
            recorder: Recorder::new(self.made, name, roster.len())?,
            is_warm: false,
        })
    }

    pub fn begin(&mut self, group: GroupId, timeline: Timeline) {
        self.live[group.index()] = Some(timeline);
    }

    pub fn end(&mut self, group: GroupId) {
        let ran = |timeline: &Timeline| timeline.tails.iter().any(|tail| tail.rounds > 0);
        if let Some(mut timeline) = self.live[group.index()].take().filter(ran) {
            timeline.tails.iter_mut().for_each(|tail| tail.ended = 1);
            self.ended.truncate(REMEMBERED - 1);
            self.ended.push_front(timeline);
        }
    }

    /// Takes note of a notice that has just been taken.
    pub fn note(&mut self, now: Instant, core: &Core, group: GroupId, notice: &Notice) {
        let Some(timeline) = &mut self.live[group.index()] else { return };
        match notice {
            Notice::Completed(completion) if timeline.is_warm => {
                timeline.record(now, core, group, completion);
            }
            _ => {
                timeline.is_warm = matches!(notice, Notice::Completed(_));
                timeline.absences.fill(None);
            }
        }
    }

    /// Only its own member learns why a participant that is dropped has gone.
    pub fn note_drop(&mut self, group: GroupId, me: MemberId) {
        self.live[group.index()].iter_mut().for_each(|it| it.tails[me.index()].missed += 1);
    }

    /// Only its own member sees the very moment at which a late participant is back.
    pub fn note_return(&mut self, group: GroupId, me: MemberId, round: Round, after: Duration) {
        if let Some(timeline) = &mut self.live[group.index()] {
            tail::record_absence(&mut timeline.tails[me.index()], round, after);
        }
    }

    pub(crate) fn note_stall(&mut self, span: Duration, now: Instant) {
        if span > self.worst_stall.0 {
            self.worst_stall = (span, now);
        }
    }

    /// Starts the tails and the worst stall afresh.
    pub fn reset(&mut self) {
        self.worst_stall = Default::default();
        self.live.iter_mut().flatten().for_each(|timeline| timeline.absences.fill(None));
        self.ended.clear();
        for tail in self.live.iter_mut().flatten().flat_map(|timeline| &mut timeline.tails) {
            *tail = tail::blank(tail.group, tail.member);
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Timeline> {
        self.live.iter().flatten().chain(&self.ended)
    }

    pub fn tails(&self) -> impl Iterator<Item = &TailRecord> {
        self.all().flat_map(|it| &it.tails).filter(|tail| tail.rounds + tail.missed > 0)
    }
}

impl Timeline {
    fn record(&mut self, now: Instant, core: &Core, group: GroupId, completion: &Completion) {
        let (start, arrivals) = core.arrivals(group);
        let (mut row, mut first) =
            (self.recorder.open(completion, start, now), meshd_base::clock::NEVER);
        for arrival in arrivals.clone() {
            row.set_arrival(arrival.member, arrival.at);
            first = first.min(arrival.at);
        }
        let (row, mut worsened) = (row.close(), MemberSet::EMPTY);
        let newcomers = core.new_in(group, completion.round);
        for member in newcomers.iter() {
            // Whatever it missed before it was dropped is over.
            self.absences[member.index()] = None;
        }
        for arrival in arrivals.filter(|it| it.skipped || !newcomers.contains(it.member)) {
            let tail = &mut self.tails[arrival.member.index()];
            if tail::record(tail, completion.round, (start, first), &arrival) {
                worsened.insert(arrival.member);
            }
            let absence = &mut self.absences[arrival.member.index()];
            *absence =
                arrival.skipped.then(|| absence.unwrap_or((completion.round, first.max(start))));
            if let Some((round, since)) = *absence {
                tail::record_absence(tail, round, arrival.at - since);
            }
        }
        worsened.iter().for_each(|member| self.recorder.pin(row, member));
    }
}
