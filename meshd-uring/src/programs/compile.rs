//! From a program's source to a package, with the compilers on this machine.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufReader, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use meshd_base::user_text::note;
use meshd_client::control::Status;

use super::backend::{self, GpuArch, Level, MAX_PACKAGE, Package, Target};
use super::protocol::{Debugging, Failure};

macro_rules! headers {
    ($($path:literal),*) => {
        [$(($path, include_str!(concat!("../../../kernels/", $path)))),*]
    };
}

/// An installed `mesh` needs no checkout to build against.
const HEADERS: &[(&str, &str)] = &headers![
    "mesh.h",
    "mesh_abi.h",
    "runtime/copy.h",
    "runtime/field.h",
    "runtime/cpu.h",
    "runtime/desk.h",
    "runtime/digest.h",
    "runtime/guards.h",
    "runtime/export.h",
    "runtime/gpu.h",
    "runtime/job.h",
    "runtime/lanes.h",
    "runtime/loop.h",
    "runtime/maths.h",
    "runtime/plan.h",
    "runtime/recorder.h",
    "runtime/share.h",
    "runtime/platform.h",
    "runtime/port.h",
    "runtime/ptx.h",
    "runtime/records.h"
];

/// For a replay under a debugger.
const BUILT_IN_SOURCES: &[(&str, &str)] = &headers![
    "beamform.cu",
    "heat.cu",
    "kmeans.cu",
    "kmeans/exact_sum.h",
    "kmeans/nearest.h",
    "kmeans/plan.h",
    "nbody.cu"
];

/// Diagnostic 177 is for unused functions, and no program uses all of mesh.h.
const NVCC_FLAGS: [&str; 4] = ["-x", "cu", "--fmad=false", "-diag-suppress=177"];

/// What GCC needs for runtime/guards.h: a call before each store, and none of its own library.
const GUARD_FLAGS: [&str; 8] = [
    "-DMESH_GUARDS",
    "-O1",
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-instrument-reads=0",
    "-fno-builtin",
    "-U_FORTIFY_SOURCE",
    "-Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset",
];

/// Where a build's debugging information says that our headers are.
pub(crate) const HEADERS_PLACE: &str = "/mesh";
/// Apart from the headers, so that a user's own `kmeans/plan.h` is never taken for ours.
const BUILT_IN_PLACE: &str = "built-in";

#[derive(Default, clap::Args)]
pub(crate) struct Flags {
    /// A GPU architecture to build for [default: PTX for sm_75, which runs on every later one]
    #[arg(long, value_name = "sm_XY", value_delimiter = ',')]
    pub arch: Vec<GpuArch>,
    /// A directory of headers
    #[arg(short = 'I', long = "include", value_name = "DIR")]
    include: Vec<PathBuf>,
    /// A macro to define
    #[arg(short = 'D', long = "define", value_name = "NAME[=VALUE]")]
    define: Vec<String>,
}

/// What to build for.
pub(crate) struct Platforms {
    /// As in `uname -m`. A member with a GPU needs a host build too, for the plan.
    pub hosts: BTreeSet<String>,
    pub cuda: bool,
    /// The compute capabilities to make machine code for, in case a driver is older than nvcc.
    pub gpus: BTreeSet<u32>,
    pub debugging: Debugging,
}

impl Platforms {
    /// Members that are absent count too, since they may return.
    pub(crate) fn of(status: &Status, debugging: Debugging) -> Self {
        let members = || status.members.iter().filter(|member| member.sms > 0);
        let with_gpus = members().filter(|member| member.backend.as_deref() == Some("cuda"));
        let gpus: BTreeSet<_> = with_gpus.map(|member| member.cc).collect();
        Self {
            hosts: members().map(|member| member.arch.clone()).collect(),
            cuda: !gpus.is_empty(),
            gpus,
            debugging,
        }
    }
}

/// What the user named as the program.
pub(crate) enum Source {
    Built(Package),
    Text(PathBuf),
    /// The source of the built-in program of this name.
    BuiltInText(String),
}

