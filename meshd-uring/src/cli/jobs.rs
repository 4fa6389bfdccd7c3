//! `mesh jobs`, `logs`, `wait`, `kill` and `drain`. A member's helper knows the jobs that were launched there,
//! and those in the fleet's record.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mesh_core::job::{Exit, JobState};
use mesh_core::{Capabilities, MemberId};
use meshd_base::hosts;
use meshd_base::user_text::{excerpt, printable};
use meshd_client::control::call::{self, Call};
use meshd_client::control::{Daemons, MemberStatus, each};
use nix::sys::signal::Signal;

use super::fleet::{Target, note_absent};
use super::queue::{self, BatchId};
use super::{NO_STDOUT, end_with, note, print, status, wrong_call};
use crate::after::{Prerequisite, Source};
use crate::exec::Stream;
use crate::jobs::ENDINGS;
use crate::jobs::logs::{self, Lines, Selection};
use crate::jobs::record::{RankRecord, Record, Summary};
use crate::jobs::requests::{Drain, Forget, JobList, Kill, List, ListOwn, Logs, SendSignal, Show};
use crate::jobs::steward::client as steward;
use crate::supervise::CALL_TIMEOUT;

/// Between two looks at a job that is waited for, doubling.
const WAIT_PAUSES: std::ops::Range<Duration> =
    Duration::from_millis(10)..Duration::from_millis(500);

/// A call that reaches the record may have to wait for a leader.
const ELECTION_TIME: Duration = Duration::from_secs(30);

/// With a member that can be asked about it.
type Job = (MemberId, Summary);

struct Survey {
    /// The oldest first.
    jobs: Vec<Job>,
    drained: Vec<String>,
    /// Every member has answered.
    is_whole: bool,
}

fn survey(daemons: &Daemons) -> Result<Survey> {
    let status = daemons.status()?;
    let members: Vec<_> = status.members.iter().filter(|it| status.is_present(it)).collect();
    let surveys = each(members.iter(), |member| -> Result<JobList> {
        let helper = daemons.open(member.member())?;
        // Ours asks the record, unless it cannot.
        match member.id != status.id
            && [*member, &status.members[status.id]].iter().all(|it| it.has(Capabilities::RECORD))
        {
            true => Ok(ListOwn.call_within(CALL_TIMEOUT, &helper)?),
            false => Ok(List.call_within(ELECTION_TIME, &helper)?),
        }
    });
    let is_whole =
        surveys.iter().flatten().filter(|it| it.warning.is_none()).count() == status.members.len();
    let (mut jobs, mut drained) = (Vec::new(), Vec::new());
    for (member, survey) in members.into_iter().zip(surveys) {
        match survey {
            Ok(survey) => {
                super::warn(survey.warning);
                jobs.extend(survey.jobs.into_iter().map(|job| (member.member(), job)));
                drained.extend(survey.is_drained.then(|| member.label()));
            }
            Err(error) => {
                note(&format!("mesh: the jobs of {} are left out: {error:#}", member.label()))
            }
        }
    }
    // Members that share a state directory all have the same records.
    jobs.sort_by_key(|(member, job)| (job.started.clone(), member.index() != job.member));
    let mut seen = HashSet::new();
    jobs.retain(|(_, job)| seen.insert(job.id.clone()));
    Ok(Survey { jobs, drained, is_whole })
}

/// By its id, or by its name: the one that has not ended, or else the latest.
fn find(daemons: &Daemons, name: &str) -> Result<Job> {
    let mut jobs = survey(daemons)?.jobs;
    let is_id = jobs.iter().any(|(_, job)| job.id == name);
    jobs.retain(|(_, job)| if is_id { job.id == name } else { job.name == name });
    let living: Vec<_> = jobs.iter().filter(|(_, job)| !job.is_over()).collect();
    let ids: Vec<_> = living.iter().map(|(_, job)| job.id.as_str()).collect();
    ensure!(
        ids.len() < 2,
        "{} jobs are called {}; give one of {}",
        ids.len(),
        excerpt(name),
        ids.join(", ")
    );
    let found = living.first().copied().or(jobs.last()).cloned();
    found.with_context(|| format!("no job in reach is called {}; see `mesh jobs`", excerpt(name)))
}

