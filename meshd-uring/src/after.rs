//! `--after`: the jobs and batches that other work waits for.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mesh_core::MemberId;
use meshd_client::control::Daemons;
use meshd_client::control::call::Call;
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use crate::files::fetch;

/// Between two looks, doubling.
const PAUSES: std::ops::Range<Duration> = Duration::from_millis(10)..Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Prerequisite {
    pub id: String,
    pub source: Source,
    /// With `--keep`, one for a job, and one for each task of a batch. Work that writes nothing has none.
    pub most_cuts: usize,
}

/// All have succeeded, or why one never will.
pub(crate) type Verdict = Result<(), String>;

/// Who lists a prerequisite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Source {
    /// With the member that has the job's folder, unless it is in the record.
    Jobs(Option<usize>),
    /// With the member that starts the batch's id.
    Queue(usize),
}

/// By id, whether each has succeeded, once it has ended.
pub(crate) type Ends = HashMap<String, Option<bool>>;

/// To a helper, which can reach both services. A source that is out of reach, or may be behind, gives `None`.
#[derive(Serialize, Deserialize)]
pub(crate) struct ListEnds(pub Vec<Source>);
impl_call!(ListEnds as "Ends" => long Vec<Option<Ends>>);

impl Prerequisite {
    fn is_batch(&self) -> bool {
        matches!(self.source, Source::Queue(_))
    }

    /// What the owners of its cuts start with.
    pub(crate) fn owners(&self) -> String {
        self.id.clone() + if self.is_batch() { "/" } else { "" }
    }
}

impl fmt::Display for Prerequisite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", if self.is_batch() { "batch" } else { "job" }, self.id)
    }
}

pub(crate) fn describe(all: &[Prerequisite]) -> String {
    let names: Vec<_> = all.iter().map(Prerequisite::to_string).collect();
    format!("waiting for {} to succeed", names.join(" and "))
}

/// Copies what they have kept into a working directory on each of those members.
pub(crate) fn give_kept(
    daemons: &Daemons,
    all: &[Prerequisite],
    directories: &[(MemberId, OsString)],
) -> Result<()> {
    all.iter().filter(|it| it.most_cuts > 0).try_for_each(|it| {
        fetch::give(daemons, &it.owners(), it.most_cuts, directories)
            .with_context(|| format!("cannot copy what {it} has kept"))
    })
}

fn list(daemons: &Daemons, sources: Vec<Source>) -> Result<HashMap<Source, Ends>> {
    let (status, request) = (daemons.status()?, ListEnds(sources));
    let lists = request.call(&daemons.open(status.members[status.id].member())?)?;
    Ok(request
        .0
        .into_iter()
        .zip(lists)
        .filter_map(|(source, ends)| Some((source, ends?)))
        .collect())
}

/// Leaves in `open` those that have yet to succeed.
fn judge(open: &mut Vec<Prerequisite>, lists: &HashMap<Source, Ends>) -> Option<Verdict> {
    let mut failure = None;
    open.retain(|it| {
        let what = match lists.get(&it.source).map(|ends| ends.get(&it.id)) {
            None | Some(Some(None)) => return true,
            Some(Some(Some(true))) => return false,
            Some(Some(Some(false))) => "did not succeed",
            Some(None) => "is no longer known",
        };
        failure.get_or_insert(format!("it was to run after {it}, which {what}"));
        true
    });
    failure.map(Err).or(open.is_empty().then_some(Ok(())))
}

/// Gives one verdict for each key. It has a thread only while some work waits.
pub(crate) struct Watcher<K>(Arc<Watch<K>>);

struct Watch<K> {
    daemons: Daemons,
    /// `None` while there is no thread.
    waiting: Mutex<Option<HashMap<K, Waiting>>>,
    added: Condvar,
    tell: Box<dyn Fn(K, Verdict) + Send + Sync>,
}

struct Waiting {
    open: Vec<Prerequisite>,
    /// An earlier list may lack them.
    since: Instant,
}

impl<K: Clone + Eq + Hash + Send + 'static> Watcher<K> {
    pub(crate) fn new(daemons: Daemons, tell: impl Fn(K, Verdict) + Send + Sync + 'static) -> Self {
        Self(Arc::new(Watch {
            daemons,
            waiting: Mutex::new(None),
            added: Condvar::new(),
            tell: Box::new(tell),
        }))
    }

    pub(crate) fn add(&self, key: K, open: Vec<Prerequisite>) -> Result<()> {
        let (mut waiting, watch) = (self.0.waiting(), self.0.clone());
        if waiting.is_none() {
            meshd_base::threads::spawn(move || watch.run())?;
        }
        waiting.get_or_insert_default().insert(key, Waiting { open, since: Instant::now() });
        self.0.added.notify_all();
        Ok(())
    }

    pub(crate) fn remove(&self, key: &K) {
        self.0.waiting().iter_mut().for_each(|all| _ = all.remove(key));
    }
}

impl<K: Clone + Eq + Hash> Watch<K> {
    fn waiting(&self) -> MutexGuard<'_, Option<HashMap<K, Waiting>>> {
        self.waiting.lock().expect("nobody panics")
    }

    fn run(&self) {
        let (mut pause, mut waiting) = (PAUSES.start, self.waiting());
        while let Some(all) = waiting.as_ref().filter(|all| !all.is_empty()) {
            let sources: HashSet<_> =
                all.values().flat_map(|it| &it.open).map(|it| it.source).collect();
            let began = Instant::now();
            drop(waiting);
            let lists = list(&self.daemons, sources.into_iter().collect()).unwrap_or_default();
            for (key, verdict) in self.take_verdicts(&lists, began) {
                (self.tell)(key, verdict);
                pause = PAUSES.start;
            }
            // Long lists must not take a whole core.
            std::thread::sleep(PAUSES.end.min(4 * began.elapsed()));
            let is_known = |all: &mut Option<HashMap<K, Waiting>>| {
                all.iter().flatten().all(|it| it.1.since <= began)
            };
            (waiting, _) = self
                .added
                .wait_timeout_while(self.waiting(), pause, is_known)
                .expect("nobody panics");
            pause = PAUSES.end.min(2 * pause);
        }
        *waiting = None;
    }

    fn take_verdicts(
        &self,
        lists: &HashMap<Source, Ends>,
        listed_at: Instant,
    ) -> Vec<(K, Verdict)> {
        let mut verdicts = Vec::new();
        self.waiting().get_or_insert_default().retain(|key, it| {
            let verdict = (it.since <= listed_at).then(|| judge(&mut it.open, lists)).flatten();
            verdict.map(|verdict| verdicts.push((key.clone(), verdict))).is_none()
        });
        verdicts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_list_fails_work_and_a_success_is_remembered() {
        let job =
            |id: &str| Prerequisite { id: id.into(), source: Source::Jobs(None), most_cuts: 0 };
        let list = |ends: &[(&str, _)]| {
            HashMap::from([(
                Source::Jobs(None),
                ends.iter().map(|&(id, end)| (id.into(), end)).collect(),
            )])
        };
        let mut open = vec![job("a"), job("b")];
        assert_eq!(judge(&mut open, &HashMap::new()), None);
        assert_eq!(judge(&mut open, &list(&[("a", Some(true)), ("b", None)])), None);
        for ends in [&[("b", Some(false))][..], &[]] {
            assert!(judge(&mut open.clone(), &list(ends)).unwrap().unwrap_err().contains("job b"));
        }
        assert_eq!(judge(&mut open, &list(&[("b", Some(true))])), Some(Ok(())));
    }
}
