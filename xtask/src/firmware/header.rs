//! Generates mesh_core.h from the C library's source.

use std::fs;

use anyhow::{Result, anyhow, bail};

use super::WORKSPACE;
use crate::root;

const PATH: &str = "c/include/mesh_core.h";

fn generate() -> Result<Vec<u8>> {
    let library = root().join(WORKSPACE).join("c");
    let config =
        cbindgen::Config::from_file(library.join("cbindgen.toml")).map_err(|why| anyhow!(why))?;
    let builder = cbindgen::Builder::new().with_config(config).with_src(library.join("src/lib.rs"));
    let mut header = Vec::new();
    builder.generate()?.write(&mut header);
    Ok(header)
}

/// Writes a stale header anew, and fails so that it gets committed.
pub(super) fn refresh() -> Result<()> {
    let (path, header) = (root().join(WORKSPACE).join(PATH), generate()?);
    if fs::read(&path).is_ok_and(|committed| committed == header) {
        return Ok(());
    }
    fs::write(&path, header)?;
    bail!("{WORKSPACE}/{PATH} was stale, and is written anew; commit it, and run this again")
}

/// The names of the functions that it declares.
pub(super) fn functions() -> Result<Vec<String>> {
    let header = String::from_utf8(generate()?)?;
    let names = header.split([' ', '*']).filter_map(|word| Some(word.split_once('(')?.0));
    Ok(names.filter(|name| name.starts_with("mesh_core_")).map(String::from).collect())
}

#[test]
fn the_committed_header_is_current() {
    let committed = fs::read(root().join(WORKSPACE).join(PATH)).unwrap();
    assert!(committed == generate().unwrap(), "{PATH} is stale: run `cargo xtask firmware`");
}
