//! Takes an edition's steps again from their events, on one thread and with no fleet.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use mesh_core::mailbox::{FIXED_SIZE, Header, LENGTHS_OFFSET};
use mesh_core::port::{PROGRESS_OFFSET, READ_OFFSET, SLOTS_OFFSET};
use mesh_core::{MemberId, MemberSet};
use meshd_base::memory::Pages;
use meshd_client::port::Ring;
use zerocopy::FromBytes;

use super::control::Control;
use super::cpu::{CpuJob, fault};
use super::field::Share;
use super::job::{Addresses, Workspace};
use super::records::{Event, EventKind, Job, RECORDING_UNIT};
use super::share::share_of;
use super::{Inputs, Plan};
use crate::programs::table::Table;

const MISFIT: &str =
    "the recording does not fit this code's plan; replay it with the code that made it";

/// An event with its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Recorded<'a> {
    kind: EventKind,
    head: Event,
    spans: [&'a [u8]; 2],
}

impl Recorded<'_> {
    pub(crate) fn steps(&self) -> u64 {
        self.head.steps
    }

    /// The one whose state it brings.
    pub(crate) fn edition(&self) -> Option<u64> {
        matches!(self.kind, EventKind::State | EventKind::Init).then_some(self.head.detail)
    }

    /// Whether the program's own code runs for it.
    pub(crate) fn is_call(&self) -> bool {
        matches!(self.kind, EventKind::Init | EventKind::Contribute | EventKind::Apply)
    }

    /// Whether it happens within the call before it.
    pub(crate) fn is_look(&self) -> bool {
        matches!(self.kind, EventKind::Look | EventKind::Gap)
    }
}

/// Takes the first event off `bytes`. `None` if they are damaged.
pub(crate) fn read_event<'a>(bytes: &mut &'a [u8]) -> Option<Recorded<'a>> {
    let head = Event::read_from_bytes(bytes.split_off(..size_of::<Event>())?).ok()?;
    let mut span = |len: usize| {
        bytes.split_off(..len.checked_next_multiple_of(RECORDING_UNIT)?).map(|it| &it[..len])
    };
    let spans = [span(head.first_len)?, span(head.second_len)?];
    let kind = *EventKind::ALL.iter().find(|&&kind| kind as u32 == head.kind)?;
    Some(Recorded { kind, head, spans })
}

pub(crate) enum Finding {
    Nothing,
    /// A result was applied.
    Stepped,
    OtherPart,
    OtherState,
}

/// A control page, which tells the process that started a replay where that crashed.
pub(crate) struct ReplayPage(Control);

impl ReplayPage {
    pub(crate) fn create() -> Result<OwnedFd> {
        Ok(Control::new()?.file)
    }

    pub(crate) fn map(file: OwnedFd) -> Result<Self> {
        Control::map(file).map(Self)
    }

    /// A crash in `work` leaves its place in the page.
    pub(crate) fn traced<T>(&self, work: impl FnOnce() -> T) -> T {
        fault::traced(&self.0, work)
    }
}

pub(crate) struct Replayer<'a> {
    edition: u64,
    plan: Plan,
    inputs: Inputs<'a>,
    control: &'a Control,
    workspace: Workspace,
    memory: Pages,
    output: Pages,
    mailbox: Pages,
    ports: Vec<Port>,
    field: Option<Share>,
    /// What the latest calls have made, and the event of the last.
    part_digest: u64,
    state_digest: u64,
    latest: Event,
}

struct Port {
    ring: Ring,
    is_out: bool,
}

/// The looks of the call in hand.
struct Looks<'a> {
    ports: &'a [Port],
    left: RefCell<&'a [Recorded<'a>]>,
}

