//! Names the shared library for the loader. The number changes only if old programs would break.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libmeshd.so.0");
}
