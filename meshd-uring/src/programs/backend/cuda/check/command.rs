//! The `gpu-check` program. Each stage gets a process, since a fault spoils CUDA for a whole one.

use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use clap::builder::PossibleValuesParser;

use super::{STAGES, run_stage};

const STAGE_LIMIT: Duration = Duration::from_secs(180);

/// Check mesh's CUDA backend on this machine's GPU
#[derive(Parser)]
#[command(name = "gpu-check")]
struct Options {
    /// The GPU, as CUDA numbers them
    #[arg(long, default_value_t = 0)]
    device: u32,
    /// Samples in each timing of a small step
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// Run only this stage
    #[arg(long, value_parser = PossibleValuesParser::new(STAGES.map(|(name, _)| name)))]
    stage: Option<String>,
    /// We are the process of this stage.
    #[arg(long, hide = true)]
    inside: Option<String>,
}

/// The `main` of `gpu-check`.
pub fn gpu_check_main() -> ExitCode {
    let options = Options::parse();
    let mut failures = 0;
    for stage @ (name, _) in STAGES {
        let has_passed = match options.inside.as_ref().or(options.stage.as_ref()) {
            Some(chosen) if chosen != name => continue,
            _ if options.inside.is_some() => {
                run_stage(stage, options.device, options.samples, &mut std::io::stdout()).is_ok()
            }
            _ => in_a_process(name).unwrap_or_else(|error| {
                println!("FAILED {name}: {error:#}");
                false
            }),
        };
        failures += u32::from(!has_passed);
        if !has_passed && name == "device" {
            break;
        }
    }
    ExitCode::from(u8::from(failures > 0))
}

/// Whether it passed. An error is one that the stage could not report itself.
fn in_a_process(name: &str) -> Result<bool> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).args(["--inside", name]);
    let (mut stage, start) =
        (command.envs(crate::programs::backend::CUDA_SETTINGS).spawn()?, Instant::now());
    let status = loop {
        if let Some(status) = stage.try_wait()? {
            break status;
        } else if start.elapsed() > STAGE_LIMIT {
            stage.kill()?;
            stage.wait()?;
            anyhow::bail!("it did not end in {STAGE_LIMIT:?}");
        }
        std::thread::sleep(Duration::from_millis(20));
    };
    ensure!(matches!(status.code(), Some(0 | 1)), "it crashed with {status}");
    Ok(status.success())
}
