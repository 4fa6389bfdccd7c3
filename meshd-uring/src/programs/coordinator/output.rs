//! `mesh program output` and `save`. All members are asked for the same step, so that their states can
//! be compared while the rounds go on.

use std::io::Read;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use mesh_core::{MemberId, MemberSet};
use meshd_base::user_text::note;
use meshd_client::control::call::Call;
use meshd_client::control::each;

use super::survey::{Program, rank};
use crate::programs::backend::saved::Progress;
use crate::programs::backend::{Outcome, Wanted, describe_states};
use crate::programs::input::Input;
use crate::programs::output::Output;
use crate::programs::recipe::Recipe;
use crate::programs::requests::{
    Capture, Captured, GetInput, GetRecipe, GetSummary, Phase, Summary, fetch_output,
};
use crate::programs::save::Save;
use crate::programs::table::Table;

/// How many seconds ahead the step is, in each attempt. A summary's count is up to 50 ms old.
const LEADS: [f64; 3] = [0.1, 0.4, 1.6];

impl Program {
    /// With a `member`, it is that one's even if the states differ.
    pub(crate) fn output(&self, member: Option<MemberId>) -> Result<(u64, Output)> {
        let (giver, summary) = self.giver(member)?;
        let fetch = || {
            if summary.phase != Phase::Running || summary.debugging.is_none() {
                return fetch_output(&self.reach(giver)?, summary);
            }
            let (Captured { steps, shape, field, .. }, stream) =
                self.capture(giver, false, member.is_some())?;
            Ok(Outcome { output: shape.read_table(stream)?, steps, digest: None, field })
        };
        let Outcome { output, steps, field, .. } =
            fetch().with_context(|| format!("{} has no output on member {giver}", summary.name))?;
        Ok((steps, Output::new(output, field, &self.daemons, &summary.group)?))
    }

    pub(crate) fn save(&self) -> Result<Save> {
        let (giver, Summary { phase, debugging, .. }) = self.giver(None)?;
        const FINISHED: &str = "it has finished; use `mesh program output`";
        ensure!(*phase != Phase::Done, FINISHED);
        ensure!(debugging.is_some(), "its members run a release that cannot save; upgrade them");
        let (Captured { state_len, digest, field, .. }, mut stream) =
            self.capture(giver, true, false)?;
        ensure!(
            digest.is_some(),
            "it has just finished, or was built by a release that cannot save; see `mesh program list`, \
             or give its source to `upgrade`"
        );
        let state_len =
            state_len.context("another command took its turn, or memory ran out; try again")?;
        let mut state = vec![0; state_len];
        stream.read_exact(&mut state)?;
        let field = match Output::new(Table::default(), field, &self.daemons, &self.lead().group)? {
            Output::Field(layout, bytes) => Some((layout, bytes)),
            Output::Table(_) => None,
        };

        let stream = self.reach(giver)?;
        GetRecipe.send(&stream)?;
        let recipe = Recipe::read(&stream)?;
        ensure!(
            recipe.edition == Progress::of(&state).edition,
            "it was changed meanwhile; try again"
        );
        let stream = self.reach(giver)?;
        let brief = GetInput.call(&stream)?;
        let input = Input::read(brief.input, &brief.options, &stream)?;
        let (package, settings) =
            (recipe.package().clone(), recipe.version().settings.given.clone());
        Ok(Save { package, settings, input, state, field })
    }

    fn giver(&self, member: Option<MemberId>) -> Result<(MemberId, &Summary)> {
        let candidates =
            self.agents.iter().filter(|(id, _)| member.is_none_or(|member| member == *id));
        let best = candidates.max_by_key(|(_, it)| (rank(it).0, it.debugging.is_some(), it.round));
        let name = &self.lead().name;
        let (giver, summary) =
            best.with_context(|| format!("{name} is not on that member; see `mesh program list`"))?;
        if let Phase::Failed(cause) | Phase::Lost(cause) = &summary.phase {
            bail!("{name} has no output on member {giver}: {cause}");
        }
        Ok((*giver, summary))
    }

    /// Returns the giver's reply, and the stream with what follows that.
    fn capture(
        &self,
        giver: MemberId,
        saves: bool,
        may_differ: bool,
    ) -> Result<(Captured, UnixStream)> {
        let is_other = |(member, it): &&(MemberId, Summary)| {
            *member != giver && it.phase == Phase::Running && it.debugging.is_some()
        };
        let others: MemberSet =
            self.agents.iter().filter(is_other).map(|&(member, _)| member).collect();
        let mut leads = LEADS.into_iter().peekable();
        loop {
            let lead = leads.next().expect("the last attempt returns");
            let streams = each(others.with(giver).iter(), |member| (member, self.reach(member)));
            let Summary { steps, rate, .. } = GetSummary.call(&self.reach(giver)?)?;
            #[expect(
                clippy::cast_possible_truncation,
                clippy::cast_sign_loss,
                reason = "it is a guess"
            )]
            let after =
                if others.is_empty() { 0 } else { steps + 1 + (rate * lead).round() as u64 };
            let ask = |(member, stream): (MemberId, Result<UnixStream>)| {
                let wanted = Wanted { after, saves: saves && member == giver };
                let capture = Capture { wanted, has_values: !saves && member == giver };
                (member, stream.and_then(|stream| Ok((capture.call(&stream)?, stream))))
            };
            let mut replies = each(streams.into_iter(), ask);
            let at = replies.iter().position(|&(member, _)| member == giver).expect("it was asked");
            let (given, stream) = replies.remove(at).1?;
            let Some(digest) = given.digest else { return Ok((given, stream)) };

            // One that gives no digest has left or finished meanwhile.
            let answers = replies.iter().filter_map(|(member, reply)| {
                let (Captured { steps, digest, .. }, _) = reply.as_ref().ok()?;
                Some((*member, *steps, (*digest)?))
            });
            let (alike, astray): (Vec<_>, Vec<_>) =
                answers.partition(|&(_, steps, _)| steps == given.steps);
            let mut digests: Vec<_> =
                alike.iter().map(|&(member, _, digest)| (member, digest)).collect();
            digests.push((giver, digest));
            digests.sort();
            if let Some(states) = describe_states(digests) {
                let difference = format!(
                    "its state differs between members after {} steps ({states})",
                    given.steps
                );
                ensure!(may_differ, "{difference}; --check finds the first step that differs");
                note(&difference);
            } else if !astray.is_empty() && leads.peek().is_some() {
                continue;
            } else if !astray.is_empty() {
                let astray: MemberSet = astray.iter().map(|&(member, ..)| member).collect();
                note(&format!(
                    "members {astray} were at other steps, so their states were not compared"
                ));
            }
            return Ok((given, stream));
        }
    }
}
