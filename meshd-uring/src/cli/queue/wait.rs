//! Waiting for a batch: its progress, and then its failures.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use meshd_base::remedy;
use meshd_base::user_text::{excerpt, plural, printable};
use meshd_client::control::Daemons;
use meshd_client::control::call::Cause;
use meshd_client::control::protocol::GetStatus;

use super::{BatchId, Unreachable, Visit};
use crate::cli::note;
use crate::exec::{ErrorTail, Stream};
use crate::queue::requests::{BatchListing, GetOutput, ListTasks, TaskListing, Wait};

/// Between two lines of progress, where there is no terminal.
const LOG_PERIOD: Duration = Duration::from_secs(5);
const RETRY_PERIOD: Duration = Duration::from_millis(200);
const LONGEST_TROUBLE: Duration = Duration::from_secs(15);
/// For a batch that only a limit holds up, in a private fleet. Nobody can raise the limits of that.
const LONGEST_AT_LIMIT: Duration = Duration::from_secs(5);
const FAILURES_SHOWN: usize = 10;

struct Progress {
    id: BatchId,
    bar: ProgressBar,
    /// When we first looked, and how many had ended by then.
    start: Option<(Instant, u32)>,
    logged_at: Instant,
    /// When the queue last answered.
    looked_at: Option<Instant>,
    said: String,
    /// Why the record had no leader at that look.
    staleness: Option<String>,
    /// The limit that has kept every task from running, and since when.
    at_limit: Option<(String, Instant)>,
}

impl Progress {
    fn say(&mut self, news: String) {
        if news != self.said {
            self.bar.suspend(|| note(&format!("batch {}: {news}", self.id)));
            self.said = news;
        }
    }

    fn show(&mut self, batch: &BatchListing) {
        let (ended, now) = (batch.succeeded + batch.failed, Instant::now());
        self.looked_at = Some(now);
        let (began, before) = *self.start.get_or_insert((now, ended));
        let mut text = format!(
            "{ended} of {}, {} running, {} failed",
            batch.tasks, batch.running, batch.failed
        );
        let rate = f64::from(ended.saturating_sub(before)) / (now - began).as_secs_f64();
        if let Ok(left) =
            Duration::try_from_secs_f64((f64::from(batch.tasks - ended) / rate).ceil())
        {
            let (rate, unit) = if rate < 0.1 { (3600.0 * rate, "h") } else { (rate, "s") };
            text += &format!(", {rate:.1}/{unit}, {} left", humantime::format_duration(left));
        }
        self.bar.set_length(batch.tasks.into());
        self.bar.set_position(ended.into());
        self.bar.set_message(printable(&text));
        if let Some(why) = batch.why.as_ref().filter(|_| !batch.state.is_over()) {
            self.say(why.clone());
        } else if self.bar.is_hidden()
            && now - self.logged_at >= LOG_PERIOD
            && !batch.state.is_over()
        {
            self.logged_at = now;
            self.say(text);
        }
    }

    fn follow(&mut self, daemons: &Daemons) -> Result<BatchListing> {
        let mut visit = Visit::about(daemons, self.id, &Wait(self.id.number))?;
        self.staleness = visit.staleness().map(String::from);
        loop {
            // The queue speaks only when the batch changes.
            let timeout = self.at_limit.as_ref().map(|_| LONGEST_AT_LIMIT);
            visit.stream.get_ref().set_read_timeout(timeout)?;
            let reply = visit.reply();
            if let (Ok(Some(batch)), true) = (&reply, daemons.is_private()) {
                self.look_for_limit(batch);
            }
            if let Some((why, since)) = &self.at_limit
                && since.elapsed() >= LONGEST_AT_LIMIT
            {
                bail!("batch {}: {why}", self.id);
            }
            let batch = reply?
                .context("the queue said nothing of the batch's end; run one release of mesh")?;
            self.show(&batch);
            if batch.state.is_over() {
                return Ok(batch);
            }
        }
    }

