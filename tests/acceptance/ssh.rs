//! `mesh up` and `mesh down` over ssh, against a real sshd on each host.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use mesh_rack::shell::{self, limited};
use mesh_rack::{Network, Process, eventually};

use crate::expect::{expect, outcome};
use crate::harness::{Setup, isolated, source};
use crate::site::Site;

/// Four hosts, all in the hostfile, with no mesh installed.
struct Hosts {
    servers: Vec<Process>,
    site: Site,
    mesh: PathBuf,
    /// The client's command line.
    ssh: String,
}

impl Hosts {
    /// The first `reachable` of them run sshd.
    fn new(setup: &Setup, reachable: usize) -> Result<Self> {
        let site = Site::new(setup, 4)?;
        let key = site.path("ssh-key");
        shell::run(limited(30, "ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", &key]))?;
        fs::create_dir_all("/run/sshd")?;
        let hostfile = "10.77.0.[1-4] slots=1 setup=\"export WORD='a \\\"b\\\"'\"\r\n";
        fs::write(site.path("hosts"), hostfile)?;
        let ssh = format!(
            "ssh -F/dev/null -i{key} -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -oLogLevel=error"
        );
        let mut hosts = Self { servers: Vec::new(), site, mesh: setup.programs.join("mesh"), ssh };
        (0..reachable).try_for_each(|id| hosts.start_sshd(id))?;
        Ok(hosts)
    }

    fn with_a_fleet(setup: &Setup) -> Result<Self> {
        let hosts = Self::new(setup, 4)?;
        expect(&mut hosts.up(""), 0, &["4 of 4 up"])?;
        Ok(hosts)
    }

    fn start_sshd(&mut self, id: usize) -> Result<()> {
        let (key, home) = (self.site.path("ssh-key"), self.site.path(format!("home {id}")));
        fs::create_dir(&home)?;
        fs::write(format!("{home}/.bashrc"), "printf 'a greeting with no newline'")?;
        let arguments = format!(
            "-D -e -f/dev/null -h{key} -oAuthorizedKeysFile={key}.pub -oStrictModes=no -oPidFile=none \
             -o'SetEnv=\"HOME={home}\"'"
        );
        self.servers.push(self.site.host(id, "/usr/sbin/sshd", &arguments)?);
        eventually("sshd", || Ok((outcome(&mut self.on(id, "true"))?.0 == Some(0)).then_some(())))
            .with_context(|| self.site.log(id))
    }

    /// Runs a line on a host, where `MESH` stands for the program that `mesh up` has installed.
    fn on(&self, id: usize, line: &str) -> Command {
        let mut command = limited(120, "ssh");
        command.args(self.ssh.split(' ').skip(1)).arg(Network::address(id));
        command.arg(line.replace("MESH ", "~/.local/state/mesh/bin/mesh "));
        command
    }

    fn up(&self, flags: &str) -> Command {
        let mut command = limited(300, &self.mesh);
        command.args(["up", "--dead-time=10s", "--hostfile", &self.site.path("hosts")]);
        command.args(flags.split_whitespace());
        command.env("MESH_SSH", &self.ssh).env("HOME", self.site.path("home"));
        command.env_remove("XDG_STATE_HOME").env_remove("MESH_DIR");
        command
    }

    /// The lines of member 0's status that have that key.
    fn status(&self, key: &str) -> Result<String> {
        expect(&mut self.on(0, &format!("MESH status --json | grep {key}")), 0, &[])
    }

    fn start_counter(&self) -> Result<()> {
        let counter = source("tests/data/counter.cu");
        let start = format!("MESH program start {counter:?} --sms 1 --period 2ms");
        expect(&mut self.on(0, &start), 0, &[]).map(drop)
    }
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn up_names_a_host_that_is_down_and_a_second_run_repairs_the_fleet() -> Result<()> {
    isolated(|setup| {
        let mut hosts = Hosts::new(setup, 3)?;
        expect(&mut hosts.up(""), 1, &["10.77.0.4 (member 3)", "Connection refused", "3 of 4 up"])?;

        let pid = hosts.status("pid")?;
        hosts.start_sshd(3)?;
        expect(&mut hosts.up(""), 0, &["4 of 4 up"])?;
        ensure!(hosts.status("pid")? == pid, "a repair restarted a sound member");
        let mut job = hosts.on(3, "MESH run sh -c 'echo $(hostname) $WORD'");
        expect(&mut job, 0, &["host0 a \"b\"", "host3 a \"b\""])?;
        expect(&mut hosts.on(1, "MESH doctor"), 0, &["both ways"]).map(drop)
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn a_rolling_upgrade_loses_no_round_of_a_program() -> Result<()> {
    isolated(|setup| {
        let hosts = Hosts::with_a_fleet(setup)?;
        hosts.start_counter()?;
        let (pid, epoch) = (hosts.status("pid")?, hosts.status("epoch")?);
        let newer = hosts.site.path("newer");
        fs::write(&newer, [fs::read(&hosts.mesh)?, b"another build".into()].concat())?;
        let binary = format!("--binary={}={newer}", std::env::consts::ARCH);
        expect(&mut hosts.up(&binary), 0, &["another build runs on 4 members"])?;
        expect(&mut hosts.up(&format!("{binary} --rolling")), 0, &["(member 3) has restarted"])?;

        let said = expect(&mut hosts.on(2, "echo; MESH program output counter"), 0, &[])?;
        let row = said.lines().find_map(|line| line.split_once(".0,0.0,1000.0,"));
        let (steps, _) = row.with_context(|| said.clone())?;
        ensure!(said.contains(&format!("after {steps} steps")), "a round was lost: {said}");
        ensure!(hosts.status("epoch")? == epoch, "the program began a new epoch");
        ensure!(hosts.status("pid")? != pid, "member 0 did not restart");
        Ok(())
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn a_changed_hostfile_asks_before_it_interrupts_and_stops_the_host_that_left() -> Result<()> {
    isolated(|setup| {
        let hosts = Hosts::with_a_fleet(setup)?;
        hosts.start_counter()?;
        expect(
            &mut hosts.on(3, "MESH run --detach --name lonely -n 1 --hosts 3 sleep 600"),
            0,
            &[],
        )?;
        fs::write(hosts.site.path("hosts"), "10.77.0.[1-3]\n")?;
        let warnings = ["10.77.0.4:7701 is left out", "program counter", "job lonely", "--yes"];
        expect(&mut hosts.up(""), 1, &warnings)?;
        expect(&mut hosts.up("--yes"), 0, &["3 of 3 up"])?;
        expect(&mut hosts.on(3, "MESH status"), 1, &["no daemon"]).map(drop)
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn down_with_a_hostfile_stops_the_fleet_from_outside() -> Result<()> {
    isolated(|setup| {
        let hosts = Hosts::with_a_fleet(setup)?;
        let mut down = limited(300, &hosts.mesh);
        down.args(["down", "--ssh", &hosts.ssh, "--hostfile", &hosts.site.path("hosts")]);
        expect(down.env_remove("MESH_DIR"), 0, &[])?;
        expect(&mut hosts.on(1, "MESH status"), 1, &["no daemon"]).map(drop)
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn up_passes_a_busy_jump_host_and_a_remote_command_and_says_what_to_type() -> Result<()> {
    isolated(|setup| {
        let mut hosts = Hosts::new(setup, 4)?;
        let (key, settings) = (hosts.site.path("ssh-key"), hosts.site.path("ssh_config"));
        // It takes two logins at a time.
        let strict = format!(
            "-D -e -f/dev/null -p2222 -h{key} -oAuthorizedKeysFile={key}.pub -oStrictModes=no \
             -oPidFile=none -oMaxStartups=2"
        );
        hosts.servers.push(hosts.site.host(0, "/usr/sbin/sshd", &strict)?);
        let entries = format!(
            "IdentityFile {key}\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel error\n\
             Host jump\nHostName 10.77.0.1\nPort 2222\nUser root\n\
             Host 10.*\nProxyJump jump\nUser nobody\nRequestTTY yes\nRemoteCommand tmux attach\n"
        );
        fs::write(&settings, entries)?;
        let mut jump = limited(30, "ssh");
        jump.args(["-F", &settings, "jump", "true"]);
        eventually("the jump host", || Ok((outcome(&mut jump)?.0 == Some(0)).then_some(())))?;
        fs::write(hosts.site.path("hosts"), "root@10.77.0.[1-4] slots=1\n")?;

        let mut up = hosts.up("--dir /dev/shm/chosen");
        let said = expect(up.env("MESH_SSH", format!("ssh -F{settings}")), 0, &["4 of 4 up"])?;
        let typed = said.split_once("type:\n").context("it does not say what to type")?.1;
        let (login, rest) = typed.split_once('\n').context("it says too little")?;
        ensure!(login.ends_with(" root@10.77.0.1"), "{said}");
        expect(&mut hosts.on(0, rest), 0, &["host0", "host3"]).map(drop)
    })
}
