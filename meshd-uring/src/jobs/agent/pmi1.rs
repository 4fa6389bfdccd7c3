//! The PMI-1 wire protocol, which MPICH speaks: a line of `key=value` words, and one in answer.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use mesh_core::job::{Exit, Process};
use meshd_base::user_text::excerpt;
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use super::LocalJob;
use super::journal::Reporter;
use crate::jobs::protocol::Report;

/// Of the one fence that can be open. PMIx's count from 1.
pub(super) const TOKEN: u64 = 0;
/// MPICH reads lines of 1,024 bytes.
const MAX_VALUE: usize = 900;
const MAX_LINE: usize = 64 << 10;
/// The releases from then on ask for it.
const KEY_OF_MPICH_4_2: &str = "PMI_mpi_memory_alloc_kinds";

struct Connection {
    socket: UnixStream,
    process: Process,
    inbox: Vec<u8>,
    spawn: Option<Spawn>,
    /// MPICH 4.2 and later say `finalize` only from an exit handler, which `_exit` passes by.
    finalizes_late: bool,
    /// Its last request was a barrier for which no rank had put anything, as in `MPI_Finalize`.
    has_passed_bare_barrier: bool,
}

/// A request to spawn has a block of lines for each program, and one answer after the last.
#[derive(Default)]
struct Spawn {
    programs: Option<String>,
    so_far: Option<String>,
}

pub(super) struct Pmi1<'a> {
    job: &'a LocalJob<'a>,
    epoll: OwnedFd,
    /// By local rank.
    connections: Vec<Option<Connection>>,
    values: HashMap<String, String>,
    /// A line of a key, a space and a value for each put since the last barrier.
    news: String,
    in_barrier: u32,
}

impl<'a> Pmi1<'a> {
    pub(super) fn new(job: &'a LocalJob<'a>) -> Result<Self> {
        // Without the map MPICH compares hostnames, which is only slower.
        let map = Some(job.launch.packed_map.clone()).filter(|map| map.len() <= MAX_VALUE);
        let values = map.map(|map| ("PMI_process_mapping".into(), map)).into_iter().collect();
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let connections = (0..job.local_size()).map(|_| None).collect();
        Ok(Self { job, epoll, connections, values, news: String::new(), in_barrier: 0 })
    }

    /// The rank's end.
    pub(super) fn open(&mut self, process: Process) -> Result<UnixStream> {
        let (socket, theirs) =
            UnixStream::pair().context("raise the daemon's hard `ulimit -n`, for a socket")?;
        let data = epoll::EventData::new_u64(process.local_rank.into());
        epoll::add(&self.epoll, &socket, data, epoll::EventFlags::IN)?;
        self.connections[process.local_rank as usize] = Some(Connection {
            socket,
            process,
            inbox: vec![],
            spawn: None,
            finalizes_late: false,
            has_passed_bare_barrier: false,
        });
        Ok(theirs)
    }

