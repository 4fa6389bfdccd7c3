//! A list of what a directory holds, in which each file's content is named by its hash.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use meshd_client::control::frame;
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Files, links and directories in one manifest.
pub(super) const MAX_SYNC_FILES: usize = 1_000_000;

/// No true hash will ever start so.
const DEFERRED: &[u8] = b"follows the file";

/// BLAKE3.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    FromBytes,
    IntoBytes,
    Immutable,
)]
#[repr(transparent)]
pub(crate) struct Hash(pub(super) [u8; 32]);

impl Hash {
    /// Of a file that has not been read.
    pub(super) const UNKNOWN: Self = Self([0; 32]);

    /// Stands for the hash of a file that is first read as it is sent. The true hash follows its bytes.
    pub(super) fn deferred(path: &OsStr, file: &FileInfo) -> Self {
        let mut hash = Self::of(&[path.as_bytes(), [file.len, file.modified].as_bytes()].concat());
        hash.0[..DEFERRED.len()].copy_from_slice(DEFERRED);
        hash
    }

    pub(super) fn is_deferred(self) -> bool {
        self.0.starts_with(DEFERRED)
    }

    pub(super) fn of(bytes: &[u8]) -> Self {
        blake3::hash(bytes).into()
    }
}

impl From<blake3::Hash> for Hash {
    fn from(hash: blake3::Hash) -> Self {
        Self(hash.into())
    }
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FileInfo {
    pub hash: Hash,
    pub len: u64,
    /// In nanoseconds since 1970.
    pub modified: u64,
    pub mode: u16,
}

impl FileInfo {
    pub(super) fn modified_at(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.modified)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Directory { mode: u16 },
    Link(OsString),
    File(FileInfo),
}

impl Kind {
    pub(super) const USUAL_DIRECTORY: Self = Self::Directory { mode: 0o755 };

    pub(super) fn file(&self) -> Option<&FileInfo> {
        if let Self::File(file) = self { Some(file) } else { None }
    }

