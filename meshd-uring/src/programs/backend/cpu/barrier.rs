//! A barrier that is quick when each thread has its core, and fair when it has to share it.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::thread::futex;

/// Looks before the first system call: about the skew of threads that did the same work.
const SPINS: u32 = 64;
/// How long to offer the core to others before sleeping.
const YIELDING: Duration = Duration::from_micros(200);

pub(super) struct Barrier {
    threads: u32,
    arrived: AtomicU32,
    generation: AtomicU32,
    sleepers: AtomicU32,
}

impl Barrier {
    pub(super) fn new(threads: u32) -> Self {
        Self { threads, arrived: 0.into(), generation: 0.into(), sleepers: 0.into() }
    }

    pub(super) fn wait(&self) {
        let generation = self.generation.load(Ordering::Relaxed);
        if self.arrived.fetch_add(1, Ordering::AcqRel) + 1 < self.threads {
            return self.outwait(generation);
        }
        self.arrived.store(0, Ordering::Relaxed);
        // Either a sleeper sees this store before it sleeps, or the load below sees the sleeper.
        self.generation.store(generation.wrapping_add(1), Ordering::SeqCst);
        if self.sleepers.load(Ordering::SeqCst) != 0 {
            let _ = futex::wake(&self.generation, futex::Flags::PRIVATE, self.threads);
        }
    }

    fn outwait(&self, generation: u32) {
        let is_over = || self.generation.load(Ordering::SeqCst) != generation;
        for _ in 0..SPINS {
            if is_over() {
                return;
            }
            std::hint::spin_loop();
        }
        let start = Instant::now();
        while start.elapsed() < YIELDING {
            if is_over() {
                return;
            }
            std::thread::yield_now();
        }
        self.sleepers.fetch_add(1, Ordering::SeqCst);
        while !is_over() {
            let _ = futex::wait(&self.generation, futex::Flags::PRIVATE, generation, None);
        }
        self.sleepers.fetch_sub(1, Ordering::Relaxed);
    }
}
