//! How each contender is built and run, with its best fair settings.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use mesh_rack::{Network, Rack};
use tempfile::TempDir;

use super::cipher;
use crate::root;
use crate::shell::{self, limited};

const TIME_LIMIT: u32 = 120;

/// Stands in for ssh: the host's last digit is one more than its namespace's.
const AGENT: &str = r#"#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
member=member$((${1##*.} - 1)); shift
exec ip netns exec $member unshare --uts sh -c "hostname $member; $*"
"#;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Contender {
    BareSockets,
    BareUring,
    /// With the cipher, and nothing else.
    BareSealed,
    /// Which also keeps the last result, as a member does.
    BareKeeping,
    /// With the cipher, through a second process as a daemon.
    BareRelayed,
    /// Which also copies the part and keeps the last result, as a daemon does in an all-gather.
    BareGuarded,
    /// Two copies through shared memory.
    BareShared,
    OpenMpi,
    OpenMpiShared,
    /// In shared memory too, for more ranks than cores.
    OpenMpiYielding,
    Mpich,
    MeshPlain,
    /// Plain, and with no copy of the part, like the bare loops.
    MeshInPlace,
    MeshEncrypted,
    /// Encrypted.
    MeshAttached,
    /// The same, with no copy into the mailbox or out to the caller.
    MeshAttachedInPlace,
    MeshShared,
    MeshSharedAttached,
}

impl Contender {
    fn shares_memory(self) -> bool {
        use Contender::*;
        matches!(self, OpenMpiShared | OpenMpiYielding | MeshShared | MeshSharedAttached)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Case {
    pub op: &'static str,
    pub members: usize,
    pub bytes: usize,
    pub rounds: usize,
}

pub(super) struct Contenders<'a> {
    mesh: PathBuf,
    built: TempDir,
    /// Two members in namespaces, to run on instead of loopback.
    pair: Option<&'a Rack>,
}

impl<'a> Contenders<'a> {
    pub(super) fn build(programs: &Path, pair: Option<&'a Rack>) -> Result<Self> {
        let built = tempfile::tempdir()?;
        let aegis = cipher::library()?;
        for (compiler, source, program, libraries) in [
            ("cc", "bare.c", "bare", &["-luring"][..]),
            ("cc", "sealed.c", "sealed", &["-O3", "-march=native", &aegis]),
            ("cc", "shared.c", "shared", &[]),
            ("mpicc.openmpi", "mpi.c", "openmpi", &[]),
            ("mpicc.mpich", "mpi.c", "mpich", &[]),
        ] {
            let mut compile = limited(TIME_LIMIT, compiler);
            compile.args(["-O2", "-Wall", "-Werror", "-o"]).arg(built.path().join(program));
            shell::run(compile.arg(root().join("xtask/peers").join(source)).args(libraries))?;
        }
        fs::write(built.path().join("agent"), AGENT)?;
        fs::set_permissions(built.path().join("agent"), Permissions::from_mode(0o755))?;
        Ok(Self { mesh: programs.join("mesh"), built, pair })
    }

    pub(super) fn program(&self, name: &str) -> PathBuf {
        self.built.path().join(name)
    }

    /// Its p50 and p99, in microseconds.
    pub(super) fn time(&self, contender: Contender, case: Case) -> Result<[f64; 2]> {
        let run = || json_line(&mut self.command(contender, case), case.members);
        // MPICH over UCX hangs now and then on a busy machine.
        let json = if contender == Contender::Mpich {
            run().or_else(|error| {
                eprintln!("once more, after {error}");
                run()
            })
        } else {
            run()
        }?;
        let wanted = if contender.shares_memory() { "shm" } else { "tcp" };
        ensure!(json.get("transport").is_none_or(|it| it == wanted), "not over {wanted}: {json}");
        percentiles(&json)
    }

    fn command(&self, contender: Contender, case: Case) -> Command {
        let Case { op, members, bytes, rounds } = case;
        let built = self.built.path().display();
        let device = if self.pair.is_some() { "eth0" } else { "lo" };
        let btl = if contender.shares_memory() { "vader" } else { "tcp" };
        let open_mpi = format!(
            "mpirun.openmpi --allow-run-as-root --mca pml ob1 --mca btl {btl},self \
             --mca btl_tcp_if_include {device} --mca oob_tcp_if_include {device}"
        );
        // Each namespace would bind its one rank to the first core, so there we say which.
        let ranks = |program, place: &dyn Fn(usize) -> String| {
            let rank = |id| {
                format!(
                    "-n 1 {} taskset -c {id} {built}/{program} {op} {bytes} {rounds}",
                    place(id)
                )
            };
            format!("{} : {}", rank(0), rank(1))
        };
        let mesh = |flags| {
            format!("bench rounds --json --op {op} --bytes {bytes} --rounds {rounds} {flags}")
        };
        let words = match (contender, self.pair) {
            (Contender::BareSockets, _) => format!("{built}/bare sockets {bytes} {rounds}"),
            (Contender::BareUring, _) => format!("{built}/bare uring {bytes} {rounds}"),
            (Contender::BareSealed, _) => format!("{built}/sealed direct {op} {bytes} {rounds}"),
            (Contender::BareKeeping, _) => format!("{built}/sealed keeping {op} {bytes} {rounds}"),
            (Contender::BareRelayed, _) => format!("{built}/sealed relayed {op} {bytes} {rounds}"),
            (Contender::BareGuarded, _) => format!("{built}/sealed guarded {op} {bytes} {rounds}"),
            (Contender::BareShared, _) => format!("{built}/shared {bytes} {rounds}"),
            (Contender::OpenMpi, None) | (Contender::OpenMpiShared, _) => {
                format!(
                    "{open_mpi} --bind-to core -n {members} {built}/openmpi {op} {bytes} {rounds}"
                )
            }
            (Contender::OpenMpiYielding, _) => format!(
                "{open_mpi} --oversubscribe --bind-to core:overload-allowed --mca mpi_yield_when_idle 1 \
                 -n {members} {built}/openmpi {op} {bytes} {rounds}"
            ),
            (Contender::OpenMpi, Some(_)) => format!(
                "ip netns exec member0 {open_mpi} --mca plm_rsh_agent {built}/agent --bind-to none {}",
                ranks("openmpi", &|id| format!("-H {}", Network::address(id)))
            ),
            (Contender::Mpich, None) => format!(
                "mpirun.mpich -hosts 127.0.0.1 -bind-to core -n {members} {built}/mpich {op} {bytes} {rounds}"
            ),
            (Contender::Mpich, Some(_)) => format!(
                "mpirun.mpich -hosts 127.0.0.1 {}",
                ranks("mpich", &|id| format!("ip netns exec member{id}"))
            ),
            (ours, pair) => {
                let flags = match ours {
                    Contender::MeshShared => "",
                    Contender::MeshSharedAttached => "--mode attached",
                    Contender::MeshEncrypted => "--transport tcp",
                    Contender::MeshAttached => "--transport tcp --mode attached",
                    Contender::MeshAttachedInPlace => "--transport tcp --mode attached --in-place",
                    Contender::MeshInPlace => "--transport tcp --plain-rounds --in-place",
                    _ => "--transport tcp --plain-rounds",
                };
                let fleet = pair.map_or(format!("--local {members}"), |rack| {
                    format!("--dir {}", rack.path(0).display())
                });
                let mut command = limited(TIME_LIMIT, &self.mesh);
                // The CPU backend is the one that pins the nodes.
                command
                    .args(format!("{fleet} {}", mesh(flags)).split_whitespace())
                    .env("CUDA_VISIBLE_DEVICES", "");
                return command;
            }
        };
        let mut command = limited(TIME_LIMIT, "env");
        command.envs([
            ("MPIR_CVAR_NOLOCAL", "1"),
            ("UCX_TLS", "tcp,self"),
            ("UCX_NET_DEVICES", device),
        ]);
        command.args(words.split_whitespace());
        command
    }
}

/// Runs a command that prints its figures as a line of JSON.
pub(super) fn json_line(command: &mut Command, members: usize) -> Result<serde_json::Value> {
    let output = shell::read(command)?;
    let json = output.lines().rfind(|line| line.starts_with('{')).unwrap_or_default();
    let json: serde_json::Value = serde_json::from_str(json).context(output.clone())?;
    // A launcher that does not suit its library starts jobs of one rank each.
    ensure!(json["members"] == members, "{command:?} ran on other members: {output}");
    Ok(json)
}

/// Its p50 and p99.
pub(super) fn figures(command: &mut Command, members: usize) -> Result<[f64; 2]> {
    percentiles(&json_line(command, members)?)
}

fn percentiles(json: &serde_json::Value) -> Result<[f64; 2]> {
    let figure = |key| json[key].as_f64().with_context(|| format!("no {key} in {json}"));
    Ok([figure("p50_us")?, figure("p99_us")?])
}
