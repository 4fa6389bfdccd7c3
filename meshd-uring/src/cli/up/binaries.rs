//! Getting the right build of mesh onto a host. Each is named by its hash, so hosts that share a
//! home directory, and daemons that run an older one, are never disturbed.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};

use super::plan::hash;
use super::shell::{MARK, Shell};

/// Below the home directory.
pub(super) const PLACE: &str = ".local/state/mesh/bin";
/// The hidden subcommand.
const AGENT: &str = "up-agent";

struct Build {
    name: String,
    bytes: Vec<u8>,
}

pub(super) struct Binaries<'a> {
    chosen: &'a [(String, PathBuf)],
    /// By architecture.
    read: Mutex<HashMap<String, Arc<Build>>>,
}

pub(super) fn choice(text: &str) -> Result<(String, PathBuf)> {
    let (arch, file) = text.split_once('=').context("write it like aarch64=path/to/mesh")?;
    ensure!(["x86_64", "aarch64"].contains(&arch), "choose x86_64 or aarch64, as `uname -m` says");
    ensure!(Path::new(file).is_file(), "there is no such file");
    Ok((arch.into(), file.into()))
}

/// The script that starts the agent.
pub(super) fn start(build: &str) -> String {
    format!("exec \"$HOME/{PLACE}/{build}\" {AGENT}")
}

impl<'a> Binaries<'a> {
    pub(super) fn new(chosen: &'a [(String, PathBuf)]) -> Self {
        Self { chosen, read: Mutex::default() }
    }

    fn build(&self, arch: &str) -> Result<Arc<Build>> {
        let mut read = self.read.lock().expect("nobody panics");
        if let Some(build) = read.get(arch) {
            return Ok(build.clone());
        }
        let path = match self.chosen.iter().find(|(known, _)| known == arch) {
            Some((_, path)) => path.clone(),
            None if arch == std::env::consts::ARCH => "/proc/self/exe".into(),
            None => std::env::current_exe()?.with_file_name("../lib/mesh").join(arch).join("mesh"),
        };
        let bytes = std::fs::read(&path).ok();
        let bytes = bytes.with_context(|| {
            format!("it is {arch}, and there is no {path:?}; give --binary {arch}=FILE")
        })?;
        let build = Arc::new(Build { name: format!("mesh-{}", hash(&bytes)), bytes });
        read.insert(arch.into(), build.clone());
        Ok(build)
    }

    /// Returns the build's name there.
    pub(super) fn provide(&self, shell: &Shell) -> Result<String> {
        let answer = shell.run(
            &format!("echo; echo {MARK}$(uname -m) $(ls \"$HOME/{PLACE}\" 2>/dev/null)"),
            &[],
            false,
        )?;
        let mut words = answer.split_whitespace();
        let Build { name, bytes } =
            &*self.build(words.next().context("its `uname -m` says nothing")?)?;
        if !words.any(|there| there == name) {
            let steps = [
                format!("umask 077 && mkdir -p \"$HOME/{PLACE}\" && cd \"$HOME/{PLACE}\""),
                format!(
                    "part=$(mktemp part.XXXXXX) && cat > $part && [ $(wc -c < $part) = {} ]",
                    bytes.len()
                ),
                format!("chmod 700 $part && mv $part {name} && echo && echo {MARK}copied"),
            ];
            shell.run(&steps.join(" && "), bytes, false).context("cannot copy mesh there")?;
        }
        Ok(name.clone())
    }
}
