//! `cargo xtask ptx`: compiles kernels/*.cu into ptx/.
//!
//! The compilers are NVIDIA's own wheels at fixed versions, never a toolkit that happens to be
//! installed: only the same compiler gives the same bytes, which `--check` relies on.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::nvrtc::Nvrtc;
use crate::{abi, records, root};

/// An old compiler, because a driver refuses PTX newer than itself. This one writes ISA 8.0.
const NVRTC: &str = "nvidia-cuda-nvrtc-cu12==12.0.140";
/// A new assembler, because it has to know the newest GPUs.
const PTXAS: &str = "nvidia-cuda-nvcc==13.0.88";

const ARCHITECTURES: &[u32] = &[75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121];

pub(crate) fn run(check: bool) -> Result<()> {
    let settle = |path: &Path, text: &str| -> Result<()> {
        if fs::read_to_string(path).is_ok_and(|committed| committed == text) {
            return Ok(());
        }
        ensure!(!check, "{} is stale: run `cargo xtask ptx`", path.display());
        fs::write(path, text).with_context(|| format!("cannot write {path:?}"))
    };
    settle(&root().join(abi::PATH), &abi::header())?;
    settle(&root().join(records::C_PATH), &records::c())?;
    settle(&root().join(records::RUST_PATH), &records::rust())?;

    let nvrtc = Nvrtc::load(&install(NVRTC)?.join("nvidia/cuda_nvrtc/lib"))?;
    let ptxas = install(PTXAS)?.join("nvidia/cu13/bin/ptxas");
    let programs = stems("kernels", "cu")?;
    for program in &programs {
        let path = root().join(format!("ptx/{program}.ptx"));
        settle(&path, &compile(&nvrtc, program)?)?;
        for &architecture in ARCHITECTURES {
            assemble(&ptxas, &path, architecture)?;
        }
        println!("ptx/{program}.ptx is current, and assembles for sm_{ARCHITECTURES:?}");
    }
    for stem in stems("ptx", "ptx")? {
        ensure!(programs.contains(&stem), "ptx/{stem}.ptx has no source: remove it");
    }
    Ok(())
}

/// The sorted names, less the extension, of a top-level directory's files of one kind.
fn stems(directory: &str, extension: &str) -> Result<Vec<String>> {
    let mut stems = Vec::new();
    for entry in fs::read_dir(root().join(directory))? {
        let name = entry?.file_name();
        let name = name.to_string_lossy();
        stems.extend(name.strip_suffix(&format!(".{extension}")).map(String::from));
    }
    stems.sort();
    Ok(stems)
}

fn compile(nvrtc: &Nvrtc, program: &str) -> Result<String> {
    let kernels = root().join("kernels");
    let name = format!("{program}.cu");
    let source = fs::read_to_string(kernels.join(&name))?;
    let include = format!("--include-path={}", kernels.display());
    // Diagnostic 177 is for unused functions, and no program uses all of mesh.h.
    let options =
        ["--gpu-architecture=compute_75", "--fmad=false", "--diag-suppress=177", &include];
    let ptx = nvrtc.compile(&name, &source, &options)?;
    let loose = ptx.lines().find(|line| may_differ_from_cpu(line));
    ensure!(loose.is_none(), "{name} may round unlike the CPU backend: {}", loose.unwrap_or(""));
    Ok(ptx)
}

/// The driver is free to fuse floating-point arithmetic that names no rounding mode.
fn may_differ_from_cpu(line: &str) -> bool {
    let Some(instruction) = line.split_whitespace().find(|word| !word.starts_with('@')) else {
        return false;
    };
    let parts: Vec<_> = instruction.split('.').collect();
    matches!(parts[..], ["add" | "sub" | "mul", "f32" | "f64"])
        || parts.iter().any(|part| matches!(*part, "fma" | "approx" | "ftz"))
}

fn assemble(ptxas: &Path, ptx: &Path, architecture: u32) -> Result<()> {
    let cubin = tempfile::NamedTempFile::new()?;
    let status = Command::new(ptxas)
        .args(["--warning-as-error", &format!("--gpu-name=sm_{architecture}"), "--output-file"])
        .args([cubin.path(), ptx])
        .status()
        .with_context(|| format!("cannot run {ptxas:?}"))?;
    ensure!(status.success(), "{} does not assemble for sm_{architecture}", ptx.display());
    Ok(())
}

/// Unpacks a wheel under target/, unless it is there already, and returns its directory.
fn install(wheel: &str) -> Result<PathBuf> {
    let tools = root().join("target/cuda");
    let directory = tools.join(wheel.replace("==", "-"));
    if directory.exists() {
        return Ok(directory);
    }
    eprintln!("Installing {wheel} under {}", tools.display());
    fs::create_dir_all(&tools)?;
    // An interrupted install must not pass for a whole one.
    let staging = tempfile::tempdir_in(&tools)?;
    let unpacked = staging.path().join("wheel");
    let status = Command::new("python3")
        .args(["-m", "pip", "install", "--quiet", "--no-deps", "--only-binary=:all:", wheel])
        .arg("--target")
        .arg(&unpacked)
        .env("PIP_ROOT_USER_ACTION", "ignore")
        .status()
        .context("cannot run python3, whose pip fetches NVIDIA's compiler: install both")?;
    ensure!(status.success(), "pip could not install {wheel}: see its message above");
    fs::rename(unpacked, &directory)?;
    Ok(directory)
}

#[test]
fn only_arithmetic_with_a_fixed_rounding_passes() {
    for line in ["\tadd.f32 %f1, %f2, %f3;", "@%p1 fma.rn.f64 %fd1;", "div.approx.f32 %f1;"] {
        assert!(may_differ_from_cpu(line), "{line}");
    }
    for line in ["\tadd.rn.f32 %f1, %f2, %f3;", "mul.lo.s64 %rd1;", "mov.f32 %f1;", ""] {
        assert!(!may_differ_from_cpu(line), "{line}");
    }
}
