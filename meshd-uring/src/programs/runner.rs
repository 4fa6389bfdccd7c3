//! The process in which the user's code runs, on the orders of its agent.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use meshd_client::control::call::Call;
use meshd_client::control::{Attachment, Daemon, frame};
use meshd_client::impl_call;
use meshd_client::port::{Ring, Spec};
use serde::{Deserialize, Serialize};

use super::arrays::Layout;
use super::backend::field::{FieldOutput, Members, Piece, Snapshot};
use super::backend::saved::Progress;
use super::backend::{self, Backend, End, News, Outcome, Package, Placement, Plan, Program, Pulse};
use super::backend::{Residence, Room, Settings, Spoiled, Wanted};
use super::input::MappedInput;
use super::printing::{self, Tee};
use super::protocol::{Failure, Options, Shape, write_values};
use super::requests::{final_output, reach_pieces};
use super::table::Table;
use crate::process;

pub(super) const GPU_RUNNER: &str = "the GPU's runner";

/// Makes a helper the runner of all programs on its member's GPU.
#[derive(Serialize)]
pub(super) struct ServeGpu;
impl_call!(ServeGpu as "GpuRunner" => ());

/// The first message, which comes with a file of the inputs. Then one brings each port's,
/// and one the pipe to the log.
#[derive(Serialize, Deserialize)]
pub(super) struct RunnerBrief {
    pub dir: PathBuf,
    pub input: Shape,
    pub ports: Vec<Spec>,
    pub placement: Placement,
    /// It only plans, to find out whether that is safe.
    pub is_trial: bool,
    #[serde(default)]
    pub step_limit: Duration,
    #[serde(default)]
    pub options: Options,
    #[serde(default)]
    pub group: String,
    #[serde(default)]
    pub records: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Loads an edition and offers it. The package follows.
    Load {
        edition: u64,
        settings: Settings,
        room: Option<Room>,
    },
    Withdraw,
    /// Runs the edition on offer. A saved state may come with it.
    Enter {
        attachment: Attachment,
        may_found: bool,
        /// The field that goes with that state.
        #[serde(default)]
        fallback: Option<Snapshot>,
    },
    Ballot(u32),
    Output(u32),
    Capture(u32, Wanted),
}

#[derive(Serialize, Deserialize)]
pub(super) enum RunnerReport {
    /// The file for [`Remains::read`](backend::Remains::read) comes with it.
    Began,
    Loaded(u64, Result<Planned, Failure>),
    Pulse(Pulse),
    /// The values follow. With no number, the program has finished.
    Output {
        number: Option<u32>,
        steps: u64,
        shape: Shape,
        #[serde(default)]
        digest: Option<u64>,
        #[serde(default)]
        field: Option<FieldOutput>,
    },
    /// Its file comes with it.
    Piece(Piece),
    PiecesKept(Vec<Piece>),
    Note(String),
    /// The ring of its events comes with it.
    Recording,
    /// The state behind the next output comes with it.
    State,
    /// The last state of this edition comes with it.
    Saved(u64),
    Stale,
    Orphaned,
    Failed(Failure),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Planned {
    pub room: Room,
    pub settings: Vec<(String, String)>,
    /// With its halo.
    #[serde(default)]
    pub field: Option<(Layout, usize)>,
}

/// The `main` of an agent's own runner.
pub(crate) fn main() -> Result<()> {
    process::end_with_parent(rustix::process::Signal::KILL)?;
    printing::unbuffer();
    backend::trace_crashes()?;
    serve(&std::io::stdin().as_fd().try_clone_to_owned()?.into(), None)
}

/// Stays for as long as the daemon does, but holds the GPU only while a program is on it.
pub(crate) fn serve_gpu(daemon: &Daemon, stream: &UnixStream) -> Result<()> {
    backend::prepare_for_cuda()?;
    printing::unbuffer();
    let tee = Tee::start()?;
    let visitors = daemon.serve(GPU_RUNNER)?;
    ServeGpu::reply(stream, &())?;
    for agent in visitors {
        let tee = tee.clone();
        meshd_base::threads::spawn(move || serve(&agent, Some(&tee)))?;
    }
    process::vanish()
}

struct Runner<'a> {
    agent: Mutex<&'a UnixStream>,
    tee: Option<&'a Tee>,
    brief: &'a RunnerBrief,
    input: &'a MappedInput,
}

/// An error goes to the agent, which would take a bare exit for the program's own doing.
fn serve(agent: &UnixStream, tee: Option<&Tee>) -> Result<()> {
    follow_brief(agent, tee)
        .or_else(|error| Ok(frame::write(agent, &RunnerReport::Failed(error.into()))?))
}