/// The job or the batch that has this id or name.
pub(super) fn find_work(daemons: &Daemons, name: &str) -> Result<Prerequisite> {
    let batch = queue::list::look_up(daemons, name)?;
    match (batch, name.parse::<BatchId>().is_err().then(|| find(daemons, name))) {
        (Some(batch), Some(Ok((_, job)))) => {
            bail!(
                "both job {} and batch {} are called {}; give the id",
                job.id,
                batch.id,
                excerpt(name)
            )
        }
        (Some(batch), _) => Ok(Prerequisite {
            most_cuts: if batch.kept.is_empty() { 0 } else { batch.tasks as usize },
            source: Source::Queue(batch.member),
            id: batch.id,
        }),
        (None, Some(job)) => job.map(|(member, job)| Prerequisite {
            most_cuts: usize::from(!job.kept.is_empty()),
            source: Source::Jobs((!job.in_record).then_some(member.index())),
            id: job.id,
        }),
        (None, None) => bail!("there is no batch {name}; see `mesh queue list`"),
    }
}

/// What the owners of its cuts start with. Those may outlast its record, so any word in the shape of an id passes.
pub(super) fn find_owners(daemons: &Daemons, name: &str) -> Result<String> {
    name.parse::<BatchId>()
        .map(|batch| format!("{batch}/"))
        .or_else(|_| find_work(daemons, name).map(|it| it.owners()))
        .or_else(|error| crate::jobs::is_id(name).then(|| name.into()).ok_or(error))
}

pub(super) fn id_of(daemons: &Daemons, name: &str) -> Result<String> {
    find(daemons, name).map(|(_, job)| job.id)
}

/// The jobs by their ids, and whether those are all that there are.
pub(super) fn states(daemons: &Daemons) -> Result<(HashMap<String, Summary>, bool)> {
    let Survey { jobs, is_whole, .. } = survey(daemons)?;
    Ok((jobs.into_iter().map(|(_, job)| (job.id.clone(), job)).collect(), is_whole))
}

pub(super) fn show(target: &Target, job: Option<&str>, json: bool) -> Result<()> {
    let fleet = target.reach()?;
    let Some(name) = job else { return list(&fleet.daemons, json) };
    let (member, job) = find(&fleet.daemons, name)?;
    let record = Show(job.id).call(&fleet.daemons.open(member)?)?;
    if json {
        return print(&serde_json::to_string_pretty(&record)?);
    }
    let row = |it: &RankRecord| {
        let (pid, exit) = (it.pid.map(|it| it.to_string()), it.exit_code.map(|it| it.to_string()));
        [
            it.rank.to_string(),
            it.host.clone(),
            it.state.clone(),
            pid.unwrap_or_default(),
            exit.unwrap_or_default(),
        ]
    };
    let ranks =
        status::table(["rank", "host", "state", "pid", "exit"], record.ranks.iter().map(row));
    print(&format!("{}\n\n{ranks}", table([&record.summary].into_iter())))
}

fn list(daemons: &Daemons, json: bool) -> Result<()> {
    let Survey { jobs, drained, .. } = survey(daemons)?;
    note_absent(
        &daemons.status()?,
        if jobs.iter().any(|(_, job)| job.in_record) { "foreground jobs" } else { "jobs" },
    );
    let jobs: Vec<_> = jobs.into_iter().map(|(_, job)| job).collect();
    if json {
        return print(&serde_json::to_string_pretty(&jobs)?);
    }
    let drained = drained.iter().map(|label| printable(&format!("{label} is drained")));
    print(&[table(jobs.iter())].into_iter().chain(drained).collect::<Vec<_>>().join("\n"))
}

