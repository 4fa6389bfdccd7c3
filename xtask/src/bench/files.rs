//! `mesh cp` and `--sync` beside rsync over ssh, between network namespaces.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mesh_core::status::MemberState;
use mesh_rack::shell::{self, limited};
use mesh_rack::{Ledgers, Network, Process, Rack, eventually};

use super::Bench;
use super::report::Report;
use super::spread::Spread;

const MEMBERS: usize = 5;
/// In each member's own mounts, it leads to a directory of that member's.
const DEST: &str = "/mnt";
const LINK_BYTES_PER_S: f64 = 125e6;

/// Member 0 has the source. Member 1 also has an sshd.
struct Hosts {
    _sshd: Process,
    rack: Rack,
    ssh: String,
}

impl Hosts {
    fn up(programs: &Path) -> Result<Self> {
        let rack = Rack::up(programs, MEMBERS, Some(Network::new(MEMBERS)?), "--transport=tcp")?;
        let key = rack.path("ssh-key").display().to_string();
        shell::run(limited(30, "ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", &key]))?;
        fs::create_dir_all("/run/sshd")?;
        let flags = format!(
            "-D -f/dev/null -h{key} -oAuthorizedKeysFile={key}.pub -oStrictModes=no -oPidFile=none"
        );
        let _sshd = Process::start(Network::inside(1, "/usr/sbin/sshd").args(flags.split(' ')))?;
        let ssh = format!(
            "ssh -F/dev/null -i{key} -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -oLogLevel=error"
        );
        let this = Self { _sshd, rack, ssh };
        for id in 1..MEMBERS {
            fs::create_dir_all(this.disk(id))?;
            let daemon = this.rack.daemon(id)?.0.id().to_string();
            let mut mount = limited(30, "nsenter");
            shell::run(
                mount.args(["-m", "-t", &daemon, "mount", "--bind"]).arg(this.disk(id)).arg(DEST),
            )?;
        }
        let mut greet = Network::inside(0, "timeout");
        greet.arg("30").args(this.ssh.split(' ')).args([&Network::address(1), "true"]);
        eventually("sshd", || Ok(shell::read(&mut greet).ok()))?;
        Ok(this)
    }

    fn disk(&self, id: usize) -> PathBuf {
        self.rack.state.path().join(format!("disk{id}"))
    }

    /// No member has a copy, a content or a hash, and the disk has nothing left to do.
    fn forget(&self) -> Result<()> {
        for id in 0..MEMBERS {
            let state = self.rack.state.path().join(id.to_string());
            for place in [self.disk(id).join("to"), state.join("store"), state.join("sync")] {
                shell::run(limited(600, "rm").arg("-rf").arg(place))?;
            }
        }
        settle()
    }

    fn rsync(&self, source: &Path, flags: &[&str]) -> Command {
        let mut rsync = Network::inside(0, "timeout");
        rsync.args(["900", "rsync", "-a", "-e", &self.ssh]).args(flags).arg(source.join(""));
        rsync.arg(format!("{}:{}", Network::address(1), self.disk(1).join("to").display()));
        rsync
    }

    /// A synced copy of the large file through the page cache, with no network, cipher or hash.
    fn dd(&self, large: &Path) -> Command {
        let mut dd = limited(900, "dd");
        dd.args(["bs=4M", "conv=fsync", "status=none"]);
        dd.arg(format!("if={}", large.join("0/file0").display()));
        dd.arg(format!("of={}", self.disk(1).join("to").display()));
        dd
    }

    fn cp(&self, source: &Path, hosts: &str) -> Command {
        self.rack.mesh(0, &format!("cp {} {DEST}/to --hosts {hosts}", source.display()))
    }

    fn sync(&self, source: &Path) -> Command {
        self.rack.mesh(0, &format!("run -n 1 --hosts 1 --sync {} true", source.display()))
    }

    fn check(&self, source: &Path, id: usize) -> Result<()> {
        shell::run(limited(600, "diff").arg("-rq").arg(source).arg(self.disk(id).join("to")))
    }

    /// The seconds of a first run. The kernel may have dropped the source from its cache since the
    /// last contender read it, so each starts with all of it there.
    fn first(&self, source: &Path, command: &mut Command) -> Result<f64> {
        self.forget()?;
        let read_all = ["-type", "f", "-exec", "cat", "{}", "+"];
        shell::run(limited(600, "find").arg(source).args(read_all).stdout(Stdio::null()))?;
        time(command)
    }

    /// The seconds of a first run, and of a second that finds all in place.
    fn twice(&self, source: &Path, mut command: Command) -> Result<[f64; 2]> {
        Ok([self.first(source, &mut command)?, settle().and_then(|()| time(&mut command))?])
    }

    /// Says how often it looked. It fails if any member is suspect to another meanwhile.
    fn beside_rounds(&self, command: &mut Command) -> Result<usize> {
        self.forget()?;
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let copying = scope.spawn(|| (time(command), is_done.store(true, Relaxed)).0);
            let (mut looks, mut suspects) = (0, 0);
            while !is_done.load(Relaxed) {
                let mut pairs = (0..MEMBERS).flat_map(|at| (0..MEMBERS).map(move |of| (at, of)));
                let are_up =
                    pairs.all(|(at, of)| self.rack.state(at, of) == Some(MemberState::Up as u32));
                (looks, suspects) = (looks + 1, suspects + usize::from(!are_up));
                std::thread::sleep(Duration::from_millis(5));
            }
            copying.join().expect("nobody panics")?;
            ensure!(
                suspects == 0,
                "a member was suspect in {suspects} of {looks} looks\n{}",
                self.rack.logs()
            );
            Ok(looks)
        })
    }
}

