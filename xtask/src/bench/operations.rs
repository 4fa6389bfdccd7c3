//! `mesh up`, `mesh top` and the metrics, against the real sshd, Slurm, tmux and promtool.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mesh_rack::{Network, Process, Rack, eventually};

use super::Bench;
use super::report::Report;
use crate::root;
use crate::shell::{self, limited};

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    report.table("check | result");
    over_ssh(bench, report).context("mesh up over ssh")?;
    under_slurm(bench, report).context("mesh up under Slurm")?;
    top(bench, report).context("mesh top")?;
    metrics(bench, report).context("the metrics")
}

/// A network of hosts that we can reach too, and a place on disk for their files.
struct Site {
    _network: Network,
    place: tempfile::TempDir,
}

impl Site {
    fn new(bench: &Bench, hosts: usize) -> Result<Self> {
        let network = Network::new(hosts)?;
        shell::run(limited(30, "ip").args("address add 10.77.0.254/24 dev switch".split(' ')))?;
        Ok(Self { _network: network, place: tempfile::tempdir_in(&bench.programs)? })
    }

    fn path(&self, name: impl AsRef<Path>) -> String {
        self.place.path().join(name).display().to_string()
    }

    /// Runs `words` as a machine of its own. All that it starts ends with it.
    fn host(&self, id: usize, words: &str) -> Result<Process> {
        let mut host = Network::inside(id, "unshare");
        host.args("--mount --uts --pid --mount-proc --kill-child sh -c".split(' '));
        host.arg(format!("hostname host{id} && mount -t tmpfs none /dev/shm && {words} & wait"));
        Process::start(host.stderr(File::create(self.path(format!("{id}.log")))?))
    }
}

/// Its exit code, and all that it printed.
fn outcome(command: &mut Command) -> Result<(Option<i32>, String)> {
    let output = command.output()?;
    Ok((
        output.status.code(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
    ))
}

fn expect(command: &mut Command, code: i32, words: &[&str]) -> Result<String> {
    let (got, said) = outcome(command)?;
    ensure!(
        got == Some(code) && words.iter().all(|word| said.contains(word)),
        "{command:?} gave {got:?}, without {words:?}:\n{said}"
    );
    Ok(said)
}

fn over_ssh(bench: &Bench, report: &mut Report) -> Result<()> {
    let site = Site::new(bench, 4)?;
    let key = site.path("ssh-key");
    shell::run(limited(30, "ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", &key]))?;
    fs::create_dir_all("/run/sshd")?;
    let ssh = format!(
        "ssh -F/dev/null -i{key} -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null -oLogLevel=error"
    );
    let on = |id, line: &str| {
        let mut command = limited(120, "ssh");
        command
            .args(ssh.split(' ').skip(1))
            .arg(Network::address(id))
            .arg(line.replace("MESH", "~/.local/state/mesh/bin/mesh"));
        command
    };
    let serve = |id| {
        let home = site.path(format!("home {id}"));
        fs::create_dir(&home)?;
        fs::write(format!("{home}/.bashrc"), "printf 'a greeting with no newline'")?;
        let options = format!(
            "-oAuthorizedKeysFile={key}.pub -oStrictModes=no -oPidFile=none -o'SetEnv=\"HOME={home}\"'"
        );
        let server =
            site.host(id, &format!("/usr/sbin/sshd -D -e -f/dev/null -h{key} {options}"))?;
        eventually("sshd", || Ok((outcome(&mut on(id, "true"))?.0 == Some(0)).then_some(())))
            .map(|()| server)
    };
    let up = |flags: &str| {
        let mut command = limited(300, bench.programs.join("mesh"));
        command
            .args(["up", "--dead-time=10s", "--hostfile", &site.path("hosts")])
            .args(flags.split_whitespace());
        command
            .env("MESH_SSH", &ssh)
            .env("HOME", site.path("home"))
            .env_remove("XDG_STATE_HOME")
            .env_remove("MESH_DIR");
        command
    };
    let mut servers = (0..3).map(serve).collect::<Result<Vec<_>>>()?;
    fs::write(site.path("hosts"), "10.77.0.[1-4] slots=1 setup=\"export WORD='a \\\"b\\\"'\"\r\n")?;
    let start = Instant::now();
    expect(&mut up(""), 1, &["10.77.0.4 (member 3)", "Connection refused", "3 of 4 up"])?;
    report.row(format!(
        "`mesh up` over ssh names the host that is down, and brings up the other 3 | {:.1} s",
        start.elapsed().as_secs_f64()
    ));

    let pid = || expect(&mut on(0, "MESH status --json | grep pid"), 0, &[]);
    let first = pid()?;
    servers.push(serve(3)?);
    expect(&mut up(""), 0, &["4 of 4 up"])?;
    ensure!(pid()? == first, "a repair restarted a sound member");
    expect(
        &mut on(3, "MESH run sh -c 'echo $(hostname) $WORD'"),
        0,
        &["host0 a \"b\"", "host3 a \"b\""],
    )?;
    expect(&mut on(1, "MESH doctor"), 0, &["both ways"])?;
    report.row("a second run repairs the fleet, which has outlived the logins | right");

    let counter = root().join("tests/data/counter.cu");
    expect(&mut on(0, &format!("MESH program start {counter:?} --sms 1 --period 2ms")), 0, &[])?;
    let epoch = || expect(&mut on(0, "MESH status --json | grep epoch"), 0, &[]);
    let (before, newer) = (epoch()?, site.path("newer"));
    fs::write(&newer, [fs::read(bench.programs.join("mesh"))?, b"another build".into()].concat())?;
    let binary = format!("--binary={}={newer}", std::env::consts::ARCH);
    expect(&mut up(&binary), 0, &["another build runs on 4 members"])?;
    expect(&mut up(&format!("{binary} --rolling")), 0, &["(member 3) has restarted"])?;
    let said = expect(&mut on(2, "echo; MESH program output counter"), 0, &[])?;
    let steps = said
        .lines()
        .find_map(|line| line.split_once(".0,0.0,1000.0,"))
        .with_context(|| said.clone())?
        .0;
    ensure!(
        said.contains(&format!("after {steps} steps")) && epoch()? == before && pid()? != first,
        "a round was lost: {said}"
    );
    report.row(format!("`--rolling` replaces the build on 4 members under a program | one epoch, and all {steps} rounds in its state"));

    fs::write(site.path("hosts"), "10.77.0.[1-3]\n")?;
    expect(&mut on(3, "MESH run --detach --name lonely -n 1 --hosts 3 sleep 600"), 0, &[])?;
    expect(
        &mut up(""),
        1,
        &["10.77.0.4:7701 is left out", "program counter", "job lonely", "--yes"],
    )?;
    expect(&mut up("--yes"), 0, &["3 of 3 up"])?;
    expect(&mut on(3, "MESH status"), 1, &["no daemon"])?;
    report.row(
        "a changed hostfile says what it interrupts, asks, and stops the host that left | right",
    );

    let mut down = limited(300, bench.programs.join("mesh"));
    expect(
        down.args(["down", "--ssh", &ssh, "--hostfile", &site.path("hosts")])
            .env_remove("MESH_DIR"),
        0,
        &[],
    )?;
    expect(&mut on(1, "MESH status"), 1, &["no daemon"])?;
    report.row("`mesh down --hostfile` stops the fleet from outside it | right");
    Ok(())
}

