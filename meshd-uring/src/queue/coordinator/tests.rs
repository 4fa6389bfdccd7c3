//! Where tasks go, with the test in the place of the server and of two members' agents.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mesh_core::MemberId;
use mesh_core::queue::{Processors, Verdict, Work};
use meshd_client::control::{Daemon, MemberStatus, Stock};
use meshd_client::queue::segment::Segment;

use super::{AgentHandle, Coordinator, News};
use crate::queue::protocol::{End, Order, Report};
use crate::queue::recipe::{Batch, BatchId, Recipe, Run, Tasks};
use crate::queue::shared::SharedState;
use crate::supervise::channel::{self, Channel};
use crate::supervise::inbox::Inbox;
use crate::supervise::line::Whereabouts;

const GRACE: Duration = Duration::from_secs(600);

fn shared() -> Arc<SharedState> {
    let (segment, segment_file) = Segment::create().unwrap();
    Arc::new(SharedState {
        daemon: Daemon { dir: "/nonexistent".into() },
        member: MemberId::new(0).unwrap(),
        roster: Vec::new(),
        state_dir: "/nonexistent".into(),
        segment,
        segment_file,
        overflows: Default::default(),
        whys: Default::default(),

        coordinator: Inbox::new().unwrap().post(),
        last_ticket: 0.into(),
        mandate: Default::default(),
        agents: Default::default(),
        stored_agents: 0.into(),
        collections: 0.into(),
        recorded: 0.into(),
    })
}

struct Script<'a> {
    coordinator: Coordinator<'a>,
    agents: Vec<Channel>,
    slots_used: usize,
}

impl<'a> Script<'a> {
    /// Each member has offered that many slots.
    fn new(shared: &'a Arc<SharedState>, slots: [u32; 2]) -> Self {
        let mut script =
            Self { coordinator: Coordinator::new(shared), agents: vec![], slots_used: 0 };
        for (id, slots) in slots.into_iter().enumerate() {
            let (ours, theirs) = UnixStream::pair().unwrap();
            script.coordinator.members[id].status = Some(MemberStatus { id, ..Default::default() });
            let line = Channel::new(ours, channel::End::Coordinator, GRACE).into();
            let whereabouts = Whereabouts {
                member: id,
                host: String::new(),
                name: id.to_string(),
                grace: GRACE,
                token: Some([0; 16]),
            };
            let agent = AgentHandle::new(MemberId::new(id).unwrap(), line, whereabouts);
            script.coordinator.agents.push(AgentHandle { noted_in: Some(0), ..agent });
            script.agents.push(Channel::new(theirs, channel::End::Agent, GRACE));
            script.say(
                id,
                &Report::Offer {
                    stock: Stock { slots, ..Stock::default() }.into(),
                    is_drained: false,
                    takes_runs_ahead: id == 0,
                },
            );
        }
        script
    }

    /// Its tasks go into the next slots. Each is a retry that failed on `avoids`, if that is given.
    fn submit(&mut self, id: u32, priority: i32, tasks: u32, avoids: Option<u8>) {
        let recipe = Recipe {
            name: None,
            ranks: None,
            after: Vec::new(),
            verdict: None,
            cancelled: 0,
            tasks: Tasks::Array(vec![Run { first: 1, step: 1, count: tasks.into() }]),
            app: "default".into(),
            priority,
            deadline: None,
            estimate: None,
            retries: None,
            is_reliable: false,
            on: None,
            on_hosts: Vec::new(),
            gpus: None,
            gpu_memory: 0,
            grace: GRACE,
            snapshot: None,
            synced: None,
            kept: Default::default(),
            stands_alone: true,
            member: None,
            number: None,
            joined_as: None,
        };
        let batch = Batch {
            id,
            name: BatchId { member: 0, number: id },
            app: 0,
            recipe,
            attributes: Default::default(),
            has_command: true,
            is_resumed: false,
        };
        let segment = &self.coordinator.shared.segment;
        for index in 0..tasks {
            let work =
                Work { batch: id, index, avoids: avoids.map_or(0, |it| it + 1), ..Work::default() };
            segment.fill(self.slots_used, index + 1, work, &[]);
            self.slots_used += 1;
        }
        segment.set_used(self.slots_used);
        segment.announce(Processors::ANY);
        self.coordinator.take_news(News::Batch(batch.into()));
        self.coordinator.review_batch(id, Instant::now());
    }

    fn say(&mut self, member: usize, report: &Report) {
        self.agents[member].send(report);
        self.agents[member].flush();
        self.coordinator.agents[member].line.channel.receive();
        self.coordinator.hear(member);
    }

    /// The slots whose tasks each member is told to run, once it has taken its briefs.
    fn assigned(&mut self) -> [Vec<usize>; 2] {
        let (mut slots, mut is_settled) = ([vec![], vec![]], false);
        while !std::mem::replace(&mut is_settled, true) {
            self.coordinator.assign(Instant::now());
            for (member, slots) in slots.iter_mut().enumerate() {
                self.coordinator.agents[member].line.channel.flush();
                self.agents[member].receive();
                while let Some((order, _)) = self.agents[member].next().unwrap() {
                    is_settled = false;
                    match order {
                        Order::Brief { batch, .. } => {
                            self.say(member, &Report::Briefed { batch, obstacle: None })
                        }
                        Order::Run(run) => slots.push(run.slot),
                        _ => {}
                    }
                }
            }
        }
        slots
    }

