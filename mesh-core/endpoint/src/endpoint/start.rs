//! An endpoint's start, in its final place: a small host has no room for a second on its stack.

#![allow(unsafe_code)]

use core::mem::MaybeUninit;

use mesh_core::limits::MIN_FRAME;
use mesh_core::status::BACKEND_CPU;
use mesh_core::{Config, Core, Instant};

use super::{Connector, Endpoint, Pipe, Problems, Secrets};

impl<M: AsRef<[u8]> + AsMut<[u8]>, const MEMBERS: usize, const GROUPS: usize>
    Endpoint<M, MEMBERS, GROUPS>
{
    /// `key` is the fleet's. `entropy` must be secret, random, and new at every start: all keys of
    /// the links come from it. The endpoint sets `max_frame` and `rounds_only` in `config`, and
    /// offers no cores to programs.
    ///
    /// # Panics
    ///
    /// If the roster is longer than `MEMBERS`, or the id is not in it.
    pub fn new(config: Config, key: &[u8; 32], entropy: &[u8; 32], now: Instant) -> Self {
        let mut place = MaybeUninit::uninit();
        Self::new_in(&mut place, config, key, entropy, now);
        // SAFETY: `new_in` has filled it.
        unsafe { place.assume_init() }
    }

    /// As [`new`](Self::new), without a copy of the endpoint on the stack. Nothing drops it.
    // Inlined, its temporaries would stay in the frame of a `main` that never returns.
    #[inline(never)]
    pub fn new_in<'a>(
        place: &'a mut MaybeUninit<Self>,
        mut config: Config,
        key: &[u8; 32],
        entropy: &[u8; 32],
        now: Instant,
    ) -> &'a mut Self {
        (config.max_frame, config.rounds_only) = (MIN_FRAME, true);
        (config.profile.backend, config.profile.sms) = (BACKEND_CPU, 0);
        let mut secrets = Secrets::new(key, entropy);

        let all = place.as_mut_ptr();
        // A field that is added must be written below.
        let _ = |Self {
                     core: _,
                     secrets: _,
                     connector: _,
                     pipes: _,
                     problems: _,
                     participants: _,
                     stirred: _,
                 }| ();
        // SAFETY: each pointer is to a field of `place`, and in the end all of them are written.
        unsafe {
            (&raw mut (*all).core).write(Core::new(config, secrets.incarnation(), now));
            (&raw mut (*all).secrets).write(secrets);
            (&raw mut (*all).connector).write(Connector::new(&config, config.roster_size));
            (0..MEMBERS).for_each(|index| (&raw mut (*all).pipes[index]).write(Pipe::Dialled));
            (&raw mut (*all).problems).write(Problems::new());
            (&raw mut (*all).participants).write([const { None }; GROUPS]);
            (&raw mut (*all).stirred).write(true);
            place.assume_init_mut()
        }
    }
}
