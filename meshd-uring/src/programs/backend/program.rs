//! A program's code, ready to call: built in by `build.rs` and `cargo xtask ptx`, or from a package.

#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ffi::c_void;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, anyhow};
use libloading::Library;
use rustix::fs::{MemfdFlags, memfd_create};

#[cfg(target_arch = "x86_64")]
use super::package::Level;
use super::package::{GpuArch, Package, Target};
use super::records::Event;
use meshd_base::user_text::excerpt;

use super::planner::Planner;

/// `mesh_cpu_program` in kernels/runtime/export.h. A `job` is a [`CpuJob`](super::cpu::CpuJob).
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct CpuCode {
    pub plan: unsafe extern "C" fn(planner: *mut Planner),
    /// `None` in a CUDA-only program.
    pub run: Option<unsafe extern "C" fn(job: *const c_void, thread: u32, threads: u32)>,
}

/// `mesh_cpu_extension` there.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Extension {
    pub has_guards: usize,
    pub has_field: usize,
    /// `None` in a CUDA-only program.
    pub replay: Option<unsafe extern "C" fn(job: *const c_void, event: &Event) -> u64>,
}

pub(super) struct BuiltIn {
    pub name: &'static str,
    /// The builds that this processor can run, the fastest last. All compute the same bits.
    pub cpu_builds: fn() -> Vec<CpuCode>,
    pub extension: fn() -> Extension,
    pub ptx: &'static str,
}

macro_rules! export {
    ($type:ty, $program:literal, $level:literal) => {{
        unsafe extern "C" {
            #[link_name = concat!("mesh_", $program, "_", $level)]
            safe static EXPORT: $type;
        }
        EXPORT
    }};
}

macro_rules! program {
    ($name:literal) => {
        program!($name, Avx2: "avx2", Avx512: "avx512")
    };
    ($name:literal, $($level:ident: $suffix:literal),*) => {
        BuiltIn {
            name: $name,
            cpu_builds: || {
                let builds = [
                    Some(export!(CpuCode, $name, "baseline")),
                    $(
                        #[cfg(target_arch = "x86_64")]
                        Level::$level.runs_here().then(|| export!(CpuCode, $name, $suffix)),
                    )*
                ];
                builds.into_iter().flatten().collect()
            },
            extension: || export!(Extension, $name, "baseline_extension"),
            ptx: include_str!(concat!("../../../../ptx/", $name, ".ptx")),
        }
    };
}

/// The programs that people can name.
pub(super) static BUILT_IN: [BuiltIn; 4] =
    [program!("kmeans"), program!("nbody"), program!("beamform"), program!("heat")];

/// For checking a backend.
#[cfg(any(test, feature = "cuda"))]
pub(super) static ROLL_CALL: BuiltIn = program!("roll_call",);

/// For `mesh bench rounds`.
pub(super) static STOPWATCH: BuiltIn = program!("stopwatch",);

pub(crate) struct Program {
    pub(super) name: String,
    pub(super) cpu: CpuCode,
    /// `None` in a build of the first release.
    pub(super) extension: Option<Extension>,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(super) ptx: Vec<(GpuArch, Cow<'static, str>)>,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(super) cubins: Vec<(GpuArch, Vec<u8>)>,
    /// The loader knows a library by its path, so the descriptor's number stays taken as long.
    _library: Option<(Library, File)>,
}

impl From<&BuiltIn> for Program {
    fn from(built_in: &BuiltIn) -> Self {
        Self {
            name: built_in.name.into(),
            cpu: (built_in.cpu_builds)().pop().expect("the baseline runs everywhere"),
            extension: Some((built_in.extension)()),
            ptx: vec![(GpuArch::OLDEST, built_in.ptx.into())],
            cubins: Vec::new(),
            _library: None,
        }
    }
}

impl Program {
    pub(crate) fn is_cuda_only(&self) -> bool {
        self.cpu.run.is_none()
    }

    pub(crate) fn is_of_first_release(&self) -> bool {
        self.extension.is_none()
    }

    /// This runs the user's code, so a package that is not built in is loaded in a runner only.
    pub(crate) fn load(package: &Package) -> Result<Self> {
        let Package { name, builds } = package;
        if package.is_built_in() {
            let found = BUILT_IN.iter().find(|program| program.name == name);
            return found.map(Self::from).with_context(|| {
                let names = BUILT_IN.each_ref().map(|program| program.name).join(", ");
                format!(
                    "there is no program {}: choose from {names}, or give a file",
                    excerpt(name)
                )
            });
        }
        let (mut ptx, mut cubins) = (Vec::new(), Vec::new());
        let here = std::env::consts::ARCH;
        for (target, bytes) in builds {
            match target {
                Target::Host { .. } | Target::Debug { .. } => {}
                Target::Cubin(arch) => cubins.push((*arch, bytes.clone())),
                Target::Ptx(arch) => ptx.push((*arch, String::from_utf8(bytes.clone())?.into())),
            }
        }
        let bytes = package.host_build().with_context(|| {
            format!("{name} has no build for {here}: build it with --host-arch {here}")
        })?;

        // A file in memory, since /dev/shm and /tmp are often mounted noexec.
        let mut file = File::from(memfd_create("mesh-program", MemfdFlags::CLOEXEC)?);
        file.write_all(bytes)?;
        let unloadable = |error: libloading::Error| {
            let cause = format!("{:#}", anyhow!(error));
            let remedy = if cause.contains("GLIBC_") {
                "build it on a machine whose C library is no newer than this member's"
            } else {
                "build it again"
            };
            anyhow!("cannot load {name}: {cause}; {remedy}")
        };
        // A debugger opens this path too, and `self` would be the debugger.
        let pid = std::fs::read_link("/proc/self")?;
        let path = format!("/proc/{}/fd/{}", pid.display(), file.as_raw_fd());
        // SAFETY: the fleet runs its user's code, and mesh.h gives this symbol this type.
        let (cpu, library) = unsafe {
            let library = Library::new(path).map_err(unloadable)?;
            (**library.get::<*const CpuCode>("mesh_program").map_err(unloadable)?, library)
        };
        // SAFETY: and this one that type.
        let extension = unsafe {
            library.get::<*const Extension>("mesh_program_extension").ok().map(|it| **it)
        };
        Ok(Self {
            name: name.clone(),
            cpu,
            extension,
            ptx,
            cubins,
            _library: Some((library, file)),
        })
    }
}
