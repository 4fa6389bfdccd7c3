//! A struct that the caller fills, which may be older or newer than ours.

use std::ffi::{CStr, c_char};
use std::time::Duration;

use meshd_client::attached::{Participant, foreign};
use meshd_client::{Error, GroupSpec, MemberSet, OnLate};

/// What a participant declares when it joins. Fields that are not set must be zero.
#[repr(C)]
pub struct Spec {
    /// sizeof(meshd_spec)
    pub size: usize,
    /// Participants with the same name are in the same group. It is 1 to 64 bytes of UTF-8.
    pub name: *const c_char,
    /// The group starts once these have joined, and anyone may enter after that. With 0, it is
    /// every member in the roster.
    pub participants: u64,
    /// The longest part, in bytes. The same for all participants.
    pub part_capacity: usize,
    /// The length of the state that newcomers are handed. The same for all participants.
    pub state_len: usize,
    /// The daemon's directory. With NULL, it is MESH_DIR or else /dev/shm/mesh-UID.
    pub dir: *const c_char,
    /// A round starts this often, or with 0 at once. The same for all participants.
    pub period_ns: u64,
    /// How long the others wait for this participant's part, or with 0 for ever.
    pub deadline_ns: u64,
    /// MESHD_SKIP: rounds then complete without its part, and it still gets every result.
    /// MESHD_DROP: it is evicted.
    pub on_late: u64,
}

/// Far above any size that the struct will reach, so a larger one was never set.
const MAX_SIZE: usize = 4096;

/// # Safety
/// `sized` is null, or begins with its size and has so many bytes.
pub(crate) unsafe fn read_sized<'a, T>(
    sized: *const T,
    wrong_size: &'static str,
) -> Result<&'a T, Error> {
    // SAFETY: every version of the struct begins with its size.
    let size = *crate::error::required(unsafe { sized.cast::<usize>().as_ref() })?;
    if !(size_of::<T>()..=MAX_SIZE).contains(&size) {
        return Err(Error::Misuse(wrong_size));
    }
    // SAFETY: it is at least as long as ours.
    let (sized, bytes) = unsafe { (&*sized, std::slice::from_raw_parts(sized.cast::<u8>(), size)) };
    if bytes[size_of::<T>()..].iter().any(|&byte| byte != 0) {
        return Err(Error::Misuse(
            "the struct sets a field that is newer than libmeshd; update it",
        ));
    }
    Ok(sized)
}

/// # Safety
/// As for [`read_sized`], and its strings are C strings.
pub(crate) unsafe fn join(spec: *const Spec) -> Result<Participant, Error> {
    // SAFETY: the caller's promise.
    let spec =
        unsafe { read_sized(spec, "the spec's size is wrong; set it to sizeof(meshd_spec)") }?;
    // SAFETY: the caller vouches for the strings that are not null.
    let (name, dir) = unsafe {
        ((!spec.name.is_null()).then(|| CStr::from_ptr(spec.name)), crate::dir_or_default(spec.dir))
    };
    let name = name.and_then(|name| name.to_str().ok());
    let name = name.ok_or(Error::Misuse("the spec's name is NULL or not UTF-8; name the group"))?;
    let participants = match spec.participants {
        0 => foreign::roster(&dir)?,
        bits => MemberSet::from_bits(bits),
    };
    let on_late = match spec.on_late {
        0 => OnLate::Skip,
        1 => OnLate::Drop,
        _ => {
            return Err(Error::Misuse("the spec's on_late is wrong; use MESHD_SKIP or MESHD_DROP"));
        }
    };
    let time = |nanoseconds| (nanoseconds != 0).then(|| Duration::from_nanos(nanoseconds));
    let mut declared = GroupSpec::new(name, participants, spec.part_capacity);
    declared.period = time(spec.period_ns);
    declared.deadline = time(spec.deadline_ns).map(|deadline| (deadline, on_late));
    Participant::join(dir, &declared.with_state(spec.state_len))
}
