//! Sending the whole database to a member that the log no longer reaches.
//!
//! It goes as changes, straight from one read transaction. So the leader needs no room for it, and
//! neither end holds it in memory.

use std::io::{self, BufWriter};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use mesh_core::MemberId;
use meshd_base::remedy;
use meshd_client::control::call::Call;
use meshd_client::control::{Daemon, frame};
use protobuf::Message as _;
use raft::eraftpb::Message;
use rusqlite::Connection;

use super::node::Event;
use super::requests::Knock;
use super::{Change, TITLE, disk};
use crate::supervise::inbox::Post;

/// Those that every copy has, each with the statement that makes it.
pub(super) fn tables(sql: &Connection) -> rusqlite::Result<Vec<(String, String)>> {
    let all = "SELECT name, sql FROM sqlite_schema
        WHERE type = 'table' AND name NOT GLOB 'raft_*' AND name NOT GLOB 'sqlite_*'";
    sql.prepare(all)?.query_map([], |row| row.try_into())?.collect()
}

/// `message` is Raft's, and names the oldest state that will do.
pub(super) fn send(
    daemon: &Daemon,
    state_dir: &Path,
    (member, record): (MemberId, &str),
    mut message: Message,
) -> Result<()> {
    let file = super::read(state_dir)?;
    while disk::applied(&file)?.index < message.get_snapshot().get_metadata().index {
        std::thread::sleep(Duration::from_millis(5));
    }
    let sql = file.connection.unchecked_transaction()?;
    message.mut_snapshot().set_metadata(disk::applied(&file)?);

    let stream = daemon.open(member)?;
    Knock::Snapshot.send(&stream)?;
    frame::write(&stream, &record)?;
    frame::write_block(&stream, &disk::encode(&message))?;
    let mut emit = |change: Change| Ok(frame::write_block(&stream, change.bytes())?);
    let mut tables = tables(&sql)?;
    // SQLite makes this one itself, and fills it as the others are filled.
    let has_counters = file.has_table("sqlite_sequence")?;
    tables.extend(
        has_counters.then(|| ("sqlite_sequence".into(), "DELETE FROM sqlite_sequence".into())),
    );
    for (table, script) in tables {
        let mut change = Change::default();
        change.add_script(&script);
        emit(change)?;
        let mut query = sql.prepare(&format!("SELECT * FROM \"{table}\""))?;
        let values = vec!["?"; query.column_count()].join(", ");
        Change::copy_rows(
            &mut query,
            &format!("INSERT INTO \"{table}\" VALUES ({values})"),
            &mut emit,
        )?;
    }
    frame::write_block(&stream, &[])?;
    ensure!(Knock::read_reply(&stream)?, "it was not taken");
    Ok(())
}

pub(super) fn receive(state_dir: &Path, node: &Post<Event>, from: &UnixStream) -> Result<()> {
    let record = frame::read(from)?;
    let message = Message::parse_from_bytes(&frame::read_block(from)?)?;
    // The leader only tries again, so this is the one place where the cause comes out.
    let report = |error: &io::Error| {
        let why = format!("a new copy of {TITLE} cannot be written in {state_dir:?}: {error}");
        node.send(Event::SnapshotUnwritable(remedy::corrected(&why)));
    };
    let mut changes = BufWriter::new(tempfile::tempfile_in(state_dir).inspect_err(report)?);
    loop {
        let change = frame::read_block(from)?;
        frame::write_block(&mut changes, &change).inspect_err(report)?;
        if change.is_empty() {
            break;
        }
    }
    let changes = changes.into_inner().inspect_err(|unflushed| report(unflushed.error()))?;
    node.send(Event::Snapshot { record, message: message.into(), changes });
    Ok(Knock::reply(from, &true)?)
}
