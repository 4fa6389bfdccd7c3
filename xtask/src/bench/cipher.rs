//! What the cipher alone costs.

use std::time::Instant;

use aegis::aegis128l::Aegis128L;
use aegis::aegis128x2::Aegis128X2;
use aegis::aegis128x4::Aegis128X4;
use anyhow::{Context, Result};

/// The versions of AEGIS that mesh has.
#[derive(Clone, Copy)]
pub(super) enum Cipher {
    L,
    X2,
    X4,
}

/// Evaluates `$work` with the library's type for that version. They have the same methods, but no trait.
macro_rules! with {
    ($version:expr, |$cipher:ident| $work:expr) => {
        match $version {
            Cipher::L => with!(@ Aegis128L, $cipher, $work),
            Cipher::X2 => with!(@ Aegis128X2, $cipher, $work),
            Cipher::X4 => with!(@ Aegis128X4, $cipher, $work),
        }
    };
    (@ $type:ident, $cipher:ident, $work:expr) => {{
        let $cipher = $type::<16>::new(&[7; 16], &[0; 16]);
        $work
    }};
}

impl Cipher {
    /// On this processor, with the microseconds that it takes to seal `bytes` and to open as many, in a buffer
    /// that stays in the cache.
    pub(super) fn fastest(bytes: usize) -> Result<(Self, f64)> {
        let mut buffer = vec![0; bytes.min(64 << 10)];
        let passes = ((16 << 20) / buffer.len()).min(20_000);
        let mut fastest = (Self::L, f64::INFINITY);
        for cipher in [Self::L, Self::X2, Self::X4] {
            let began = Instant::now();
            for _ in 0..passes {
                let tag = cipher.seal(&mut buffer);
                cipher.open(&mut buffer, &tag)?;
            }
            let took =
                began.elapsed().as_secs_f64() * 1e6 * bytes as f64 / (passes * buffer.len()) as f64;
            if took < fastest.1 {
                fastest = (cipher, took);
            }
        }
        Ok(fastest)
    }

    pub(super) fn seal(self, text: &mut [u8]) -> [u8; 16] {
        with!(self, |cipher| cipher.encrypt_in_place(text, &[]))
    }

    pub(super) fn open(self, text: &mut [u8], tag: &[u8; 16]) -> Result<()> {
        with!(self, |cipher| cipher.decrypt_in_place(text, tag, &[]))
            .ok()
            .context("a record did not open")
    }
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
