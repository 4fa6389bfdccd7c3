//! The hashes of files that were read before, so that an unchanged file is not read again.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use blake3::hazmat::{self, ChainingValue, HasherExt, Mode};
use meshd_base::run_dir;
use meshd_base::threads::each;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::manifest::Hash;
use super::transfer::read_range;
use super::walk::Stamp;

/// In the store's directory.
pub(super) const DIRECTORY: &str = "hashes";
/// Two writes this close may give a file the same date. Some file systems count whole seconds.
pub(super) const FINE_TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_secs(2);
/// A file is halved this often for other threads, while its parts are longer than [`SUBTREE`].
const SPLITS: u32 = 2;
const SUBTREE: u64 = 4 << 20;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Known(Stamp, Hash);

pub(super) struct Hashes {
    file: PathBuf,
    /// With whether it was used since the loading.
    known: HashMap<Stamp, (Hash, bool)>,
    has_news: bool,
}

impl Hashes {
    /// Those of the files at or below `subject`.
    pub(super) fn load(state_dir: &Path, subject: &Path) -> Self {
        let name = Hash::of(subject.as_os_str().as_bytes()).to_string();
        let file = super::store::directory(state_dir).join(DIRECTORY).join(&name[..32]);
        let bytes = fs::read(&file).unwrap_or_default();
        let records = bytes.chunks_exact(size_of::<Known>()).flat_map(Known::read_from_bytes);
        let known = records.map(|Known(stamp, hash)| (stamp, (hash, false))).collect();
        Self { file, known, has_news: false }
    }

    pub(super) fn get(&mut self, stamp: Stamp) -> Option<Hash> {
        let (hash, is_used) = self.known.get_mut(&stamp)?;
        *is_used = true;
        Some(*hash)
    }

    /// The file had that hash at the time `seen`, or later.
    pub(super) fn note(&mut self, stamp: Stamp, hash: Hash, seen: SystemTime) {
        let modified = Duration::from_nanos(stamp.modified);
        let seen = seen.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let tick = if modified.subsec_nanos() == 0 { COARSE_TICK } else { FINE_TICK };
        if seen.abs_diff(modified) > tick {
            self.known.insert(stamp, (hash, true));
            self.has_news = true;
        }
    }

    /// A write through a mapping may leave a file's stamp as it was.
    pub(super) fn distrust(&self) {
        let _ = fs::remove_file(&self.file);
    }

    /// Of those that were used. A failure only costs time at the next run.
    pub(super) fn save(&mut self) {
        if std::mem::take(&mut self.has_news) {
            let _ = self.write();
        }
    }

    fn write(&self) -> Result<()> {
        let directory = self.file.parent().expect("it is in the store");
        run_dir::make_private(directory)?;
        let draft = tempfile::NamedTempFile::new_in(directory)?;
        let mut to = BufWriter::with_capacity(1 << 16, draft.as_file());
        for (&stamp, &(hash, _)) in self.known.iter().filter(|(_, (_, is_used))| *is_used) {
            to.write_all(Known(stamp, hash).as_bytes())?;
        }
        to.into_inner().map_err(std::io::IntoInnerError::into_error)?;
        draft.persist(&self.file)?;
        Ok(())
    }
}

/// Of the first `len` bytes. With `is_urgent`, a long file takes several cores.
pub(super) fn hash_file(file: &File, len: u64, is_urgent: bool) -> Result<Hash> {
    if !is_urgent || len <= SUBTREE {
        return Ok(hasher_of(file, 0..len)?.finalize().into());
    }
    let [left, right] = halves(file, 0..len, SPLITS)?;
    Ok(hazmat::merge_subtrees_root(&left, &right, Mode::Hash).into())
}

fn hasher_of(file: &File, range: Range<u64>) -> Result<blake3::Hasher> {
    let mut hasher = blake3::Hasher::new();
    hasher.set_input_offset(range.start);
    read_range(file, range, &mut |bytes| Ok(hasher.write_all(bytes)?))?;
    Ok(hasher)
}

/// BLAKE3 is a tree, so the two halves of any of its subtrees can be hashed at once.
fn halves(
    file: &File,
    Range { start, end }: Range<u64>,
    splits: u32,
) -> Result<[ChainingValue; 2]> {
    let middle = start + hazmat::left_subtree_len(end - start);
    let values = each([start..middle, middle..end].into_iter(), |half| {
        if splits == 1 || half.end - half.start <= SUBTREE {
            return Ok(hasher_of(file, half)?.finalize_non_root());
        }
        let [left, right] = halves(file, half, splits - 1)?;
        Ok(hazmat::merge_subtrees_non_root(&left, &right, Mode::Hash))
    });
    let values = values.into_iter().collect::<Result<Vec<_>>>()?;
    Ok([values[0], values[1]])
}

#[test]
fn a_file_that_is_hashed_in_parts_has_the_hash_of_the_whole() {
    let mut bytes = vec![0; 5 * usize::try_from(SUBTREE).unwrap()];
    bytes.iter_mut().step_by(997).zip((0..=250).cycle()).for_each(|(byte, value)| *byte = value);
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&bytes).unwrap();
    for len in [SUBTREE, SUBTREE + 1, 2 * SUBTREE + 1025, 5 * SUBTREE] {
        assert_eq!(
            hash_file(&file, len, true).unwrap(),
            Hash::of(&bytes[..len.try_into().unwrap()])
        );
    }
}
