//! Calls into `libpmix`, with the layouts of `pmix_common.h`. They hold from PMIx 4 on.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::net::SocketAddr;
use std::ptr;

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use nix::libc::{gid_t, uid_t};

use super::description::{Description, Fact, Value};
use super::upcalls::{self, Module};
use crate::jobs::protocol::Asker;

pub(super) const SUCCESS: c_int = 0;
pub(crate) const ERR_TIMEOUT: c_int = -24;
pub(crate) const ERR_NOT_FOUND: c_int = -46;
pub(super) const ERR_NOT_SUPPORTED: c_int = -47;
/// It is done already, and no callback follows.
pub(super) const OPERATION_SUCCEEDED: c_int = -157;
/// Ranks from here up have special meanings, such as the wildcard.
pub(super) const RANK_VALID: u32 = u32::MAX - 50;

const BOOL: u16 = 1;
const STRING: u16 = 3;
const INT: u16 = 6;
const UINT16: u16 = 13;
const UINT32: u16 = 14;
const INFO: u16 = 24;
const DATA_ARRAY: u16 = 39;
const PROC_RANK: u16 = 40;

#[repr(C)]
pub(super) struct Proc {
    name: [u8; 256],
    pub rank: u32,
}

#[repr(C)]
pub(super) struct Info {
    key: [u8; 512],
    flags: u32,
    value: Tagged,
}

#[repr(C)]
struct Tagged {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    int: c_int,
    u16: u16,
    u32: u32,
    text: *const c_char,
    list: *const Array,
    largest: [usize; 3],
}

#[repr(C)]
struct Array {
    kind: u16,
    len: usize,
    items: *const Info,
}

fn padded<const LEN: usize>(text: &str) -> [u8; LEN] {
    let mut bytes = [0; LEN];
    bytes[..LEN - 1].iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte);
    bytes
}