fn follow_brief(agent: &UnixStream, tee: Option<&Tee>) -> Result<()> {
    let (brief, file): (RunnerBrief, _) = frame::receive(agent)?;
    let file = file.context("the input did not arrive; raise `ulimit -n`")?;
    let input = MappedInput::new(&file, brief.input, &brief.options)?;
    let receive_port = |_| {
        let file = frame::receive::<()>(agent)?.1;
        Ring::map(&file.context("a port did not arrive; raise `ulimit -n`")?)
    };
    let ports = brief.ports.iter().map(receive_port).collect::<Result<Vec<_>>>()?;
    let log =
        frame::receive::<()>(agent)?.1.context("the log did not arrive; raise `ulimit -n`")?;
    let _branch = tee.map(|tee| tee.add(log));
    let runner = Runner { agent: agent.into(), tee, brief: &brief, input: &input };

    let daemon = Daemon { dir: brief.dir.clone() };
    let open = |member| reach_pieces(daemon.open(member)?, &brief.group);
    let members = Members { group: &brief.group, open: &open, attach: &|it| daemon.attach(it) };
    let residence = (!runner.brief.is_trial).then(|| {
        Residence::new(
            runner.brief.placement.clone(),
            input.inputs(),
            &ports,
            runner.brief.step_limit,
        )
        .map(|residence| residence.among(members, input.saved_field()))
    });
    match residence.transpose() {
        Ok(residence) => thread::scope(|scope| {
            if let Some(residence) = &residence {
                frame::send(agent, &RunnerReport::Began, Some(residence.pulse_file()))?;
            }
            let obeyed = runner.obey(agent, residence.as_ref(), scope);
            residence.iter().for_each(Residence::dismiss);
            obeyed
        }),
        Err(error) => runner.fail(error),
    }
}

