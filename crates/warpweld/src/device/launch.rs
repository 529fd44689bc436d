//! The one way by which a kernel reaches a stream.

use bytemuck::Pod;
use warpweld_simt::entry::Kernel;

use super::handle::Device;
use super::uses::Submission;
use crate::backend::{Function, Launch, LaunchConfig, SharedMemory};
use crate::error::Result;

impl Device {
    /// Enqueues one of the library's kernels, and loads it first if that is still to do.
    ///
    /// # Safety
    /// `params` and `config` must meet the safety conditions of the kernel's function, and the memory
    /// that `params` points to must stay valid until the kernel has run.
    pub(crate) unsafe fn launch<P: Pod>(
        &self,
        stream: Submission<'_>,
        kernel: &'static Kernel<P>,
        config: LaunchConfig,
        params: &P,
    ) -> Result<()> {
        // SAFETY: the caller has met the kernel's conditions, which are all that `launch_with` asks.
        unsafe { self.launch_with(stream, (kernel, SharedMemory::Default), config, params) }
    }

    /// Like [`Self::launch`], for a kernel that is loaded with a shared-memory carveout or limit.
    ///
    /// # Safety
    /// `params` and `config` must meet the conditions of [`Self::launch`].
    pub(crate) unsafe fn launch_with<P: Pod>(
        &self,
        stream: Submission<'_>,
        (kernel, shared): (&'static Kernel<P>, SharedMemory),
        config: LaunchConfig,
        params: &P,
    ) -> Result<()> {
        let function = self.prepare_with(&kernel.entry, shared)?;
        // SAFETY: the caller has met the kernel's conditions, and `function` was just loaded for it.
        unsafe { self.launch_function(stream, kernel, function, config, params) }
    }

    /// Orders the stream behind the other users of the call's buffers, and enqueues a loaded kernel.
    ///
    /// # Safety
    /// `params` and `config` must meet the conditions of [`Self::launch`], and `function` must be
    /// `kernel` as this device has loaded it.
    pub(crate) unsafe fn launch_function<P: Pod>(
        &self,
        stream: Submission<'_>,
        kernel: &'static Kernel<P>,
        function: &Function,
        mut config: LaunchConfig,
        params: &P,
    ) -> Result<()> {
        let (entry, target) = (&kernel.entry, self.info().target);
        // Code before sm_90 has no `griddepcontrol.wait`, so it must not be launched with PDL.
        config.dependent &= target.has_sm90();
        let params = bytemuck::bytes_of(params);
        let launch = Launch { entry, function: function.raw, target, config, params };
        let raw = stream.stream.raw;
        // SAFETY: the caller has met the kernel's conditions, and `params` are the bytes of its `P`.
        let enqueue = || unsafe { self.backend().launch(raw, launch) };
        stream.enqueue(self, enqueue)
    }
}
