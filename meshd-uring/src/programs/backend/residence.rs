//! One program's stay on this member, through all its editions and on either backend.
//!
//! One thread is in [`Residence::run`], and another steers with the other calls.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mesh_core::MemberSet;
use mesh_core::mailbox::REQUEST_OFFSET;
use meshd_base::memory::Pages;
use meshd_client::mailbox::{Client, offset};
use meshd_client::port::Ring;

use super::control::{Control, Copies, Pulse, Wanted};
use super::events::EventRing;
use super::field::{Field, Members, Pause, Piece, SavedField, Snapshot};
use super::job::{TICK, member_of, step_under_way};
use super::records::Ending;
use super::saved::Progress;
use super::share::share_of;
use super::{Backend, Inputs, Outcome, Placement, Plan, Room, cpu, cuda, ending, saved};
use crate::programs::table::Table;

/// The fields are in the order in which they must be dropped.
pub(crate) struct Residence<'a> {
    offered: Mutex<Option<Edition>>,
    /// To the last edition that was offered.
    has_switched: AtomicBool,
    gpu_program: Option<cuda::GpuProgram>,
    control: Arc<Control>,
    recording: OnceLock<EventRing>,
    copies: Mutex<Copies>,
    placement: Placement,
    inputs: Inputs<'a>,
    ports: &'a [Ring],
    /// How long a step may last. After a dismissal, a GPU is given up only for one that is longer.
    step_limit: Duration,
    members: Members<'a>,
    saved_field: Option<SavedField<'a>>,
    fallback: OnceLock<Snapshot>,
}

/// A plan with all that it needs to run, so that going over to it cannot fail for want of anything.
/// The fields are in the order in which they must be dropped.
pub(super) struct Edition {
    loaded: Loaded,
    pub id: u64,
    pub plan: Arc<Plan>,
    pub output: Pages,
}

enum Loaded {
    Cpu(cpu::Loaded),
    Cuda(cuda::Loaded),
}

pub(crate) enum News {
    Pulse(Pulse),
    /// What [`Residence::want_output`] asked for under that number.
    Output(u32, Outcome),
    /// It is about to go over from this edition, whose last state this is.
    Saved(u64, OwnedFd),
    /// After an eviction it is about to go on from its own state, unless it is dismissed now.
    Resuming,
    /// The state behind the next output, which is wanted with it.
    State(OwnedFd),
    /// A piece of the field that others may ask for, and those that they still may.
    Piece(Piece, OwnedFd),
    PiecesKept(Vec<Piece>),
    /// For the user.
    Note(String),
    /// It has a new share of the inputs, and no longer reads the old one.
    Reshared,
}

pub(crate) enum End {
    Finished(Outcome),
    Dismissed,
    /// The group runs an edition that was not offered here.
    Stale,
    /// Nobody had a state to hand over.
    Orphaned,
}

impl<'a> Residence<'a> {
    pub(crate) fn new(
        placement: Placement,
        inputs: impl Into<Inputs<'a>>,
        ports: &'a [Ring],
        step_limit: Duration,
    ) -> Result<Self> {
        let distinct: BTreeSet<_> = placement.sms.iter().collect();
        ensure!(
            !distinct.is_empty() && distinct.len() == placement.sms.len(),
            "the SM list {:?} is empty or has a repeat: name each SM once in --sms",
            placement.sms
        );
        let (inputs, control) = (inputs.into(), Arc::new(Control::new()?));
        let gpu_program = match placement.backend {
            Backend::Cuda => {
                // SAFETY: `Self` borrows the ports for as long as it keeps this.
                Some(unsafe { cuda::GpuProgram::new(&placement, inputs.table, ports, &control) }?)
            }
            Backend::Cpu => None,
        };
        Ok(Self {
            offered: Mutex::default(),
            has_switched: false.into(),
            gpu_program,
            control,
            recording: OnceLock::new(),
            copies: Mutex::default(),
            placement,
            inputs,
            ports,
            step_limit,
            members: Members::NONE,
            saved_field: None,
            fallback: OnceLock::new(),
        })
    }

