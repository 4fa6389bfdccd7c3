//! The project's build, check and benchmark tasks: `cargo xtask --help`.

mod abi;
mod acceptance;
mod arm;
mod bench;
mod bindings;
mod ci;
mod dist;
mod epoll;
mod firmware;
mod fuzz;
mod gpu_check;
mod nvrtc;
mod programs;
mod ptx;
mod python;
mod records;
mod release;
mod shell;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compile kernels/ into ptx/, and check that it assembles for every supported GPU
    Ptx {
        /// Write nothing, and fail if a committed file is stale
        #[arg(long)]
        check: bool,
    },
    /// Build a check of the CUDA backend that runs on a GPU machine with no cargo
    GpuCheck,
    /// Test mesh with real MPIs, PyTorch, sshd, Slurm and failing networks
    Acceptance(acceptance::Acceptance),
    /// Run real daemons on aarch64 and Linux 6.1, in an emulated machine
    Arm,
    /// Build the latest release from the history, and check that it works with this build
    Release {
        /// Run only the checks with these words in their names
        #[arg(default_value = "", hide_default_value = true)]
        words: String,
    },
    /// Run the system tests with io_uring refused
    Epoll,
    /// Build and check the core for hosts with no operating system
    Firmware,
    /// Build the C library, and install it with its headers and pkg-config file
    InstallC {
        /// It gets include/ and lib/
        #[arg(long, default_value = "/usr/local")]
        prefix: PathBuf,
    },
    /// Generate the C library's headers
    Headers,
    /// Check all Python, and test the C and Python libraries as they are installed
    Bindings {
        /// For pytest
        #[arg(last = true)]
        arguments: Vec<String>,
    },
    /// Make a tarball and a Debian package, and check them
    Dist(dist::Dist),
    /// Run every check beyond `cargo test --workspace`
    Ci,
    /// Fuzz every decoder
    Fuzz {
        /// For each
        #[arg(long, default_value_t = 60)]
        seconds: u32,
    },
    /// Time mesh beside its peers
    Bench(bench::Bench),
    /// Explore every behaviour of three real cores
    #[command(disable_help_flag = true)]
    Model {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Drive the core through seeded storms of faults
    #[command(disable_help_flag = true)]
    Sim {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Ptx { check } => ptx::run(check),
        Task::GpuCheck => gpu_check::run(),
        Task::Acceptance(acceptance) => acceptance.run(),
        Task::Arm => arm::build().and_then(|()| arm::test()),
        Task::Release { words } => release::run(&words),
        Task::Epoll => epoll::test(),
        Task::Fuzz { seconds } => fuzz::run(seconds),
        Task::Firmware => firmware::build().and_then(|()| firmware::test()),
        Task::InstallC { prefix } => bindings::c::install(&prefix, bindings::Profile::Release),
        Task::Headers => bindings::headers::write(),
        Task::Bindings { arguments } => python::lint().and_then(|()| bindings::test(&arguments)),
        Task::Dist(dist) => dist.run(),
        Task::Ci => ci::run(),
        Task::Bench(bench) => bench.run(),
        Task::Sim { arguments } => simulate("storms", &arguments),
        Task::Model { arguments } => simulate("model", &arguments),
    }
}

fn simulate(program: &str, arguments: &[String]) -> Result<()> {
    let run = ["run", "--quiet", "--profile=sim", "--package=mesh-sim", "--bin", program, "--"];
    shell::run(shell::cargo().args(run).args(arguments))
}

/// The top of the checkout.
fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}