impl Source {
    pub(crate) fn find(named: &Path) -> Result<Self> {
        let name = named.to_string_lossy();
        let is_bare = named.extension().is_none() && !name.contains('/') && !named.is_file();
        if is_bare || backend::is_built_in(&name) {
            let package = Package::built_in(&name);
            backend::Program::load(&package)
                .map_err(|error| Failure::Refused(format!("{error:#}")))?;
            return Ok(Self::Built(package));
        }
        let file = File::open(named)
            .map_err(|error| anyhow!("cannot read {named:?}: {error}; check the path"))?;
        if named
            .extension()
            .is_some_and(|ending| ending.eq_ignore_ascii_case("cu") || ending == "c")
        {
            return Ok(Self::Text(named.into()));
        }
        let package = Package::read(BufReader::new(file));
        package.map(Self::Built).with_context(|| format!("cannot use {named:?}"))
    }

    pub(crate) fn name(&self) -> String {
        match self {
            Self::Built(package) => package.name.clone(),
            Self::BuiltInText(name) => name.clone(),
            Self::Text(path) => path.file_stem().unwrap_or_default().to_string_lossy().into(),
        }
    }

    /// The compilers write to standard error themselves.
    pub(crate) fn package(self, flags: &Flags, platforms: &Platforms) -> Result<Package> {
        let name = self.name();
        if let Self::Built(package) = self {
            return Ok(package);
        }
        let dir = unpack_sources()?;
        let path = match self {
            // A name that starts with a dash must not pass for an option.
            Self::Text(path) if path.to_string_lossy().starts_with(['-', '@']) => {
                Path::new(".").join(path)
            }
            Self::Text(path) => path,
            _ => dir.path().join(BUILT_IN_PLACE).join(format!("{name}.cu")),
        };

        let compile = |(index, target): (usize, Target),
                       guards: bool|
         -> Result<Option<(Target, Vec<u8>)>> {
            let (mut command, output) = (compiler(&target), dir.path().join(index.to_string()));
            // The builds for the CPU all have the same to say.
            if matches!(target, Target::Host { .. } | Target::Debug { .. }) {
                command
                    .args((index > 0).then_some("-w"))
                    .args(GUARD_FLAGS.iter().filter(|_| guards));
                command.arg(format!("-fdebug-prefix-map={}={HEADERS_PLACE}", dir.path().display()));
            }
            let includes =
                [dir.path()].into_iter().chain(flags.include.iter().map(PathBuf::as_path));
            command.args(includes.map(|dir| OsString::from_iter(["-I".as_ref(), dir.as_os_str()])));
            command.args(flags.define.iter().map(|definition| format!("-D{definition}")));
            command.arg("-o").arg(&output).arg(&path).arg("-lm").stdin(Stdio::null());
            command.stdout(std::io::stderr());
            // An nvcc that does not know a GPU is older than its driver, which then takes the PTX.
            let is_optional = guards || matches!(target, Target::Cubin(_));
            if is_optional {
                command.stdout(Stdio::null()).stderr(Stdio::null());
            }
            let status = command.status().map_err(|error| missing(&target, &command, &error))?;
            if is_optional && !status.success() {
                return Ok(None);
            }
            ensure!(
                status.success(),
                "{path:?} does not compile; see the compiler's message above"
            );
            Ok(Some((target, fs::read(output)?)))
        };
        // The first alone, so that an error in the source is shown once.
        let mut targets = targets(flags, platforms).into_iter().enumerate();
        let mut builds = Vec::from_iter(compile(
            targets.next().context("there is nothing to build for")?,
            false,
        )?);
        for build in meshd_base::threads::each(targets, |target| compile(target, false)) {
            builds.extend(build?);
        }
        let hosts = builds.iter_mut().filter(|(target, _)| matches!(target, Target::Host { .. }));
        for build in hosts.filter(|_| platforms.debugging.checks) {
            match compile((0, build.0.clone()), true)? {
                Some(guarded) => *build = guarded,
                None => note(&format!(
                    "{name} has no guards, which need GCC; name it in {}",
                    compiler_name(&build.0).0
                )),
            }
        }
        let bytes: usize = builds.iter().map(|(_, bytes)| bytes.len()).sum();
        ensure!(
            bytes <= MAX_PACKAGE,
            "{path:?} builds to over {} MiB (MAX_PACKAGE); make its tables an --input",
            MAX_PACKAGE >> 20
        );
        Ok(Package { name, builds })
    }
}

/// A directory with the headers and the built-in programs.
pub(crate) fn unpack_sources() -> Result<tempfile::TempDir> {
    let dir = tempfile::tempdir().context("cannot make a directory to build in; set TMPDIR")?;
    for (name, text) in HEADERS {
        write_below(dir.path(), name, text)?;
    }
    for (name, text) in BUILT_IN_SOURCES {
        write_below(&dir.path().join(BUILT_IN_PLACE), name, text)?;
    }
    Ok(dir)
}

