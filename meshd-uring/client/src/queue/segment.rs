//! A queue's shared segment, for the server and for those that take from it.

use std::cmp::Reverse;
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use std::time::Duration;

use anyhow::Result;
use mesh_core::queue::{App, Assignment, Header, INLINE, Platform, Processors, Progress, Section};
use mesh_core::queue::{Slot, State, Tables, Unusable, Verdict, Version, Work};
use mesh_core::{Instant, MemberId, queue as layout};
use meshd_base::memory::Shared;
use rustix::thread::futex;
use zerocopy::{FromBytes, Immutable, IntoBytes};

const OURS: Header = Header::OURS;

/// A task that was present when it was looked at.
#[derive(Clone, Copy)]
pub struct Offer {
    pub slot: usize,
    state: u64,
    pub work: Work,
}

/// How soon the server should look at the slots.
#[derive(Clone, Copy)]
pub enum Urgency {
    /// With the next results.
    News = 1,
    /// A taker has run out of work.
    Idle = 2,
}

/// A copy of the tables.
#[derive(Clone, Default)]
pub struct Catalog {
    sequence: u32,
    pub platforms: Vec<Platform>,
    pub apps: Vec<App>,
    pub versions: Vec<Version>,
    pub assignments: Vec<Assignment>,
}

impl Catalog {
    pub fn tables(&self) -> Tables<'_> {
        let Self { platforms, apps, versions, assignments, .. } = self;
        Tables { platforms, apps, versions, assignments }
    }
}

pub struct Segment(Shared);

/// Where a field of a slot's [`Progress`] is.
macro_rules! progress {
    ($slot:expr, $field:ident) => {
        OURS.slots.at($slot) + offset_of!(Slot, progress) + offset_of!(Progress, $field)
    };
}

impl Segment {
    pub fn map(file: &OwnedFd) -> Result<Self> {
        let this = Self(Shared::map_whole(file)?);
        anyhow::ensure!(this.0.len() >= layout::COUNTS_OFFSET, Unusable::Layout);
        let ready = this.0.word(layout::READY_OFFSET).load(Acquire);
        this.0.load::<Header>(0).verify(ready, this.0.len())?;
        Ok(this)
    }

    fn state_word(&self, slot: usize) -> &AtomicU64 {
        &self.0.long_words(OURS.states.at(slot), 1)[0]
    }

    /// Up to the last that is not empty.
    pub fn states(&self) -> impl Iterator<Item = (usize, State)> {
        let used = self.0.word(layout::USED_OFFSET).load(Acquire).min(OURS.states.capacity);
        let words = self.0.long_words(OURS.states.at(0), used as usize);
        words.iter().map(|word| State::from_bits(word.load(SeqCst))).enumerate()
    }

    pub fn work(&self, slot: usize) -> Work {
        self.0.load(OURS.slots.at(slot))
    }

    /// The rest is settled only where there is a verdict.
    pub fn progress(&self, slot: usize) -> Progress {
        let verdict = self.0.word(progress!(slot, verdict)).load(SeqCst);
        let began_ns = self.0.long_words(progress!(slot, began_ns), 1)[0].load(Acquire);
        let [exit_code, output_len, ..] = self.0.load::<[u8; 4]>(progress!(slot, exit_code));
        Progress {
            began_ns,
            member: self.0.load(progress!(slot, member)),
            infeasible: self.0.load(progress!(slot, infeasible)),
            duration_us: self.0.load(progress!(slot, duration_us)),
            exit_code,
            output_len,
            reserved: 0,
            verdict,
        }
    }

    pub fn read_bytes(&self, slot: usize, into: &mut [u8]) {
        let len = into.len().min(INLINE);
        self.0.read(OURS.slots.at(slot) + offset_of!(Slot, bytes), &mut into[..len]);
    }

    pub fn processors(&self) -> Processors {
        Processors(self.0.word(layout::PROCESSORS_OFFSET).load(Acquire))
    }

    pub fn fills(&self) -> u32 {
        self.0.word(layout::FILLS_OFFSET).load(Acquire)
    }

    pub fn await_fill(&self, seen: u32, most: Duration) {
        sleep(self.0.word(layout::FILLS_OFFSET), seen, Some(most));
    }

