//! Bringing a lasting program to the members that lack it. The lowest participant does it.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use mesh_core::{MemberId, MemberSet};
use meshd_base::remedy;
use meshd_client::control::Presence;
use meshd_client::control::call::{Call, CallError, CallResult, Cause};

use super::Agent;
use crate::process;
use crate::programs::input;
use crate::programs::protocol::Brief;
use crate::programs::requests::{Phase, Rejoin, visit};
use crate::supervise::views::Views;

const PERIOD: Duration = Duration::from_millis(200);
/// Between invitations to a member that stays out, as one does where the program has crashed.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A new agent that has taken all of its input says nothing, so silence for this long is its yes.
const REFUSAL_TIMEOUT: Duration = Duration::from_millis(500);

struct Invitation {
    thread: JoinHandle<Result<()>>,
    made_at: Instant,
    pause: Duration,
}

impl Agent {
    pub(super) fn recruit(self: &Arc<Self>) {
        let (mut invitations, mut last_seen) = (BTreeMap::<MemberId, Invitation>::new(), (0, 0));
        let mut views = None;
        loop {
            thread::sleep(PERIOD);
            let (leads, participants) = self.update(|state| {
                let participants = MemberSet::from_bits(state.meter.pulse.participants);
                let is_up = state.lasting.is_some() && state.phase == Phase::Running;
                (is_up && participants.lowest() == Some(self.me), participants)
            });
            let subscribe = || Views::subscribe(&self.daemon.clone().into(), || {}).ok();
            views = if leads { views.or_else(subscribe) } else { None };
            let Some(Ok(status)) = views.as_ref().map(Views::latest) else { continue };
            let missing = self.brief.takers(&status) - participants;
            self.state().refusals.retain(|&member, _| missing.contains(member));
            // A new view or edition may be what a member was waiting for.
            let seen = (status.view, self.state().recipe.edition);
            let is_news = std::mem::replace(&mut last_seen, seen) != seen;
            invitations.retain(|&member, invitation| {
                !invitation.thread.is_finished() || missing.contains(member) && !is_news
            });
            for member in missing.iter() {
                let pause = match invitations.get(&member) {
                    Some(invitation)
                        if !invitation.thread.is_finished()
                            || invitation.made_at.elapsed() < invitation.pause =>
                    {
                        continue;
                    }
                    last => {
                        last.map_or(PERIOD, |invitation| LONGEST_PAUSE.min(2 * invitation.pause))
                    }
                };
                let agent = self.clone();
                if let Ok(thread) = meshd_base::threads::spawn(move || agent.invite(member)) {
                    invitations
                        .insert(member, Invitation { thread, made_at: Instant::now(), pause });
                }
            }
        }
    }

    fn invite(&self, member: MemberId) -> Result<()> {
        match visit(self.daemon.open(member)?, &self.brief.group)? {
            (Presence::Here, agent) => {
                let recipe = self.state().recipe.clone();
                if Rejoin(recipe.edition).call(&agent)? {
                    recipe.write(&agent)?;
                }
                Ok(())
            }
            (Presence::Absent, _) => {
                if let Err(CallError { cause: Cause::Refused(_), text }) =
                    self.ship(&self.daemon.open(member)?)
                {
                    self.log_refusal(member, text);
                }
                Ok(())
            }
            // It was stopped while we were out of reach.
            (Presence::Retired, _) => {
                self.retire();
                process::vanish()
            }
        }
    }

    fn ship(&self, helper: &UnixStream) -> CallResult<Brief, ()> {
        let (recipe, lasting) = self.update(|state| (state.recipe.clone(), state.lasting.clone()));
        Brief { lasting, ..self.brief.clone() }.call(helper)?;
        let sent = recipe.write(helper).and_then(|()| input::send(&self.input, helper));
        sent.map_err(|error| Brief::why_unsent(error, helper))?;
        helper.set_read_timeout(Some(REFUSAL_TIMEOUT))?;
        Brief::read_reply(helper).map(drop)
    }

    /// Once, though the invitations go on. The member has no agent that could be asked for the cause.
    fn log_refusal(&self, member: MemberId, cause: String) {
        let before = self.state().refusals.insert(member, cause.clone());
        if before.as_ref() != Some(&cause) {
            let cause = remedy::corrected(&cause);
            self.log.add(&format!("mesh: member {member} could not join: {cause}\n"));
        }
    }
}
