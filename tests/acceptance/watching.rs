//! `mesh top` in tmux, and the metrics and alerts under Prometheus's promtool.

use std::fs::{self, File};
use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};
use mesh_rack::shell::{self, limited};
use mesh_rack::{Rack, eventually};

use crate::harness::{Setup, isolated, source};

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn top_shows_64_members_and_their_work_on_80_by_24() -> Result<()> {
    isolated(|setup| {
        let rack = Rack::up(&setup.programs, 64, None, "--dead-time=60s --slots=1 --gpus=none")?;
        let tmux = |words: &[&str]| {
            shell::read(
                limited(30, "tmux")
                    .arg("-uf/dev/null")
                    .arg("-S")
                    .arg(rack.path("tmux"))
                    .args(words),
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
        let pages: [(_, &[_]); 7] = [
            (
                "1",
                &[
                    "64 of 64 up",
                    " 0 up",
                    "63 up",
                    "tr\\u{1b}[2Jain",
                    "1-1 sweep",
                    "joined",
                    "q quits",
                ],
            ),
            ("2", &["rounds/s", "1/1"]),
            ("3", &["rows wait for columns", &format!("60-63 {}", ".".repeat(64))]),
            ("4", &["running, 1 rank on 1 member"]),
            ("5", &["it started"]),
            ("6", &["cores", "GiB/", "job tr\\u{1b}[2Jain"]),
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
        Ok(())
    })
}

/// The metrics of a member that has a program, a job and a batch.
fn scrape(setup: &Setup) -> Result<String> {
    let rack = Rack::up(&setup.programs, 1, None, "--metrics=127.0.0.1:9701")?;
    shell::read(
        rack.mesh(0, "program start --sms 1 --period 10ms").arg(source("tests/data/counter.cu")),
    )?;
    shell::read(rack.mesh(0, "run --detach -n 1 --name").args(["a\"\\\nb", "sleep", "600"]))?;
    shell::read(&mut rack.mesh(0, "queue submit --app sweep"))?;
    let (mut scraper, mut answer) =
        (std::net::TcpStream::connect("127.0.0.1:9701")?, String::new());
    scraper.set_read_timeout(Some(std::time::Duration::from_secs(60)))?;
    scraper
        .write_all(b"GET /metrics HTTP/1.0\r\n\r\n")
        .and_then(|()| scraper.read_to_string(&mut answer))?;
    Ok(answer.split_once("\r\n\r\n").context("the answer has no body")?.1.into())
}

fn families(page: &str) -> impl Iterator<Item = &str> {
    page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn every_metric_has_a_sample_and_passes_promtool() -> Result<()> {
    isolated(|setup| {
        let page = scrape(setup)?;
        ensure!(families(&page).next().is_some(), "there are no metrics:\n{page}");
        for name in families(&page) {
            ensure!(
                page.lines().any(|line| line.starts_with(name)),
                "{name} has no sample:\n{page}"
            );
        }
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, page)?;
        let mut promtool = limited(60, "promtool");
        shell::read(promtool.args(["check", "metrics"]).stdin(File::open(&file)?)).map(drop)
    })
}

#[test]
#[ignore = "run by `cargo xtask acceptance`"]
fn the_alerts_name_real_metrics_and_fire_when_they_should() -> Result<()> {
    isolated(|setup| {
        let page = scrape(setup)?;
        let alerts = fs::read_to_string(source("meshd-uring/dist/alerts.yml"))?;
        let words = alerts.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        for name in words.filter(|word| word.starts_with("mesh_")) {
            ensure!(families(&page).any(|family| family == name), "there is no metric {name}");
        }
        let cases = source("tests/data/alerts-test.yml");
        shell::read(limited(60, "promtool").args(["test", "rules"]).arg(cases)).map(drop)
    })
}
