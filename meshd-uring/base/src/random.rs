//! The kernel's randomness.

use rustix::rand::{GetRandomFlags, getrandom};

pub fn bytes<const N: usize>() -> [u8; N] {
    // Up to this many, the kernel never gives fewer.
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    let filled = rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()));
    assert_eq!(filled, Ok(N), "Linux has had getrandom since 3.17");
    bytes
}
