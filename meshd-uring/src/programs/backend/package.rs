//! A program as it is shipped, and as `mesh program build` stores it. docs/formats.md has the layout.

use std::io::{Read, Write};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use meshd_client::control::frame;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

const MAGIC: &[u8; 8] = b"MESHPROG";
/// Of this layout, and of the records that the loop in a build shares with its runner.
const FORMAT: u32 = 1;
/// Bytes of code in one package.
pub(crate) const MAX_PACKAGE: usize = 256 << 20;

/// With no builds, it names a built-in program.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Package {
    pub name: String,
    pub builds: Vec<(Target, Vec<u8>)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Listed", into = "Listed")]
pub(crate) enum Target {
    /// A shared library with the plan and the CPU backend's loop.
    Host {
        arch: String,
        level: Level,
    },
    Ptx(GpuArch),
    /// Machine code for one kind of GPU.
    Cubin(GpuArch),
    /// A host build that is not optimised, for a replay under a debugger.
    Debug {
        arch: String,
    },
}

/// A target in the manifest. A cubin stands there as a host build for the processor `sm_90`, say, and
/// a debug build as one for `x86_64-debug`. The first release passes over those, and would refuse a kind of target that it does not know.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Listed {
    Host { arch: String, level: Level },
    Ptx(GpuArch),
}

impl From<Target> for Listed {
    fn from(target: Target) -> Self {
        match target {
            Target::Host { arch, level } => Self::Host { arch, level },
            Target::Ptx(arch) => Self::Ptx(arch),
            Target::Debug { arch } => {
                Self::Host { arch: format!("{arch}-debug"), level: Level::Baseline }
            }
            Target::Cubin(arch) => {
                Self::Host { arch: format!("sm_{arch}"), level: Level::Baseline }
            }
        }
    }
}

impl From<Listed> for Target {
    fn from(listed: Listed) -> Self {
        match listed {
            Listed::Host { ref arch, .. } if let Some(arch) = arch.strip_suffix("-debug") => {
                Self::Debug { arch: arch.into() }
            }
            Listed::Host { arch, level } => {
                arch.parse().map_or(Self::Host { arch, level }, Self::Cubin)
            }
            Listed::Ptx(arch) => Self::Ptx(arch),
        }
    }
}

/// The vector instructions that a host build uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Level {
    Baseline,
    Avx2,
    Avx512,
}

impl Level {
    pub(super) fn runs_here(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => is_x86_feature_detected!("avx512f"),
            _ => self == Self::Baseline,
        }
    }
}

/// As in `sm_90a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct GpuArch {
    pub cc: u32,
    /// `a` for just that GPU, and `f` for its family.
    suffix: Option<char>,
}

impl GpuArch {
    /// What ptx/ is compiled for, and every GPU that mesh runs on can run.
    pub(crate) const OLDEST: Self = Self { cc: 75, suffix: None };

    /// What to make machine code for a GPU of `cc` as, if that would run this PTX.
    pub(crate) fn for_gpu(self, cc: u32) -> Option<Self> {
        self.runs_on(cc).then_some(Self { cc, ..self })
    }

    pub(super) fn runs_on(self, cc: u32) -> bool {
        match self.suffix {
            None => self.cc <= cc,
            Some('f') => self.cc <= cc && self.cc / 10 == cc / 10,
            Some(_) => self.cc == cc,
        }
    }
}

impl FromStr for GpuArch {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim_start_matches("sm_").trim_start_matches("compute_");
        let digits = name.strip_suffix(['a', 'f']).unwrap_or(name);
        let cc = digits.replace('.', "").parse().ok().filter(|&cc| cc >= Self::OLDEST.cc);
        let cc = cc.ok_or(format!("write it as sm_90 or sm_90a, from sm_{} on", Self::OLDEST))?;
        Ok(Self { cc, suffix: name[digits.len()..].chars().next() })
    }
}

impl std::fmt::Display for GpuArch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.cc, String::from_iter(self.suffix))
    }
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    name: String,
    builds: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    target: Target,
    len: usize,
    sha256: String,
}

