//! The process that keeps a member's part in the fleet's record, and on the leader runs the services
//! that stand on it. Its daemon starts it, and starts it again.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use meshd_base::threads;
use meshd_base::user_text::note;
use meshd_client::control::call::Call;
use meshd_client::control::{Daemon, frame};
use meshd_client::queue::server::NAME;
use nix::sys::signal::SigSet;
use rustix::process::{Resource, Rlimit};
use serde::{Deserialize, Serialize};

use crate::jobs::drain;
use crate::jobs::steward::{self, Steward};
use crate::process::{self, Stop};
use crate::queue::requests::Scope;
use crate::queue::server::joining::{self, Join};
use crate::queue::server::{Feed, Queue, has_own_file, relay};
use crate::record::requests::{Knock, Locate, Place, Recover, Show};
use crate::record::{self, Record, route};
use crate::supervise::channel::is_readable;
use crate::supervise::retry_briefly;

/// How often a visitor that only waits for a change of leader is seen to be there.
const WATCH_PERIOD: Duration = Duration::from_millis(500);
/// After a duty has failed, and between two looks at whether the record's file is still there.
const RETRY_PERIOD: Duration = Duration::from_secs(1);

/// A visitor's first message. Some come with the stream that they are about.
#[derive(Serialize, Deserialize)]
pub(super) enum Visitor {
    /// These three are the library's [`Greeting`](meshd_client::queue::server::Greeting).
    #[serde(rename = "Ushered")]
    Forwarded,
    Look,
    Work(String),
    Locate(Locate),
    Record(Knock),
    Show,
    Recover,
}

/// What follows once a visitor has found the services.
#[derive(Serialize, Deserialize)]
pub(super) enum Service {
    Queue(Scope),
    Feed(Feed),
    Join(Join),
    Jobs(steward::Request),
}

/// A service, with whether it is the fleet's. A failure to open it is tried again for each visitor.
type Opened<T> = Mutex<Option<(Arc<T>, bool)>>;

struct Server {
    daemon: Daemon,
    member: usize,
    state_dir: PathBuf,
    /// `None` for a member that can never have one with others.
    record: Option<Record>,
    queue: Opened<Queue>,
    steward: Opened<Steward>,
    /// Why this member's own queue is not in the record.
    not_joined: Mutex<Option<String>>,
}

/// Whether a daemon with that state directory needs its server from the start.
pub(crate) fn has_work(state_dir: &Path) -> bool {
    has_own_file(state_dir) || record::is_in(state_dir)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}

pub(crate) fn main() -> Result<()> {
    let daemon = process::become_helper()?;
    let tell = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        tell(panic);
        process::vanish()
    }));
    // Each job that runs or waits may hold a few.
    let files = rustix::process::getrlimit(Resource::Nofile);
    let _ =
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let visitors = retry_briefly(|| daemon.serve(NAME))?;
    let server = Server::start(daemon).map_err(|error| format!("{error:#}"));
    for visitor in visitors {
        let visitor = Arc::new(visitor);
        let (server, served) = (server.clone(), visitor.clone());
        let Ok(server) = server else {
            // The next visitor has the daemon start another.
            receive(server, &visitor);
            break;
        };
        if let Err(error) = threads::spawn(move || receive(Ok(server), &served)) {
            receive(Err(format!("{error:#}")), &visitor);
        }
    }
    Ok(())
}

fn receive(server: Result<Arc<Server>, String>, visitor: &UnixStream) {
    let Ok((greeting, passed)) = frame::receive(visitor) else { return };
    let passed = passed.map(UnixStream::from);
    let stream = passed.as_ref().unwrap_or(visitor);
    if let Err(error) = server.map_err(anyhow::Error::msg).and_then(|it| it.serve(greeting, stream))
    {
        let _ = record::refuse(stream, &error);
    }
}

impl Server {
    fn start(daemon: Daemon) -> Result<Arc<Self>> {
        let stops = SigSet::from_iter([Stop::Fleet, Stop::Daemon, Stop::Killed].map(Stop::signal));
        stops.thread_block()?;
        let (stock, members) = (daemon.stock()?, daemon.status()?.members.len());
        let state_dir = PathBuf::from(stock.state_dir);
        let has_record = route::is_possible(&daemon)? && (members > 1 || record::is_in(&state_dir));
        let record =
            has_record.then(|| Record::start(&daemon, &state_dir, has_own_file(&state_dir)));
        let (queue, steward, not_joined) = Default::default();
        let this = Arc::new(Self {
            record: record.transpose()?,
            daemon,
            member: stock.member,
            state_dir,
            queue,
            steward,
            not_joined,
        });
        let (closed, busy) = (this.clone(), this.clone());
        threads::spawn(move || {
            let _ = stops.wait();
            closed.close()
        })?;
        match this.record.clone() {
            Some(record) => _ = threads::spawn(move || busy.follow(&record))?,
            None => _ = this.do_duties(&Place::Alone),
        }
        Ok(this)
    }

    fn close(&self) -> ! {
        match &*lock(&self.queue) {
            Some((queue, _)) => queue.close(process::vanish),
            None => process::vanish(),
        }
    }