    fn verdict(&self, slot: usize) -> u32 {
        self.coordinator.shared.segment.progress(slot).verdict
    }
}

#[test]
fn members_take_turns_up_to_their_slots_and_an_end_frees_one() {
    let shared = shared();
    let mut script = Script::new(&shared, [1, 3]);
    script.submit(1, 0, 6, None);
    assert_eq!(script.assigned(), [vec![0], vec![1, 2, 3]]);
    script.say(
        0,
        &Report::Ended {
            slot: 0,
            end: End::Exited { code: 0, cause: None },
            waited: Duration::ZERO,
        },
    );
    assert_eq!(script.verdict(0), Verdict::Exited as u32);
    assert_eq!(script.assigned(), [vec![4], vec![]]);
}

#[test]
fn a_later_batch_of_higher_priority_goes_first() {
    let shared = shared();
    let mut script = Script::new(&shared, [2, 0]);
    script.submit(1, 0, 2, None);
    script.submit(2, 5, 1, None);
    assert_eq!(script.assigned(), [vec![2, 0], vec![]]);
}

#[test]
fn a_retry_avoids_the_member_where_it_failed_unless_there_is_no_other() {
    for (slots, expected) in [([4, 1], [vec![], vec![0]]), ([4, 0], [vec![0, 1], vec![]])] {
        let shared = shared();
        let mut script = Script::new(&shared, slots);
        script.submit(1, 0, 2, Some(0));
        assert_eq!(script.assigned(), expected);
    }
}

#[test]
fn a_refused_task_is_returned_and_those_of_a_failed_agent_are_lost() {
    let shared = shared();
    let mut script = Script::new(&shared, [1, 1]);
    script.submit(1, 0, 2, None);
    assert_eq!(script.assigned(), [vec![0], vec![1]]);
    script.say(0, &Report::Ended { slot: 0, end: End::Refused, waited: Duration::ZERO });
    script.say(1, &Report::Failed("out of memory".into()));
    script.coordinator.settle_doubts(None);
    assert_eq!(
        [0, 1].map(|slot| script.verdict(slot)),
        [Verdict::Returned as u32, Verdict::Lost as u32]
    );
}

#[test]
fn short_tasks_are_sent_ahead_to_an_agent_that_takes_them_while_they_keep_ending() {
    let (soon, long_ago) = (Instant::now() + GRACE, Instant::now() - GRACE);
    for (seconds, ended_at, ahead) in
        [(0.1, soon, vec![2]), (10.0, soon, vec![]), (0.1, long_ago, vec![])]
    {
        let shared = shared();
        let mut script = Script::new(&shared, [1, 1]);
        script.submit(1, 0, 6, None);
        assert_eq!(script.assigned(), [vec![0], vec![1]]);
        script.coordinator.batches.get_mut(&1).unwrap().successes =
            (100, seconds, Default::default());
        script.coordinator.members.iter_mut().for_each(|member| member.ended_at = Some(ended_at));
        assert_eq!(script.assigned(), [ahead, vec![]]);
    }
}

#[test]
fn a_task_that_comes_back_from_ahead_leaves_its_batch_the_next_free_slot() {
    let shared = shared();
    let mut script = Script::new(&shared, [1, 0]);
    script.submit(1, 5, 4, None);
    script.submit(2, 0, 1, None);
    assert_eq!(script.assigned(), [vec![0], vec![]]);
    script.coordinator.batches.get_mut(&1).unwrap().successes = (100, 0.1, Default::default());
    script.coordinator.members[0].ended_at = Some(Instant::now() + GRACE);
    assert_eq!(script.assigned(), [vec![1], vec![]]);
    script.say(0, &Report::Ended { slot: 1, end: End::Refused, waited: Duration::ZERO });
    script.coordinator.members[0].ended_at = None;
    script.coordinator.agents[0].stock.as_mut().unwrap().slots = 2;
    assert_eq!(script.assigned(), [vec![2], vec![]]);
}

#[test]
fn a_batch_that_is_retried_after_a_cancel_waits_for_the_end_of_its_killed_tasks() {
    let shared = shared();
    let mut script = Script::new(&shared, [1, 1]);
    script.submit(1, 0, 1, None);
    assert_eq!(script.assigned(), [vec![0], vec![]]);
    script.coordinator.take_news(News::Over(1));
    script.submit(1, 0, 1, None);
    assert_eq!(script.assigned(), [Vec::<usize>::new(), vec![]]);
    let end = End::Exited { code: 137, cause: None };
    script.say(0, &Report::Ended { slot: 0, end, waited: Duration::ZERO });
    assert_eq!(script.assigned(), [vec![1], vec![]]);
}
