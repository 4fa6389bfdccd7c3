//! What runs in the guest, and what the host expects of it.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::lloyd;
use super::machine::Machine;
use crate::root;

const MEMBERS: usize = 3;
const MAIN_JOB: &str = "program run kmeans --input digits.csv --set k=10 --output centroids.csv";

type Check = fn(&mut Machine) -> Result<()>;

pub(super) fn run(guest: &mut Machine) -> Result<()> {
    let checks: [(&str, Check); _] = [
        ("the guest is aarch64 with Linux 6.1", platform),
        ("the README's first command", |guest| main_job(guest, "mesh --local 3")),
        ("the same job on epoll", main_job_on_epoll),
        ("daemons choose io_uring", |guest| start_fleet(guest, "auto", "io-uring")),
        ("idle daemons show no iowait", no_iowait),
        ("rounds of each kind", rounds),
        ("a job", job),
        ("a batch", batch),
        ("a kill under rounds", kill_under_rounds),
    ];
    for (name, check) in checks {
        let start = Instant::now();
        check(guest).context(name)?;
        println!("arm: {name}: ok, in {:.1} s", start.elapsed().as_secs_f64());
    }
    Ok(())
}

fn platform(guest: &mut Machine) -> Result<()> {
    let system = guest.run("uname -r -m")?;
    ensure!(system.starts_with("6.1.") && system.ends_with(" aarch64\n"), "it is {system}");
    Ok(())
}

fn main_job(guest: &mut Machine, mesh: &str) -> Result<()> {
    let table = guest.run(&format!("rm -f centroids.csv; {mesh} {MAIN_JOB}"))?;
    ensure!(table.matches(" up ").count() == MEMBERS, "not all members are up:\n{table}");
    let golden = fs::read_to_string(root().join("tests/data/golden/centroids.csv"))?;
    ensure!(guest.run("cat centroids.csv")? == golden, "the centroids are not the golden ones");
    Ok(())
}

/// The command, talking to that member's daemon.
fn mesh_on(member: usize) -> String {
    match member {
        0 => "mesh --dir /dev/shm/mesh-0".into(),
        _ => format!("mesh --dir /dev/shm/mesh-0/member-{member}"),
    }
}

fn status(guest: &mut Machine, member: usize) -> Result<Value> {
    Ok(serde_json::from_str(&guest.run(&format!("{} status --json --no-usage", mesh_on(member)))?)?)
}

fn main_job_on_epoll(guest: &mut Machine) -> Result<()> {
    start_fleet(guest, "epoll", "epoll")?;
    main_job(guest, "mesh")?;
    guest.run("mesh down").map(drop)
}

/// Each daemon must say that it uses `io`, and the kernel must agree.
fn start_fleet(guest: &mut Machine, choice: &str, io: &str) -> Result<()> {
    guest.run(&format!("mesh up --local {MEMBERS} --slots 1 --io {choice}"))?;
    for member in 0..MEMBERS {
        let status = status(guest, member)?;
        ensure!(status["io"] == io, "member {member} uses {}, not {io}", status["io"]);
        let files = guest.run(&format!("ls -l /proc/{}/fd", status["pid"]))?;
        let has_ring = files.contains("[io_uring]");
        ensure!(has_ring == (io == "io-uring"), "on {io}, member {member} has open:\n{files}");
    }
    Ok(())
}

/// The guest has no disk, so nothing else can wait for one.
fn no_iowait(guest: &mut Machine) -> Result<()> {
    let lines = guest.run("head -1 /proc/stat; sleep 1; head -1 /proc/stat")?;
    let ticks = |column| -> Option<u64> {
        let mut counts =
            lines.lines().map(|it| it.split_whitespace().nth(column)?.parse::<u64>().ok());
        let before = counts.next()??;
        Some(counts.next()??.saturating_sub(before))
    };
    let (idle, iowait) = ticks(4).zip(ticks(5)).context("/proc/stat is of another form")?;
    ensure!(iowait * 10 < idle, "{iowait} ticks were iowait, and {idle} idle");
    Ok(())
}

