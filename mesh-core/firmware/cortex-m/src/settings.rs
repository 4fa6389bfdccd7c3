//! What a real board has from its flash and its random number generator. This one asks the emulator.

use core::ffi::CStr;
use core::fmt::Display;
use core::time::Duration;

use mesh_core::status::pad;
use mesh_core::{Config, MemberId, MemberSet};
use semihosting::io::Read;
use semihosting::{eprintln, experimental::env, fs::File, process};

use crate::MEMBERS;

pub struct Settings {
    pub config: Config,
    pub key: [u8; 32],
    pub entropy: [u8; 32],
}

impl Settings {
    pub fn read() -> Self {
        const USAGE: &str = "give QEMU -append 'KEY_FILE ID NONVOTERS ROSTER_SIZE', \
            with NONVOTERS a mask in hex";
        let words = env::args::<256>().unwrap_or_else(|_| fail(USAGE));
        let mut words = words.into_iter().skip(1).map_while(Result::ok);
        let key = read_key(words.next().unwrap_or_else(|| fail(USAGE)));
        let mut number = |radix| {
            let word = words.next().and_then(|word| u8::from_str_radix(word, radix).ok());
            word.unwrap_or_else(|| fail(USAGE))
        };
        let (id, nonvoters, size) = (number(10), number(16), number(10));
        let id = MemberId::new(id.into()).filter(|_| id < size && usize::from(size) <= MEMBERS);
        let id = id.unwrap_or_else(|| fail("the id must be below the roster size, of at most 8"));

        let mut config = Config::new(id, size.into());
        config.nonvoters = MemberSet::from_bits(nonvoters.into());
        config.dead_time = Duration::from_secs(10);
        (config.profile.arch, config.profile.host) = (pad("thumbv7em"), pad("mps2-an386"));
        let entropy =
            read_file(c"/dev/urandom").unwrap_or_else(|| fail("there is no /dev/urandom"));
        Self { config, key, entropy }
    }
}

fn read_key(path: &str) -> [u8; 32] {
    let (mut key, terminated) = ([0; 32], pad::<256>(path));
    let digits = CStr::from_bytes_until_nul(&terminated).ok().and_then(read_file::<64>);
    if digits.is_none_or(|digits| hex::decode_to_slice(digits, &mut key).is_err()) {
        fail(format_args!("{path} is no key file; make one with `mesh keygen FILE`"));
    }
    key
}

fn read_file<const N: usize>(path: &CStr) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    File::open(path).ok()?.read_exact(&mut bytes).ok().map(|()| bytes)
}

pub fn fail(why: impl Display) -> ! {
    eprintln!("{why}");
    process::exit(2)
}
