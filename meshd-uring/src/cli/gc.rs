//! `mesh gc`: what takes the room on each member, and which of that may go.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use mesh_core::MemberId;
use meshd_base::user_text::excerpt;
use meshd_client::control::{Daemons, Status, each};

use super::fleet::{Target, note_absent};
use super::queue::{BatchId, list, syncing};
use super::{jobs, note, print, status, warn};
use crate::files::helper::Release;
use crate::files::remote::{Remote, with_stores};
use crate::files::store::{Held, Hold, Purpose};
use crate::files::usage::{Free, Survey, Usage};
use crate::jobs::record::Summary;

/// A batch's snapshot is stored before its queue knows of it.
const SUBMISSION_TIME: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    Goes,
    InUse,
    /// It may be the only copy of what ranks wrote.
    StaysUnlessNamed,
    /// It is not this command's to remove.
    Stays,
}

/// What the fleet still needs, and what the user has named.
struct Needs {
    jobs: HashMap<String, Summary>,
    knows_all_jobs: bool,
    /// The owners of batches' snapshots, if all queues have said.
    snapshots: Option<HashSet<String>>,
    /// By owner, the newest cut that enough members hold.
    cuts: HashMap<String, u64>,
    named: Vec<String>,
}

/// For one member.
#[derive(Default)]
struct Plan {
    /// By name, kind and fate, the bytes.
    rows: BTreeMap<(String, String, Fate), u64>,
    releases: Vec<Hold>,
    frees: Vec<Free>,
    total: u64,
}

pub(super) fn main(target: &Target, names: &[String], is_dry: bool) -> Result<()> {
    let fleet = target.reach()?;
    let (daemons, status) = (&fleet.daemons, fleet.daemons.status()?);
    note_absent(&status, "files");
    let members = with_stores(&status);
    let label = |member: MemberId| status.members[member.index()].label();
    warn(
        (status.present() - members)
            .iter()
            .map(|it| format!("{} is left out; upgrade it", label(it))),
    );
    let survey =
        |member| Remote::open(daemons, member)?.list(&Survey).with_context(|| label(member));
    // Before the jobs are listed, so that one which begins meanwhile cannot pass for ended.
    let usages = each(members.iter(), survey).into_iter().collect::<Result<Vec<_>>>()?;
    let needs = Needs::find(daemons, &status, &usages, names)?;
    let plans: Vec<_> = members.iter().zip(usages.iter().map(|usage| needs.plan(usage))).collect();
    for (name, given) in needs.named.iter().zip(names) {
        let is_there = needs.jobs.contains_key(name)
            || plans.iter().any(|(_, plan)| plan.rows.keys().any(|row| row.0 == *name));
        ensure!(
            is_there,
            "no member that is up has anything called {}; see `mesh gc --dry-run`",
            excerpt(given)
        );
    }

    let rows = plans.iter().flat_map(|(member, plan)| {
        plan.rows.iter().map(move |((name, what, fate), size)| {
            let fate = match fate {
                Fate::Goes if is_dry => "would be freed",
                Fate::Goes => "freed",
                Fate::InUse => "in use",
                Fate::StaysUnlessNamed => "stays unless named",
                Fate::Stays => "stays",
            };
            [
                member.to_string(),
                name.clone(),
                ByteSize(*size).to_string(),
                fate.into(),
                what.clone(),
            ]
        })
    });
    print(&status::table(["member", "name", "size", "fate", "what"], rows))?;
    for job in needs.named.iter().filter_map(|name| needs.jobs.get(name)).filter(|_| !is_dry) {
        jobs::forget(daemons, job)?;
        note(&format!("job {} is forgotten, with its output", job.name));
    }
    let lines = each(plans.iter(), |(member, plan)| {
        let total = ByteSize(plan.total);
        if is_dry {
            return Ok(format!("{} uses {total}", label(*member)));
        }
        let left = carry_out(daemons, *member, plan).with_context(|| label(*member))?;
        let freed = ByteSize(plan.total.saturating_sub(left));
        Ok(format!("{} uses {}, after freeing {freed}", label(*member), ByteSize(left)))
    });
    lines.into_iter().try_for_each(|line: Result<String>| line.map(|line| note(&line)))
}

