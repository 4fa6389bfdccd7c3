//! A stream between two members, from memory to memory, beside the same copy over a bare socket.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mesh_core::MemberId;
use mesh_core::status::MemberState;
use mesh_rack::{Ledgers, Rack, monotonic_ns};
use meshd_client::control::{Daemon, frame};
use meshd_client::ranks::{Call, FixedGroup, RankSpec};
use serde_json::{Value, json};

use super::Bench;
use super::cipher::Cipher;
use super::report::Report;
use super::spread::Spread;

const MEMORY: usize = 64 << 20;

pub(super) fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let rack = Rack::up(&bench.programs, 2, None, "--transport=tcp")?;
    let (near, far) = open_stream(&rack)?;
    let ((from, to), (first, last)) = (connect()?, relay()?);
    let mut copy = Copy::new(&rack, if bench.smoke { 1 } else { 16 });

    let [sender, receiver] = join_ranks(&rack)?;
    let [mut ours, mut bare, mut relayed, mut ratio, mut floor, mut fifo, mut fifo_ratio] =
        [(); 7].map(|()| Spread::default());
    for _ in 0..bench.turns {
        let rates = [copy.rate(&near, &far)?, copy.rate(&from, &to)?, copy.rate(&first, &last)?];
        ours.add(rates[0]);
        bare.add(rates[1]);
        relayed.add(rates[2]);
        ratio.add(rates[0] / rates[1]);
        floor.add(rates[2] / rates[1]);
        let rate = copy.rate(&sender, &receiver)?;
        fifo.add(rate);
        fifo_ratio.add(rate / rates[1]);
    }
    report.table("1 GiB, from memory to memory | GB/s | beside the bare socket");
    report.row(format!("a bare socket | {bare:.2} | "));
    report.row(format!(
        "the same between two bare relays, with the cipher | {relayed:.2} | {:.2}",
        floor.median()
    ));
    report.row(format!(
        "a stream, encrypted, with nobody suspect | {ours:.2} | {:.2}",
        ratio.median()
    ));
    report.row(format!(
        "messages from rank to rank, likewise | {fifo:.2} | {:.2}",
        fifo_ratio.median()
    ));

    drop((sender, receiver));
    let mut ledgers = Ledgers::start(&rack, "200us", 8)?;
    let began = monotonic_ns();
    thread::sleep(Duration::from_secs(1));
    let (quiet, rate) = (began..monotonic_ns(), copy.rate(&near, &far)?);
    let busy = quiet.end..monotonic_ns();
    ledgers.audit()?;
    let [quiet, busy] = [quiet, busy].map(|span| ledgers.p99_us(&span));
    report.row(format!(
        "the same beside attached rounds, whose p99 goes from {quiet:.0} to {busy:.0} µs | {rate:.2} | "
    ));
    Ok(())
}

/// One of two ranks. Each write is a message to the other.
struct Rank(FixedGroup);

impl Write for &Rank {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.run(Call::send(bytes, 1, 0)).map(|_| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for &Rank {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.run(Call::receive(bytes, Some(0), 0)).map(|it| it.len).map_err(io::Error::other)
    }
}

fn join_ranks(rack: &Rack) -> Result<[Rank; 2]> {
    let [first, second] = [0, 1].map(|rank| {
        let mut spec = RankSpec::new("bulk", rank, 2);
        (spec.dir, spec.timeout) = (rack.path(rank), Some(Duration::from_secs(60)));
        thread::spawn(move || FixedGroup::join(&spec).map(Rank))
    });
    Ok([first.join().expect("nobody panics")?, second.join().expect("nobody panics")?])
}

fn connect() -> Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    Ok((TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0))
}

/// The kernel's and the cipher's part of a stream: a Unix socket, TCP and another Unix socket, with nothing
/// but sealing and opening between them. That ends once the ends that this returns are dropped.
fn relay() -> Result<(UnixStream, UnixStream)> {
    const PIECE: usize = 256 << 10;
    fn pass_on(mut from: impl Read, mut to: impl Write, cipher: Cipher, seals: bool) -> Result<()> {
        let mut record = vec![0; PIECE + 16];
        loop {
            if seals {
                from.read_exact(&mut record[..PIECE])?;
                let tag = cipher.seal(&mut record[..PIECE]);
                record[PIECE..].copy_from_slice(&tag);
                to.write_all(&record)?;
            } else {
                from.read_exact(&mut record)?;
                let (piece, tag) = record.split_last_chunk_mut().context("no tag")?;
                cipher.open(piece, tag)?;
                to.write_all(piece)?;
            }
        }
    }
    let ((first, second), (third, fourth)) = (UnixStream::pair()?, connect()?);
    let (fifth, last) = UnixStream::pair()?;
    let (cipher, _) = Cipher::fastest(PIECE)?;
    thread::spawn(move || pass_on(second, third, cipher, true));
    thread::spawn(move || pass_on(fourth, fifth, cipher, false));
    Ok((first, last))
}

/// Returns both ends. A helper passes its stream on to a program's agent, so we pose as one.
fn open_stream(rack: &Rack) -> Result<(UnixStream, UnixStream)> {
    let [near, far] = [0, 1].map(|id| Daemon { dir: rack.path(id) });
    let mut visitors = far.serve("program bulk")?;
    let stream = near.open(MemberId::new(1).context("no such id")?)?;
    frame::write(&stream, &json!({ "Visit": "bulk" }))?;
    let helper = visitors.next().context("the daemon has stopped")?;
    let other_end = frame::receive::<Value>(&helper)?.1.context("the stream did not arrive")?;
    frame::read::<Value>(&stream)?;
    Ok((stream, other_end.into()))
}

struct Copy<'a> {
    rack: &'a Rack,
    source: Vec<u8>,
    destination: Vec<u8>,
    passes: usize,
}

impl<'a> Copy<'a> {
    fn new(rack: &'a Rack, passes: usize) -> Self {
        // Of a prime length, so that a piece in the wrong place shows.
        let mut pattern = vec![0; 1_000_003];
        fastrand::Rng::with_seed(1).fill(&mut pattern);
        let mut source = pattern.repeat(MEMORY.div_ceil(pattern.len()));
        source.truncate(MEMORY);
        Self { rack, source, destination: vec![0; MEMORY], passes }
    }

    /// In GB/s. It fails if a member is suspect meanwhile.
    fn rate(&mut self, mut from: impl Write + Send, mut to: impl Read) -> Result<f64> {
        let Self { rack, source, destination, passes } = self;
        destination.fill(1);
        let began = Instant::now();
        thread::scope(|scope| {
            let sending = scope.spawn(|| (0..*passes).try_for_each(|_| from.write_all(source)));
            let mut are_up = true;
            for _ in 0..*passes {
                to.read_exact(destination)?;
                let is_up = |(at, of)| rack.state(at, of) == Some(MemberState::Up as u32);
                are_up &= [(0, 1), (1, 0)].into_iter().all(is_up);
            }
            ensure!(are_up, "a member became suspect\n{}", rack.logs());
            Ok(sending.join().expect("nobody panics")?)
        })?;
        let seconds = began.elapsed().as_secs_f64();
        ensure!(source == destination, "the copy differs");
        Ok((*passes * MEMORY) as f64 / seconds / 1e9)
    }
}
