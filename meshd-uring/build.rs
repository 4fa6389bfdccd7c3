//! Builds the programs in kernels/ for the CPU backend, once for each level of vector instructions.
//! `src/programs/backend/program.rs` names the results, and picks one at run time.

/// With whether each computes enough to gain from wider vectors.
const PROGRAMS: &[(&str, bool)] = &[
    ("beamform", true),
    ("heat", true),
    ("kmeans", true),
    ("nbody", true),
    ("roll_call", false),
    ("stopwatch", false),
];

fn main() {
    println!("cargo::rerun-if-changed=../kernels");
    if std::env::var_os("CARGO_FEATURE_COMMANDS").is_none() {
        return;
    }
    // The unwinder is linked in, since loading libgcc_s takes about 2% of a launch.
    let has = |name, word| std::env::var(name).is_ok_and(|words| words.contains(word));
    if has("CARGO_CFG_TARGET_ENV", "gnu") && !has("CARGO_CFG_TARGET_FEATURE", "crt-static") {
        println!(
            "cargo::rustc-link-arg-bins=-Wl,--whole-archive,-l:libgcc_eh.a,--no-whole-archive"
        );
    }
    // These are in `src/cli/math.rs`.
    println!("cargo::rustc-link-arg-bins=-Wl,--wrap=ilogb,--wrap=log,--wrap=log2,--wrap=pow");
    let levels: &[(&str, &[&str])] = match std::env::var("CARGO_CFG_TARGET_ARCH").as_deref() {
        Ok("x86_64") => &[("baseline", &[]), ("avx2", &["-mavx2"]), ("avx512", &["-mavx512f"])],
        _ => &[("baseline", &[])],
    };
    for &(program, computes) in PROGRAMS {
        for (level, flags) in if computes { levels } else { &levels[..1] } {
            let symbol = format!("mesh_{program}_{level}");
            cc::Build::new()
                .file(format!("../kernels/{program}.cu"))
                .define("MESH_EXPORT", symbol.as_str())
                .std("gnu11")
                .opt_level(3)
                // A fused multiply-add rounds once, so members that had one would disagree.
                .flags(["-xc", "-ffp-contract=off", "-fno-math-errno", "-Wno-unused-parameter"])
                // As on x86. On Arm `char` would be unsigned.
                .flag("-fsigned-char")
                .flags(*flags)
                .compile(&symbol);
        }
    }
}
