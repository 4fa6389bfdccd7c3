//! The tasks that an earlier server's agents may have. They go into slots only as those agents name them,
//! until each has answered or is known to be dead.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;
use mesh_core::MemberId;
use meshd_base::clock;

use super::{Held, Ledger, filling};
use crate::queue::coordinator::{self, News};
use crate::queue::protocol::{Adoptee, Resumed};
use crate::queue::recipe::Batch;
use crate::queue::requests::TaskState;
use crate::queue::shared::lock;
use crate::queue::store::{Database, TaskRow};
use crate::supervise::line::Whereabouts;

/// The first release stored none, so any member may have had one for any batch.
pub(in crate::queue::server) fn agents_of(
    database: &Database,
    roster: &[String],
) -> Result<Vec<Whereabouts>> {
    if let Some(agents) = database.agents()? {
        return Ok(agents);
    }
    let mut graces = BTreeSet::new();
    for id in database.batches(true)? {
        graces.extend(database.batch(id)?.map(|it| it.recipe.grace));
    }
    let agent = |(member, host): (usize, &String), grace| Whereabouts {
        member,
        host: host.clone(),
        name: String::new(),
        grace,
        token: None,
    };
    Ok(graces
        .into_iter()
        .flat_map(|grace| roster.iter().enumerate().map(move |it| agent(it, grace)))
        .collect())
}

impl Ledger {
    /// Before their batches are taken up.
    pub(in crate::queue::server) fn inherit(&mut self, inherited: Vec<Whereabouts>) {
        let mut agents = lock(&self.shared.agents);
        agents.inherited.extend(inherited.iter().cloned());
        agents.version += u64::from(!inherited.is_empty());
        self.shared.coordinator.send(News::Inherited(inherited));
    }

    /// The member of some agent that may have its tasks.
    pub(super) fn doubt_about(&self, batch: &Batch) -> Option<usize> {
        let is_for_agents =
            batch.has_command || self.catalog.tables().versions_of(batch.app).next().is_some();
        let may_have_it = |agent: &&Whereabouts| {
            let is_left_out = |(on, member): (u64, MemberId)| on >> member.index() & 1 == 0;
            is_for_agents
                && agent.grace == batch.recipe.grace
                && !batch.recipe.on.zip(agent.find(&self.shared.roster)).is_some_and(is_left_out)
        };
        lock(&self.shared.agents).inherited.iter().find(may_have_it).map(|it| it.member)
    }

    /// All results are recorded.
    pub(super) fn adopt(&mut self) {
        // These first, since an agent is settled only after it has asked for its slots.
        let in_doubt = self.open.values().filter(|open| open.floor > 0);
        let settled: Vec<_> = in_doubt
            .filter(|open| self.doubt_about(&open.batch).is_none())
            .map(|open| open.batch.id)
            .collect();
        let adoptions = std::mem::take(&mut lock(&self.shared.agents).adoptions);
        for (name, tasks) in adoptions {
            let placed = self.place_all(&name, tasks);
            self.shared.coordinator.send(News::Adopted(name, placed));
        }
        for id in settled {
            self.open.entry(id).and_modify(|open| open.floor = 0);
            self.rewind(id);
        }
    }

    /// The agent kills any that gets no slot, which then runs again if it has to.
    fn place_all(&mut self, agent: &str, tasks: Vec<Adoptee>) -> Vec<(Resumed, Adoptee)> {
        let found = lock(&self.shared.agents)
            .inherited
            .iter()
            .find(|it| it.name == agent)
            .map(|it| it.find(&self.shared.roster));
        let Some(member) = found.flatten() else { return Vec::new() };
        let keys: HashMap<_, _> =
            self.open.iter().map(|(&key, open)| (open.batch.name.to_string(), key)).collect();
        let held = self
            .held
            .iter()
            .flatten()
            .filter(|held| !held.is_void)
            .map(|held| (held.batch, held.row.index));
        let waiting = self.open.iter().flat_map(|(&key, open)| {
            open.ready.iter().chain(open.resting.values()).map(move |row| (key, row.index))
        });
        let mut known: HashSet<_> = held.chain(waiting).collect();
        let place = |task: Adoptee| {
            let batch = *keys.get(&task.batch)?;
            let row = self
                .unrecorded_attempt(batch, &task)
                .filter(|row| known.insert((batch, row.index)))?;
            let slot = self.place(batch, row, member)?;
            Some((Resumed { ticket: task.ticket, slot, batch }, task))
        };
        tasks.into_iter().filter_map(place).collect()
    }

    /// The task's row as it was before that attempt, unless the database has that attempt's end.
    fn unrecorded_attempt(&self, batch: u32, task: &Adoptee) -> Option<TaskRow> {
        let open = &self.open[&batch];
        let index =
            open.batch.recipe.tasks.index(task.number).filter(|&index| index < open.floor)?;
        let row = self.database.tasks(batch, index..index + 1).ok()?.pop()?;
        let ended = row.attempts - u32::from(row.state == TaskState::Running);
        (!row.state.is_done() && task.attempt > ended)
            .then(|| TaskRow { attempts: task.attempt - 1, ..row })
    }

    fn place(&mut self, batch: u32, row: TaskRow, member: MemberId) -> Option<usize> {
        let (segment, now) = (&self.shared.segment, clock::now());
        let work = filling::work(&self.open[&batch].batch, &row, &[], now.0).ok()?;
        let slot = self.held.iter().position(Option::is_none).unwrap_or(self.held.len());
        if slot == self.held.len() {
            (slot < mesh_core::queue::MAX_SLOTS as usize).then(|| self.held.push(None))?;
        }
        self.held[slot] = Some(Held { batch, row, is_noted: false, is_void: false });
        segment.fill_reserved(slot, work, coordinator::holder(), member, now);
        segment.set_used(self.held.len());
        Some(slot)
    }
}