    /// Copies the tables if they have changed.
    pub fn refresh(&self, copy: &mut Catalog) {
        let sequence = self.0.word(layout::TABLES_SEQUENCE_OFFSET);
        let before = sequence.load(Acquire);
        if before == copy.sequence {
            return;
        }
        let [platforms, apps, versions, assignments] =
            self.0.load::<[u32; 4]>(layout::COUNTS_OFFSET);
        let fresh = Catalog {
            sequence: before,
            platforms: self.table(OURS.platforms, platforms),
            apps: self.table(OURS.apps, apps),
            versions: self.table(OURS.versions, versions),
            assignments: self.table(OURS.assignments, assignments),
        };
        fence(Acquire);
        // A server that is at them will announce a filling, or has died.
        if before.is_multiple_of(2) && sequence.load(Relaxed) == before {
            *copy = fresh;
        }
    }

    fn table<T: FromBytes + IntoBytes>(&self, section: Section, count: u32) -> Vec<T> {
        (0..count.min(section.capacity) as usize)
            .map(|index| self.0.load(section.at(index)))
            .collect()
    }

    /// It refreshes `catalog` afterwards, so that has their batches. While the tables change there are none.
    pub fn present(&self, catalog: &mut Catalog) -> Vec<Offer> {
        let present = self.states().filter(|(_, state)| matches!(state, State::Present { .. }));
        let offers =
            present.map(|(slot, state)| Offer { slot, state: state.bits(), work: self.work(slot) });
        let offers = offers.collect();
        self.refresh(catalog);
        let is_current =
            self.0.word(layout::TABLES_SEQUENCE_OFFSET).load(Acquire) == catalog.sequence;
        if is_current { offers } else { Vec::new() }
    }

    /// Those that a worker of `app` on `member` may take, with the best last.
    pub fn present_for(&self, app: &str, member: MemberId, catalog: &mut Catalog) -> Vec<Offer> {
        let mut offers = self.present(catalog);
        let (tables, app) = (catalog.tables(), catalog.tables().app(app));
        offers.retain(|Offer { work, .. }| {
            Some(work.app) == app
                && work.flags & Work::HAS_COMMAND == 0
                && tables.members_for(work.batch).contains(member)
        });
        offers
            .sort_unstable_by_key(|it| (it.work.priority, Reverse((it.work.batch, it.work.index))));
        offers
    }

    /// Says whether the task was still there.
    pub fn reserve(&self, offer: &Offer, holder: State, member: MemberId, now: Instant) -> bool {
        let (slot, word) = (offer.slot, self.state_word(offer.slot));
        let is_ours = word.load(Relaxed) == offer.state
            && word.compare_exchange(offer.state, holder.bits(), SeqCst, Relaxed).is_ok();
        if is_ours {
            self.note_start(slot, member, now);
        }
        is_ours
    }

    fn note_start(&self, slot: usize, member: MemberId, now: Instant) {
        self.0.word(progress!(slot, member)).store(member.into(), Relaxed);
        self.0.long_words(progress!(slot, began_ns), 1)[0].store(now.0, Release);
        self.ring(Urgency::News);
    }

    pub fn set_infeasible(&self, slot: usize, members: u32) {
        self.0.word(progress!(slot, infeasible)).store(members, Relaxed);
    }

    /// Gives a reserved slot back to the server.
    pub fn finish(
        &self,
        slot: usize,
        verdict: Verdict,
        exit_code: u8,
        took: Duration,
        output: &[u8],
    ) {
        let output_len = u8::try_from(output.len().min(INLINE)).expect("a slot is small");
        self.0.write(OURS.slots.at(slot) + offset_of!(Slot, bytes), &output[..output_len.into()]);
        self.0.store(progress!(slot, duration_us), &took.as_micros().to_le_bytes()[..8]);
        self.0.store(progress!(slot, exit_code), &[exit_code, output_len, 0, 0]);
        self.0.word(progress!(slot, verdict)).store(verdict as u32, SeqCst);
        self.ring(Urgency::News);
    }

