//! What the cipher alone costs.

use std::time::Instant;

use aegis::aegis128l::Aegis128L;
use aegis::aegis128x2::Aegis128X2;
use aegis::aegis128x4::Aegis128X4;
use anyhow::{Context, Result};

/// Microseconds to seal `bytes` and to open as many, in a buffer that stays in the cache, under the fastest
/// of the versions that mesh has.
pub(super) fn time(bytes: usize) -> Result<f64> {
    let mut buffer = vec![0; bytes.min(64 << 10)];
    let passes = ((16 << 20) / buffer.len()).min(20_000);
    macro_rules! time {
        ($version:ident) => {{
            let (cipher, began) = ($version::<16>::new(&[7; 16], &[0; 16]), Instant::now());
            for _ in 0..passes {
                let tag = cipher.encrypt_in_place(&mut buffer, &[]);
                cipher
                    .decrypt_in_place(&mut buffer, &tag, &[])
                    .ok()
                    .context("a record did not open")?;
            }
            began.elapsed()
        }};
    }
    let took = time!(Aegis128L).min(time!(Aegis128X2)).min(time!(Aegis128X4));
    Ok(took.as_secs_f64() * 1e6 * bytes as f64 / (passes * buffer.len()) as f64)
}

/// The C library that the `aegis` crate has built for this program.
pub(super) fn library() -> Result<String> {
    let builds = std::fs::read_dir(std::env::current_exe()?.with_file_name("build"))?;
    let paths = builds.flatten().map(|build| build.path().join("out/libaegis.a"));
    // An older one may have been built with other flags.
    let newest =
        paths.filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path))).max();
    let (_, path) = newest.context("no libaegis.a; run this by `cargo xtask`")?;
    Ok(path.display().to_string())
}
