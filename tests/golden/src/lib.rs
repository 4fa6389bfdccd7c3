//! Holds the JSON between processes to the samples in `tests/data/golden/messages`.
//!
//! A file has a section for each message. That is a line `# NAME`, a sample on each line, and then,
//! indented, the type of each value in them. No Rust name appears there, so types may be renamed
//! and moved. docs/compatibility.md says how to add a message.

#[cfg(test)]
mod tests;
mod tracer;

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use tracer::Trace;

const INDENT: &str = "    ";

/// [`message`], for one type.
pub type Check = fn(&str) -> Result<()>;

/// Checks each section of `file` with the entry of its name. Neither may lack the other.
#[track_caller]
pub fn check(file: &str, messages: &[(&str, Check)]) {
    let path = format!("{}/../data/golden/messages/{file}", env!("CARGO_MANIFEST_DIR"));
    let text = format!("\n{}", std::fs::read_to_string(path).unwrap());
    let sections: Vec<_> =
        text.split("\n# ").skip(1).map(|it| it.split_once('\n').unwrap_or((it, ""))).collect();
    let stored: Vec<_> = sections.iter().map(|(name, _)| name).collect();
    let listed: Vec<_> = messages.iter().map(|(name, _)| name).collect();
    assert_eq!(stored, listed, "the sections of {file} are not those that its test lists");

    let mut failures = String::new();
    for ((name, section), (_, check)) in sections.iter().zip(messages) {
        if let Err(error) = check(section) {
            failures += &format!("\n{file}, # {name}: {error:#}\n");
        }
    }
    assert!(failures.is_empty(), "{failures}");
}

/// A `T` must read every sample of `section`, and write it again with nothing lost or changed.
pub fn message<T: Serialize + DeserializeOwned>(section: &str) -> Result<()> {
    let (types, samples): (Vec<_>, Vec<_>) =
        section.lines().filter(|line| !line.is_empty()).partition(|line| line.starts_with(INDENT));
    ensure!(!samples.is_empty(), "it has no sample");
    let trace = Trace::default();
    for line in samples {
        let sample: Value = serde_json::from_str(line).with_context(|| line.to_owned())?;
        let read: T = trace.read(&sample).with_context(|| format!("cannot read {line}"))?;
        let written = serde_json::to_string(&read)?;
        ensure!(keeps(&serde_json::from_str(&written)?, &sample), "{line} is now {written}");
    }

    let unsampled = trace.unsampled();
    ensure!(unsampled.is_empty(), "no sample has {}; add one", unsampled.join(", "));
    let pinned: BTreeSet<_> = types.iter().map(|line| line.trim().to_owned()).collect();
    let found = trace.types();
    let list = |lines: BTreeSet<String>| -> String {
        lines.iter().map(|line| format!("{INDENT}{line}\n")).collect()
    };
    if !found.is_superset(&pinned) {
        bail!("a type has changed from\n{}to\n{}", list(&pinned - &found), list(&found - &pinned));
    }
    ensure!(found == pinned, "add these types below its samples:\n{}", list(&found - &pinned));
    Ok(())
}

/// Whether `written` is `sample`, but for fields that it has gained.
fn keeps(written: &Value, sample: &Value) -> bool {
    match (written, sample) {
        (Value::Object(written), Value::Object(sample)) => {
            sample.iter().all(|(key, old)| written.get(key).is_some_and(|new| keeps(new, old)))
        }
        (Value::Array(written), Value::Array(sample)) => {
            written.len() == sample.len()
                && written.iter().zip(sample).all(|(new, old)| keeps(new, old))
        }
        _ => written == sample,
    }
}
