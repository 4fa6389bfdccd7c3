//! A fleet of both builds runs a program, a job and a batch, from each `mesh` through each daemon.

use std::fs;

use anyhow::{Context, Result, ensure};

use super::builds::Builds;
use super::fleet::{Client, Fleet, expect_exit, expect_lines};
use super::programs::expect_centroids;
use crate::root;
use crate::shell::{self, limited};

const MEMBERS: [usize; 3] = [0, 1, 2];

fn from_each_side(builds: &Builds, check: impl Fn(&Client<'_>) -> Result<()>) -> Result<()> {
    Fleet::mixed(builds, |fleet| {
        for build in [&builds.released, &builds.present] {
            // These two are of different builds.
            for member in [0, 1] {
                check(&fleet.client(build, member))
                    .with_context(|| format!("from the {} mesh at member {member}", build.name))?;
            }
        }
        Ok(())
    })
}

pub(super) fn program(builds: &Builds) -> Result<()> {
    from_each_side(builds, |client| expect_centroids(client, "kmeans"))
}

pub(super) fn job(builds: &Builds) -> Result<()> {
    let place = tempfile::tempdir()?;
    let mut compile = limited(120, "mpicc.mpich");
    compile.arg(root().join("tests/jobs/world.c")).arg("-o").arg(place.path().join("world"));
    shell::run(&mut compile)?;
    // The sum that tests/jobs/world.c computes on three ranks.
    let total = (0..1_u64 << 18).sum::<u64>() * (1 + 2 + 3);

    from_each_side(builds, |client| {
        let run = |arguments: &str| {
            let mut mesh = client.mesh(&format!("run --per-node 1 --sync . {arguments}"));
            mesh.current_dir(&place);
            mesh
        };
        let lines = MEMBERS.map(|rank| format!("rank {rank} of 3, app 0, 1 here, total {total}"));
        expect_lines(&mut run("./world"), &lines)?;

        let lines = MEMBERS.map(|rank| format!("[{rank}] member {rank} has this"));
        let mut greet = run("--tag -x WORD=this sh -c");
        expect_lines(greet.arg("echo member $MESH_MEMBER has $WORD"), &lines)?;

        let (_, said) = expect_exit(&mut run("./world exit"), 3)?;
        ensure!(said.contains("rank 1"), "the rank that failed is not named:\n{said}");
        Ok(())
    })
}

pub(super) fn batch(builds: &Builds) -> Result<()> {
    let place = tempfile::tempdir()?;
    fs::write(place.path().join("task"), "echo task $1 on $MESH_MEMBER; [ $1 != 3 ] || exit 7")?;

    from_each_side(builds, |client| {
        // Left to itself, the queue might keep all tasks on members of its own build.
        for member in [0, 1] {
            let submit = format!("queue submit --array 1-3 --on {member} --sync . -- sh task {{}}");
            let batch = shell::read(client.mesh(&submit).current_dir(&place))?;
            expect_exit(&mut client.mesh(&format!("queue wait {batch}")), 1)?;

            let lines = [1, 2, 3].map(|task| format!("task {task} on {member}"));
            expect_lines(&mut client.mesh(&format!("queue output {batch}")), &lines)?;
            let tasks = client.json(&format!("queue list {batch}"))?;
            let codes = [0, 1, 2].map(|task| tasks[task]["exit_code"].as_u64());
            ensure!(codes == [0, 0, 7].map(Some), "the batch's tasks ended as {tasks}");
        }
        Ok(())
    })
}
