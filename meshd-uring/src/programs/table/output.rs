//! Where a table goes, and getting it there without harming what was there before.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Access, access};

pub(super) enum Destination {
    /// Opening `/dev/stdout` anew would give a second offset into a redirected file.
    Stdout,
    /// A device, a pipe or an inherited descriptor: there is nothing to rename over.
    Stream(PathBuf),
    /// A file, written beside its final name and renamed once whole.
    File { directory: PathBuf, path: PathBuf },
}

impl Destination {
    /// Fails if `path` cannot be written. Changes nothing.
    pub(super) fn of(path: &Path) -> Result<Destination> {
        if path == Path::new("/dev/stdout") {
            return Ok(Destination::Stdout);
        }
        let metadata = match fs::metadata(path) {
            Ok(metadata) => metadata,
            Err(error) if error.kind() == ErrorKind::NotFound => return Self::file(path),
            Err(error) => bail!("{error}; choose another path"),
        };
        ensure!(!metadata.is_dir(), "it is a directory; name a file in it");
        access(path, Access::WRITE_OK).ok().context("it is read-only; choose another path")?;
        let inherited = ["/dev/stderr", "/dev/fd", "/proc"].iter().any(|p| path.starts_with(p));
        if inherited || !metadata.is_file() {
            return Ok(Destination::Stream(path.to_owned()));
        }
        // A link stays a link: its target is what gets replaced.
        Self::file(&path.canonicalize()?)
    }

    fn file(path: &Path) -> Result<Destination> {
        let names_directory = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        ensure!(!names_directory, "it names a directory; name a file");
        let path = std::path::absolute(path)?;
        let directory = path.parent().context("it names no file")?.to_owned();
        ensure!(directory.is_dir(), "there is no directory {directory:?}; create it first");
        if let Err(error) = access(&directory, Access::WRITE_OK | Access::EXEC_OK) {
            bail!("the directory {directory:?} is not writable: {error}; choose another");
        }
        Ok(Destination::File { directory, path })
    }

    pub(super) fn write(self, encode: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        match self {
            Destination::Stdout => encode(&mut io::stdout().lock()),
            Destination::Stream(path) => encode(&mut File::options().append(true).open(path)?),
            Destination::File { directory, path } => {
                let mut draft = tempfile::Builder::new()
                    .permissions(Permissions::from_mode(0o666))
                    .tempfile_in(directory)?;
                if let Ok(old) = fs::metadata(&path) {
                    draft.as_file().set_permissions(old.permissions())?;
                }
                encode(draft.as_file_mut())?;
                draft.as_file().sync_all()?;
                draft.persist(path).map_err(|failure| failure.error)?;
                Ok(())
            }
        }
    }
}
