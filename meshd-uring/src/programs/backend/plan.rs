//! What a program's `mesh_plan` has decided, checked against the limits.

use anyhow::{Result, ensure};
use mesh_core::Operation;
use mesh_core::limits::{MAX_RESULT, MAX_STATE};
use meshd_client::port::Spec;
use serde::{Deserialize, Serialize};

use super::Inputs;
use super::field::{FieldPlan, HOLDING_BYTES};
use super::planner::{self, Answers, Needs, UsedInput};
use super::program::Program;
use super::records::{ANY_OPERATION, PROGRAM_STATE, VOTE_BYTES};
use super::settings::Settings;
use crate::programs::table::{MAX_VALUES, TableRef};

/// What an upgrade may add to a part and to the state.
const HEADROOM: usize = 4096;
/// The first release's limit. Headroom must not shut its members out.
const FIRST_MAX_STATE: usize = 1 << 30;
/// Of scratch, and of a bank.
const MAX_MEMORY: usize = 1 << 40;

/// What a group reserves when it is founded, and so what every edition must fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Room {
    pub part_capacity: usize,
    pub state_len: usize,
}

impl Room {
    pub(crate) fn with_headroom(self) -> Self {
        let most_state =
            if self.state_len <= FIRST_MAX_STATE { FIRST_MAX_STATE } else { MAX_STATE };
        Self {
            part_capacity: (self.part_capacity + HEADROOM).min(MAX_RESULT),
            state_len: (self.state_len + HEADROOM).min(most_state),
        }
    }

    pub(crate) fn check_holds(self, needed: Self) -> Result<()> {
        let own = |room: Self| room.state_len.saturating_sub(PROGRAM_STATE);
        let sizes = [
            ("a part", needed.part_capacity, self.part_capacity),
            ("its state", own(needed), own(self)),
        ];
        for (what, bytes, limit) in sizes {
            ensure!(
                bytes <= limit,
                "it needs {bytes} bytes for {what}, and was started with room for {limit}: \
                 stop it, and start it anew"
            );
        }
        Ok(())
    }
}

/// A program with its settings, sized for one input.
pub(crate) struct Plan {
    pub part_capacity: usize,
    pub state_len: usize,
    /// Those that the program asked for and was given.
    pub settings: Vec<(String, String)>,
    pub unasked_ports: Vec<String>,
    /// An array of an `--input` from which it asked for none.
    pub unused_input: Option<String>,
    pub(super) used_inputs: Vec<UsedInput>,
    pub field: Option<FieldPlan>,
    pub(super) program: Program,
    pub(super) needs: Needs,
    pub(super) constants: Vec<u64>,
    pub(super) ports: Vec<Spec>,
    input: Fingerprint,
}

