//! What a command must print, and how it must end.

use std::process::Command;

use anyhow::{Result, ensure};
use mesh_rack::shell;

/// Its exit code, and all that it printed.
pub fn outcome(command: &mut Command) -> Result<(Option<i32>, String)> {
    let output = command.output()?;
    let said = [output.stdout, output.stderr].concat();
    Ok((output.status.code(), String::from_utf8_lossy(&said).into()))
}

/// It exits with `code`, and prints each of `words` somewhere. Returns all that it printed.
pub fn expect(command: &mut Command, code: i32, words: &[&str]) -> Result<String> {
    let (got, said) = outcome(command)?;
    ensure!(
        got == Some(code) && words.iter().all(|word| said.contains(word)),
        "{command:?} gave {got:?}, without {words:?}:\n{said}"
    );
    Ok(said)
}

/// It succeeds, and its sorted output is `lines`.
pub fn expect_lines(command: &mut Command, lines: impl Iterator<Item = String>) -> Result<()> {
    let output = shell::read(command)?;
    let mut got: Vec<_> = output.lines().collect();
    got.sort_unstable();
    ensure!(lines.eq(got), "{command:?} printed:\n{output}");
    Ok(())
}

/// It exits with `code`, and mesh's own line on standard error has the `cause`.
pub fn expect_failure(command: &mut Command, code: i32, cause: &str) -> Result<()> {
    let output = command.output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    let summary = said.lines().find(|line| line.starts_with("mesh:")).unwrap_or_default();
    ensure!(
        output.status.code() == Some(code) && summary.contains(cause),
        "{command:?} ended with {}:\n{said}",
        output.status
    );
    Ok(())
}
