//! A program's field: state that is shared out by rows.

mod fetch;
mod holding;
mod memory;
mod neighbours;
mod pause;

use std::ops::Range;

use anyhow::{Result, bail};
use mesh_core::MemberSet;
use meshd_client::control::Attachment;
use meshd_client::mailbox::Client;
use serde::{Deserialize, Serialize};

use super::share::share_of;
use crate::programs::arrays::{Array, Layout};
use fetch::Fetcher;
pub(crate) use fetch::{GetBytes, Open};
pub(crate) use holding::{Piece, Snapshot};
pub(super) use memory::Share;
pub(super) use pause::{Field, Pause};

/// The runners' part.
pub(super) const HOLDING_BYTES: usize = size_of::<holding::Holding>();

#[derive(Clone, PartialEq)]
pub(crate) struct FieldPlan {
    pub layout: Layout,
    pub halo: usize,
    /// `None` for zeros.
    pub start: Option<Array>,
}

/// An output that is still in its pieces.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FieldOutput {
    pub snapshot: Snapshot,
    pub layout: Layout,
}

impl FieldPlan {
    /// The first sharers, as many as can have a share as long as a halo.
    pub(super) fn owners(&self, sharers: MemberSet) -> MemberSet {
        sharers
            .iter()
            .take(self.layout.rows().checked_div(self.halo).unwrap_or(usize::MAX).max(1))
            .collect()
    }

    /// A share with its halos, as far as the field goes.
    fn with_halos(&self, rows: &Range<usize>) -> Range<usize> {
        let halo = if rows.is_empty() { 0 } else { self.halo };
        rows.start.saturating_sub(halo)..self.layout.rows().min(rows.end + halo)
    }
}

impl FieldOutput {
    /// From all its owners at once.
    pub(crate) fn gather(&self, open: Open<'_>) -> Result<Vec<u8>> {
        let Self { snapshot, layout } = self;
        let owners = MemberSet::from_bits(snapshot.owners);
        let mut bytes = vec![0; layout.bytes()];
        let mut rest = &mut bytes[..];
        let shares = owners.iter().map(|owner| {
            let share = share_of(owner, owners, layout.rows());
            (
                share.start,
                rest.split_off_mut(..share.len() * layout.row_bytes()).expect("the shares add up"),
            )
        });
        let holders = MemberSet::from_bits(snapshot.sharers);
        let fetch =
            |(first, into)| Fetcher::new(open).rows(*snapshot, layout, first, into, holders);
        meshd_base::threads::each(shares, fetch).into_iter().collect::<Result<()>>()?;
        Ok(bytes)
    }
}

/// How a runner reaches the other members.
#[derive(Clone, Copy)]
pub(crate) struct Members<'a> {
    pub group: &'a str,
    pub open: Open<'a>,
    pub attach: &'a (dyn Fn(Attachment) -> Result<Client> + Sync),
}

impl Members<'_> {
    pub(super) const NONE: Self = Self {
        group: "",
        open: &|_| bail!("there is no other member"),
        attach: &|_| bail!("there is no other member"),
    };
}

/// A save that the program was started from.
#[derive(Clone, Copy)]
pub(crate) struct SavedField<'a> {
    pub state: &'a [u8],
    pub rows: &'a [u8],
}
