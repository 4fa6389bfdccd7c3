//! A program's field on this member: copying it, and sharing it out anew.
//!
//! All loops pause in the same round for either. Their runners then hold rounds of their own, in which each
//! says what it holds. All draw the same conclusion from that, act on it, and meet again, until the newest
//! whole snapshot is shared out over just these members and is held twice. A death meanwhile only changes
//! the next conclusion.

mod fetch;
mod holding;
mod memory;

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use mesh_core::mailbox::{ENTER, Reply, ReplyKind};
use mesh_core::{MemberId, MemberSet, Operation};
use meshd_client::mailbox::{Client, offset};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::control::Control;
use super::job::member_of;
use super::records::PROGRAM_STATE;
use super::saved::{self, Progress};
use super::share::share_of;
use super::{Inputs, News, Outcome, cuda};
use crate::programs::arrays::{Array, Layout};
pub(crate) use fetch::{Fetcher, GetBytes, Open};
pub(crate) use holding::Piece;
use holding::{Holding, Next, Snapshot};
pub(super) use memory::Share;

/// The runners' part.
pub(super) const HOLDING_BYTES: usize = size_of::<Holding>();
/// Steps go on for this many times as long as a copy took. So copies add under a tenth to a run, and a
/// loss costs under twenty copies' time.
const RUN_PER_COPY: u32 = 17;
/// For a command to gather an output.
const OUTPUT_KEPT: Duration = Duration::from_secs(60);
/// Fetches in a row that may fail with nobody gone.
const FRUITLESS_FETCHES: u32 = 5;

#[derive(Clone, PartialEq)]
pub(crate) struct FieldPlan {
    pub layout: Layout,
    pub halo: usize,
    /// `None` for zeros.
    pub start: Option<Array>,
}

/// An output that is still in its pieces.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FieldOutput {
    pub snapshot: Snapshot,
    pub layout: Layout,
}

impl FieldPlan {
    /// The first sharers, as many as can have a share as long as a halo.
    pub(super) fn owners(&self, sharers: MemberSet) -> MemberSet {
        sharers
            .iter()
            .take(self.layout.rows().checked_div(self.halo).unwrap_or(usize::MAX).max(1))
            .collect()
    }

    /// A share with its halos, as far as the field goes.
    fn with_halos(&self, rows: &std::ops::Range<usize>) -> std::ops::Range<usize> {
        let halo = if rows.is_empty() { 0 } else { self.halo };
        rows.start.saturating_sub(halo)..self.layout.rows().min(rows.end + halo)
    }

    fn sizes(&self) -> [usize; 2] {
        [self.layout.rows(), self.layout.row_bytes()]
    }
}

impl FieldOutput {
    /// From all its owners at once.
    pub(crate) fn gather(&self, open: Open<'_>) -> Result<Vec<u8>> {
        let (snapshot, sizes @ [rows, row_bytes]) =
            (self.snapshot, [self.layout.rows(), self.layout.row_bytes()]);
        let (owners, mut bytes) =
            (MemberSet::from_bits(snapshot.owners), vec![0; self.layout.bytes()]);
        let mut rest = &mut bytes[..];
        let shares = owners.iter().map(|owner| {
            let share = share_of(owner, owners, rows);
            (share.start, rest.split_off_mut(..share.len() * row_bytes).expect("the shares add up"))
        });
        let holders = MemberSet::from_bits(snapshot.sharers);
        let fetch = |(first, into)| Fetcher::new(open).rows(snapshot, sizes, first, into, holders);
        meshd_base::threads::each(shares, fetch).into_iter().collect::<Result<()>>()?;
        Ok(bytes)
    }
}

/// What a field starts from, where it has no snapshot.
#[derive(Clone, Copy)]
pub(crate) struct SavedField<'a> {
    pub state: &'a [u8],
    pub rows: &'a [u8],
}

type Holdings = Vec<(MemberId, Holding)>;

/// All that a pause works with.
#[derive(Clone, Copy)]
pub(super) struct Pause<'a> {
    pub plan: &'a FieldPlan,
    pub inputs: Inputs<'a>,
    pub saved: Option<SavedField<'a>>,
    pub client: &'a Client,
    pub control: &'a Control,
    pub gpu: Option<&'a cuda::GpuProgram>,
    pub tell: &'a (dyn Fn(News) + Sync),
}

pub(super) struct Field<'a> {
    fetcher: Fetcher<'a>,
    /// The loop's share, as of the last pause.
    live: Option<(Snapshot, Share)>,
    /// The loop's count then.
    entries: u64,
    doubled: Option<Snapshot>,
    kept_for_output: Option<(Snapshot, Instant)>,
}

impl<'a> Field<'a> {
    pub(super) fn new(open: Open<'a>) -> Self {
        Self {
            fetcher: Fetcher::new(open),
            live: None,
            entries: 0,
            doubled: None,
            kept_for_output: None,
        }
    }

    pub(super) fn output(&self, plan: &FieldPlan) -> Option<FieldOutput> {
        self.doubled.map(|snapshot| FieldOutput { snapshot, layout: plan.layout.clone() })
    }

