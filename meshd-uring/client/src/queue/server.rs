//! Reaching this member's server.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::segment::Segment;
use crate::control::call::{Call, CallError, Cause};
use crate::control::protocol::Visit;
use crate::control::{Daemon, Presence, Uninherited, frame};
use crate::impl_call;

/// The server's name at its daemon, which starts one for whoever visits that.
pub const NAME: &str = "queue";
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_APP_NAME: usize = 48;

/// A visitor's first message.
#[derive(Serialize, Deserialize)]
pub enum Greeting {
    /// A command's question follows, on the stream that comes with it or else on this one.
    #[serde(rename = "Ushered")]
    Forwarded,
    /// Answered with an [`Admission`] and the segment.
    Look,
    /// The same for a worker of this app. [`Transfer`]s follow.
    Work(String),
}
impl_call!(Greeting => Admission);

#[derive(Serialize, Deserialize)]
pub struct Admission {
    pub ticket: u32,
    pub member: usize,
}

/// For what does not fit a slot.
#[derive(Serialize, Deserialize)]
pub enum Transfer {
    /// Answered with its bytes.
    Input(usize),
    /// Its bytes follow, and one comes back.
    Output { slot: usize, len: usize },
}

pub fn check_app_name(name: &str) -> Result<()> {
    let is_plain = |letter: char| letter.is_alphanumeric() || "-_.".contains(letter);
    ensure!(
        (1..=MAX_APP_NAME).contains(&name.len()) && name.chars().all(is_plain),
        "an app's name is 1 to {MAX_APP_NAME} bytes (MAX_APP_NAME) of letters, digits, - _ and ."
    );
    Ok(())
}

pub fn visit(daemon: &Daemon) -> Result<Uninherited> {
    let start = Instant::now();
    loop {
        if let (Presence::Here, _, server) = daemon.hold_with_file(&Visit(NAME.into()))? {
            server.set_read_timeout(None)?;
            return Ok(server);
        }
        ensure!(
            start.elapsed() < TIMEOUT,
            "the queue's server does not start; see the daemon's log"
        );
        std::thread::sleep(Duration::from_millis(1).max(start.elapsed() / 8));
    }
}

pub fn enter(daemon: &Daemon, greeting: &Greeting) -> Result<(Admission, Segment, Uninherited)> {
    let start = Instant::now();
    loop {
        let attempt = |server: Uninherited| {
            frame::send(&*server, greeting, None)?;
            Greeting::receive_reply(&server).map(|reply| (reply, server))
        };
        match visit(daemon).map(attempt) {
            Ok(Ok(((admission, file), server))) => {
                let file = file.context("the queue's memory did not arrive; raise `ulimit -n`")?;
                return Ok((admission, Segment::map(&file)?, server));
            }
            Ok(Err(CallError { cause: Cause::Refused(_), text })) => bail!(text),
            Err(error) if start.elapsed() >= TIMEOUT || !daemon.is_alive() => return Err(error),
            // One that has just died may still be registered.
            _ => ensure!(
                start.elapsed() < TIMEOUT,
                "the queue's server does not answer; see the daemon's log"
            ),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}