fn under_slurm(bench: &Bench, report: &mut Report) -> Result<()> {
    let site = Site::new(bench, 3)?;
    let place = site.path("");
    let (settings, me) = (site.path("slurm.conf"), shell::read(&mut limited(10, "hostname"))?);
    let lines = [
        format!("ClusterName=check\nSlurmctldHost={}(10.77.0.254)\nSlurmUser=root", me.trim().split('.').next().unwrap_or_default()),
        "AuthType=auth/none\nCredType=cred/none\nProctrackType=proctrack/linuxproc\nSlurmdParameters=config_overrides".into(),
        format!("StateSaveLocation={place}\nSlurmdSpoolDir={place}/%n\nSlurmdPidFile={place}/%n.pid\nSlurmctldPidFile={place}/pid"),
        "NodeName=host[0-2] NodeAddr=10.77.0.[1-3] CPUs=2\nPartitionName=all Nodes=ALL Default=YES\n".into(),
    ];
    fs::write(&settings, lines.join("\n"))?;
    // It uses none, and would look for them all the same.
    fs::write(site.path("cgroup.conf"), "CgroupPlugin=cgroup/v1\n")?;
    (0..3).try_for_each(|id| fs::create_dir(site.path(format!("host{id}"))))?;
    let slurm = |program: &str| {
        let mut command = limited(240, program);
        command
            .env("SLURM_CONF", &settings)
            .env("HOME", &place)
            .env_remove("XDG_STATE_HOME")
            .env_remove("MESH_DIR");
        command
    };
    let mut controller = Command::new("/usr/sbin/slurmctld");
    let _controller =
        Process::start(controller.arg("-D").env("SLURM_CONF", &settings).stderr(Stdio::null()))?;
    let nodes = (0..3)
        .map(|id| site.host(id, &format!("SLURM_CONF={settings} /usr/sbin/slurmd -D -N host{id}")));
    let _nodes = nodes.collect::<Result<Vec<_>>>()?;
    let idle = || {
        Ok((outcome(slurm("sinfo").args(["-h", "-o", "%D %t"]))?.1.trim() == "3 idle")
            .then_some(()))
    };
    eventually("Slurm's nodes", idle)
        .with_context(|| fs::read_to_string(site.path("0.log")).unwrap_or_default())?;

    let mesh = bench.programs.join("mesh");
    fs::write(
        site.path("job"),
        format!(
            "#!/bin/sh\n{mesh:?} up --dead-time 10s && {mesh:?} run --per-node 1 --tag hostname\n"
        ),
    )?;
    let mut submit = slurm("sbatch");
    submit
        .args(["--wait", "--nodelist=host[1-2]", "--output", &site.path("said"), &site.path("job")])
        .current_dir(&place);
    let (code, _) = outcome(&mut submit)?;
    let said = fs::read_to_string(site.path("said"))?;
    ensure!(
        code == Some(0)
            && ["2 of 2 up", "[0] host1", "[1] host2"].iter().all(|word| said.contains(word)),
        "{said}"
    );
    eventually("the allocation's end", idle)?;
    ensure!(
        outcome(limited(10, "pgrep").args(["-x", "meshd-uring"]))?.0 == Some(1),
        "a daemon outlives the allocation"
    );
    report.row("in a batch job on 2 of Slurm's 3 nodes, `mesh up` and `mesh run` work, and end with it | right");
    Ok(())
}

