//! A CUDA context, and things that must be released with it current.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::driver::{self, CUcontext, returned};
use crate::Result;

pub(super) struct Context {
    pub raw: CUcontext,
    /// Keeps a primary context alive. A borrowed one is its owner's business.
    pub primary: Option<Owned<c_int>>,
}

/// Puts the thread's earlier context back when dropped.
pub(super) struct Entered(Option<CUcontext>);

impl Context {
    pub fn primary(device: cust::device::Device) -> Result<Self> {
        // `cust` would make it current, and cannot hold the code for a GPU that is busy.
        let device = device.as_raw();
        // SAFETY: only writes the result, and the context is released once.
        unsafe {
            let raw = returned(|context| driver::cuDevicePrimaryCtxRetain(context, device))?;
            Ok(Self {
                raw,
                primary: Some(Owned::new(device, driver::cuDevicePrimaryCtxRelease_v2)),
            })
        }
    }

    /// # Safety
    /// The context outlives this.
    pub unsafe fn borrowed(raw: CUcontext) -> Self {
        Self { raw, primary: None }
    }

    pub fn enter(&self) -> Result<Entered> {
        let before = current()?;
        if before == self.raw {
            return Ok(Entered(None));
        }
        // SAFETY: the context is live.
        unsafe { driver::cuCtxSetCurrent(self.raw) }.map(|()| Entered(Some(before)))
    }
}

fn current() -> Result<CUcontext> {
    // SAFETY: only writes the result.
    returned(|context| unsafe { driver::cuCtxGetCurrent(context) })
}

impl Drop for Entered {
    fn drop(&mut self) {
        if let Some(before) = self.0 {
            // SAFETY: it was current a moment ago.
            let _ = unsafe { driver::cuCtxSetCurrent(before) };
        }
    }
}

/// Keeps a context alive for a value, and drops the value inside it.
pub(super) struct InContext<T> {
    value: ManuallyDrop<T>,
    pub context: Arc<Context>,
}

impl<T> InContext<T> {
    pub fn make(context: &Arc<Context>, make: impl FnOnce() -> Result<T>) -> Result<Self> {
        let _entered = context.enter()?;
        Ok(Self { value: ManuallyDrop::new(make()?), context: Arc::clone(context) })
    }
}

impl<T> std::ops::Deref for InContext<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for InContext<T> {
    fn drop(&mut self) {
        let _entered = self.context.enter();
        // SAFETY: the value is not used again.
        unsafe { ManuallyDrop::drop(&mut self.value) };
    }
}

/// A driver handle and the call that releases it.
pub(super) struct Owned<H: Copy> {
    pub raw: H,
    release: unsafe fn(H) -> Result<()>,
}

impl<H: Copy> Owned<H> {
    /// # Safety
    /// `release` suits the handle, and nobody else will release it.
    pub unsafe fn new(raw: H, release: unsafe fn(H) -> Result<()>) -> Self {
        Self { raw, release }
    }
}

impl<H: Copy> Drop for Owned<H> {
    fn drop(&mut self) {
        // SAFETY: promised to `new`.
        if let Err(error) = unsafe { (self.release)(self.raw) } {
            tracing::warn!(%error, "a driver handle was not released");
        }
    }
}
