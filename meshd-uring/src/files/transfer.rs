//! Moving the contents of a manifest from a source to a sink.
//!
//! The sink says which contents it lacks, and how much of each it has already. Those follow in the
//! manifest's order, as blocks. Each is checked against its hash before the sink takes it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use meshd_client::control::frame;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::manifest::{FileInfo, Hash, Manifest};
use super::partial::Partial;

/// A content of up to this many bytes is handled in memory, and is never resumed.
pub(super) const SMALL: u64 = 64 << 10;
/// It stays in a core's cache between the read, the hash and the write.
const BLOCK: usize = 256 << 10;
/// Runs of small contents go in writes of this size. A whole block passes the buffer by.
const BUFFER: usize = 64 << 10;
/// Files that one transfer resumes. Each holds a descriptor.
const MAX_RESUMED: usize = 16;

pub(super) type Output<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

pub(super) trait Source {
    /// Gives `to` the file's bytes, starting at `from`, and then in one piece any deferred hash.
    fn read(&mut self, path: &OsStr, file: &FileInfo, from: u64, to: Output<'_>) -> Result<()>;
}

/// It is the source of those contents that it does not lack. Files are named by their indices.
pub(super) trait Sink: Source {
    /// The first file of each content that it lacks.
    fn lacking(&mut self, manifest: &Manifest) -> Result<Vec<usize>>;
    /// Where large files arrive, and whether they will be synced.
    fn partials(&self) -> (PathBuf, bool);
    fn put_small(&mut self, index: usize, file: &FileInfo, bytes: &[u8]) -> Result<()>;
    fn put_large(&mut self, index: usize, file: &FileInfo, partial: &Partial) -> Result<()>;
    fn commit(&mut self) -> Result<()>;
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Want {
    index: U64,
    from: U64,
}

impl Want {
    pub(super) fn index(self) -> usize {
        self.index.get().try_into().unwrap_or(usize::MAX)
    }

    pub(super) fn from(self) -> u64 {
        self.from.get()
    }

    pub(super) fn read_all(from: impl Read) -> io::Result<Vec<Self>> {
        let block = frame::read_block(from)?;
        Ok(block.chunks(size_of::<Self>()).flat_map(Self::read_from_bytes).collect())
    }
}

pub(super) fn read_range(file: &File, range: Range<u64>, to: Output<'_>) -> Result<()> {
    let piece =
        |at: u64| usize::try_from(range.end.saturating_sub(at)).map_or(BLOCK, |it| it.min(BLOCK));
    let (mut at, mut buffer) = (range.start, vec![0; piece(range.start)]);
    while let len @ 1.. = piece(at) {
        file.read_exact_at(&mut buffer[..len], at)?;
        to(&buffer[..len])?;
        at += len as u64;
    }
    Ok(())
}

/// The sending end. It outlasts its receiver, for a member that passes on what it takes itself.
pub(super) struct Outlet<W: Write> {
    /// `None` once the receiver has gone.
    to: Option<BufWriter<W>>,
}

impl<W: Write> Outlet<W> {
    pub(super) fn new(to: Option<W>) -> Self {
        Self { to: to.map(|to| BufWriter::with_capacity(BUFFER, to)) }
    }

    fn with(&mut self, write: impl FnOnce(&mut BufWriter<W>) -> io::Result<()>) {
        if let Some(broken) = self.to.take_if(|to| write(to).is_err()) {
            // Dropping it would try the write again.
            drop(broken.into_parts());
        }
    }

    pub(super) fn put(&mut self, bytes: &[u8]) {
        for block in bytes.chunks(BLOCK) {
            self.with(|to| frame::write_block(to, block));
        }
    }

    pub(super) fn flush(&mut self) {
        self.with(Write::flush);
    }

    /// Tells the receiver that a refusal follows in place of the rest.
    pub(super) fn break_off(&mut self) {
        self.with(|to| frame::write_block(to, &[]));
        self.flush();
    }