fn top(bench: &Bench, report: &mut Report) -> Result<()> {
    let rack = Rack::up(&bench.programs, 64, None, "--dead-time=60s --slots=1 --gpus=none")?;
    let tmux = |words: &[&str]| {
        shell::read(
            limited(30, "tmux").arg("-uf/dev/null").arg("-S").arg(rack.path("tmux")).args(words),
        )
    };
    shell::read(rack.mesh(0, "run --detach -n 1 --hosts 5 --name").args([
        "tr\x1b[2Jain",
        "sleep",
        "600",
    ]))?;
    shell::read(&mut rack.mesh(1, "queue submit --app sweep --array 1-9"))?;
    let line = format!(
        "{:?} --dir {:?} top; echo ended with $?; sleep 600",
        rack.program("mesh"),
        rack.path(0)
    );
    tmux(&["new-session", "-d", "-x80", "-y24", &line])?;
    let pages: [(_, &[_]); 6] = [
        (
            "1",
            &["64 of 64 up", " 0 up", "63 up", "tr\\u{1b}[2Jain", "1-1 sweep", "joined", "q quits"],
        ),
        ("2", &["rounds/s", "1/1"]),
        ("3", &["rows wait for columns", &format!("60-63 {}", ".".repeat(64))]),
        ("4", &["running, 1 rank on 1 member"]),
        ("5", &["it started"]),
        ("q", &["ended with 0"]),
    ];
    let shown = pages.iter().try_for_each(|(key, words)| {
        let mut screen = tmux(&["send-keys", key])?;
        let has_all = || {
            screen = tmux(&["capture-pane", "-p"])?;
            Ok(words.iter().all(|word| screen.contains(word)).then_some(()))
        };
        eventually(&format!("{words:?}"), has_all).context(screen)
    });
    tmux(&["kill-server"]).and(shown)?;
    report.row("`mesh top` shows 64 members and their work on 80 x 24, in tmux | right");
    Ok(())
}

fn metrics(bench: &Bench, report: &mut Report) -> Result<()> {
    let rack = Rack::up(&bench.programs, 1, None, "--metrics=127.0.0.1:9701")?;
    shell::read(
        rack.mesh(0, "program start --sms 1 --period 10ms")
            .arg(root().join("tests/data/counter.cu")),
    )?;
    shell::read(rack.mesh(0, "run --detach -n 1 --name").args(["a\"\\\nb", "sleep", "600"]))?;
    shell::read(&mut rack.mesh(0, "queue submit --app sweep"))?;
    let (mut scraper, mut answer) =
        (std::net::TcpStream::connect("127.0.0.1:9701")?, String::new());
    scraper.set_read_timeout(Some(std::time::Duration::from_secs(60)))?;
    scraper
        .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
        .and_then(|()| scraper.read_to_string(&mut answer))?;
    let page = answer.split_once("\r\n\r\n").context("the answer has no body")?.1;
    let families = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let is_empty = |name: &&str| !page.lines().any(|line| line.starts_with(name));
    ensure!(families.clone().find(is_empty).is_none(), "a metric has no sample:\n{page}");
    fs::write(rack.path("page"), page)?;
    shell::read(
        limited(60, "promtool").args(["check", "metrics"]).stdin(File::open(rack.path("page"))?),
    )?;
    shell::read(
        limited(60, "promtool")
            .args(["test", "rules"])
            .arg(root().join("tests/data/alerts-test.yml")),
    )?;
    let alerts = fs::read_to_string(root().join("meshd-uring/dist/alerts.yml"))?;
    let mut used = alerts
        .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .filter(|word| word.starts_with("mesh_"));
    ensure!(
        used.all(|name| families.clone().any(|family| family == name)),
        "an alert names no metric"
    );
    report.row(format!(
        "promtool passes all {} metrics, and the alerts fire when they should | right",
        families.count()
    ));
    Ok(())
}
