//! Finding a job its members. It reserves on all or on none, so two waiting jobs never block each other.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use mesh_core::MemberSet;
use mesh_core::job::JobState;
use meshd_base::hosts::Host;
use meshd_client::control::{Demand, Holder, MemberStatus, Status};

use super::agent_handle::AgentHandle;
use super::deployment::Deployment;
use super::ending::{Ending, Kind};
use super::fit::{Candidate, Fit};
use super::{Caller, Coordinator, News};
use crate::jobs::folder::Folder;
use crate::jobs::protocol::{Order, Report};
use crate::supervise::channel::Gone;
use crate::supervise::line::Loss;
use crate::supervise::views::Views;

/// Between two looks at the members. A job that has just ended is gone by the first.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(2)..Duration::from_millis(200);
/// After a long wait a pause is a tenth of that, up to this, and the job holds no connection
/// in it. So any number of jobs can wait.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// A task that was sent ahead, or a job that is ending, is counted late. So a deadlock must last this long.
const DEADLOCK_TIME: Duration = Duration::from_secs(2);

impl Coordinator {
    /// Leaves an agent with a reservation for each node, and the deployment.
    pub(super) fn gather(&mut self) -> Result<(), Ending> {
        let (mut began, mut pause, mut hopeless_since) = (Instant::now(), PAUSES.start, None);
        let is_first = self.summary.restarts == 0;
        let mut status = if is_first && self.custody.is_none() {
            self.daemons.working_status()
        } else {
            self.daemons.status()
        };
        let (mut deadlock_since, mut line_at) = (None, Instant::now());
        if let (Ok(status), None) = (&status, &self.custody) {
            self.summary.member = status.id;
        }
        loop {
            self.spec.requirements.loan = self.spec.caller.as_mut().and_then(Caller::lend);
            let fit = match status {
                Ok(status) => self.collect_offers(&status)?,
                Err(error) if is_first || self.daemons.were_stopped() => return Err(error.into()),
                Err(error) => Fit::Never(format!("{error:#}")),
            };
            // The offers are stale by the time that it is stored.
            if !matches!(fit, Fit::Never(_)) && self.take_snapshot()? {
                (began, status) = (Instant::now(), self.daemons.status());
                continue;
            }
            let claims = matches!(fit, Fit::Later { after: Holder::Task, .. });
            let is_in_deadlock = matches!(fit, Fit::Later { .. }) && self.is_in_deadlock();
            deadlock_since = is_in_deadlock.then(|| deadlock_since.unwrap_or_else(Instant::now));
            let doubt = self.doubt();
            let is_behind = self.place.turn.is_none()
                && !self.spec.requirements.oversubscribes
                && self.agents.iter().any(|it| it.offer.shows_line());
            // The slots of a job that has just ended are free by the second look.
            let must_wait = match fit {
                Fit::Now(_) => is_behind,
                Fit::Later { .. } => is_behind || pause > PAUSES.start,
                Fit::Never(_) => false,
            };
            if must_wait && doubt.is_none() && self.may_wait_in_line() && Instant::now() >= line_at
            {
                if self.wait_in_line(began + PAUSES.end)? {
                    pause = 2 * PAUSES.start;
                } else {
                    line_at = Instant::now() + LONGEST_PAUSE;
                }
                status = self.daemons.status();
                continue;
            } else if doubt.is_some() || matches!(fit, Fit::Never(_)) {
                self.leave_line();
            }
            let why = match fit {
                _ if let Some(why) = doubt => why,
                Fit::Now(shares) | Fit::Later { shares, .. } if self.folder.is_none() => {
                    return self.deploy(&shares);
                }
                Fit::Now(shares) if self.reserve(&shares)? => return self.deploy(&shares),
                Fit::Now(_) => "waiting for slots that another job has just taken".into(),
                Fit::Later { .. }
                    if deadlock_since.is_some_and(|it| it.elapsed() >= DEADLOCK_TIME) =>
                {
                    return Err(anyhow!(
        "a rank or task started it, and the slots and GPUs that it lacks are held by those that wait for such jobs; \
         ask for fewer, or give --oversubscribe and --gpus 0"
    ).into());
                }
                Fit::Later { shares, why, .. } => {
                    for (agent, share) in self.agents.iter_mut().zip(shares) {
                        agent.send(&Order::Claim(claims && share > 0), &[]);
                    }
                    hopeless_since = None;
                    why
                }
                // The queue started this task before it heard that a member was lost or drained.
                Fit::Never(why) if self.is_requeued() && self.lacks_members() => {
                    return Err(Ending::new(Kind::LostNode, 1, why));
                }
                // A member that was there may be back in a moment.
                Fit::Never(why) => {
                    let since = *hopeless_since.get_or_insert_with(Instant::now);
                    if is_first && pause == PAUSES.start && self.summary.cause.is_none()
                        || since.elapsed() >= self.spec.grace()
                    {
                        return Err(anyhow!(why).into());
                    }
                    format!("waiting for members: {why}")
                }
            };
            if began.elapsed() >= PAUSES.end {
                self.tell_why(why);
            }
            let is_long_wait = !claims && began.elapsed() / 10 > PAUSES.end;
            if is_long_wait {
                pause = LONGEST_PAUSE.min(began.elapsed() / 10);
                self.agents.clear();
                self.views = None;
            }
            // At random, or two jobs that collide would do so again.
            let jitter = f64::from(meshd_base::random::bytes::<1>()[0]) / 512.0;
            let until = Instant::now() + pause.mul_f64(0.5 + jitter);
            while Instant::now() < until {
                self.listen(Some(until))?;
            }
            pause = (2 * pause).min(PAUSES.end);
            status = if is_long_wait { self.daemons.status() } else { self.latest_view() };
        }
    }