    /// What a program with a field needs.
    pub(crate) fn among(self, members: Members<'a>, saved_field: Option<SavedField<'a>>) -> Self {
        Self { members, saved_field, ..self }
    }

    /// Before it runs: its field is to go on from before a change that has failed.
    pub(crate) fn fall_back_to(&self, snapshot: Snapshot) {
        self.fallback.get_or_init(|| snapshot);
    }

    /// Loads the edition to start with, or one to go over to if a ballot finds that all offer it.
    /// `id` is from 1 to `i64::MAX`.
    pub(crate) fn offer(&self, id: u64, plan: Arc<Plan>) -> Result<()> {
        plan.check_input(self.inputs.table)?;
        let shapes = plan.ports.iter().map(|port| port.shape);
        ensure!(shapes.eq(self.ports.iter().map(Ring::shape)), "the plan was made for other ports");
        let values = plan.needs.output_rows * plan.needs.output_columns;
        let output = Pages::new(values * size_of::<f64>()).context("cannot map the output")?;
        let loaded = match &self.gpu_program {
            Some(program) => {
                // SAFETY: both go into an edition, which drops the output last.
                Loaded::Cuda(unsafe { program.load(&self.placement, &plan, self.inputs, &output) }?)
            }
            None => Loaded::Cpu(cpu::Loaded::new(&self.placement.sms, &plan)?),
        };
        let _replaced = self.offered.lock().expect("nobody panics").replace(Edition {
            loaded,
            id,
            plan,
            output,
        });
        self.has_switched.store(false, Ordering::Relaxed);
        self.control.set_offer(id);
        Ok(())
    }

    /// For [`Remains::read`](super::Remains::read).
    pub(crate) fn pulse_file(&self) -> &OwnedFd {
        &self.control.file
    }

    /// The edition stays loaded, since a vote for it may be on its way.
    pub(crate) fn withdraw_offer(&self) {
        self.control.set_offer(0);
    }

    /// [`Pulse::ballot`] takes on `number` once the ballot has been held. None is held if another
    /// member's has put the offer in force already, since each costs two rounds.
    pub(crate) fn want_ballot(&self, number: u32) {
        let _until_it_is_set = self.offered.lock().expect("nobody panics");
        if !self.has_switched.load(Ordering::Relaxed) {
            self.control.want_ballot(number);
        }
    }

    pub(crate) fn want_output(&self, number: u32, wanted: Wanted) {
        self.control.want_output(number, wanted);
    }

    /// Before it runs: the states are to be compared after every step.
    pub(crate) fn check_every_step(&self) {
        self.control.checks.store(1, Ordering::Relaxed);
    }

    /// Before it runs: its steps are to be recorded, in the ring that this returns.
    pub(crate) fn record(&self, client: &Client) -> Result<OwnedFd> {
        let offered = self.offered.lock().expect("nobody panics");
        let field = offered
            .as_ref()
            .and_then(|it| it.plan.field.as_ref())
            .map_or(0, |it| it.layout.bytes());
        let ports = self.ports.iter().map(|port| port.memory().len()).max().unwrap_or(0);
        let (state, result) =
            (offset(client.header().state_len), offset(client.header().result_capacity));
        let (ring, file) = EventRing::create((state + field).max(result).max(ports))?;
        self.control.recording_units.store(ring.units().try_into()?, Ordering::Relaxed);
        // A GPU has another address for it.
        self.control.recording.store(ring.memory.base().expose_provenance(), Ordering::Relaxed);
        self.recording.get_or_init(|| ring);
        Ok(file)
    }

    /// Before it runs as a founder: the edition on offer is to go on from a saved state.
    pub(crate) fn resume(&self, client: &Client, state: &[u8]) {
        saved::resume(client, self.control.offer.load(Ordering::Relaxed), state);
        self.control.allow_resuming(1);
    }

