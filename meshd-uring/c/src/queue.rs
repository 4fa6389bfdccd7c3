//! Taking tasks from the work queue.

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::time::Duration;

use meshd_client::queue;

use crate::error::{Code, report, required};

/// Takes the tasks of one app from this member's queue, one at a time.
pub struct Worker {
    worker: queue::Worker,
    task: Option<Task>,
    input: Vec<u8>,
}

/// A task that a worker holds. It lasts until the worker's next reservation.
#[repr(C)]
pub struct Task {
    /// Its index in the array, or its position among the lines or the grid's points, from 1.
    pub number: u64,
    /// The number that ends its batch's id.
    pub batch: u32,
    /// From 1.
    pub attempt: u32,
    /// That index in decimal, its line, or its point as NAME=VALUE words, as a string.
    pub input: *const c_char,
    /// Without the NUL.
    pub input_len: usize,
}

/// For the tasks that are submitted with --app APP. It sets *worker, to NULL on failure. dir may be
/// NULL, as in a spec.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_worker_open(
    dir: *const c_char,
    app: *const c_char,
    worker: Option<&mut *mut Worker>,
) -> Code {
    report(|| {
        let place = required(worker)?;
        *place = ptr::null_mut();
        let app = required(Some(app).filter(|app| !app.is_null()))?;
        // SAFETY: the header asks for strings.
        let (dir, app) =
            unsafe { (crate::dir_or_default(dir), CStr::from_ptr(app).to_string_lossy()) };
        let worker = Worker { worker: queue::Worker::open(dir, &app)?, task: None, input: vec![] };
        *place = Box::into_raw(Box::new(worker));
        Ok(())
    })
}

/// Frees the worker, which may be NULL. A task that it holds runs again.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_worker_close(worker: Option<Box<Worker>>) {
    drop(worker);
}

/// Waits for a task, and sets *task. A negative time has no bound. After MESHD_NO_DAEMON it may be
/// called again.
#[unsafe(no_mangle)]
pub extern "C" fn meshd_worker_reserve(
    worker: Option<&mut Worker>,
    nanoseconds: i64,
    task: Option<&mut *const Task>,
) -> Code {
    report(|| {
        let (Worker { worker, task: kept, input: text }, place) =
            (required(worker)?, required(task)?);
        *place = ptr::null();
        let queue::Task { number, batch, attempt, input, .. } =
            worker.reserve(nanoseconds.try_into().ok().map(Duration::from_nanos))?;
        text.clear();
        text.extend(input.iter().chain(&[0]));
        *place = kept.insert(Task {
            number,
            batch,
            attempt,
            input: text.as_ptr().cast(),
            input_len: input.len(),
        });
        Ok(())
    })
}

/// Gives the result of the task that it holds, with 0 for success. With a len of 0, output may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn meshd_worker_complete(
    worker: Option<&mut Worker>,
    exit_code: u8,
    output: *const c_void,
    len: usize,
) -> Code {
    report(|| {
        let output = if len == 0 {
            b"".as_ptr()
        } else {
            required(Some(output).filter(|it| !it.is_null()))?.cast()
        };
        // SAFETY: the header asks for that many bytes.
        required(worker)?
            .worker
            .complete(exit_code, unsafe { std::slice::from_raw_parts(output, len) })
    })
}