fn table<'a>(jobs: impl Iterator<Item = &'a Summary>) -> String {
    let row = |job: &Summary| {
        [
            job.id.clone(),
            job.name.clone(),
            job.state.clone(),
            job.exit_code.map(|code| code.to_string()).unwrap_or_default(),
            job.ranks(),
            job.hostlist.len().to_string(),
            job.started.get(..19).unwrap_or_default().to_owned() + "Z",
            job.newest_cut.as_deref().and_then(age).unwrap_or_default(),
            job.cause.clone().unwrap_or_default(),
        ]
    };
    status::table(
        ["job", "name", "state", "exit", "ranks", "nodes", "started", "cut", "cause"],
        jobs.map(row),
    )
}

fn age(time: &str) -> Option<String> {
    let seconds = humantime::parse_rfc3339(time).ok()?.elapsed().unwrap_or_default().as_secs();
    let age = humantime::format_duration(Duration::from_secs(seconds)).to_string();
    Some(format!("{} ago", age.split(' ').next()?))
}

pub(super) fn map(record: &Record) -> String {
    let row = |it: &RankRecord| {
        let [rank, member, local, app] =
            [it.rank as usize, it.member, it.local_rank as usize, it.app as usize]
                .map(|it| it.to_string());
        [rank, it.host.clone(), member, local, app, record.apps[it.app as usize].command.join(" ")]
    };
    status::table(
        ["rank", "host", "member", "local", "app", "command"],
        record.ranks.iter().map(row),
    )
}

/// The job as it is now.
fn fetch_record(daemons: &Daemons, (member, job): &Job) -> Result<Record> {
    let recorded = job
        .in_record
        .then(|| daemons.ask(|daemon| steward::ask(daemon, &steward::Show(job.id.clone()))));
    match recorded.transpose()?.flatten() {
        Some((record, _)) => Ok(record),
        None => Ok(Show(job.id.clone()).call_within(ELECTION_TIME, &daemons.open(*member)?)?),
    }
}

fn write_output(stream: Stream, bytes: &[u8]) -> Result<()> {
    match stream {
        Stream::Out => {
            io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()).context(NO_STDOUT)
        }
        Stream::Err => Ok(io::stderr().write_all(bytes)?),
    }
}

pub(super) fn logs(target: &Target, name: &str, selection: Selection) -> Result<()> {
    let fleet = target.reach()?;
    let (daemons, job) = (&fleet.daemons, find(&fleet.daemons, name)?);
    ensure!(
        job.1.detached,
        "the output of job {} went to its `mesh run`; give --detach to keep it",
        job.1.id
    );
    let refresh = || fetch_record(daemons, &job);
    let mut record = refresh()?;
    let most = record.summary.shrunk_from.unwrap_or(record.summary.size);
    if let Some(rank) = selection.rank.filter(|&rank| most > 0 && rank >= most) {
        return Err(wrong_call(format!(
            "job {} has no rank {rank}; give 0 to {}",
            job.1.id,
            most - 1
        )));
    } else if record.spoolers.is_some() {
        record =
            logs::merge(daemons, (record, &refresh), selection, &mut write_output, &mut |line| {
                super::warn([line])
            })?;
    } else {
        print_unspooled(daemons, &job, selection)?;
        record = refresh()?;
    }
    super::warn(record.summary.missing_output);
    Ok(())
}

/// The output that the first release has kept, which has no ranks and no times.
fn print_unspooled(daemons: &Daemons, (member, job): &Job, selection: Selection) -> Result<()> {
    let Selection { follows, rank, tail, timestamps } = selection;
    ensure!(
        rank.is_none() && !timestamps && !(follows && tail.is_some()),
        "the first release kept the output of job {}; leave out --rank, --timestamps, and --tail with --follow",
        job.id
    );
    let (helper, to) = (daemons.open(*member)?, &mut write_output);
    let mut lines = Lines::new(tail, to);
    Logs { job: job.id.clone(), follows }.send(&helper)?;
    for piece in call::items::<Logs, _>(&helper) {
        let (stream, len) = piece?;
        let mut bytes = vec![0; len];
        (&helper).read_exact(&mut bytes).context("the job's member has gone")?;
        lines.add(stream, &bytes)?;
    }
    lines.release()
}

