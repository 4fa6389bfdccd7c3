//! `--config FILE`. Its keys are turned into flags, so the two cannot drift apart.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, Parser};
use meshd_base::user_text::excerpt;
use toml::Value;

use super::Flags;
use crate::cli::{complaint, wrong_arguments};

const MAX_BYTES: u64 = 1 << 20;
/// Their values are relative to the file.
const PATHS: [&str; 4] = ["hostfile", "key", "dir", "state_dir"];
/// Either on the command line overrides both in the file.
const ROSTER: [&str; 2] = ["members", "hostfile"];

pub(super) fn parse_with_file() -> Result<Flags> {
    let given = Flags::command().try_get_matches().map_err(wrong_arguments)?;
    let mut arguments: Vec<_> = std::env::args_os().collect();
    if let Some(path) = given.get_one::<std::path::PathBuf>("config") {
        let from_file = read(path, &given).with_context(|| format!("cannot use {path:?}"))?;
        arguments.splice(1..1, from_file);
    }
    Flags::try_parse_from(arguments).map_err(wrong_arguments)
}

fn read(path: &Path, given: &ArgMatches) -> Result<Vec<OsString>> {
    let mut bytes = Vec::new();
    File::open(path)
        .map_err(|error| anyhow!("{error}; check the path after --config"))?
        .take(MAX_BYTES + 1)
        .read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is over 1 MiB; name the daemon's TOML file");
    let mut flags = decode(&bytes, path)?;
    let is_given = |id: &str| {
        id == "dir" && meshd_base::run_dir::from_environment().is_some()
            || given.value_source(id).is_some_and(|by| by != ValueSource::DefaultValue)
    };
    flags.retain(|(id, _)| {
        !(is_given(id) || ROSTER.contains(&id.as_str()) && ROSTER.into_iter().any(is_given))
    });
    Ok(flags.into_iter().map(|(_, flag)| flag).collect())
}

/// Each key of the file at `path`, with the flag that it stands for.
pub(crate) fn decode(bytes: &[u8], path: &Path) -> Result<Vec<(String, OsString)>> {
    let text = encoding_rs::UTF_8.decode(bytes).0;
    let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let line = text[..error.span().map_or(0, |span| span.start)].matches('\n').count() + 1;
        anyhow!("line {line}: {}; write each as dead-time = \"1s\"", error.message())
    })?;

    let mut flags = Vec::new();
    for (key, value) in &table {
        let id = key.replace('-', "_");
        let flag = flag(&id, value, path).with_context(|| format!("the key {}", excerpt(key)))?;
        flags.extend(flag.map(|flag| (id, flag)));
    }
    let alone = [OsString::new()].into_iter().chain(flags.iter().map(|(_, flag)| flag.clone()));
    Flags::try_parse_from(alone).map_err(|error| anyhow!(complaint(error)))?;
    Ok(flags)
}

/// `None` for a switch that is off.
fn flag(id: &str, value: &Value, file: &Path) -> Result<Option<OsString>> {
    let command = Flags::command();
    let mut known = command.get_arguments().filter(|flag| !flag.is_hide_set() && id != "config");
    let Some(known) = known.find(|flag| flag.get_id() == id) else {
        bail!("it is not a flag's name; see --help, and use no [section]")
    };
    let mut flag = OsString::from(format!("--{}", id.replace('_', "-")));
    if !known.get_action().takes_values() {
        return Ok(value.as_bool().context("write true or false, without quotes")?.then_some(flag));
    }
    flag.push("=");
    let text = text(value).context("give it text in quotes, a whole number, or a list")?;
    if !PATHS.contains(&id) {
        flag.push(text);
    } else if let Some((rest, home)) = text.strip_prefix("~/").zip(std::env::home_dir()) {
        flag.push(home.join(rest));
    } else {
        flag.push(file.parent().unwrap_or(file).join(text));
    }
    Ok(Some(flag))
}

fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Integer(number) => Some(number.to_string()),
        Value::Array(items) => Some(items.iter().map(text).collect::<Option<Vec<_>>>()?.join(",")),
        _ => None,
    }
}
