//! Groups with several ranks on a member.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::time::Duration;

use meshd_client::Error;
use meshd_client::ranks::{self, Operation};

use crate::error::{Code, report, required};
use crate::spec::read_sized;

/// A set of ranks that never changes. Once one is lost, every call fails and names it. Any thread may
/// use it.
pub struct Fixed(ranks::FixedGroup);

/// Ranks that each hold the same state, and go on without one that is lost.
pub struct Elastic(ranks::ElasticGroup);

/// A call in flight.
pub struct Pending(ranks::Pending);

/// What a rank declares when it joins. Fields that are not set must be zero.
#[repr(C)]
pub struct RankSpec {
    /// sizeof(meshd_rank_spec)
    pub size: usize,
    /// Ranks with the same name are in the same group. It is 1 to 55 bytes of UTF-8.
    pub name: *const c_char,
    /// How many ranks the group has. With 0, this and rank are those of the `mesh run` job.
    pub ranks: u32,
    /// This process's, from 0.
    pub rank: u32,
    /// The daemon's directory. With NULL, it is MESH_DIR or else /dev/shm/mesh-UID.
    pub dir: *const c_char,
    /// A wait fails once nothing has moved for this long, or with 0 never.
    pub timeout_ns: u64,
}

/// Some of the caller's memory.
#[repr(C)]
pub struct Span {
    /// An input is only read.
    pub bytes: *mut c_void,
    /// Its length.
    pub len: usize,
}

/// An operation with its memory. Fields that are not set must be zero.
///
/// Each operation takes one input and one output, or where it says so one for each rank. There a single
/// span is cut into equal parts. An input may be the output.
#[repr(C)]
pub struct Call {
    /// sizeof(meshd_call)
    pub size: usize,
    /// One of MESHD_CALL_*.
    pub operation: u32,
    /// For a reduction: one of MESHD_REDUCE_*.
    pub reduction: u32,
    /// For a reduction: one of MESHD_OF_*.
    pub element: u32,
    /// The root, or whom to send to or receive from. A receive also takes MESHD_ANY_RANK.
    pub rank: u32,
    /// Messages with one tag from one rank to another keep their order.
    pub tag: u64,
    /// It may be NULL if there are none.
    pub inputs: *const Span,
    /// How many.
    pub input_count: usize,
    /// It may be NULL if there are none.
    pub outputs: *const Span,
    /// How many.
    pub output_count: usize,
}

/// # Safety
/// `items` is null, or points to so many.
unsafe fn slice<'a, T>(items: *const T, count: usize) -> Result<&'a [T], Error> {
    if count == 0 {
        return Ok(&[]);
    }
    // SAFETY: the caller's promise.
    required((!items.is_null()).then(|| unsafe { std::slice::from_raw_parts(items, count) }))
}

/// # Safety
/// `name` is null or a C string.
unsafe fn text<'a>(name: *const c_char) -> Result<&'a str, Error> {
    // SAFETY: the caller's promise.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_str().ok());
    name.flatten().ok_or(Error::Misuse("the name is NULL or not UTF-8; name the group"))
}

/// # Safety
/// As the header asks of a spec.
unsafe fn spec(spec: *const RankSpec) -> Result<ranks::RankSpec, Error> {
    // SAFETY: the caller's promise.
    let (spec, name, dir) = unsafe {
        let spec = read_sized(spec, "the spec's size is wrong; set it to sizeof(meshd_rank_spec)")?;
        (spec, text(spec.name)?, crate::dir_or_default(spec.dir))
    };
    let mut declared = match spec.ranks {
        0 => ranks::RankSpec::of_job(name)?,
        size => ranks::RankSpec::new(name, spec.rank, size),
    };
    declared.dir = dir;
    declared.timeout = (spec.timeout_ns != 0).then(|| Duration::from_nanos(spec.timeout_ns));
    Ok(declared)
}

/// # Safety
/// As the header asks of a call.
unsafe fn call<'a>(call: *const Call) -> Result<ranks::Call<'a>, Error> {
    let span = |span: &Span| {
        let is_there = !span.bytes.is_null() || span.len == 0;
        required(is_there.then_some(ranks::Span { start: span.bytes.cast(), len: span.len }))
    };
    // SAFETY: the caller's promise.
    unsafe {
        let call = read_sized(call, "the call's size is wrong; set it to sizeof(meshd_call)")?;
        let rank = Some(call.rank).filter(|&rank| rank != u32::MAX);
        let operation =
            Operation::from_codes(call.operation, (call.reduction, call.element), rank, call.tag)?;
        let inputs =
            slice(call.inputs, call.input_count)?.iter().map(span).collect::<Result<_, _>>()?;
        let outputs =
            slice(call.outputs, call.output_count)?.iter().map(span).collect::<Result<_, _>>()?;
        Ok(ranks::Call::from_spans(operation, inputs, outputs))
    }
}

