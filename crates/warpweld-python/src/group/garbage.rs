//! Puts off freeing what Python's garbage collector drops.
//!
//! Freeing a group, an executor or a symmetric buffer waits for the device. The collector may run at any
//! point: in a graph's capture, which the wait would end, or while a kernel waits for a rank that is itself
//! waiting for this thread. So things are freed only by calls that wait for the device anyway, and what is
//! left at exit goes with the process.

use std::ptr;
use std::sync::Mutex;

use pyo3::prelude::*;

use super::shared::lock;
use crate::device::{Kind, Opened};
use crate::wait::interruptible;

type Free = Box<dyn FnOnce() + Send>;

static GARBAGE: Mutex<Vec<(&'static Opened, Free)>> = Mutex::new(Vec::new());

/// Keeps `free` for the next [`collect`] on this device.
pub(super) fn defer(opened: &'static Opened, free: impl FnOnce() + Send + 'static) {
    lock(&GARBAGE).push((opened, Box::new(free)));
}

/// Frees a device's garbage, in the order in which it was dropped.
pub(super) fn collect(py: Python<'_>, opened: &'static Opened) -> PyResult<()> {
    if let Kind::Simulated(simulated) = &opened.kind {
        // An interrupted call may still be running, and this wait for it can be interrupted too.
        simulated.turn(py)?;
    }
    let on_device = |(other, _): &mut (&Opened, Free)| ptr::eq(*other, opened);
    let garbage = Vec::from_iter(lock(&GARBAGE).extract_if(.., on_device).map(|(_, free)| free));
    interruptible(py, || garbage.into_iter().for_each(|free| free()))
}
