//! The page of `mesh top` that says who uses what.

use bytesize::ByteSize;
use meshd_base::user_text::printable;
use meshd_client::control::MemberStatus;
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::Picture;
use super::pages::{fit, name};
use crate::helper::usage::{Gpu, Share, Space, Usage};

/// The width of the first column.
const LABEL: usize = 21;

pub(super) fn title() -> String {
    row("in use", "cores", "memory", "disk")
}

pub(super) fn lines(picture: &Picture) -> Vec<Line<'static>> {
    let mut lines = Vec::new();
    for member in &picture.status.members {
        let Some(usage) = picture.overviews.get(&member.id).and_then(|it| it.usage.as_ref()) else {
            lines.push(format!("{} no figures", fit(&label(member), LABEL)).dim().into());
            continue;
        };
        let earlier = picture.earlier_usage.get(&member.id);
        lines.push(machine(member, usage, earlier).bold().into());
        lines.extend(usage.gpus.iter().map(|it| gpu(it).into()));
        lines.extend(
            usage.gpu_problem.iter().map(|it| format!("   {}", printable(it)).red().into()),
        );
        lines.extend(usage.shares.iter().map(|it| share(picture, it, usage, earlier).into()));
    }
    lines
}

fn row(label: &str, cores: &str, memory: &str, last: &str) -> String {
    format!("{} {cores:>9} {memory:>19} {last:>19}", fit(label, LABEL))
}

fn label(member: &MemberStatus) -> String {
    format!("{:>2} {}", member.id, name(member))
}

fn space(Space { used_bytes, total_bytes }: Space) -> String {
    format!("{}/{}", ByteSize(used_bytes), ByteSize(total_bytes))
}

/// How many cores were busy between two samples.
fn cores(now: &Usage, earlier: Option<&Usage>, busy_s: impl Fn(&Usage) -> Option<f64>) -> String {
    let rate = || Some((busy_s(now)? - busy_s(earlier?)?) / (now.time_s - earlier?.time_s));
    rate().map_or("-".into(), |rate| format!("{:.1}", rate.max(0.0)))
}

fn machine(member: &MemberStatus, usage: &Usage, earlier: Option<&Usage>) -> String {
    let busy = cores(usage, earlier, |it| Some(it.processor.busy_s));
    let cores = format!("{busy}/{}", usage.processor.cores);
    let row = row(&label(member), &cores, &space(usage.memory), &space(usage.disk));
    if usage.drained { row + "  drained" } else { row }
}

fn gpu(gpu: &Gpu) -> String {
    let load = gpu.load.map_or("-".into(), |load| format!("{:.0}%", 100.0 * load));
    row(&format!("   GPU {}", gpu.index), &load, &gpu.memory.map_or("-".into(), space), "")
}

fn share(picture: &Picture, share: &Share, usage: &Usage, earlier: Option<&Usage>) -> String {
    let mut jobs = picture.overviews.values().flat_map(|it| &it.jobs);
    let label = match jobs.find(|job| job.id == share.work) {
        Some(job) => format!("   job {}", job.name),
        None => format!("   {}", share.work),
    };
    let busy_s = |usage: &Usage| Some(usage.shares.iter().find(|it| it.work == share.work)?.busy_s);
    let on_gpus = match share.gpu_memory_bytes {
        0 => String::new(),
        bytes => format!("{} on GPUs", ByteSize(bytes)),
    };
    row(&label, &cores(usage, earlier, busy_s), &ByteSize(share.memory_bytes).to_string(), &on_gpus)
}
