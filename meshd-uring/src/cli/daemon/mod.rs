//! `meshd-uring`: from its flags to a running daemon.

mod flags;
mod log;
mod realtime;
pub(crate) mod toml_file;

use std::io::ErrorKind;
use std::net::TcpListener;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use mesh_core::status::{BACKEND_CPU, BACKEND_CUDA, pad};
use mesh_core::{Capabilities, Profile, Quorum};
use meshd_base::hosts::{DEFAULT_PORT, Host, Role};
use meshd_base::{predecessor, run_dir};
use meshd_client::control::Gpu;
use meshd_node::ring::Ring;
use meshd_node::{Config, Key, Roster};
use rustix::process::{Pid, Resource, Signal, getrlimit};

use super::local::PrivateDir;
use super::wrong_call;
use crate::daemon::{Daemon, Resources};
use crate::process;
use crate::programs::backend::{self, Backend, Device, Placement};
use crate::programs::probe::{DRIVER_START, Question, Survey};
pub(super) use flags::{BackendChoice, Flags, IoChoice, PollChoice, QuorumChoice};
pub(super) use flags::{TransportChoice, dead_time, socket_address};

pub(super) fn main() -> Result<()> {
    process::withhold_inherited_descriptors();
    let flags = toml_file::parse_with_file()?;
    let dir = flags.dir.clone().unwrap_or_else(run_dir::default_path);
    let Some(parent) = flags.private else { return serve(&flags, &dir) };
    process::end_with_parent(Signal::TERM)?;
    // The parent may have ended before we asked to hear of that.
    let is_wanted = rustix::process::getppid() == Pid::from_raw(parent);
    if is_wanted { serve(&flags, &dir) } else { Ok(()) }
}

fn serve(flags: &Flags, dir: &Path) -> Result<()> {
    let config = config(flags)?;
    let mut member = config.for_core().map_err(wrong_call)?;
    member.capabilities = member.capabilities
        | Capabilities::LAST_WORD
        | Capabilities::BRACE_ESCAPE
        | Capabilities::PROGRAM_OPTIONS
        | Capabilities::FILES
        | Capabilities::USAGE
        | Capabilities::SIGNALS
        | Capabilities::ADOPTION;
    // Each side of a partition must be able to take work.
    if member.quorum == Quorum::Majority {
        member.capabilities = member.capabilities | Capabilities::RECORD;
    }
    let host = config.roster.host(member.id);
    check_descriptors(member.roster_size)?;

    let cpu = backend::probe(Backend::Cpu, 0)?;
    let (cores, survey) = (cpu.sms.clone(), survey(flags)?);
    let device = survey.usable(flags.backend.into())?.pop().map_or(cpu, |(_, gpu)| gpu);
    let gpus = gpus(flags, survey.gpus().unwrap_or_default().into())?;
    let sms = if host.role == Role::Witness { Vec::new() } else { sms(flags, &device)? };
    let blocks_per_sm = flags.blocks_per_sm.unwrap_or((device.backend == Backend::Cpu).into());
    let placement = Placement {
        backend: device.backend,
        device: flags.device,
        sms,
        blocks_per_sm,
        tuning: realtime::for_programs(flags),
    };
    describe(&mut member.profile, &device, &placement)?;
    let units = if gpus.is_empty() { cores.len() } else { gpus.len() };
    let slots = flags.slots.or(host.slots).unwrap_or(u32::try_from(units)?);
    let usual = || usual_state_dir().join(own_state_name(host));
    let state_dir = std::path::absolute(flags.state_dir.clone().unwrap_or_else(usual))?;
    let listen = |address: &String| {
        let listener = predecessor::outwait(ErrorKind::AddrInUse, || TcpListener::bind(address));
        listener.map_err(|error| cannot_serve(address, &error))
    };
    let metrics = flags.metrics.as_ref().map(listen).transpose()?;
    let has_queue = crate::helper::server::has_work(&state_dir);
    let resources = Resources { placement, slots, gpus, state_dir, has_queue, cores, metrics };

    let _log = log::start()?;
    realtime::set_up(flags)?;
    let _share = flags.private.map(|_| PrivateDir::enter(dir)).transpose()?;
    let daemon = Daemon::start(&config, member, dir, resources)?;
    tracing::info!("member {} of {} at {host}, in {dir:?}", member.id, member.roster_size);
    daemon.run();
    Ok(())
}

/// With fewer it would start, and then be unable even to tell a command what it lacks.
fn check_descriptors(members: usize) -> Result<()> {
    let (least, limit) =
        (30 + 2 * members as u64, getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX));
    ensure!(
        limit >= least,
        "it may open {limit} files, and needs {least} at least; raise `ulimit -n`"
    );
    Ok(())
}

