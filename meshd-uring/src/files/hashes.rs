//! The hashes of files that were read before, so that an unchanged file is not read again.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use meshd_base::run_dir;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::manifest::Hash;
use super::transfer::read_range;
use super::walk::Stamp;

/// In the store's directory.
pub(super) const DIRECTORY: &str = "hashes";
/// Two writes this close may give a file the same date. Some file systems count whole seconds.
const FINE_TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_secs(2);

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

/// Of the first `len` bytes, which `to` gets too.
pub(super) fn hash_file(file: &File, len: u64, to: &mut dyn FnMut(&[u8])) -> Result<Hash> {
    let mut hasher = blake3::Hasher::new();
    read_range(file, 0..len, &mut |bytes| {
        hasher.update(bytes);
        to(bytes);
        Ok(())
    })?;
    Ok(hasher.finalize().into())
}