/// The benchmark checks every result itself.
fn rounds(guest: &mut Machine) -> Result<()> {
    for (rounds, flags) in [
        (20, "--mode attached"),
        (20, "--mode resident --op allreduce"),
        (5, "--mode embedded --bytes 40KiB"),
        (5, "--mode embedded --bytes 40KiB --transport tcp"),
        // These go between the caller's memory and the socket, with operations of their own.
        (5, "--mode embedded --bytes 40KiB --transport tcp --plain-rounds"),
    ] {
        let line = format!("mesh bench rounds --json --rounds {rounds} {flags}");
        let figures: Value = serde_json::from_str(&guest.run(&line)?)?;
        ensure!(figures["members"] == MEMBERS, "`{line}` printed {figures}");
    }
    Ok(())
}

fn job(guest: &mut Machine) -> Result<()> {
    let said = guest.run("mesh run sh -c 'echo rank $RANK of $WORLD_SIZE on $MESH_MEMBER'")?;
    let mut lines: Vec<_> = said.lines().collect();
    lines.sort_unstable();
    let right = ["rank 0 of 3 on 0", "rank 1 of 3 on 1", "rank 2 of 3 on 2"];
    ensure!(lines == right, "the ranks said:\n{said}");
    Ok(())
}

fn batch(guest: &mut Machine) -> Result<()> {
    const TASKS: u32 = 12;
    let id = guest.run(&format!("mesh queue submit --array 1-{TASKS} -- expr {{}} '*' {{}}"))?;
    let id = id.trim();
    guest.run(&format!("mesh queue wait {id}"))?;
    let said = guest.run(&format!("{} queue output {id}", mesh_on(2)))?;
    let squares: String = (1..=TASKS).map(|task| format!("{}\n", task * task)).collect();
    ensure!(said == squares, "the tasks said:\n{said}");
    Ok(())
}

/// Member 0 proposes the views, so its loss asks the most.
fn kill_under_rounds(guest: &mut Machine) -> Result<()> {
    // With every centroid starting at one end of a line, each of these steps moves them.
    const ROWS: u32 = 6000;
    const K: u32 = 30;
    const STEPS: u32 = 300;
    let (victim, mesh) = (status(guest, 0)?["pid"].take(), mesh_on(1));
    guest.run(&format!("seq {ROWS} >line.csv"))?;
    // The guest picks the moment itself, so that a slow host cannot make the kill late.
    let said = guest.run(&format!(
        "{mesh} program run kmeans --input line.csv --set k={K} --set iterations={STEPS} & \
         until {mesh} status | grep -Eq ' [0-9]{{2,}} +0,1,2'; do kill -0 $!; done; \
         kill -KILL {victim}; wait $!"
    ))?;
    let centroids: Vec<f64> = said.lines().map(str::parse).collect::<Result<_, _>>()?;
    ensure!(centroids == lloyd::centroids(ROWS, K, STEPS), "the centroids are wrong:\n{said}");

    let status = status(guest, 1)?;
    let tails = status["tails"].as_array().context("the status has no tails")?;
    let rounds_of = |member: usize| {
        let of_kmeans =
            |tail: &&Value| tail["group"].as_str().is_some_and(|it| it.contains("kmeans"));
        tails.iter().filter(of_kmeans).find(|tail| tail["member"] == member)?["rounds"].as_u64()
    };
    let rounds = [0, 1, 2].map(|member| rounds_of(member).unwrap_or(0));
    let [before, survivors @ ..] = rounds;
    ensure!(
        before > 0 && survivors.iter().all(|&all| all > before + 10),
        "the kill did not come amid the rounds, of which the members ran {rounds:?}"
    );
    println!("arm: the members ran {rounds:?} rounds");
    ensure!(status["members"][0]["state"] == "absent", "member 0 is still there: {status}");
    guest.run(&format!("{mesh} down")).map(drop)
}
