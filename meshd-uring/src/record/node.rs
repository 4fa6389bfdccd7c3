//! The thread that keeps this member's place in the record. It never waits for the disk.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::Result;
use mesh_core::{Capabilities, MemberId, MemberSet};
use meshd_client::control::{Daemon, MemberStatus, Status};
use protobuf::Message as _;
use raft::SnapshotStatus;
use raft::eraftpb::{self, MessageType};

use super::disk::{self, Done, Job};
use super::elections::Elections;
use super::founding::ANSWER_TIME;
use super::peers::{Arrival, Message, Peers, Standing};
use super::replica::{Replica, Reply};
use super::requests::{Overview, Place};
use super::seats::{self, VoterId};
use super::{Change, Known, PATIENCE, Shared, TITLE, snapshot};
use crate::supervise::channel::{self, readable};
use crate::supervise::inbox::Inbox;
use crate::supervise::views::Views;

/// A fleet that has just been started has this long to form.
const FORMING: Duration = Duration::from_secs(2);
/// A lack of voters is believed once it has lasted this long, since links come and go with a restart.
const DOUBT: Duration = Duration::from_millis(150);
/// After the last change, before the file is made small.
const IDLE: Duration = Duration::from_secs(1);
/// After a snapshot that was not taken.
const SNAPSHOT_PAUSE: Duration = Duration::from_secs(1);
/// Each of a leader's tries renews it. With no leader, nothing would show that the cause has passed.
const SNAPSHOT_TROUBLE_LIFETIME: Duration = Duration::from_secs(10);

/// Between two tries to open a copy, doubling.
const REOPEN_PAUSES: std::ops::Range<Duration> =
    Duration::from_millis(250)..Duration::from_secs(30);

pub(super) enum Event {
    Wake,
    View,
    Wanted(Sender<()>),
    Link(MemberId, UnixStream),
    Propose(Change, Reply),
    Disk(Result<Done, String>),
    Snapshot { record: String, message: Box<eraftpb::Message>, changes: File },
    SnapshotUnwritable(String),
    SnapshotSent(VoterId, SnapshotStatus),
    Show(Sender<Overview>),
    Recover(Sender<Result<usize, String>>),
}

pub(super) struct Node {
    daemon: Daemon,
    pub shared: Arc<Shared>,
    pub inbox: Inbox<Event>,
    views: Views,
    pub status: Status,
    /// The names of its hosts.
    pub roster: Vec<String>,
    /// The other members that the daemon can reach, and that can hold a record.
    pub reach: MemberSet,
    pub member: MemberId,
    pub id: VoterId,
    pub peers: Peers,
    /// On the state directory.
    pub lock: Option<File>,
    pub replica: Option<Replica>,
    pub elections: Elections,
    /// Why the copy cannot be opened or written.
    pub trouble: Option<String>,
    pub cannot_read: bool,
    /// Why the last snapshot could not be written, and when that is forgotten. Unlike `trouble` it turns
    /// no entries away, since another leader's log may still reach this copy.
    snapshot_trouble: Option<(String, Instant)>,
    /// When to try again to open the copy, and the pause after that.
    reopening: Option<(Instant, Duration)>,
    shortage: Option<String>,
    pub started_at: Instant,
    /// Until then, somebody waits for a leader.
    wanted_until: Option<Instant>,
    /// Since then, some member that we dial has not answered.
    unanswered_since: Option<Instant>,
    /// This member has been told to serve its own work.
    was_alone: bool,
    hopeless_since: Option<Instant>,
    tidy_at: Option<Instant>,
    /// Those that hear when this turn's place is known.
    waiting: Vec<Sender<()>>,
}

impl Node {
    pub(super) fn new(daemon: &Daemon, shared: Arc<Shared>, inbox: Inbox<Event>) -> Result<Self> {
        let post = inbox.post();
        let views = Views::subscribe(&daemon.clone().into(), move || post.send(Event::View))?;
        let status = views.latest()?;
        let member = status.members[status.id].member();
        let mut this = Self {
            daemon: daemon.clone(),
            shared,
            inbox,
            views,
            status,
            roster: Vec::new(),
            reach: MemberSet::EMPTY,
            member,
            id: seats::new_id(member),
            peers: Peers::new(member),
            lock: None,
            replica: None,
            elections: Elections::default(),
            trouble: None,
            cannot_read: false,
            snapshot_trouble: None,
            reopening: None,
            shortage: None,
            started_at: Instant::now(),
            wanted_until: None,
            unanswered_since: None,
            was_alone: false,
            hopeless_since: None,
            tidy_at: None,
            waiting: Vec::new(),
        };
        this.roster = this.hosts();
        this.follow_view();
        Ok(this)
    }