impl<'a> Replayer<'a> {
    pub(crate) fn new(
        edition: u64,
        plan: Plan,
        inputs: Inputs<'a>,
        ReplayPage(control): &'a ReplayPage,
    ) -> Result<Self> {
        ensure!(
            plan.program.extension.is_some_and(|it| it.replay.is_some()),
            "{} has no steps for the CPU: it is CUDA-only, or was built by the first release",
            plan.program.name
        );
        control.bring_in(&plan);
        control.edition.store(edition, Relaxed);
        control.replays.store(1, Relaxed);
        // So that no look waits.
        control.set_parked(true);
        let workspace = Workspace::new(&plan, 1, true);
        let [memory, output, mailbox] =
            [workspace.bytes, 8 * plan.needs.output_rows * plan.needs.output_columns, FIXED_SIZE]
                .map(Pages::new);
        let ports = plan
            .ports
            .iter()
            .map(|port| Ok(Port { ring: Ring::create(port.shape)?.0, is_out: port.is_out }))
            .collect::<Result<_>>()?;
        let (memory, output, mailbox, latest) = (memory?, output?, mailbox?, Event::default());
        Ok(Self {
            edition,
            plan,
            inputs,
            control,
            workspace,
            memory,
            output,
            mailbox,
            ports,
            field: None,
            part_digest: 0,
            state_digest: 0,
            latest,
        })
    }

    pub(crate) fn edition(&self) -> u64 {
        self.edition
    }

    /// `looks` are the events that happened within it.
    pub(crate) fn take(&mut self, event: Recorded<'_>, looks: &[Recorded<'_>]) -> Result<Finding> {
        let (Recorded { kind, head, spans: [first, second] }, needs) = (event, self.plan.needs);
        match kind {
            EventKind::State => {
                ensure!(first.len() <= needs.state_bytes, MISFIT);
                self.memory.as_mut()[self.workspace.state..][..first.len()].copy_from_slice(first);
                self.place_field(&head, second)?;
                self.latest = head;
            }
            EventKind::Init => {
                self.memory.as_mut()[self.workspace.state..][..needs.state_bytes].fill(0)
            }
            EventKind::Halos => {
                let (plan, share) =
                    self.plan.field.as_ref().zip(self.field.as_mut()).context(MISFIT)?;
                let below = (plan.halo + share.rows.len()) * plan.layout.row_bytes();
                for (offset, rows) in [(0, first), (below, second)] {
                    share
                        .bytes_mut(head.steps + 1, plan.halo, offset, rows.len())
                        .context(MISFIT)?
                        .copy_from_slice(rows);
                }
            }
            EventKind::Apply => {
                ensure!(
                    first.len() <= needs.result_bytes
                        && LENGTHS_OFFSET + second.len() <= FIXED_SIZE,
                    MISFIT
                );
                self.memory.as_mut()[self.workspace.result..][..first.len()].copy_from_slice(first);
                self.mailbox.as_mut()[LENGTHS_OFFSET..][..second.len()].copy_from_slice(second);
            }
            EventKind::Field if head.detail != self.call(&head, &[]) => {
                return Ok(Finding::OtherState);
            }
            EventKind::Part if head.detail != self.part_digest => return Ok(Finding::OtherPart),
            EventKind::Digest if head.detail != self.state_digest => {
                return Ok(Finding::OtherState);
            }
            _ => {}
        }
        if event.is_call() {
            let digest = self.call(&head, looks);
            if kind == EventKind::Contribute {
                self.part_digest = digest;
            } else {
                self.state_digest = digest;
            }
            self.latest = Event { steps: head.steps + u64::from(kind == EventKind::Apply), ..head };
        } else {
            [event].iter().chain(looks).for_each(|look| arrange(&self.ports, look));
        }
        Ok(if kind == EventKind::Apply { Finding::Stepped } else { Finding::Nothing })
    }

    fn place_field(&mut self, head: &Event, bytes: &[u8]) -> Result<()> {
        let Some(plan) = &self.plan.field else { return Ok(()) };
        let member = usize::try_from(head.member).ok().and_then(MemberId::new).context(MISFIT)?;
        let rows =
            share_of(member, plan.owners(MemberSet::from_bits(head.sharers)), plan.layout.rows());
        let share = self.field.insert(Share::new(plan, rows)?);
        share
            .bytes_mut(head.steps, plan.halo, 0, bytes.len())
            .context(MISFIT)?
            .copy_from_slice(bytes);
        share.announce(self.control);
        Ok(())
    }

    fn call(&mut self, event: &Event, looks: &[Recorded<'_>]) -> u64 {
        self.mailbox.as_mut()[std::mem::offset_of!(Header, member)] =
            event.member.to_le_bytes()[0] % 64;
        let addresses = Addresses {
            input: self.inputs.table.values.as_ptr().expose_provenance(),
            constants: self.plan.constants.as_ptr().expose_provenance(),
            workspace: self.memory.base().expose_provenance(),
            output: self.output.base().expose_provenance(),
            control: self.control.page.base().expose_provenance(),
            mailbox: self.mailbox.base().expose_provenance(),
            ports: self
                .ports
                .iter()
                .map(|port| port.ring.memory().base().expose_provenance())
                .collect(),
        };
        let job =
            Job::new(self.edition, &self.plan, self.inputs.table, &self.workspace, &addresses);
        let team = Looks { ports: &self.ports, left: looks.into() };
        let job = CpuJob {
            team: &team,
            sync,
            await_reply: None,
            await_start: None,
            job,
            look: Some(look),
        };
        let replay =
            self.plan.program.extension.and_then(|it| it.replay).expect("`new` checked that");
        // SAFETY: every buffer has the size that the plan asked for, and a replay never waits for a reply.
        let digest = unsafe { replay(job.address(), event) };
        team.left.borrow().iter().for_each(|look| arrange(&self.ports, look));
        digest
    }

    /// That of the latest state. A field has none, since a recording has only one share of it.
    pub(crate) fn output(&mut self) -> Option<Table> {
        self.call(&Event { kind: 0, ..self.latest }, &[]);
        let (rows, columns) = (self.plan.needs.output_rows, self.plan.needs.output_columns);
        let values = <[f64]>::ref_from_bytes(&self.output.as_ref()[..8 * rows * columns])
            .expect("pages are aligned");
        self.plan.field.is_none().then(|| Table { rows, columns, values: values.into() })
    }
}

