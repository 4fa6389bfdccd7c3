//! Bringing a member's own queue into the fleet's record, once. The member's file is only read.
//!
//! A batch appears whole or not at all, and a try that broke off is taken up by the next.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mesh_core::MemberSet;
use meshd_base::user_text::note;
use meshd_client::control::call::Call;
use meshd_client::control::{Daemon, frame};
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::Queue;
use super::ledger::adopting::agents_of;
use crate::exec::AttributeList;
use crate::files::listing::Listing;
use crate::files::snapshot::Snapshot;
use crate::files::trees;
use crate::queue::recipe::{BatchId, Recipe, Synced};
use crate::queue::requests::NewVersion;
use crate::queue::shared::lock;
use crate::queue::store::{BatchRow, Database, OwnFile, Stored};
use crate::record::requests::{Locate, Place};
use crate::record::route;
use crate::supervise::line::Whereabouts;

/// A greeting to the server that has the record's services. The reply says whether the queue is still
/// wanted. If so, a block follows with its [`Contents`], and then an [`Offer`] of each batch.
#[derive(Serialize, Deserialize)]
pub(crate) struct Join {
    token: String,
    member: usize,
}
impl_call!(Join as "Join" => bool);

#[derive(Serialize, Deserialize)]
struct Contents {
    last_key: u32,
    apps: Vec<(String, f64)>,
    versions: Vec<NewVersion>,
    agents: Vec<Whereabouts>,
}

/// The reply is the batch's key, unless the record has it. Blocks of changes then follow, and an empty
/// one. `None` ends the queue.
#[derive(Serialize, Deserialize)]
struct Offer(Option<Stored>);
impl_call!(Offer => Option<u32>);

/// The first release kept a batch's files on the queue's member alone. This puts them in two stores, and
/// gives the name of that copy.
pub(super) fn store_released_copy(
    daemon: &Daemon,
    state_dir: &Path,
    recipe: &mut Recipe,
) -> Result<Option<String>> {
    let Some(name) = recipe.snapshot.clone().filter(|_| recipe.synced.is_none()) else {
        return Ok(None);
    };
    let listing = Listing::whole(&trees::place(state_dir, &name).join(trees::FILES))?;
    let snapshot = Snapshot::take(&daemon.clone().into(), listing, &name, MemberSet::EMPTY)?;
    let (host, root, includes) = Default::default();
    recipe.synced = Some(Synced {
        holds: snapshot.holds().into(),
        manifest: snapshot.hash,
        host,
        root,
        includes,
    });
    Ok(Some(name))
}

/// This member's side.
pub(crate) fn join(daemon: &Daemon) -> Result<()> {
    let (stock, status) = (daemon.stock()?, daemon.status()?);
    let (state_dir, roster) = (
        Path::new(&stock.state_dir),
        Vec::from_iter(status.members.into_iter().map(|it| it.address)),
    );
    let file = OwnFile::in_directory(state_dir);
    let (database, token) = (file.read(String::new())?, file.token()?);
    let connection = route::connect_with(daemon, &Locate { whole: false })?;
    ensure!(
        matches!(connection.place, Place::Here | Place::At(_)),
        "the record has lost its leader"
    );
    let leader = &*connection.stream;
    if (Join { token, member: stock.member }).call(leader)? {
        let contents = Contents {
            last_key: database.last_key()?,
            apps: database.apps()?,
            versions: database.versions()?,
            agents: agents_of(&database, &roster)?,
        };
        send_block(leader, &frame::to_json(&contents))?;
        for number in database.batches(false)? {
            let mut row = database.batch(number)?.context("it was listed")?;
            if let Err(error) = store_released_copy(daemon, state_dir, &mut row.recipe) {
                // Only a copy that is not there at all will never do better.
                let copy =
                    trees::place(state_dir, row.recipe.snapshot.as_deref().unwrap_or_default());
                ensure!(!copy.exists(), error);
            }
            if row.recipe.on_hosts.is_empty() {
                row.recipe.name_hosts(&roster);
            }
            offer(&database, row, leader)?;
        }
        Offer(None).call(leader)?;
    }
    file.set_joined()
}

fn offer(database: &Database, row: BatchRow, leader: &UnixStream) -> Result<()> {
    let BatchRow { id: number, recipe, attributes, submitted, tally, is_cancelled, cleared } = row;
    let offer = Offer(Some(Stored { number, recipe, submitted, tally, is_cancelled, cleared }));
    offer.send(leader).map_err(|error| Offer::why_unsent(error, leader))?;
    send_block(leader, &attributes.0)?;
    let Some(key) = Offer::read_reply(leader)? else { return Ok(()) };
    database.copy_rows(number, key, &mut |change| send_block(leader, change.bytes()))?;
    send_block(leader, &[])
}

