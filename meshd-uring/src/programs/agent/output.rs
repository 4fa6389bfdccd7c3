//! Serving a running program's output, the state behind it, and the pieces of its field.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use meshd_client::control::call::Call;
use meshd_client::control::frame;

use super::{Agent, State};
use crate::programs::backend::field::GetBytes;
use crate::programs::backend::{Outcome, Wanted};
use crate::programs::input;
use crate::programs::protocol::{Shape, write_values};
use crate::programs::requests::{Capture, Captured, GetOutput, Phase};
use crate::programs::runner::Order;

/// A program that has slowed down may take far longer to reach a step than its visitor expected.
const STEP_TIMEOUT: Duration = Duration::from_secs(3);
/// Another member may hear of a piece from our runner before we do.
const PIECE_TIMEOUT: Duration = Duration::from_secs(2);

impl Agent {
    pub(super) fn send_output(&self, visitor: &UnixStream) -> Result<()> {
        let (outcome, _) = self.stable_output(Wanted::default())?;
        ensure!(outcome.field.is_none(), "its output is a field; use a later `mesh`");
        GetOutput::reply(visitor, &(outcome.steps, Shape::of(&outcome.output)))?;
        Ok(write_values(visitor, &outcome.output)?)
    }

    pub(super) fn send_capture(
        &self,
        visitor: &UnixStream,
        Capture { wanted, has_values }: Capture,
    ) -> Result<()> {
        let (outcome, state) = self.stable_output(wanted)?;
        let state_len = state.as_ref().map(|state| anyhow::Ok(state.metadata()?.len().try_into()?));
        let (steps, digest, shape) = (outcome.steps, outcome.digest, Shape::of(&outcome.output));
        Capture::reply(
            visitor,
            &Captured {
                steps,
                digest,
                shape,
                state_len: state_len.transpose()?,
                field: outcome.field.clone(),
            },
        )?;
        if has_values {
            write_values(visitor, &outcome.output)?;
        }
        Ok(state.map_or(Ok(()), |state| input::send(state, visitor))?)
    }

    /// Until the visitor hangs up.
    pub(super) fn serve_pieces(&self, visitor: &UnixStream) -> Result<()> {
        while let Ok(GetBytes { piece, start, end }) = frame::read(visitor) {
            let file = self.wait_for(PIECE_TIMEOUT, |state| state.pieces.get(&piece).cloned());
            GetBytes::reply(visitor, &file.is_some())?;
            // A refusal would pass for more of the bytes.
            if file.is_some_and(|file| input::send_range(file, start..end, visitor).is_err()) {
                break;
            }
        }
        Ok(())
    }

    fn stable_output(&self, wanted: Wanted) -> Result<(Arc<Outcome>, Option<File>)> {
        let ask = |wanted: Wanted, timeout| {
            let wish = self.wish(|number| Order::Capture(number, wanted));
            self.wait_for(timeout, |state: &mut State| match &state.output {
                Some((number, outcome)) if *number >= wish => Some(Some((
                    outcome.clone(),
                    state.output_state.take_if(|_| wanted.saves).map(File::from),
                ))),
                _ => (state.phase != Phase::Running).then_some(None),
            })
        };
        let (timeout, periods) =
            (self.round_timeout(), 4 * self.brief.timing.period.unwrap_or_default());
        let at_that_step =
            (wanted.after > 0).then(|| ask(wanted, STEP_TIMEOUT + periods)).flatten();
        let outcome = at_that_step.or_else(|| ask(Wanted { after: 0, ..wanted }, timeout)).with_context(|| {
            format!("no round made its state stable in {timeout:?}; see whom `mesh status` waits for")
        })?;
        outcome.context("it is not running there; see `mesh program list`")
    }
}
