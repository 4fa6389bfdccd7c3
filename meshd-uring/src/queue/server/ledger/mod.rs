//! The server's knowledge of its batches, and the changes that users make to them.

pub(super) mod adopting;
mod apps;
mod filling;
mod listings;
mod results;
mod single;

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mesh_core::MemberId;
use mesh_core::job::Owner;
use mesh_core::queue::{Assignment, MAX_BATCHES};
use meshd_client::queue::segment::{Catalog, Urgency};

use crate::after::{Verdict, Watcher};
use crate::exec::AttributeList;
use crate::queue::coordinator::News;
use crate::queue::log::Log;
use crate::queue::recipe::{Batch, BatchId, Recipe, Synced};
use crate::queue::requests::TaskState;
use crate::queue::shared::{SharedState, lock};
use crate::queue::store::{BatchRow, Database, Entry, Tally, TaskRow};

/// A batch with work left.
struct Open {
    batch: Arc<Batch>,
    /// It waits for other work.
    is_blocked: bool,
    /// As on disk.
    tally: Tally,
    /// As on disk, no task from this index on has been started. So none of those goes into a slot.
    cleared: u32,
    /// What that should become.
    to_clear: u32,
    /// An earlier server's agent may have any task below this index, so the cursor starts here.
    floor: u32,
    /// The tasks from here on have yet to be read.
    cursor: u32,
    /// Those that were under way when a retry set the cursor back.
    skipped: HashSet<u32>,
    /// The next for the slots.
    ready: VecDeque<TaskRow>,
    /// Those that keep failing, by when they are ready again and by their index.
    resting: BTreeMap<(Instant, u32), TaskRow>,
    /// Each is told the index of every task whose attempt is recorded.
    followers: Vec<mpsc::Sender<u32>>,
}

/// What is in a slot.
struct Held {
    batch: u32,
    row: TaskRow,
    /// The row says that it runs.
    is_noted: bool,
    /// It was cancelled or given up, and only its holder has yet to let go.
    is_void: bool,
}

pub(super) struct Ledger {
    shared: Arc<SharedState>,
    pub database: Database,
    catalog: Catalog,
    open: BTreeMap<u32, Open>,
    /// By slot.
    held: Vec<Option<Held>>,
    serial: u32,
    unrecorded: Vec<Entry>,
    /// By batch, the tasks that run again, and when. They wait until their last attempt is recorded,
    /// or a successor could find two attempts that both seem current.
    to_retry: Vec<(u32, TaskRow, Option<Instant>)>,
    /// Why the database fails. No task starts meanwhile.
    trouble: Option<String>,
    /// The app and the member of each worker that is attached.
    pub workers: Vec<(String, MemberId)>,
    /// Since then nothing has been written, and the log is not yet settled.
    quiet_since: Option<Instant>,
    /// For the batches that are blocked.
    watcher: Watcher<u32>,
    verdicts: mpsc::Receiver<(u32, Verdict)>,
}

const SETTLE_AFTER: Duration = Duration::from_millis(200);
const RETRY_PERIOD: Duration = Duration::from_millis(250);
/// The tasks that are cleared beyond those that have started, at the least.
const LEAST_AHEAD: u32 = 64;

impl Ledger {
    /// One that only shows what the database has.
    pub(super) fn new(shared: Arc<SharedState>, database: Database) -> Self {
        let ((sender, verdicts), rung) = (mpsc::channel(), shared.clone());
        let tell = move |id, verdict| {
            let _ = sender.send((id, verdict));
            rung.segment.ring(Urgency::Idle);
        };
        Self {
            watcher: Watcher::new(shared.daemon.clone().into(), tell),
            verdicts,
            shared,
            database,
            catalog: Catalog::default(),
            open: BTreeMap::new(),
            held: Vec::new(),
            serial: 0,
            unrecorded: Vec::new(),
            to_retry: Vec::new(),
            trouble: None,
            workers: Vec::new(),
            quiet_since: Some(Instant::now()),
        }
    }

    pub(super) fn open(shared: Arc<SharedState>, database: Database) -> Result<Self> {
        let mut this = Self::new(shared, database);
        this.load_apps()?;
        this.inherit(adopting::agents_of(&this.database, &this.shared.roster)?);
        this.database.batches(true)?.into_iter().try_for_each(|id| this.take_up(id, true))?;
        Ok(this)
    }

    /// Collects results, fills slots, and records. Says when it is needed even if no bell rings.
    pub(super) fn turn(&mut self) -> Option<Duration> {
        self.take_verdicts();
        let collect_in = self.collect();
        // Before the write, so that the takers have work during it.
        let filled = if self.trouble.is_none() { self.fill() } else { Ok(Some(Duration::ZERO)) };
        let fill_in = self.record().map(|()| self.adopt()).and(filled);
        self.trouble = fill_in.as_ref().err().map(|error| format!("{error:#}"));
        if self.trouble.is_some() {
            self.withdraw(|_| true);
        }
        if self
            .quiet_since
            .take_if(|since| self.open.is_empty() && since.elapsed() >= SETTLE_AFTER)
            .is_some()
        {
            self.database.settle();
        }
        let settle_in = self.quiet_since.filter(|_| self.open.is_empty()).map(|_| SETTLE_AFTER);
        [collect_in, fill_in.unwrap_or(Some(RETRY_PERIOD)), settle_in].into_iter().flatten().min()
    }

