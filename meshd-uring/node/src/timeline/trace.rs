//! Recordings as one timeline, in the JSON trace event format that Perfetto opens.
//!
//! A member is a process there and a group a thread. Each round is a slice until the member
//! published, and a slice for its wait, which is named after the last part to come.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::Recording;
use super::align::{Offsets, Rows};
use super::recorder::Row;

/// The part of a group that was published the longest after its round's first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Latest {
    pub member: usize,
    pub round: u64,
    pub late_ns: i64,
    at: i64,
}

pub struct Trace<'a> {
    /// By the group's name, and then by member.
    groups: BTreeMap<&'a str, BTreeMap<usize, Lane<'a>>>,
    /// Moments to point out, each with its time on the wall clock.
    pub marks: Vec<(String, i64)>,
}

struct Lane<'a> {
    rows: Rows<'a>,
    offsets: Offsets,
    /// Of the member whose clock `offsets` compares with.
    wall_ahead_ns: i64,
}

impl Lane<'_> {
    /// What takes a row's times to the wall clock.
    fn shift(&self, row: &Row) -> i64 {
        self.wall_ahead_ns - self.offsets.at(row.end)
    }
}

impl<'a> Trace<'a> {
    pub fn new(recordings: &'a [Recording]) -> Self {
        let mut groups = BTreeMap::<_, BTreeMap<_, _>>::new();
        for recording in recordings.iter().filter(|it| it.rows().next().is_some()) {
            let (offsets, wall_ahead_ns) = (Offsets::constant(0), recording.wall_ahead_ns);
            let lanes = groups.entry(recording.label.group.as_str()).or_default();
            let lane = lanes.entry(recording.member).or_insert(Lane {
                rows: Rows::new(),
                offsets,
                wall_ahead_ns,
            });
            lane.rows.extend(recording.rows().map(|row| ((row.epoch, row.round), row)));
        }
        groups.values_mut().for_each(align);
        Self { groups, marks: Vec::new() }
    }

    /// Each group's name, the rounds that its fullest lane has, and its latest part.
    pub fn summaries(&self) -> impl Iterator<Item = (&str, usize, Option<Latest>)> {
        self.groups.iter().map(|(&name, lanes)| {
            (name, lanes.values().map(|lane| lane.rows.len()).max().unwrap_or(0), latest(lanes))
        })
    }

    /// `host` names a member's machine.
    pub fn write(&self, mut to: impl Write, host: impl Fn(usize) -> String) -> io::Result<()> {
        let lanes = self.groups.values().flat_map(BTreeMap::values);
        let starts =
            lanes.flat_map(|lane| lane.rows.values().map(|row| row.start + lane.shift(row)));
        let origin = starts.min().unwrap_or(0);
        write!(
            to,
            r#"{{"displayTimeUnit":"ns","otherData":{{"origin_unix_ns":"{origin}"}},"traceEvents":["#
        )?;
        let mut separator = "\n";
        let mut emit =
            |event: Value| write!(to, "{}{event}", std::mem::replace(&mut separator, ",\n"));
        for (index, (name, lanes)) in self.groups.iter().enumerate() {
            for (&member, lane) in lanes {
                // Perfetto takes 0 for the idle task, and wants each thread's id to be its own.
                let place = (member + 1, 100 * (index + 1) + member + 1);
                let process = format!("member {member} {}", host(member));
                for (what, name) in [("process_name", process.trim_end()), ("thread_name", name)] {
                    emit(
                        json!({"ph": "M", "name": what, "pid": place.0, "tid": place.1, "args": {"name": name}}),
                    )?;
                }
                let mut rows: Vec<_> = lane.rows.values().collect();
                rows.sort_by_key(|row| row.end);
                // Slices on one thread must not overlap, even where the offset takes a step.
                let mut reached = 0;
                for row in rows {
                    let shift = lane.shift(row) - origin;
                    for (name, span, args) in slices(member, row) {
                        let [from, to] = span.map(|time| reached.max(time + shift));
                        reached = from.max(to);
                        emit(json!({
                            "ph": "X", "name": name, "pid": place.0, "tid": place.1,
                            "ts": micros(from), "dur": micros(reached - from), "args": args,
                        }))?;
                    }
                }
            }
            if let Some(Latest { member, round, late_ns, at }) = latest(lanes) {
                emit(json!({
                    "ph": "i", "s": "g", "ts": micros((at - origin).max(0)),
                    "name": format!("latest in {name}: member {member}, round {round}"),
                    "args": {"group": name, "member": member, "round": round, "late_us": micros(late_ns)},
                }))?;
            }
        }
        for (name, at) in self.marks.iter().filter(|(_, at)| *at >= origin) {
            emit(json!({"ph": "i", "s": "g", "ts": micros(at - origin), "name": name}))?;
        }
        writeln!(to, "\n]}}")?;
        to.flush()
    }
}