fn send_block(leader: &UnixStream, block: &[u8]) -> Result<()> {
    Ok(frame::write_block(leader, block).map_err(|error| Offer::why_unsent(error, leader))?)
}

impl Queue {
    /// The leader's side.
    pub(crate) fn take_in(&self, Join { token, member }: &Join, from: &UnixStream) -> Result<()> {
        let is_wanted = !lock(&self.ledger).database.has_joined(token)?;
        Join::reply(from, &is_wanted)?;
        if !is_wanted {
            return Ok(());
        }
        let contents: Contents = serde_json::from_slice(&frame::read_block(from)?)?;
        let apps = self.take_in_apps(*member, &contents)?;
        let mut ledger = lock(&self.ledger);
        let known = ledger.database.joined_batches()?;
        ledger.inherit(contents.agents);
        ledger.catch_up()?;
        drop(ledger);
        while let Offer(Some(mut batch)) = frame::read(from)? {
            let (attributes, joined_as) =
                (AttributeList(frame::read_block(from)?), format!("{token} {}", batch.number));
            if known.contains(&joined_as) {
                Offer::reply(from, &None)?;
                continue;
            }
            batch.recipe.app = apps.get(&batch.recipe.app).unwrap_or(&batch.recipe.app).clone();
            (batch.recipe.member, batch.recipe.joined_as) = (Some(*member), Some(joined_as));
            self.take_in_batch(
                BatchId { member: *member, number: batch.number },
                batch,
                attributes,
                from,
            )?;
        }
        lock(&self.ledger).database.set_joined(token, contents.last_key)?;
        Ok(Offer::reply(from, &None)?)
    }

    /// Gives the new name of each app whose name the record has for other commands.
    fn take_in_apps(&self, member: usize, contents: &Contents) -> Result<HashMap<String, String>> {
        let (mut ledger, mut renamed) = (lock(&self.ledger), HashMap::new());
        let (apps, versions) = (ledger.database.apps()?, ledger.database.versions()?);
        let commands = |versions: &[NewVersion], app: &str| {
            let own = versions.iter().filter(|it| it.app == app);
            Vec::from_iter(
                own.map(|it| (it.platform.clone(), it.plan_class.clone(), it.command.clone())),
            )
        };
        for (name, weight) in &contents.apps {
            let (mut app, own) = (name.clone(), commands(&contents.versions, name));
            let known = apps.iter().any(|it| it.0 == *name).then(|| commands(&versions, name));
            match known {
                Some(known) if known == own => continue,
                // A try that broke off has added some of them.
                Some(known) if !known.is_empty() && own.starts_with(&known) => {}
                Some(_) => {
                    app = format!("{}.{member}", &name[..name.floor_char_boundary(45)]);
                    note(&format!(
                        "member {member}'s app {name} differs from the fleet's, and is now called {app}"
                    ));
                    renamed.insert(name.clone(), app.clone());
                }
                None => {}
            }
            for (platform, plan_class, command) in
                if own.is_empty() { vec![Default::default()] } else { own }
            {
                ledger.add_version(&NewVersion {
                    app: app.clone(),
                    weight: Some(*weight),
                    platform,
                    plan_class,
                    command,
                })?;
            }
        }
        Ok(renamed)
    }

    fn take_in_batch(
        &self,
        name: BatchId,
        batch: Stored,
        attributes: AttributeList,
        from: &UnixStream,
    ) -> Result<()> {
        let Stored { number, mut recipe, submitted, tally, is_cancelled, cleared } = batch;
        let mut ledger = lock(&self.ledger);
        let id = number.max(ledger.database.last_key()? + 1);
        if ledger.find(name).is_ok() {
            note(&format!(
                "the fleet has a batch {name}, so that member's own is now called {}-{id}",
                name.member
            ));
        } else {
            recipe.number = (id != number).then_some(number);
        }
        let row = BatchRow { id, recipe, attributes, submitted, tally, is_cancelled, cleared };
        ledger.database.add_batch(&row, false)?;
        drop(ledger);
        let load = || loop {
            match frame::read_block(from)? {
                change if change.is_empty() => {
                    return lock(&self.ledger).database.seal(id, tally.tasks);
                }
                change => lock(&self.ledger).database.write(change.into())?,
            }
        };
        Offer::reply(from, &Some(id))
            .map_err(Into::into)
            .and_then(|()| load())
            .inspect_err(|_| _ = lock(&self.ledger).database.remove(id))?;
        if is_cancelled || tally.left() == 0 {
            Ok(())
        } else {
            lock(&self.ledger).take_up(id, true)
        }
    }
}