    fn look_for_limit(&mut self, batch: &BatchListing) {
        // A stale listing may show tasks as running that have long ended.
        let why = self.staleness.clone().or(batch.why.clone().filter(|_| batch.running == 0));
        let why = why.filter(|why| !batch.state.is_over() && remedy::tells_of_a_limit(why));
        let since = self.at_limit.take().map_or_else(Instant::now, |(_, since)| since);
        self.at_limit = why.map(|why| (why, since));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

pub(super) fn main(daemons: &Daemons, id: BatchId) -> Result<()> {
    // Only a daemon that has answered once is waited for: any other may be a wrong --dir.
    daemons.status()?;
    let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template("{bar:20} {msg}")?);
    let mut progress = Progress {
        id,
        bar,
        start: None,
        logged_at: Instant::now(),
        looked_at: None,
        said: String::new(),
        staleness: None,
        at_limit: None,
    };
    let mut failing_since = None;
    let batch = loop {
        let looked_at = progress.looked_at;
        let error = match progress.follow(daemons) {
            Err(error) if error.is::<Unreachable>() && daemons.may_return(id.origin()) => error,
            batch => break batch?,
        };
        // An absent member may take any time to return. One that is up has some other trouble.
        let is_up = match daemons.status() {
            Ok(status) => status.members.get(id.member).is_none_or(|it| it.state == "up"),
            Err(_) => {
                // A daemon that is out of memory refuses each client, or hangs up if it is older.
                let daemon = daemons.nearest(id.origin());
                match daemon.call(&GetStatus).map_err(|error| error.cause) {
                    Err(Cause::Closed | Cause::Refused(_)) => daemon.is_alive(),
                    // Such as a limit of this process.
                    Err(Cause::Other) => true,
                    _ => false,
                }
            }
        };
        let is_stuck = is_up && looked_at == progress.looked_at;
        failing_since = is_stuck.then(|| failing_since.unwrap_or_else(Instant::now));
        if failing_since.is_some_and(|since| since.elapsed() >= LONGEST_TROUBLE) {
            return Err(error);
        }
        let news = progress.staleness.take().map(|why| format!("it waits, since {why}"));
        progress.say(news.unwrap_or_else(|| "it goes on when its queue's server is back".into()));
        std::thread::sleep(RETRY_PERIOD);
    };
    drop(progress);
    if batch.succeeded == batch.tasks {
        note(&format!("batch {id}: {} succeeded", plural(batch.tasks, "task")));
        return Ok(());
    } else if let Some(why) = &batch.why {
        bail!("batch {id} failed: {why}; mend that, then `mesh queue retry {id}`");
    }
    let failures =
        Visit::about(daemons, id, &ListTasks { batch: id.number, only_failed: true })?.items();
    for failure in failures.take(FAILURES_SHOWN.min(batch.failed as usize)) {
        note(&describe(daemons, id, &failure?)?);
    }
    let cancelled = if batch.cancelled > 0 {
        format!(", and {} were cancelled", batch.cancelled)
    } else {
        String::new()
    };
    bail!(
        "{} of {} failed{cancelled}; see `mesh queue list {id} --failed`, then `mesh queue retry {id}`",
        batch.failed,
        plural(batch.tasks, "task")
    )
}

fn describe(daemons: &Daemons, id: BatchId, task: &TaskListing) -> Result<String> {
    let mut visit = Visit::about(
        daemons,
        id,
        &GetOutput { batch: id.number, task: Some(task.task), follows: false },
    )?;
    let mut error_tail = ErrorTail::default();
    while let Some((piece, bytes)) = visit.piece()? {
        if piece.stream == Stream::Err {
            error_tail.add(&bytes);
        }
    }
    let input = if task.input == task.task.to_string() {
        String::new()
    } else {
        format!(" ({})", excerpt(&task.input))
    };
    let cause = task
        .cause
        .clone()
        .unwrap_or_else(|| format!("exit code {}", task.exit_code.unwrap_or_default()));
    let said = error_tail.lines().pop().map(|line| format!(": {line}")).unwrap_or_default();
    Ok(format!(
        "task {}{input} on member {}: {cause}{said}",
        task.task,
        task.member.unwrap_or_default()
    ))
}