fn cannot_serve(address: &str, error: &std::io::Error) -> anyhow::Error {
    anyhow!(
        "cannot listen on {address}: {error}; give --metrics a free ADDRESS:PORT of this machine"
    )
}

/// Fails if a daemon would not start here with these flags. The daemon that it is to replace
/// `may_have_port` for its own metrics.
pub(super) fn rehearse(flags: &[String], may_have_port: bool) -> Result<()> {
    let flags = Flags::try_parse_from([&[process::DAEMON.into()], flags].concat())?;
    Ring::<()>::new(flags.io.into())?;
    if let BackendChoice::Cuda = flags.backend {
        survey(&flags)?.usable(Some(Backend::Cuda))?;
    }
    match flags.metrics.map(|address| (TcpListener::bind(&address), address)) {
        Some((Err(error), address)) if !(may_have_port && error.kind() == ErrorKind::AddrInUse) => {
            Err(cannot_serve(&address, &error))
        }
        _ => Ok(()),
    }
}

fn config(flags: &Flags) -> Result<Config> {
    let roster = match (&flags.members, &flags.hostfile) {
        (Some(list), _) => list.parse().map_err(wrong_call)?,
        (_, Some(path)) => Roster::read(path)?,
        _ => Roster::default(),
    };
    let usual_key = (roster.members().len() > 1)
        .then(|| flags.state_dir.clone().unwrap_or_else(usual_state_dir).join("key"));
    let mut config = Config::default();
    config.key = flags.key.clone().or(usual_key).map(Key::read).transpose()?;
    config.roster = roster;
    config.id = flags.id;
    config.dead_time = flags.dead_time;
    config.quorum = flags.quorum.into();
    config.poll = flags.poll.into();
    config.plain_rounds = flags.plain_rounds;
    (config.io, config.transport) = (flags.io.into(), flags.transport.into());
    Ok(config)
}

pub(super) fn usual_state_dir() -> PathBuf {
    let xdg = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let base = xdg.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    base.unwrap_or_default().join("mesh")
}

/// Machines often share a home directory, and members sometimes a machine.
pub(super) fn own_state_name(host: &Host) -> String {
    let port = host.port.filter(|&port| port != DEFAULT_PORT).map(|port| format!("-{port}"));
    meshd_base::hosts::hostname() + &port.unwrap_or_default()
}

fn survey(flags: &Flags) -> Result<Survey> {
    let lends_none = flags.gpus.as_ref().is_some_and(|list| list.0.is_empty());
    if lends_none && matches!(flags.backend, BackendChoice::Cpu) {
        return Ok(Survey::skipped());
    }
    let must_be_free = matches!(flags.backend, BackendChoice::Auto);
    Survey::take(Question { only: Some(flags.device), must_be_free }, DRIVER_START)
}

fn gpus(flags: &Flags, mut visible: Vec<Gpu>) -> Result<Vec<Gpu>> {
    if let Some(chosen) = &flags.gpus {
        let count = visible.len();
        visible.retain(|gpu| chosen.0.contains(&gpu.ordinal));
        ensure!(
            visible.len() == chosen.0.len(),
            "CUDA sees {count} GPUs here; give --gpus some of those, from 0"
        );
    }
    Ok(visible)
}

fn sms(flags: &Flags, device: &Device) -> Result<Vec<u32>> {
    let Some(chosen) = &flags.sms else {
        let loop_core =
            flags.cpu.filter(|_| device.backend == Backend::Cpu && device.sms.len() > 1);
        return Ok(device.sms.iter().copied().filter(|&sm| Some(sm) != loop_core).collect());
    };
    for sm in &chosen.0 {
        let what = if device.backend == Backend::Cpu { "core" } else { "SM" };
        ensure!(
            device.sms.contains(sm),
            "{what} {sm} is not available here; give --sms some of {}",
            flags::SmList(device.sms.iter().copied().collect())
        );
    }
    Ok(chosen.0.iter().copied().collect())
}

fn describe(profile: &mut Profile, device: &Device, placement: &Placement) -> Result<()> {
    profile.cc = device.cc;
    profile.sms = u32::try_from(placement.sms.len())?;
    profile.sms_total = u32::try_from(device.sms.len())?;
    profile.blocks_per_sm = placement.blocks_per_sm;
    profile.backend = if device.backend == Backend::Cuda { BACKEND_CUDA } else { BACKEND_CPU };
    profile.gpu = pad(&device.name);
    Ok(())
}