    /// Leaves the mailbox for the loop to go on from. After an eviction or a dismissal, a request is open.
    pub(super) fn copy(&mut self, pause: Pause<'_>) -> Result<()> {
        let (mut began, progress) = (Instant::now(), Progress::read(pause.client));
        let entries = pause.control.entries.load(Relaxed);
        if std::mem::replace(&mut self.entries, entries) != entries {
            self.live = None;
        } else if let Some((snapshot, _)) = &mut self.live {
            (snapshot.steps, snapshot.state_len) =
                (progress.steps, PROGRAM_STATE + offset(progress.state_bytes));
        }
        self.keep_own_piece(pause, &saved::read(pause.client))?;
        let (mut state, mut failures, mut is_lost) = (None, 0, false);
        let snapshot = loop {
            let Some((reply, holdings)) = self.meet(pause)? else {
                self.live = None;
                return Ok(());
            };
            let (participants, next) =
                (MemberSet::from_bits(reply.participants), holding::decide(&holdings));
            let newest = match next {
                Next::Double(snapshot) | Next::GoOn(snapshot) => Some(snapshot),
                Next::Share(from) => from,
            };
            if let Next::GoOn(snapshot) = next {
                self.doubled = newest;
                if holdings.iter().any(|(_, it)| it.wants_output != 0) {
                    self.kept_for_output = Some((snapshot, Instant::now()));
                }
            }
            self.drop_pieces(pause, newest);
            let acted = match next {
                Next::GoOn(snapshot) => break snapshot,
                Next::Double(snapshot) => self.double(pause, snapshot)?,
                Next::Share(from) => {
                    is_lost |= from.is_none() && progress.steps > Self::first_step(pause);
                    let shared = self.share(pause, from, &reply, participants)?;
                    // A later copy has none of this to do.
                    began = Instant::now();
                    shared.and_then(|loaded| self.keep_own_piece(pause, state.insert(loaded)))
                }
            };
            failures = if acted.is_ok() { 0 } else { failures + 1 };
            if failures == FRUITLESS_FETCHES {
                return acted;
            }
        };

        let sharers = MemberSet::from_bits(snapshot.sharers);
        if snapshot.steps < progress.steps && sharers.lowest() == Some(member_of(pause.client)) {
            let cause = if is_lost {
                "a share of its field and that share's copy are both lost"
            } else {
                "a member has left"
            };
            (pause.tell)(News::Note(format!(
                "{cause}, so it goes back from step {} to step {}",
                progress.steps, snapshot.steps
            )));
        }
        saved::go_on(pause.client, state.as_deref(), sharers);
        self.give_output(pause, snapshot);
        let after = if sharers.len() > 1 {
            began.elapsed() * RUN_PER_COPY
        } else {
            Duration::from_hours(24 * 365)
        };
        pause.control.copy_after_ns.store(after.as_nanos().try_into()?, Relaxed);
        pause.control.taken.store(u64::from(pause.client.requested()) + 1, Release);
        Ok(())
    }

    fn first_step(pause: Pause<'_>) -> u64 {
        pause.saved.map_or(0, |saved| Progress::of(saved.state).steps)
    }

    /// One round. `None` leaves the rest to the loop.
    fn meet(&self, Pause { client, control, .. }: Pause<'_>) -> Result<Option<(Reply, Holdings)>> {
        let mut pieces = self.fetcher.pieces.keys().rev();
        let ours = Holding {
            live: self.live.as_ref().map(|&(snapshot, _)| snapshot).unwrap_or_default(),
            wants_output: (control.outputs_wanted.load(Acquire)
                != control.outputs_made.load(Relaxed))
            .into(),
            pieces: [(); _].map(|()| pieces.next().copied().unwrap_or_default()),
        };
        client.memory().store(offset(client.header().part_offset), &ours);
        client.request(Operation::AllGather.code(), HOLDING_BYTES.try_into()?);
        if !client
            .await_reply_unless(client.requested(), || control.is_dismissed())
            .unwrap_or(false)
        {
            return Ok(None);
        }
        let reply = client.latest_reply();
        let members = MemberSet::from_bits(reply.participants);
        if reply.kind == ReplyKind::Evicted as u32 {
            client.request(ENTER, 0);
            return Ok(None);
        } else if reply.kind != ReplyKind::Result as u32
            || offset(reply.len) != members.len() * HOLDING_BYTES
        {
            bail!("the members did not all pause to copy its field; run it with --check");
        }
        let result = offset(client.header().result_offset);
        let read = |(at, member)| (member, client.memory().load(result + at * HOLDING_BYTES));
        Ok(Some((reply, members.iter().enumerate().map(read).collect())))
    }

