//! Copying a field, and sharing it out anew.
//!
//! All loops pause in the same round for either. Their runners then hold rounds of their own, in which each
//! says what it holds. All draw the same conclusion from that, act on it, and meet again, until the newest
//! whole snapshot is shared out over just these members and is held twice. A death meanwhile only changes
//! the next conclusion.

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

use super::fetch::Fetcher;
use super::holding::{self, Holding, Next, Piece, Snapshot};
use super::neighbours::Neighbours;
use super::{FieldOutput, FieldPlan, HOLDING_BYTES, Members, SavedField, Share};
use crate::programs::backend::control::Control;
use crate::programs::backend::job::member_of;
use crate::programs::backend::records::PROGRAM_STATE;
use crate::programs::backend::saved::{self, Progress};
use crate::programs::backend::share::share_of;
use crate::programs::backend::{Inputs, News, Outcome, cuda};
use crate::programs::stored::checksum;

/// Steps go on for this many times as long as a copy took. So copies add under a tenth to a run, and a
/// loss costs under twenty copies' time.
const RUN_PER_COPY: u32 = 17;
/// A copy that has taken more than this many times as long as the last has met a stall.
const STALL: u32 = 4;
/// For a command to gather an output.
const OUTPUT_KEPT: Duration = Duration::from_secs(60);
/// A failure may be another member's death, which the next round shows. So many in one pause are not.
const MAX_FAILURES: u32 = 10;

/// All that a pause works with.
#[derive(Clone, Copy)]
pub(in crate::programs::backend) struct Pause<'a> {
    pub plan: &'a FieldPlan,
    pub inputs: Inputs<'a>,
    pub saved: Option<SavedField<'a>>,
    pub client: &'a Client,
    pub control: &'a Control,
    pub gpu: Option<&'a cuda::GpuProgram>,
    pub tell: &'a (dyn Fn(News) + Sync),
}

pub(in crate::programs::backend) struct Field<'a> {
    members: Members<'a>,
    fetcher: Fetcher<'a>,
    live: Option<Live>,
    /// The loop's count at the last pause.
    shares_given_up: u64,
    fallback: Option<Snapshot>,
    doubled: Option<Snapshot>,
    kept_for_output: Option<(Snapshot, Instant)>,
    copy_time: Option<Duration>,
}

/// What the loop works on.
struct Live {
    /// As of the last pause.
    snapshot: Snapshot,
    share: Share,
    neighbours: Neighbours,
}

/// One of the runners' rounds.
struct Meeting {
    reply: Reply,
    holdings: Vec<(MemberId, Holding)>,
}

impl Pause<'_> {
    fn me(&self) -> MemberId {
        member_of(self.client)
    }

    fn first_step(&self) -> u64 {
        self.saved.map_or(0, |saved| Progress::of(saved.state).steps)
    }
}

impl<'a> Field<'a> {
    pub(in crate::programs::backend) fn new(
        members: Members<'a>,
        fallback: Option<Snapshot>,
    ) -> Self {
        let fetcher = Fetcher::new(members.open);
        Self {
            members,
            fetcher,
            live: None,
            shares_given_up: 0,
            fallback,
            doubled: None,
            kept_for_output: None,
            copy_time: None,
        }
    }

    pub(in crate::programs::backend) fn output(&self, plan: &FieldPlan) -> Option<FieldOutput> {
        self.doubled.map(|snapshot| FieldOutput { snapshot, layout: plan.layout.clone() })
    }

