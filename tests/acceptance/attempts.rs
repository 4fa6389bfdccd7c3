//! A job and a batch whose processes find out for themselves whether an earlier attempt still runs.

use std::fs;
use std::process::Stdio;

use anyhow::{Result, ensure};
use mesh_rack::{Process, Rack, eventually, shell};

/// `$0` names what must run only once, and `$1` its attempt. Each process holds a lock on its attempt's
/// file for as long as it lives, and then looks for another attempt's that is held. One looks at a time,
/// since looking takes the lock for a moment.
pub const SCRIPT: &str = r#"exec 9>>$0.attempt-$1; flock --shared 9
for file in $0.attempt-*; do
    [ $file = $0.attempt-$1 ] || flock probing flock --nonblock $file true || echo $file and $1 >> overlaps
done
echo $0 on $MESH_MEMBER >> starts; exec sleep $2"#;

/// Short, so that a storm sees it run out.
const GRACE: &str = "--grace 1s";

pub struct Attempts {
    job: Process,
}

impl Attempts {
    /// Both are led from member 0.
    pub fn start(rack: &Rack) -> Result<Self> {
        fs::write(rack.path("script"), SCRIPT)?;
        let mut batch = rack.mesh(0, &format!("queue submit {GRACE} --array 1-100000 -- sh -c"));
        // Not by MESH_ATTEMPT, so that an attempt which the queue has forgotten is told apart too.
        batch.arg(r#"exec sh -c "$(cat script)" task-$MESH_TASK $$ 2"#);
        shell::read(batch.current_dir(rack.path("")))?;
        let this = Self { job: start_job(rack)? };
        eventually("both to start", || Ok(starts(rack).iter().all(|&it| it > 0).then_some(())))?;
        Ok(this)
    }

    /// Waits until a task starts on that member, which has started a rank too.
    pub fn await_both_on(rack: &Rack, id: usize) -> Result<()> {
        let count = |kind| {
            let (starts, end) = (fs::read_to_string(rack.path("starts")), format!(" on {id}"));
            let is_there = |line: &&str| line.starts_with(kind) && line.ends_with(&end);
            starts.unwrap_or_default().lines().filter(is_there).count()
        };
        let before = count("task");
        eventually("work there", || Ok((count("job") > 0 && count("task") > before).then_some(())))
    }

    /// Waits until new tasks start. A job ends with a daemon 0 that is stopped, and is then replaced.
    pub fn carry_on(&mut self, rack: &Rack) -> Result<()> {
        let [_, before] = starts(rack);
        eventually("another task", || Ok((starts(rack)[1] > before).then_some(())))?;
        if self.job.0.try_wait()?.is_some() {
            self.job = start_job(rack)?;
        }
        Self::check(rack).map(drop)
    }

    /// Returns how many attempts came after another: of jobs, and of tasks.
    pub fn check(rack: &Rack) -> Result<(usize, usize)> {
        let overlaps = fs::read_to_string(rack.path("overlaps")).unwrap_or_default();
        ensure!(
            overlaps.is_empty(),
            "these ran at once:\n{overlaps}{}",
            fs::read_to_string(rack.path("job.log")).unwrap_or_default()
        );
        let mut names = Vec::new();
        for entry in fs::read_dir(rack.path(""))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            names.extend(name.split_once(".attempt-").map(|(name, _)| name.to_owned()));
        }
        names.sort();
        let again = |kind| {
            let same_names = names.chunk_by(PartialEq::eq).filter(|same| same[0].starts_with(kind));
            same_names.map(|same| same.len() - 1).sum()
        };
        Ok((again("job"), again("task")))
    }
}

fn start_job(rack: &Rack) -> Result<Process> {
    let mut job = rack.mesh(0, &format!("run {GRACE} --per-node 1 --restarts 1000 sh -c"));
    job.arg(r#"exec sh -c "$(cat script)" job-$MESH_JOB $MESH_RESTART 3600"#)
        .current_dir(rack.path(""));
    let log = fs::File::options().create(true).append(true).open(rack.path("job.log"))?;
    Process::start(job.stdout(Stdio::null()).stderr(log))
}

/// Of ranks, and of tasks.
fn starts(rack: &Rack) -> [usize; 2] {
    let starts = fs::read_to_string(rack.path("starts")).unwrap_or_default();
    ["job", "task"].map(|name| starts.matches(name).count())
}
