//! PMIx, which Open MPI speaks, served by the real `libpmix`.
//!
//! Loading and starting that takes several times as long as a whole launch. So ranks are pointed at
//! a port of our own, the library is loaded once one of them greets it, and their bytes are relayed.

mod description;
mod library;
mod relay;
mod upcalls;

use std::collections::HashMap;
use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use mesh_core::job::Exit;
use rustix::event::PollFd;

use super::LocalJob;
use super::journal::Reporter;
use crate::exec::Environment;
use crate::jobs::protocol::{Asker, Report};
use crate::supervise::channel::{self, readable};
use crate::supervise::inbox::Inbox;
use library::Server;
pub(crate) use library::{ERR_NOT_FOUND, ERR_TIMEOUT};
use relay::Relay;
use upcalls::{Reply, Upcall};

const LIBRARY: &str = "libpmix.so.2";

/// Of the library that a job would get.
pub(crate) fn version() -> Result<String> {
    library::version(&std::env::var_os("MESH_PMIX").unwrap_or(LIBRARY.into()))
}

pub(super) struct Pmix<'a> {
    job: &'a LocalJob<'a>,
    /// Until somebody dials it.
    listener: Option<TcpListener>,
    library: OsString,
    inbox: Inbox<Upcall>,
    server: Option<Arc<Server>>,
    /// Fetches from other nodes that came before there was a server.
    early: Vec<(Asker, u32)>,
    replies: HashMap<u64, Reply>,
    last_token: u64,
}

impl LocalJob<'_> {
    /// Of the job's key-value space.
    pub(super) fn space_name(&self) -> String {
        format!("mesh-{}-{}", self.namespace.job(), self.launch.attempt)
    }

    fn server_name(&self) -> String {
        format!("{}-agent", self.space_name())
    }

    /// PMIx tells nodes apart by their hostnames, less the domain, and those may repeat.
    fn pmix_host(&self, node: usize) -> String {
        let short =
            |node: usize| self.launch.nodes[node].hostname.split('.').next().unwrap_or_default();
        let repeats = (0..node).any(|earlier| short(earlier) == short(node));
        if repeats { format!("{}-node{node}", short(node)) } else { short(node).into() }
    }
}

impl<'a> Pmix<'a> {
    pub(super) fn new(job: &'a LocalJob<'a>) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .context("bring loopback up, for PMIx to listen on")?;
        // Every rank may dial while the library loads.
        rustix::net::listen(&listener, i32::MAX)?;
        let (server, early, replies, last_token) = Default::default();
        let (listener, library, inbox) = (Some(listener), LIBRARY.into(), Inbox::new()?);
        Ok(Self { job, listener, library, inbox, server, early, replies, last_token })
    }

    /// What `PMIx_server_setup_fork` would set, but for the port.
    pub(super) fn describe(&mut self, to: &mut Environment) -> Result<()> {
        let (job, listener) = (self.job, self.listener.as_ref().context("it is too late")?);
        let mut edited = to.clone();
        edited.edit(job.attributes.clone().map(|entry| entry.attribute));
        if let Some(library) = edited.get("MESH_PMIX") {
            self.library = OsString::from_vec(library.into());
        }
        let uri = format!("{}.{};tcp4://{}", job.server_name(), job.node.0, listener.local_addr()?);
        for version in ["2", "21", "3", "4", "41"] {
            to.set(&format!("PMIX_SERVER_URI{version}"), &uri);
        }
        to.set("PMIX_NAMESPACE", job.space_name());
        to.set("PMIX_HOSTNAME", job.pmix_host(job.node.index()));
        to.set("PMIX_SECURITY_MODE", "native");
        to.set("PMIX_GDS_MODULE", "hash");
        to.set("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC");
        to.set_path("PMIX_SERVER_TMPDIR", &job.temporary);
        to.set_path("PMIX_SYSTEM_TMPDIR", &job.temporary);
        Ok(())
    }

    pub(super) fn interests(&self) -> impl Iterator<Item = PollFd<'_>> {
        [self.listener.as_ref().map_or_else(|| readable(&self.inbox), readable)].into_iter()
    }

    pub(super) fn serve(&mut self, reporter: &mut Reporter<'_>) -> Result<()> {
        if let Some(listener) = self.listener.take_if(|listener| channel::is_readable(listener)) {
            crate::process::set_variables(&library::SETTINGS)?;
            let relay = Relay {
                listener,
                library: self.library.clone(),
                description: description::of(self.job),
                space_name: self.job.space_name(),
                ranks: self.job.local_size() as usize,
            };
            let post = self.inbox.post();
            meshd_base::threads::spawn(move || relay.run(post))?;
        }
        if self.listener.is_some() {
            return Ok(());
        }
        for upcall in self.inbox.take() {
            match upcall {
                Upcall::Ready(server) => {
                    self.early.drain(..).for_each(|(asker, rank)| server.fetch(asker, rank));
                    self.server = Some(server);
                }
                Upcall::Failed(cause) => bail!(cause),
                Upcall::Connected(rank) => reporter.send(Report::Connected(rank)),
                Upcall::Finalized(rank) => reporter.send(Report::Finalized(rank)),
                Upcall::Abort { rank, code } => {
                    reporter.send(Report::Ended {
                        rank,
                        exit: Exit::Abort(code),
                        by_coordinator: false,
                        lacked_memory: None,
                    });
                }
                Upcall::Fence { ranks, timeout, data, reply } => {
                    reporter.send_with(
                        Report::Fence { token: self.keep(reply), ranks, timeout, number: None },
                        &data,
                    );
                }
                Upcall::Fetch { rank, timeout, reply } => {
                    reporter.send(Report::Fetch { token: self.keep(reply), rank, timeout });
                }
                Upcall::Fetched { asker, status, data } => {
                    reporter.send_with(Report::Fetched { asker, status }, &data);
                }
            }
        }
        Ok(())
    }

    fn keep(&mut self, reply: Reply) -> u64 {
        self.last_token += 1;
        self.replies.insert(self.last_token, reply);
        self.last_token
    }

    pub(super) fn answer(&mut self, token: u64, status: i32, data: Vec<u8>) {
        if let Some(reply) = self.replies.remove(&token) {
            reply.give(status, data);
        }
    }

    pub(super) fn fetch(&mut self, asker: Asker, rank: u32) {
        match &self.server {
            Some(server) => server.fetch(asker, rank),
            None => self.early.push((asker, rank)),
        }
    }
}
