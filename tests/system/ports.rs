//! Ports: between processes, as pipes, and through `beamform`.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;

use meshd_uring::Error;
use meshd_uring::port::{End, Port, Shape};
use rustix::process::Signal;
use serde_json::{Value, json};
use zerocopy::IntoBytes;

use crate::fleet::Fleet;
use crate::process::{PATIENCE, Process, children, eventually, run, signal};

impl Fleet {
    fn file(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.root.path().join(name);
        fs::write(&path, bytes).unwrap();
        path
    }

    /// `sensors` is the table, and a record is two frames of one channel.
    fn beamform(&self, verb: &str, sensors: &str, flags: &[&str]) -> Process {
        let mut command = self.mesh(0);
        command.args(["program", verb, "beamform", "--sms=1", "--port=in:samples:8"]).args(flags);
        Process::start(command.arg("--input").arg(self.file("sensors.csv", sensors)))
    }

    fn port(&self, id: usize, name: &str, end: End) -> Port {
        eventually("the port", || Port::open(self.dir(id), name, end).ok())
    }
}

/// Its sequence number and its frames.
fn next_beam(port: &mut Port) -> (u64, [f32; 2]) {
    let mut frames = [0.0; 2];
    port.wait(Some(PATIENCE)).unwrap();
    (port.read(frames.as_mut_bytes()).unwrap().unwrap().sequence, frames)
}

fn feed(port: &mut Port, block: u64, frames: [f32; 2]) {
    assert!(port.write(block, frames.as_bytes()).unwrap());
}

#[test]
fn a_port_has_one_of_each_end_counts_overruns_and_closes_with_its_maker() {
    let mut fleet = Fleet::up(1, &[]);
    let (dir, shape) = (fleet.dir(0), Shape::new(2).with_slots(4));
    let mut writer = Port::create(&dir, "p", End::Writer, shape).unwrap();
    let mut reader = Port::open(&dir, "p", End::Reader).unwrap();
    for (refused, words) in [
        (Port::create(&dir, "p", End::Reader, shape), "already"),
        (Port::open(&dir, "p", End::Writer), "read it instead"),
        (Port::open(&dir, "p", End::Reader), "another process"),
        (Port::open(&dir, "q", End::Reader), "no port"),
        (Port::create(&dir, "q", End::Reader, Shape::new(usize::MAX)), "MAX_PORT"),
    ] {
        assert!(refused.is_err_and(|error| error.to_string().contains(words)), "{words}");
    }
    assert!(matches!(writer.write(0, b"long"), Err(Error::Misuse(_))));
    assert!(matches!(reader.wait(Some(Duration::ZERO)), Err(Error::TimedOut)));

    let kept: Vec<_> = (0..6).map(|round| writer.write(round, b"ab").unwrap()).collect();
    assert_eq!(kept, [true, true, true, true, false, false]);
    assert_eq!(reader.read(&mut [0; 2]).unwrap().unwrap().sequence, 0);
    assert!(writer.write(60, b"cd").unwrap());
    let listed: Value =
        serde_json::from_str(&run(fleet.mesh(0).args(["port", "list", "--json"])).success())
            .unwrap();
    assert_eq!([&listed[0]["offered"], &listed[0]["overruns"], &listed[0]["unread"]], [7, 2, 4]);

    drop(writer);
    let rest = std::iter::from_fn(|| reader.wait(None).ok().and(reader.read(&mut [0; 2]).unwrap()));
    assert!(rest.map(|record| (record.sequence, record.round)).eq([
        (1, 1),
        (2, 2),
        (3, 3),
        (6, 60)
    ]));
    assert!(matches!(reader.wait(None), Err(Error::Closed)));

    let mut orphan = Port::create(&dir, "p", End::Reader, shape).unwrap();
    fleet.signal(0, Signal::KILL);
    assert!(matches!(orphan.wait(Some(PATIENCE)), Err(Error::NoDaemon(_))));
}

#[test]
fn a_pipe_tells_of_overruns_and_of_a_broken_record() {
    let fleet = Fleet::up(1, &[]);
    let mut port =
        Port::create(fleet.dir(0), "p", End::Reader, Shape::new(2).with_slots(2)).unwrap();
    let write = |flags: &[&str], input: &str| {
        let input = File::open(fleet.file("input", input)).unwrap();
        run(fleet.mesh(0).args(["port", "write", "p"]).args(flags).stdin(input))
    };
    write(&["--first=70"], "abc").refusal(1, &["1 bytes into a record of 2"]);
    let live = write(&["--live"], "ddeeff");
    assert!(
        live.code == Some(0) && live.stderr.contains("of 4 records, 2 found port p full"),
        "{live:?}"
    );
    let rounds = std::iter::from_fn(|| port.read(&mut [0; 2]).unwrap());
    assert!(rounds.map(|record| record.round).eq([70, 1]));
    run(fleet.mesh(0).args(["port", "read", "p"])).refusal(1, &["write it instead"]);
}

