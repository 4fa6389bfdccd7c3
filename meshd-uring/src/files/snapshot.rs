//! A directory as it was when work was submitted, and bringing that to the members that run it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use mesh_core::{MemberId, MemberSet};
use meshd_client::control::{Daemon, Daemons, each};

use super::chain::{self, Hop, ensure_none};
use super::directory::Directory;
use super::hashes::Hashes;
use super::helper::{CheckOut, CheckedOut, Leave};
use super::holds::{self, from_any};
use super::listing::Listing;
use super::manifest::{Hash, Manifest};
use super::origin::Origin;
use super::released;
use super::remote::{Remote, choose_holders, label, with_stores};
use super::store::{Hold, Purpose};
use super::trees::Tenant;

pub(crate) struct Snapshot {
    pub(super) manifest: Manifest,
    pub hash: Hash,
    holds: Vec<Hold>,
    pub holders: Vec<MemberId>,
    /// The members that may have its holds.
    reached: MemberSet,
}

/// Where a snapshot goes on each member.
pub(crate) struct Address {
    pub place: String,
    /// For people.
    pub source: String,
    pub tenant: Tenant,
}

/// A tree on some member. It may go to other work once this is dropped, unless an agent occupies it.
pub(crate) struct Checkout {
    pub root: OsString,
    /// A line for the user.
    pub remark: Option<String>,
    /// A member of the first release has none.
    helper: Option<Remote>,
}

impl Checkout {
    /// Otherwise its member may have lost power, and the tree some of its files.
    pub(crate) fn is_sound(&self) -> bool {
        self.helper.as_ref().is_none_or(|helper| !helper.has_ended())
    }

    /// Returns once the next job can have the tree.
    pub(crate) fn leave(self) {
        let _ = self.helper.map(|helper| helper.call(&Leave));
    }
}

/// That of a daemon on this machine.
pub(super) fn local_state_dir(daemons: &Daemons) -> Result<PathBuf> {
    Ok(daemons.ask(Daemon::stock)?.state_dir.into())
}

impl Listing {
    pub(crate) fn address(&self) -> Address {
        let source = format!("{}:{}", meshd_base::hosts::hostname(), self.root.display());
        Address { place: self.copy_name(), source, tenant: Tenant::Job }
    }

    /// For a member of the first release, or in a fleet where none has a store.
    pub(crate) fn send_as_released(
        &self,
        daemons: &Daemons,
        member: MemberId,
        place: &str,
    ) -> Result<Checkout> {
        let root = released::send(&self.root, &self.walk.found, place, &daemons.open(member)?)?;
        Ok(Checkout { root, remark: None, helper: None })
    }
}

impl Snapshot {
    /// Returns once two members have it on disk, or the only one that has a store. This machine's
    /// is the first, and the second is one of the `preferred`.
    pub(crate) fn take(
        daemons: &Daemons,
        listing: Listing,
        owner: &str,
        preferred: MemberSet,
    ) -> Result<Self> {
        let holds = vec![
            Hold { owner: owner.into(), purpose: Purpose::Snapshot },
            Hold { owner: listing.copy_name(), purpose: Purpose::Latest },
        ];
        let mut origin = Origin::new(&listing.root);
        let mut hashes = Hashes::load(&local_state_dir(daemons)?, &listing.root);
        let manifest = origin.manifest(listing.walk.found, &mut hashes)?;
        hashes.save();
        let hash = Hash::of(&manifest.encode());
        let mut this =
            Self { manifest, hash, holds, holders: Vec::new(), reached: MemberSet::EMPTY };
        let stored = this.store(daemons, &mut origin, preferred);
        if stored.is_err() {
            hashes.distrust();
            this.release(daemons);
        }
        stored.map(|()| this)
    }