    fn take_verdicts(&mut self) {
        while let Ok((id, verdict)) = self.verdicts.try_recv() {
            let Some(open) = self.open.get(&id).filter(|it| it.is_blocked) else { continue };
            let after = open.batch.recipe.after.clone();
            if self.unblock(id, verdict).is_err() {
                let _ = self.watcher.add(id, after);
            }
        }
    }

    fn unblock(&mut self, id: u32, verdict: Verdict) -> Result<()> {
        let recipe = Recipe { verdict: Some(verdict.clone()), ..self.row(id)?.recipe };
        if verdict.is_err() {
            return self.database.cancel(id, &recipe).map(|()| self.close(id));
        }
        self.database.set_recipe(id, &recipe)?;
        self.open.entry(id).and_modify(|open| open.is_blocked = false);
        Ok(())
    }

    pub(super) fn find(&self, id: BatchId) -> Result<u32> {
        let found = self.database.find(id, self.shared.member)?;
        found.with_context(|| format!("there is no batch {id}; see `mesh queue list`"))
    }

    pub(super) fn row(&self, id: u32) -> Result<BatchRow> {
        self.database.batch(id)?.context("the batch has just been removed; see `mesh queue list`")
    }

    pub(super) fn is_open(&self, id: u32) -> bool {
        self.open.contains_key(&id)
    }

    fn check_room(&self) -> Result<()> {
        ensure!(
            self.open.len() < MAX_BATCHES as usize,
            "{MAX_BATCHES} batches have work left (MAX_BATCHES); put more tasks in each, with --each-line"
        );
        Ok(())
    }

    /// Returns its id. Without a count of `tasks`, lines and [`seal`](Self::seal) follow.
    pub(super) fn begin(
        &mut self,
        recipe: &Recipe,
        attributes: &AttributeList,
        tasks: Option<u32>,
    ) -> Result<u32> {
        self.check_room()?;
        self.know_app(&recipe.app)?;
        let tables = self.catalog.tables();
        let has_versions =
            tables.app(&recipe.app).is_some_and(|app| tables.versions_of(app).next().is_some());
        let stands_alone = !has_versions && !attributes.command(Owner::Job).is_empty();
        let mut recipe = Recipe { stands_alone, ..recipe.clone() };
        recipe.name_hosts(&self.shared.roster);
        let id = self.database.last_key()? + 1;
        let row = BatchRow {
            id,
            recipe,
            attributes: attributes.clone(),
            submitted: meshd_base::user_text::timestamp(),
            tally: Tally { tasks: tasks.unwrap_or(0), ..Tally::default() },
            is_cancelled: false,
            cleared: LEAST_AHEAD,
        };
        self.database.add_batch(&row, tasks.is_some())?;
        tasks.map_or(Ok(id), |_| self.take_up_new(id).map(|()| id))
    }

    pub(super) fn seal(&mut self, id: u32, tasks: u32) -> Result<()> {
        self.check_room()?;
        self.database.seal(id, tasks)?;
        self.take_up_new(id)
    }

    /// No earlier server has had it.
    fn take_up_new(&mut self, id: u32) -> Result<()> {
        self.take_up(id, false)?;
        self.open
            .entry(id)
            .and_modify(|open| (open.floor, open.cursor, open.to_clear) = (0, 0, open.cleared));
        Ok(())
    }

    pub(in crate::queue::server) fn take_up(&mut self, id: u32, is_resumed: bool) -> Result<()> {
        let BatchRow { mut recipe, attributes, tally, cleared, .. } = self.row(id)?;
        // The first release stored only ids.
        if recipe.on.is_some() && recipe.on_hosts.is_empty() {
            recipe.name_hosts(&self.shared.roster);
            let _ = self.database.set_recipe(id, &recipe);
        }
        recipe.find_hosts(&self.shared.roster);
        let app = self.catalog.tables().app(&recipe.app).context("a batch's app is missing")?;
        let has_command = !attributes.command(Owner::Job).is_empty();
        let name = recipe.batch_id(id, self.shared.member);
        let batch = Arc::new(Batch { id, name, app, recipe, attributes, has_command, is_resumed });
        let floor = self.doubt_about(&batch).map_or(0, |_| cleared.min(tally.tasks));
        let is_blocked = !batch.recipe.after.is_empty() && batch.recipe.verdict != Some(Ok(()));
        if is_blocked {
            self.watcher.add(id, batch.recipe.after.clone())?;
        }
        let open = Open {
            is_blocked,
            batch: batch.clone(),
            tally,
            cleared,
            to_clear: cleared.max(floor + LEAST_AHEAD),
            floor,
            cursor: floor,
            skipped: HashSet::new(),
            ready: VecDeque::new(),
            resting: BTreeMap::new(),
            followers: Vec::new(),
        };
        self.open.insert(id, open);
        if batch.recipe.on.is_some() {
            self.publish();
        }
        self.shared.coordinator.send(News::Batch(batch));
        self.shared.segment.ring(Urgency::Idle);
        Ok(())
    }

