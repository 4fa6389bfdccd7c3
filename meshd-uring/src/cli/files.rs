//! `mesh cp` and `mesh fetch`.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use mesh_core::MemberSet;
use meshd_base::hosts;
use meshd_base::user_text::{excerpt, plural};
use meshd_client::control::Status;

use super::fleet::{Target, note_absent};
use super::{jobs, note, warn, wrong_call};
use crate::files::chain::News;
use crate::files::copy::Copy;
use crate::files::remote::with_stores;

/// It shows only on a terminal.
fn progress_bar() -> Result<ProgressBar> {
    let template = "{bar:30} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";
    Ok(ProgressBar::new(0).with_style(ProgressStyle::with_template(template)?))
}

fn files_of(count: usize, size: u64) -> String {
    format!("{} of {}", plural(count.try_into().unwrap_or(u32::MAX), "file"), ByteSize(size))
}

/// The real source, and the absolute path that it gets.
fn ends(source: &Path, dest: &Path) -> Result<(PathBuf, PathBuf)> {
    let real = source.canonicalize().with_context(|| format!("cannot read {source:?}"))?;
    let is_directory = [&b"/"[..], b"/.", b"/.."]
        .iter()
        .any(|end| [b"/", dest.as_os_str().as_bytes()].concat().ends_with(end));
    let name = source.file_name().filter(|_| is_directory && !real.is_dir());
    let path: PathBuf =
        std::path::absolute(dest)?.components().map(|it| it.as_os_str()).chain(name).collect();
    ensure!(
        path == real || !path.starts_with(&real),
        "{path:?} is inside {real:?}; choose a path outside it"
    );
    Ok((real, path))
}

fn chosen(status: &Status, list: Option<&str>) -> Result<MemberSet> {
    let Some(list) = list else {
        // A witness is there only to vote.
        let works = status.members.iter().filter(|it| it.sms > 0 || !status.is_present(it));
        return Ok(works.map(|it| it.member()).collect());
    };
    let mut members = MemberSet::EMPTY;
    for host in hosts::parse_list(list)? {
        status.named(&host)?.iter().for_each(|it| members.insert(it.member()));
    }
    Ok(members)
}

pub(super) fn copy(target: &Target, source: &Path, dest: &Path, list: Option<&str>) -> Result<()> {
    let (source, path) = ends(source, dest).map_err(wrong_call)?;
    let (fleet, began) = (target.reach()?, Instant::now());
    let status = fleet.daemons.status()?;
    let members = chosen(&status, list).map_err(wrong_call)?;
    let (mut route, out_of_reach): (Vec<_>, Vec<_>) =
        members.iter().partition(|&it| with_stores(&status).contains(it));
    // Then the bytes leave this machine only once.
    route.sort_by_key(|member| member.index() != status.id);
    let mut copy = Copy::prepare(&fleet.daemons, &source, &path)?;
    copy.warnings.iter().for_each(|line| note(line));
    let (count, size) = copy.size();

    let (bar, progress) = (progress_bar()?, Mutex::new(BTreeMap::new()));
    let sent = copy.send(&fleet.daemons, &route, &|news| {
        let mut progress = progress.lock().expect("nobody panics");
        match news {
            News::Progress { member, done, total } => _ = progress.insert(member, (done, total)),
            News::Ended { member, .. } => _ = progress.entry(member).and_modify(|it| it.0 = it.1),
        }
        // The member that has the most left.
        if let Some(&(done, total)) =
            progress.values().max_by_key(|(done, total)| (total - done, *total))
        {
            bar.update(|state| {
                state.set_len(total);
                state.set_pos(done);
            });
        }
    });
    bar.finish_and_clear();
    let mut failures = sent?;
    let reached = route.len() - failures.len();
    for member in out_of_reach.into_iter().map(|it| &status.members[it.index()]) {
        let why = if status.is_present(member) {
            "is too old; upgrade it"
        } else {
            "is absent; start it"
        };
        failures.insert(member.id, format!("it {why}, or leave it out with --hosts"));
    }
    warn(failures.iter().map(|(&id, why)| format!("on {}, {why}", status.members[id].label())));
    let lacked: u64 =
        progress.into_inner().expect("nobody panics").values().map(|it| it.1).max().unwrap_or(0);
    let what = files_of(count, size);
    let to = plural(reached.try_into()?, "member");
    ensure!(
        failures.is_empty(),
        "the copy is whole on {to} of {}; run it again to resume",
        members.len()
    );
    let seconds = began.elapsed().as_secs_f64();
    note(&format!("{what} on {to}, in {seconds:.1} s; {} had to be sent", ByteSize(lacked)));
    Ok(())
}

pub(super) fn fetch(target: &Target, work: &str, dest: &Path) -> Result<()> {
    let fleet = target.reach()?;
    let daemons = &fleet.daemons;
    let prefix = jobs::find_owners(daemons, work)?;
    let bar = progress_bar()?;
    let fetched = crate::files::fetch::fetch(daemons, &prefix, dest, &|done, total| {
        bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        })
    });
    bar.finish_and_clear();
    let fetched = fetched?;
    note_absent(&daemons.status()?, "newer cuts");
    ensure!(
        fetched.owners > 0,
        "no member that is up has anything that {} kept; it needs --keep, and a file written there",
        excerpt(work)
    );
    warn(fetched.remarks);
    note(&format!("{} in {dest:?}", files_of(fetched.files, fetched.size)));
    Ok(())
}
