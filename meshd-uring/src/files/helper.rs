//! What is asked of a member about its files, and the helper that replies.
//!
//! One stream carries any number of requests, until one fails. Where manifests go with a request or
//! a reply, they follow it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
use meshd_client::control::call::Call;
use meshd_client::control::{Daemon, Daemons, frame};
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::chain::{self, Failures, Hop, Put};
use super::directory::Directory;
use super::kept::watcher::{Clear, Look, Read, Supply, Watch, Watcher};
use super::manifest::{Hash, Manifest};
use super::mark::Mark;
use super::store::{self, Deposit, Held, Hold, Purpose, Store};
use super::transfer::{Outlet, Want};
use super::trees::{self, Place, Tenant};
use super::usage::{self, Free, Survey};

/// With a manifest, whose contents the helper sends from its store along that route.
#[derive(Serialize, Deserialize)]
pub(super) struct Spread(pub Vec<Hop>);
impl_call!(Spread as "Files" / "Spread" => Failures);

/// With a manifest. After the reply, the caller receives its contents from the helper's store.
#[derive(Serialize)]
pub(super) struct Pull;
impl_call!(Pull as "Files" / "Pull" => ());

/// Those whose owners start so.
#[derive(Serialize, Deserialize)]
pub(super) struct ListHolds(pub String);
impl_call!(ListHolds as "Files" / "Holds" => Option<Held>);

/// The manifest follows the reply.
#[derive(Serialize, Deserialize)]
pub(super) struct GetManifest(pub Hash);
impl_call!(GetManifest as "Files" / "Manifest" => ());

#[derive(Serialize, Deserialize)]
pub(crate) struct Release(pub Vec<Hold>);
impl_call!(Release as "Files" / "Release" => ());

/// Fills a tree from the store. The tree is the caller's until it hangs up or calls [`Leave`].
#[derive(Serialize, Deserialize)]
pub(super) struct CheckOut {
    pub place: String,
    /// For people: what the place is a copy of.
    pub source: String,
    pub snapshot: Hash,
    pub tenant: Tenant,
}
impl_call!(CheckOut as "Files" / "CheckOut" => CheckedOut);

#[derive(Serialize, Deserialize)]
pub(super) struct CheckedOut {
    pub root: OsString,
    pub remark: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Leave;
impl_call!(Leave as "Files" / "Leave" => ());

/// With a manifest. A block follows the reply, with a byte for each entry: 1 if that directory has a
/// file of its length at its path.
#[derive(Serialize, Deserialize)]
pub(super) struct Lookalikes(pub OsString);
impl_call!(Lookalikes as "Files" / "Lookalikes" => ());

/// Whether that directory has the mark of that name.
#[derive(Serialize, Deserialize)]
pub(super) struct Sees(pub OsString, pub String);
impl_call!(Sees as "Files" / "Sees" => bool);

#[derive(Serialize, Deserialize)]
pub(crate) struct Request(Variant);

#[derive(Serialize, Deserialize)]
enum Variant {
    Put(Put),
    Spread(Spread),
    Pull,
    Holds(ListHolds),
    Manifest(GetManifest),
    Release(Release),
    CheckOut(CheckOut),
    Leave,
    Sees(Sees),
    Lookalikes(Lookalikes),
    Watch(Watch),
    Look(Look),
    Read,
    Supply(Supply),
    Clear,
    Survey,
    Free(Free),
}

/// A request after the first, which comes in the same wrapping.
#[derive(Deserialize)]
enum Further {
    Files(Request),
}

struct Helper<'a> {
    daemons: Daemons,
    state_dir: PathBuf,
    stream: &'a UnixStream,
    tree: Option<File>,
    watcher: Option<Watcher>,
}

pub(crate) fn serve(daemon: &Daemon, mut request: Request, stream: &UnixStream) -> Result<()> {
    let (daemons, state_dir) = (daemon.clone().into(), daemon.stock()?.state_dir.into());
    let mut helper = Helper { daemons, state_dir, stream, tree: None, watcher: None };
    loop {
        helper.serve(request.0)?;
        request = match frame::read(stream) {
            Ok(Further::Files(request)) => request,
            Err(error) if error.kind() != std::io::ErrorKind::InvalidData => return Ok(()),
            Err(error) => return Err(error).context("it does not know this request; upgrade it"),
        };
    }
}

