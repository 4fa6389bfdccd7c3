//! NumPy's `.npy` and `.npz`, with the elements as they are.

use std::io::{Read, Seek, Write};

use anyhow::{Context, Result, anyhow, ensure};
use meshd_base::user_text::excerpt;
use npyz::{DType, Order};

use super::{Adder, Element, Layout};
use crate::programs::table::npy::{MAGIC, read_header};

#[derive(Debug, thiserror::Error)]
#[error("its elements are {0}, which are no numbers; convert it with astype")]
struct NoNumbers(String);

pub(super) fn read(mut from: impl Read, name: &str, adder: &mut Adder<'_>) -> Result<()> {
    let header = read_header(&mut from)?;
    let DType::Plain(described) = header.dtype() else { Err(NoNumbers("records".into()))? };
    let described = described.to_string();
    let element = Element::from_numpy(&described[1..]).ok_or(NoNumbers(excerpt(&described)))?;
    let shape = header.shape().iter().map(|&len| len.try_into()).collect::<Result<_, _>>()?;
    let layout = Layout::new(element, shape)?;

    let bytes = adder.add(name, layout.clone(), &mut from)?;
    // In a bundle, this read also checks the checksum.
    ensure!(from.read(&mut [0])? == 0, "more data follows the array; save one array a file");
    if described.starts_with('>') {
        let numbers = if matches!(element, Element::C64 | Element::C128) { 2 } else { 1 };
        bytes.chunks_exact_mut(element.bytes() / numbers).for_each(<[u8]>::reverse);
    }
    if header.order() == Order::Fortran {
        to_c_order(bytes, &layout);
    }
    Ok(())
}

fn to_c_order(bytes: &mut [u8], Layout { element, shape }: &Layout) {
    let (given, size) = (bytes.to_vec(), element.bytes());
    for (place, element) in bytes.chunks_exact_mut(size).enumerate() {
        // The same indices, with the first in place of the last as the fastest.
        let reverse = |(rest, at), &len| (rest / len, at * len + rest % len);
        let (_, at) = shape.iter().rev().fold((place, 0), reverse);
        element.copy_from_slice(&given[at * size..][..size]);
    }
}

pub(super) fn read_bundle(from: impl Read + Seek, adder: &mut Adder<'_>) -> Result<()> {
    let damaged = |error| anyhow!("it is no whole .npz ({error}); save it again with numpy.savez");
    let mut archive = zip::ZipArchive::new(from).map_err(damaged)?;
    ensure!(!archive.is_empty(), "it has no array; give numpy.savez some");
    for index in 0..archive.len() {
        let file = archive.by_index(index).map_err(damaged)?;
        let name = String::from_utf8_lossy(file.name_raw()).into_owned();
        let name = name.strip_suffix(".npy").unwrap_or(&name);
        match read(file, name, adder) {
            Err(error) if error.is::<NoNumbers>() => adder.left_out.push(excerpt(name)),
            read => read.with_context(|| format!("in {}", excerpt(name)))?,
        }
    }
    Ok(())
}

/// A type that NumPy lacks is written as unsigned integers with the same bits.
pub(crate) fn write(
    Layout { element, shape }: &Layout,
    bytes: &[u8],
    mut to: impl Write,
) -> Result<()> {
    let kind = element.numpy().unwrap_or(format!("u{}", element.bytes()));
    let shape: String = shape.iter().map(|len| format!("{len}, ")).collect();
    let header = format!("{{'descr': '<{kind}', 'fortran_order': False, 'shape': ({shape}), }}");
    // After the magic, the version and this length, it ends at a multiple of 64.
    let len = (10 + header.len() + 1).next_multiple_of(64) - 10;
    to.write_all(&[MAGIC, &[1, 0], &u16::try_from(len)?.to_le_bytes()].concat())?;
    to.write_all(format!("{header:<0$}\n", len - 1).as_bytes())?;
    Ok(to.write_all(bytes)?)
}
