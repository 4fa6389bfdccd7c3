//! What `mesh up` passes on to the daemons.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;

use super::daemon::{BackendChoice, IoChoice, PollChoice, QuorumChoice, TransportChoice};
use super::daemon::{dead_time, socket_address};

// A doc comment would replace the command's help.
#[derive(Clone, Default, clap::Args)]
pub(super) struct Settings {
    /// How long a member may be silent before it leaves the view [default: 1s]
    #[arg(long, value_name = "TIME", value_parser = dead_time)]
    pub dead_time: Option<Duration>,
    /// Which sets of members may form a view
    #[arg(long, default_value = "majority")]
    pub quorum: QuorumChoice,
    /// How the members wait
    #[arg(long, default_value = "adaptive")]
    pub poll: PollChoice,
    /// How the members do input and output
    #[arg(long, default_value = "auto")]
    pub io: IoChoice,
    /// How rounds may travel
    #[arg(long, default_value = "auto")]
    pub transport: TransportChoice,
    /// What programs run on
    #[arg(long, default_value = "auto")]
    pub backend: BackendChoice,
    /// Send the parts of rounds unprotected
    #[arg(long)]
    pub plain_rounds: bool,
    /// How many ranks and tasks each member takes [default: its GPUs, or the machine's cores]
    #[arg(long, value_name = "N")]
    pub slots: Option<u32>,
    /// Holds what must outlive a reboot [default: below ~/.local/state/mesh]
    #[arg(long)]
    pub state_dir: Option<PathBuf>,
    /// Where each member serves Prometheus's metrics, such as 0.0.0.0:9701
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = socket_address)]
    pub metrics: Option<String>,
}

impl Settings {
    pub(super) fn flags(&self) -> Vec<String> {
        // The defaults are left out, so that what `mesh up` shows of them is what the user typed.
        fn choice<T: ValueEnum + Default>(flag: &str, value: T) -> Option<String> {
            let value = value
                .to_possible_value()
                .filter(|it| Some(it) != T::default().to_possible_value().as_ref());
            Some(format!("--{flag}={}", value?.get_name()))
        }
        let choices = [
            choice("quorum", self.quorum),
            choice("poll", self.poll),
            choice("io", self.io),
            choice("transport", self.transport),
            choice("backend", self.backend),
        ];
        let time = self.dead_time.map(|time| humantime::format_duration(time).to_string());
        let dead_time = time.map(|time| format!("--dead-time={}", time.replace(' ', "")));
        let plain = self.plain_rounds.then(|| "--plain-rounds".into());
        let metrics = self.metrics.as_ref().map(|address| format!("--metrics={address}"));
        let slots = self.slots.map(|slots| format!("--slots={slots}"));
        choices.into_iter().chain([dead_time, plain, slots, metrics]).flatten().collect()
    }
}
