//! `mesh record`.

use anyhow::{Result, bail};
use meshd_base::user_text::{plural, printable};
use meshd_client::control::call::{Call, CallError, Cause};
use meshd_client::control::{Daemon, Daemons};

use super::fleet::Target;
use super::{note, print};
use crate::record::requests::{Overview, Place, Recover, Show};
use crate::record::route;
use crate::supervise::retry_briefly;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub(super) enum Command {
    /// Rebuild it from the newest copy in reach, where a majority of its voters is gone for good
    Recover,
}

pub(super) fn main(target: &Target, command: Option<Command>, json: bool) -> Result<()> {
    let fleet = target.reach()?;
    match command {
        Some(Command::Recover) => fleet.daemons.ask(recover),
        None => show(&fleet.daemons, json),
    }
}

fn show(daemons: &Daemons, json: bool) -> Result<()> {
    let ask = |daemon: &Daemon| match route::is_known(daemon)? {
        true => retry_briefly(|| Ok(Show.call(&route::visit(daemon)?)?)),
        false => Ok(Overview::default()),
    };
    let (overview, status) = (daemons.ask(ask)?, daemons.status()?);
    if json {
        return print(&serde_json::to_string_pretty(&overview)?);
    }
    let label = |member: &usize| status.members[*member].label();
    let mut lines = vec![match (&overview.id, &overview.leader) {
        (None, None) => "no record is shared with other members yet".into(),
        (id, Some(leader)) => format!(
            "record {}, led by {}",
            id.as_deref().unwrap_or("(no copy here)"),
            label(leader)
        ),
        (Some(id), None) => format!("record {id}, with no leader"),
    }];
    lines.extend(overview.problem);
    lines.extend(
        overview.voters.iter().map(|member| format!("{} has a copy, and votes", label(member))),
    );
    let missing = u32::try_from(overview.missing_voters)?;
    lines.extend((missing > 0).then(|| format!("{} out of reach", plural(missing, "voter"))));
    lines.extend(
        overview.troubles.iter().map(|(member, why)| format!("on {}, {why}", label(member))),
    );
    lines.extend(overview.set_aside.iter().map(|path| format!("another record is kept in {path}")));
    print(&lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"))
}

fn recover(daemon: &Daemon) -> Result<()> {
    let taken = match Recover.call(&route::visit(daemon)?) {
        // A server starts afresh once it has taken its own copy.
        Err(CallError { cause: Cause::Closed, .. }) => daemon.status()?.id,
        taken => taken?,
    };
    if let Err(why) = retry_briefly(|| match route::connect(daemon)?.place.clone() {
        Place::Nowhere(why) => bail!(why),
        _ => Ok(()),
    }) {
        bail!("the copy of member {taken} was taken, but {why}");
    }
    note(&format!(
        "the record goes on from the copy of {}; what only the lost members had is gone",
        daemon.status()?.members[taken].label()
    ));
    Ok(())
}