    /// Another member stands in for one that fails.
    fn store(
        &mut self,
        daemons: &Daemons,
        origin: &mut Origin,
        preferred: MemberSet,
    ) -> Result<()> {
        let (mut failed, mut failures) = (MemberSet::EMPTY, chain::Failures::new());
        loop {
            let status = daemons.status()?;
            let own = MemberSet::EMPTY.with(status.members[status.id].member());
            let all = with_stores(&status);
            self.holders = choose_holders(&status, &[own, preferred, all].map(|it| it - failed));
            if self.holders.len() < all.len().clamp(1, 2) {
                ensure_none(daemons, failures)?;
                return Err(anyhow!("no member that is up has a store; upgrade one"));
            }
            self.reached = self.reached | self.holders.iter().copied().collect();
            let route = Hop::into_stores(self.holders.clone(), &self.holds);
            let latest = chain::send(daemons, &self.manifest, origin, route, &|_| {})?;
            if latest.is_empty() {
                return Ok(());
            }
            failed = failed | latest.keys().filter_map(|&it| MemberId::new(it)).collect();
            failures.extend(latest);
        }
    }

    /// One that was taken by another process.
    pub(crate) fn load(
        daemons: &Daemons,
        owner: &str,
        hash: Hash,
        holders: Vec<MemberId>,
    ) -> Result<Self> {
        let manifest = from_any(daemons, &holders, |holder| holds::get_manifest(holder, hash))?;
        let holds = vec![Hold { owner: owner.into(), purpose: Purpose::Snapshot }];
        Ok(Self { manifest, hash, holds, holders, reached: MemberSet::EMPTY })
    }

    /// The same, from whichever members hold it now.
    pub(crate) fn find(daemons: &Daemons, owner: &str, hash: Hash) -> Result<Self> {
        let holders = holds::holders_of(daemons, owner, hash)?;
        Self::load(daemons, owner, hash, holders)
    }

    pub(crate) fn holds(&self) -> &[Hold] {
        &self.holds
    }

    /// A tree on each of the `members`, in their order.
    pub(crate) fn deliver(
        &mut self,
        daemons: &Daemons,
        members: &[MemberId],
        to: &Address,
    ) -> Result<Vec<Checkout>> {
        let stores = with_stores(&daemons.status()?);
        let new = members.iter().copied().filter(|&it| stores.contains(it));
        let lacking = new.clone().filter(|it| !self.holders.contains(it));
        self.reached = self.reached | new.collect();
        self.spread(daemons, lacking)?;
        let has_old = members.iter().any(|&it| !stores.contains(it));
        let unpacked = has_old.then(|| self.unpack(daemons)).transpose()?;
        let checkouts = each(members.iter().copied(), |member| {
            let checkout = match &unpacked {
                Some((_, listing)) if !stores.contains(member) => {
                    listing.send_as_released(daemons, member, &to.place)
                }
                // A store drops a content that it finds damaged, so another can bring it again.
                _ => self.check_out(daemons, member, to).or_else(|error| {
                    self.spread(daemons, [member]).map_err(|_| error)?;
                    self.check_out(daemons, member, to)
                }),
            };
            checkout.with_context(|| format!("on {}", label(daemons, member)))
        });
        checkouts.into_iter().collect()
    }

    pub(crate) fn spread(
        &self,
        daemons: &Daemons,
        to: impl IntoIterator<Item = MemberId>,
    ) -> Result<()> {
        holds::spread(daemons, &self.holders, &self.manifest, &Hop::into_stores(to, &self.holds))
    }

    fn check_out(&self, daemons: &Daemons, member: MemberId, to: &Address) -> Result<Checkout> {
        let (place, source) = (to.place.clone(), to.source.clone());
        let helper = Remote::open(daemons, member)?;
        let CheckedOut { root, remark } =
            helper.call(&CheckOut { place, source, snapshot: self.hash, tenant: to.tenant })?;
        Ok(Checkout { root, remark, helper: Some(helper) })
    }

    /// The first release's protocol reads from a directory.
    fn unpack(&self, daemons: &Daemons) -> Result<(tempfile::TempDir, Listing)> {
        let (place, state_dir) = (tempfile::tempdir()?, local_state_dir(daemons)?);
        let mut directory =
            Directory::named(place.path(), Hashes::load(&state_dir, Path::new("")))?;
        from_any(daemons, &self.holders, |it| {
            holds::pull(it, &self.manifest, &mut directory, &|_, _| {})
        })?;
        let listing = Listing::whole(place.path())?;
        Ok((place, listing))
    }

    /// Its contents stay for as long as it is its directory's latest.
    pub(crate) fn release(&self, daemons: &Daemons) {
        holds::release(daemons, self.reached, &self.holds[..1]);
    }
}