    pub(super) fn is_directory(&self) -> bool {
        matches!(self, Self::Directory { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub path: OsString,
    pub kind: Kind,
}

/// In the order of the paths' bytes, so a directory comes before what it holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Manifest(Vec<Entry>);

/// An entry begins with it. Its path follows, and then a link's target.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    kind: u8,
    mode: U16,
    path_len: U16,
    /// Of the file, or of the link's target.
    len: U64,
    modified: U64,
    hash: Hash,
}

const VERSION: u8 = 1;
const DIRECTORY: u8 = b'd';
const LINK: u8 = b'l';
const FILE: u8 = b'f';
/// On a stream, a manifest is blocks of this size, and then an empty one.
const BLOCK: usize = 1 << 20;

impl FromIterator<Entry> for Manifest {
    fn from_iter<I: IntoIterator<Item = Entry>>(entries: I) -> Self {
        let mut entries: Vec<_> = entries.into_iter().collect();
        entries.sort_by(|a, b| a.path.cmp(&b.path));
        entries.dedup_by(|a, b| a.path == b.path);
        Self(entries)
    }
}

impl Manifest {
    pub(super) fn entries(&self) -> &[Entry] {
        &self.0
    }

    pub(super) fn get(&self, path: &OsStr) -> Option<&Kind> {
        let at = self.0.binary_search_by(|entry| entry.path.as_os_str().cmp(path)).ok()?;
        Some(&self.0[at].kind)
    }

    /// Each with its index among the entries.
    pub(super) fn files(&self) -> impl Iterator<Item = (usize, &FileInfo)> {
        self.0.iter().enumerate().filter_map(|(index, entry)| Some((index, entry.kind.file()?)))
    }

    /// The index may come from a peer.
    pub(super) fn file(&self, index: usize) -> Result<(&OsStr, &FileInfo)> {
        let file = self.0.get(index).and_then(|it| Some((&*it.path, it.kind.file()?)));
        file.context("a file was asked for that is not listed")
    }

    pub(crate) fn file_count(&self) -> usize {
        self.files().count()
    }

    pub(crate) fn size(&self) -> u64 {
        self.files().map(|(_, file)| file.len).sum()
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION];
        for Entry { path, kind } in &self.0 {
            let none = FileInfo { hash: Hash::UNKNOWN, len: 0, modified: 0, mode: 0 };
            let (kind, file, target) = match kind {
                &Kind::Directory { mode } => (DIRECTORY, FileInfo { mode, ..none }, &[][..]),
                Kind::Link(to) => (LINK, FileInfo { len: to.len() as u64, ..none }, to.as_bytes()),
                &Kind::File(file) => (FILE, file, &[][..]),
            };
            let head = Head {
                kind,
                mode: file.mode.into(),
                path_len: u16::try_from(path.len()).expect("the kernel took this path").into(),
                len: file.len.into(),
                modified: file.modified.into(),
                hash: file.hash,
            };
            for part in [head.as_bytes(), path.as_bytes(), target] {
                bytes.extend_from_slice(part);
            }
        }
        bytes
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        const DAMAGED: &str = "a list of files is damaged";
        let Some((&VERSION, mut rest)) = bytes.split_first() else {
            bail!("{DAMAGED}, or is from a later release of mesh")
        };
        let mut entries: Vec<Entry> = Vec::new();
        while !rest.is_empty() {
            let head;
            (head, rest) = Head::read_from_prefix(rest).ok().context(DAMAGED)?;
            let mut text = |len: u64| -> Result<OsString> {
                let bytes = rest.split_off(..usize::try_from(len)?).context(DAMAGED)?;
                Ok(OsStr::from_bytes(bytes).into())
            };
            let path = text(head.path_len.get().into())?;
            let (len, mode) = (head.len.get(), head.mode.get() & 0o777);
            let kind = match head.kind {
                DIRECTORY => Kind::Directory { mode },
                LINK => Kind::Link(text(len)?),
                FILE => Kind::File(FileInfo {
                    hash: head.hash,
                    len,
                    modified: head.modified.get(),
                    mode,
                }),
                _ => bail!(DAMAGED),
            };
            let mut names = path.as_bytes().split(|&byte| byte == b'/');
            ensure!(names.all(|name| !matches!(name, b"" | b"." | b"..")), DAMAGED);
            ensure!(entries.last().is_none_or(|last| last.path < path), DAMAGED);
            entries.push(Entry { path, kind });
        }
        Ok(Self(entries))
    }

    pub(super) fn write(&self, mut to: impl Write) -> io::Result<()> {
        let bytes = self.encode();
        bytes.chunks(BLOCK).chain([&[][..]]).try_for_each(|it| frame::write_block(&mut to, it))
    }

    pub(super) fn read(mut from: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        loop {
            let block = frame::read_block(&mut from).context("a list of files broke off")?;
            if block.is_empty() {
                return Self::decode(&bytes);
            }
            bytes.extend(block);
        }
    }
}

/// `path` and the directories above it, from the inside out.
pub(super) fn lineage(path: &OsStr) -> impl Iterator<Item = &OsStr> {
    Path::new(path).ancestors().map(Path::as_os_str).filter(|it| !it.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Manifest {
        let file = FileInfo { hash: Hash([7; 32]), len: 258, modified: 5, mode: 0o644 };
        let kinds = [
            ("d/f", Kind::File(file)),
            ("l", Kind::Link("d".into())),
            ("d", Kind::USUAL_DIRECTORY),
        ];
        kinds.into_iter().map(|(path, kind)| Entry { path: path.into(), kind }).collect()
    }

    #[test]
    fn the_stored_form_is_as_released() {
        let (no_hash, hash) = ("00".repeat(32), "07".repeat(32));
        let stored = format!(
            "01 64 ed01 0100 0000000000000000 0000000000000000 {no_hash} 64 \
             66 a401 0300 0201000000000000 0500000000000000 {hash} 642f66 \
             6c 0000 0100 0100000000000000 0000000000000000 {no_hash} 6c 64"
        );
        let stored = hex::decode(stored.replace(' ', "")).unwrap();
        assert_eq!(sample().encode(), stored);
        assert_eq!(Manifest::decode(&stored).unwrap(), sample());
        assert!(Manifest::decode(&stored[..stored.len() - 1]).is_err());
    }

    #[test]
    fn a_path_that_leaves_the_directory_is_refused() {
        for path in ["/etc", "../up", "a/../../up", "a//b", ".", ""] {
            let manifest = Manifest(vec![Entry { path: path.into(), kind: Kind::USUAL_DIRECTORY }]);
            assert!(Manifest::decode(&manifest.encode()).is_err(), "{path}");
        }
    }
}