    fn keep_own_piece(&mut self, pause: Pause<'_>, state: &[u8]) -> Result<()> {
        let Some((snapshot, share)) = &mut self.live else { return Ok(()) };
        let own = snapshot.pieces().find(|piece| piece.owner() == member_of(pause.client));
        if let Some(piece) = own.filter(|piece| !self.fetcher.pieces.contains_key(piece)) {
            let mut file = new_file()?;
            file.write_all(state)?;
            share
                .write(snapshot.steps, &file)
                .context("cannot copy its field; free some memory, or add members")?;
            (pause.tell)(News::Piece(piece, file.try_clone()?.into()));
            self.fetcher.pieces.insert(piece, file);
        }
        Ok(())
    }

    fn drop_pieces(&mut self, pause: Pause<'_>, newest: Option<Snapshot>) {
        self.kept_for_output.take_if(|(_, since)| since.elapsed() > OUTPUT_KEPT);
        let kept = [newest, self.doubled, self.kept_for_output.map(|(snapshot, _)| snapshot)];
        self.fetcher.pieces.retain(|piece, _| kept.contains(&Some(piece.snapshot)));
        (pause.tell)(News::PiecesKept(self.fetcher.pieces.keys().copied().collect()));
    }

    /// The inner error may be another member's death.
    fn double(&mut self, pause: Pause<'_>, snapshot: Snapshot) -> Result<Result<()>> {
        let is_due = |piece: &Piece| {
            piece.holders()[1] == member_of(pause.client)
                && !self.fetcher.pieces.contains_key(piece)
        };
        let Some(piece) = snapshot.pieces().find(is_due) else { return Ok(Ok(())) };
        let ([rows, row_bytes], file) = (pause.plan.sizes(), new_file()?);
        let share = share_of(piece.owner(), MemberSet::from_bits(snapshot.owners), rows);
        let lent = OwnedFd::from(file.try_clone()?);
        let taken = self.fetcher.take(piece, snapshot.state_len + share.len() * row_bytes, file);
        Ok(taken.map(|()| (pause.tell)(News::Piece(piece, lent))))
    }

    /// Returns the state that goes with the new share. The inner error may be another member's death.
    fn share(
        &mut self,
        pause: Pause<'_>,
        from: Option<Snapshot>,
        reply: &Reply,
        sharers: MemberSet,
    ) -> Result<Result<Vec<u8>>> {
        // First, since the memory may not hold both.
        self.live = None;
        let (plan, owners) = (pause.plan, pause.plan.owners(sharers));
        let mut share =
            Share::new(plan, share_of(member_of(pause.client), owners, plan.layout.rows()))?;
        let (steps, rows) =
            (from.map_or(Self::first_step(pause), |it| it.steps), plan.with_halos(&share.rows));
        let into = share.rows_mut(steps, rows.clone());
        let state = if let Some(from) = from {
            let (mut state, first) =
                (vec![0; from.state_len], from.pieces().next().context("it has an owner")?);
            let fetched = self.fetcher.bytes(first, 0, &mut state, sharers);
            match fetched
                .and_then(|()| self.fetcher.rows(from, plan.sizes(), rows.start, into, sharers))
            {
                Ok(()) => state,
                Err(error) => return Ok(Err(error)),
            }
        } else {
            let given = plan.start.as_ref().map(|array| pause.inputs.bytes_of(array));
            if let Some(all) = pause.saved.map(|saved| saved.rows).or(given) {
                into.copy_from_slice(&all[rows.start * plan.layout.row_bytes()..][..into.len()]);
            }
            (pause.tell)(News::Reshared);
            pause.saved.map_or(vec![0; PROGRAM_STATE], |saved| saved.state.into())
        };
        pause.gpu.map_or(Ok(()), |gpu| share.move_to(gpu))?;
        share.announce(pause.control);
        let (round, epoch, state_len) = (reply.round, reply.epoch, state.len());
        self.live = Some((
            Snapshot {
                steps,
                round,
                epoch,
                sharers: sharers.bits(),
                owners: owners.bits(),
                state_len,
            },
            share,
        ));
        Ok(Ok(state))
    }

    /// The rounds have made the snapshot stable.
    fn give_output(
        &self,
        Pause { plan, client, control, tell, .. }: Pause<'_>,
        snapshot: Snapshot,
    ) {
        let number = control.outputs_wanted.load(Acquire);
        let is_due = number != control.outputs_made.load(Relaxed)
            && snapshot.steps >= control.output_after.load(Relaxed);
        if !is_due || self.kept_for_output.is_none_or(|(kept, _)| kept != snapshot) {
            return;
        }
        control.outputs_made.store(number, Release);
        if control.saves.load(Relaxed) == number
            && let Ok(Some(state)) = saved::save(client, Progress::read(client).edition)
        {
            tell(News::State(state));
        }
        let mut digest = flate2::Crc::new();
        digest.update(&saved::read(client)[PROGRAM_STATE..]);
        let (steps, digest) = (snapshot.steps, Some(digest.sum().into()));
        tell(News::Output(
            number,
            Outcome { steps, digest, field: self.output(plan), ..Outcome::default() },
        ));
    }
}

fn new_file() -> Result<File> {
    Ok(memfd_create("mesh-field", MemfdFlags::CLOEXEC)
        .context("cannot copy its field; raise `ulimit -n`")?
        .into())
}
