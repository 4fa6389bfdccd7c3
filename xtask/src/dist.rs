//! `cargo xtask dist`: a tarball and a Debian package for each architecture, each checked as installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell::{self, cargo, limited};
use crate::{bindings, root};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const HOST: &str = std::env::consts::ARCH;
const COMMANDS: [&str; 2] = ["mesh", "meshd-uring"];

#[derive(clap::Args)]
pub(crate) struct Dist {
    /// What to build for. Each package then has the others' mesh too, for `mesh up` [default: this machine]
    #[arg(long, value_parser = ["x86_64", "aarch64"], value_delimiter = ',')]
    arch: Vec<String>,
    /// Package the debug build, which shows only that the packages work
    #[arg(long)]
    debug: bool,
}

/// Where the commands and the C library are.
struct Built {
    arch: String,
    commands: PathBuf,
    library: PathBuf,
}

pub(crate) fn smoke() -> Result<()> {
    Dist { arch: vec![], debug: true }.run()
}

impl Dist {
    pub(crate) fn run(&self) -> Result<()> {
        let tests = bindings::build(&["test", "--workspace", "--no-run"], "mesh")?;
        let arches = if self.arch.is_empty() { vec![HOST.into()] } else { self.arch.clone() };
        let builds =
            arches.into_iter().map(|arch| self.build(arch, &tests)).collect::<Result<Vec<_>>>()?;
        let out = tests.with_file_name("dist");
        fs::create_dir_all(&out)?;
        for built in &builds {
            let stage = tempfile::tempdir()?;
            let name = format!("mesh-{VERSION}-{}", built.arch);
            fill(&stage.path().join(&name), built, &builds, &tests.join("examples/manuals"))?;
            let tarball = out.join(format!("{name}.tar.gz"));
            shell::run(
                limited(600, "tar")
                    .args(["--owner=0", "--group=0", "-czf"])
                    .arg(&tarball)
                    .arg("-C")
                    .arg(stage.path())
                    .arg(&name),
            )?;
            let package = debian(&stage.path().join(&name), &built.arch, &out)?;
            check(&built.arch, &tarball, &package)?;
            println!("{}\n{}", tarball.display(), package.display());
        }
        Ok(())
    }

    fn build(&self, arch: String, tests: &Path) -> Result<Built> {
        let (profile, triple) =
            (if self.debug { "dev" } else { "release" }, format!("{arch}-unknown-linux-gnu"));
        let build = |what: &str, file| {
            let mut command = cargo();
            command.args(["build", "--profile", profile]).args(what.split(' '));
            if arch != HOST {
                let linker =
                    format!("CARGO_TARGET_{}_LINKER", triple.to_uppercase().replace('-', "_"));
                shell::for_target(&mut command, &triple, "std")
                    .env(linker, format!("{arch}-linux-gnu-gcc"));
            }
            bindings::build_with(&mut command, file)
        };
        let commands = if self.debug && arch == HOST {
            tests.into()
        } else {
            build("--package=meshd-uring --bins", "mesh")?
        };
        Ok(Built { library: build("--package=meshd-c", "libmeshd.so")?, commands, arch })
    }
}

fn put(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.parent().context("it has a directory")?)?;
    fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {from:?}"))
}

/// As below /usr or /usr/local.
fn fill(prefix: &Path, built: &Built, all: &[Built], manuals: &Path) -> Result<()> {
    COMMANDS
        .iter()
        .try_for_each(|name| put(&built.commands.join(name), &prefix.join("bin").join(name)))?;
    for other in all.iter().filter(|other| other.arch != built.arch) {
        put(&other.commands.join("mesh"), &prefix.join("lib/mesh").join(&other.arch).join("mesh"))?;
    }
    ["include", "lib/pkgconfig"]
        .iter()
        .try_for_each(|name| fs::create_dir_all(prefix.join(name)))?;
    bindings::c::copy_in(&built.library, prefix, "${pcfiledir}/../..")?;
    shell::run(limited(60, manuals).arg(prefix.join("share")))?;
    put(
        &root().join("meshd-uring/dist/meshd@.service"),
        &prefix.join("lib/systemd/system/meshd@.service"),
    )?;
    let docs = fs::read_dir(root().join("docs"))?
        .flatten()
        .map(|page| Path::new("docs").join(page.file_name()));
    let others = [
        "README.md",
        "meshd-uring/dist/alerts.yml",
        "tests/data/README.md",
        "tests/data/digits.csv",
    ];
    docs.chain(others.map(PathBuf::from))
        .try_for_each(|file| put(&root().join(&file), &prefix.join("share/doc/mesh").join(&file)))
}

