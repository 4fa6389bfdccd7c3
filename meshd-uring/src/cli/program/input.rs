//! A program's `--input` flags, and what they read.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::cli::{note, wrong_call};
use crate::programs::arrays;
use crate::programs::input::Input;
use crate::programs::table::{Columns, Table};

#[derive(clap::Args)]
pub(super) struct InputFlags {
    /// A numeric table, as CSV or .npy; or named arrays, as .npz, .safetensors or NAME=FILE
    #[arg(long, value_name = "[NAME=]FILE")]
    input: Vec<PathBuf>,
    /// Read only these of the table's columns, by number from 1 or by name, such as 1-4,7
    #[arg(long, value_name = "LIST", requires = "input")]
    columns: Option<Columns>,
}

/// The name, or none for a table. A file's own name may have a `=` too.
fn split(flag: &Path) -> (Option<&str>, &Path) {
    let bytes = flag.as_os_str().as_bytes();
    let named = bytes.iter().position(|&byte| byte == b'=').and_then(|at| {
        let name = str::from_utf8(&bytes[..at]).ok().filter(|name| !name.is_empty())?;
        Some((Some(name), Path::new(OsStr::from_bytes(&bytes[at + 1..]))))
    });
    named.filter(|_| !flag.exists()).unwrap_or((arrays::is_bundle(flag).then_some(""), flag))
}

impl InputFlags {
    pub(super) fn is_empty(&self) -> bool {
        self.input.is_empty()
    }

    /// `usual_name` is for one that has none, and would otherwise be the table.
    pub(super) fn read(&self, usual_name: Option<&str>) -> Result<Input> {
        let flags = self.input.iter().map(|flag| split(flag));
        let flags: Vec<_> = flags.map(|(name, path)| (name.or(usual_name), path)).collect();
        let tables = flags.iter().filter(|(name, _)| name.is_none()).count();
        if tables > 1 {
            return Err(wrong_call(
                "only one --input can go without a name; write the others as NAME=FILE",
            ));
        }
        let is_lone = matches!(flags[..], [(_, path)] if !arrays::is_bundle(path));
        if self.columns.is_some() && tables == 0 && !is_lone {
            return Err(wrong_call(
                "--columns is for the --input that has no name, or the only one",
            ));
        }
        let mut input = Input::default();
        for (name, path) in flags {
            let Some(name) = name else {
                input.table = Table::read(path, self.columns.as_ref())?;
                continue;
            };
            for array in input.arrays.read(name, path, self.columns.as_ref().filter(|_| is_lone))? {
                note(&format!("leaving out {array} in {path:?}, which holds no numbers"));
            }
        }
        Ok(input)
    }
}
