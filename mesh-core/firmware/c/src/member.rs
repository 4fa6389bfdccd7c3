//! A member's start in the host's storage, its deadline, and its end.

#![allow(unsafe_code)]

use core::ffi::{CStr, c_char, c_void};
use core::time::Duration;

use mesh_core::status::pad;
use mesh_core::{Instant, MemberId, MemberSet, Quorum};
use mesh_endpoint::Endpoint;

use crate::error::{Error, code, ensure};
use crate::region::Region;

const MEMBERS: usize = capacity(option_env!("MESH_CORE_MEMBERS"), 8, 64);
const GROUPS: usize = capacity(option_env!("MESH_CORE_GROUPS"), 1, 32);

type Built = Endpoint<Region, MEMBERS, GROUPS>;

const fn capacity(chosen: Option<&str>, default: usize, most: usize) -> usize {
    let Some(digits) = chosen else { return default };
    match usize::from_str_radix(digits, 10) {
        Ok(count) if 1 <= count && count <= most => count,
        _ => panic!("MESH_CORE_MEMBERS is from 1 to 64, and MESH_CORE_GROUPS from 1 to 32"),
    }
}

/// A member. It lies in the host's storage, and needs no freeing.
pub struct Member(pub(crate) Built);

/// A member's place in its fleet.
#[repr(C)]
pub struct Config {
    /// This member's position in the roster.
    pub id: u32,
    /// Members in the roster. The same on all of them.
    pub roster_size: u32,
    /// The members with `role=nonvoter`. The same on all members.
    pub nonvoters: u64,
    /// How long a peer may be silent before this member gives it up. 0 means one second.
    pub dead_time_ns: u64,
    /// The fleet's key: the bytes whose hex digits `mesh keygen` wrote.
    pub key: [u8; 32],
    /// Secret, random, and new at every start. All keys of the links come from it.
    pub entropy: [u8; 32],
    /// What `mesh status` shows as this member's host. It may be null, and is copied.
    pub host: *const c_char,
    /// Whether the fleet runs with `--quorum any`.
    pub any_quorum: bool,
    /// Zeros.
    pub reserved: [u32; 8],
}

/// The bytes of storage that a member needs, at any alignment. It follows from MESH_CORE_MEMBERS and
/// MESH_CORE_GROUPS, as they were when the library was built.
#[unsafe(no_mangle)]
pub extern "C" fn mesh_core_storage_len() -> usize {
    size_of::<Member>() + align_of::<Member>() - 1
}

/// Starts a member in `storage`, and sets `*core` to it. Returns 0.
///
/// # Safety
///
/// `storage` is good for `len` bytes, which are the member's alone for as long as it is used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mesh_core_start(
    core: Option<&mut *mut Member>,
    now: u64,
    config: Option<&Config>,
    storage: *mut c_void,
    len: usize,
) -> i32 {
    code(|| {
        let (core, config) = core.zip(config).filter(|_| !storage.is_null()).ok_or(Error::Null)?;
        ensure(len >= mesh_core_storage_len(), Error::Storage)?;
        let mut checked = check(config)?;
        if !config.host.is_null() {
            // SAFETY: the host gave a string.
            let host = unsafe { CStr::from_ptr(config.host) }.to_bytes().utf8_chunks().next();
            checked.profile.host = pad(host.map_or("", |chunk| chunk.valid()));
        }
        let aligned = storage.map_addr(|address| address.next_multiple_of(align_of::<Member>()));
        let member = aligned.cast::<Member>();
        // SAFETY: the storage is ours, and is long enough for a member at its first aligned address.
        let place = unsafe { &mut *(&raw mut (*member).0).cast() };
        Built::new_in(place, checked, &config.key, &config.entropy, Instant(now));
        *core = member;
        Ok(0)
    })
}

fn check(config: &Config) -> Result<mesh_core::Config, Error> {
    let (size, nonvoters) = (config.roster_size as usize, MemberSet::from_bits(config.nonvoters));
    ensure(config.reserved == [0; 8], Error::Reserved)?;
    ensure(size <= MEMBERS, Error::Capacity)?;
    ensure(config.key != [0; 32] && config.entropy != [0; 32], Error::Secret)?;
    let id = MemberId::new(config.id as usize).ok_or(Error::NotInRoster)?;
    ensure(MemberSet::first(size).covers(nonvoters.with(id)), Error::NotInRoster)?;

    let mut checked = mesh_core::Config::new(id, size);
    checked.nonvoters = nonvoters;
    checked.quorum = if config.any_quorum { Quorum::Any } else { Quorum::Majority };
    if config.dead_time_ns != 0 {
        checked.dead_time = Duration::from_nanos(config.dead_time_ns);
    }
    Ok(checked)
}

/// When mesh_core_poll is next needed if nothing arrives. It may be in the past.
#[unsafe(no_mangle)]
pub extern "C" fn mesh_core_deadline(core: Option<&Member>) -> u64 {
    core.map_or(0, |core| core.0.poll_at().0)
}

/// Leaves the fleet at once, where silence would take the dead time. The host then sends what
/// mesh_core_transmit has, and closes its connections. Returns 0.
#[unsafe(no_mangle)]
pub extern "C" fn mesh_core_goodbye(core: Option<&mut Member>) -> i32 {
    code(|| {
        core.ok_or(Error::Null)?.0.say_goodbye();
        Ok(0)
    })
}
