//! A hostfile: its lines, with the repeats of a host merged.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{DEFAULT_PORT, Host, MAX_HOSTS, Role, line};
use crate::user_text::numbered_lines;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Reads at least one host. Each name and port appears once, where the file first has it.
pub fn read_file(path: &Path) -> Result<Vec<Host>> {
    let read = || {
        let mut bytes = Vec::new();
        let length = File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
        let mebibytes = MAX_FILE_BYTES >> 20;
        ensure!(length as u64 <= MAX_FILE_BYTES, "it is over {mebibytes} MiB; check the path");
        parse(&encoding_rs::UTF_8.decode(&bytes).0)
    };
    read().with_context(|| format!("cannot read the hostfile {path:?}"))
}

pub fn parse(text: &str) -> Result<Vec<Host>> {
    let mut hosts = Hosts::default();
    for (number, line) in numbered_lines(text) {
        line::parse(line)
            .and_then(|line| line.into_iter().try_for_each(|host| hosts.add(host)))
            .with_context(|| format!("line {number}"))?;
    }
    ensure!(!hosts.merged.is_empty(), "it names no host; write one a line");
    Ok(hosts.merged)
}

#[derive(Default)]
struct Hosts {
    merged: Vec<Host>,
    places: HashMap<(String, u16), usize>,
    /// Repeats count too, so that the limit bounds time as well as memory.
    mentions: usize,
}

impl Hosts {
    fn add(&mut self, host: Host) -> Result<()> {
        self.mentions += 1;
        ensure!(self.mentions <= MAX_HOSTS, "over the limit of {MAX_HOSTS} hosts; list fewer");
        match self.places.entry((host.name.to_lowercase(), host.port.unwrap_or(DEFAULT_PORT))) {
            Entry::Occupied(place) => merge(&mut self.merged[*place.get()], host),
            Entry::Vacant(place) => {
                place.insert(self.merged.len());
                self.merged.push(host);
                Ok(())
            }
        }
    }
}

/// Batch systems write a host once for each core, so a bare mention is worth one slot.
fn merge(host: &mut Host, repeat: Host) -> Result<()> {
    let name = &repeat.name;
    let slots = host.slots.unwrap_or(1).checked_add(repeat.slots.unwrap_or(1));
    host.slots = Some(slots.with_context(|| format!("{name} has too many slots; give fewer"))?);
    host.port = host.port.or(repeat.port);

    let conflict = |key| format!("{name} has another {key}= on an earlier line; keep one");
    ensure!(fill(&mut host.fast, repeat.fast, None), conflict("fast"));
    ensure!(fill(&mut host.setup, repeat.setup, None), conflict("setup"));
    ensure!(fill(&mut host.user, repeat.user, None), conflict("user"));
    ensure!(fill(&mut host.role, repeat.role, Role::Member), conflict("role"));
    Ok(())
}

/// Takes `new` if `old` is unset. False if both are set and differ.
pub(super) fn fill<T: PartialEq>(old: &mut T, new: T, unset: T) -> bool {
    if *old == unset {
        *old = new;
        return true;
    }
    new == unset || new == *old
}