    /// Ends [`run`](Self::run) at the next mailbox wait.
    pub(crate) fn dismiss(&self) {
        self.control.dismiss();
    }

    fn take_offered(&self, wanted: impl Fn(u64) -> bool) -> Option<Edition> {
        self.offered.lock().expect("nobody panics").take_if(|edition| wanted(edition.id))
    }

    /// Takes part in the mailbox's group. `tell` is called on this thread, about every 50 ms.
    pub(crate) fn run(
        &self,
        client: &Client,
        may_found: bool,
        mut tell: impl FnMut(News),
    ) -> Result<End> {
        let mut edition = self.take_offered(|_| true).context("no program is loaded")?;
        let header = client.header();
        let room = Room {
            part_capacity: offset(header.part_capacity),
            state_len: offset(header.state_len),
        };
        self.withdraw_offer();
        self.control.allow_founding(may_found);
        // A new mailbox's operation is ENTER, and the loop starts by waiting for the reply.
        client.memory().word(REQUEST_OFFSET).store(1, Ordering::Release);
        let mut had_output = 0;
        let mut field = Field::new(self.members, self.fallback.get().copied());
        self.control.bring_in(&edition.plan);
        loop {
            room.check_holds(edition.plan.room())?;
            let mut tick = || {
                tell(News::Pulse(self.pulse(client)));
                if edition.plan.field.is_none()
                    && let Some((number, outcome)) =
                        self.control.take_output(had_output, || edition.copy_output())
                {
                    had_output = number;
                    tell(News::Output(number, outcome));
                }
            };
            self.control.forget_launch();
            match (&edition.loaded, &self.gpu_program) {
                (Loaded::Cpu(loaded), _) => {
                    loaded.reside(
                        &self.placement,
                        &edition,
                        (self.inputs.table, self.ports, &self.control, client),
                        self.recording.get(),
                        &mut tick,
                    )?;
                }
                (Loaded::Cuda(loaded), Some(gpu_program)) => gpu_program.reside(
                    loaded,
                    &edition,
                    self.inputs.table,
                    (client, self.recording.get().map(|ring| &ring.memory)),
                    self.step_limit,
                    &mut tick,
                )?,
                (Loaded::Cuda(_), None) => unreachable!("the GPU's program loaded it"),
            }
            tick();
            match self.control.ending() {
                Some(Ending::Superseded) => {}
                Some(Ending::Resuming) => {
                    tell(News::Resuming);
                    if self.control.is_dismissed() {
                        return Ok(End::Dismissed);
                    }
                    self.control.allow_resuming(client.requested());
                    continue;
                }
                Some(Ending::Resharing) => {
                    self.reshare(&mut edition, client)?;
                    tell(News::Reshared);
                    continue;
                }
                Some(Ending::Saving) => {
                    // Without the memory for it, the output comes alone.
                    if let Ok(Some(state)) = saved::save(client, edition.id) {
                        tell(News::State(state));
                    }
                    self.control
                        .saved
                        .store(self.control.taken.load(Ordering::Relaxed), Ordering::Relaxed);
                    continue;
                }
                Some(Ending::Copying) => {
                    let began = Instant::now();
                    self.copy_field(&mut field, &edition.plan, client, &mut tell)?;
                    let mut copies = self.copies.lock().expect("nobody panics");
                    *copies =
                        Copies { count: copies.count + 1, time: copies.time + began.elapsed() };
                    // A launch on a GPU would clear the flag, and take the runners' reply for its own.
                    if self.control.is_dismissed() {
                        return Ok(End::Dismissed);
                    }
                    continue;
                }
                _ => return self.end(&edition, &field, client),
            }
            let wanted = self.control.pulse(None).edition;
            self.has_switched.store(true, Ordering::Relaxed);
            let Some(next) = self.take_offered(|id| id == wanted) else { return Ok(End::Stale) };
            self.control.forget_ballots();
            // Without the memory for a copy, the change still goes ahead.
            if let Ok(Some(state)) = saved::save(client, edition.id) {
                tell(News::Saved(edition.id, state));
            }
            edition = next;
            self.control.bring_in(&edition.plan);
        }
    }