    /// Leaves the mailbox for the loop to go on from. After an eviction or a dismissal, a request is open.
    pub(in crate::programs::backend) fn copy(&mut self, pause: Pause<'_>) -> Result<()> {
        let shares_given_up = pause.control.shares_given_up.load(Relaxed);
        let progress = Progress::read(pause.client);
        if std::mem::replace(&mut self.shares_given_up, shares_given_up) != shares_given_up {
            self.live = None;
        } else if let Some(Live { snapshot, .. }) = &mut self.live {
            snapshot.steps = progress.steps;
            snapshot.state_len = PROGRAM_STATE + offset(progress.state_bytes);
        }
        let agreed = self.agree(pause, progress.steps)?;
        let live = self.live.as_ref().filter(|_| agreed.is_some());
        Neighbours::announce(live.map(|live| &live.neighbours), pause.control);
        let Some((snapshot, took)) = agreed else {
            self.live = None;
            return Ok(());
        };
        self.give_output(pause, snapshot);

        let took =
            *self.copy_time.insert(self.copy_time.map_or(took, |last| took.min(last * STALL)));
        // A member alone has nobody to copy to.
        let after = if snapshot.sharers.count_ones() == 1 {
            u64::MAX / 2
        } else {
            (took * RUN_PER_COPY).as_nanos().try_into()?
        };
        pause.control.copy_after_ns.store(after, Relaxed);
        pause.control.field_sharers.store(snapshot.sharers, Relaxed);
        pause.control.taken.store(u64::from(pause.client.requested()) + 1, Release);
        Ok(())
    }

    /// Holds rounds until all can go on. Returns what from, and how long copying that took.
    fn agree(
        &mut self,
        pause: Pause<'_>,
        steps_before: u64,
    ) -> Result<Option<(Snapshot, Duration)>> {
        let mut began = Instant::now();
        self.keep_own_piece(pause, &saved::read(pause.client))?;
        // That of a new share. It goes into the mailbox last, since a newcomer may be handed the old one.
        let mut state = None;
        let mut is_lost = false;
        let mut failures = 0;
        while let Some(meeting) = self.meet(pause)? {
            let acted = match holding::decide(&meeting.holdings) {
                Next::GoOn(snapshot) => {
                    (self.doubled, self.fallback) = (Some(snapshot), None);
                    if meeting.holdings.iter().any(|(_, it)| it.wants_output != 0) {
                        self.kept_for_output = Some((snapshot, Instant::now()));
                    }
                    self.drop_pieces(pause, None);
                    saved::go_on(
                        pause.client,
                        state.as_deref(),
                        MemberSet::from_bits(snapshot.sharers),
                    );
                    tell_of_going_back(pause, steps_before, snapshot, is_lost);
                    return Ok(Some((snapshot, began.elapsed())));
                }
                Next::Double(snapshot) => {
                    self.drop_pieces(pause, Some(snapshot));
                    self.double(pause, snapshot)
                }
                Next::Share(from) => {
                    self.drop_pieces(pause, from);
                    is_lost |= from.is_none();
                    let shared = self.share(pause, from, &meeting);
                    // A later copy has none of that to do.
                    began = Instant::now();
                    shared.and_then(|loaded| self.keep_own_piece(pause, state.insert(loaded)))
                }
            };
            if let Err(error) = acted {
                failures += 1;
                if failures == MAX_FAILURES {
                    return Err(error);
                }
            }
        }
        Ok(None)
    }

