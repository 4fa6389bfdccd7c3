//! The listening Unix socket, and its file.

use std::fs::{self, Metadata, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use anyhow::{Context, Result};
use meshd_base::run_dir::{self, CONTROL};
use meshd_node::links::Tag;
use meshd_node::node::Engine;
use meshd_node::ring::Socket;
use rustix::io::Errno;
use rustix::net::{self, SocketFlags, sockopt};

pub(super) struct ControlSocket {
    /// `None` once it has been replaced.
    socket: Option<Socket>,
    path: PathBuf,
    identity: Metadata,
}

impl ControlSocket {
    pub(super) fn bind(engine: &mut Engine) -> Result<Self> {
        let path = engine.status.as_ref().context("a daemon has a directory")?.dir.entry(CONTROL);
        // We hold the directory's lock, so a socket there is a dead daemon's.
        let _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true)?;
        let socket = engine.links.ring.add(listener.into(), Tag::Guest(super::CONTROL))?;
        engine.links.ring.watch(&socket);
        Ok(Self { socket: Some(socket), identity: fs::metadata(&path)?, path })
    }

    /// Puts the file back if someone removed it, and listens again after a failed accept.
    pub(super) fn keep_up(&mut self, engine: &mut Engine) {
        if let Some(status) = &mut engine.status {
            // The engine tries too, and reports a failure.
            let _ = status.dir.restore();
        }
        if !engine.status.as_ref().is_some_and(|status| status.dir.holds(CONTROL, &self.identity))
            && let Ok(fresh) = Self::bind(engine)
        {
            self.socket.take().into_iter().for_each(|old| engine.links.ring.close(old));
            *self = fresh;
        }
        self.socket.iter().for_each(|socket| engine.links.ring.watch(socket));
    }

    /// A connection from our own user, if one is waiting.
    pub(super) fn accept(&self, engine: &mut Engine) -> Option<OwnedFd> {
        let (socket, links) = (self.socket.as_ref()?, &mut engine.links);
        let accepted = net::accept_with(links.ring.fd(socket), SocketFlags::CLOEXEC);
        match accepted {
            Ok(_) | Err(Errno::AGAIN | Errno::CONNABORTED) => links.ring.watch(socket),
            Err(errno) => {
                let problem = format!("cannot accept a client: {errno}; raise `ulimit -n`");
                links.problems.report(engine.now, None, problem);
            }
        }
        let user = rustix::process::geteuid();
        accepted.ok().filter(|fd| sockopt::socket_peercred(fd).is_ok_and(|peer| peer.uid == user))
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        if self.socket.is_some() && run_dir::is_at(&self.identity, &self.path) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