    /// On the CPU the loop finds its share in the whole input, of which it touches no more.
    fn reshare(&self, edition: &mut Edition, client: &Client) -> Result<()> {
        let sharers = MemberSet::from_bits(Progress::read(client).sharers);
        if let (Loaded::Cuda(loaded), Some(program)) = (&mut edition.loaded, &self.gpu_program) {
            let me = member_of(client);
            let owners = edition.plan.field.as_ref().map_or(sharers, |field| field.owners(sharers));
            program.place_inputs(loaded, &edition.plan, self.inputs, &|rows| {
                share_of(me, owners, rows)
            })?;
        }
        self.control.placed_over.store(sharers.bits(), Ordering::Release);
        Ok(())
    }

    /// On a thread of its own, so that the pulses go on.
    fn copy_field(
        &self,
        field: &mut Field<'_>,
        plan: &Plan,
        client: &Client,
        mut tell: impl FnMut(News),
    ) -> Result<()> {
        let plan = plan.field.as_ref().context("it has no field")?;
        let (sender, inbox) = mpsc::channel();
        let (inputs, saved, gpu) = (self.inputs, self.saved_field, self.gpu_program.as_ref());
        std::thread::scope(|scope| {
            let copying = meshd_base::threads::spawn_in(scope, move || {
                let tell = &|news| _ = sender.send(news);
                field.copy(Pause { plan, inputs, saved, client, control: &self.control, gpu, tell })
            })?;
            loop {
                match inbox.recv_timeout(TICK) {
                    Ok(news) => tell(news),
                    Err(mpsc::RecvTimeoutError::Timeout) => tell(News::Pulse(self.pulse(client))),
                    Err(mpsc::RecvTimeoutError::Disconnected) => {
                        return copying.join().expect("nobody panics");
                    }
                }
            }
        })
    }

    fn pulse(&self, client: &Client) -> Pulse {
        let busy_after = step_under_way(client).filter(|_| self.control.ending().is_none());
        Pulse {
            copies: *self.copies.lock().expect("nobody panics"),
            ..self.control.pulse(busy_after)
        }
    }

    fn end(&self, edition: &Edition, field: &Field<'_>, client: &Client) -> Result<End> {
        match self.control.ending() {
            Some(Ending::Finished) => {
                let steps = self.control.pulse(None).steps;
                let field = edition.plan.field.as_ref().and_then(|plan| field.output(plan));
                Ok(End::Finished(Outcome {
                    output: edition.copy_output(),
                    steps,
                    digest: None,
                    field,
                }))
            }
            Some(Ending::Orphaned) => Ok(End::Orphaned),
            Some(Ending::Parked) if client.check_daemon().is_ok() => Ok(End::Dismissed),
            ending => {
                let error = ending::explain(&edition.plan, ending, &self.control, client);
                ending::let_all_see_cause(ending, &self.control, client);
                Err(error)
            }
        }
    }
}

impl Edition {
    fn copy_output(&self) -> Table {
        let (rows, columns) = (self.plan.needs.output_rows, self.plan.needs.output_columns);
        // SAFETY: the pages are aligned and hold that many, and Rust only ever uses them as atomics.
        let words: &[AtomicU64] =
            unsafe { std::slice::from_raw_parts(self.output.base().cast(), rows * columns) };
        // The loop may be writing over them, and the caller then throws the copy away.
        let values =
            words.iter().map(|word| f64::from_bits(word.load(Ordering::Relaxed))).collect();
        Table { rows, columns, values }
    }
}
