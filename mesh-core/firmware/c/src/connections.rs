//! Bytes in and out, and the beginnings and ends of connections.

#![allow(unsafe_code)]

use core::ffi::c_void;

use mesh_core::Instant;
use mesh_endpoint::{Connection, MIN_ROOM};

use crate::error::{Error, code, ensure};
use crate::member::Member;
use crate::region::Region;

/// The least room that mesh_core_transmit takes.
pub const MESH_CORE_MIN_ROOM: usize = 1044;
const _: () = assert!(MESH_CORE_MIN_ROOM == MIN_ROOM);

fn find(core: Option<&mut Member>, number: i32) -> Result<(&mut Member, Connection), Error> {
    let core = core.ok_or(Error::Null)?;
    let index = usize::try_from(number).map_err(|_| Error::Connection)?;
    ensure(index < core.0.core().config().roster_size, Error::Connection)?;
    Ok((core, Connection(index)))
}

/// Takes a connection to this member's address, and returns its number. If it fails, the host closes
/// the connection. A host that cannot listen still links, with every peer that can.
#[unsafe(no_mangle)]
pub extern "C" fn mesh_core_accept(core: Option<&mut Member>, now: u64) -> i32 {
    code(|| Ok(core.ok_or(Error::Null)?.0.accept(Instant(now)).ok_or(Error::Busy)?.0))
}

/// Takes the next bytes from a connection, however they are cut. Returns 0.
///
/// # Safety
///
/// `bytes` is good for `len` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mesh_core_receive(
    core: Option<&mut Member>,
    now: u64,
    connection: i32,
    bytes: *const c_void,
    len: usize,
) -> i32 {
    code(|| {
        let (core, connection) = find(core, connection)?;
        // SAFETY: the caller vouches for the bytes, which are only read, and only in this call.
        core.0.receive(Instant(now), connection, unsafe { Region::new(bytes, len) }?.as_ref());
        Ok(0)
    })
}

/// Writes the next bytes for a connection to `out`, and returns how many. They count as sent. The
/// host calls it until it returns 0, whenever the connection is made and can take that much.
///
/// # Safety
///
/// `out` is good for `room` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mesh_core_transmit(
    core: Option<&mut Member>,
    now: u64,
    connection: i32,
    out: *mut c_void,
    room: usize,
) -> i32 {
    code(|| {
        let (core, connection) = find(core, connection)?;
        ensure(room >= MIN_ROOM, Error::Room)?;
        // SAFETY: the caller vouches for the bytes, which are used only in this call.
        let mut out = unsafe { Region::new(out, room.min(i32::MAX as usize)) }?;
        Ok(core.0.transmit(Instant(now), connection, out.as_mut()))
    })
}

/// A connection broke, was closed by the other end, or could not be made. MESH_CORE_KIND_CLOSE
/// follows. `refused` says that a dial found the port closed: the peer is then given up at once, and
/// not at the dead time. Returns 0.
#[unsafe(no_mangle)]
pub extern "C" fn mesh_core_ended(
    core: Option<&mut Member>,
    now: u64,
    connection: i32,
    refused: bool,
) -> i32 {
    code(|| {
        let (core, connection) = find(core, connection)?;
        if refused {
            core.0.refused(Instant(now), connection);
        } else {
            core.0.ended(Instant(now), connection);
        }
        Ok(0)
    })
}
