//! This member's flight recorders, for `mesh trace`.

use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use mesh_core::MemberId;
use meshd_base::memory::Shared;
use meshd_client::control::Daemon;
use meshd_client::control::call::Call;
use meshd_client::impl_call;
use meshd_node::timeline::Recording;
use serde::{Deserialize, Serialize};

use crate::daemon::protocol::NextRecorder;

/// Of the groups whose names begin so. Each recording is followed by its rows.
#[derive(Serialize, Deserialize)]
pub(crate) struct ListRecordings(pub String);
impl_call!(ListRecordings as "Trace" => Option<Recording>);

pub(super) fn send(daemon: &Daemon, prefix: &str, to: &UnixStream) -> Result<()> {
    let (me, mut after) = (MemberId::new(daemon.status()?.id).context("no such id")?, 0);
    while let (Some(label), file, _) = daemon.hold_with_file(&NextRecorder { after })? {
        let file = file.context("a recorder did not arrive; raise `ulimit -n`")?;
        after = label.number;
        if label.group.starts_with(prefix) {
            let reply = Some(Recording::of(me, label, &Shared::map_whole(&file)?));
            ListRecordings::reply(to, &reply)?;
            if let Some(recording) = reply {
                recording.write_rows(to)?;
            }
        }
    }
    Ok(ListRecordings::reply(to, &None)?)
}