    fn lacks_members(&self) -> bool {
        let are_all_up = |status: Status| status.members.iter().all(|it| it.state == "up");
        self.agents.iter().any(|it| it.offer.is_drained)
            || !self.daemons.status().is_ok_and(are_all_up)
    }

    fn is_in_deadlock(&mut self) -> bool {
        let stocks = self.agents.iter().map(|agent| &agent.offer.stock);
        self.spec.caller.as_mut().is_some_and(|caller| caller.is_in_deadlock(stocks))
    }

    /// Most jobs start at once, so only one that comes here subscribes.
    fn latest_view(&mut self) -> Result<Status> {
        if let Some(views) = &self.views {
            return views.latest();
        }
        let post = self.inbox.post();
        let views = Views::subscribe(&self.daemons, move || post.send(News::View))?;
        self.views.insert(views).latest()
    }

    fn start_agent(
        &self,
        status: &Status,
        member: &MemberStatus,
        listed: Option<Host>,
    ) -> Result<AgentHandle> {
        let (under, work) =
            ((&self.daemons, status, self.mandate()), format!("job {}", self.spec.id));
        AgentHandle::start(under, (member, listed), &work, self.spec.grace())
    }

    /// Why no attempt may start yet, if the last may still have ranks. All agents have answered.
    fn doubt(&mut self) -> Option<String> {
        // An agent that replaced another had a name of its own, so the next does not wait for it.
        let has_answered = |member: &MemberStatus| {
            self.summary.rank_restarts == 0
                && self.agents.iter().any(|it| it.status.id == member.id)
        };
        self.doubts.retain(|(member, doubt)| !has_answered(member) && !doubt.is_over());
        let (member, _) = self.doubts.first()?;
        Some(format!(
            "waiting for the --grace to pass, since {} may still run its ranks",
            member.label()
        ))
    }

    /// Has every member that is up say what it has.
    fn collect_offers(&mut self, status: &Status) -> Result<Fit, Ending> {
        let (present, mut before) = (status.present(), std::mem::take(&mut self.agents));
        let (mut problems, may_shrink) = (Vec::new(), self.summary.restarts > 0);
        let needs_all = !may_shrink && self.spec.requirements.min_nodes.is_none();
        for (member, listed) in self.spec.requirements.chosen(status)? {
            let kept = before
                .extract_if(.., |it| it.member == member.member() && it.line.is_some())
                .next();
            if present.contains(member.member()) {
                match kept.map_or_else(|| self.start_agent(status, member, listed), Ok) {
                    Ok(agent) => self.agents.push(agent),
                    Err(error) => problems.push(format!("{}: {error:#}", member.label())),
                }
            } else if listed.is_some() && needs_all && !status.is_present(member) {
                let label = member.label();
                return Ok(Fit::Never(format!(
                    "{label} is absent; start it, leave it out, or give --min-nodes"
                )));
            }
        }
        self.tell_all(&Order::Offer);
        // While the agents start.
        if !std::mem::replace(&mut self.is_registered, true) {
            self.flush();
            self.save()?;
            self.folder.iter().for_each(Folder::prune);
        }
        problems.extend(self.await_answers(self.agents.iter().map(|it| it.member).collect())?);
        self.agents.retain(|agent| agent.line.is_some());
        if let Some(problem) = problems.pop().filter(|_| needs_all || self.agents.is_empty()) {
            return Ok(Fit::Never(problem));
        }
        let barred = self.place.turn.unwrap_or(MemberSet::EMPTY);
        self.agents
            .iter_mut()
            .filter(|it| barred.contains(it.member))
            .for_each(|it| it.offer.occupy());
        Ok(self.spec.requirements.fit(&self.candidates(), may_shrink))
    }