    fn close(&mut self, id: u32) {
        self.open.remove(&id);
        self.watcher.remove(&id);
        self.to_retry.retain(|(batch, ..)| *batch != id);
        self.shared.coordinator.send(News::Over(id));
        self.quiet_since = Some(Instant::now());
        self.shared.segment.ring(Urgency::News);
    }

    fn publish(&mut self) {
        let assigned = self.open.iter().filter_map(|(&id, open)| {
            Some(Assignment { batch: id.into(), members: open.batch.recipe.on? })
        });
        self.catalog.assignments = assigned.collect();
        self.shared.segment.publish(self.catalog.tables());
        self.announce();
    }

    /// So that what is on disk is all that has happened.
    pub(super) fn catch_up(&mut self) -> Result<()> {
        self.collect();
        self.shared.segment.ring(Urgency::News);
        self.record()
    }

    /// Returns how many tasks were left. It works on a full disk too, at the cost of what the batch
    /// had yet to record.
    pub(super) fn cancel(&mut self, id: u32) -> Result<u32> {
        let _ = self.catch_up();
        let Some(left) = self.open.get(&id).map(|open| open.tally.left()) else {
            return self.row(id).map(|_| 0);
        };
        let recipe = self.row(id)?.recipe;
        self.database.with_spare_room(|database| database.cancel(id, &recipe))?;
        self.withdraw(|batch| batch == id);
        for slot in 0..self.held.len() {
            let Some(held) = self.held[slot].as_mut().filter(|it| it.batch == id && !it.is_void)
            else {
                continue;
            };
            held.is_void = true;
            let (attempts, member) =
                (held.row.attempts + 1, Some(self.shared.segment.progress(slot).member));
            let row = TaskRow { state: TaskState::Pending, attempts, member, ..held.row.clone() };
            self.unrecorded.push(Entry { batch: id, row, logs: self.logs_so_far(slot) });
        }
        if self.record().is_err() {
            self.unrecorded.retain(|entry| entry.batch != id);
        }
        self.close(id);
        Ok(left)
    }

    fn logs_so_far(&self, slot: usize) -> [Log; 2] {
        let overflows = lock(&self.shared.overflows);
        let mut logs = overflows.get(&slot).map(|it| it.logs.clone()).unwrap_or_default();
        logs.iter_mut().for_each(Log::trim);
        logs
    }

    /// Returns how many tasks run again.
    pub(super) fn retry(&mut self, id: u32) -> Result<u32> {
        self.catch_up()?;
        let BatchRow { recipe, tally, is_cancelled, .. } = self.row(id)?;
        let again = tally.failed + if is_cancelled { tally.left() } else { 0 };
        if again == 0 {
            return Ok(0);
        } else if !self.open.contains_key(&id) {
            self.check_room()?;
        }
        let verdict = recipe.verdict.clone().filter(Result::is_ok);
        self.database.retry(id, &Recipe { verdict, cancelled: 0, ..recipe })?;
        let Some(open) = self.open.get_mut(&id) else {
            return self.take_up(id, false).map(|()| again);
        };
        open.tally.failed = 0;
        self.rewind(id);
        Ok(again)
    }

    /// Has a batch's rows read again from its floor. All results are recorded.
    fn rewind(&mut self, id: u32) {
        let Some(open) = self.open.get_mut(&id) else { return };
        let held = self.held.iter().flatten().filter(|held| held.batch == id && !held.is_void);
        let rows = held.map(|held| &held.row).chain(&open.ready).chain(open.resting.values());
        (open.skipped, open.cursor) = (rows.map(|row| row.index).collect(), open.floor);
        self.shared.segment.ring(Urgency::Idle);
    }

    /// Returns the snapshot that it had.
    pub(super) fn resync(&mut self, id: u32, synced: Synced) -> Result<Option<Synced>> {
        ensure!(
            !self.is_open(id),
            "the batch has work left; wait for it or cancel it before --resync"
        );
        let mut recipe = self.row(id)?.recipe;
        let replaced = recipe.synced.replace(synced);
        self.database.set_recipe(id, &recipe).map(|()| replaced)
    }

    pub(super) fn remove(&mut self, id: u32) -> Result<Recipe> {
        ensure!(!self.open.contains_key(&id), "the batch has work left; cancel it first");
        let recipe = self.row(id)?.recipe;
        self.database.with_spare_room(|database| database.remove(id))?;
        self.shared.remove_snapshot(&recipe);
        self.database.shrink();
        Ok(recipe)
    }

    /// It ends as the batch does. A batch that is over has none.
    pub(super) fn follow(&mut self, id: u32) -> Option<mpsc::Receiver<u32>> {
        let (sender, receiver) = mpsc::channel();
        self.open.get_mut(&id)?.followers.push(sender);
        Some(receiver)
    }
}
