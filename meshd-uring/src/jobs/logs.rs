//! Merging what the members have spooled of a job's output.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufReader, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use meshd_client::control::Daemons;
use meshd_client::control::call::Call;
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::record::{Record, Spooler};
use super::spool::{Piece, Reader};
use crate::exec::{LineWriter, Stream};
use crate::supervise::CALL_TIMEOUT;
use crate::supervise::line::find_host;

const FOLLOW_PERIOD: Duration = Duration::from_millis(100);

/// After the reply, each byte that is sent is answered with the pieces that are new, and an end.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReadSpools {
    job: String,
    /// The member's id when it wrote them.
    member: usize,
    rank: Option<u32>,
}
impl_call!(ReadSpools as "Jobs" / "Spools" => ());

#[derive(Clone, Copy, Default)]
pub(crate) struct Selection {
    pub follows: bool,
    pub rank: Option<u32>,
    /// So many of the last lines that are there at the start.
    pub tail: Option<usize>,
    pub timestamps: bool,
}

pub(crate) type Output<'a> = &'a mut dyn FnMut(Stream, &[u8]) -> Result<()>;

/// The helper's side.
pub(super) fn send(state_dir: &Path, request: &ReadSpools, mut to: &UnixStream) -> Result<()> {
    let mut reader = Reader::new(state_dir, &request.job, request.member);
    ReadSpools::reply(to, &())?;
    while to.read(&mut [0])? > 0 {
        let mut buffer = BufWriter::new(to);
        let is_wanted = |piece: &Piece| request.rank.is_none() || piece.rank == request.rank;
        reader.read(|piece| if is_wanted(&piece) { piece.write(&mut buffer) } else { Ok(()) })?;
        Piece::write_end(&mut buffer)?;
        buffer.flush()?;
    }
    Ok(())
}

type Line = (Stream, Vec<u8>);

/// Lines on their way out. It holds the last few back while it has a `tail`.
pub(crate) struct Lines<'a> {
    to: Output<'a>,
    tail: Option<(usize, VecDeque<Line>)>,
}

impl<'a> Lines<'a> {
    pub(crate) fn new(tail: Option<usize>, to: Output<'a>) -> Self {
        Self { to, tail: tail.map(|count| (count, VecDeque::new())) }
    }

    pub(crate) fn add(&mut self, stream: Stream, bytes: &[u8]) -> Result<()> {
        let Some((count, held)) = &mut self.tail else { return (self.to)(stream, bytes) };
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            match held.back_mut() {
                Some((its, last)) if *its == stream && !last.ends_with(b"\n") => last.extend(line),
                _ => held.push_back((stream, line.into())),
            }
            held.drain(..held.len().saturating_sub(*count));
        }
        Ok(())
    }

    /// Later lines go out at once.
    pub(crate) fn release(&mut self) -> Result<()> {
        let mut held = self.tail.take().into_iter().flat_map(|(_, held)| held);
        held.try_for_each(|(stream, line)| (self.to)(stream, &line))
    }
}

struct Merger<'a> {
    daemons: &'a Daemons,
    selection: Selection,
    lines: Lines<'a>,
    writers: [LineWriter; 2],
    /// By stream, whether its last line has yet to end.
    is_open: [bool; 2],
    /// `None` for a member that is out of reach.
    sources: BTreeMap<Spooler, Option<BufReader<UnixStream>>>,
}

/// `refresh` gives the job's record as it is now, and `warn` gets a line for each part that is missing.
pub(crate) fn merge(
    daemons: &Daemons,
    (mut record, refresh): (Record, &dyn Fn() -> Result<Record>),
    selection: Selection,
    to: Output<'_>,
    warn: &mut dyn FnMut(String),
) -> Result<Record> {
    let (writers, is_open, sources) = Default::default();
    let mut merger = Merger {
        daemons,
        selection,
        lines: Lines::new(selection.tail, to),
        writers,
        is_open,
        sources,
    };
    loop {
        merger.pass(&record, warn)?;
        merger.lines.release()?;
        if !selection.follows || record.summary.is_over() {
            return Ok(record);
        }
        std::thread::sleep(FOLLOW_PERIOD);
        record = refresh()?;
    }
}

impl Merger<'_> {
    fn open(&self, job: &str, spooler: &Spooler) -> Result<BufReader<UnixStream>> {
        let roster: Vec<_> =
            self.daemons.status()?.members.into_iter().map(|it| it.address).collect();
        let member =
            find_host(&roster, spooler.member, &spooler.host).context("it has left the fleet")?;
        let stream = self.daemons.open(member)?;
        ReadSpools { job: job.into(), member: spooler.member, rank: self.selection.rank }
            .call_within(CALL_TIMEOUT, &stream)?;
        Ok(BufReader::new(stream))
    }

    /// All that is new.
    fn pass(&mut self, record: &Record, warn: &mut dyn FnMut(String)) -> Result<()> {
        let mut lose = |spooler: &Spooler, why: anyhow::Error| {
            warn(format!(
                "the output on {} (member {}) is out of reach: {why:#}",
                spooler.host, spooler.member
            ));
        };
        for spooler in record.spoolers.iter().flatten() {
            if !self.sources.contains_key(spooler) {
                let source =
                    self.open(&record.summary.id, spooler).map_err(|why| lose(spooler, why));
                self.sources.insert(spooler.clone(), source.ok());
            }
        }
        let mut sources = std::mem::take(&mut self.sources);
        for source in sources.values().flatten() {
            let _ = source.get_ref().write_all(&[0]);
        }
        let mut next = |spooler: &Spooler, source: &mut Option<BufReader<UnixStream>>| {
            Piece::read(source.as_mut()?).unwrap_or_else(|error| {
                lose(spooler, error.into());
                *source = None;
                None
            })
        };
        let mut heads: Vec<_> = sources
            .iter_mut()
            .map(|(spooler, source)| (next(spooler, source), spooler, source))
            .collect();
        while let Some((head, spooler, source)) = heads
            .iter_mut()
            .filter(|it| it.0.is_some())
            .min_by_key(|it| it.0.as_ref().map(|it| it.time_us))
        {
            let piece = std::mem::replace(head, next(spooler, source)).expect("it was chosen");
            self.print(record.has_tags(), &piece)?;
        }
        self.sources = sources;
        Ok(())
    }

    fn print(&mut self, tags: bool, piece: &Piece) -> Result<()> {
        let (at, mut text) = (piece.stream as usize, Vec::new());
        self.writers[at].write(piece.rank.map(u64::from), tags, &piece.bytes, &mut text)?;
        if !self.selection.timestamps {
            return self.lines.add(piece.stream, &text);
        }
        // Past the year 9999 it could not be printed.
        let time = SystemTime::UNIX_EPOCH + Duration::from_micros(piece.time_us.min(1 << 57));
        let stamp = format!("{} ", humantime::format_rfc3339_millis(time));
        for line in text.split_inclusive(|&byte| byte == b'\n') {
            let is_start = !std::mem::replace(&mut self.is_open[at], !line.ends_with(b"\n"));
            self.lines.add(
                piece.stream,
                &[if is_start { stamp.as_bytes() } else { &[] }, line].concat(),
            )?;
        }
        Ok(())
    }
}
