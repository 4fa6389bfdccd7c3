//! The processes of the ranks on this member.

use std::collections::{HashMap, VecDeque};
use std::ffi::CString;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mesh_core::job::{Attribute, Process};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::LocalJob;
use super::input::Input;
use super::pmi1::Pmi1;
use super::variables::{MPI_RANK_VARIABLES, starts_a_launcher};
use crate::exec::oom::OomScore;
use crate::exec::{self, Environment, Executor, Invocation, Start, process_tree};
use crate::jobs::protocol::Restart;

pub(super) struct Living {
    pub process: Process,
    /// The coordinator's stop found it alive.
    pub is_doomed: bool,
}

/// What the ranks of one program have in common.
struct Program {
    file: CString,
    arguments: Vec<Vec<u8>>,
    directory: PathBuf,
    is_launcher: bool,
}

pub(super) struct Ranks<'a> {
    job: &'a LocalJob<'a>,
    pending: VecDeque<(Process, Option<Restart>)>,
    /// In a job that restarts ranks, those that have failed, each with its process group. The coordinator
    /// answers for each in this order.
    failed: VecDeque<(Process, Pid, Option<Restart>)>,
    pub pids: Vec<i32>,
    /// The process groups of those that the coordinator's stop found alive.
    pub groups: Vec<Pid>,
    pub living: HashMap<Pid, Living>,
    programs: HashMap<u32, Program>,
    environment: Environment,
    oom_score: OomScore,
    /// The input of those that get none.
    nothing: File,
}

impl LocalJob<'_> {
    pub(super) fn directory(&self, process: Process) -> Result<PathBuf> {
        exec::directory(self.launch.root.as_deref(), self.attributes.clone().of(process))
    }
}

impl<'a> Ranks<'a> {
    pub(super) fn new(job: &'a LocalJob<'a>) -> Result<Self> {
        let (pending, failed, pids, groups, living, programs, environment) = Default::default();
        let oom_score = OomScore::above_ours();
        let nothing = File::open("/dev/null")
            .context("raise the daemon's hard `ulimit -n`, for a rank's input")?;
        Ok(Self {
            job,
            pending,
            failed,
            pids,
            groups,
            living,
            programs,
            environment,
            oom_score,
            nothing,
        })
    }

    /// Finds every program, so that none starts unless all can.
    pub(super) fn prepare(&mut self, environment: Environment) -> Result<()> {
        let job = self.job;
        self.environment = environment;
        self.environment.merge_changes();
        let with_restart = |process: Process| match &job.launch.replaces {
            None => Some((process, None)),
            Some((_, restarts)) => {
                Some((process, Some(*restarts.iter().find(|it| it.rank == process.name.rank.0)?)))
            }
        };
        self.pending = job.namespace.on(job.node).filter_map(with_restart).collect();
        for &(process, _) in &self.pending {
            if self.programs.contains_key(&process.app.index) {
                continue;
            }
            let words = job.attributes.clone().of(process).filter_map(|it| match it {
                Attribute::Argument(word) => Some(exec::fill_in(word, |it| job.placeholder(it))),
                _ => None,
            });
            let (arguments, directory) = (words.collect::<Vec<_>>(), job.directory(process)?);
            let name = arguments.first().context("the job has no command")?;
            let file = exec::find_program(
                name,
                &self.environment_of(process, &directory, false),
                &directory,
            )?;
            let is_launcher = starts_a_launcher(&arguments);
            self.programs
                .insert(process.app.index, Program { file, arguments, directory, is_launcher });
        }
        Ok(())
    }

    fn environment_of(&self, process: Process, directory: &Path, is_launcher: bool) -> Environment {
        let mut environment = self.environment.clone();
        environment.set_path("PWD", directory);
        self.job.describe_rank(process, &mut environment);
        if is_launcher {
            environment.remove(&MPI_RANK_VARIABLES);
        }
        environment.edit(self.job.attributes.clone().of(process));
        environment
    }

    pub(super) fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub(super) fn start_next(
        &mut self,
        executor: &mut Executor<'_>,
        input: &mut Input,
        pmi1: &mut Pmi1<'_>,
    ) -> Result<()> {
        let Some((process, restart)) = self.pending.pop_front() else { return Ok(()) };
        let (rank, program) = (process.name.rank, &self.programs[&process.app.index]);
        let has = |attribute| self.job.attributes.clone().of(process).any(|it| it == attribute);
        let [output, errors] = executor.pipes.open(rank.0.into(), has(Attribute::Terminal))?;
        let pmi = pmi1.open(process)?;
        // What an earlier attempt read is gone, and the rest alone would mislead.
        let stdin =
            (has(Attribute::Input) && restart.is_none()).then(|| input.open(rank)).transpose();
        let stdin = stdin.context("raise the daemon's hard `ulimit -n`, for a rank's input")?;
        let Program { file, arguments, directory, is_launcher } = program;
        let mut environment = self.environment_of(process, directory, *is_launcher);
        if let Some(Restart { count, finished, .. }) = restart {
            environment.set("MESH_RANK_RESTART", count);
            environment.set("MESH_FINISHED_RANKS", finished);
        }
        let pid = executor.spawn(Start {
            invocation: &Invocation::new(file, arguments, &environment, directory)?,
            standard: [
                stdin.as_ref().map_or(self.nothing.as_fd(), AsFd::as_fd),
                output.as_fd(),
                errors.as_fd(),
            ],
            extra: Some(pmi.as_fd()),
            core: self.job.grant.cores.get(process.local_rank as usize).copied(),
            oom_score: Some(&self.oom_score),
        })?;
        self.pids.push(pid.as_raw());
        self.living.insert(pid, Living { process, is_doomed: false });
        Ok(())
    }

    /// Its place is kept until the coordinator has answered.
    pub(super) fn note_failure(&mut self, process: Process, leader: Pid) {
        self.failed.push_back((process, leader, None));
    }

    pub(super) fn take_answer(&mut self, answer: Option<Restart>) {
        let Some(at) = self.failed.iter().position(|(.., restart)| restart.is_none()) else {
            return;
        };
        if answer.is_none() {
            self.failed.remove(at);
        } else {
            self.failed[at].2 = answer;
            let _ = killpg(self.failed[at].1, Signal::SIGKILL);
        }
    }

    /// A rank starts again only once its last attempt's process group is gone.
    pub(super) fn release_restarts(&mut self) {
        let is_due = |(_, leader, restart): &mut (_, Pid, Option<_>)| {
            restart.is_some() && !process_tree::has_group(*leader)
        };
        while let Some((process, _, restart)) = self.failed.pop_front_if(is_due) {
            self.pending.push_back((process, restart));
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        !self.failed.is_empty()
    }

    pub(super) fn signal(&self, signal: i32) {
        self.living.keys().for_each(|&pid| _ = process_tree::send(pid, signal));
    }

    /// No more start, and the end of those that live is from now on the coordinator's doing.
    pub(super) fn doom(&mut self) {
        self.pending.clear();
        self.failed.clear();
        self.groups.extend(self.living.keys());
        for (&pid, rank) in &mut self.living {
            rank.is_doomed = rank.is_doomed || !process_tree::is_exiting(pid);
        }
    }
}
