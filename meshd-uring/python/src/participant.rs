//! A participant whose waits release the GIL and answer signals.

use std::path::PathBuf;

use meshd_client::attached::early_copy::EarlyCopy;
use meshd_client::attached::foreign::{self, Memory};
use meshd_client::{Error, GroupSpec, MemberSet, Operation, attached};
use pyo3::prelude::*;
use pyo3::types::{PyMemoryView, PyTuple};

use crate::arguments::{self, member};
use crate::error::raise;
use crate::ids;
use crate::outcome::Outcome;
use crate::region::Region;
use crate::round::Round;
use crate::waiting::{Exclusive, in_spells};

type Object<'py> = Bound<'py, PyAny>;
type Tuple<'py> = Bound<'py, PyTuple>;
/// One that waits, and can be made again after a timeout.
type Call<T> = fn(&mut attached::Participant) -> Result<T, Error>;

#[pyclass(frozen, module = "meshd._native")]
pub(crate) struct Participant {
    #[pyo3(get)]
    id: u32,
    memory: Memory,
    inside: Exclusive<Inside>,
}

struct Inside {
    participant: attached::Participant,
    in_flight: Option<Round>,
}

#[pymethods]
impl Participant {
    #[new]
    fn new(
        py: Python<'_>,
        name: &str,
        participants: Option<Vec<i64>>,
        part_capacity: i64,
        state_len: i64,
        timing: (Option<f64>, Option<f64>, String),
        dir: Option<PathBuf>,
    ) -> PyResult<Self> {
        let dir = dir.unwrap_or_else(meshd_client::default_dir);
        let participants: MemberSet = match participants {
            Some(ids) => ids.into_iter().map(member).collect::<PyResult<_>>()?,
            None => foreign::roster(&dir).map_err(raise)?,
        };
        let mut spec = GroupSpec::new(name, participants, arguments::size(part_capacity)?)
            .with_state(arguments::size(state_len)?);
        let (period, deadline, on_late) = (timing.0, timing.1, arguments::on_late(&timing.2)?);
        spec.period = period.map(arguments::time).transpose()?;
        spec.deadline = deadline.map(arguments::time).transpose()?.map(|time| (time, on_late));
        let participant = py.detach(|| attached::Participant::join(dir, &spec)).map_err(raise)?;
        Ok(Self {
            id: participant.id().into(),
            memory: Memory::of(&participant).clone(),
            inside: Exclusive::new(
                Inside { participant, in_flight: None },
                "the group was left; join it anew",
            ),
        })
    }

    /// Where parts go, where results come, and the state.
    fn regions<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyMemoryView>>> {
        let regions = [Memory::part, Memory::result, Memory::state];
        regions.into_iter().map(|find| Region::view(py, &self.memory, find)).collect()
    }

    fn stop_borrowing(&self) {
        self.memory.stop_borrowing();
    }

    fn enter<'py>(&self, py: Python<'py>, timeout: Option<f64>) -> PyResult<Tuple<'py>> {
        let entry = self.call(py, timeout, attached::Participant::enter)?;
        let participants = ids(py, entry.participants)?;
        (entry.round.0, entry.epoch.0, participants, entry.handed_over).into_pyobject(py)
    }

    fn await_start(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        self.call(py, timeout, attached::Participant::await_start)
    }

    fn is_behind(&self) -> PyResult<bool> {
        self.inside.with(|inside| Ok(inside.participant.is_behind()))
    }

    fn start_all_reduce(
        &self,
        part: &Object<'_>,
        out: Option<&Object<'_>>,
        reduction: &str,
        element: Option<&str>,
    ) -> PyResult<()> {
        self.start(part.py(), all_reduce_of(part, out, reduction, element)?)
    }

    /// Unlike a start and a wait, it may write to `out` all along.
    fn all_reduce(
        &self,
        part: &Object<'_>,
        out: Option<&Object<'_>>,
        reduction: &str,
        element: Option<&str>,
        timeout: Option<f64>,
    ) -> PyResult<Outcome> {
        let (py, mut round) = (part.py(), all_reduce_of(part, out, reduction, element)?);
        self.inside.with(|inside| {
            let early_copy = round.start_early_copy(py, &mut inside.participant)?;
            if early_copy.is_none() {
                round.start(py, &mut inside.participant).map_err(raise)?;
            }
            inside.in_flight = Some(round);
            self.end_round(py, inside, timeout, early_copy)
        })
    }

    fn start_all_gather(&self, part: &Object<'_>, out: Option<&Object<'_>>) -> PyResult<()> {
        self.start(part.py(), Round::new(|_| Ok(Operation::AllGather), part, out)?)
    }

    fn start_broadcast(
        &self,
        part: &Object<'_>,
        out: Option<&Object<'_>>,
        root: i64,
    ) -> PyResult<()> {
        self.start(part.py(), Round::new(|_| member(root).map(Operation::Broadcast), part, out)?)
    }

    fn start_barrier(&self, py: Python<'_>) -> PyResult<()> {
        self.start(py, Round::BARRIER)
    }

    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Outcome> {
        self.inside.with(|inside| self.end_round(py, inside, timeout, None))
    }

    fn close(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        self.call(py, timeout, attached::Participant::close)
    }

    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        self.inside.end(py)
    }
}

