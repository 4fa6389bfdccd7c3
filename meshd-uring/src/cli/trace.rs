//! `mesh trace`.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use mesh_core::MemberId;
use meshd_client::control::call::{self, Call};
use meshd_client::control::{Daemons, each};
use meshd_node::timeline::Recording;
use meshd_node::timeline::trace::Trace;

use super::fleet::Target;
use super::{NO_STDOUT, events, note, status};
use crate::daemon::events::Event;
use crate::helper::trace::ListRecordings;
use crate::programs::table;

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Only the groups or programs whose names begin so
    group: Option<String>,
    /// [default: standard output, or trace.json if that is a terminal]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub(super) fn run(target: &Target, Arguments { group, output }: Arguments) -> Result<()> {
    let output = output.or_else(|| io::stdout().is_terminal().then(|| "trace.json".into()));
    output.as_deref().map_or(Ok(()), table::check_output)?;
    let fleet = target.reach()?;
    let (members, prefix) = (fleet.daemons.status()?.members, group.unwrap_or_default());
    let present = members.iter().filter(|member| member.state != "absent");
    let ids = present.filter_map(|member| MemberId::new(member.id));
    let mut recordings = Vec::new();
    for (member, answer) in each(ids, |id| (id, fetch(&fleet.daemons, id, &prefix))) {
        match answer {
            Ok(own) => recordings.extend(own),
            Err(error) => note(&format!("leaving out member {member}: {error:#}")),
        }
    }

    let mut trace = Trace::new(&recordings);
    trace.marks =
        events::fetch(&fleet.daemons)?.iter().filter_map(|event| mark(event, &prefix)).collect();
    let summaries: Vec<_> = trace.summaries().collect();
    ensure!(
        !summaries.is_empty(),
        "no rounds are recorded for such a group; see `mesh status` for the groups"
    );
    let host = |id: usize| members.get(id).map_or(String::new(), |member| member.host.clone());
    let write = |to: &mut dyn Write| trace.write(BufWriter::new(to), host);
    match &output {
        Some(path) => table::write_file(path, |mut file| Ok(write(&mut file)?))?,
        None => write(&mut io::stdout().lock()).context(NO_STDOUT)?,
    }
    for (name, rounds, latest) in summaries {
        let latest = latest.map_or(String::new(), |latest| {
            let late = status::span(latest.late_ns as f64 / 1e3);
            format!(
                "; the longest wait was {late}, for member {} in round {}",
                latest.member, latest.round
            )
        });
        note(&format!("{name}: {rounds} rounds{latest}"));
    }
    if let Some(path) = output.as_deref().map(Path::display) {
        note(&format!("wrote {path}; open it in Perfetto"));
    }
    Ok(())
}

/// Of a rank that was late or lost.
fn mark(event: &Event, prefix: &str) -> Option<(String, i64)> {
    let what = events::of_rank(event)
        .filter(|_| event.group.as_ref().is_some_and(|it| it.starts_with(prefix)))?;
    let at = humantime::parse_rfc3339(&event.time).ok()?.duration_since(UNIX_EPOCH).ok()?;
    Some((format!("{what}, on member {}", event.member), at.as_nanos().try_into().ok()?))
}

fn fetch(daemons: &Daemons, member: MemberId, prefix: &str) -> Result<Vec<Recording>> {
    let (stream, mut recordings) = (daemons.open(member)?, Vec::new());
    stream.set_read_timeout(Some(TIMEOUT))?;
    ListRecordings(prefix.into()).send(&stream)?;
    for head in call::items::<ListRecordings, _>(&stream) {
        recordings.push(head?.read_rows(&stream)?);
    }
    Ok(recordings)
}
