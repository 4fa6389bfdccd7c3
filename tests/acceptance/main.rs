//! mesh with the real programs that it works with, and on networks that really fail.
//!
//! These tests need root and those programs, so `cargo test` ignores them and
//! `cargo xtask acceptance` runs them. docs/acceptance.md lists what they cover and need.

mod attempts;
mod expect;
mod faults;
mod files;
mod harness;
mod jobs;
mod kills;
mod limits;
mod networks;
mod power;
mod record;
mod runners;
mod site;
mod slurm;
mod ssh;
mod watching;
mod wheels;