fn settle() -> Result<()> {
    shell::run(&mut limited(600, "sync"))
}

fn time(command: &mut Command) -> Result<f64> {
    let began = Instant::now();
    shell::read(command)?;
    Ok(began.elapsed().as_secs_f64())
}

/// So many files of random bytes, a hundred in each directory.
fn make(root: &Path, count: usize, mut len: impl FnMut(&mut fastrand::Rng) -> usize) -> Result<()> {
    let (mut rng, mut block) = (fastrand::Rng::with_seed(1), vec![0; 1 << 20]);
    for number in 0..count {
        let directory = root.join((number / 100).to_string());
        fs::create_dir_all(&directory)?;
        let (mut file, mut left) =
            (File::create(directory.join(format!("file{number}")))?, len(&mut rng));
        while left > 0 {
            let piece = &mut block[..left.min(1 << 20)];
            rng.fill(piece);
            file.write_all(piece)?;
            left -= piece.len();
        }
    }
    Ok(())
}

/// The seconds of each turn, for one contender.
type Times = Vec<f64>;

fn row(report: &mut Report, what: &str, ours: &Times, theirs: &Times) {
    let ratios: Spread = ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect();
    let [ours, theirs] = [ours, theirs].map(|times| times.iter().copied().collect::<Spread>());
    report.row(format!("{what} | {ours:.2} | {theirs:.2} | {ratios:.2}"));
}

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let hosts = Hosts::up(&bench.programs)?;
    let [large, small] = ["large", "small"].map(|name| hosts.rack.state.path().join(name));
    let (len, count) = if bench.smoke { (4 << 20, 200) } else { (2 << 30, 100_000) };
    make(&large, 1, |_| len)?;
    make(&small, count, |rng| rng.usize(..4096))?;

    let mut times: [[Times; 2]; 6] = Default::default();
    let mut disk_alone = Times::new();
    for _ in 0..bench.turns {
        disk_alone.push(hosts.first(&large, &mut hosts.dd(&large))?);
        let runs = [
            (&large, hosts.cp(&large, "1"), true),
            (&large, hosts.rsync(&large, &[]), false),
            (&large, hosts.rsync(&large, &["--fsync"]), false),
            (&small, hosts.cp(&small, "1"), true),
            (&small, hosts.rsync(&small, &[]), false),
            (&small, hosts.sync(&small), false),
        ];
        for ((source, command, is_checked), times) in runs.into_iter().zip(&mut times) {
            let both = hosts.twice(source, command)?;
            times.iter_mut().zip(both).for_each(|(times, time)| times.push(time));
            if is_checked {
                hosts.check(source, 1)?;
            }
        }
    }
    let [cp_large, rsync_large, rsync_synced, cp_small, rsync_small, sync_small] = &times;
    report.table("to one member | mesh, in s | rsync, in s | ratio");
    row(report, "`mesh cp` of 2 GiB", &cp_large[0], &rsync_large[0]);
    row(report, "the same, beside `rsync --fsync`", &cp_large[0], &rsync_synced[0]);
    row(report, "in place of mesh, a local `dd conv=fsync`", &disk_alone, &rsync_large[0]);
    row(report, "`mesh cp` of 100,000 small files", &cp_small[0], &rsync_small[0]);
    row(report, "again, unchanged", &cp_small[1], &rsync_small[1]);
    row(
        report,
        "a job with `--sync` of those files, into two stores and a tree",
        &sync_small[0],
        &rsync_small[0],
    );
    row(report, "again, unchanged", &sync_small[1], &rsync_small[1]);

    let mut looks = 0;
    let mut beside_rounds = |commands: Vec<Command>| {
        let mut ledgers = Ledgers::start(&hosts.rack, "1ms", 8)?;
        ledgers.await_rounds(hosts.rack.everyone())?;
        for mut command in commands {
            looks += hosts.beside_rounds(&mut command)?;
        }
        ledgers.audit()
    };
    beside_rounds(vec![hosts.cp(&large, "1"), hosts.cp(&small, "1"), hosts.sync(&small)])?;

    let network = hosts.rack.network.as_ref().context("the rack has a network")?;
    (0..MEMBERS).try_for_each(|id| network.shape(id, "1gbit"))?;
    let [mut one, mut four, mut share, mut ratio] = [(); 4].map(|()| Spread::default());
    for _ in 0..bench.turns {
        let alone = hosts.first(&large, &mut hosts.cp(&large, "1"))?;
        let chained = hosts.first(&large, &mut hosts.cp(&large, "1,2,3,4"))?;
        hosts.check(&large, MEMBERS - 1)?;
        one.add(alone);
        four.add(chained);
        share.add(100.0 * len as f64 / alone / LINK_BYTES_PER_S);
        ratio.add(chained / alone);
    }
    beside_rounds(vec![hosts.cp(&large, "1,2,3,4")])?;
    report.table("2 GiB, with each link shaped to 1 Gbit/s | s | ");
    report.row(format!("to one member | {one:.1} | {share:.1}% of the link"));
    report.row(format!("to four | {four:.1} | {ratio:.2} of that time"));
    report.line("");
    report.line(format!(
        "Beside rounds at 1 kHz, no member was suspect in {looks} looks during these copies."
    ));
    Ok(())
}
