//! `cargo xtask epoll`: the system tests again, with io_uring refused as in a container, and with
//! most fleets on TCP.

use anyhow::Result;

use crate::root;
use crate::shell::{self, cargo, limited};

pub(crate) fn test() -> Result<()> {
    let place = tempfile::tempdir()?;
    let sandbox = place.path().join("without_io_uring");
    let source = root().join("tests/system/without_io_uring.c");
    shell::run(limited(60, "cc").arg(source).arg("-o").arg(&sandbox))?;
    // Every process inherits the filter, so embedded nodes and private fleets fall back too.
    let runner = format!("--config=target.'cfg(all())'.runner=[{sandbox:?}]");
    let arguments = [&runner, "test", "--locked", "--workspace", "--test=system"];
    shell::run(cargo().args(arguments).env("MESH_TEST_TCP", "1"))
}
