//! `mesh top`.

mod pages;
mod usage;
mod waits;

use std::collections::{BTreeMap, VecDeque};
use std::io::IsTerminal;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use mesh_core::MemberId;
use meshd_client::control::{Daemons, Status};
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};

use super::fleet::Target;
use crate::daemon::events::Event;
use crate::helper::overview::{Overview, PERIOD, Watch};
use crate::helper::usage::Usage;
use meshd_client::control::call::Call;
use pages::View;

const REDRAW: Duration = Duration::from_millis(200);
/// Seconds of it, which is more than a terminal is wide.
const HISTORY: usize = 400;

/// All that is shown. Threads keep it current, so a member that hangs never freezes the keys.
struct Picture {
    status: Status,
    events: Vec<Event>,
    /// Why those are out of date.
    trouble: Option<String>,
    /// By member: what it says of itself, while it does.
    overviews: BTreeMap<usize, Overview>,
    /// By member, from the overview before that.
    earlier_usage: BTreeMap<usize, Usage>,
    /// By member, the latest last: its rounds in a second, and our wait for it in microseconds.
    history: Vec<VecDeque<[u64; 2]>>,
}

type Shared = Arc<Mutex<Picture>>;

fn edit<T>(picture: &Shared, change: impl FnOnce(&mut Picture) -> T) -> T {
    change(&mut picture.lock().expect("nobody panics"))
}

pub(super) fn main(target: &Target) -> Result<()> {
    ensure!(std::io::stdout().is_terminal(), "top needs a terminal; use `mesh status` in a script");
    let fleet = target.reach()?;
    let (status, (events, trouble, overviews, earlier_usage, history)) =
        (fleet.daemons.status()?, Default::default());
    let members: Vec<_> = status.members.iter().map(|member| member.member()).collect();
    let picture = Arc::new(Mutex::new(Picture {
        status,
        events,
        trouble,
        overviews,
        earlier_usage,
        history,
    }));
    repeat(&fleet.daemons, &picture, look)?;
    for member in members {
        repeat(&fleet.daemons, &picture, move |daemons, picture| watch(daemons, picture, member))?;
    }
    ratatui::run(|terminal| interact(terminal, &picture))
}

fn repeat(
    daemons: &Daemons,
    picture: &Shared,
    work: impl Fn(&Daemons, &Shared) + Send + 'static,
) -> Result<()> {
    let (daemons, picture) = (daemons.clone(), picture.clone());
    meshd_base::threads::spawn(move || {
        loop {
            work(&daemons, &picture);
            std::thread::sleep(PERIOD);
        }
    })
    .map(drop)
}

fn look(daemons: &Daemons, picture: &Shared) {
    let news = daemons.status().and_then(|status| Ok((status, super::events::fetch(daemons)?)));
    edit(picture, |picture| {
        picture.trouble = news
            .map(|news| (picture.status, picture.events) = news)
            .err()
            .map(|error| format!("{error:#}"));
        if picture.trouble.is_some() {
            return picture.history.clear();
        }
        picture.history.resize(picture.status.members.len(), VecDeque::new());
        for (past, member) in picture.history.iter_mut().zip(&picture.status.members) {
            let wait = Duration::try_from_secs_f32(member.wait_us / 1e6).unwrap_or_default();
            past.push_back([member.rounds.into(), wait.as_micros().try_into().unwrap_or(u64::MAX)]);
            past.drain(..past.len().saturating_sub(HISTORY));
        }
    });
}

/// Until the member stops answering.
fn watch(daemons: &Daemons, picture: &Shared, member: MemberId) {
    let follow = || -> Result<()> {
        let helper = daemons.open(member)?;
        helper.set_read_timeout(Some(5 * PERIOD))?;
        Watch.send(&helper)?;
        loop {
            let overview = Watch::read_reply(&helper)?;
            edit(picture, |picture| {
                let earlier = picture.overviews.insert(member.index(), overview);
                match earlier.and_then(|it| it.usage) {
                    Some(usage) => picture.earlier_usage.insert(member.index(), usage),
                    None => picture.earlier_usage.remove(&member.index()),
                }
            });
        }
    };
    let _ = follow();
    edit(picture, |picture| picture.overviews.remove(&member.index()));
}

fn interact(terminal: &mut ratatui::DefaultTerminal, picture: &Shared) -> Result<()> {
    let (mut view, mut scroll) = (0, 0_u16);
    loop {
        terminal.draw(|frame| {
            edit(picture, |picture| pages::draw(frame, picture, View::ALL[view], &mut scroll))
        })?;
        let Some(key) = event::poll(REDRAW)?
            .then(event::read)
            .transpose()?
            .and_then(|it| it.as_key_press_event())
        else {
            continue;
        };
        let (before, count) = (view, View::ALL.len());
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
            KeyCode::Char(digit @ '1'..='6') => view = digit as usize - '1' as usize,
            KeyCode::Tab | KeyCode::Right => view = (view + 1) % count,
            KeyCode::BackTab | KeyCode::Left => view = (view + count - 1) % count,
            KeyCode::Down | KeyCode::Char('j') => scroll += 1,
            KeyCode::Up | KeyCode::Char('k') => scroll = scroll.saturating_sub(1),
            KeyCode::PageDown => scroll += 20,
            KeyCode::PageUp => scroll = scroll.saturating_sub(20),
            _ => {}
        }
        if view != before {
            scroll = 0;
        }
    }
}