fn checksum(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

impl Package {
    pub(crate) fn built_in(name: &str) -> Self {
        Self { name: name.into(), builds: Vec::new() }
    }

    pub(crate) fn is_built_in(&self) -> bool {
        self.builds.is_empty()
    }

    /// The fastest library that this processor can run.
    pub(crate) fn host_build(&self) -> Option<&[u8]> {
        let runnable = self.builds.iter().filter_map(|(target, bytes)| match target {
            Target::Host { arch, level } if arch == std::env::consts::ARCH && level.runs_here() => {
                Some((level, bytes))
            }
            _ => None,
        });
        runnable.max_by_key(|&(level, _)| level).map(|(_, bytes)| &bytes[..])
    }

    /// With only its debug build, in the place of the others, if it has one for this processor.
    pub(crate) fn for_debugger(&self) -> Option<Self> {
        let arch = String::from(std::env::consts::ARCH);
        let (_, bytes) = self
            .builds
            .iter()
            .find(|(target, _)| *target == Target::Debug { arch: arch.clone() })?;
        let builds = vec![(Target::Host { arch, level: Level::Baseline }, bytes.clone())];
        Some(Self { name: self.name.clone(), builds })
    }

    pub(crate) fn write(&self, mut to: impl Write) -> std::io::Result<()> {
        let entry = |(target, bytes): &(Target, Vec<u8>)| Entry {
            target: target.clone(),
            len: bytes.len(),
            sha256: checksum(bytes),
        };
        let builds = self.builds.iter().map(entry).collect();
        to.write_all(&[&MAGIC[..], &FORMAT.to_le_bytes()].concat())?;
        frame::write(&mut to, &Manifest { name: self.name.clone(), builds })?;
        self.builds.iter().try_for_each(|(_, bytes)| to.write_all(bytes))
    }

    /// Reads nothing past the package.
    pub(crate) fn read(mut from: impl Read) -> Result<Self> {
        const DAMAGED: &str = "it is cut short or damaged; build or copy it again";
        let (mut magic, mut format) = ([0; 8], [0; 4]);
        ensure!(
            from.read_exact(&mut magic).is_ok() && magic == *MAGIC,
            "it is not a built program; give a .cu file, or what `mesh program build` made of one"
        );
        from.read_exact(&mut format).ok().context(DAMAGED)?;
        ensure!(u32::from_le_bytes(format) == FORMAT, "a later mesh built it; build it again");
        let Manifest { name, builds } = frame::read(&mut from).ok().context(DAMAGED)?;
        let total = builds.iter().fold(0_usize, |total, entry| total.saturating_add(entry.len));
        ensure!(total <= MAX_PACKAGE, "it is over {} MiB (MAX_PACKAGE)", MAX_PACKAGE >> 20);
        let read = |Entry { target, len, sha256 }| {
            let mut bytes = vec![0; len];
            ensure!(from.read_exact(&mut bytes).is_ok() && checksum(&bytes) == sha256, DAMAGED);
            Ok((target, bytes))
        };
        Ok(Self { name, builds: builds.into_iter().map(read).collect::<Result<_>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_reads_back_and_no_damage_to_its_code_goes_unseen() {
        let host = Target::Host { arch: "x86_64".into(), level: Level::Avx2 };
        let cubin = Target::Cubin("sm_90a".parse().unwrap());
        let listed = r#"{"host":{"arch":"sm_90a","level":"baseline"}}"#;
        assert_eq!(serde_json::to_string(&cubin).unwrap(), listed);
        let ptx = Target::Ptx(GpuArch::OLDEST);
        let builds = vec![(host, vec![1; 9]), (ptx, vec![2; 3]), (cubin, vec![3; 2])];
        let (package, mut bytes) = (Package { name: "my".into(), builds }, Vec::new());
        package.write(&mut bytes).unwrap();
        assert_eq!(Package::read(&bytes[..]).unwrap(), package);
        for at in 0..bytes.len() {
            assert!(Package::read(&bytes[..at]).is_err());
        }
        for at in (0..16).chain(bytes.len() - 14..bytes.len()) {
            let mut damaged = bytes.clone();
            damaged[at] ^= 1;
            assert!(Package::read(&damaged[..]).is_err(), "{at}");
        }
    }

    #[test]
    fn the_manifest_is_as_released() {
        let manifest = golden::message::<Manifest>;
        golden::check("manifest.txt", &[("manifest of a built program", manifest)]);
    }

    #[test]
    fn format_1_opens() {
        let manifest = br#"{"name":"my","builds":[
            {"target":{"host":{"arch":"aarch64","level":"baseline"}},"len":0,"sha256":"EMPTY"},
            {"target":{"ptx":{"cc":90,"suffix":"a"}},"len":0,"sha256":"EMPTY"}]}"#;
        let manifest = String::from_utf8_lossy(manifest).replace("EMPTY", &checksum(&[]));
        let len = u32::try_from(manifest.len()).unwrap().to_le_bytes();
        let bytes = [b"MESHPROG\x01\0\0\0", &len[..], manifest.as_bytes()].concat();
        let builds = Package::read(&bytes[..]).unwrap().builds;
        assert_eq!(builds[1].0, Target::Ptx("sm_90a".parse().unwrap()));
    }

    #[test]
    fn ptx_runs_on_later_gpus_unless_its_suffix_forbids() {
        let runs =
            |text: &str| [86, 100, 103, 120].map(|cc| text.parse::<GpuArch>().unwrap().runs_on(cc));
        assert_eq!(runs("8.9"), [false, true, true, true]);
        assert_eq!(runs("compute_100f"), [false, true, true, false]);
        assert_eq!(runs("sm_100a"), [false, true, false, false]);
        assert!(
            ["sm_61", "native", "", "sm_90b"].iter().all(|text| text.parse::<GpuArch>().is_err())
        );
    }
}
