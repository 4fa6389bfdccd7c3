//! The kernel kills a process when memory runs out. This says which should go first, and whether one has.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::time::{Duration, Instant};

use mesh_core::job::Exit;
use rustix::fs::{Mode, OFlags};

/// In thousandths of the memory. At 1,000 every rank would also go before a hog that is none of ours.
const HANDICAP: i32 = 500;
const MAX_SCORE: i32 = 1000;
/// A kill is remembered at least this long, since a large process is slow to end.
const WINDOW: Duration = Duration::from_secs(60);
/// Of a process that got SIGKILL, or of a shell whose command did.
const KILLED: u8 = 137;

/// A value for `oom_score_adj`.
pub(crate) struct OomScore(String);

impl OomScore {
    pub(crate) fn above_ours() -> Self {
        let ours = fs::read_to_string("/proc/self/oom_score_adj").ok();
        let ours: i32 = ours.and_then(|text| text.trim().parse().ok()).unwrap_or(0);
        Self(MAX_SCORE.min(ours + HANDICAP).to_string())
    }

    /// For this process and those that it starts. It only makes system calls. Where a sandbox forbids
    /// them, the work still runs.
    pub(super) fn apply(&self) {
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        if let Ok(file) = rustix::fs::open(c"/proc/self/oom_score_adj", flags, Mode::empty()) {
            let _ = rustix::io::write(file, self.0.as_bytes());
        }
    }
}

/// Only root may read whom the kernel has killed. But it counts each kill before it sends the signal.
#[derive(Default)]
pub(crate) struct OomKills {
    /// The count up to which kills are old or accounted for.
    settled: Option<u64>,
    /// The count when this window began, and when that was.
    window: Option<(Option<u64>, Instant)>,
}

impl OomKills {
    pub(super) fn keep_up(&mut self, now: Instant) {
        self.keep_up_with(now, count);
    }

    /// Whether a kill for memory accounts for this end. `None` if the kernel does not tell.
    pub(crate) fn account_for(&mut self, exit: Exit) -> Option<bool> {
        if exit.code() == KILLED { self.take_one(count()?) } else { Some(false) }
    }

    /// The words for this end, if one does.
    pub(crate) fn describe(&mut self, exit: Exit) -> Option<&'static str> {
        self.account_for(exit)?.then(|| describe(exit))
    }

    fn keep_up_with(&mut self, now: Instant, count: impl FnOnce() -> Option<u64>) {
        if self.window.is_none_or(|(_, began)| now - began >= WINDOW) {
            let count = count();
            let (old, _) = self.window.replace((count, now)).unwrap_or((count, now));
            self.settled = self.settled.max(old);
        }
    }

    fn take_one(&mut self, count: u64) -> Option<bool> {
        let settled = self.settled.as_mut()?;
        let has_one = count > *settled;
        *settled += u64::from(has_one);
        Some(has_one)
    }
}

/// Words for an end that a kill accounts for. They follow the name of the rank or task.
pub(crate) fn describe(exit: Exit) -> &'static str {
    match exit {
        Exit::Signal(_) => "was killed by the kernel, because memory ran out",
        _ => "exited with 137 after the kernel killed a process, because memory ran out",
    }
}

fn count() -> Option<u64> {
    // The kernel adds up all its counters again for each read, so this stops at ours.
    let mut lines = BufReader::new(File::open("/proc/vmstat").ok()?).lines().map_while(Result::ok);
    lines.find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

#[test]
fn a_kill_accounts_for_one_end_and_only_while_it_is_recent() {
    let (mut kills, start) = (OomKills::default(), Instant::now());
    assert_eq!(kills.take_one(7), None);
    kills.keep_up_with(start, || Some(7));
    assert_eq!([7, 8, 8].map(|count| kills.take_one(count)), [false, true, false].map(Some));

    kills.keep_up_with(start + WINDOW, || Some(10));
    assert_eq!(kills.take_one(10), Some(true));
    kills.keep_up_with(start + 2 * WINDOW, || Some(10));
    assert_eq!(kills.take_one(10), Some(false));
}
