//! Stands in for the CUDA backend in builds for the simulator alone.

use std::ffi::c_void;

use super::interface::OpenedDevice;
use crate::error::{Error, Result};

fn not_built<T>() -> Result<T> {
    Err(Error::NoGpu { cause: "warpweld was built without its `cuda` feature".into() })
}

pub(crate) fn count() -> Result<usize> {
    not_built()
}

pub(crate) fn open(_ordinal: usize) -> Result<OpenedDevice> {
    not_built()
}

/// # Safety
/// There is no condition. The function is `unsafe` to match the CUDA backend's.
pub(crate) unsafe fn borrow(_context: *mut c_void) -> Result<OpenedDevice> {
    not_built()
}
