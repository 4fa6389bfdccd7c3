//! `mesh up` and `mesh down` on a rack: over ssh, or in a Slurm allocation.

mod agent;
mod binaries;
mod losses;
mod plan;
mod rack;
mod shell;
mod slurm;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mesh_core::{MemberId, MemberSet};
use meshd_base::run_dir;
use meshd_base::user_text::plural;
use meshd_client::control::{Status, each};
use meshd_node::{Key, Roster};

use super::daemon::usual_state_dir;
use super::local;
use super::settings::Settings;
use super::{note, status, wrong_call};
pub(super) use agent::main as agent_main;
use agent::{Running, Step};
use losses::confirm;
pub(super) use losses::{Losses, confirm_stop};
use plan::{Plan, Record};
pub(super) use rack::Hosts;
use rack::{Member, Rack, successes};

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    hosts: Hosts,
    /// The fleet's key [default: ~/.local/state/mesh/key, which is made if need be]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Restart the members one at a time with this build, while programs go on
    #[arg(long)]
    rolling: bool,
    /// Do not ask before interrupting anything
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    settings: Settings,
}

/// `dir` is what the user named, if anything.
pub(super) fn main(
    dir: Option<PathBuf>,
    local: Option<usize>,
    arguments: &Arguments,
) -> Result<()> {
    crate::process::withhold_inherited_descriptors();
    let place = dir.clone().unwrap_or_else(run_dir::usual_path);
    if let Some(count) = local {
        if arguments.hosts.are_named() || arguments.rolling {
            return Err(wrong_call("--local takes no roster and no --rolling; leave one out"));
        }
        return status::print(&local::up(&place, count, &arguments.settings)?);
    }
    let rack = arguments.hosts.rack()?.ok_or_else(|| {
        let ours =
            Record::read(&place).arguments().map(|it| format!(". This machine's fleet has {it}"));
        let choices = "--hostfile FILE, --members LIST or --local N";
        wrong_call(format!("say which machines: {choices}{}", ours.unwrap_or_default()))
    })?;
    let plan = Plan {
        key: key(arguments.key.as_deref())?.0,
        flags: arguments.settings.flags(),
        state_dir: absolute(arguments.settings.state_dir.as_deref())?,
        ..bare_plan(&rack.roster, dir.as_deref())?
    };
    Rise { arguments, rack, plan }.run()
}

/// It needs neither the key nor a member to be run on.
pub(super) fn down(dir: Option<PathBuf>, hosts: &Hosts, yes: bool) -> Result<()> {
    let rack = hosts.rack()?.context("name the hosts")?;
    let plan = bare_plan(&rack.roster, dir.as_deref())?;
    let found = rack.reach::<bool>(&plan, &Step::Find);
    if let Some((member, _)) = found.iter().find(|(_, runs)| *runs) {
        confirm_stop(&member.take::<Vec<Losses>>(&plan, Step::Survey)?, yes)?;
    }
    let stop = |(member, _): &(Member, _)| member.take(&plan, Step::StopFleet).map(|()| member.id);
    let missed = rack.roster.members() - successes(each(found.iter(), stop)).into_iter().collect();
    ensure!(
        missed.is_empty(),
        "{} may still run; mend what is said above, and run this again",
        some(missed)
    );
    Ok(())
}

/// Enough to find the daemons.
fn bare_plan(roster: &Roster, dir: Option<&Path>) -> Result<Plan> {
    let hostfile = roster.members().iter().map(|id| roster.host(id).line() + "\n").collect();
    Ok(Plan { hostfile, dir: absolute(dir)?, ..Plan::default() })
}

fn absolute(path: Option<&Path>) -> Result<Option<OsString>> {
    Ok(path.map(std::path::absolute).transpose()?.map(Into::into))
}

fn key(path: Option<&Path>) -> Result<Key> {
    let usual = usual_state_dir().join("key");
    if path.is_none() && !usual.exists() {
        run_dir::make_private(&usual_state_dir())?;
        // A link to the key of a fleet that is gone.
        let _ = std::fs::remove_file(&usual);
        Key::generate().write(&usual)?;
    }
    Ok(Key::read(path.unwrap_or(&usual))?)
}

fn some(members: MemberSet) -> String {
    format!("member{} {members}", if members.len() == 1 { "" } else { "s" })
}

fn in_view(status: &Status) -> MemberSet {
    let members = status.members.iter().filter(|it| it.state == "up" || it.state == "suspect");
    members.map(|it| it.member()).collect()
}

/// One run of `mesh up`.
struct Rise<'a> {
    arguments: &'a Arguments,
    rack: Rack<'a>,
    plan: Plan,
}

