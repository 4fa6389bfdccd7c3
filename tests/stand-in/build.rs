//! Builds `libcuda.so.1`, and the translator that it runs. Cargo gives a dependent no binaries.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=driver");
    println!("cargo::rerun-if-changed=src/bin");
    let [out, here, rustc] = ["OUT_DIR", "CARGO_MANIFEST_DIR", "RUSTC"]
        .map(|name| env::var(name).expect("cargo sets it"));
    // What an earlier translator made must not run.
    let modules = Path::new(&out).join("modules");
    let _ = fs::remove_dir_all(&modules);
    fs::create_dir(&modules).expect("cargo made OUT_DIR");
    fs::copy(format!("{here}/driver/kernel.h"), modules.join("kernel.h")).expect("it is there");

    let translator = ["--edition=2024", "--crate-name=ptx_to_c", "src/bin/ptx-to-c/main.rs", "-o"];
    run(Command::new(rustc).args(translator).arg(format!("{out}/ptx-to-c")));

    let mut cc = Command::new("cc");
    // Its threads change stacks with longjmp, which the hardened one refuses.
    cc.args(["-O2", "-Wall", "-Werror", "-U_FORTIFY_SOURCE", "-pthread"]);
    // Its own calls must not reach mesh's forwarders of the same names.
    cc.args(["-shared", "-fPIC", "-Wl,-Bsymbolic,-soname,libcuda.so.1"]);
    cc.args(
        ["device", "driver", "grid", "module", "thread"].map(|name| format!("driver/{name}.c")),
    );
    run(cc.arg(format!("-DHOME={out:?}")).args(["-ldl", "-o", &format!("{out}/libcuda.so.1")]));
}

fn run(command: &mut Command) {
    let status = command.status();
    assert!(status.as_ref().is_ok_and(|status| status.success()), "{command:?}: {status:?}");
}