impl<'a> Runner<'a> {
    /// Until the agent hangs up.
    fn obey<'scope>(
        &'scope self,
        orders: &UnixStream,
        residence: Option<&'scope Residence<'a>>,
        scope: &'scope thread::Scope<'scope, '_>,
    ) -> Result<()> {
        while let Ok((order, file)) = frame::receive(orders) {
            match (order, residence) {
                (Order::Load { edition, settings, room }, _) => {
                    match self.load(residence, edition, &Package::read(orders)?, &settings, room) {
                        Err(error) if error.is::<Spoiled>() => self.fail(error)?,
                        loaded => self.tell(
                            &RunnerReport::Loaded(edition, loaded.map_err(Into::into)),
                            None,
                        )?,
                    }
                }
                (_, None) => break,
                (Order::Withdraw, Some(residence)) => residence.withdraw_offer(),
                (Order::Ballot(number), Some(residence)) => residence.want_ballot(number),
                (Order::Output(number), Some(residence)) => {
                    residence.want_output(number, Wanted::default())
                }
                (Order::Capture(number, wanted), Some(residence)) => {
                    residence.want_output(number, wanted)
                }
                (Order::Enter { attachment, may_found, fallback }, Some(residence)) => {
                    if let Some(snapshot) = fallback {
                        residence.fall_back_to(snapshot);
                    }
                    meshd_base::threads::spawn_in(scope, move || {
                        self.run(residence, attachment, may_found, file)
                            .or_else(|error| self.fail(error))
                    })?;
                }
            }
        }
        Ok(())
    }

    fn load(
        &self,
        residence: Option<&Residence<'_>>,
        edition: u64,
        package: &Package,
        settings: &Settings,
        room: Option<Room>,
    ) -> Result<Planned> {
        let code = Program::load(package)?;
        ensure!(
            !code.is_cuda_only() || self.brief.placement.backend == Backend::Cuda,
            Failure::Unfit
        );
        let refuse = |why: &str| Failure::Refused(format!("{} {why}", package.name));
        ensure!(
            !(code.is_of_first_release()
                && (self.brief.options.checks || self.brief.options.record.is_some())),
            refuse("was built by a release that has no --check or --record: build it again")
        );
        let plan = Plan::new(code, self.input.inputs(), &self.brief.ports, settings)
            .map_err(|error| Failure::Refused(format!("{error:#}")))?;
        let saved = self.input.saved_state();
        // A later version may do without a port or an input, and has its room checked instead.
        if room.is_none() {
            if let [port, ..] = &plan.unasked_ports[..] {
                bail!(refuse(&format!("has no port called {port}: leave that --port out")));
            } else if let Some(name) = plan.unused_input.as_ref().filter(|_| saved.is_none()) {
                bail!(refuse(&format!("asks for no input called {name}: leave that --input out")));
            }
            ensure!(
                // A field that is saved before its first step has no state yet.
                saved.is_none_or(|it| it.len() == plan.state_len
                    || Progress::of(it).state_bytes == 0 && Progress::of(it).steps == 0),
                refuse(
                    "has a state of another size than the saved one: keep its code and settings"
                )
            );
        }
        let field = plan.field.as_ref().map(|field| (field.layout.clone(), field.halo));
        if let (None, Some(_)) = (room, saved) {
            let saved = self.brief.options.saved_field.as_ref().map(|(layout, _)| layout);
            ensure!(
                saved == field.as_ref().map(|(layout, _)| layout),
                refuse("has another field than the saved one: keep its code and settings")
            );
        }
        let planned = Planned { field, room: plan.room(), settings: plan.settings.clone() };
        room.map_or(Ok(()), |room| room.check_holds(planned.room))?;
        residence.map_or(Ok(()), |residence| residence.offer(edition, plan.into()))?;
        Ok(planned)
    }

    fn run(
        &self,
        residence: &Residence<'_>,
        attachment: Attachment,
        may_found: bool,
        saved: Option<OwnedFd>,
    ) -> Result<()> {
        let Placement { backend, tuning, .. } = self.brief.placement;
        if tuning.locks_memory {
            process::lock_memory()?;
        }
        // It is this thread that wakes the daemon for a GPU.
        if let (Backend::Cuda, Some(priority)) = (backend, tuning.priority) {
            process::set_priority(priority)?;
        }
        let (daemon, group) = (Daemon { dir: self.brief.dir.clone() }, attachment.group.clone());
        let (client, mut finished_elsewhere) = (daemon.attach(attachment)?, None);
        if let Some(saved) = saved {
            backend::saved::restore(&client, saved)?;
        } else if let Some(state) = self.input.saved_state().filter(|_| may_found) {
            residence.resume(&client, state);
        }
        if self.brief.records {
            self.hand_over(&RunnerReport::Recording, &residence.record(&client)?);
        }
        if self.brief.options.checks {
            residence.check_every_step();
        }
        let tell_output = |number, Outcome { output, steps, digest, field }| {
            self.tell(
                &RunnerReport::Output { number, steps, shape: Shape::of(&output), digest, field },
                Some(&output),
            )
        };
        // If the agent has gone, the thread that takes its orders dismisses us.
        let end = residence.run(&client, may_found, |news| match news {
            News::Pulse(pulse) => drop(self.tell(&RunnerReport::Pulse(pulse), None)),
            News::Output(number, outcome) => drop(tell_output(Some(number), outcome)),
            News::Saved(edition, state) => self.hand_over(&RunnerReport::Saved(edition), &state),
            News::State(state) => self.hand_over(&RunnerReport::State, &state),
            News::Piece(piece, file) => self.hand_over(&RunnerReport::Piece(piece), &file),
            News::PiecesKept(pieces) => drop(self.tell(&RunnerReport::PiecesKept(pieces), None)),
            News::Note(line) => drop(self.tell(&RunnerReport::Note(line), None)),
            News::Reshared => self.input.forget_pages(),
            // The group may be empty because it has finished, and our steps would then differ.
            News::Resuming => {
                finished_elsewhere = final_output(&daemon, &group);
                finished_elsewhere.iter().for_each(|_| residence.dismiss());
            }
        });
        // The others must not wait for us while the output is on its way.
        drop(client);
        match end? {
            End::Finished(outcome) => tell_output(None, outcome),
            End::Stale => self.tell(&RunnerReport::Stale, None),
            End::Orphaned => self.tell(&RunnerReport::Orphaned, None),
            End::Dismissed => {
                finished_elsewhere.map_or(Ok(()), |outcome| tell_output(None, outcome))
            }
        }
    }

    fn tell(&self, word: &RunnerReport, values: Option<&Table>) -> Result<()> {
        let agent = self.agent.lock().expect("nobody panics");
        frame::write(*agent, word)?;
        Ok(values.map_or(Ok(()), |table| write_values(*agent, table))?)
    }

    fn hand_over(&self, report: &RunnerReport, file: &OwnedFd) {
        let _ = frame::send(*self.agent.lock().expect("nobody panics"), report, Some(file));
    }

    fn fail(&self, error: anyhow::Error) -> Result<()> {
        let is_spoiled = error.is::<Spoiled>();
        let told = self.tell(&RunnerReport::Failed(error.into()), None);
        if is_spoiled {
            self.tee.iter().for_each(|tee| tee.pass_on());
            process::vanish();
        }
        told
    }
}
