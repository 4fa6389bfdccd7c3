//! All that the commands call in the C library of mathematics. `build.rs` has the linker send those calls
//! here, since loading that library takes about 3% of a launch.

#![allow(unsafe_code)]

use std::ffi::c_int;

#[unsafe(no_mangle)]
extern "C" fn __wrap_ilogb(x: f64) -> c_int {
    libm::ilogb(x)
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_log(x: f64) -> f64 {
    libm::log(x)
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_log2(x: f64) -> f64 {
    libm::log2(x)
}

#[unsafe(no_mangle)]
extern "C" fn __wrap_pow(x: f64, y: f64) -> f64 {
    libm::pow(x, y)
}
