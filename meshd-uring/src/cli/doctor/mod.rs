//! `mesh doctor`: checks of this machine and its links. Each finding has its remedy.

mod logind;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use meshd_client::control::call::Call;
use meshd_client::control::{Daemons, MemberStatus, Status, each};
use meshd_node::ring::Ring;
use meshd_node::{Io, Key};
use nix::unistd::{Uid, User};
use rustix::process::{PidfdFlags, Resource, getpid, getrlimit, pidfd_open};
use serde::Serialize;

use super::daemon::usual_state_dir;
use super::fleet::Target;
use super::{print, status};
use crate::helper::dial::Dial;
use crate::jobs::agent::pmix_version;
use crate::programs::backend::NoGpus;
use crate::programs::probe::{Question, Survey};
use crate::supervise::CALL_TIMEOUT;

/// A rank takes three or four of its agent's.
const ENOUGH_FILES: u64 = 4096;
const ENOUGH_PROCESSES: u64 = 1024;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Grade {
    Ok,
    /// Some part of mesh will not work, or not at full speed.
    Warning,
    Failure,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    grade: Grade,
    found: String,
    remedy: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    /// An error's text is its cause, and after the last `; ` its remedy.
    fn add(&mut self, check: &str, grade: Grade, outcome: Result<String>) {
        let (grade, text) = outcome.map_or_else(
            |error| (grade, meshd_base::remedy::corrected(&format!("{error:#}"))),
            |found| (Grade::Ok, found),
        );
        let halves = text.rsplit_once("; ").filter(|_| grade != Grade::Ok);
        let (found, remedy) = halves
            .map_or((text.clone(), None), |(found, remedy)| (found.into(), Some(remedy.into())));
        self.0.push(Finding { check: check.into(), grade, found, remedy });
    }
}

pub(super) fn main(target: &Target, key: Option<PathBuf>, json: bool) -> Result<()> {
    let mut findings = Findings::default();
    findings.add("kernel", Grade::Failure, kernel());
    findings.add("io_uring", Grade::Warning, io_uring());
    findings.add("open files", Grade::Warning, limit(Resource::Nofile, ENOUGH_FILES, "-Hn"));
    findings.add("processes", Grade::Warning, limit(Resource::Nproc, ENOUGH_PROCESSES, "-Hu"));
    findings.add("logout", Grade::Warning, logout());
    if let Some(path) = key.or(Some(usual_state_dir().join("key")).filter(|usual| usual.exists())) {
        findings.add(
            "key",
            Grade::Failure,
            Key::read(&path).map(|_| format!("{path:?} is yours alone")).map_err(Into::into),
        );
    }
    gpus(&mut findings);
    findings.add("C compiler", Grade::Warning, compiler());
    findings.add("libpmix", Grade::Warning, pmix_version());
    match target.reach().and_then(|fleet| Ok((fleet.daemons.status()?, fleet))) {
        Ok((status, fleet)) => links(&mut findings, &fleet.daemons, &status),
        Err(error) => findings.add("daemon", Grade::Warning, Err(error)),
    }

    let row = |it: &Finding| {
        let grade = match it.grade {
            Grade::Ok => "ok",
            Grade::Warning => "warning",
            Grade::Failure => "FAILURE",
        };
        let remedy =
            it.remedy.iter().map(|remedy| [String::new(), String::new(), format!("-> {remedy}")]);
        [[it.check.clone(), grade.into(), it.found.clone()]]
            .into_iter()
            .chain(remedy)
            .collect::<Vec<_>>()
    };
    let rows = findings.0.iter().flat_map(row);
    print(&if json {
        serde_json::to_string_pretty(&findings.0)?
    } else {
        status::table(["check", "", "found"], rows)
    })?;
    let failures = findings.0.iter().filter(|it| it.grade == Grade::Failure).count();
    anyhow::ensure!(failures == 0, "{failures} of the checks failed; each has its remedy above");
    Ok(())
}

/// Distributions add features to old releases, so its number says little.
fn kernel() -> Result<String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    pidfd_open(getpid(), PidfdFlags::empty()).map_err(|errno| {
        anyhow::anyhow!("Linux {release} gives no pidfd: {errno}; use 5.3 or later, and allow pidfd_open in any seccomp profile")
    })?;
    Ok(format!("Linux {release}"))
}

fn logout() -> Result<String> {
    let uid = Uid::effective();
    let user = User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name);
    logind::check(Path::new("/"), uid.as_raw(), &user)
}

