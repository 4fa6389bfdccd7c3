//! What both backends hand to the resident loop.

use std::sync::atomic::Ordering;
use std::time::Duration;

use mesh_core::MemberId;
use mesh_core::mailbox::{REPLY_OFFSET, REQUEST_OFFSET};
use meshd_client::mailbox::Client;

use super::Plan;
use super::records::{BOARD_BYTES, GUARD_BYTES, Job, MAX_PORTS, PortRing};
use crate::programs::table::TableRef;

// C has `uint64_t` and pointers where this module has `usize`.
const _: () = assert!(usize::BITS == 64, "resident programs need a 64-bit host");

/// How often a backend reports progress.
pub(super) const TICK: Duration = Duration::from_millis(50);

/// Of each buffer: a pair of cache lines, which is what processors fetch together.
const ALIGNMENT: usize = 128;

/// While the loop computes: the number of its last request. `None` while it waits for its daemon.
pub(super) fn step_under_way(client: &Client) -> Option<u32> {
    let [request, reply] =
        [REQUEST_OFFSET, REPLY_OFFSET].map(|at| client.memory().word(at).load(Ordering::Acquire));
    (request == reply && client.latest_reply().start_ns <= meshd_base::clock::now().0)
        .then_some(request)
}

pub(super) fn member_of(client: &Client) -> MemberId {
    MemberId::new(client.header().member as usize).expect("a daemon has no other ids")
}

/// Where the loop's buffers lie in one block of zeroed memory.
pub(super) struct Workspace {
    pub state: usize,
    part: usize,
    pub result: usize,
    scratch: usize,
    banks: usize,
    board: usize,
    pub bytes: usize,
}

impl Workspace {
    pub(super) fn new(plan: &Plan, banks: usize, is_on_cpu: bool) -> Self {
        let needs = &plan.needs;
        let mut end = 0;
        let has_guards = plan.program.extension.is_some_and(|it| it.has_guards != 0);
        let mut reserve = |bytes: usize, is_guarded: bool| {
            let guard = if is_guarded && has_guards && is_on_cpu { GUARD_BYTES } else { 0 };
            let start = end + guard;
            end = start + bytes.next_multiple_of(ALIGNMENT) + guard;
            start
        };
        Self {
            state: reserve(needs.state_bytes, true),
            part: reserve(needs.part_bytes, true),
            result: reserve(needs.result_bytes, false),
            scratch: reserve(needs.scratch_bytes, true),
            banks: reserve(needs.bank_bytes * banks, false),
            board: reserve(BOARD_BYTES, false),
            bytes: end,
        }
    }
}

/// Where things are, as the loop's threads see memory.
pub(super) struct Addresses {
    pub input: usize,
    pub constants: usize,
    pub workspace: usize,
    pub output: usize,
    pub control: usize,
    pub mailbox: usize,
    pub ports: Vec<usize>,
}

impl Job {
    pub(super) fn new(
        edition: u64,
        plan: &Plan,
        input: TableRef<'_>,
        workspace: &Workspace,
        at: &Addresses,
    ) -> Self {
        let mut rings = [PortRing::default(); MAX_PORTS];
        for ((ring, spec), &memory) in rings.iter_mut().zip(&plan.ports).zip(&at.ports) {
            let [stride, slots] = [spec.shape.stride(), spec.shape.slots]
                .map(|number| number.try_into().expect("a port is within MAX_PORT"));
            *ring = PortRing { memory, stride, slots, is_out: spec.is_out.into() };
        }
        Self {
            input: at.input,
            rows: input.rows,
            columns: input.columns,
            constants: at.constants,
            operation: plan.needs.operation,
            live: plan.needs.live,
            edition,
            state: at.workspace + workspace.state,
            part: at.workspace + workspace.part,
            result: at.workspace + workspace.result,
            state_bytes: plan.needs.state_bytes,
            part_bytes: plan.needs.part_bytes,
            result_bytes: plan.needs.result_bytes,
            scratch: at.workspace + workspace.scratch,
            banks: at.workspace + workspace.banks,
            bank_bytes: plan.needs.bank_bytes,
            output: at.output,
            board: at.workspace + workspace.board,
            control: at.control,
            mailbox: at.mailbox,
            ports: plan.ports.len(),
            rings,
        }
    }
}