impl Helper<'_> {
    fn store(&self) -> Result<Store> {
        Store::open(&self.state_dir)
    }

    /// Looking makes none.
    fn store_if_any(&self) -> Result<Option<Store>> {
        Store::exists(&self.state_dir).then(|| self.store()).transpose()
    }

    fn watcher(&mut self) -> Result<&mut Watcher> {
        self.watcher.as_mut().context("no directory is being watched")
    }

    fn serve(&mut self, request: Variant) -> Result<()> {
        let stream = self.stream;
        match request {
            Variant::Put(Put(route)) => {
                chain::receive(&self.daemons, &self.state_dir, &route, stream)?
            }
            Variant::Spread(Spread(route)) => {
                let (manifest, mut store) = (Manifest::read(stream)?, self.store()?);
                let failures = chain::send(&self.daemons, &manifest, &mut store, route, &|_| {})?;
                Spread::reply(stream, &failures)?
            }
            Variant::Pull => self.send_contents()?,
            Variant::Holds(ListHolds(prefix)) => {
                let holds =
                    self.store_if_any()?.map_or(Ok(vec![]), |store| store.holds(&prefix))?;
                for held in holds.into_iter().map(Some).chain([None]) {
                    ListHolds::reply(stream, &held)?;
                }
            }
            Variant::Manifest(GetManifest(hash)) => {
                let manifest = self.store()?.manifest(hash)?;
                GetManifest::reply(stream, &())?;
                manifest.write(stream)?
            }
            Variant::Release(Release(holds)) => {
                self.store_if_any()?.map_or(Ok(()), |store| store.release(&holds))?;
                Release::reply(stream, &())?
            }
            Variant::CheckOut(request) => CheckOut::reply(stream, &self.check_out(&request)?)?,
            Variant::Leave => {
                (self.tree, self.watcher) = (None, None);
                Leave::reply(stream, &())?
            }
            Variant::Sees(Sees(at, name)) => {
                Sees::reply(stream, &!Mark::find(at.as_ref(), &name).is_empty())?
            }
            Variant::Lookalikes(Lookalikes(root)) => {
                let lookalikes = Directory::lookalikes(root.as_ref(), &Manifest::read(stream)?);
                Lookalikes::reply(stream, &())?;
                frame::write_block(stream, &lookalikes)?
            }
            Variant::Watch(request) => {
                let (watcher, watching) = Watcher::new(&self.state_dir, request)?;
                self.watcher = Some(watcher);
                Watch::reply(stream, &watching)?
            }
            Variant::Look(look) => Look::reply(stream, &self.watcher()?.look(&look)?)?,
            Variant::Read => {
                let manifest = self.watcher()?.read()?;
                Read::reply(stream, &manifest.is_some())?;
                manifest.map_or(Ok(()), |manifest| manifest.write(stream))?
            }
            Variant::Supply(Supply(route)) => {
                let (manifest, daemons) = (Manifest::read(stream)?, self.daemons.clone());
                Supply::reply(stream, &self.watcher()?.supply(&daemons, &manifest, route)?)?
            }
            Variant::Clear => {
                let (wanted, expendable) = (Manifest::read(stream)?, Manifest::read(stream)?);
                Clear::reply(stream, &self.watcher()?.clear(&wanted, &expendable)?)?
            }
            Variant::Survey => {
                store::give_up_reserve_if_full(&self.state_dir);
                let all = usage::survey(&self.state_dir, self.store_if_any()?)?;
                all.into_iter()
                    .map(Some)
                    .chain([None])
                    .try_for_each(|it| Survey::reply(stream, &it))?
            }
            Variant::Free(request) => {
                Free::reply(stream, &usage::free(&self.state_dir, &request)?)?
            }
        }
        Ok(())
    }

    fn send_contents(&self) -> Result<()> {
        let manifest = Manifest::read(self.stream)?;
        // A newer cut may take this one's place meanwhile. A full disk must still give what it has.
        let owner = format!("fetch-{}", hex::encode(meshd_base::random::bytes::<4>()));
        let hold = [Hold { owner, purpose: Purpose::Latest }];
        let _ = Deposit::begin(self.store()?, &hold, &manifest);
        let (mut store, mut outlet) = (self.store()?, Outlet::new(Some(self.stream)));
        let mut send = || {
            Pull::reply(self.stream, &())?;
            Want::read_all(self.stream)?
                .into_iter()
                .try_for_each(|it| outlet.send(&manifest, it, &mut store))
        };
        let sent = send().inspect_err(|_| outlet.break_off());
        outlet.flush();
        let _ = store.release(&hold);
        sent
    }

    fn check_out(&mut self, request: &CheckOut) -> Result<CheckedOut> {
        let mut store = self.store()?;
        let snapshot = store.manifest(request.snapshot)?;
        let place = Place::lock(&self.state_dir, &request.place)?;
        let (root, lock, remark) = place.check_out(&mut store, &snapshot, request.tenant)?;
        let _ = fs::write(place.path.join(trees::SOURCE), &request.source);
        self.tree = Some(lock);
        Ok(CheckedOut { root: root.into(), remark })
    }
}