    /// It makes a system call only for the first of each urgency since the server last looked.
    pub fn ring(&self, urgency: Urgency) {
        let (bell, level) = (self.0.word(layout::BELL_OFFSET), urgency as u32);
        if bell.load(SeqCst) < level && bell.fetch_max(level, SeqCst) < level {
            wake(bell);
        }
    }
}

/// The server's side.
impl Segment {
    pub fn create() -> Result<(Self, OwnedFd)> {
        let (memory, file) = Shared::create("mesh-queue", OURS.len as usize)?;
        memory.store(0, &OURS);
        memory.word(layout::READY_OFFSET).store(1, Release);
        Ok((Self(memory), file))
    }

    /// [`announce`](Self::announce) must follow.
    pub fn publish(&self, tables: Tables<'_>) {
        let sequence = self.0.word(layout::TABLES_SEQUENCE_OFFSET);
        sequence.fetch_add(1, Relaxed);
        fence(Release);
        let counts = [
            self.put(OURS.platforms, tables.platforms),
            self.put(OURS.apps, tables.apps),
            self.put(OURS.versions, tables.versions),
            self.put(OURS.assignments, tables.assignments),
        ];
        self.0.store(layout::COUNTS_OFFSET, &counts);
        sequence.fetch_add(1, Release);
    }

    fn put<T: IntoBytes + Immutable>(&self, section: Section, records: &[T]) -> u32 {
        let count = u32::try_from(records.len()).ok().filter(|&count| count <= section.capacity);
        let count = count.expect("the server refuses what a table has no room for");
        self.0.store(section.at(0), records);
        count
    }

    /// For an empty slot.
    pub fn fill(&self, slot: usize, serial: u32, work: Work, input: &[u8]) {
        self.write_slot(slot, work, input);
        self.state_word(slot).store(State::Present { serial }.bits(), Release);
    }

    /// The same for a task that is running already.
    pub fn fill_reserved(
        &self,
        slot: usize,
        work: Work,
        holder: State,
        member: MemberId,
        now: Instant,
    ) {
        self.write_slot(slot, work, &[]);
        self.note_start(slot, member, now);
        self.state_word(slot).store(holder.bits(), Release);
    }

    fn write_slot(&self, slot: usize, work: Work, input: &[u8]) {
        let mut bytes = [0; INLINE];
        if let Some(bytes) = bytes.get_mut(..input.len()) {
            bytes.copy_from_slice(input);
        }
        self.0.write(OURS.slots.at(slot) + offset_of!(Slot, bytes), &bytes);
        // A taker that saw the slot's last task present may still be loading these.
        self.0.store(OURS.slots.at(slot) + offset_of!(Slot, work), &work);
        self.0.long_words(progress!(slot, began_ns), 1)[0].store(0, Relaxed);
        self.0.store(progress!(slot, member), &[0u8; size_of::<Progress>() - size_of::<u64>()]);
    }

    /// Says whether its state was still that.
    pub fn empty(&self, slot: usize, state: State) -> bool {
        self.state_word(slot)
            .compare_exchange(state.bits(), State::Empty.bits(), SeqCst, Relaxed)
            .is_ok()
    }

    pub fn set_used(&self, used: usize) {
        self.0
            .word(layout::USED_OFFSET)
            .store(used.try_into().expect("a slot's index is small"), Release);
    }

    pub fn announce(&self, processors: Processors) {
        self.0.word(layout::PROCESSORS_OFFSET).store(processors.0, Release);
        self.0.word(layout::FILLS_OFFSET).fetch_add(1, Release);
        wake(self.0.word(layout::FILLS_OFFSET));
    }

    /// Waits for news, or `most`. Unless a taker is idle, it then lets more `gather`.
    pub fn await_news(&self, most: Option<Duration>, gather: Duration) {
        let bell = self.0.word(layout::BELL_OFFSET);
        sleep(bell, 0, most);
        sleep(bell, Urgency::News as u32, Some(gather));
        bell.swap(0, SeqCst);
    }
}

fn sleep(word: &AtomicU32, seen: u32, most: Option<Duration>) {
    let most = most.and_then(|most| futex::Timespec::try_from(most).ok());
    let _ = futex::wait(word, futex::Flags::empty(), seen, most.as_ref());
}

fn wake(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), i32::MAX.cast_unsigned());
}
