//! Which programs the members keep, found by asking each.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, bail, ensure};
use mesh_core::MemberId;
use meshd_base::user_text::{excerpt, note};
use meshd_client::control::call::{self, Call, CallError, Cause};
use meshd_client::control::{Daemons, Presence, each};

use crate::programs::requests::{GetLog, ListPrograms, Phase, Stop, Summary, TIMEOUT, visit};

pub(crate) struct Programs {
    /// In the order of their ids, which start with their names.
    pub programs: Vec<Program>,
}

pub(crate) struct Program {
    pub(super) daemons: Daemons,
    /// Never empty, and in the order of their ids.
    pub agents: Vec<(MemberId, Summary)>,
}

impl Programs {
    /// A member that does not answer is left out, with a note.
    pub(crate) fn survey(daemons: &Daemons) -> Result<Self> {
        let survey = |member| -> Result<Vec<Summary>> {
            Ok(ListPrograms.call_within(TIMEOUT, &daemons.open(member)?)?)
        };
        let status = daemons.status()?;
        // Without a quorum nobody is up, and programs are still there.
        let reachable =
            status.members.iter().filter(|member| member.sms > 0 && member.state != "absent");
        let members = reachable.filter_map(|member| MemberId::new(member.id));
        let mut by_group = BTreeMap::<_, Vec<_>>::new();
        for (member, answer) in each(members, |member| (member, survey(member))) {
            let summaries = answer.unwrap_or_else(|error| {
                note(&format!("leaving out member {member}: {error:#}"));
                Vec::new()
            });
            for summary in summaries {
                by_group.entry(summary.group.clone()).or_default().push((member, summary));
            }
        }
        let programs =
            by_group.into_values().map(|agents| Program { daemons: daemons.clone(), agents });
        Ok(Self { programs: programs.collect() })
    }

    /// By its name, or by its id where several have one name.
    pub(crate) fn find(self, name: &str) -> Result<Program> {
        let is_named = |program: &Program| {
            [&program.lead().name, &program.lead().group].iter().any(|own| *own == name)
        };
        let mut found: Vec<_> = self.programs.into_iter().filter(is_named).collect();
        if found.len() > 1 {
            let ids: Vec<_> = found.iter().map(|program| program.lead().group.as_str()).collect();
            bail!("several programs are called {name}; name one by its id: {}", ids.join(", "));
        }
        found.pop().with_context(|| {
            format!(
                "no program is called {} on the members in reach; see `mesh program list`",
                excerpt(name)
            )
        })
    }

    pub(crate) fn check_free(&self, name: &str) -> Result<()> {
        ensure!(
            self.programs.iter().all(|program| program.lead().name != name),
            "a program is called {name} already; end it with `mesh program stop`, or choose another --name"
        );
        Ok(())
    }
}

impl Program {
    /// The agent that speaks for the program: one that has come the furthest.
    pub(crate) fn lead(&self) -> &Summary {
        let lead = self.agents.iter().max_by_key(|(_, summary)| rank(summary));
        &lead.expect("there is an agent").1
    }

    /// A stream for one request, which may take as long as the agent allows itself.
    pub(super) fn reach(&self, member: MemberId) -> Result<UnixStream> {
        let (presence, stream) = visit(self.daemons.open(member)?, &self.lead().group)?;
        ensure!(presence == Presence::Here, "it has ended there; see `mesh program list`");
        stream.set_read_timeout(None)?;
        Ok(stream)
    }

    /// Gives `show` whole lines: one member's after another's, or to follow them as they come.
    pub(crate) fn read_logs(
        &self,
        follows: bool,
        show: impl Fn(MemberId, &str) -> Result<()> + Sync,
    ) -> Result<()> {
        let read = |&(member, _): &(MemberId, _)| -> Result<()> {
            let agent = self.reach(member)?;
            GetLog { follows }.send(&agent)?;
            for lines in call::items::<GetLog, _>(&agent) {
                match lines {
                    Ok(lines) => show(member, &lines)?,
                    Err(CallError { cause: Cause::Refused(_), .. }) => {
                        note(&format!(
                            "member {member} runs an earlier release; see its daemon's log"
                        ));
                        break;
                    }
                    Err(_) => {
                        note(&format!("the program has gone from member {member}"));
                        break;
                    }
                }
            }
            Ok(())
        };
        if follows {
            each(self.agents.iter(), read).into_iter().collect()
        } else {
            self.agents.iter().try_for_each(read)
        }
    }

    /// A member that is out of reach ends it once it hears from the others.
    pub(crate) fn stop(&self) -> Result<()> {
        let stop = |&(member, _): &(MemberId, _)| -> Result<()> {
            let (presence, stream) = visit(self.daemons.open(member)?, &self.lead().group)?;
            if presence == Presence::Here {
                Stop.send(&stream)?;
                // It may have heard from another member meanwhile, and gone without a word.
                std::io::copy(&mut &stream, &mut std::io::sink()).or_else(|error| {
                    match error.kind() {
                        std::io::ErrorKind::WouldBlock => Err(error),
                        _ => Ok(0),
                    }
                })?;
            }
            Ok(())
        };
        let stopped = each(self.agents.iter(), |agent| {
            stop(agent).with_context(|| format!("cannot stop it on member {}; try again", agent.0))
        });
        stopped.into_iter().collect()
    }
}

pub(super) fn rank(summary: &Summary) -> (u8, u64) {
    let stage = match summary.phase {
        Phase::Done => 5,
        Phase::Running => 4,
        Phase::Starting | Phase::Waiting(_) => 3,
        Phase::Failed(_) => 2,
        Phase::Lost(_) => 1,
        Phase::Unfit => 0,
    };
    (stage, summary.round)
}
