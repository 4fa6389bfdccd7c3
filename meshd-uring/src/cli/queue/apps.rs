//! `mesh queue app`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result, ensure};
use mesh_core::queue::PlanClass;
use meshd_client::control::Daemons;

use super::{Visit, app_name, home};
use crate::cli::{print, status, wrong_call};
use crate::queue::requests::{AppListing, ListApps, NewVersion};

/// Bytes in a version's command.
const MAX_COMMAND: usize = 32 << 10;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub(in crate::cli) enum Command {
    /// Add an app or a version of it, or change one
    Add {
        /// What `submit --app` calls it
        #[arg(value_parser = app_name)]
        name: String,
        /// Its share of the fleet, beside the other apps [default: 1]
        #[arg(long, value_name = "W", value_parser = weight)]
        weight: Option<f64>,
        /// The processor that this version is for, such as x86_64 or aarch64 [default: any]
        #[arg(long, value_name = "ARCH", value_parser = platform, requires = "command")]
        platform: Option<String>,
        /// What it runs on: cpu, cuda, or with a least compute capability cuda:8.0 [default: any]
        #[arg(long, value_name = "CLASS", value_parser = plan_class, requires = "command")]
        plan_class: Option<PlanClass>,
        /// The version's program and arguments
        #[arg(trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// List the apps and their versions
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

fn weight(text: &str) -> Result<f64> {
    text.parse()
        .ok()
        .filter(|weight| (1e-6..=1e6).contains(weight))
        .context("choose a number from 0.000001 to 1000000")
}

fn platform(text: &str) -> Result<String> {
    let is_plain =
        text.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-".contains(letter));
    ensure!((1..=16).contains(&text.len()) && is_plain, "give it as `uname -m` does");
    Ok(match text {
        "amd64" | "x86-64" => "x86_64",
        "arm64" => "aarch64",
        other => other,
    }
    .into())
}

fn plan_class(text: &str) -> Result<PlanClass> {
    PlanClass::parse(&text.to_lowercase())
        .context("choose cpu, cuda, or cuda with a least compute capability, as in cuda:8.0")
}

pub(super) fn main(daemons: &Daemons, command: Command) -> Result<()> {
    let member = home(daemons)?;
    match command {
        Command::Add { name, weight, platform, plan_class, command } => {
            let command: Vec<_> = command.into_iter().map(OsString::into_vec).collect();
            if command.iter().map(|word| word.len() + 1).sum::<usize>() > MAX_COMMAND {
                return Err(wrong_call(format!(
                    "the command is over {MAX_COMMAND} bytes; put it in a script"
                )));
            }
            let plan_class = plan_class.unwrap_or(PlanClass::ANY).to_string();
            let version = NewVersion { app: name, weight, platform, plan_class, command };
            Visit::making(daemons, member, &version)?.reply()
        }
        Command::List { json } => {
            let apps = Visit::begin(daemons, member, &ListApps)?
                .into_iter()
                .flat_map(|it| it.warning().items());
            let apps = apps.collect::<Result<Vec<AppListing>>>()?;
            print(&if json { serde_json::to_string_pretty(&apps)? } else { table(&apps) })
        }
    }
}

fn table(apps: &[AppListing]) -> String {
    let rows = apps.iter().flat_map(|app| {
        let row = |platform: &str, class: &str, command| {
            [app.name.clone(), app.weight.to_string(), platform.into(), class.into(), command]
        };
        let versions = app.versions.iter().map(move |it| {
            row(it.platform.as_deref().unwrap_or("any"), &it.plan_class, it.command.join(" "))
        });
        versions.chain(app.versions.is_empty().then(|| row("", "", String::new())))
    });
    status::table(["app", "weight", "platform", "plan class", "command"], rows)
}
