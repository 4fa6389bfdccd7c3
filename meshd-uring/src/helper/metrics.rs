//! Prometheus's text format, served by a helper of the daemon. Its standard input is the listener.

use std::fmt::{Display, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;

use anyhow::{Result, anyhow};
use meshd_client::control::{Daemon, MemberStatus, Status};
use tiny_http::{Header, Response, Server};

use super::overview::Overview;
use super::usage::{self, Usage};
use crate::queue::requests::BatchListing;

pub(crate) fn main() -> Result<()> {
    let daemon = crate::process::become_helper()?;
    let listener = TcpListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let kind: Header = "Content-Type: text/plain; version=0.0.4; charset=utf-8"
        .parse()
        .map_err(|()| anyhow!("no header"))?;
    for request in
        Server::from_listener(listener, None).map_err(|error| anyhow!(error))?.incoming_requests()
    {
        let (code, text) = match request.url().split('?').next() {
            Some("/metrics") => {
                page(&daemon).map_or_else(|error| (503, format!("{error:#}\n")), |page| (200, page))
            }
            _ => (404, "see /metrics\n".into()),
        };
        let response = Response::from_string(text).with_status_code(code).with_header(kind.clone());
        // A scraper that does not read holds up no other.
        let _ = meshd_base::threads::spawn(move || request.respond(response));
    }
    Ok(())
}

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
struct Page(String);

impl Page {
    /// One whose name ends in `_total` is a counter.
    fn family<V: Display>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, V)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP mesh_{name} {help}.\n# TYPE mesh_{name} {kind}");
        for (labels, value) in samples {
            let escape =
                |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            let labels: Vec<_> =
                labels.iter().map(|(name, text)| format!("{name}=\"{}\"", escape(text))).collect();
            let labels =
                if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
            let _ = writeln!(self.0, "mesh_{name}{labels} {value}");
        }
    }

    fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help, [(vec![], value)]);
    }
}

fn page(daemon: &Daemon) -> Result<String> {
    let mut page = Page::default();
    fleet(&mut page, &daemon.status_with_tails()?);
    work(&mut page, &Overview::take(daemon)?);
    let usage = usage::fetch(daemon).ok();
    let is_whole = usage.as_ref().is_some_and(|it| it.gpu_problem.is_none());
    page.single("usage_known", "1 if none of the figures below is missing", u8::from(is_whole));
    if let Some(usage) = &usage {
        in_use(&mut page, usage);
    }
    Ok(page.0)
}

fn fleet(page: &mut Page, status: &Status) {
    page.single(
        "quorum",
        "1 if this member is in a view and hears a quorum of it",
        u8::from(status.quorum),
    );
    page.single("view", "The number of its view", status.view);
    page.single(
        "worst_stall_seconds",
        "The longest that its loop was kept from its sockets",
        status.worst_stall_us / 1e6,
    );
    let mut of_members = |name, help, value: &dyn Fn(&MemberStatus) -> f64| {
        let labels = |it: &MemberStatus| {
            vec![("member", it.id.to_string()), ("address", it.address.clone())]
        };
        page.family(name, help, status.members.iter().map(|it| (labels(it), value(it))));
    };
    of_members("member_up", "1 if the member is in the view", &|it| {
        matches!(&*it.state, "up" | "suspect").into()
    });
    of_members("member_suspect", "1 if it has been silent for a third of the dead time", &|it| {
        (it.state == "suspect").into()
    });
    of_members("member_awaited", "1 if it holds up the rounds", &|it| {
        (status.waiting_for == Some(it.id)).into()
    });
    of_members("member_rtt_seconds", "The round trip to it", &|it| f64::from(it.rtt_us) / 1e6);
    of_members("member_wait_seconds", "The mean wait for its part in the last second", &|it| {
        f64::from(it.wait_us) / 1e6
    });
    let info = |it: &MemberStatus| {
        vec![
            ("member", it.id.to_string()),
            ("host", it.host.clone()),
            ("arch", it.arch.clone()),
            ("device", it.gpu.clone()),
        ]
    };
    page.family("member_info", "What the member is", status.members.iter().map(|it| (info(it), 1)));
    let groups = || status.groups.iter().map(|it| (vec![("group", it.name.clone())], it));
    page.family(
        "group_rounds_total",
        "The rounds that the group has completed",
        groups().map(|(labels, it)| (labels, it.round)),
    );
    page.family(
        "group_participants",
        "How many take part in it",
        groups().map(|(labels, it)| (labels, it.participants.len())),
    );
    let waited = groups().map(|(labels, it)| (labels, it.waited_us as f64 / 1e6));
    page.family("group_waiting_seconds", "How long its round in flight has waited", waited);
    let tails = || {
        let live = status.tails.iter().filter(|it| !it.ended);
        live.map(|it| (vec![("group", it.group.clone()), ("member", it.member.to_string())], it))
    };
    let missed = tails().map(|(labels, it)| (labels, it.missed));
    page.family(
        "deadlines_missed_total",
        "The deadlines that the member has missed in the group",
        missed,
    );
    let worst = tails().map(|(labels, it)| (labels, it.worst_us / 1e6));
    page.family("worst_wait_seconds", "The latest that it has been", worst);
}

