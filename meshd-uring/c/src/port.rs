//! Ports.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{self, NonNull};
use std::time::Duration;

use meshd_client::Error;
use meshd_client::port::{self, End, Shape};

use crate::error::{Code, report, required};

/// One end of a port.
pub struct Port {
    port: port::Port,
    record: Option<Record>,
    counts: Option<Counts>,
}

/// What a record carries beside its bytes. It lasts until the next read.
#[repr(C)]
pub struct Record {
    /// How many were offered to the port before it. A gap counts the records that were lost there.
    pub sequence: u64,
    /// The round that its writer gave it.
    pub round: u64,
}

/// What has become of a port's records. It lasts until they are asked for again.
#[repr(C)]
pub struct Counts {
    /// All that the writer had.
    pub offered: u64,
    /// Those that found the port full, and were dropped.
    pub overruns: u64,
    /// Those of a program that was evicted or stopped before they were stable.
    pub voided: u64,
    /// Those that are in the port.
    pub unread: u64,
}

/// # Safety
/// The strings are C strings or null.
unsafe fn reach(
    [dir, name]: [*const c_char; 2],
    end: u32,
    shape: Option<Shape>,
    place: Option<&mut *mut Port>,
) -> Result<(), Error> {
    let place = required(place)?;
    *place = ptr::null_mut();
    let name = required(Some(name).filter(|name| !name.is_null()))?;
    // SAFETY: the caller vouches for both.
    let (dir, name) =
        unsafe { (crate::dir_or_default(dir), CStr::from_ptr(name).to_string_lossy()) };
    let end = *[End::Writer, End::Reader, End::ProvisionalReader].get(end as usize).ok_or(
        Error::Misuse(
            "there is no such end; use MESHD_WRITER, MESHD_READER or MESHD_PROVISIONAL_READER",
        ),
    )?;
    let port = match shape {
        Some(shape) => port::Port::create(dir, &name, end, shape),
        None => port::Port::open(dir, &name, end),
    }?;
    *place = Box::into_raw(Box::new(Port { port, record: None, counts: None }));
    Ok(())
}

/// Takes the other end of a port that a program or a process has made, and sets *port, to NULL on
/// failure. dir may be NULL, as in a spec.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_port_open(
    dir: *const c_char,
    name: *const c_char,
    end: u32,
    port: Option<&mut *mut Port>,
) -> Code {
    // SAFETY: the header asks for strings.
    report(|| unsafe { reach([dir, name], end, None, port) })
}

/// The same for a new port, which closes with this end. It holds at least that many records, or
/// with 0 the usual number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_port_create(
    dir: *const c_char,
    name: *const c_char,
    end: u32,
    record_len: usize,
    slots: usize,
    port: Option<&mut *mut Port>,
) -> Code {
    let usual = Shape::new(record_len);
    let shape = if slots == 0 { usual } else { usual.with_slots(slots) };
    // SAFETY: the header asks for strings.
    report(|| unsafe { reach([dir, name], end, Some(shape), port) })
}

/// Gives the end up, and frees the port, which may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_port_close(port: Option<Box<Port>>) {
    drop(port);
}

/// The bytes in each of its records.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_port_record_len(port: &Port) -> usize {
    port.port.shape().record_len
}

/// As they stand now.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_port_counts(port: &mut Port) -> *const Counts {
    let port::Counts { offered, overruns, voided, unread, .. } = port.port.counts();
    port.counts.insert(Counts { offered, overruns, voided, unread })
}

/// Adds a record, with no system call. If the port is full, it counts an overrun instead. Unless kept
/// is NULL, *kept says which.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_port_write(
    port: Option<&mut Port>,
    round: u64,
    bytes: *const c_void,
    len: usize,
    kept: Option<&mut bool>,
) -> Code {
    report(|| {
        // SAFETY: the header asks for that many bytes.
        let bytes = unsafe {
            std::slice::from_raw_parts(
                required(NonNull::new(bytes.cast_mut()))?.as_ptr().cast(),
                len,
            )
        };
        let was_kept = required(port)?.port.write(round, bytes)?;
        kept.into_iter().for_each(|kept| *kept = was_kept);
        Ok(())
    })
}

/// Takes the oldest record, with no system call. It sets *record, to NULL if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_port_read(
    port: Option<&mut Port>,
    bytes: *mut c_void,
    len: usize,
    record: Option<&mut *const Record>,
) -> Code {
    report(|| {
        let (port, place) = (required(port)?, required(record)?);
        *place = ptr::null();
        // SAFETY: the header asks for that many bytes.
        let into = unsafe {
            std::slice::from_raw_parts_mut(required(NonNull::new(bytes))?.as_ptr().cast(), len)
        };
        if let Some(port::Record { sequence, round, .. }) = port.port.read(into)? {
            *place = port.record.insert(Record { sequence, round });
        }
        Ok(())
    })
}

/// Waits for a record or, at the writer's end, for room. A negative time has no bound. It is
/// MESHD_CLOSED once the port's maker is done and no record is left.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_port_wait(port: Option<&mut Port>, nanoseconds: i64) -> Code {
    report(|| required(port)?.port.wait(nanoseconds.try_into().ok().map(Duration::from_nanos)))
}