/// Returns the bytes that are left.
fn carry_out(daemons: &Daemons, member: MemberId, plan: &Plan) -> Result<u64> {
    let helper = Remote::open(daemons, member)?;
    // These come first, since the store needs some room to drop a hold.
    plan.frees.iter().try_for_each(|free| helper.call(free))?;
    helper.call(&Release(plan.releases.clone()))?;
    drop(helper);
    let usage = Remote::open(daemons, member)?.list(&Survey)?;
    Ok(usage
        .iter()
        .find_map(|it| if let Usage::Total(total) = it { Some(*total) } else { None })
        .unwrap_or(0))
}

/// The id of the batch whose copy that is, or else its own name.
fn name_of_place<'a>(name: &'a str, source: &'a str) -> &'a str {
    source.strip_prefix("batch ").unwrap_or(name)
}

/// Fails while the job or the batch with that id runs, or while other work comes after it.
fn ensure_unneeded(daemons: &Daemons, jobs: &HashMap<String, Summary>, id: &String) -> Result<()> {
    let is_open = match id.parse::<BatchId>() {
        Ok(batch) => syncing::is_open(daemons, batch)?,
        Err(_) => jobs.get(id).is_some_and(|job| !job.is_over()),
    };
    ensure!(!is_open, "{id} has not ended; wait for it, or end it first");
    let batches = list::open_batches(daemons)
        .with_context(|| format!("cannot tell what comes after {id}"))?;
    let later_jobs = jobs.values().filter(|it| !it.is_over()).map(|it| (&it.id, &it.after));
    let later_batches = batches.iter().map(|it| (&it.id, &it.after));
    if let Some((later, _)) = later_jobs.chain(later_batches).find(|(_, after)| after.contains(id))
    {
        bail!("{later} comes after {id}, and needs what that kept; wait for it, or end it first");
    }
    Ok(())
}

impl Needs {
    fn find(
        daemons: &Daemons,
        status: &Status,
        usages: &[Vec<Usage>],
        names: &[String],
    ) -> Result<Self> {
        let (jobs, knows_all_jobs) = jobs::states(daemons)?;
        let holds = usages
            .iter()
            .flatten()
            .filter_map(|it| if let Usage::Hold(held) = it { Some(held) } else { None });
        let mut holders = HashMap::<_, usize>::new();
        for Held { hold, .. } in holds.clone().filter(|held| held.is_whole) {
            if let Purpose::Cut(number) = hold.purpose {
                *holders.entry((&hold.owner, number)).or_default() += 1;
            }
        }
        let mut cuts = HashMap::new();
        for ((owner, number), _) in
            holders.into_iter().filter(|(_, count)| *count >= status.members.len().min(2))
        {
            cuts.entry(owner.clone())
                .and_modify(|it: &mut u64| *it = number.max(*it))
                .or_insert(number);
        }
        let may_be_left =
            |it: &Held| it.hold.owner.starts_with(syncing::OWNER) && it.age > SUBMISSION_TIME;
        let owners = || {
            let lists = each(with_stores(status).iter(), |member| syncing::owners(daemons, member));
            Some(
                lists.into_iter().collect::<Result<Vec<_>>>().ok()?.into_iter().flatten().collect(),
            )
        };
        let snapshots = (knows_all_jobs && holds.clone().any(may_be_left)).then(owners).flatten();

        let is_folder = |name: &String| {
            usages.iter().flatten().any(|usage| {
                matches!(usage, Usage::Place { name: it, .. } | Usage::Replaced { name: it, .. } if it == name)
            })
        };
        let mut named = Vec::new();
        for name in names {
            let name = if jobs.values().any(|job| job.name == *name) {
                jobs::id_of(daemons, name)?
            } else if is_folder(name) || jobs.contains_key(name) {
                name.clone()
            } else {
                list::look_up(daemons, name)?.map_or(name.clone(), |batch| batch.id)
            };
            if !is_folder(&name) {
                ensure_unneeded(daemons, &jobs, &name)?;
            }
            named.push(name);
        }
        Ok(Self { jobs, knows_all_jobs, snapshots, cuts, named })
    }

