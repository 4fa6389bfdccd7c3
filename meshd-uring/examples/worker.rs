//! A long-lived worker of the queue. It answers each task with its input, and outlives the daemon.
//!
//! `worker APP`, beside `mesh queue submit --app APP --array 1-1000000`

use std::time::Duration;

use meshd_uring::Error;
use meshd_uring::queue::Worker;

fn main() -> Result<(), Error> {
    let app = std::env::args().nth(1).unwrap_or("echo".into());
    let (mut worker, mut output) = (Worker::open(meshd_uring::default_dir(), &app)?, Vec::new());
    loop {
        match worker.reserve(None) {
            Ok(task) => {
                output.clear();
                output.extend(task.input.iter().chain(b"\n"));
                worker.complete(0, &output)?;
            }
            Err(Error::NoDaemon(_)) => std::thread::sleep(Duration::from_millis(100)),
            Err(error) => return Err(error),
        }
    }
}
