//! Waits that release the GIL, and that Ctrl-C ends.

use std::panic::resume_unwind;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;

/// How often a wait lets Python run its signal handlers.
const SIGNAL_PERIOD: Duration = Duration::from_millis(20);

/// Runs `work` on another thread, and waits for its result.
///
/// A signal handler's exception ends the wait but not the work, which must therefore own all that it uses.
pub(crate) fn interruptible<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (sender, mut receiver) = channel();
    let worker = thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    loop {
        // A receiver is not `Sync`, so only a mutable borrow of it can leave the GIL.
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(SIGNAL_PERIOD)) {
            Ok(result) => return Ok(result),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                resume_unwind(worker.join().expect_err("only a panic keeps the result back"))
            }
        }
    }
}
