//! What `libpmix` asks of its host. It calls on a thread of its own, so each call is only posted.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::library::{
    ERR_NOT_SUPPORTED, Info, OPERATION_SUCCEEDED, Proc, RANK_VALID, SUCCESS, Server,
};
use crate::jobs::protocol::Asker;
use crate::supervise::inbox::Post;

pub(super) enum Upcall {
    Ready(Arc<Server>),
    Failed(String),
    Connected(u32),
    Finalized(u32),
    Abort { rank: u32, code: i32 },
    Fence { ranks: Option<Vec<u32>>, timeout: Option<Duration>, data: Vec<u8>, reply: Reply },
    Fetch { rank: u32, timeout: Option<Duration>, reply: Reply },
    Fetched { asker: Asker, status: i32, data: Vec<u8> },
}

pub(super) static POST: OnceLock<Post<Upcall>> = OnceLock::new();

pub(super) fn post(upcall: Upcall) {
    POST.get().expect("it is set before the library starts").send(upcall);
}

type Opaque = *mut c_void;
type OnRelease = unsafe extern "C" fn(Opaque);
type OnData = unsafe extern "C" fn(c_int, *const u8, usize, Opaque, OnRelease, Opaque);
pub(super) type OnFetched = unsafe extern "C" fn(c_int, *const u8, usize, Opaque);

/// The library's way to be answered.
pub(super) struct Reply(OnData, Opaque);

// SAFETY: the library takes an answer on any thread, and moves it to its own.
unsafe impl Send for Reply {}

impl Reply {
    pub(super) fn give(self, status: i32, data: Vec<u8>) {
        unsafe extern "C" fn release(data: Opaque) {
            // SAFETY: it is the box below, and the library releases it once.
            drop(unsafe { Box::from_raw(data.cast::<Vec<u8>>()) });
        }
        let (len, bytes) = (data.len(), data.first().map_or(std::ptr::null(), |_| data.as_ptr()));
        // SAFETY: it is called once, and the bytes stay until they are released.
        unsafe {
            (self.0)(status, bytes, len, self.1, release, Box::into_raw(Box::new(data)).cast())
        }
    }
}

/// `pmix_server_module_t`, which grows at its end. The library refuses what has no function.
#[repr(C)]
pub(super) struct Module {
    connected: extern "C" fn(&Proc, Opaque, Opaque, Opaque) -> c_int,
    finalized: extern "C" fn(&Proc, Opaque, Opaque, Opaque) -> c_int,
    abort:
        extern "C" fn(&Proc, Opaque, c_int, *const c_char, Opaque, usize, Opaque, Opaque) -> c_int,
    fence: unsafe extern "C" fn(
        *const Proc,
        usize,
        *const Info,
        usize,
        *const u8,
        usize,
        OnData,
        Opaque,
    ) -> c_int,
    fetch: unsafe extern "C" fn(&Proc, *const Info, usize, OnData, Opaque) -> c_int,
    publish: unsafe extern "C" fn(&Proc, *const Info, usize, Opaque, Opaque) -> c_int,
    others: [usize; 58],
}

pub(super) static MODULE: Module =
    Module { connected, finalized, abort, fence, fetch, publish, others: [0; _] };

/// # Safety
/// `items` is null, or points to `len` of them.
unsafe fn list<'a, T>(items: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if items.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(items, len) } }
}

fn timeout(infos: &[Info]) -> Option<Duration> {
    let seconds = infos.iter().find_map(|info| info.int("pmix.timeout"))?;
    seconds.try_into().ok().filter(|&seconds| seconds > 0).map(Duration::from_secs)
}

extern "C" fn connected(proc: &Proc, _: Opaque, _: Opaque, _: Opaque) -> c_int {
    post(Upcall::Connected(proc.rank));
    OPERATION_SUCCEEDED
}

extern "C" fn finalized(proc: &Proc, _: Opaque, _: Opaque, _: Opaque) -> c_int {
    post(Upcall::Finalized(proc.rank));
    OPERATION_SUCCEEDED
}

/// It is never answered. The rank waits to be killed with the others, which so see nobody vanish.
extern "C" fn abort(
    proc: &Proc,
    _: Opaque,
    code: c_int,
    _: *const c_char,
    _: Opaque,
    _: usize,
    _: Opaque,
    _: Opaque,
) -> c_int {
    post(Upcall::Abort { rank: proc.rank, code });
    SUCCESS
}

unsafe extern "C" fn fence(
    procs: *const Proc,
    proc_count: usize,
    infos: *const Info,
    info_count: usize,
    data: *const u8,
    len: usize,
    on_data: OnData,
    token: Opaque,
) -> c_int {
    // SAFETY: the library gives each list with its length.
    let (procs, infos, data) =
        unsafe { (list(procs, proc_count), list(infos, info_count), list(data, len)) };
    let ranks =
        procs.iter().map(|proc| Some(proc.rank).filter(|&rank| rank < RANK_VALID)).collect();
    post(Upcall::Fence {
        ranks,
        timeout: timeout(infos),
        data: data.into(),
        reply: Reply(on_data, token),
    });
    SUCCESS
}

unsafe extern "C" fn fetch(
    proc: &Proc,
    infos: *const Info,
    info_count: usize,
    on_data: OnData,
    token: Opaque,
) -> c_int {
    // SAFETY: as above.
    let timeout = timeout(unsafe { list(infos, info_count) });
    post(Upcall::Fetch { rank: proc.rank, timeout, reply: Reply(on_data, token) });
    SUCCESS
}

/// Open MPI tells only one rank of each side that a connection was refused, and the rest would wait.
unsafe extern "C" fn publish(
    proc: &Proc,
    infos: *const Info,
    info_count: usize,
    _: Opaque,
    _: Opaque,
) -> c_int {
    let is_to_connect =
        |info: &Info| info.key().ends_with(b":accept") || info.key().ends_with(b":connect");
    // SAFETY: as above.
    if unsafe { list(infos, info_count) }.iter().any(is_to_connect) {
        post(Upcall::Failed(format!(
            "rank {} called MPI_Comm_accept or MPI_Comm_connect, which mesh does not serve for Open MPI; \
             use MPI_Intercomm_create, or MPICH",
            proc.rank
        )));
    }
    ERR_NOT_SUPPORTED
}

/// # Safety
/// `asker` is a box of one, and `data` is null or has `len` bytes.
pub(super) unsafe extern "C" fn fetched(status: c_int, data: *const u8, len: usize, asker: Opaque) {
    // SAFETY: the caller's promise.
    let (asker, data) = unsafe { (*Box::from_raw(asker.cast()), list(data, len).into()) };
    post(Upcall::Fetched { asker, status, data });
}
