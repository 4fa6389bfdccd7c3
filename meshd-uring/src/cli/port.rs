//! `mesh port`: a port's other end as a pipe.

use std::io::{self, BufWriter, Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use meshd_base::Error;
use meshd_client::control::Daemon;
use meshd_client::port::{End, Port, check_name};

use super::fleet::Target;
use super::{NO_STDOUT, note, status, wrong_call};

const PIPE_BUFFER: usize = 64 << 10;
/// A port stays for a moment after its program's command has ended. A writer is meant for the next one.
const LEFT_OVER: Duration = Duration::from_millis(500);
const LOOK_PERIOD: Duration = Duration::from_millis(10);

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub(super) enum Command {
    /// Show this member's ports, and what has become of their records
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Copy a port's records to standard output, until it closes
    Read {
        #[arg(value_parser = name)]
        name: String,
        /// Take each record at once, before its round is stable
        #[arg(long)]
        provisional: bool,
        /// Put each record's sequence number and round before it, as two little-endian u64
        #[arg(long)]
        stamps: bool,
        /// Stop after this many records
        #[arg(long, value_name = "N")]
        count: Option<u64>,
    },
    /// Cut standard input into records, and add them to a port
    Write {
        #[arg(value_parser = name)]
        name: String,
        /// Drop and count a record that finds the port full, rather than wait
        #[arg(long)]
        live: bool,
        /// The first record's round; the next ones count on [default: its sequence number]
        #[arg(long, value_name = "N")]
        first: Option<u64>,
    },
}

fn name(text: &str) -> Result<String> {
    check_name(text).map(|()| text.into())
}

pub(super) fn main(target: &Target, command: Command) -> Result<()> {
    if target.local.is_some() {
        return Err(wrong_call(
            "a private fleet has no ports to share; use `mesh up --local N` first, and leave out --local here",
        ));
    }
    match command {
        Command::List { json } => {
            let ports = Daemon { dir: target.dir.clone() }.status()?.ports;
            super::print(&if json {
                serde_json::to_string_pretty(&ports)?
            } else {
                status::ports(&ports)
            })
        }
        Command::Read { name, provisional, stamps, count } => {
            let end = if provisional { End::ProvisionalReader } else { End::Reader };
            read(&name, await_port(&target.dir, &name, end)?, stamps, count)
        }
        Command::Write { name, live, first } => {
            write(&name, await_port(&target.dir, &name, End::Writer)?, live, first)
        }
    }
}

/// So that a pipe can be set up before its program.
fn await_port(dir: &Path, name: &str, end: End) -> Result<Port> {
    let began = Instant::now();
    let mut quiet_since = Some(began);
    loop {
        if let Some(mut port) = Port::open_if_made(dir, name, end)? {
            let is_closed =
                end == End::Writer && matches!(port.wait(Some(Duration::ZERO)), Err(Error::Closed));
            if !is_closed || began.elapsed() >= LEFT_OVER {
                return Ok(port);
            }
        }
        if quiet_since.take_if(|since| since.elapsed().as_secs() >= 1).is_some() {
            note(&format!("waiting for a port called {name}; see `mesh port list`"));
        }
        std::thread::sleep(LOOK_PERIOD);
    }
}

fn read(name: &str, mut port: Port, stamps: bool, count: Option<u64>) -> Result<()> {
    let mut output = BufWriter::with_capacity(PIPE_BUFFER, io::stdout().lock());
    let (mut bytes, mut losses) = (vec![0; port.shape().record_len], Losses::new(name));
    let mut left = count.unwrap_or(u64::MAX);
    while left > 0 {
        let Some(record) = port.read(&mut bytes)? else {
            output.flush().context(NO_STDOUT)?;
            match port.wait(None) {
                Err(Error::Closed) => break,
                waited => waited?,
            }
            continue;
        };
        if stamps {
            let stamp = [record.sequence, record.round].map(u64::to_le_bytes);
            output.write_all(stamp.as_flattened()).context(NO_STDOUT)?;
        }
        output.write_all(&bytes).context(NO_STDOUT)?;
        losses.watch(&port);
        left -= 1;
    }
    output.flush().context(NO_STDOUT)?;
    losses.tell(&port);
    ensure!(
        left == 0 || !port.has_failed(),
        "{name} has closed because its program failed; see `mesh events`"
    );
    ensure!(
        count.is_none() || left == 0,
        "{name} closed {left} records short of --count; see how its program ended"
    );
    Ok(())
}

fn write(name: &str, mut port: Port, live: bool, first: Option<u64>) -> Result<()> {
    let mut input = io::BufReader::with_capacity(PIPE_BUFFER, io::stdin().lock());
    let (len, mut losses) = (port.shape().record_len, Losses::new(name));
    let (mut round, mut record) = (first.unwrap_or(port.counts().offered), Vec::with_capacity(len));
    loop {
        record.clear();
        let got = input.by_ref().take(len as u64).read_to_end(&mut record);
        let got = got.context("cannot read standard input; give a pipe or a file")?;
        if got < len {
            losses.tell(&port);
            port.check_daemon()?;
            ensure!(
                got == 0,
                "the input ends {got} bytes into a record of {len}, which was left out; check the size in --port"
            );
            return Ok(());
        }
        if !live {
            port.wait(None)?;
        }
        port.write(round, &record)?;
        losses.watch(&port);
        round = round.wrapping_add(1);
    }
}

/// Tells of lost records on standard error: at once, then once a second at most, and at the end.
struct Losses<'a> {
    name: &'a str,
    told: u64,
    told_at: Option<Instant>,
}

impl<'a> Losses<'a> {
    fn new(name: &'a str) -> Self {
        Self { name, told: 0, told_at: None }
    }

    fn watch(&mut self, port: &Port) {
        if self.told_at.is_none_or(|at| at.elapsed().as_secs() >= 1) {
            self.tell(port);
        }
    }

    fn tell(&mut self, port: &Port) {
        let counts = port.counts();
        if counts.overruns + counts.voided > self.told {
            (self.told, self.told_at) = (counts.overruns + counts.voided, Some(Instant::now()));
            note(&counts.losses(self.name));
        }
    }
}