extern "C" fn sync(_: &Looks<'_>) {}

/// A look that the recording lacks finds the port as it is.
extern "C" fn look(looks: &Looks<'_>, port: u32) {
    let mut left = looks.left.borrow_mut();
    let is_it = |it: &Recorded<'_>| it.kind == EventKind::Look && it.head.operation == port;
    let passed = left.iter().position(is_it).and_then(|at| left.split_off(..=at));
    for look in passed.unwrap_or_default() {
        arrange(looks.ports, look);
    }
}

/// Makes a port as a look found it.
fn arrange(ports: &[Port], Recorded { kind, head, spans }: &Recorded<'_>) {
    let Some(Port { ring, is_out }) =
        ports.get(head.operation as usize).filter(|_| *kind == EventKind::Look)
    else {
        return;
    };
    let (memory, stride, slots) = (ring.memory(), ring.shape().stride(), ring.shape().slots);
    let [first, count] = zerocopy::transmute!(head.detail);
    let end = u32::wrapping_add(first, count);
    let records = spans.iter().rev().flat_map(|span| span.chunks_exact(stride).rev());
    for (back, record) in (1..).zip(records) {
        memory.write(SLOTS_OFFSET + end.wrapping_sub(back) as usize % slots * stride, record);
    }
    let [written, read] = if *is_out {
        [first, end.wrapping_sub(slots.try_into().unwrap_or(0))]
    } else {
        [end, first]
    };
    memory.word(PROGRESS_OFFSET).store(written, Relaxed);
    memory.word(READ_OFFSET).store(read, Relaxed);
}