    pub(super) fn run(mut self) -> Result<()> {
        self.load();
        loop {
            let due_at = self.turn(Instant::now());
            self.peers.flush();
            let mut files: Vec<_> = self.peers.channels().map(|it| it.interest()).collect();
            files.push(readable(&self.inbox));
            channel::wait(&mut files, due_at)?;
            let ready: Vec<_> = files.iter().map(|file| !file.revents().is_empty()).collect();
            let arrivals = self.peers.receive(&ready);
            self.inbox.take().into_iter().for_each(|event| self.take_event(event));
            arrivals.into_iter().for_each(|arrival| self.take_arrival(arrival));
        }
    }

    /// Says when the next is needed.
    fn turn(&mut self, now: Instant) -> Option<Instant> {
        self.wanted_until.take_if(|until| now >= *until);
        self.snapshot_trouble.take_if(|(_, until)| now >= *until);
        self.replica.iter_mut().for_each(Replica::advance);
        self.reopen(now);
        self.find_record();
        let is_closed = self.trouble.is_some() && self.replica.is_none();
        self.reopening = is_closed.then(|| self.reopening.unwrap_or((now, REOPEN_PAUSES.start)));
        let election_at = self.keep_leader(now);
        let is_idle = self.tidy_at.take_if(|at| now >= *at).is_some();
        let fellows: Vec<_> = self.fellows().map(|(member, it)| (member, it.id)).collect();
        let had_confirmation = self.replica.as_ref().map(|it| (it.confirmed_at, it.leads()));
        if let Some(replica) = &mut self.replica {
            replica.advance();
            replica.compact(fellows.iter().map(|it| it.1), is_idle);
            is_idle.then(|| replica.disk.send(Job::Tidy));
        }
        // A sole voter elects and confirms itself with no word from anybody.
        let has_news =
            self.replica.as_ref().map(|it| (it.confirmed_at, it.leads())) != had_confirmation;

        let standing = self.standing();
        let dials = standing.wants && !standing.has_majority
            || self.replica.as_ref().is_some_and(|it| it.is_voter(self.id))
            || !standing.has_log
                && self.in_reach().any(|(_, it)| it.wants && !it.has_log)
                && self.is_lowest();
        self.peers.announce(standing);
        let dial_at = dials.then(|| self.peers.dial(&self.daemon, self.reach)).flatten();
        let is_unanswered = dials && !self.silent().is_empty();
        self.unanswered_since = is_unanswered.then(|| self.unanswered_since.unwrap_or(now));
        let answer_at =
            self.unanswered_since.map(|since| since + ANSWER_TIME).filter(|at| *at > now);
        for message in
            self.replica.as_mut().map(|it| std::mem::take(&mut it.outbox)).unwrap_or_default()
        {
            self.send(fellows.iter().find(|it| it.1 == message.to).map(|it| it.0), message);
        }
        let look_at = self.publish(now);
        [
            election_at,
            self.reopening.map(|it| it.0),
            dial_at,
            answer_at,
            look_at,
            self.tidy_at,
            self.snapshot_trouble.as_ref().map(|it| it.1),
            has_news.then_some(now),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// A full disk may have room again, and while others lead nobody asks us.
    fn reopen(&mut self, now: Instant) {
        if let Some((at, pause)) = self.reopening.as_mut().filter(|it| now >= it.0) {
            (*at, *pause) = (now + *pause, REOPEN_PAUSES.end.min(2 * *pause));
            self.trouble.take_if(|_| self.replica.is_none());
            self.load();
        }
    }

    fn is_lowest(&self) -> bool {
        (self.reach.with(self.member) & self.eligible()).lowest() == Some(self.member)
    }

    fn follow_view(&mut self) {
        let Ok(status) = self.views.latest() else { return };
        // With a view, a member that is only linked has just been voted out, or is about to come in.
        let is_there = |it: &&MemberStatus| match status.quorum {
            true => matches!(&*it.state, "up" | "suspect"),
            false => status.is_present(it),
        };
        let holders =
            status.members.iter().filter(is_there).filter(|it| it.has(Capabilities::RECORD));
        self.reach = holders.map(MemberStatus::member).collect::<MemberSet>().without(self.member);
        self.peers.forget_failures(MemberSet::first(status.members.len()) - self.reach);
        self.status = status;
    }

    /// The members that may vote. One that has never been met may turn out to be no daemon.
    pub(super) fn eligible(&self) -> MemberSet {
        let may = |it: &&MemberStatus| {
            !it.is_nonvoter && (it.backend.is_none() || it.has(Capabilities::RECORD))
        };
        self.status.members.iter().filter(may).map(MemberStatus::member).collect()
    }

    pub(super) fn standing_of(&self, member: MemberId) -> Option<&Standing> {
        self.peers.standing(member).filter(|_| self.reach.contains(member))
    }

    pub(super) fn in_reach(&self) -> impl Iterator<Item = (MemberId, &Standing)> {
        self.reach.iter().filter_map(|member| Some((member, self.peers.standing(member)?)))
    }

    /// Those of them that have our record.
    pub(super) fn fellows(&self) -> impl Iterator<Item = (MemberId, &Standing)> {
        let own = self.replica.as_ref().map(|it| &it.identity.founding.id);
        self.in_reach()
            .filter(move |(_, it)| own.is_some() && it.founding.as_ref().map(|it| &it.id) == own)
    }

    pub(super) fn troubles(&self) -> impl Iterator<Item = (MemberId, &String)> {
        let own = self.trouble.as_ref().or(self.snapshot_trouble.as_ref().map(|it| &it.0));
        let others = self.in_reach().filter_map(|(member, it)| Some((member, it.hindrance()?)));
        own.map(|why| (self.member, why)).into_iter().chain(others)
    }

    /// The fellows that can keep up with a leader.
    pub(super) fn sound_fellows(&self) -> impl Iterator<Item = VoterId> {
        self.fellows().filter(|(_, it)| it.hindrance().is_none()).map(|(_, it)| it.id)
    }

    /// Those in reach that have yet to say what they have.
    pub(super) fn silent(&self) -> MemberSet {
        self.reach - self.in_reach().map(|(member, _)| member).collect()
    }

    pub(super) fn has_all_answers(&self) -> bool {
        self.silent().is_empty()
            || self.unanswered_since.is_some_and(|since| since.elapsed() >= ANSWER_TIME)
    }

    pub(super) fn standing(&self) -> Standing {
        let replica = self.replica.as_ref();
        let is_sound = self.trouble.is_none() && self.snapshot_trouble.is_none();
        let is_joining = self.shared.is_joining.load(Relaxed);
        Standing {
            id: self.id,
            founding: replica.map(|it| it.identity.founding.clone()),
            has_log: replica.is_some_and(Replica::has_log),
            has_seen_log: replica.is_some_and(|it| it.identity.has_seen_log),
            cannot_read: self.cannot_read && self.trouble.is_some(),
            leaderless_at: replica.filter(|it| it.leader().is_none()).map(Replica::last),
            has_majority: replica.is_some_and(|it| {
                it.is_majority(self.sound_fellows().chain(is_sound.then_some(self.id)))
            }),
            leads: replica.is_some_and(Replica::leads),
            serves_in: self.elections.serves_in,
            wants: self.wanted_until.is_some() || is_joining || self.was_alone,
            is_joining,
            trouble: self.trouble.clone(),
            snapshot_trouble: self.snapshot_trouble.clone().map(|it| it.0),
        }
    }

    fn send(&mut self, to: Option<MemberId>, message: eraftpb::Message) {
        let Some(replica) = &mut self.replica else { return };
        let (id, is_snapshot) = (message.to, message.msg_type == MessageType::MsgSnapshot);
        let Some(member) = to else {
            replica.raft.report_unreachable(id);
            return replica.raft.report_snapshot(id, SnapshotStatus::Failure);
        };
        if !is_snapshot {
            return self.peers.send(member, &Message::Raft, &disk::encode(&message));
        }
        let (daemon, shared, post) = (self.daemon.clone(), self.shared.clone(), self.inbox.post());
        let record = replica.identity.founding.id.clone();
        let started = meshd_base::threads::spawn(move || {
            let status =
                match snapshot::send(&daemon, &shared.state_dir, (member, &record), message) {
                    Ok(()) => SnapshotStatus::Finish,
                    Err(_) => {
                        std::thread::sleep(SNAPSHOT_PAUSE);
                        SnapshotStatus::Failure
                    }
                };
            post.send(Event::SnapshotSent(id, status));
        });
        if started.is_err() {
            replica.raft.report_snapshot(id, SnapshotStatus::Failure);
        }
    }

    fn take_arrival(&mut self, Arrival { member, record, message, bytes }: Arrival) {
        let is_ours = |it: &&mut Replica| Some(&it.identity.founding.id) == record.as_ref();
        match (message, self.replica.as_mut().filter(is_ours)) {
            (Message::Recover, _) => self.refound(),
            // What was sent to it before may have been dropped.
            (Message::Standing(_), Some(replica)) => replica.raft.ping(),
            (Message::Raft, Some(replica)) if self.reach.contains(member) => {
                let Ok(message) = eraftpb::Message::parse_from_bytes(&bytes) else { return };
                let from = message.from;
                // Entries that cannot be written would pile up.
                let is_unwritable =
                    self.trouble.is_some() && message.msg_type == MessageType::MsgAppend;
                if message.to == self.id && !is_unwritable {
                    replica.step(message);
                }
                if replica.leader() == Some(from) {
                    self.elections.heard_at = Some(Instant::now());
                }
            }
            _ => {}
        }
    }

    fn take_event(&mut self, event: Event) {
        let now = Instant::now();
        match (event, &mut self.replica) {
            (Event::View, _) => {
                self.follow_view();
                self.replica.iter_mut().for_each(|it| it.raft.ping());
            }
            (Event::Wanted(reply), _) => {
                self.wanted_until = Some(now + PATIENCE);
                // Its user may have mended what was wrong.
                self.trouble.take_if(|_| self.replica.is_none());
                self.load();
                self.waiting.push(reply);
            }
            (Event::Link(member, stream), _) => self.peers.add(member, stream),
            (Event::Propose(change, reply), _) => match (self.refusal(), &mut self.replica) {
                (None, Some(replica)) => replica.propose(change.into(), reply),
                (why, _) => _ = reply.send(Err(anyhow::Error::msg(why.unwrap_or_default()))),
            },
            (Event::Disk(Ok(mut done)), Some(replica)) => {
                (self.trouble, self.shortage) = (None, done.shortage.take());
                self.snapshot_trouble.take_if(|_| done.applied.is_some());
                self.tidy_at = done.applied.map(|_| now + IDLE).or(self.tidy_at);
                replica.take_done(done);
            }
            (Event::Disk(Err(why)), Some(_)) => self.trouble = Some(why),
            (Event::Snapshot { record, message, changes }, Some(replica))
                if replica.identity.founding.id == record && message.to == self.id =>
            {
                replica.step_snapshot(*message, changes)
            }
            (Event::SnapshotUnwritable(why), _) => {
                self.snapshot_trouble = Some((why, now + SNAPSHOT_TROUBLE_LIFETIME))
            }
            (Event::SnapshotSent(id, status), Some(replica)) => {
                replica.raft.report_snapshot(id, status)
            }
            (Event::Show(reply), _) => _ = reply.send(self.overview()),
            (Event::Recover(reply), _) => {
                let recovered = self.recover();
                let is_ours = recovered == Ok(self.member.index());
                let _ = reply.send(recovered);
                is_ours.then(|| self.refound());
            }
            _ => {}
        }
    }

    pub(super) fn drop_disk_events(&mut self) {
        let (events, post) = (self.inbox.take(), self.inbox.post());
        events.into_iter().filter(|it| !matches!(it, Event::Disk(_))).for_each(|it| post.send(it));
    }

    fn leader(&self) -> Option<MemberId> {
        let own = self.replica.as_ref().filter(|it| it.has_log()).map(|it| &it.identity.founding);
        let others = self.in_reach().filter(|(_, it)| own.is_none() || it.founding.as_ref() == own);
        let others = others.filter_map(|(member, it)| Some((it.serves_in?, member)));
        self.elections.serves_in.map(|_| self.member).or(others.max().map(|(_, member)| member))
    }

    /// Why no leader can be had as the fleet is now.
    fn hopelessness(&self) -> Option<String> {
        let own = self.standing();
        let all = || self.in_reach().map(|(_, it)| it).chain([&own]);
        let has_record = all().any(|it| it.has_log || it.has_seen_log);
        if all().any(|it| it.has_majority) || !self.has_all_answers() {
            None
        } else if let Some((member, why)) = self.troubles().next() {
            Some(format!("{TITLE} has no majority: on member {member}, {why}"))
        } else if !self.status.quorum {
            Some("the fleet has no quorum, and so its record has no majority; start the members that `mesh status` shows absent".into())
        } else if let Some(member) = self.silent().lowest() {
            Some(format!(
                "member {member} does not say whether it holds {TITLE}; see its daemon's log, or stop it"
            ))
        } else {
            has_record.then(|| format!(
                "{TITLE} has no majority; start the members that hold it, or if they or their disks are gone for good, run `mesh record recover`"
            ))
        }
    }

    fn is_alone(&self) -> bool {
        let can_found = !self.has_released_daemon() && self.is_quorum(self.reach.with(self.member));
        !super::is_in(&self.shared.state_dir)
            && self.in_reach().all(|(_, it)| it.founding.is_none())
            && (self.was_alone || self.status.quorum && self.has_all_answers() && !can_found)
    }

    /// Tells the other threads where the services are. Says when to look again.
    fn publish(&mut self, now: Instant) -> Option<Instant> {
        let leader = self.leader();
        let hopeless = leader.is_none().then(|| self.hopelessness()).flatten();
        self.hopeless_since = hopeless.as_ref().map(|_| self.hopeless_since.unwrap_or(now));
        let forming_until = (!self.status.quorum).then_some(self.started_at + FORMING);
        let believed_at = self
            .hopeless_since
            .map(|since| forming_until.into_iter().fold(since + DOUBT, Ord::max));
        let place = match leader {
            Some(member) if member == self.member => Some(Place::Here),
            Some(member) => Some(Place::At(member.index())),
            None if self.is_alone() => Some(Place::Alone),
            None => {
                hopeless.filter(|_| believed_at.is_some_and(|at| now >= at)).map(Place::Nowhere)
            }
        };
        if let Some(Place::Nowhere(_)) = place {
            self.reseat_for_new_roster();
        }
        let is_open = place.is_none() && (self.wanted_until.is_some() || believed_at.is_some());
        self.wanted_until.take_if(|_| leader.is_some());
        self.was_alone = place == Some(Place::Alone);
        let known = Known {
            place,
            term: self.elections.serves_in.unwrap_or(0),
            has_newcomer: self.shared.is_joining.load(Relaxed)
                || self.in_reach().any(|(_, it)| it.is_joining),
            shortage: self.shortage.clone(),
        };
        let mut shared = self.shared.known.lock().expect("nobody panics");
        if *shared != known {
            *shared = known;
            self.shared.changed.notify_all();
        }
        drop(shared);
        self.waiting.drain(..).for_each(|reply| _ = reply.send(()));
        is_open.then(|| believed_at.filter(|at| *at > now).unwrap_or(now + DOUBT))
    }

    fn overview(&self) -> Overview {
        let replica = self.replica.as_ref();
        let ids =
            self.fellows().map(|(member, it)| (member, it.id)).chain([(self.member, self.id)]);
        let seated =
            ids.filter(|&(_, id)| replica.is_some_and(|it| it.conf().voters.contains(&id)));
        let mut voters: Vec<_> = seated.map(|(member, _)| member.index()).collect();
        voters.sort_unstable();
        let seats = replica
            .into_iter()
            .flat_map(|it| &it.conf().voters)
            .filter(|&&id| !seats::is_double(id));
        let set_aside = disk::list_set_aside(&self.shared.state_dir);
        Overview {
            id: replica.map(|it| it.identity.founding.id.clone()),
            leader: self.leader().map(MemberId::index),
            problem: self.leader().is_none().then(|| self.hopelessness()).flatten(),
            missing_voters: seats.count() - voters.len(),
            voters,
            troubles: self.troubles().map(|(member, why)| (member.index(), why.clone())).collect(),
            set_aside: set_aside.iter().map(|it| it.display().to_string()).collect(),
        }
    }
}
