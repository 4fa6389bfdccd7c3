//! The safetensors format: the length of a header, that header in JSON, and the tensors with no gaps.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Context, Result, anyhow, ensure};
use meshd_base::user_text::excerpt;
use serde::Deserialize;
use serde_json::Value;

use super::{Adder, Element, Layout};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const DAMAGED: &str = "it is no whole .safetensors file; save or fetch it again";

#[derive(Deserialize)]
struct Tensor {
    dtype: Value,
    shape: Vec<usize>,
    data_offsets: [usize; 2],
}

pub(super) fn read(mut from: impl Read, adder: &mut Adder<'_>) -> Result<()> {
    let mut len = [0; 8];
    ensure!(
        from.read_exact(&mut len).is_ok() && u64::from_le_bytes(len) <= MAX_HEADER_BYTES,
        DAMAGED
    );
    let mut header = Vec::new();
    (&mut from).take(u64::from_le_bytes(len)).read_to_end(&mut header)?;
    let mut header: BTreeMap<String, Value> =
        serde_json::from_slice(&header).ok().context(DAMAGED)?;
    header.remove("__metadata__");
    ensure!(!header.is_empty(), "it has no tensor; save some in it");

    let described = |(name, tensor)| Some((name, Tensor::deserialize(tensor).ok()?));
    let mut tensors: Vec<_> =
        header.iter().map(described).collect::<Option<_>>().context(DAMAGED)?;
    tensors.sort_by_key(|(_, tensor)| tensor.data_offsets);
    let mut at = 0;
    for (name, Tensor { dtype, shape, data_offsets }) in tensors {
        let element = Element::deserialize(&dtype).map_err(|_| {
            anyhow!("{} has the type {}; convert it", excerpt(name), excerpt(&dtype.to_string()))
        })?;
        let layout =
            Layout::new(element, shape).with_context(|| format!("in {}", excerpt(name)))?;
        ensure!(data_offsets == [at, at + layout.bytes()], DAMAGED);
        at += adder.add(name, layout, &mut from)?.len();
    }
    ensure!(from.read(&mut [0])? == 0, DAMAGED);
    Ok(())
}
