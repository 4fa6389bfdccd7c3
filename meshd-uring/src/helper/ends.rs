//! How jobs and batches have ended, for the work that comes after them.

use mesh_core::MemberId;
use mesh_core::job::JobState;
use meshd_client::control::Daemon;
use meshd_client::control::call::Call;

use crate::after::{Ends, Source};
use crate::jobs::record::Summary;
use crate::jobs::requests::List;
use crate::jobs::steward::client as steward;
use crate::queue::requests::{BatchListing, BatchState, ListBatches};
use crate::queue::visit::Visit;
use crate::supervise::CALL_TIMEOUT;

pub(super) fn list(daemon: &Daemon, source: Source) -> Option<Ends> {
    let of_job = |job: Summary| {
        let end = job.is_over().then(|| job.state == JobState::Succeeded.name());
        (job.id, end)
    };
    let of_batch = |batch: BatchListing| {
        (batch.id, batch.state.is_over().then_some(batch.state == BatchState::Succeeded))
    };
    match source {
        Source::Jobs(None) => {
            let (jobs, staleness) = steward::ask(daemon, &steward::List).ok()??;
            staleness.is_none().then(|| jobs.into_iter().map(of_job).collect())
        }
        Source::Jobs(Some(member)) => {
            let helper = daemon.open(MemberId::new(member)?).ok()?;
            Some(
                List.call_within(CALL_TIMEOUT, &helper)
                    .ok()?
                    .jobs
                    .into_iter()
                    .map(of_job)
                    .collect(),
            )
        }
        Source::Queue(member) => {
            let request = ListBatches { only_open: false };
            let visit =
                Visit::begin(&daemon.clone().into(), MemberId::new(member)?, &request).ok()??;
            visit.stream.get_ref().set_read_timeout(Some(CALL_TIMEOUT)).ok()?;
            visit
                .staleness()
                .is_none()
                .then(|| visit.items().map(|it| it.ok().map(of_batch)).collect())?
        }
    }
}
