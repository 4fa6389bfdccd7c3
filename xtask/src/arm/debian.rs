//! Debian's kernel and busybox for arm64. It needs no root, and leaves the system's apt as it is.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{self, limited};
use crate::{python, root};

const CACHE: &str = "arm-debian";
/// The release that has Linux 6.1, whichever this machine runs.
const RELEASE: &str = "bookworm";
const BUSYBOX: &str = "busybox-static";
/// It has no files, and depends on the latest kernel.
const KERNEL: &str = "linux-image-cloud-arm64";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub(super) fn kernel() -> PathBuf {
    root().join("target").join(CACHE).join("vmlinuz")
}

pub(super) fn busybox() -> PathBuf {
    kernel().with_file_name("busybox")
}

pub(super) fn fetch() -> Result<()> {
    python::provide(CACHE, &[RELEASE, BUSYBOX, KERNEL], |cache| {
        let apt = Apt::new()?;
        let depends = shell::read(apt.command("apt-cache").args(["depends", KERNEL]))?;
        let image = depends.split_whitespace().skip_while(|&word| word != "Depends:").nth(1);
        let image = image.with_context(|| format!("{KERNEL} depends on no kernel"))?;
        fs::create_dir_all(cache)?;
        let in_package = image.replace("linux-image", "boot/vmlinuz");
        fs::copy(apt.unpack(image)?.join(in_package), kernel())?;
        fs::copy(apt.unpack(BUSYBOX)?.join("bin/busybox"), busybox())?;
        Ok(())
    })
    .context("cannot fetch Debian's kernel and busybox for arm64")
}

/// The system's mirror and proxy, with lists of its own.
struct Apt(tempfile::TempDir);

impl Apt {
    fn new() -> Result<Self> {
        let apt = Self(tempfile::tempdir()?);
        let dir = apt.0.path();
        let source = format!("deb [signed-by={KEYRING}] {} {RELEASE} main\n", mirror()?);
        fs::write(dir.join("sources.list"), source)?;
        fs::create_dir_all(dir.join("lists/partial"))?;
        fs::write(dir.join("apt.conf"), configuration(dir))?;
        shell::read(apt.command("apt-get").args(["update", "--error-on=any"]))?;
        Ok(apt)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = limited(300, program);
        command.current_dir(&self.0).env("LC_ALL", "C").arg("--config-file=apt.conf");
        command
    }

    /// Returns the directory that has the package's files.
    fn unpack(&self, package: &str) -> Result<PathBuf> {
        shell::read(self.command("apt-get").args(["download", package]))?;
        let prefix = format!("{package}_");
        let mut files = fs::read_dir(&self.0)?.flatten();
        let archive = files.find(|file| file.file_name().to_string_lossy().starts_with(&prefix));
        let archive = archive.with_context(|| format!("apt downloaded no {package}"))?.path();
        let tree = self.0.path().join(package);
        shell::run(limited(300, "dpkg-deb").arg("--extract").args([&archive, &tree]))?;
        Ok(tree)
    }
}

fn mirror() -> Result<String> {
    let mut list = limited(60, "apt-get");
    list.args(["indextargets", "--no-release-info", "--format=$(REPO_URI)", "Component: main"]);
    let sources = shell::read(&mut list)?;
    let mirror = sources.lines().find(|address| address.ends_with("/debian/"));
    Ok(mirror.context("none of apt's sources is a Debian mirror; run this on Debian")?.into())
}

/// The system's hooks are cleared, because they refresh the system's own caches.
fn configuration(dir: &Path) -> String {
    format!(
        r#"#clear APT::Update;
#clear APT::Architectures;
APT::Architecture "arm64";
APT::Architectures {{ "arm64"; }};
Acquire::Languages "none";
Acquire::Retries "3";
Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
Dir::Cache "{dir}";
Dir::State "{dir}";
Dir::State::status "/dev/null";
Dir::Etc::SourceList "{dir}/sources.list";
Dir::Etc::SourceParts "/dev/null";
"#,
        dir = dir.display()
    )
}