impl Participant {
    fn call<T: Send>(&self, py: Python<'_>, timeout: Option<f64>, call: Call<T>) -> PyResult<T> {
        self.inside.with(|inside| wait(py, &mut inside.participant, timeout, call)?.map_err(raise))
    }

    fn end_round(
        &self,
        py: Python<'_>,
        Inside { participant, in_flight }: &mut Inside,
        timeout: Option<f64>,
        mut early_copy: Option<EarlyCopy>,
    ) -> PyResult<Outcome> {
        let ended = wait(py, participant, timeout, |participant| {
            early_copy.as_mut().map_or(Ok(()), |it| it.await_reply(participant))?;
            let outcome = participant.wait()?;
            let by_id = foreign::lengths(&outcome).unwrap_or_default();
            let lengths = outcome.participants.iter().map_while(|id| by_id.get(id.index()));
            let lengths: Vec<_> = lengths.map(|&len| u32::from_le_bytes(len)).collect();
            Ok((outcome.round, outcome.epoch, outcome.participants, lengths, outcome.bytes.len()))
        });
        let is_delivered = early_copy.is_some();
        if let Some(early_copy) = early_copy {
            let end = if matches!(ended, Ok(Ok(_))) { EarlyCopy::finish } else { EarlyCopy::undo };
            let participant = &mut *participant;
            py.detach(move || end(early_copy, participant));
        }
        let ended = ended?;
        // Only a wait that can be resumed still holds on to the caller's arrays.
        let arrays = in_flight.take_if(|_| !matches!(ended, Err(Error::TimedOut)));
        let (round, epoch, participants, lengths, len) = ended.map_err(raise)?;
        let arrays = arrays.unwrap_or(Round::BARRIER);
        let result =
            if is_delivered { arrays.into_out(py) } else { arrays.deliver(py, &self.memory, len) }?;
        Ok(Outcome {
            round: round.0,
            epoch: epoch.0,
            participants,
            result: result.unbind(),
            lengths,
        })
    }

    fn start(&self, py: Python<'_>, round: Round) -> PyResult<()> {
        self.inside.with(|inside| {
            round.start(py, &mut inside.participant).map_err(raise)?;
            inside.in_flight = Some(round);
            Ok(())
        })
    }
}

fn all_reduce_of(
    part: &Object<'_>,
    out: Option<&Object<'_>>,
    reduction: &str,
    element: Option<&str>,
) -> PyResult<Round> {
    let reduction = arguments::reduction(reduction)?;
    let operation =
        |part: &_| Ok(Operation::AllReduce(reduction, arguments::element(element, part)?));
    Round::new(operation, part, out)
}

fn wait<T: Send>(
    py: Python<'_>,
    participant: &mut attached::Participant,
    timeout: Option<f64>,
    mut call: impl FnMut(&mut attached::Participant) -> Result<T, Error> + Send,
) -> PyResult<Result<T, Error>> {
    in_spells(py, timeout, |spell| {
        participant.set_timeout(Some(spell));
        call(participant)
    })
}
