//! What AEGIS-128L alone costs.

use std::time::Instant;

use aegis::aegis128l::Aegis128L;
use anyhow::{Context, Result};

/// Microseconds to seal `bytes` and to open as many, in a buffer that stays in the cache.
pub(super) fn time(bytes: usize) -> Result<f64> {
    let (cipher, mut buffer) =
        (Aegis128L::<16>::new(&[7; 16], &[0; 16]), vec![0; bytes.min(64 << 10)]);
    let (passes, began) = (((16 << 20) / buffer.len()).min(20_000), Instant::now());
    for _ in 0..passes {
        let tag = cipher.encrypt_in_place(&mut buffer, &[]);
        cipher.decrypt_in_place(&mut buffer, &tag, &[]).ok().context("a record did not open")?;
    }
    Ok(began.elapsed().as_secs_f64() * 1e6 * bytes as f64 / (passes * buffer.len()) as f64)
}

/// The C library that the `aegis` crate has built for this program.
pub(super) fn library() -> Result<String> {
    let builds = std::fs::read_dir(std::env::current_exe()?.with_file_name("build"))?;
    let mut paths = builds.flatten().map(|build| build.path().join("out/libaegis.a"));
    let path =
        paths.find(|path| path.exists()).context("no libaegis.a; run this by `cargo xtask`")?;
    Ok(path.display().to_string())
}