fn debian(prefix: &Path, arch: &str, out: &Path) -> Result<PathBuf> {
    let (tree, arch) =
        (prefix.with_file_name("package"), if arch == "x86_64" { "amd64" } else { "arm64" });
    fs::create_dir_all(tree.join("DEBIAN"))?;
    fs::rename(prefix, tree.join("usr"))?;
    // The newest version of a symbol that it takes from the C library.
    let symbols =
        shell::read(limited(60, "readelf").arg("--version-info").arg(tree.join("usr/bin/mesh")))?;
    let minors = symbols
        .split("GLIBC_2.")
        .skip(1)
        .filter_map(|rest| rest.split(['.', ' ', ')']).next()?.parse::<u32>().ok());
    let control = [
        format!("Package: mesh\nVersion: {VERSION}\nArchitecture: {arch}\nMaintainer: The mesh project\nSection: net\nPriority: optional"),
        format!("Depends: libc6 (>= 2.{}), libgcc-s1\nRecommends: gcc, libpmix2, openssh-client", minors.max().context("it needs no libc")?),
        "Description: makes a rack of Linux machines act as one\n Lockstep rounds, resident programs, a launcher for MPI and PyTorch, and a work queue.\n".into(),
    ];
    fs::write(tree.join("DEBIAN/control"), control.join("\n"))?;
    fs::write(tree.join("DEBIAN/triggers"), "activate-noawait ldconfig\n")?;
    shell::run(limited(60, "chmod").args(["-R", "u=rwX,go=rX"]).arg(&tree))?;
    let package = out.join(format!("mesh_{VERSION}_{arch}.deb"));
    shell::read(
        limited(600, "dpkg-deb")
            .args(["--root-owner-group", "-Zgzip", "--build"])
            .args([&tree, &package]),
    )?;
    Ok(package)
}

/// Away from the checkout. Under an emulator mesh may be unable to start itself, so no daemon runs there.
fn check(arch: &str, tarball: &Path, package: &Path) -> Result<()> {
    let place = tempfile::tempdir()?;
    let (usr, local) = (place.path().join("usr"), place.path().join("local"));
    fs::create_dir(&local)?;
    shell::run(limited(120, "dpkg-deb").arg("--extract").args([package, place.path()]))?;
    shell::run(
        limited(120, "tar")
            .args(["--strip-components=1", "-xf"])
            .arg(tarball)
            .arg("-C")
            .arg(&local),
    )?;
    shell::run(limited(120, "diff").arg("-r").args([&usr, &local]))?;
    let installed = |name: &str, words: &str| -> Command {
        let emulator = format!("qemu-{arch} -L /usr/{arch}-linux-gnu");
        let mut command = limited(120, "env");
        command.args(emulator.split(' ').filter(|_| arch != HOST)).arg(usr.join("bin").join(name));
        command.args(words.split(' ')).current_dir(usr.join("share/doc/mesh"));
        command
    };
    COMMANDS
        .iter()
        .try_for_each(|name| shell::read(&mut installed(name, "--version")).map(drop))?;
    ensure!(
        shell::read(&mut installed("mesh", "hosts a[1-2]"))? == "a1\na2\n",
        "`mesh hosts` is wrong"
    );
    shell::read(&mut installed("mesh", "keygen key"))?;
    if arch != HOST {
        return Ok(());
    }
    let centroids = shell::read(&mut installed(
        "mesh",
        "--local 3 program run kmeans --input tests/data/digits.csv --set k=10",
    ))?;
    ensure!(centroids.lines().count() == 10, "the installed mesh printed:\n{centroids}");
    let compile = "cc \"$0\" -o total $(pkg-config --cflags --libs meshd)";
    let mut build = limited(120, "sh");
    build
        .args(["-c", compile])
        .arg(root().join("meshd-uring/c/examples/total.c"))
        .current_dir(&place);
    shell::run(build.env("PKG_CONFIG_PATH", usr.join("lib/pkgconfig")))?;
    ensure!(
        fs::read_to_string(usr.join("share/man/man1/mesh-queue-submit.1"))?.contains("each\\-line"),
        "a man page lacks its flags"
    );
    shell::run(
        limited(30, "bash").arg("-n").arg(usr.join("share/bash-completion/completions/mesh")),
    )?;

    let unit = fs::read_to_string(usr.join("lib/systemd/system/meshd@.service"))?;
    let verified = place.path().join("meshd@someone.service");
    fs::write(
        &verified,
        unit.replace("ExecStart=", &format!("ExecStart={}/", usr.join("bin").display())),
    )?;
    let said =
        limited(60, "systemd-analyze").args(["verify", "--man=no"]).arg(verified).output()?;
    ensure!(
        said.status.success() && said.stderr.is_empty(),
        "systemd-analyze: {}",
        String::from_utf8_lossy(&said.stderr)
    );
    Ok(())
}