impl Info {
    pub(super) fn key(&self) -> &[u8] {
        self.key.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    pub(super) fn int(&self, key: &str) -> Option<c_int> {
        if self.key() != key.as_bytes() || !matches!(self.value.kind, INT | UINT32) {
            return None;
        }
        // SAFETY: the kind says which field is there, and either is four bytes.
        Some(unsafe { self.value.data.int })
    }
}

/// They point into `facts`, and into lists that are never freed: an agent does this once.
fn infos(facts: &[Fact]) -> Vec<Info> {
    let info = |(key, value): &Fact| {
        let mut data = Data { largest: [0; 3] };
        let (kind, ()) = match value {
            Value::Flag(flag) => (BOOL, data.flag = *flag),
            Value::Text(text) => (STRING, data.text = text.as_ptr()),
            Value::U16(number) => (UINT16, data.u16 = *number),
            Value::U32(number) => (UINT32, data.u32 = *number),
            Value::Rank(rank) => (PROC_RANK, data.u32 = *rank),
            Value::List(facts) => {
                let list =
                    Array { kind: INFO, len: facts.len(), items: infos(facts).leak().as_ptr() };
                (DATA_ARRAY, data.list = Box::leak(Box::new(list)))
            }
        };
        Info { key: padded(key), flags: 0, value: Tagged { kind, data } }
    };
    facts.iter().map(info).collect()
}

/// The library takes these only from the environment.
pub(super) const SETTINGS: [(&str, &str); 3] = [
    // As the ranks were told. Its other stores leave files in shared memory.
    ("PMIX_MCA_gds", "hash"),
    // It would load drivers for displays and GPUs, to describe hardware that nobody asks about.
    ("HWLOC_PLUGINS_PATH", "/dev/null"),
    ("HWLOC_COMPONENTS", "no_os,stop"),
];

type Nothing = *const c_void;
type Init = unsafe extern "C" fn(*const Module, *const Info, usize) -> c_int;
type RegisterJob =
    unsafe extern "C" fn(*const u8, c_int, *const Info, usize, Nothing, Nothing) -> c_int;
type RegisterRank =
    unsafe extern "C" fn(*const Proc, uid_t, gid_t, Nothing, Nothing, Nothing) -> c_int;
type SetupFork = unsafe extern "C" fn(*const Proc, *mut *const *const c_char) -> c_int;
type Request = unsafe extern "C" fn(*const Proc, upcalls::OnFetched, *mut c_void) -> c_int;

pub(super) struct Server {
    name: String,
    request: Request,
    pub address: SocketAddr,
}

fn check(action: &str, status: c_int) -> Result<()> {
    ensure!(
        matches!(status, SUCCESS | OPERATION_SUCCEEDED),
        "libpmix cannot {action} (error {status}); name another with -x MESH_PMIX=FILE"
    );
    Ok(())
}

pub(super) fn version(file: &OsStr) -> Result<String> {
    // SAFETY: its initialisers ask nothing of us, and the function returns a constant string.
    unsafe {
        let library = Library::new(file).ok().with_context(|| {
            format!("{file:?} cannot be loaded, so Open MPI cannot run here; install libpmix2")
        })?;
        let version = library.get::<unsafe extern "C" fn() -> *const c_char>("PMIx_Get_version")?;
        Ok(CStr::from_ptr(version())
            .to_string_lossy()
            .split(" (")
            .next()
            .unwrap_or_default()
            .into())
    }
}

impl Server {
    /// It lasts as long as the process.
    pub(super) fn start(file: &OsStr, description: &Description) -> Result<Self> {
        // SAFETY: its initialisers ask nothing of us. Its plugins look for its symbols globally.
        let library = unsafe { Library::open(Some(file), RTLD_NOW | RTLD_GLOBAL) };
        let library = Box::leak(Box::new(library.ok().with_context(|| {
            format!(
                "a rank speaks PMIx, and {file:?} cannot be loaded; install libpmix2, or name \
                 your MPI's own with -x MESH_PMIX=FILE"
            )
        })?));
        let Description { name, server, job, local_ranks } = description;
        let (server, job, none) = (infos(server), infos(job), ptr::null());
        let (user, group) =
            (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let proc = |rank| Proc { name: padded(name), rank };
        let mut variables = ptr::null();
        // SAFETY: the types are those of pmix_server.h. With no callback each call is done when it
        // returns, and has copied what it was given.
        unsafe {
            let init = library.get::<Init>("PMIx_server_init")?;
            check("start", init(&upcalls::MODULE, server.as_ptr(), server.len()))?;
            let register = library.get::<RegisterJob>("PMIx_server_register_nspace")?;
            let (name, count) = (padded::<256>(name), local_ranks.len().try_into()?);
            check(
                "take the job",
                register(name.as_ptr(), count, job.as_ptr(), job.len(), none, none),
            )?;
            let register = library.get::<RegisterRank>("PMIx_server_register_client")?;
            for &rank in local_ranks {
                check("take a rank", register(&proc(rank), user, group, none, none, none))?;
            }
            let setup = library.get::<SetupFork>("PMIx_server_setup_fork")?;
            check("describe itself", setup(&proc(local_ranks[0]), &mut variables))?;
        }
        // SAFETY: it has made a list of strings that a null ends, which we never free.
        let variables = (0..).map_while(|index| unsafe {
            let variable = *variables.as_ref().map(|_| variables.add(index))?;
            (!variable.is_null()).then(|| CStr::from_ptr(variable))
        });
        let mut uris =
            variables.filter_map(|it| it.to_str().ok()?.strip_prefix("PMIX_SERVER_URI4"));
        let address = uris.find_map(|uri| uri.split_once("://")?.1.parse().ok());
        let address =
            address.context("libpmix is older than 4; name another with -x MESH_PMIX=FILE")?;
        // SAFETY: as above.
        let request = *unsafe { library.get("PMIx_server_dmodex_request") }?;
        Ok(Self { name: name.clone(), request, address })
    }

    /// The data comes as an upcall, once the rank has committed it.
    pub(super) fn fetch(&self, asker: Asker, rank: u32) {
        let (proc, asker) =
            (Proc { name: padded(&self.name), rank }, Box::into_raw(Box::new(asker)).cast());
        // SAFETY: it copies the name. The box is freed by the one call of `fetched`.
        unsafe {
            let status = (self.request)(&proc, upcalls::fetched, asker);
            if status != SUCCESS {
                upcalls::fetched(status, ptr::null(), 0, asker);
            }
        }
    }
}
