//! `mesh queue list`.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result, ensure};
use meshd_base::user_text::{excerpt, printable};
use meshd_client::control::{Daemons, each};

use super::{BatchId, Unreachable, Visit, word};
use crate::cli::fleet::note_absent;
use crate::cli::{NO_STDOUT, print, status, warn};
use crate::queue::requests::{BatchListing, ListBatches, ListTasks, TaskListing};
use crate::queue::visit::keeps_own_queue;
use crate::supervise::CALL_TIMEOUT;

pub(super) fn batches(daemons: &Daemons, json: bool) -> Result<()> {
    let (batches, mut failures) = survey(daemons, true)?;
    let refusal =
        failures.iter().position(|it| !it.is::<Unreachable>()).map(|at| failures.remove(at));
    warn(failures.iter().map(|error| format!("{error:#}")));
    print(&if json { serde_json::to_string_pretty(&batches)? } else { table(&batches) })?;
    refusal.map_or(Ok(()), Err)
}

/// By its id, or by its name: the one that has not ended, or else the latest.
pub(in crate::cli) fn look_up(daemons: &Daemons, name: &str) -> Result<Option<BatchListing>> {
    let (mut batches, failures) = survey(daemons, false)?;
    warn(failures.iter().map(|error| format!("{error:#}")));
    batches.retain(|it| it.id == name.trim() || it.name.as_deref() == Some(name));
    let open: Vec<_> = batches.iter().filter(|it| !it.state.is_over()).map(|it| &*it.id).collect();
    ensure!(
        open.len() < 2,
        "{} batches are called {}; give one of {}",
        open.len(),
        excerpt(name),
        open.join(", ")
    );
    batches.sort_by_key(|it| !it.state.is_over());
    Ok(batches.pop())
}

/// Those with work left. It fails unless every queue of a present member answers.
pub(in crate::cli) fn open_batches(daemons: &Daemons) -> Result<Vec<BatchListing>> {
    let (mut batches, mut failures) = survey(daemons, false)?;
    batches.retain(|it| !it.state.is_over());
    failures.pop().map_or(Ok(batches), Err)
}

/// The oldest first, with the failure of each queue that gave no list.
fn survey(
    daemons: &Daemons,
    names_absent: bool,
) -> Result<(Vec<BatchListing>, Vec<anyhow::Error>)> {
    let mut status = daemons.status()?;
    let (mut batches, mut failures) = (Vec::new(), Vec::new());
    if let Some(visit) = Visit::all(daemons, &ListBatches { only_open: false })? {
        batches = visit.warning().items().collect::<Result<_>>()?;
        let all = status.clone();
        status.members.retain(|it| it.sms > 0 && keeps_own_queue(&all, it.member()));
    }
    if names_absent {
        note_absent(&status, "batches");
    }
    let members = status.members.iter().filter(|it| status.is_present(it));
    let queues = each(members, |member| -> Result<Vec<BatchListing>> {
        let Some(visit) =
            Visit::begin(daemons, member.member(), &ListBatches { only_open: false })?
        else {
            return Ok(vec![]);
        };
        visit.stream.get_ref().set_read_timeout(Some(CALL_TIMEOUT))?;
        visit.items().collect::<Result<_>>().with_context(|| member.label())
    });
    for queue in queues {
        match queue {
            Ok(queue) => batches.extend(queue),
            Err(error) => failures.push(error),
        }
    }
    batches.sort_by(|a, b| a.submitted.cmp(&b.submitted));
    Ok((batches, failures))
}

fn table(batches: &[BatchListing]) -> String {
    let row = |it: &BatchListing| {
        let [priority, tasks, running, succeeded, failed] = [
            it.priority.into(),
            it.tasks.into(),
            it.running.into(),
            it.succeeded.into(),
            it.failed.into(),
        ]
        .map(|it: i64| it.to_string());
        let command = it.command.join(" ");
        let command = command[..command.floor_char_boundary(60)].into();
        [
            it.name.as_ref().map_or(it.id.clone(), |name| format!("{} ({name})", it.id)),
            it.app.clone(),
            word(it.state),
            priority,
            tasks,
            running,
            succeeded,
            failed,
            command,
        ]
    };
    let head =
        ["batch", "app", "state", "priority", "tasks", "running", "succeeded", "failed", "command"];
    let whys = batches.iter().filter_map(|it| {
        let verb = if it.state.is_over() { "failed" } else { "waits" };
        Some(printable(&format!("{} {verb}: {}", it.id, it.why.as_ref()?)))
    });
    [status::table(head, batches.iter().map(row))]
        .into_iter()
        .chain(whys)
        .collect::<Vec<_>>()
        .join("\n")
}

/// A line at a time, since there may be millions.
pub(super) fn tasks(daemons: &Daemons, id: BatchId, only_failed: bool, json: bool) -> Result<()> {
    let mut tasks =
        Visit::about(daemons, id, &ListTasks { batch: id.number, only_failed })?.warning().items();
    let (first, mut to) = (tasks.next().transpose()?, BufWriter::new(io::stdout().lock()));
    let line = |[task, state, attempts, member, exit, seconds, input]: [String; 7]| {
        printable(&format!(
            "{task:<8}  {state:<9}  {attempts:<8}  {member:<6}  {exit:<4}  {seconds:<9}  {input}"
        ))
    };
    let head =
        ["task", "state", "attempts", "member", "exit", "seconds", "input"].map(String::from);
    write!(to, "{}", if json { "[".into() } else { line(head) }).context(NO_STDOUT)?;
    for (index, task) in first.map(Ok).into_iter().chain(tasks).enumerate() {
        let task = task?;
        let text = if json { serde_json::to_string(&task)? } else { line(row(task)) };
        write!(to, "{}\n{text}", if json && index > 0 { "," } else { "" }).context(NO_STDOUT)?;
    }
    writeln!(to, "{}", if json { "\n]" } else { "" }).and_then(|()| to.flush()).context(NO_STDOUT)
}

fn row(task: TaskListing) -> [String; 7] {
    [
        task.task.to_string(),
        word(task.state),
        task.attempts.to_string(),
        task.member.map(|it| it.to_string()).unwrap_or_default(),
        task.exit_code.map(|it| it.to_string()).unwrap_or_default(),
        task.duration_s.map(|it| format!("{it:.3}")).unwrap_or_default(),
        task.input + &task.cause.map(|cause| format!("  ({cause})")).unwrap_or_default(),
    ]
}