fn work(page: &mut Page, overview: &Overview) {
    page.single("slots", "The ranks and tasks that this member takes", overview.slots);
    page.single("ranks", "The ranks that it runs", overview.ranks);
    page.single("tasks", "The tasks that it runs", overview.tasks);
    page.single("drained", "1 if it takes no new ones", u8::from(overview.is_drained));
    let programs = || {
        overview
            .programs
            .iter()
            .map(|it| (vec![("program", it.name.clone()), ("group", it.group.clone())], it))
    };
    let running = programs().map(|(labels, it)| (labels, u8::from(it.takes_part)));
    page.family("program_running", "1 if the program is in its rounds here", running);
    let failed = programs().map(|(labels, it)| (labels, u8::from(it.failure.is_some())));
    page.family("program_failed", "1 if it has failed here", failed);
    let jobs = overview.jobs.iter().map(|it| {
        (
            vec![("id", it.id.clone()), ("name", it.name.clone()), ("state", it.state.clone())],
            it.size,
        )
    });
    page.family("job_ranks", "The size of each job that is led from here", jobs);
    let counts = |it: &BatchListing| {
        let states = [
            ("pending", it.pending),
            ("running", it.running),
            ("succeeded", it.succeeded),
            ("failed", it.failed),
        ];
        states.map(|(state, count)| {
            (
                vec![("batch", it.id.clone()), ("app", it.app.clone()), ("state", state.into())],
                count,
            )
        })
    };
    page.family(
        "batch_tasks",
        "The tasks of each batch of its queue that has work left",
        overview.batches.iter().flat_map(counts),
    );
}

fn in_use(page: &mut Page, usage: &Usage) {
    let Usage { processor, memory, disk, .. } = usage;
    page.single("processor_cores", "The cores that this member has", processor.cores);
    page.single("processor_seconds_total", "Their time at work", processor.busy_s);
    page.single("memory_bytes", "The memory of its machine", memory.total_bytes);
    page.single("memory_used_bytes", "The part that is not available", memory.used_bytes);
    page.single("disk_bytes", "The size of the disk with its state directory", disk.total_bytes);
    page.single("disk_used_bytes", "The part that is full", disk.used_bytes);
    let shares = || usage.shares.iter().map(|it| (vec![("work", it.work.clone())], it));
    let busy = shares().map(|(labels, it)| (labels, it.busy_s));
    // No counter, since it dips if a process ends during a sample.
    page.family("share_processor_seconds", "The time that each job has taken here", busy);
    let resident = shares().map(|(labels, it)| (labels, it.memory_bytes));
    page.family("share_memory_bytes", "What its processes have resident", resident);
    if usage.gpus.is_empty() {
        return;
    }
    let on_gpus = shares().map(|(labels, it)| (labels, it.gpu_memory_bytes));
    page.family("share_gpu_memory_bytes", "What they have on GPUs", on_gpus);
    let gpus = || usage.gpus.iter().map(|it| (vec![("gpu", it.index.to_string())], it));
    let load = gpus().filter_map(|(labels, it)| Some((labels, it.load?)));
    page.family("gpu_load_ratio", "The part of the time in which the GPU ran a kernel", load);
    let total = gpus().filter_map(|(labels, it)| Some((labels, it.memory?.total_bytes)));
    page.family("gpu_memory_bytes", "Its memory", total);
    let used = gpus().filter_map(|(labels, it)| Some((labels, it.memory?.used_bytes)));
    page.family("gpu_memory_used_bytes", "The part that is taken", used);
}
