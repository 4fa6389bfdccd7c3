//! The secret that a fleet's members share, and its file.

use std::fmt;
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use meshd_base::Error;

/// Whoever has it is trusted as the fleet's user. It never prints.
#[derive(Clone)]
pub struct Key(#[doc(hidden)] pub [u8; 32]);

impl Key {
    /// A new random key.
    pub fn generate() -> Self {
        Self(meshd_base::random::bytes())
    }

    /// Reads a file that `mesh keygen` wrote. Only its owner may have access to it.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        Self::read_file(path)
            .with_context(|| format!("cannot use the key {path:?}"))
            .map_err(Error::setup)
    }

    fn read_file(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                anyhow!("no such file; make one with `mesh keygen FILE`, and copy it to every host")
            }
            _ => anyhow!("{error}; give --key a file of your own"),
        })?;
        let metadata = file.metadata()?;
        ensure!(!metadata.is_dir(), "it is a directory; name the file that `mesh keygen` wrote");
        let mode = metadata.permissions().mode() & 0o777;
        ensure!(mode & 0o077 == 0, "others have access to it (mode {mode:o}); `chmod 600` it");
        let mut bytes = Vec::new();
        file.take(4096).read_to_end(&mut bytes)?;
        let mut key = [0; 32];
        hex::decode_to_slice(encoding_rs::UTF_8.decode(&bytes).0.trim(), &mut key)
            .map_err(|_| anyhow!("it is not 64 hex digits; make one with `mesh keygen FILE`"))?;
        Ok(Self(key))
    }

    /// Writes a new file of mode 0600. A file that exists is left as it is.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        let file = File::options().write(true).create_new(true).mode(0o600).open(path);
        let fill = |mut file: File| {
            let written = self.write_to(&mut file).and_then(|()| file.sync_all());
            // Or the next try would find it in its way.
            written.inspect_err(|_| _ = std::fs::remove_file(path))
        };
        file.and_then(fill).map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::AlreadyExists => "remove it first if no fleet uses it",
                _ => "choose another path",
            };
            Error::Setup(format!("cannot write the key {path:?}: {error}; {remedy}"))
        })
    }

    #[doc(hidden)]
    pub fn write_to(&self, mut out: impl Write) -> std::io::Result<()> {
        writeln!(out, "{}", hex::encode(self.0))
    }
}

impl From<[u8; 32]> for Key {
    /// The bytes must be random, not a password.
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}
