//! One rank of the engine. It owns the context, the stream, the memory and the graph.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaGraph, CudaSlice, CudaStream, DevicePtr, DevicePtrMut};
use warpweld::{
    Bootstrap, DecodeScale, Device, E4m3, Group, GroupOptions, QuantizedMut, StreamRef, View,
    ViewMut, bf16,
};

use crate::{EPS, HIDDEN, LAYERS, TOKENS};

/// The fields drop in this order, so the stream keeps the context alive for the group.
pub struct Engine {
    graph: Option<CudaGraph>,
    group: Group,
    /// The four `u16` slices hold the bits of bf16 values.
    embedding: CudaSlice<u16>,
    gamma: CudaSlice<u16>,
    partial: CudaSlice<u16>,
    residual: CudaSlice<u16>,
    codes: CudaSlice<u8>,
    scales: CudaSlice<f32>,
    stream: Arc<CudaStream>,
}

impl Engine {
    pub fn new(
        stream: Arc<CudaStream>,
        bootstrap: &dyn Bootstrap,
        embedding: &[bf16],
        gamma: &[bf16],
    ) -> Result<Self> {
        // SAFETY: the context outlives the group, which holds the only clone of the device.
        let device = unsafe { Device::from_raw_context(stream.context().cu_ctx().cast()) }?;
        let options = GroupOptions::new::<bf16>(TOKENS, HIDDEN).timeout(Duration::from_secs(10));
        Ok(Self {
            graph: None,
            group: Group::new(&device, bootstrap, &options)?,
            embedding: stream.clone_htod(&bits(embedding))?,
            gamma: stream.clone_htod(&bits(gamma))?,
            partial: stream.alloc_zeros(TOKENS * HIDDEN)?,
            residual: stream.alloc_zeros(TOKENS * HIDDEN)?,
            codes: stream.alloc_zeros(TOKENS * HIDDEN)?,
            scales: stream.alloc_zeros(TOKENS)?,
            stream,
        })
    }

    /// Records a step: the engine's own work, and then warpweld's. Nothing runs yet.
    pub fn capture(&mut self) -> Result<()> {
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
        let enqueued = self.enqueue_step();
        let graph = self.stream.end_capture(CUgraphInstantiate_flags(0));
        enqueued?;
        self.graph.insert(graph?.context("nothing was captured")?).upload()?;
        Ok(self.stream.synchronize()?)
    }

    /// Replays the step on this rank's partial sums, and returns the last layer's codes and scales.
    pub fn step(&mut self, partial: &[bf16]) -> Result<(Vec<u8>, Vec<f32>)> {
        self.stream.memcpy_htod(&bits(partial), &mut self.partial)?;
        self.graph.as_ref().context("the step is not captured")?.launch()?;
        self.stream.synchronize()?;
        // If another rank never launched its graph, the timeout is reported here.
        self.group.check()?;
        Ok((self.stream.clone_dtoh(&self.codes)?, self.stream.clone_dtoh(&self.scales)?))
    }

    fn enqueue_step(&mut self) -> Result<()> {
        let (stream, shape) = (&self.stream, [TOKENS, HIDDEN]);
        stream.memcpy_dtod(&self.embedding, &mut self.residual)?;
        for _ in 0..LAYERS {
            // A real layer's matrix product would write `partial` here.
            // SAFETY: the slices hold these shapes and types, and only this stream touches them. They
            // and the stream outlive the graph.
            let (partial, gamma, residual, codes, scales, stream) = unsafe {
                (
                    view::<bf16, 2, _>(&self.partial, stream, shape),
                    view::<bf16, 1, _>(&self.gamma, stream, [HIDDEN]),
                    view_mut::<bf16, 2, _>(&mut self.residual, stream, shape),
                    view_mut::<E4m3, 2, _>(&mut self.codes, stream, shape),
                    view_mut::<DecodeScale, 1, _>(&mut self.scales, stream, [TOKENS]),
                    StreamRef::from_raw(stream.cu_stream().cast()),
                )
            };
            self.group
                .all_reduce(partial)
                .add_residual(residual)
                .rms_norm(gamma, EPS)
                .quantize(QuantizedMut::fp8_per_token(codes, scales))
                .launch(stream)?;
        }
        Ok(())
    }
}

/// Lends a cudarc slice to warpweld, to be read.
///
/// # Safety
/// `slice` holds a row-major tensor of `T` with this shape, and only `stream` uses it until the calls
/// that take the view have run. With cudarc's event tracking on, the guard that is dropped here
/// would have to live until after the launch.
unsafe fn view<'a, T, const N: usize, S>(
    slice: &'a CudaSlice<S>,
    stream: &CudaStream,
    shape: [usize; N],
) -> View<'a, T, N> {
    // SAFETY: the caller vouches for the shape, the type and the stream, and the borrow keeps the
    // slice alive.
    unsafe { View::from_raw(slice.device_ptr(stream).0, shape) }
}

/// Lends a cudarc slice to warpweld, to be written.
///
/// # Safety
/// The conditions are those of [`view`]: the shape and the type fit, and only `stream` uses `slice`.
unsafe fn view_mut<'a, T, const N: usize, S>(
    slice: &'a mut CudaSlice<S>,
    stream: &CudaStream,
    shape: [usize; N],
) -> ViewMut<'a, T, N> {
    // SAFETY: the caller vouches for the shape, the type and the stream, and the borrow keeps the
    // slice alive.
    unsafe { ViewMut::from_raw(slice.device_ptr_mut(stream).0, shape) }
}

fn bits(values: &[bf16]) -> Vec<u16> {
    values.iter().map(|value| value.to_bits()).collect()
}
