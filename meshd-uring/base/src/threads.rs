//! Starting threads, where `std` would panic at the limit on processes.

use std::sync::{Mutex, mpsc};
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

// The work is boxed, since each type of it would otherwise be given its own 3 KB of `std`.

pub fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    let work: Box<dyn FnOnce() -> T + Send> = Box::new(work);
    Builder::new().spawn(work).ok().with_context(shortage)
}

pub fn spawn_in<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    let work: Box<dyn FnOnce() -> T + Send + 'scope> = Box::new(work);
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
    let cells: Vec<_> = items.map(|item| Mutex::new((Some(item), None))).collect();
    each_index(cells.len(), &|at| {
        let (item, answer) = &mut *cells[at].lock().expect("each is asked once");
        *answer = item.take().map(&ask);
    });
    cells.into_iter().filter_map(|cell| cell.into_inner().ok()?.1).collect()
}

fn each_index(count: usize, work: &(dyn Fn(usize) + Sync)) {
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|at| spawn_in(scope, move || work(at))).collect();
        // A scope alone does not wait for its threads to exit, and a fork may follow.
        for (at, thread) in threads.into_iter().enumerate() {
            thread.map_or_else(|_| work(at), |thread| thread.join().expect("nobody panics"));
        }
    });
}
