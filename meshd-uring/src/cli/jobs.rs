//! `mesh jobs`, `logs`, `wait`, `kill` and `drain`. A job's record is on the member that it was launched from.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mesh_core::job::{Exit, JobState};
use mesh_core::{Capabilities, MemberId};
use meshd_base::hosts;
use meshd_base::user_text::{excerpt, printable};
use meshd_client::control::call::{self, Call};
use meshd_client::control::{Daemons, each};
use nix::sys::signal::Signal;

use super::fleet::{Target, note_absent};
use super::{NO_STDOUT, end_with, note, print, status, wrong_call};
use crate::exec::Stream;
use crate::jobs::ENDINGS;
use crate::jobs::record::{RankRecord, Record, Summary};
use crate::jobs::requests::{Drain, JobList, Kill, List, Logs, SendSignal, Show};
use crate::supervise::CALL_TIMEOUT;

/// Between two looks at a job that is waited for, doubling.
const WAIT_PAUSES: std::ops::Range<Duration> =
    Duration::from_millis(10)..Duration::from_millis(500);

/// With the member that has its record.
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
        Ok(List.call_within(CALL_TIMEOUT, &daemons.open(member.member())?)?)
    });
    let is_whole = surveys.iter().flatten().count() == status.members.len();
    let (mut jobs, mut drained) = (Vec::new(), Vec::new());
    for (member, survey) in members.into_iter().zip(surveys) {
        match survey {
            Ok(survey) => {
                jobs.extend(survey.jobs.into_iter().map(|job| (member.member(), job)));
                drained.extend(survey.is_drained.then(|| member.label()));
            }
            Err(error) => {
                note(&format!("mesh: the jobs of {} are left out: {error:#}", member.label()))
            }
        }
    }
    // Members that share a state directory all have the same records.
    jobs.sort_by_key(|(member, job)| {
        (job.started.clone(), job.id.clone(), member.index() != job.member)
    });
    jobs.dedup_by(|(_, later), (_, job)| later.id == job.id);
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

/// What a job has kept may outlast its record, so any word in the shape of an id passes.
pub(super) fn id_of(daemons: &Daemons, name: &str) -> Result<String> {
    let is_id = name.len() == 8 && name.bytes().all(|it| it.is_ascii_hexdigit());
    find(daemons, name)
        .map(|(_, job)| job.id)
        .or_else(|error| if is_id { Ok(name.into()) } else { Err(error) })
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
    note_absent(&daemons.status()?, "jobs");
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

pub(super) fn logs(target: &Target, name: &str, follows: bool) -> Result<()> {
    let fleet = target.reach()?;
    let (member, job) = find(&fleet.daemons, name)?;
    ensure!(
        job.detached,
        "the output of job {} went to its `mesh run`; give --detach to keep it",
        job.id
    );
    let helper = fleet.daemons.open(member)?;
    Logs { job: job.id.clone(), follows }.send(&helper)?;
    for piece in call::items::<Logs, _>(&helper) {
        let (stream, len) = piece?;
        let mut bytes = vec![0; len];
        (&helper).read_exact(&mut bytes).context("the job's member has gone")?;
        match stream {
            Stream::Out => io::stdout()
                .write_all(&bytes)
                .and_then(|()| io::stdout().flush())
                .context(NO_STDOUT)?,
            Stream::Err => io::stderr().write_all(&bytes)?,
        }
    }
    let job = if follows { Show(job.id).call(&fleet.daemons.open(member)?)?.summary } else { job };
    super::warn(job.missing_output);
    Ok(())
}

pub(super) fn wait(target: &Target, name: &str) -> Result<()> {
    let fleet = target.reach()?;
    let ((member, mut job), mut pause) = (find(&fleet.daemons, name)?, WAIT_PAUSES.start);
    let mut failing_since = None;
    while !job.is_over() {
        std::thread::sleep(pause);
        pause = WAIT_PAUSES.end.min(2 * pause);
        let ask = || -> Result<_> {
            Ok(Show(job.id.clone()).call_within(CALL_TIMEOUT, &fleet.daemons.open(member)?)?)
        };
        match ask() {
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