fn write_below(dir: &Path, name: &str, text: &str) -> std::io::Result<()> {
    let path = dir.join(name);
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, text)
}

fn targets(flags: &Flags, platforms: &Platforms) -> Vec<Target> {
    let mut targets = Vec::new();
    for arch in &platforms.hosts {
        let wide: &[_] = if arch == "x86_64" && !platforms.debugging.checks {
            &[Level::Avx2, Level::Avx512]
        } else {
            &[]
        };
        let levels = [Level::Baseline].iter().chain(wide);
        targets.extend(levels.map(|&level| Target::Host { arch: arch.clone(), level }));
    }
    if platforms.debugging.records {
        targets.push(Target::Debug { arch: std::env::consts::ARCH.into() });
    }
    if platforms.cuda {
        let usual = flags.arch.is_empty().then_some(GpuArch::OLDEST);
        let ptx = || flags.arch.iter().copied().chain(usual);
        targets.extend(ptx().map(Target::Ptx));
        let cubin = |&cc: &u32| ptx().filter_map(|arch| arch.for_gpu(cc)).max();
        targets.extend(platforms.gpus.iter().filter_map(cubin).map(Target::Cubin));
    }
    targets
}

/// The variable that names a target's compiler, and the usual one.
fn compiler_name(target: &Target) -> (String, String) {
    match target {
        Target::Debug { .. } => ("CC".into(), "cc".into()),
        Target::Host { arch, .. } if arch == std::env::consts::ARCH => ("CC".into(), "cc".into()),
        Target::Host { arch, .. } => (format!("CC_{arch}"), format!("{arch}-linux-gnu-gcc")),
        Target::Ptx(_) | Target::Cubin(_) => ("NVCC".into(), "nvcc".into()),
    }
}

fn compiler(target: &Target) -> Command {
    let (variable, usual) = compiler_name(target);
    // As in make, it may have words of its own: `ccache gcc`.
    let named = std::env::var(variable).unwrap_or_default();
    let mut words = named.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or(&usual));
    command.args(words);
    // A fused multiply-add rounds once, so members that had one would disagree.
    match target {
        Target::Host { .. } | Target::Debug { .. } => {
            command.args([
                "-xc",
                "-std=gnu11",
                "-O3",
                "-g",
                "-ffp-contract=off",
                "-fno-math-errno",
            ]);
            // As on x86. On Arm `char` would be unsigned.
            command.arg("-fsigned-char");
            command.args([
                "-shared",
                "-fPIC",
                "-Wl,-z,defs",
                "-Werror=implicit-function-declaration",
            ]);
            command.args(match target {
                Target::Host { level: Level::Avx2, .. } => Some("-mavx2"),
                Target::Host { level: Level::Avx512, .. } => Some("-mavx512f"),
                Target::Debug { .. } => Some("-O0"),
                _ => None,
            })
        }
        Target::Ptx(arch) => {
            command.args(NVCC_FLAGS).args(["-ptx", &format!("-arch=compute_{arch}")])
        }
        Target::Cubin(arch) => {
            command.args(NVCC_FLAGS).args(["-cubin", &format!("-arch=sm_{arch}")])
        }
    };
    command
}

fn missing(target: &Target, command: &Command, error: &std::io::Error) -> anyhow::Error {
    let (purpose, variable) = match target {
        Target::Host { arch, .. } | Target::Debug { arch } => {
            (arch.as_str(), compiler_name(target).0)
        }
        Target::Ptx(_) | Target::Cubin(_) => ("CUDA", compiler_name(target).0),
    };
    if error.kind() == ErrorKind::WouldBlock {
        return anyhow!("cannot start the compiler: {error}; raise `ulimit -u`");
    }
    let cause =
        if error.kind() == ErrorKind::NotFound { "not found".into() } else { error.to_string() };
    anyhow!(
        "cannot run {:?}, the compiler for {purpose}: {cause}; install it, name another in {variable}, \
         or use `mesh program build` on a machine that has it",
        command.get_program()
    )
}

pub(crate) fn has_cuda_compiler() -> bool {
    let mut version = compiler(&Target::Ptx(GpuArch::OLDEST));
    version.arg("--version").output().is_ok()
}
