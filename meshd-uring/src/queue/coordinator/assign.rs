//! Handing tasks to the members that have room.

use std::ffi::OsString;
use std::time::{Duration, Instant};

use anyhow::Result;
use mesh_core::MemberId;
use mesh_core::queue::{INLINE, Processors, Work};
use meshd_base::clock;
use meshd_client::control::{Holder, Stock};
use meshd_client::queue::segment::Urgency;

use super::choice::{Bid, Need};
use super::delivery::{self, Delivery};
use super::review::holder;
use super::{Briefing, Coordinator, News, OpenBatch, Running, SECOND_CHANCE, Share};
use crate::queue::protocol::{Brief, Order, Ranks, Run};
use crate::queue::recipe::{Recipe, Tasks};
use crate::queue::shared::lock;

/// What a task of unknown size costs its app at the start, in seconds.
const USUAL_SIZE: f64 = 1.0;

/// Tasks of a batch whose mean is under this are sent ahead to a member that has just ended one, so
/// that its slots do not idle while it reports an end and gets another.
pub(super) const SHORT: Duration = Duration::from_millis(5);
/// The successes that show a batch's tasks to be short.
const EVIDENCE: u32 = 16;

struct Pick {
    bid: Bid,
    agent: usize,
    /// Among its batch's offers.
    position: usize,
    need: Need,
}