/// Removes the output and the record of a job that has ended.
pub(super) fn forget(daemons: &Daemons, job: &Summary) -> Result<()> {
    let status = daemons.status()?;
    let members =
        status.members.iter().filter(|it| status.is_present(it) && it.has(Capabilities::ADOPTION));
    let forget = |member: &MemberStatus| -> Result<()> {
        Ok(Forget(job.id.clone()).call_within(CALL_TIMEOUT, &daemons.open(member.member())?)?)
    };
    each(members, forget).into_iter().collect::<Result<()>>()?;
    if job.in_record {
        daemons.ask(|daemon| steward::ask(daemon, &steward::Remove(job.id.clone())))?;
    }
    Ok(())
}

pub(super) fn wait(target: &Target, name: &str) -> Result<()> {
    let fleet = target.reach()?;
    let ((member, mut job), mut pause) = (find(&fleet.daemons, name)?, WAIT_PAUSES.start);
    let mut failing_since = None;
    while !job.is_over() {
        std::thread::sleep(pause);
        pause = WAIT_PAUSES.end.min(2 * pause);
        match fetch_record(&fleet.daemons, &(member, job.clone())) {
            Ok(record) => (job, failing_since) = (record.summary, None),
            // The job outlasts a restart of its member's daemon.
            Err(_) if failing_since.get_or_insert_with(Instant::now).elapsed() < CALL_TIMEOUT => {}
            Err(error) => {
                return Err(error.context(format!("cannot ask member {member} for job {}", job.id)));
            }
        }
    }
    job.cause.iter().for_each(|cause| note(&format!("mesh: job {} ended: {cause}", job.id)));
    end_with(Exit::Code(job.exit_code.unwrap_or(1)))
}

/// By its number, or by its name in any case and with or without `SIG`.
pub(super) fn signal(text: &str) -> Result<Signal> {
    let name = text.to_ascii_uppercase();
    let by_name = |_| format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name)).parse();
    let signal = text.parse::<i32>().map_or_else(by_name, Signal::try_from);
    signal.ok().context("give a signal such as USR1 or KILL")
}

pub(super) fn kill(target: &Target, name: &str, signal: Option<Signal>) -> Result<()> {
    let fleet = target.reach()?;
    let (member, job) = find(&fleet.daemons, name)?;
    if let Some(signal) = signal.filter(|it| !ENDINGS.contains(it)) {
        ensure!(
            job.state == JobState::Running.name(),
            "only a running job takes {signal}, and the state of job {} is {}",
            job.id,
            job.state
        );
    } else if job.is_over() {
        note(&format!("mesh: job {} had ended already", job.id));
        return Ok(());
    }
    let helper = fleet.daemons.open(member)?;
    match signal {
        None | Some(Signal::SIGTERM) => Kill(job.id).call(&helper)?,
        Some(signal) => {
            let holder = &fleet.daemons.status()?.members[member.index()];
            ensure!(
                holder.has(Capabilities::SIGNALS),
                "{} is too old for --signal; upgrade it, or leave that out",
                holder.label()
            );
            SendSignal { job: job.id, number: signal as u8 }.call(&helper)?
        }
    }
    Ok(())
}

pub(super) fn drain(target: &Target, list: &str, undoes: bool) -> Result<()> {
    let (hosts, fleet) = (hosts::parse_list(list).map_err(wrong_call)?, target.reach()?);
    let status = fleet.daemons.status()?;
    let members = hosts
        .iter()
        .map(|host| status.named(host))
        .collect::<Result<Vec<_>>>()
        .map_err(wrong_call)?;
    for member in members.into_iter().flatten() {
        let label = member.label();
        if !status.is_present(member) {
            bail!("{label} is absent, and keeps that mark itself; start it first");
        }
        let helper = fleet.daemons.open(member.member()).with_context(|| label.clone())?;
        let running = Drain(!undoes).call(&helper).with_context(|| label.clone())?;
        note(&match undoes {
            true => format!("{label} takes work again"),
            false => {
                format!("{label} takes no new work, and has {running} ranks and tasks to finish")
            }
        });
    }
    Ok(())
}