#[test]
fn a_pipe_fails_if_its_daemon_has_died_meanwhile() {
    let mut fleet = Fleet::up(1, &[]);
    let mut port = Port::create(fleet.dir(0), "p", End::Reader, Shape::new(1)).unwrap();
    let (input, mut pipe) = std::io::pipe().unwrap();
    let mut writer = Process::start(fleet.mesh(0).args(["port", "write", "p"]).stdin(input));
    fleet.await_status(0, "the writer", |status| status["ports"][0]["connected"] == true);
    fleet.signal(0, Signal::KILL);
    assert!(matches!(port.wait(Some(PATIENCE)), Err(Error::NoDaemon(_))));
    std::io::Write::write_all(&mut pipe, b"lost").unwrap();
    drop(pipe);
    writer.wait().refusal(1, &["daemon has stopped"]);
}

#[test]
fn a_record_that_is_not_stable_at_a_stop_is_counted() {
    let fleet = Fleet::up(1, &[]);
    fleet.beamform("start", "0,0,0,1\n", &["--port=out:beam:8", "--period=2s"]).wait().success();
    let mut beam = fleet.port(0, "beam", End::Reader);
    feed(&mut fleet.port(0, "samples", End::Writer), 0, [1.0; 2]);
    eventually("the record", || (beam.counts().offered == 1).then_some(()));
    fleet.program(0, &["stop", "beamform"]).success();
    let delivered = beam.wait(Some(PATIENCE)).is_ok();
    assert_eq!(beam.counts().voided, u64::from(!delivered));
}

#[test]
fn a_million_records_pass_through_beamform_once_each_and_in_order() {
    const RECORDS: usize = 1_000_000;
    let fleet = Fleet::up(2, &[]);
    // Whole numbers that a float holds exactly, as it does their sums.
    let samples = |member: usize| (0..2 * RECORDS).map(move |frame| (frame * (member + 1)) as f32);
    let pipes = [0, 1].map(|id| {
        let input = fleet.file(&format!("in{id}"), samples(id).collect::<Vec<_>>().as_bytes());
        let writer = Process::start(
            fleet.mesh(id).args(["port", "write", "samples"]).stdin(File::open(input).unwrap()),
        );
        [writer, Process::start(fleet.mesh(id).args(["port", "read", "beam", "--stamps"]))]
    });
    let flags =
        ["--port=out:beam:8", "--set=records=1000000", "--set=lossless=1", "--set=batch=256"];
    let output = fleet.beamform("run", "0,0,0,1\n1,0,3,2\n", &flags).wait().success();
    assert_eq!(output, "1000000.0,0.0,0.0,1000000.0\n");

    let delayed = std::iter::repeat_n(0.0, 3).chain(samples(1));
    let expected: Vec<f32> = samples(0).zip(delayed).map(|(near, far)| near + 2.0 * far).collect();
    for [mut writer, mut reader] in pipes {
        writer.wait().success();
        assert_eq!(reader.wait_for_code(), Some(0));
        let (stamped, mut last_round) = (reader.stdout_bytes(), 0);
        assert_eq!(stamped.len(), 24 * RECORDS);
        for ((sequence, record), frames) in (0..).zip(stamped.chunks(24)).zip(expected.chunks(2)) {
            let [number, round] =
                [0, 8].map(|at| u64::from_le_bytes(*record[at..].first_chunk().unwrap()));
            assert!(
                number == sequence && round >= last_round && record[16..] == *frames.as_bytes()
            );
            last_round = round;
        }
    }
}

#[test]
fn a_run_says_how_many_records_nobody_had_room_for() {
    let fleet = Fleet::up(1, &[]);
    let mut program =
        fleet.beamform("run", "0,0,0,1\n", &["--port=out:beam:8:4", "--set=records=10"]);
    let mut beam = fleet.port(0, "beam", End::Reader);
    let mut samples = fleet.port(0, "samples", End::Writer);
    (0..10).for_each(|block| feed(&mut samples, block, [1.0; 2]));
    let ended = program.wait();
    assert!(ended.stderr.contains("of 10 records, 6 found port beam full"), "{ended:?}");
    assert_eq!([(); 4].map(|()| next_beam(&mut beam).0), [0, 1, 2, 3]);
    assert!(matches!(beam.wait(Some(PATIENCE)), Err(Error::Closed)));
}