/// The fullest lane's clock is the group's. One with no round in common keeps its wall clock.
fn align(lanes: &mut BTreeMap<usize, Lane>) {
    let fullest = lanes.iter().rev().max_by_key(|(_, lane)| lane.rows.len()).map(|(&id, _)| id);
    let Some((id, reference)) = fullest.and_then(|id| lanes.remove_entry(&id)) else { return };
    for (&member, lane) in lanes.iter_mut() {
        if let Some(offsets) = Offsets::between((id, &reference.rows), (member, &lane.rows)) {
            (lane.offsets, lane.wall_ahead_ns) = (offsets, reference.wall_ahead_ns);
        }
    }
    lanes.insert(id, reference);
}

/// A part counts from when it was first seen anywhere. So a member that stalls while others' parts
/// lie in its sockets blames none of them.
fn latest(lanes: &BTreeMap<usize, Lane>) -> Option<Latest> {
    let mut rounds = BTreeMap::<_, (i64, BTreeMap<usize, i64>)>::new();
    for lane in lanes.values() {
        for (key, row) in &lane.rows {
            let shift = lane.shift(row);
            let (start, seen) = rounds.entry(key).or_insert((i64::MAX, BTreeMap::new()));
            *start = (row.start + shift).min(*start);
            for (member, at) in row.arrivals() {
                let first_seen = seen.entry(member).or_insert(i64::MAX);
                *first_seen = (at + shift).min(*first_seen);
            }
        }
    }
    let all = rounds.into_iter().filter_map(|(&(_, round), (start, seen))| {
        let (&member, &at) = seen.iter().max_by_key(|&(_, at)| at)?;
        let late_ns = at - start.max(*seen.values().min()?);
        (late_ns > 0).then_some(Latest { member, round, late_ns, at })
    });
    all.max_by_key(|latest| latest.late_ns)
}

fn slices(member: usize, row: &Row) -> [(String, [i64; 2], Value); 2] {
    let published = row.arrival(member).unwrap_or(row.start);
    let last = row.arrivals().max_by_key(|&(_, at)| at).filter(|&(_, at)| at > published);
    let in_result = |id: usize| row.participants.bits() >> id & 1 == 1;
    let skipped: Vec<_> = row.arrivals().map(|(id, _)| id).filter(|&id| !in_result(id)).collect();
    let arrived: BTreeMap<_, _> =
        row.arrivals().map(|(id, at)| (id, micros(at - row.start))).collect();
    let own = if in_result(member) { "compute" } else { "skipped" };
    let wait = last.map_or("finish".into(), |(id, _)| format!("wait for member {id}"));
    let details = json!({"round": row.round, "arrived_us": arrived, "skipped": skipped});
    [
        (own.into(), [row.start, published], json!({"round": row.round})),
        (wait, [published, row.end], details),
    ]
}

fn micros(nanoseconds: i64) -> f64 {
    nanoseconds as f64 / 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    const LATENCY: u64 = 8000;

    /// Member 1's clock is a day ahead and 50 ppm fast, and it is late once. Member 0 once looks at
    /// its socket later still, but in time for the next round.
    fn pair() -> [Recording; 2] {
        let clock = |member, time: u64| time + (86_400_000_000_000 + time / 20_000) * member as u64;
        [0, 1].map(|me| {
            let row = |round: u64| {
                let start = round * 10_000_000;
                let published = [start + 1000, start + if round == 700 { 5_000_000 } else { 3000 }];
                let deaf = if (me, round) == (0, 300) { 9_000_000 } else { 0 };
                let seen =
                    [0, 1].map(|id| published[id] + if id == me { 0 } else { LATENCY + deaf });
                let [start, end, a, b] =
                    [start, seen[0].max(seen[1]), seen[0], seen[1]].map(|time| clock(me, time));
                [round, 7, start, end, 0b11, a, b]
            };
            Recording::with_rows(me, (1..=1000).map(row))
        })
    }

    #[test]
    fn drifting_clocks_are_aligned_and_the_late_member_and_round_are_named() {
        let (recordings, mut text) = (pair(), Vec::new());
        Trace::new(&recordings).write(&mut text, |_| "a\"host".into()).unwrap();
        let trace: Value = serde_json::from_slice(&text).unwrap();
        let events = trace["traceEvents"].as_array().unwrap();
        let starts = |pid: u64| {
            let computing =
                events.iter().filter(move |it| it["pid"] == pid && it["name"] == "compute");
            computing.map(|event| event["ts"].as_f64().unwrap())
        };
        assert_eq!(starts(2).count(), 1000);
        assert!(starts(1).zip(starts(2)).all(|(first, second)| (first - second).abs() < 1.5));

        let latest = &events.last().unwrap()["args"];
        assert_eq!((&latest["member"], &latest["round"]), (&json!(1), &json!(700)));
        assert!((latest["late_us"].as_f64().unwrap() - 4999.0).abs() < 1.5);
    }
}
