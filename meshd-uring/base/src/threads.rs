//! Starting threads, where `std` would panic at the limit on processes.

use std::sync::mpsc;
use std::thread::{Builder, JoinHandle, Scope, ScopedJoinHandle};

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit};

/// The kernel gives one error for too many threads and for no room for a stack.
pub fn shortage() -> &'static str {
    match [Resource::As, Resource::Data].map(|it| getrlimit(it).current) {
        [None, None] => "cannot start a thread; raise `ulimit -u`",
        _ => "cannot start a thread; raise `ulimit -v` and `ulimit -d`, or else `ulimit -u`",
    }
}

pub fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    Builder::new().spawn(work).ok().with_context(shortage)
}

pub fn spawn_in<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    Builder::new().spawn_scoped(scope, work).ok().with_context(shortage)
}

/// A thread that waits for its work, and ends if it is dropped with none.
pub struct Standby(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Standby {
    pub fn new() -> Result<Self> {
        let (sender, works) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        spawn(move || works.recv().map(|work| work()))?;
        Ok(Self(sender))
    }

    pub fn run(self, work: Box<dyn FnOnce() + Send>) {
        self.0.send(work).expect("its thread waits");
    }
}

/// Calls `ask` for all at once, and returns the answers in their order. Where no thread can be had,
/// the caller's does the work.
pub fn each<I: Send, T: Send>(
    items: impl Iterator<Item = I>,
    ask: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    let items: Vec<_> = items.map(|item| std::sync::Mutex::new(Some(item))).collect();
    let answer = |at: usize| {
        ask(items[at].lock().ok().and_then(|mut it| it.take()).expect("each is asked once"))
    };
    std::thread::scope(|scope| {
        let answer = &answer;
        let threads: Vec<_> =
            (0..items.len()).map(|at| spawn_in(scope, move || answer(at))).collect();
        let join = |(at, thread): (usize, Result<ScopedJoinHandle<'_, T>>)| {
            thread.map_or_else(|_| answer(at), |thread| thread.join().expect("nobody panics"))
        };
        threads.into_iter().enumerate().map(join).collect()
    })
}
