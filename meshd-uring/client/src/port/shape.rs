//! What a port is called and how large it is, and how `--port` says so.

use std::str::FromStr;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use mesh_core::port::{SLOTS_OFFSET, Stamp};
use serde::{Deserialize, Serialize};

const MAX_PORT_NAME: usize = 48;
/// Bytes in a whole ring.
const MAX_PORT: usize = 1 << 30;
/// Unless told otherwise, a port holds the most records that fit both of these.
const USUAL_SLOTS: usize = 4096;
const USUAL_LEN: usize = 64 << 20;
/// One record may be unstable while the reader has another.
const FEWEST_SLOTS: usize = 2;

/// The size of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shape {
    /// The bytes in every record.
    pub record_len: usize,
    /// How many records it holds: a power of two, from 2.
    pub slots: usize,
}

impl Shape {
    /// It holds 4,096 records, or fewer if those would pass 64 MiB.
    pub fn new(record_len: usize) -> Self {
        let fitting = (USUAL_LEN / record_len.max(1)).clamp(FEWEST_SLOTS, USUAL_SLOTS);
        Self { record_len, slots: 1 << fitting.ilog2() }
    }

    /// The same with room for at least `slots` records.
    #[must_use]
    pub fn with_slots(self, slots: usize) -> Self {
        Self { slots: slots.clamp(FEWEST_SLOTS, MAX_PORT).next_power_of_two(), ..self }
    }

    #[doc(hidden)]
    pub fn stride(self) -> usize {
        (size_of::<Stamp>() + self.record_len.min(MAX_PORT)).next_multiple_of(64)
    }

    /// Of the ring, if it is within the limits.
    pub(super) fn memory_len(self) -> Result<usize> {
        ensure!(self.record_len > 0, "a record cannot be empty; give it 1 byte or more");
        ensure!(
            self == self.with_slots(self.slots),
            "a port holds a power of two of records, from 2"
        );
        let len = self.stride().checked_mul(self.slots).filter(|&len| len <= MAX_PORT);
        let len =
            len.context("a port is at most 1 GiB (MAX_PORT); use fewer or shorter records")?;
        Ok(SLOTS_OFFSET + len)
    }
}

pub fn check_name(name: &str) -> Result<()> {
    let is_plain = |letter: char| letter.is_alphanumeric() || "-_.".contains(letter);
    ensure!(
        (1..=MAX_PORT_NAME).contains(&name.len()) && name.chars().all(is_plain),
        "a port's name is 1 to {MAX_PORT_NAME} bytes (MAX_PORT_NAME) of letters, digits, - _ and ."
    );
    Ok(())
}

/// One of a program's ports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    pub name: String,
    /// The program writes it.
    pub is_out: bool,
    pub shape: Shape,
}

impl FromStr for Spec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let words: Vec<_> = text.split(':').map(str::trim).collect();
        let [way @ ("in" | "out"), name, size, ref slots @ ..] = words[..] else {
            bail!("write it as in:NAME:SIZE or out:NAME:SIZE, where SIZE is a record's");
        };
        check_name(name)?;
        let size = size.parse::<ByteSize>().map_err(|_| anyhow!("write the size as 64 or 8KiB"))?;
        let mut shape = Shape::new(size.as_u64().try_into()?);
        if !slots.is_empty() {
            let slots = slots.join(":").parse().ok().filter(|&slots| slots > 0);
            shape = shape.with_slots(slots.context("after the size comes a number of records")?);
        }
        shape.memory_len()?;
        Ok(Self { name: name.into(), is_out: way == "out", shape })
    }
}

#[test]
fn a_spec_gives_the_records_size_and_may_give_their_number() {
    let shape =
        |text: &str| text.parse().map(|Spec { shape, .. }| (shape.record_len, shape.slots)).ok();
    assert_eq!(shape("in:a:64"), Some((64, 4096)));
    assert_eq!(shape("out:b.1:3MiB"), Some((3 << 20, 16)));
    assert_eq!(shape("in:a:8KiB:100"), Some((8192, 128)));
    let wrong =
        ["in:a", "up:a:1", "in::1", "in:a b:1", "in:a:0", "in:a:-1", "in:a:1GiB", "in:a:1:0"];
    for text in wrong.into_iter().chain(["in:a:1:99999999999", "in:a:15EiB", "in:a:1:2:3"]) {
        assert_eq!(shape(text), None, "{text}");
    }
}
