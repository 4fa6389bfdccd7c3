//! Runs a program's `mesh_plan`, and holds what it decides.

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::{CStr, c_char};

use anyhow::{Result, ensure};
use mesh_core::Operation;
use mesh_core::limits::{MAX_RESULT, MAX_STATE};
use meshd_client::port::Spec;
use serde::{Deserialize, Serialize};

use super::program::Program;
use super::records::{PROGRAM_STATE, VOTE_BYTES};
use super::settings::{Inquiry, Settings};
use crate::programs::table::{MAX_VALUES, TableRef};

/// What an upgrade may add to a part and to the state.
const HEADROOM: usize = 4096;
/// The first release's limit. Headroom must not shut its members out.
const FIRST_MAX_STATE: usize = 1 << 30;
/// Of scratch, and of a bank.
const MAX_MEMORY: usize = 1 << 40;

/// What a program asks for. The fields are those in `mesh_planner`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Needs {
    pub operation: usize,
    pub part_bytes: usize,
    pub result_bytes: usize,
    pub state_bytes: usize,
    pub scratch_bytes: usize,
    pub bank_bytes: usize,
    pub output_rows: usize,
    pub output_columns: usize,
    pub live: usize,
}

/// `mesh_port`
#[repr(C)]
struct PlannedPort {
    index: u32,
    bytes: u32,
    slots: u32,
}

/// `mesh_planner` in kernels/mesh.h, and after it what the callbacks need.
#[repr(C)]
pub(super) struct Planner<'a> {
    input: *const f64,
    rows: usize,
    columns: usize,
    needs: Needs,
    setting: unsafe extern "C" fn(&mut Self, Text, Text, i64, i64, i64) -> i64,
    real_setting: unsafe extern "C" fn(&mut Self, Text, Text, f64, f64, f64) -> f64,
    refuse: unsafe extern "C" fn(&mut Self, Text),
    allocate_constants: extern "C" fn(&mut Self, usize) -> *mut u64,
    port: unsafe extern "C" fn(&mut Self, Text, u32) -> PlannedPort,

    ports: &'a [Spec],
    unasked_ports: Vec<String>,
    inquiry: Inquiry<'a>,
    constants: Vec<u64>,
}

/// A C string from the program. Whoever is given one may read it during that call.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    fn read(&self) -> Cow<'_, str> {
        // SAFETY: only a plan makes a `Text`, and mesh.h asks it for a string.
        unsafe { CStr::from_ptr(self.0) }.to_string_lossy()
    }
}

impl Planner<'_> {
    extern "C" fn setting(
        &mut self,
        name: Text,
        meaning: Text,
        usual: i64,
        least: i64,
        most: i64,
    ) -> i64 {
        self.inquiry.number([&name.read(), &meaning.read(), "a whole number"], usual, least..=most)
    }

    extern "C" fn real_setting(
        &mut self,
        name: Text,
        meaning: Text,
        usual: f64,
        least: f64,
        most: f64,
    ) -> f64 {
        self.inquiry.number([&name.read(), &meaning.read(), "a number"], usual, least..=most)
    }

    extern "C" fn refuse(&mut self, reason: Text) {
        self.inquiry.refusal.get_or_insert(reason.read().into());
    }

    extern "C" fn allocate_constants(&mut self, bytes: usize) -> *mut u64 {
        self.constants = vec![0; bytes.div_ceil(8)];
        self.constants.as_mut_ptr()
    }

    extern "C" fn port(&mut self, name: Text, direction: u32) -> PlannedPort {
        let (name, is_out) = (name.read(), direction != 0);
        let found =
            (0..).zip(self.ports).find(|(_, port)| port.name == name && port.is_out == is_out);
        let Some((index, Spec { shape, .. })) = found else {
            let way = if is_out { "out" } else { "in" };
            self.inquiry
                .refusal
                .get_or_insert(format!("it must be started with --port {way}:{name}:SIZE"));
            return PlannedPort { index: 0, bytes: 8, slots: 2 };
        };
        self.unasked_ports.retain(|unasked| *unasked != name);
        let [bytes, slots] =
            [shape.record_len, shape.slots].map(|it| it.try_into().unwrap_or(u32::MAX));
        PlannedPort { index, bytes, slots }
    }
}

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
    pub(super) program: Program,
    pub(super) needs: Needs,
    pub(super) constants: Vec<u64>,
    pub(super) ports: Vec<Spec>,
    input: Fingerprint,
}

impl Plan {
    pub(crate) fn new(
        program: impl Into<Program>,
        input: TableRef<'_>,
        ports: &[Spec],
        settings: &Settings,
    ) -> Result<Self> {
        let program = program.into();
        ensure!(
            input.values.len() <= MAX_VALUES
                && input.rows.checked_mul(input.columns) == Some(input.values.len())
                && input.values.iter().all(|value| value.is_finite()),
            "{} needs a table of up to {MAX_VALUES} finite numbers: check --input",
            program.name
        );
        let mut planner = Planner {
            input: input.values.as_ptr(),
            rows: input.rows,
            columns: input.columns,
            needs: Needs::default(),
            setting: Planner::setting,
            real_setting: Planner::real_setting,
            refuse: Planner::refuse,
            allocate_constants: Planner::allocate_constants,
            port: Planner::port,
            ports,
            unasked_ports: ports.iter().map(|port| port.name.clone()).collect(),
            inquiry: Inquiry::new(settings),
            constants: Vec::new(),
        };
        // SAFETY: the table has the shape that the planner states, and outlives the call.
        unsafe { (program.cpu.plan)(&mut planner) };
        let Planner { mut needs, inquiry, constants, unasked_ports, .. } = planner;
        let settings = inquiry.finish(&program.name)?;
        needs.check_limits(&program.name)?;

        // The loop copies whole words, and threads must not share a cache line of their banks.
        for bytes in [&mut needs.part_bytes, &mut needs.result_bytes, &mut needs.state_bytes] {
            *bytes = bytes.next_multiple_of(8);
        }
        needs.bank_bytes = needs.bank_bytes.next_multiple_of(128);
        Ok(Self {
            part_capacity: needs.part_bytes.max(VOTE_BYTES),
            state_len: PROGRAM_STATE + needs.state_bytes,
            settings,
            unasked_ports,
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

impl Needs {
    fn check_limits(&self, name: &str) -> Result<()> {
        let operation = u32::try_from(self.operation).ok().and_then(Operation::from_code);
        ensure!(operation.is_some(), "{name} plans no valid operation: set one in its mesh_plan");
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