#[test]
fn a_beam_goes_on_past_a_gap_and_a_members_death_and_is_stable_a_round_later() {
    let mut fleet = Fleet::up(3, &[]);
    fleet.beamform("start", "0,0,0,1\n2,0,0.5,10\n", &["--port=out:beam:8"]).wait().success();
    let [mut near, mut far] = [0, 2].map(|id| fleet.port(id, "samples", End::Writer));
    // Member 1 has no sensors, and still gets the beam.
    let mut beam = fleet.port(1, "beam", End::Reader);
    (5..9).for_each(|block| feed(&mut near, block, [1.0, 2.0]));
    [5, 6, 8].into_iter().for_each(|block| feed(&mut far, block, [2.0, 4.0]));
    let sums = [(); 4].map(|()| next_beam(&mut beam).1);
    assert_eq!(sums, [[11.0, 32.0], [31.0, 32.0], [1.0, 2.0], [11.0, 32.0]]);

    fleet.signal(2, Signal::KILL);
    [2, 8].into_iter().for_each(|past| feed(&mut near, past, [9.0; 2]));
    feed(&mut near, 9, [3.0, 4.0]);
    assert_eq!(next_beam(&mut beam), (4, [3.0, 4.0]));
    assert_eq!(fleet.program(0, &["output", "beamform"]).success(), "5.0,2.0,2.0,10.0\n");
}

#[test]
fn a_provisional_record_comes_at_once_and_is_void_if_its_runner_dies_first() {
    let mut fleet = Fleet::up(2, &[]);
    fleet.beamform("start", "0,0,0,1\n", &["--port=out:beam:8", "--period=1s"]).wait().success();
    let mut samples = fleet.port(0, "samples", End::Writer);
    let mut stable = fleet.port(0, "beam", End::Reader);
    let mut provisional = fleet.port(1, "beam", End::ProvisionalReader);
    let daemon = fleet.process(1).pid();
    // It has a period to strike in, and tries again if the machine was too busy for that.
    let mut block = 0;
    eventually("a void record", || {
        let runner = children(daemon).into_iter().flat_map(children).next()?;
        fleet.await_status(1, "its entry", |it| it["groups"][0]["participants"] == json!([0, 1]));
        let before = fleet.await_program(1, &["running"; 2])["members"][1]["round"].clone();
        fleet.await_status(1, "a round", |it| it["groups"][0]["round"].as_u64() > before.as_u64());
        block += 1;
        feed(&mut samples, block, [7.0; 2]);
        assert_eq!(next_beam(&mut provisional).1, [7.0; 2]);
        signal(runner, Signal::KILL);
        assert_eq!(next_beam(&mut stable), (block - 1, [7.0; 2]));
        eventually("a new runner", || {
            children(daemon).into_iter().flat_map(children).find(|&pid| pid != runner)
        });
        fleet.await_program(1, &["running"; 2]);
        (provisional.counts().voided == 1).then_some(())
    });
}

#[test]
fn wrong_ports_and_times_are_refused_with_a_remedy() {
    let fleet = Fleet::up(1, &[]);
    let beam = "--port=out:beam:8";
    for (sensors, flags, words) in [
        ("0,0,0,1", &[][..], "--port out:beam:SIZE"),
        ("0,0,0,1", &["--port=out:beam:12"], "4 bytes for each frame"),
        ("0,0,0,1", &["--port=out:samples:8"], "two ports"),
        ("0,0,0,1", &["--port=beam"], "out:NAME:SIZE"),
        ("0,0,0,1", &[beam, "--port=in:spare:1"], "no port called spare"),
        ("0,1,0,1", &[beam], "channel"),
        ("0.5,0,0,1", &[beam], "member"),
        ("0,0,-1,1", &[beam], "delay"),
        ("0,0,9000,1", &[beam], "more records"),
        ("0,0,0,1", &[beam, "--period=0s"], "1us to 1h"),
        ("0,0,0,1", &[beam, "--on-late=drop"], "--deadline"),
    ] {
        fleet.beamform("run", sensors, flags).wait().late_refusal(2, &[words]);
    }
    let _taken = Port::create(fleet.dir(0), "beam", End::Writer, Shape::new(1)).unwrap();
    fleet.beamform("run", "0,0,0,1", &[beam]).wait().late_refusal(1, &["beam already"]);
}