    /// `None` leaves the rest to the loop.
    fn meet(&self, Pause { client, control, .. }: Pause<'_>) -> Result<Option<Meeting>> {
        let mut pieces = self.fetcher.pieces.keys().rev();
        let ours = Holding {
            live: self.live.as_ref().map(|live| live.snapshot).unwrap_or_default(),
            fallback: self.fallback.unwrap_or_default(),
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
        Ok(Some(Meeting { reply, holdings: members.iter().enumerate().map(read).collect() }))
    }

    fn keep_own_piece(&mut self, pause: Pause<'_>, state: &[u8]) -> Result<()> {
        let Some(Live { snapshot, share, .. }) = &mut self.live else { return Ok(()) };
        let own = snapshot.pieces().find(|piece| piece.owner() == pause.me());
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

    fn double(&mut self, pause: Pause<'_>, snapshot: Snapshot) -> Result<()> {
        if let Some(Err(error)) = self.live.as_ref().map(|live| live.neighbours.await_entry()) {
            // So all share it out again.
            self.live = None;
            return Err(error);
        }
        let is_due = |piece: &Piece| {
            piece.holders()[1] == pause.me() && !self.fetcher.pieces.contains_key(piece)
        };
        let Some(piece) = snapshot.pieces().find(is_due) else { return Ok(()) };
        let layout = &pause.plan.layout;
        let share = share_of(piece.owner(), MemberSet::from_bits(snapshot.owners), layout.rows());
        let file = new_file()?;
        let lent = OwnedFd::from(file.try_clone()?);
        self.fetcher.take(piece, snapshot.state_len + share.len() * layout.row_bytes(), file)?;
        (pause.tell)(News::Piece(piece, lent));
        Ok(())
    }

    /// Returns the state that goes with the new share.
    fn share(
        &mut self,
        pause: Pause<'_>,
        from: Option<Snapshot>,
        meeting: &Meeting,
    ) -> Result<Vec<u8>> {
        // First, since the memory may not hold both.
        self.live = None;
        let plan = pause.plan;
        let Reply { round, epoch, participants: sharers, .. } = meeting.reply;
        let owners = plan.owners(MemberSet::from_bits(sharers));
        let mut share = Share::new(plan, share_of(pause.me(), owners, plan.layout.rows()))?;
        let steps = from.map_or(pause.first_step(), |it| it.steps);
        let rows = plan.with_halos(&share.rows);
        let into = share.rows_mut(steps, rows.clone());
        let state = if let Some(from) = from {
            let holders = meeting.holders_of(from);
            let mut state = vec![0; from.state_len];
            self.fetcher.bytes(
                from.pieces().next().context("it has an owner")?,
                0,
                &mut state,
                holders,
            )?;
            self.fetcher.rows(from, &plan.layout, rows.start, into, holders)?;
            state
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
        let snapshot = Snapshot {
            steps,
            round,
            epoch,
            sharers,
            owners: owners.bits(),
            state_len: state.len(),
        };
        let neighbours = Neighbours::join(pause.me(), snapshot, plan, &self.members, pause.gpu)?;
        self.live = Some(Live { snapshot, share, neighbours });
        Ok(state)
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
        let digest = checksum(&[&saved::read(client)[PROGRAM_STATE..]]);
        let outcome = Outcome {
            steps: snapshot.steps,
            digest: Some(digest.into()),
            field: self.output(plan),
            ..Outcome::default()
        };
        tell(News::Output(number, outcome));
    }
}

impl Meeting {
    /// Those that have some of it here, or for a fallback all that ever had.
    fn holders_of(&self, snapshot: Snapshot) -> MemberSet {
        if self.holdings.iter().any(|(_, it)| it.fallback == snapshot) {
            return MemberSet::from_bits(snapshot.sharers);
        }
        let has_some = |(_, it): &&(MemberId, Holding)| {
            it.pieces.iter().any(|piece| piece.snapshot == snapshot)
        };
        self.holdings.iter().filter(has_some).map(|&(member, _)| member).collect()
    }
}

fn tell_of_going_back(
    pause: Pause<'_>,
    from: u64,
    Snapshot { steps, sharers, .. }: Snapshot,
    is_lost: bool,
) {
    if steps < from && MemberSet::from_bits(sharers).lowest() == Some(pause.me()) {
        let cause = if is_lost {
            "a share of its field and that share's copy are both lost"
        } else {
            "a member has left"
        };
        (pause.tell)(News::Note(format!(
            "{cause}, so it goes back from step {from} to step {steps}"
        )));
    }
}

fn new_file() -> Result<File> {
    Ok(memfd_create("mesh-field", MemfdFlags::CLOEXEC)
        .context("cannot copy its field; raise `ulimit -n`")?
        .into())
}