    /// It fails only if the source does.
    pub(super) fn send(
        &mut self,
        manifest: &Manifest,
        want: Want,
        source: &mut dyn Source,
    ) -> Result<()> {
        let (path, file) = manifest.file(want.index())?;
        if self.to.is_none() {
            return Ok(());
        }
        let sent = source.read(path, file, want.from(), &mut |bytes| {
            self.put(bytes);
            self.to.as_ref().map(drop).context("the receiver has gone")
        });
        if self.to.is_some() { sent } else { Ok(()) }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the sender broke off in {0:?}; see `mesh status`")]
struct BrokeOff(PathBuf);

/// The receiving end of a stream. It must be read in the order of the wants.
pub(super) struct Inlet<R> {
    from: BufReader<R>,
    block: Vec<u8>,
}

impl<R: Read> Inlet<R> {
    pub(super) fn new(from: R) -> Self {
        Self { from: BufReader::with_capacity(BUFFER, from), block: vec![0; BLOCK] }
    }
}

impl<R: Read> Source for Inlet<R> {
    fn read(&mut self, path: &OsStr, file: &FileInfo, mut from: u64, to: Output<'_>) -> Result<()> {
        let broke_off = || BrokeOff(path.into());
        let trailer = if file.hash.is_deferred() { size_of::<Hash>() as u64 } else { 0 };
        while from < file.len + trailer {
            let mut len = [0; 4];
            self.from.read_exact(&mut len).ok().with_context(broke_off)?;
            let len = u32::from_le_bytes(len) as usize;
            if len == 0 {
                let why = frame::read::<Result<(), String>>(&mut self.from).ok();
                bail!(why.and_then(Result::err).with_context(broke_off)?);
            }
            let block = self.block.get_mut(..len).with_context(broke_off)?;
            self.from.read_exact(block).ok().with_context(broke_off)?;
            to(block)?;
            from += len as u64;
        }
        Ok(())
    }
}

/// A sink's side of one transfer.
pub(super) struct Intake<'a> {
    pub sink: &'a mut dyn Sink,
    manifest: &'a Manifest,
    pub wants: Vec<Want>,
    resumed: HashMap<usize, Partial>,
    /// Of the bytes that are wanted.
    pub done: u64,
    pub total: u64,
}

impl<'a> Intake<'a> {
    pub(super) fn begin(sink: &'a mut dyn Sink, manifest: &'a Manifest) -> Result<Self> {
        let (mut wants, mut resumed, mut total) = (Vec::new(), HashMap::new(), 0);
        let (directory, _) = sink.partials();
        for index in sink.lacking(manifest)? {
            let (path, file) = manifest.file(index)?;
            let may_resume = file.len > SMALL && resumed.len() < MAX_RESUMED;
            let resume = || {
                [file.hash, Hash::deferred(path, file)]
                    .into_iter()
                    .find_map(|it| Partial::resume(&directory, it))
            };
            let partial = may_resume.then(resume).flatten().filter(|it| it.len < file.len);
            let from = partial.as_ref().map_or(0, |partial| partial.len);
            resumed.extend(partial.map(|partial| (index, partial)));
            wants.push(Want { index: (index as u64).into(), from: from.into() });
            total += file.len - from;
        }
        Ok(Self { sink, manifest, wants, resumed, done: 0, total })
    }

    pub(super) fn send_wants(&self, to: impl Write) -> io::Result<()> {
        frame::write_block(to, self.wants.as_bytes())
    }

    /// `watch` sees all the file's bytes from its start, and how far the whole transfer is.
    pub(super) fn take(
        &mut self,
        want: Want,
        source: &mut dyn Source,
        watch: &mut dyn FnMut(&[u8], u64),
    ) -> Result<()> {
        let (index, (path, file)) = (want.index(), self.manifest.file(want.index())?);
        let mismatch = || {
            anyhow!("{path:?} changed while it was copied, or was damaged on the way; try again")
        };
        if file.len <= SMALL {
            let mut bytes = Vec::new();
            source.read(path, file, 0, &mut |piece| Ok(bytes.write_all(piece)?))?;
            let (content, trailer) =
                bytes.split_at_checked(file.len.try_into()?).ok_or_else(mismatch)?;
            let hash = Hash::read_from_bytes(trailer).unwrap_or(file.hash);
            ensure!(Hash::of(content) == hash, mismatch());
            self.done += file.len;
            watch(&bytes, self.done);
            return self.sink.put_small(index, &FileInfo { hash, ..*file }, content);
        }
        let (directory, will_sync) = self.sink.partials();
        let cannot_write = || format!("cannot write {path:?} in {directory:?}");
        let resumed = self.resumed.remove(&index);
        let partial = resumed.map_or_else(|| Partial::create(&directory, file.hash), Ok);
        let (mut partial, mut hasher) =
            (partial.with_context(cannot_write)?, blake3::Hasher::new());
        read_range(&partial.file, 0..partial.len, &mut |bytes| {
            hasher.update(bytes);
            watch(bytes, self.done);
            Ok(())
        })?;
        let mut hash = file.hash;
        let read = source.read(path, file, want.from(), &mut |bytes| {
            if partial.len == file.len {
                hash = Hash::read_from_bytes(bytes).unwrap_or(hash);
                watch(bytes, self.done);
                return Ok(());
            }
            self.done += bytes.len() as u64;
            watch(bytes, self.done);
            hasher.update(bytes);
            partial.append(bytes, will_sync).with_context(cannot_write)
        });
        let flushed = partial.flush().with_context(cannot_write);
        let taken = match read.and(flushed) {
            // What has arrived stays for the next transfer.
            Err(error) if error.is::<BrokeOff>() => return Err(error),
            Ok(()) if Hash::from(hasher.finalize()) != hash => Err(mismatch()),
            read => read
                .and_then(|()| self.sink.put_large(index, &FileInfo { hash, ..*file }, &partial)),
        };
        taken.inspect_err(|_| _ = fs::remove_file(&partial.path))
    }

    /// All that is wanted. `progress` is told how many bytes have come, and of how many.
    pub(super) fn take_all(
        mut self,
        source: &mut dyn Source,
        progress: &dyn Fn(u64, u64),
    ) -> Result<()> {
        let total = self.total;
        for want in std::mem::take(&mut self.wants) {
            self.take(want, source, &mut |_, done| progress(done, total))?;
        }
        self.sink.commit()
    }
}