    fn candidates(&self) -> Vec<Candidate<'_>> {
        let candidates = self.agents.iter().map(|it| Candidate {
            label: &it.label,
            offer: &it.offer,
            slots: it.listed.as_ref().and_then(|it| it.slots),
        });
        candidates.collect()
    }

    /// Waits once. Gives the members that have answered or are gone, with what went wrong.
    pub(super) fn listen(
        &mut self,
        until: Option<Instant>,
    ) -> Result<Vec<(mesh_core::MemberId, Option<Loss>)>, Ending> {
        self.wait(until, None)?;
        if let Some((ending, _)) = self.interruption.take() {
            return Err(ending);
        }
        let mut heard = Vec::new();
        for agent in &mut self.agents {
            while let Some(report) = agent.next() {
                let loss = report.map(|(report, _)| match report {
                    Report::Offer(offer) => (agent.offer, agent.reservation) = (*offer, None),
                    Report::Reserved(reservation) => agent.reservation = reservation,
                    _ => {}
                });
                heard.push((agent.member, loss.err()));
            }
        }
        Ok(heard)
    }

    /// Gives the failures of members that are still there. One that dies is only left out.
    fn await_answers(&mut self, mut awaited: MemberSet) -> Result<Vec<String>, Ending> {
        let (mut problems, mut look_at) = (Vec::new(), Instant::now() + PAUSES.end);
        while !awaited.is_empty() {
            for (member, loss) in self.listen(Some(look_at))? {
                awaited.take(member);
                if let Some(loss @ (Loss::Failed(_) | Loss::Gone(Gone::Garbled))) = loss {
                    let agent = self.agents.iter().find(|it| it.member == member);
                    problems.extend(agent.map(|it| format!("{}: {loss}", it.label)));
                }
            }
            if Instant::now() >= look_at && !awaited.is_empty() {
                let absent =
                    awaited - self.latest_view().map_or(awaited, |status| status.present());
                self.agents
                    .iter_mut()
                    .filter(|it| absent.contains(it.member))
                    .for_each(|it| it.line = None);
                (awaited, look_at) = (awaited - absent, Instant::now() + PAUSES.end);
            }
        }
        Ok(problems)
    }

    /// Says whether every member with a share has set it aside.
    fn reserve(&mut self, shares: &[u32]) -> Result<bool, Ending> {
        let nodes =
            || self.agents.iter().zip(shares).filter(|(_, share)| **share > 0).map(|(it, _)| it);
        let members: MemberSet = nodes().map(|it| it.member).collect();
        let is_fast = nodes()
            .all(|it| MemberSet::from_bits(it.offer.fast_peers).with(it.member).covers(members));
        let address = |it: &AgentHandle| {
            it.status.fast.clone().filter(|_| is_fast).unwrap_or(it.status.address.clone())
        };
        let is_first = self.summary.restarts == 0;
        let longest_run = self.spec.longest_run().filter(|_| is_first);
        let first_two: Vec<_> = nodes().take(2).map(|it| (it.member, address(it))).collect();
        for (agent, &share) in self.agents.iter_mut().zip(shares).filter(|(_, share)| **share > 0) {
            let peer =
                first_two.iter().find(|(member, _)| *member != agent.member).map(|it| it.1.clone());
            agent.send(
                &Order::Reserve {
                    demand: Demand {
                        longest_run,
                        ..self.spec.requirements.demand(&agent.offer, share)
                    },
                    peer,
                },
                &[],
            );
        }
        if let Some(problem) = self.await_answers(members)?.pop() {
            return Err(anyhow!(problem).into());
        }
        let reserved =
            self.agents.iter().filter(|it| it.line.is_some() && it.reservation.is_some());
        let is_whole = reserved.count() == members.len();
        if !is_whole {
            self.agents.clear();
        }
        Ok(is_whole)
    }

    /// Each attempt asks for the job's full size, and a restart makes do with what the members have.
    fn note_size(&mut self, size: u32) {
        let last = self.deployment.as_ref().map_or(size, |it| it.namespace.size());
        let (id, full) = (self.spec.id, self.summary.shrunk_from.unwrap_or(last));
        if size < full {
            self.console.note(&format!(
                "mesh: job {id} goes on with {size} of its {full} ranks, since its members can take \
                 no more; its next restart asks for all again"
            ));
        } else if size > last {
            self.console.note(&format!("mesh: job {id} grows from {last} to {size} ranks"));
        }
        self.summary.shrunk_from = (size < full).then_some(full);
    }

    fn deploy(&mut self, shares: &[u32]) -> Result<(), Ending> {
        let universe_size =
            self.candidates().iter().fold(0, |sum, it| it.slots().saturating_add(sum));
        let mut share = shares.iter();
        self.agents.retain(|_| share.next() > Some(&0));
        let shares: Vec<_> = shares.iter().copied().filter(|&share| share > 0).collect();
        if let Some(old) =
            self.agents.iter().find(|it| self.spec.restart_ranks > 0 && !it.offer.restarts_ranks)
        {
            return Err(anyhow!(
                "{} is too old for --restart-ranks; upgrade it, or leave it out",
                old.label
            )
            .into());
        }
        self.note_size(shares.iter().sum());
        self.deployment = Some(Deployment::new(
            &self.spec,
            self.summary.restarts,
            universe_size,
            &self.agents,
            &shares,
        )?);
        self.spec.caller.iter_mut().for_each(Caller::stop_waiting);
        self.leave_line();
        self.summary.cause = None;
        if self.folder.is_none() {
            return Ok(());
        } else if self.summary.restarts == 0 {
            self.deadline = self.spec.timeout().map(|timeout| Instant::now() + timeout);
        }
        if let Some(warning) = self.spec.warning.take() {
            self.warn(&format!("mesh: {warning}"));
        }
        self.reserve_room();
        self.prepare_files()?;
        self.has_run = true;
        self.advance(JobState::Launching);
        Ok(())
    }
}