    fn follow(&self, record: &Record) {
        let (mut place, mut is_done, mut had_file) = (None, true, false);
        loop {
            let last = place;
            place = record.await_change(last.as_ref(), RETRY_PERIOD);
            // Its successor is new to the record, as after the loss of a disk.
            if std::mem::replace(&mut had_file, record::is_in(&self.state_dir)) && !had_file {
                self.close();
            } else if place == last && is_done {
                continue;
            }
            // Its own queue has to be closed before it can join.
            let has_own = matches!(*lock(&self.queue), Some((_, false)))
                || matches!(*lock(&self.steward), Some((_, false)));
            if place != Some(Place::Alone) && has_own {
                self.close();
            }
            is_done = place.as_ref().is_none_or(|place| {
                let has_leader = matches!(place, Place::Here | Place::At(_));
                self.do_duties(place).is_ok()
                    && (!has_leader || drain::follow_record(&self.daemon).is_ok())
            });
        }
    }

    /// What has to go on with no visitor.
    fn do_duties(&self, place: &Place) -> Result<()> {
        let has_own = has_own_file(&self.state_dir);
        if *place == Place::Here {
            self.steward(place)?;
        }
        if *place == Place::Here || *place == Place::Alone && has_own {
            self.queue(place)?;
        }
        let (Some(record), Place::Here | Place::At(_), true) = (&self.record, place, has_own)
        else {
            return Ok(());
        };
        let joined = joining::join(&self.daemon)
            .context("this member's queue cannot join the fleet's record");
        let why = joined.as_ref().err().map(|error| format!("{error:#}"));
        if std::mem::replace(&mut *lock(&self.not_joined), why.clone()) != why {
            why.iter().for_each(|why| note(why));
        }
        record.set_joined();
        joined
    }

    fn queue(&self, place: &Place) -> Result<Arc<Queue>> {
        self.open(place, &self.queue, Queue::open, Queue::open_copy)
    }

    fn steward(&self, place: &Place) -> Result<Arc<Steward>> {
        self.open(place, &self.steward, Steward::open, Steward::open_copy)
    }

    fn open<T>(
        &self,
        place: &Place,
        opened: &Opened<T>,
        open: fn(&Daemon, Option<&Record>) -> Result<Arc<T>>,
        open_copy: fn(&Record, &str) -> Result<T>,
    ) -> Result<Arc<T>> {
        let record = match (place, &self.record) {
            (Place::Nowhere(why), Some(record)) => return Ok(open_copy(record, why)?.into()),
            (Place::Here, record) => record.as_ref(),
            (Place::Alone, _) => None,
            _ => bail!("the record's leader is another member; try again"),
        };
        let mut opened = lock(opened);
        if opened.is_none() {
            *opened = Some((open(&self.daemon, record)?, record.is_some()));
        }
        let is_right = |(_, is_fleets): &(_, bool)| *is_fleets == record.is_some();
        Ok(opened
            .clone()
            .filter(is_right)
            .context("this member is joining the fleet's record; try again")?
            .0)
    }

    fn locate(&self, whole: bool) -> Result<Place> {
        let place = self.record.as_ref().map_or(Place::Alone, |record| record.locate(whole));
        lock(&self.not_joined).clone().filter(|_| whole).map_or(Ok(place), |why| Err(anyhow!(why)))
    }

    fn record(&self) -> Result<&Record> {
        self.record
            .as_ref()
            .context("this member has no record with others; it keeps its own queue")
    }

    fn serve(&self, greeting: Visitor, stream: &UnixStream) -> Result<()> {
        match greeting {
            Visitor::Forwarded => {
                let place = self.record.as_ref().map_or(Some(Place::Alone), Record::place);
                let place = place
                    .filter(|it| matches!(it, Place::Here | Place::Alone))
                    .context("the queue is elsewhere")?;
                self.queue(&place)?.receive(Scope { member: self.member, lists_all: true }, stream)
            }
            Visitor::Look => match self.locate(true)? {
                place @ (Place::Here | Place::Alone) => self.queue(&place)?.admit(stream, 0)?,
                _ => relay::show_empty(stream, self.member)?,
            },
            Visitor::Work(app) => match self.locate(true)? {
                place @ (Place::Here | Place::Alone) => {
                    self.queue(&place)?.serve_worker(stream, app)
                }
                _ => relay::serve(&self.daemon, stream, &Feed { app, member: self.member })?,
            },
            Visitor::Locate(Locate { whole }) => {
                let place = self.locate(whole)?;
                Locate::reply(stream, &place)?;
                match (&place, &self.record) {
                    (Place::At(_), Some(record)) => {
                        while record.await_change(Some(&place), WATCH_PERIOD).as_ref()
                            == Some(&place)
                            && !is_readable(stream)
                        {}
                    }
                    _ => self.provide(&place, stream)?,
                }
            }
            Visitor::Record(knock) => {
                if let Some(client) = self.record()?.answer(knock, stream.try_clone()?)? {
                    self.provide(&Place::Here, &client)?;
                }
            }
            Visitor::Show => {
                self.record()?.locate(false);
                Show::reply(stream, &self.record()?.overview()?)?
            }
            Visitor::Recover => Recover::reply(stream, &self.record()?.recover()?)?,
        }
        Ok(())
    }

    fn provide(&self, place: &Place, stream: &UnixStream) -> Result<()> {
        match frame::read(stream)
            .context("it does not know this request; run one release of mesh")?
        {
            Service::Queue(scope) => self.queue(place)?.receive(scope, stream),
            Service::Feed(feed) => self.queue(place)?.serve_feed(&feed, stream)?,
            Service::Jobs(request) => self.steward(place)?.serve(request, stream)?,
            Service::Join(join) => self.queue(place)?.take_in(&join, stream)?,
        }
        Ok(())
    }
}