impl Plan {
    pub(crate) fn new<'a>(
        program: impl Into<Program>,
        inputs: impl Into<Inputs<'a>>,
        ports: &[Spec],
        settings: &Settings,
    ) -> Result<Self> {
        let (program, inputs) = (program.into(), inputs.into());
        let input = inputs.table;
        ensure!(
            input.values.len() <= MAX_VALUES
                && input.rows.checked_mul(input.columns) == Some(input.values.len())
                && input.values.iter().all(|value| value.is_finite()),
            "{} needs a table of up to {MAX_VALUES} finite numbers: check --input",
            program.name
        );
        let Answers { mut needs, settings, constants, unasked_ports, used_inputs, field } =
            planner::ask(&program, inputs, ports, settings)?;
        let start = field.as_ref().and_then(|field| field.start.as_ref());
        let is_used = |source| {
            used_inputs.iter().map(|used| &used.array).chain(start).any(|it| it.source == source)
        };
        let unused_input =
            inputs.arrays.iter().find(|it| !is_used(it.source)).map(|it| it.name.clone());
        ensure!(
            needs.live == 0 || used_inputs.iter().all(|input| !input.is_shared),
            "{} is live, and so has no share of an input: ask for it as MESH_WHOLE",
            program.name
        );
        needs.check_limits(&program.name)?;
        let field_part = check_field(&program, field.as_ref(), &needs, ports)?;

        // The loop copies whole words, and threads must not share a cache line of their banks.
        for bytes in [&mut needs.part_bytes, &mut needs.result_bytes, &mut needs.state_bytes] {
            *bytes = bytes.next_multiple_of(8);
        }
        needs.bank_bytes = needs.bank_bytes.next_multiple_of(128);
        Ok(Self {
            part_capacity: needs.part_bytes.max(VOTE_BYTES).max(field_part),
            state_len: PROGRAM_STATE + needs.state_bytes,
            settings,
            unasked_ports,
            unused_input,
            used_inputs,
            field,
            program,
            needs,
            constants,
            ports: ports.into(),
            input: Fingerprint::of(input),
        })
    }

    pub(crate) fn room(&self) -> Room {
        Room { part_capacity: self.part_capacity, state_len: self.state_len }
    }

    /// A program sizes its arrays from the values it saw, so it must not run on others.
    pub(super) fn check_input(&self, input: TableRef<'_>) -> Result<()> {
        ensure!(self.input == Fingerprint::of(input), "the plan was made for another input");
        Ok(())
    }
}

/// Returns the longest part that the field needs.
fn check_field(
    program: &Program,
    field: Option<&FieldPlan>,
    needs: &Needs,
    ports: &[Spec],
) -> Result<usize> {
    let name = &program.name;
    ensure!(
        field.is_some() == program.extension.is_some_and(|it| it.has_field != 0),
        "{name} must both define MESH_WITH_FIELD and plan a field, or do neither"
    );
    let Some(FieldPlan { layout, halo, .. }) = field else { return Ok(0) };
    ensure!(
        needs.live == 0 && ports.is_empty(),
        "{name} has a field, so it can neither be live nor have ports: going back would repeat their records"
    );
    ensure!(
        needs.output_rows == 0,
        "{name} has a field, which is its output: leave output_rows at 0"
    );
    let halos = halo.saturating_mul(2 * layout.row_bytes());
    ensure!(
        halos <= MAX_RESULT,
        "{name}'s two halos are over {} MiB: give its field more rows, and shorter ones",
        MAX_RESULT >> 20
    );
    Ok(HOLDING_BYTES)
}

impl Needs {
    fn check_limits(&self, name: &str) -> Result<()> {
        let operation = u32::try_from(self.operation).ok().and_then(Operation::from_code);
        ensure!(
            operation.is_some() || self.operation == ANY_OPERATION,
            "{name} plans no valid operation: set one in its mesh_plan"
        );
        let output = self.output_rows.saturating_mul(self.output_columns).saturating_mul(8);
        let sizes = [
            ("a round's result", self.result_bytes.max(self.part_bytes), MAX_RESULT),
            ("its state", self.state_bytes.saturating_add(PROGRAM_STATE), MAX_STATE),
            ("its output", output, 8 * MAX_VALUES),
            ("its scratch or a bank", self.scratch_bytes.max(self.bank_bytes), MAX_MEMORY),
        ];
        for (what, bytes, limit) in sizes {
            ensure!(
                bytes <= limit,
                "{name} would need {} MiB for {what}, and the limit is {} MiB: \
                 choose smaller settings or a smaller input",
                bytes.div_ceil(1 << 20),
                limit >> 20
            );
        }
        Ok(())
    }
}

#[derive(PartialEq)]
struct Fingerprint {
    shape: [usize; 3],
    hash: u64,
}

impl Fingerprint {
    fn of(table: TableRef<'_>) -> Self {
        let mix = |hash: u64, value: &f64| hash.rotate_left(5).wrapping_add(value.to_bits());
        let shape = [table.rows, table.columns, table.values.len()];
        Self { shape, hash: table.values.iter().fold(0, mix) }
    }
}
