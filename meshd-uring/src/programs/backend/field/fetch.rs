//! Getting a snapshot's bytes from the members that hold them. Their agents serve them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, ensure};
use mesh_core::{MemberId, MemberSet};
use meshd_client::control::call::Call;
use meshd_client::impl_call;
use serde::{Deserialize, Serialize};

use super::holding::{Piece, Snapshot};
use crate::programs::arrays::Layout;
use crate::programs::backend::share::share_of;

/// Of silence. A member that has died is out of the view long before.
const TIMEOUT: Duration = Duration::from_secs(20);
const BUFFER: usize = 256 << 10;

/// One of a series on a stream. If the reply is true, those bytes of the piece follow.
#[derive(Serialize, Deserialize)]
pub(crate) struct GetBytes {
    pub piece: Piece,
    pub start: u64,
    pub end: u64,
}
impl_call!(GetBytes => bool);

pub(crate) type Open<'a> = &'a (dyn Fn(MemberId) -> Result<UnixStream> + Sync);

pub(crate) struct Fetcher<'a> {
    /// Those that are here.
    pub(super) pieces: BTreeMap<Piece, File>,
    open: Open<'a>,
    /// They stay open, since a new one costs its member a process.
    streams: BTreeMap<MemberId, UnixStream>,
}

impl<'a> Fetcher<'a> {
    pub(crate) fn new(open: Open<'a>) -> Self {
        Self { pieces: BTreeMap::new(), open, streams: BTreeMap::new() }
    }

    /// Fills `into` with whole rows from `first` on, from holders that are `among` these.
    pub(crate) fn rows(
        &mut self,
        snapshot: Snapshot,
        layout: &Layout,
        first: usize,
        into: &mut [u8],
        among: MemberSet,
    ) -> Result<()> {
        let (rows, row_bytes) = (layout.rows(), layout.row_bytes());
        let wanted = first * row_bytes..first * row_bytes + into.len();
        for piece in snapshot.pieces() {
            let share = share_of(piece.owner(), MemberSet::from_bits(snapshot.owners), rows);
            let (start, end) =
                (wanted.start.max(share.start * row_bytes), wanted.end.min(share.end * row_bytes));
            if start < end {
                let at = snapshot.state_len + start - share.start * row_bytes;
                self.bytes(piece, at, &mut into[start - wanted.start..end - wanted.start], among)?;
            }
        }
        Ok(())
    }

    pub(super) fn bytes(
        &mut self,
        piece: Piece,
        at: usize,
        into: &mut [u8],
        among: MemberSet,
    ) -> Result<()> {
        if let Some(file) = self.pieces.get(&piece) {
            return Ok(file.read_exact_at(into, at as u64)?);
        }
        self.ask_holders(piece, at..at + into.len(), among, |mut stream| stream.read_exact(into))
    }

    /// Makes a piece of `len` bytes one of those that are here.
    pub(super) fn take(&mut self, piece: Piece, len: usize, mut file: File) -> Result<()> {
        self.ask_holders(piece, 0..len, MemberSet::EMPTY.with(piece.owner()), |stream| {
            // An earlier attempt may have written some.
            file.rewind()?;
            let copied = io::copy(
                &mut BufReader::with_capacity(BUFFER, stream.take(len as u64)),
                &mut file,
            )?;
            if copied == len as u64 { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
        })?;
        self.pieces.insert(piece, file);
        Ok(())
    }

    fn ask_holders(
        &mut self,
        piece: Piece,
        range: Range<usize>,
        among: MemberSet,
        mut read: impl FnMut(&UnixStream) -> io::Result<()>,
    ) -> Result<()> {
        let request = GetBytes { piece, start: range.start as u64, end: range.end as u64 };
        let mut ask = |stream: UnixStream| -> Result<UnixStream> {
            stream.set_read_timeout(Some(TIMEOUT))?;
            ensure!(request.call(&stream)?, "it no longer has that copy");
            read(&stream)?;
            Ok(stream)
        };
        let mut failure = anyhow::anyhow!("the members that held it have gone");
        for holder in piece.holders().into_iter().filter(|&it| among.contains(it)) {
            // A stream that was kept may lead to an earlier life of that member.
            let kept = self.streams.remove(&holder).and_then(|stream| ask(stream).ok());
            match kept.map_or_else(|| ask((self.open)(holder)?), Ok) {
                Ok(stream) => {
                    self.streams.insert(holder, stream);
                    return Ok(());
                }
                Err(error) => failure = error.context(format!("on member {holder}")),
            }
        }
        Err(failure.context(format!("cannot get member {}'s share of the field", piece.owner)))
    }
}
