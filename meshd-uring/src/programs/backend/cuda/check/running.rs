//! A program that runs on a thread of its own while a stage of the check steers it.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};

use super::{FOREVER, lone_daemon};
use crate::programs::backend::Wanted;
use crate::programs::backend::{End, News, Outcome, Placement, Plan, Pulse, Residence};
use crate::programs::table::Table;

const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Running<'a> {
    pub residence: &'a Residence<'a>,
    news: Receiver<News>,
}

/// Runs edition 1 for as long as `steer` does. Returns when each of its requests came, too.
pub(super) fn steer<T>(
    placement: &Placement,
    (plan, input): &(Arc<Plan>, Table),
    steer: impl FnOnce(&Running) -> Result<T>,
) -> Result<(T, End, Vec<Instant>)> {
    let residence = &Residence::new(placement.clone(), input.borrowed(), &[], TIMEOUT)?;
    residence.offer(1, plan.clone())?;
    let ((steered, end), arrivals) =
        lone_daemon::serve(plan.room(), (FOREVER, Duration::ZERO), |client| {
            let (tell, news) = mpsc::channel();
            thread::scope(|scope| {
                let run =
                    scope.spawn(move || residence.run(&client, true, |news| drop(tell.send(news))));
                let steered = steer(&Running { residence, news });
                residence.dismiss();
                Ok((steered, run.join().map_err(|_| anyhow!("the program's thread panicked"))??))
            })
        })?;
    Ok((steered?, end, arrivals))
}

impl Running<'_> {
    fn hear<T>(&self, find: impl FnMut(News) -> Option<T>) -> Result<T> {
        let start = Instant::now();
        let next = || self.news.recv_timeout(TIMEOUT.checked_sub(start.elapsed())?).ok();
        std::iter::from_fn(next).find_map(find).context("the program stopped, or stands still")
    }

    pub(super) fn await_pulse(&self, is_wanted: impl Fn(&Pulse) -> bool) -> Result<Pulse> {
        self.hear(|news| match news {
            News::Pulse(pulse) => Some(pulse).filter(&is_wanted),
            _ => None,
        })
    }

    /// It takes a round, and so shows that the program runs now. Each needs a `number` of its own.
    pub(super) fn output(&self, number: u32) -> Result<Outcome> {
        self.residence.want_output(number, Wanted::default());
        self.hear(|news| match news {
            News::Output(made, outcome) => (made == number).then_some(outcome),
            _ => None,
        })
    }
}