impl Coordinator<'_> {
    pub(super) fn look_at_slots(&mut self) {
        let fills = self.shared.segment.fills();
        if self.seen.replace(fills) == Some(fills) {
            return;
        }
        self.batches.values_mut().for_each(|open| open.offers.clear());
        for offer in self.shared.segment.present(&mut self.catalog) {
            self.batches.entry(offer.work.batch).and_modify(|open| open.offers.push(offer));
        }
        for open in self.batches.values_mut() {
            open.offers.sort_unstable_by_key(|offer| std::cmp::Reverse(offer.work.index));
        }
    }

    pub(super) fn assign(&mut self, now: Instant) {
        // An agent counts its first grace from its own start, which a successor does not wait for.
        if self.shared.mandate.holds() {
            self.deal(now, false);
            self.deal(now, true);
        }
    }

    /// One task to each in turn, the fastest first.
    fn deal(&mut self, now: Instant, is_ahead: bool) {
        let is_brisk = |member: MemberId| {
            let member = &self.members[member.index()];
            member.ended_at.is_some_and(|at| now - at < SHORT)
                && member.not_ahead_until.is_none_or(|at| now >= at)
        };
        let mut members: Vec<_> = self
            .present()
            .iter()
            .filter(|&member| (!is_ahead || is_brisk(member)) && self.has_room(member, is_ahead))
            .collect();
        if members.is_empty() {
            return;
        }
        self.look_at_slots();
        let speed = |member: &MemberId| self.members[member.index()].history.speed;
        members.sort_by(|a, b| speed(b).total_cmp(&speed(a)));
        while !members.is_empty() {
            members.retain(|&member| {
                self.serve(member, now, is_ahead) && self.has_room(member, is_ahead)
            });
        }
    }

    fn running_on(&self, member: MemberId) -> impl Iterator<Item = &Running> {
        self.agents
            .iter()
            .filter(move |agent| agent.member == member)
            .flat_map(|agent| agent.running.values())
    }

    pub(super) fn stock(&self, member: MemberId) -> Option<&Stock> {
        self.agents
            .iter()
            .filter(|agent| agent.member == member)
            .find_map(|agent| agent.stock.as_ref())
    }

    fn has_room(&self, id: MemberId, is_ahead: bool) -> bool {
        let per_slot = if is_ahead { 2 } else { 1 };
        let member = &self.members[id.index()];
        self.stock(id).is_some_and(|stock| {
            let own = if stock.gpus.is_empty() { Processors::CPU } else { Processors::ANY };
            !member.is_drained
                && self.shared.segment.processors().meets(own)
                && self.running_on(id).count() < per_slot * stock.free_slots(Holder::Task) as usize
        })
    }

    /// A wish for a better member yields where there is none, so that no task waits for ever.
    fn suits(&self, open: &OpenBatch, work: &Work, member: MemberId, now: Instant) -> bool {
        let merit = |member: MemberId| {
            let is_reliable = work.flags & Work::NEEDS_RELIABLE == 0
                || self.members[member.index()].history.is_reliable(now);
            (is_reliable, usize::from(work.avoids) != member.index() + 1)
        };
        merit(member) == (true, true)
            || open.candidates.iter().all(|other| merit(other) <= merit(member))
    }

    /// Whether another member gets on with this batch: otherwise the fault may be the tasks'.
    pub(super) fn does_better(&self, open: &OpenBatch, than: MemberId) -> bool {
        open.candidates.without(than).iter().any(|other| {
            let is_at_it = || self.running_on(other).any(|running| running.batch == open.batch.id);
            !self.members[other.index()].history.is_failing()
                && (open.successes.2.contains(other) || is_at_it())
        })
    }

    /// A failing member has one task at a time, and rests between them.
    fn is_on_probation(&self, open: &OpenBatch, member: MemberId, now: Instant) -> bool {
        let history = &self.members[member.index()].history;
        history.is_failing()
            && self.does_better(open, member)
            && (history.rests(now) || self.running_on(member).next().is_some())
    }

    fn pick(&self, member: MemberId, now: Instant) -> Option<Pick> {
        let (stock, usages) = (self.stock(member)?, self.usages(now));
        let speeds = self.present().iter().map(|it| self.members[it.index()].history.speed);
        let speed = self.members[member.index()].history.speed * self.present().len() as f64
            / speeds.sum::<f64>();
        let picks = self.batches.values().filter(|it| !it.offers.is_empty()).filter_map(|open| {
            let batch = &open.batch;
            let agent = self
                .agent(member, batch.recipe.grace)
                .filter(|&at| self.may_use(&self.agents[at]))?;
            let need = self.need(batch, &self.agents[agent])?.ok()?;
            let is_barred = matches!(
                self.agents[agent].briefings.get(&batch.id),
                Some(Briefing::Paused(until) | Briefing::Unable(_, until)) if now < *until
            );
            let has_gpus = stock.free_gpus(Holder::Task, need.demand.least_gpu) >= need.demand.gpus;
            let fits = has_gpus && self.has_room_for_ranks(open);
            if is_barred || !fits || self.is_on_probation(open, member, now) {
                return None;
            }
            let is_dying =
                |work: &Work| self.dying.values().any(|&it| it == (work.batch, work.index));
            let position = open
                .offers
                .iter()
                .rposition(|it| !is_dying(&it.work) && self.suits(open, &it.work, member, now))?;
            let (priority, usage) =
                (batch.recipe.priority, usages.get(&Share::from(&**batch)).copied().unwrap_or(0.0));
            Some(Pick {
                bid: Bid { priority, usage, size: open.size(), batch: batch.id },
                agent,
                position,
                need,
            })
        });
        let picks: Vec<_> = picks.collect();
        let best = picks.iter().map(|pick| pick.bid).min_by(|a, b| a.order(b, speed))?;
        // GPUs that come free are kept for the best, or a large task would never have enough.
        let free = stock
            .free_gpus(Holder::Task, Default::default())
            .saturating_sub(self.running_on(member).map(|it| it.gpus).sum());
        let may_start = |pick: &Pick| {
            pick.need.demand.gpus == 0
                || pick.bid.batch == best.batch && pick.need.demand.gpus <= free
        };
        picks.into_iter().filter(may_start).min_by(|a, b| a.bid.order(&b.bid, speed))
    }

    /// Says whether the member may take another.
    fn serve(&mut self, member: MemberId, now: Instant, is_ahead: bool) -> bool {
        let Some(Pick { bid, agent: index, position, need }) = self.pick(member, now) else {
            return false;
        };
        let (count, seconds, _) = self.batches[&bid.batch].successes;
        let is_short = count >= EVIDENCE && seconds < SHORT.as_secs_f64() * f64::from(count);
        // The kill at one task's deadline could hit the next.
        let is_plain =
            need.demand.gpus == 0 && self.batches[&bid.batch].batch.recipe.deadline.is_none();
        if is_ahead && !(is_short && is_plain && self.agents[index].takes_runs_ahead) {
            return false;
        }
        match self.agents[index].briefings.get(&bid.batch) {
            Some(Briefing::Ready | Briefing::Paused(_)) => {}
            Some(Briefing::Syncing | Briefing::Sent) => return false,
            None | Some(Briefing::Stale | Briefing::Unable(..)) => {
                self.begin_briefing(index, bid.batch);
                return false;
            }
        }
        let (segment, open) =
            (&self.shared.segment, self.batches.get_mut(&bid.batch).expect("it was picked"));
        let offer = open.offers.remove(position);
        if open.offers.is_empty() {
            segment.ring(Urgency::Idle);
        }
        if !segment.reserve(&offer, holder(), member, clock::now()) {
            return true;
        }
        let (slot, Work { batch, index: task, number, attempt, deadline_ns, input_len, .. }) =
            (offer.slot, offer.work);
        let share = Share::from(&*open.batch);
        let (tasks, mut input) = (&open.batch.recipe.tasks, vec![0; input_len as usize]);
        if *tasks != Tasks::Lines {
            input = number.to_string().into();
        } else if input.len() <= INLINE {
            segment.read_bytes(slot, &mut input);
        } else {
            input = lock(&self.shared.overflows)
                .get_mut(&slot)
                .map(|it| std::mem::take(&mut it.input))
                .unwrap_or_default();
        }
        let (gpus, expected) =
            (need.demand.gpus, if bid.size == 0.0 { USUAL_SIZE } else { bid.size });
        let deadline = (deadline_ns > 0).then(|| Duration::from_nanos(deadline_ns));
        let run = Run {
            slot,
            batch,
            attempt,
            point: tasks.point(task),
            demand: need.demand,
            deadline,
            is_ahead,
            number,
        };
        self.agents[index].line.channel.send_with(&Order::Run(run), &input);
        self.agents[index].running.insert(
            slot,
            Running { batch, share, gpus, began: Instant::now(), is_ahead, expected },
        );
        true
    }

    fn begin_briefing(&mut self, index: usize, batch: u32) {
        let recipe = &self.batches[&batch].batch.recipe;
        if recipe.snapshot.is_none() && recipe.after.is_empty() {
            return self.brief(index, batch, None);
        }
        self.agents[index].briefings.insert(batch, Briefing::Syncing);
        let (member, open) = (self.agents[index].member, &self.batches[&batch]);
        let (shared, others) = (self.shared.clone(), open.deliveries.clone());
        let delivery = Delivery { shared, batch: open.batch.clone(), others, member };
        let started = meshd_base::threads::spawn(move || {
            let copy = delivery.run();
            delivery.shared.coordinator.send(News::Synced { member, batch, copy });
        });
        if let Err(error) = started {
            self.synced(member, batch, Err(error));
        }
    }

    pub(super) fn synced(&mut self, member: MemberId, batch: u32, copy: Result<Option<OsString>>) {
        let agent =
            self.batches.get(&batch).and_then(|it| self.agent(member, it.batch.recipe.grace));
        let Some(index) = agent
            .filter(|&at| matches!(self.agents[at].briefings.get(&batch), Some(Briefing::Syncing)))
        else {
            return;
        };
        match copy {
            Ok(copy) => self.brief(index, batch, copy),
            Err(error) => {
                let unable = Briefing::Unable(format!("{error:#}"), Instant::now() + SECOND_CHANCE);
                self.agents[index].briefings.insert(batch, unable);
            }
        }
    }

    fn brief(&mut self, index: usize, id: u32, root: Option<OsString>) {
        let batch = &self.batches[&id].batch;
        let need = self.need(batch, &self.agents[index]).and_then(Result::ok);
        let command = need.and_then(|need| {
            need.version.map_or(Some(vec![]), |it| self.commands.get(it).cloned())
        });
        let agent = &mut self.agents[index];
        // The member has gone meanwhile, or the version's command is yet to be read.
        let Some(command) = command else {
            agent.briefings.insert(id, Briefing::Stale);
            return;
        };
        let (name, keeping) = (batch.name.to_string(), delivery::keeping(self.shared, batch));
        let Recipe { ranks, on, gpus, gpu_memory, grace, ref kept, ref after, .. } = batch.recipe;
        let (kept, after) = (kept.clone(), after.clone());
        let ranks = ranks.map(|count| Ranks { count, on, gpus, gpu_memory, grace, kept, after });
        let brief = Brief { name, command, root, keeping, ranks };
        agent.line.channel.send_with(&Order::Brief { batch: id, brief }, &batch.attributes.0);
        agent.briefings.insert(id, Briefing::Sent);
    }
}
