//! A program with its directory, limits, arguments and variables, laid out as `execve` wants them.

use std::ffi::CStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use meshd_client::control::frame::MAX_BLOCK;

use super::Environment;
use super::limits::Limits;

/// The program, the directory, the limits, the number of arguments, those, and the variables, each
/// ended by NUL.
pub(crate) struct Invocation(pub(super) Vec<u8>);

pub(super) struct Parts<'a> {
    pub program: &'a CStr,
    pub directory: &'a CStr,
    pub limits: Limits,
    pub arguments: Vec<&'a CStr>,
    pub variables: Vec<&'a CStr>,
}

impl Invocation {
    pub(crate) fn new(
        program: &CStr,
        arguments: &[impl AsRef<[u8]>],
        environment: &Environment,
        directory: &Path,
    ) -> Result<Self> {
        let (limits, count) =
            (serde_json::to_vec(&environment.limits)?, arguments.len().to_string());
        let head =
            [program.to_bytes(), directory.as_os_str().as_bytes(), &limits, count.as_bytes()];
        let mut words = Vec::from(head);
        words.extend(arguments.iter().map(AsRef::as_ref));
        words.extend(environment.variables());
        ensure!(
            !words.iter().any(|word| word.contains(&0)),
            "an argument or a variable has a NUL byte; pass it in a file"
        );
        // So that the last one is ended too.
        words.push(b"");
        let bytes = words.join(&0);
        ensure!(bytes.len() <= MAX_BLOCK, "its arguments are too long; pass them in a file");
        Ok(Self(bytes))
    }

    pub(super) fn parts(&self) -> Result<Parts<'_>> {
        let mut rest = &self.0[..];
        let mut words = std::iter::from_fn(|| {
            let word = CStr::from_bytes_until_nul(rest).ok()?;
            rest = &rest[word.count_bytes() + 1..];
            Some(word)
        });
        let mut next = || words.next().context("an invocation is cut short");
        let (program, directory) = (next()?, next()?);
        let limits = serde_json::from_slice(next()?.to_bytes())?;
        let count = next()?.to_str()?.parse()?;
        let arguments = words.by_ref().take(count).collect();
        Ok(Parts { program, directory, limits, arguments, variables: words.collect() })
    }
}

#[test]
fn empty_words_keep_their_places_and_a_nul_is_refused() {
    let (environment, root) = (Environment::parse(b"A=\0B=x=y\0"), Path::new("/"));
    let invocation = Invocation::new(c"/bin/p", &["p", "", "A=1"], &environment, root).unwrap();
    let Parts { program, directory, arguments, variables, .. } = invocation.parts().unwrap();
    assert_eq!((program, directory), (c"/bin/p", c"/"));
    assert_eq!((arguments, variables), (vec![c"p", c"", c"A=1"], vec![c"A=", c"B=x=y"]));
    assert!(Invocation::new(c"/bin/p", &["a\0b"], &environment, root).is_err());
}
