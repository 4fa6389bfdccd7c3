//! What the agent says of its tasks. It keeps all that until it is on disk, to say it again to a successor.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::exec::Stream;
use crate::queue::log::Log;
use crate::queue::protocol::{Adoptee, End, Report, Resumed, Run};
use crate::supervise::channel::Channel;

struct Task {
    /// In the present coordinator's segment. A successor gives it another, or none.
    slot: Option<usize>,
    about: Adoptee,
    began: Instant,
    logs: [Log; 2],
    /// With how long it had waited for a slot.
    end: Option<(End, Duration)>,
}

/// Tasks go by tickets here, since a slot is used again before its last task is on disk.
#[derive(Default)]
pub(super) struct Reports {
    tasks: HashMap<usize, Task>,
    last_ticket: usize,
    /// In the order in which their ends were sent.
    unrecorded: VecDeque<usize>,
    stage: Stage,
}

#[derive(Default, PartialEq)]
enum Stage {
    #[default]
    Usual,
    /// The successor has yet to say which tasks it takes.
    Adopted,
    /// Some that it does not take have yet to end.
    Resuming,
}

impl Reports {
    pub(super) fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Of the task that runs for that slot.
    pub(super) fn ticket(&self, slot: usize) -> Option<usize> {
        self.tasks.iter().find(|(_, it)| it.slot == Some(slot) && it.end.is_none()).map(|it| *it.0)
    }

    /// Returns its ticket.
    pub(super) fn add(&mut self, run: &Run, batch: &str) -> usize {
        self.last_ticket += 1;
        let (ticket, &Run { number, attempt, .. }) = (self.last_ticket, run);
        let about = Adoptee {
            ticket,
            batch: batch.into(),
            number,
            attempt,
            gpus: run.demand.gpus,
            age: Duration::ZERO,
        };
        let task = Task {
            slot: Some(run.slot),
            about,
            began: Instant::now(),
            logs: Default::default(),
            end: None,
        };
        self.tasks.insert(ticket, task);
        ticket
    }

    pub(super) fn output(
        &mut self,
        channel: &mut Channel,
        ticket: u64,
        stream: Stream,
        bytes: &[u8],
    ) {
        let Some(task) = usize::try_from(ticket).ok().and_then(|it| self.tasks.get_mut(&it)) else {
            return;
        };
        task.logs[stream as usize].push(bytes);
        if let Some(slot) = task.slot {
            channel.send_with(&Report::Output { slot, stream, cut: 0 }, bytes);
        }
    }

    pub(super) fn end(&mut self, channel: &mut Channel, ticket: usize, end: End, waited: Duration) {
        let Some(task) = self.tasks.get_mut(&ticket) else { return };
        (task.about.age, task.end) = (task.began.elapsed(), Some((end.clone(), waited)));
        if let Some(slot) = task.slot {
            channel.send(&Report::Ended { slot, end, waited });
            self.unrecorded.push_back(ticket);
        }
        self.finish_resuming(channel);
    }

    pub(super) fn forget(&mut self, count: usize) {
        for ticket in self.unrecorded.drain(..count.min(self.unrecorded.len())) {
            self.tasks.remove(&ticket);
        }
    }

    pub(super) fn greet_successor(&mut self, channel: &mut Channel) {
        // The last coordinator may have sent those elsewhere since.
        self.tasks.retain(|_, task| !matches!(task.end, Some((End::Refused, _))));
        for task in self.tasks.values_mut() {
            task.slot = None;
            if task.end.is_none() {
                task.about.age = task.began.elapsed();
            }
        }
        (self.unrecorded, self.stage) = (VecDeque::new(), Stage::Adopted);
        channel.send(&Report::Adopted(self.tasks.values().map(|it| it.about.clone()).collect()));
    }

    pub(super) fn resume(&mut self, channel: &mut Channel, resumed: &[Resumed]) {
        for &Resumed { ticket, slot, .. } in resumed {
            let Some(task) = self.tasks.get_mut(&ticket) else { continue };
            task.slot = Some(slot);
            for (stream, log) in
                [Stream::Out, Stream::Err].into_iter().zip(&task.logs).filter(|it| it.1.len() > 0)
            {
                channel.send_with(&Report::Output { slot, stream, cut: log.cut }, &log.bytes);
            }
            if let Some((end, waited)) = task.end.clone() {
                channel.send(&Report::Ended { slot, end, waited });
                self.unrecorded.push_back(ticket);
            }
        }
        self.stage = Stage::Resuming;
        self.finish_resuming(channel);
    }

    fn finish_resuming(&mut self, channel: &mut Channel) {
        if self.stage == Stage::Resuming {
            self.tasks.retain(|_, task| task.slot.is_some() || task.end.is_none());
            if self.tasks.values().all(|task| task.slot.is_some()) {
                self.stage = Stage::Usual;
                channel.send(&Report::Resumed);
            }
        }
    }
}
