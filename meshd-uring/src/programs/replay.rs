//! Going through a recording, and saying how its steps came out.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::ExitStatus;

use anyhow::{Context, Result, anyhow, bail};
use meshd_base::memory::Pages;
use meshd_base::user_text::note;
use meshd_client::port::Spec;

use super::agent::{crash, source_line};
use super::backend::{
    self, Finding, Inputs, Package, Recorded, Remains, ReplayPage, Replayer, Settings, read_event,
};
use super::protocol::Failure;
use super::recording::{Content, Reader};
use super::stored::DAMAGED;
use super::table::Table;

pub(crate) struct Replay<'a> {
    pub page: &'a ReplayPage,
    /// What to run in place of an edition's code.
    pub code: &'a dyn Fn(Package) -> Result<Package>,
    /// The process traps before the first call of this step or a later one.
    pub stop_at: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Replayed {
    pub steps: u64,
    /// The count of steps at its start and its end.
    pub span: Option<(u64, u64)>,
    pub editions: usize,
    pub lost: u64,
    pub first_other_part: Option<u64>,
    /// `None` for a field.
    pub output: Option<Table>,
}

struct Player<'a> {
    replay: Replay<'a>,
    inputs: Inputs<'a>,
    ports: &'a [Spec],
    editions: BTreeMap<u64, (Package, Settings)>,
    replayer: Option<Replayer<'a>>,
    replayed: Replayed,
}

fn open(path: &Path) -> Result<Reader> {
    Reader::new(File::open(path).map_err(|error| anyhow!("{error}; check the path"))?)
}

impl Replay<'_> {
    pub(crate) fn run(self, path: &Path) -> Result<Replayed> {
        let mut reader = open(path)?;
        let ports = reader.header.ports.clone();
        reader.file.seek(SeekFrom::Start(reader.input_at))?;
        let input = reader.header.input.read(&mut reader.file)?;
        // On a member, arrays are aligned.
        let mut aligned = Pages::new(input.arrays.bytes.len())?;
        aligned.as_mut()[..input.arrays.bytes.len()].copy_from_slice(&input.arrays.bytes);
        let inputs = Inputs { bytes: aligned.as_ref(), ..input.borrowed() };

        let (editions, replayed) = Default::default();
        let mut player =
            Player { replay: self, inputs, ports: &ports, editions, replayer: None, replayed };
        // A call waits here until the looks within it have been read too.
        let mut pending = Vec::new();
        while let Some(entry) = reader.next_entry()? {
            match entry.content {
                Content::Edition { id, settings } => {
                    _ = player.editions.insert(id, (Package::read(&mut reader.file)?, settings))
                }
                Content::Events { lost } => {
                    player.replayed.lost += lost;
                    reader.read(&entry, &mut pending)?;
                    let played = player.play(&pending, false)?;
                    pending.drain(..played);
                }
            }
        }
        player.play(&pending, true)?;
        if reader.is_cut_short() {
            note("the recording ends within an entry, which is left out");
        }
        let output =
            player.replayer.as_mut().context("it has no step; see `mesh program logs`")?.output();
        Ok(Replayed { output, ..player.replayed })
    }
}

impl Player<'_> {
    /// Returns how many of the bytes it has used. Unless they are the last, it leaves the last event and
    /// its looks.
    fn play(&mut self, all: &[u8], is_last: bool) -> Result<usize> {
        let (mut bytes, mut used, mut events) = (all, 0, Vec::new());
        while !bytes.is_empty() {
            let at = all.len() - bytes.len();
            let event = read_event(&mut bytes).context(DAMAGED)?;
            if !event.is_look() {
                self.take(&events)?;
                events.clear();
                used = at;
            }
            events.push(event);
        }
        if is_last { self.take(&events).map(|()| all.len()) } else { Ok(used) }
    }

    fn take(&mut self, events: &[Recorded<'_>]) -> Result<()> {
        let [event, looks @ ..] = events else { return Ok(()) };
        let is_new = |id: &u64| self.replayer.as_ref().is_none_or(|it| it.edition() != *id);
        if let Some(id) = event.edition().filter(is_new) {
            let (package, settings) = self.editions.get(&id).context(DAMAGED)?;
            let plan = backend::plan(
                &(self.replay.code)(package.clone())?,
                self.inputs,
                self.ports,
                settings,
            )?;
            self.replayer = Some(Replayer::new(id, plan, self.inputs, self.replay.page)?);
            self.replayed.editions += 1;
        }
        let (replayer, step) = (self.replayer.as_mut().context(DAMAGED)?, event.steps());
        if self.replay.stop_at.take_if(|at| event.is_call() && step >= *at).is_some() {
            nix::sys::signal::raise(nix::sys::signal::SIGTRAP)?;
        }
        match replayer.take(*event, looks)? {
            Finding::Nothing => {}
            Finding::Stepped => {
                self.replayed.steps += 1;
                self.replayed.span.get_or_insert((step, step)).1 = step + 1;
            }
            Finding::OtherPart => _ = self.replayed.first_other_part.get_or_insert(step),
            Finding::OtherState => bail!(
                "at step {step} the state or the field comes out unlike the recorded one; see that step with --debug --step {step}"
            ),
        }
        Ok(())
    }
}

/// Why a replay's process has died, from the file of its page. `code` is as for the replay.
pub(crate) fn explain_crash(
    path: &Path,
    status: ExitStatus,
    page: OwnedFd,
    code: &dyn Fn(Package) -> Result<Package>,
) -> Failure {
    let remains = Remains::read(page);
    let find_line = |Remains { pulse, frames }: &Remains| {
        let mut reader = open(path).ok()?;
        let is_it = |content| matches!(content, Content::Edition { id, .. } if id == pulse.edition);
        while !is_it(reader.next_entry().ok()??.content) {}
        source_line::find(code(Package::read(&mut reader.file).ok()?).ok()?.host_build()?, frames)
    };
    let line = remains.as_ref().and_then(find_line);
    crash::explain(status, remains.map(|it| it.pulse), line, "")
}
