//! What the project's own tests, benchmarks and fuzzers need of this crate.

#[cfg(any(feature = "fuzzing", all(feature = "commands", test)))]
pub mod decoders;
pub mod harness;
#[cfg(all(feature = "commands", test))]
mod layers;