    fn unless_named(&self, name: &str) -> Fate {
        if self.named.iter().any(|it| it == name) { Fate::Goes } else { Fate::StaysUnlessNamed }
    }

    /// With its name and its kind.
    fn judge<'a>(&self, Held { hold, age, .. }: &'a Held) -> (&'a str, String, Fate) {
        let name = hold.owner.split('/').next().unwrap_or_default();
        let job = self.jobs.get(name);
        let whose = match job {
            Some(job) => format!("job {}", job.name),
            None if hold.owner.contains('/') || name.starts_with(syncing::OWNER) => {
                "a batch".into()
            }
            None => "a job".into(),
        };
        let in_use_unless = |is_free: bool| if is_free { Fate::Goes } else { Fate::InUse };
        let (what, fate) = match hold.purpose {
            Purpose::Latest => ("a directory's latest snapshot".into(), Fate::Goes),
            Purpose::Snapshot if name.starts_with(syncing::OWNER) => {
                let is_unused = self.snapshots.as_ref().is_some_and(|all| !all.contains(name));
                (format!("snapshot of {whose}"), in_use_unless(is_unused && *age > SUBMISSION_TIME))
            }
            Purpose::Snapshot => {
                let is_over = job.map_or(
                    self.knows_all_jobs || self.unless_named(name) == Fate::Goes,
                    Summary::is_over,
                );
                (format!("snapshot of {whose}"), in_use_unless(is_over))
            }
            Purpose::Cut(number)
                if self.cuts.get(&hold.owner).is_some_and(|&newest| number < newest) =>
            {
                (format!("older cut of {whose}"), Fate::Goes)
            }
            Purpose::Cut(_) | Purpose::Supply(_) => {
                let is_running = job.is_some_and(|job| !job.is_over());
                (
                    format!("kept by {whose}"),
                    if is_running { Fate::InUse } else { self.unless_named(name) },
                )
            }
        };
        (name, what, fate)
    }

    fn plan(&self, usage: &[Usage]) -> Plan {
        let mut plan = Plan::default();
        let mut row = |name: &str, what: String, fate, size: u64| {
            *plan.rows.entry((name.into(), what, fate)).or_default() += size;
        };
        for usage in usage {
            match usage {
                Usage::Hold(held) => {
                    let (name, what, fate) = self.judge(held);
                    row(name, what, fate, held.size);
                    plan.releases.extend((fate == Fate::Goes).then(|| held.hold.clone()));
                }
                Usage::Place { name: place, source, sent, written, in_use } => {
                    let name = name_of_place(place, source);
                    let source = if source.is_empty() { "a directory" } else { source };
                    let fate = self.unless_named(name);
                    let parts = [
                        (*in_use, "copy of", Fate::InUse),
                        (Some(*sent).filter(|&it| it > 0), "copy of", Fate::Goes),
                        (Some(*written).filter(|&it| it > 0), "written in the copy of", fate),
                    ];
                    for (size, what, fate) in parts {
                        size.into_iter()
                            .for_each(|size| row(name, format!("{what} {source}"), fate, size));
                    }
                    plan.frees
                        .push(Free::Place { name: place.clone(), wholly: fate == Fate::Goes });
                }
                Usage::Replaced { name, size } => {
                    let fate = self.unless_named(name);
                    row(name, "files that gave way to others".into(), fate, *size);
                    plan.frees.extend((fate == Fate::Goes).then(|| Free::Replaced(name.clone())));
                }
                Usage::Leftovers(0) => {}
                Usage::Leftovers(size) => {
                    row(
                        "store",
                        "broken transfers and remembered hashes".into(),
                        Fate::Goes,
                        *size,
                    );
                    plan.frees.push(Free::Leftovers);
                }
                Usage::Other { name, size } => {
                    row(name, "in the state directory".into(), Fate::Stays, *size)
                }
                Usage::Total(total) => plan.total = *total,
            }
        }
        plan
    }
}