    pub(super) fn serve(&mut self, reporter: &mut Reporter<'_>) -> Result<()> {
        let mut events = [MaybeUninit::uninit(); 64];
        let (ready, _) = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default()))?;
        ready.iter().try_for_each(|event| self.serve_rank(event.data.u64().try_into()?, reporter))
    }

    pub(super) fn serve_rank(
        &mut self,
        local_rank: usize,
        reporter: &mut Reporter<'_>,
    ) -> Result<()> {
        let Some(connection) = &mut self.connections[local_rank] else { return Ok(()) };
        let (mut bytes, rank) = ([0; 4096], connection.process.name.rank);
        match net::recv(&connection.socket, &mut bytes, RecvFlags::DONTWAIT) {
            Ok((len @ 1.., _)) => connection.inbox.extend(&bytes[..len]),
            Err(Errno::AGAIN | Errno::INTR) => {}
            _ => {
                if connection.finalizes_late && connection.has_passed_bare_barrier {
                    reporter.send(Report::Finalized(rank.0));
                }
                epoll::delete(&self.epoll, &connection.socket)?;
                self.connections[local_rank] = None;
                return Ok(());
            }
        }
        ensure!(
            connection.inbox.len() <= MAX_LINE,
            "rank {rank} wrote what is not PMI-1 to PMI_FD"
        );
        let whole =
            connection.inbox.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let lines: Vec<_> = connection.inbox.drain(..whole).collect();
        for line in String::from_utf8_lossy(&lines).lines() {
            if let Some(answer) = self.answer(local_rank, line, reporter)? {
                self.connections[local_rank].iter().for_each(|to| to.say(&answer));
            }
        }
        Ok(())
    }

    fn answer(
        &mut self,
        local_rank: usize,
        line: &str,
        reporter: &mut Reporter<'_>,
    ) -> Result<Option<String>> {
        let Some(connection) = &mut self.connections[local_rank] else { return Ok(None) };
        let (process, job) = (connection.process, &self.job.namespace);
        let rank = process.name.rank.0;
        connection.has_passed_bare_barrier = false;
        if connection.spawn.is_some() || line.starts_with("mcmd=spawn") {
            let spawn = connection.spawn.get_or_insert_default();
            match line.split_once('=') {
                Some(("totspawns", count)) => spawn.programs = Some(count.into()),
                Some(("spawnssofar", count)) => spawn.so_far = Some(count.into()),
                _ => {}
            }
            let last = connection.spawn.take_if(|it| line == "endcmd" && it.so_far == it.programs);
            return Ok(last.map(|_| "cmd=spawn_result rc=-1".into()));
        }
        let field = |name| field(line, name).unwrap_or_default();
        connection.finalizes_late |= field("key") == KEY_OF_MPICH_4_2;
        Ok(Some(match field("cmd") {
            "init" => {
                reporter.send(Report::Connected(rank));
                let rc = if field("pmi_version") == "1" { 0 } else { -1 };
                format!("cmd=response_to_init pmi_version=1 pmi_subversion=1 rc={rc}")
            }
            "get_maxes" => "cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            "get_appnum" => format!("cmd=appnum appnum={}", process.app.index),
            "get_my_kvsname" => format!("cmd=my_kvsname kvsname={}", self.job.space_name()),
            "get_universe_size" => format!("cmd=universe_size size={}", job.universe_size()),
            "put" => {
                let (key, value) = (field("key"), field("value"));
                self.news.extend([key, " ", value, "\n"]);
                self.values.insert(key.into(), value.into());
                "cmd=put_result rc=0 msg=success".into()
            }
            "get" => match self.values.get(field("key")) {
                Some(value) => format!("cmd=get_result rc=0 msg=success value={value}"),
                None => "cmd=get_result rc=-1 msg=key_not_found value=unknown".into(),
            },
            "barrier_in" => {
                self.in_barrier += 1;
                if self.in_barrier == self.job.local_size() {
                    let fence =
                        Report::Fence { token: TOKEN, ranks: None, timeout: None, number: None };
                    reporter.send_with(fence, std::mem::take(&mut self.news).as_bytes());
                }
                return Ok(None);
            }
            "finalize" => {
                reporter.send(Report::Finalized(rank));
                "cmd=finalize_ack".into()
            }
            "abort" => {
                let exit = Exit::Abort(field("exitcode").parse().unwrap_or(1));
                reporter.send(Report::Ended {
                    rank,
                    exit,
                    by_coordinator: false,
                    lacked_memory: None,
                });
                return Ok(None);
            }
            name @ ("publish_name" | "unpublish_name" | "lookup_name") => {
                format!("cmd={} rc=-1 msg=unsupported", name.replace("_name", "_result"))
            }
            _ => bail!("rank {rank} wrote {} to PMI_FD, where only PMI-1 is spoken", excerpt(line)),
        }))
    }

    /// All nodes have reached the barrier, and this is what their ranks put.
    pub(super) fn release(&mut self, news: &[u8]) {
        let news = String::from_utf8_lossy(news);
        let pairs = news.lines().filter_map(|line| line.split_once(' '));
        self.values.extend(pairs.map(|(key, value)| (key.into(), value.into())));
        self.in_barrier = 0;
        for connection in self.connections.iter_mut().flatten() {
            connection.has_passed_bare_barrier = news.is_empty();
            connection.say("cmd=barrier_out");
        }
    }
}

impl AsFd for Pmi1<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Connection {
    /// A rank asks one thing at a time, so its socket has room.
    fn say(&self, line: &str) {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let _ = net::send(&self.socket, format!("{line}\n").as_bytes(), flags);
    }
}

/// `value` comes last, and may hold spaces and `=`.
fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    let (words, value) = line.split_once(" value=").unwrap_or((line, ""));
    if name == "value" {
        return Some(value);
    }
    words.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}
