//! A stream to a helper that serves one member's files.

use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use mesh_core::{Capabilities, MemberId, MemberSet};
use meshd_client::control::call::{self, Call};
use meshd_client::control::{Daemons, Status};

use super::manifest::Manifest;
use crate::supervise::channel::is_readable;

/// A stream outlasts its link for a long time. So one that stalls asks this often for its member.
const PATIENCE: Duration = Duration::from_millis(500);

pub(crate) struct Remote {
    stream: UnixStream,
    daemons: Daemons,
    member: MemberId,
}

impl Remote {
    pub(crate) fn open(daemons: &Daemons, member: MemberId) -> Result<Self> {
        let stream = daemons.open(member)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Self { stream, daemons: daemons.clone(), member })
    }

    /// If the helper has hung up, its reply says why.
    pub(super) fn send<C: Call>(&self, request: &C, manifests: &[&Manifest]) {
        if request.send(self).is_ok() {
            let _ = manifests.iter().try_for_each(|manifest| manifest.write(self));
        }
    }

    pub(super) fn call_with<C: Call>(
        &self,
        request: &C,
        manifests: &[&Manifest],
    ) -> Result<C::Reply> {
        self.send(request, manifests);
        Ok(C::read_reply(self)?)
    }

    pub(crate) fn call<C: Call>(&self, request: &C) -> Result<C::Reply> {
        self.call_with(request, &[])
    }

    pub(crate) fn list<C, T>(&self, request: &C) -> Result<Vec<T>>
    where
        C: Call<Reply = Option<T>, Kind = Infallible>,
    {
        self.send(request, &[]);
        Ok(call::items::<C, _>(self).collect::<Result<_, _>>()?)
    }

    /// Between two calls, the helper says nothing.
    pub(super) fn has_ended(&self) -> bool {
        is_readable(&self.stream)
    }

    pub(super) fn hang_up(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    fn persist<T>(&self, mut attempt: impl FnMut(&UnixStream) -> io::Result<T>) -> io::Result<T> {
        loop {
            match attempt(&self.stream) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return outcome,
            }
            let is_absent =
                |status: Status| !status.is_present(&status.members[self.member.index()]);
            // A daemon that is too busy to answer still has our stream.
            if self.daemons.status().is_ok_and(is_absent) {
                self.hang_up();
                return Err(io::Error::other("it has become absent; see `mesh status`"));
            }
        }
    }
}

impl Read for &Remote {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.persist(|mut stream| stream.read(buffer))
    }
}

impl Write for &Remote {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.persist(|mut stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The members that are present and have a store. Those of the first release have none.
pub(crate) fn with_stores(status: &Status) -> MemberSet {
    let has_store = |it: &&meshd_client::control::MemberStatus| {
        status.is_present(it) && it.has(Capabilities::FILES)
    };
    status.members.iter().filter(has_store).map(|it| it.member()).collect()
}

/// For messages.
pub(crate) fn label(daemons: &Daemons, member: MemberId) -> String {
    let status = daemons.status().ok();
    let known = status.as_ref().and_then(|status| status.members.get(member.index()));
    known.map_or_else(|| format!("member {member}"), |it| it.label())
}

/// Up to two members to hold something, on different machines if there are such. They are taken from
/// the first of the `tiers` that has any.
pub(super) fn choose_holders(status: &Status, tiers: &[MemberSet]) -> Vec<MemberId> {
    let stores = with_stores(status);
    let mut candidates =
        tiers.iter().flat_map(|tier| tier.iter()).filter(|&it| stores.contains(it));
    let Some(first) = candidates.next() else { return Vec::new() };
    let machine = |member: MemberId| {
        let it = &status.members[member.index()];
        (&it.host, it.address.rsplit_once(':').map(|(host, _)| host))
    };
    let others = candidates.filter(|&it| it != first);
    [first].into_iter().chain(others.min_by_key(|&it| machine(it) == machine(first))).collect()
}