fn io_uring() -> Result<String> {
    Ring::<()>::new(Io::Uring).context("daemons that start here run on epoll")?;
    Ok("it has every operation that mesh needs".into())
}

fn limit(resource: Resource, enough: u64, flag: &str) -> Result<String> {
    let Some(most) = getrlimit(resource).maximum else { return Ok("no limit".into()) };
    anyhow::ensure!(
        most >= enough,
        "{most} at most, too few for a large job; raise `ulimit {flag}` to {enough} in limits.conf"
    );
    Ok(format!("{most} at most"))
}

fn compiler() -> Result<String> {
    let name = std::env::var("CC").unwrap_or("cc".into());
    let mut words = name.split_whitespace();
    let said = Command::new(words.next().unwrap_or("cc"))
        .args(words)
        .arg("--version")
        .stdin(Stdio::null())
        .output();
    let version = said
        .ok()
        .and_then(|said| Some(String::from_utf8_lossy(&said.stdout).lines().next()?.to_owned()));
    version.ok_or_else(|| {
        anyhow::anyhow!(
            "{name} does not start, so no program of your own builds here; install gcc, or set CC"
        )
    })
}

fn gpus(findings: &mut Findings) {
    if let Ok(version) = std::fs::read_to_string("/sys/module/nvidia/version") {
        findings.add("GPU driver", Grade::Ok, Ok(version.trim().into()));
    }
    let survey = match Survey::take(Question::default(), Duration::ZERO) {
        Ok(survey) => survey,
        Err(error) => return findings.add("GPU", Grade::Warning, Err(error)),
    };
    let trouble = |cause: &dyn Display| Err(anyhow::anyhow!("{cause}; see `nvidia-smi`"));
    let gpus = match survey.gpus() {
        Ok(gpus) => gpus,
        Err(NoGpus::Absent(_)) if !Path::new("/sys/module/nvidia").exists() => {
            return findings.add("GPU", Grade::Ok, Ok("none, so programs run on the CPU".into()));
        }
        Err(cause) => return findings.add("GPU", Grade::Warning, trouble(cause)),
    };
    for (gpu, (_, device)) in gpus.iter().zip(survey.devices()) {
        let found = format!("sm_{}, {}", gpu.cc, bytesize::ByteSize(gpu.memory));
        let outcome = match device {
            Err(cause) => trouble(cause),
            Ok(_) if gpu.has_watchdog => Err(anyhow::anyhow!(
                "{found}, and its display's watchdog makes programs pause twice a second and ends a \
                 step that lasts seconds; give the daemon another --device"
            )),
            Ok(_) => Ok(found),
        };
        findings.add(&format!("GPU {}", gpu.ordinal), Grade::Warning, outcome);
    }
}

/// A link forms if either end can dial, so each direction is tried by itself.
fn links(findings: &mut Findings, daemons: &Daemons, status: &Status) {
    let (id, me) = (status.id, &status.members[status.id]);
    let quorum = status.quorum.then(|| format!("member {id} is in view {}", status.view));
    findings.add(
        "daemon",
        Grade::Failure,
        quorum
            .ok_or_else(|| anyhow::anyhow!("member {id} has no quorum; start the absent members")),
    );
    let io = status::io(status);
    let is_as_asked = status.io_uring_refusal.is_none();
    findings.add(
        "I/O",
        Grade::Warning,
        if is_as_asked { Ok(io) } else { Err(anyhow::anyhow!(io)) },
    );
    for problem in &status.problems {
        findings.add("links", Grade::Failure, Err(anyhow::anyhow!("{problem}")));
    }
    let dial = |from: &MemberStatus, address: &str| -> Result<()> {
        Ok(Dial(address.into()).call_within(CALL_TIMEOUT, &daemons.open(from.member())?)?)
    };
    let peers = status.members.iter().filter(|peer| peer.id != id);
    let checks = each(peers, |peer| {
        let (label, is_linked) = (peer.label(), status.is_present(peer));
        let outward = dial(me, &peer.address)
            .map_err(|error| error.context(format!("we cannot reach {label}")));
        let check = outward.and_then(|()| {
            anyhow::ensure!(
                is_linked,
                "{label} listens and does not link; see that it has the same key and roster"
            );
            dial(peer, &me.address)
                .map_err(|error| error.context(format!("{label} cannot reach us")))?;
            Ok(format!(
                "{label} is {} and in reach both ways, {} there and back",
                peer.state,
                status::span(peer.rtt_us.into())
            ))
        });
        (format!("member {}", peer.id), check)
    });
    checks.into_iter().for_each(|(name, check)| findings.add(&name, Grade::Failure, check));
}