impl Rise<'_> {
    fn run(&self) -> Result<()> {
        let found = self.rack.reach::<Option<Running>>(&self.plan, &Step::Inspect);
        let mut running: Vec<_> =
            found.iter().filter_map(|(member, daemon)| Some((member, daemon.as_ref()?))).collect();
        if let Some((member, daemon)) = running.iter().find(|it| !it.1.changes.is_empty()) {
            let changes = format!("{} runs otherwise: {}", member.label, daemon.changes.join(", "));
            self.stop_all(&changes, &running, found.iter().map(|it| it.0.id).collect())?;
            running.clear();
        }
        let mut up: Vec<_> = running.iter().map(|it| it.0).collect();
        let stopped = found.iter().map(|it| &it.0).filter(|it| up.iter().all(|up| up.id != it.id));
        up.extend(successes(each(stopped, |member| self.start(member).map(|()| member))));
        let first = up.first().context("no member came up; see above")?;
        let expected = up.iter().map(|member| member.id).collect();
        let mut status = self.settle(first, expected, vec![])?;

        let outdated =
            running.iter().filter(|(member, daemon)| daemon.build != member.build).count();
        if self.arguments.rolling && !running.is_empty() {
            status = self.roll(status, &running)?;
        } else if outdated > 0 {
            let members = plural(u32::try_from(outdated)?, "member");
            note(&format!("mesh: another build runs on {members}; add --rolling to replace it"));
        }
        status::print(&status)?;
        self.say_what_to_type(first);
        self.check_whole(&status, expected)
    }

    fn start(&self, member: &Member) -> Result<()> {
        member.take(&self.plan, Step::Start { build: member.build.clone() })
    }

    fn settle(&self, at: &Member, members: MemberSet, programs: Vec<String>) -> Result<Status> {
        at.take(&self.plan, Step::Settle { members: members.bits(), programs })
    }

    /// Only if the fleet that is to follow, of the members that are `ready`, can work.
    fn stop_all(
        &self,
        changes: &str,
        running: &[(&Member, &Running)],
        ready: MemberSet,
    ) -> Result<()> {
        ensure!(
            !self.arguments.rolling,
            "{changes}; give --rolling the fleet's own hostfile, key and flags"
        );
        let roster = &self.rack.roster;
        let mut rules = mesh_core::Config::new(MemberId::FIRST, roster.members().len());
        (rules.nonvoters, rules.quorum) =
            (roster.nonvoters(), self.arguments.settings.quorum.into());
        ensure!(
            rules.is_quorum(ready),
            "without {} there would be no quorum, so nothing was restarted; mend what is said above",
            some(roster.members() - ready)
        );
        let known = running.iter().map(|it| roster.host(it.0.id).to_string()).collect();
        let others: Vec<Losses> = running[0].0.take(&self.plan, Step::SurveyOthers { known })?;
        let losses = running.iter().map(|it| &it.1.losses).chain(&others);
        let lines: Vec<_> = losses.filter_map(|it| it.line(true)).collect();
        confirm(&format!("{changes}. So all members restart"), &lines, self.arguments.yes)?;
        each(running.iter(), |it| it.0.take(&self.plan, Step::StopFleet)).into_iter().collect()
    }

    fn roll(&self, mut status: Status, running: &[(&Member, &Running)]) -> Result<Status> {
        let all = self.rack.roster.members();
        // With one member out, the next to go might take the quorum along.
        let is_whole = |status: &Status| {
            let missing = all - in_view(status);
            ensure!(
                missing.is_empty(),
                "a rolling restart needs {} in the view; see `mesh doctor` there",
                some(missing)
            );
            Ok(())
        };
        is_whole(&status)?;
        let lines: Vec<_> =
            running.iter().filter_map(|it| it.1.losses.line(all.len() == 1)).collect();
        if !lines.is_empty() {
            confirm("the members restart one at a time", &lines, self.arguments.yes)?;
        }
        for (member, daemon) in running {
            let programs =
                daemon.losses.programs.iter().filter(|it| it.takes_part && all.len() > 1);
            member.take::<()>(&self.plan, Step::Stop)?;
            self.start(member)?;
            status = self.settle(member, all, programs.map(|it| it.group.clone()).collect())?;
            note(&format!("{} has restarted", member.label));
            is_whole(&status)?;
        }
        Ok(status)
    }

    fn say_what_to_type(&self, member: &Member) {
        let mut lines = Vec::new();
        if !self.rack.has_this_machine() {
            lines.extend(member.login());
            lines.push(format!("export PATH=\"$HOME/{}:$PATH\"", binaries::PLACE));
        }
        let is_known = self.rack.has_this_machine()
            && self.plan.dir.clone().map(PathBuf::from) == run_dir::from_environment();
        if let Some(dir) = self.plan.dir.as_ref().filter(|_| !is_known) {
            lines.push(format!(
                "export MESH_DIR='{}'",
                dir.to_string_lossy().replace('\'', r"'\''")
            ));
        }
        if !lines.is_empty() {
            note("mesh: the other commands run on a member. To use the fleet, type:");
            lines.iter().for_each(|line| note(&format!("  {line}")));
            note("  mesh run hostname");
        }
    }

    fn check_whole(&self, status: &Status, started: MemberSet) -> Result<()> {
        let unlinked =
            status.members.iter().filter(|it| !status.is_present(it)).map(|it| it.member());
        let unlinked = started & unlinked.collect();
        ensure!(
            unlinked.is_empty(),
            "member {} has no link to {}; the hosts must reach each other's port by the roster's names, \
             and know nothing of your ssh aliases",
            status.id,
            some(unlinked)
        );
        let missing = self.rack.roster.members() - in_view(status);
        ensure!(
            missing.is_empty(),
            "the view lacks {}; mend what is said above, and run this again",
            some(missing)
        );
        Ok(())
    }
}

#[test]
fn the_messages_are_as_released() {
    golden::check(
        "up.txt",
        &[
            ("order to an agent", golden::message::<agent::Order>),
            ("running daemon", golden::message::<Option<Running>>),
            ("losses of other members", golden::message::<Vec<Losses>>),
            ("record, stored beside a daemon", golden::message::<Record>),
        ],
    );
}