/// Sets `*place` to what `make` gives, or to null.
fn make<T>(place: Option<&mut *mut T>, make: impl FnOnce() -> Result<T, Error>) -> Code {
    report(|| {
        let place = required(place)?;
        *place = ptr::null_mut();
        *place = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

/// Waits until all ranks have joined, and sets *group, to NULL on failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_fixed_join(
    spec: *const RankSpec,
    group: Option<&mut *mut Fixed>,
) -> Code {
    // SAFETY: the header asks this of a spec.
    make(group, || ranks::FixedGroup::join(&unsafe { self::spec(spec) }?).map(Fixed))
}

/// A group of some of these ranks, numbered in the order given. Each of them makes it with the same name,
/// which takes no message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_fixed_subgroup(
    group: Option<&Fixed>,
    name: *const c_char,
    ranks: *const u32,
    count: usize,
    subgroup: Option<&mut *mut Fixed>,
) -> Code {
    make(subgroup, || {
        // SAFETY: the caller vouches for the name and the list.
        unsafe { required(group)?.0.subgroup(text(name)?, slice(ranks, count)?) }.map(Fixed)
    })
}

/// Frees the group, which may be NULL. The rank leaves with its last subgroup and call. One that ends
/// without leaving counts as lost, and fails the calls that others are still in.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_fixed_leave(group: Option<Box<Fixed>>) {
    drop(group);
}

/// This process's rank in the group.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_fixed_rank(group: &Fixed) -> u32 {
    group.0.rank()
}

/// How many ranks the group has.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_fixed_size(group: &Fixed) -> u32 {
    group.0.size()
}

/// Makes a call, and waits for its end.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_fixed_run(group: Option<&Fixed>, call: *const Call) -> Code {
    // SAFETY: the header asks this of a call.
    report(|| required(group)?.0.run(unsafe { self::call(call) }?).map(drop))
}

/// Starts a call, whose memory is the library's until meshd_pending_wait. Collectives run in their order,
/// and sends and receives beside them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_fixed_start(
    group: Option<&Fixed>,
    call: *const Call,
    pending: Option<&mut *mut Pending>,
) -> Code {
    // SAFETY: the header asks this of a call and its memory.
    make(pending, || unsafe { required(group)?.0.start(self::call(call)?) }.map(Pending))
}

/// Waits for the call's end, and frees it. After a receive, it sets who sent the message and its length,
/// where those pointers are not NULL.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_pending_wait(
    pending: Option<Box<Pending>>,
    source: Option<&mut u32>,
    len: Option<&mut usize>,
) -> Code {
    report(|| {
        let completed = required(pending)?.0.wait()?;
        (*source.unwrap_or(&mut 0), *len.unwrap_or(&mut 0)) = (completed.source, completed.len);
        Ok(())
    })
}

/// Waits to be let in, and sets *group, to NULL on failure. The group starts once all its ranks have
/// joined, with a copy of rank 0's state. Later ranks enter between two calls, and get the others'.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_elastic_join(
    spec: *const RankSpec,
    state: *const c_void,
    state_len: usize,
    group: Option<&mut *mut Elastic>,
) -> Code {
    make(group, || {
        // SAFETY: the caller vouches for both.
        let (spec, state) = unsafe { (self::spec(spec)?, slice(state.cast::<u8>(), state_len)?) };
        ranks::ElasticGroup::join(&spec, state.into()).map(Elastic)
    })
}

/// After MESHD_EVICTED: waits to be let in again, and takes the others' state.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_elastic_enter(group: Option<&mut Elastic>) -> Code {
    report(|| required(group)?.0.enter())
}

/// What newcomers are handed at the start of the next call. It must follow from the results alone.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_elastic_state(group: &mut Elastic) -> *mut c_void {
    group.0.state().as_mut_ptr().cast()
}

/// Makes an all-reduce, an all-gather, a broadcast or a barrier among the ranks that are there. The result
/// is then stable. *ranks lists those ranks until the next call, and *count says how many. Either pointer
/// may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_elastic_run(
    group: Option<&mut Elastic>,
    call: *const Call,
    ranks: Option<&mut *const u32>,
    count: Option<&mut usize>,
) -> Code {
    report(|| {
        // SAFETY: the header asks this of a call.
        let present = required(group)?.0.run([unsafe { self::call(call) }?])?;
        (*ranks.unwrap_or(&mut ptr::null()), *count.unwrap_or(&mut 0)) =
            (present.as_ptr(), present.len());
        Ok(())
    })
}

/// Leaves once any rank that has just entered has the state, and frees the group, which may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_elastic_leave(group: Option<Box<Elastic>>) -> Code {
    report(|| group.map_or(Ok(()), |group| group.0.close()))
}
