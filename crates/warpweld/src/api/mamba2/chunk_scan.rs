//! The builder of the chunk scan: the last of a scan's usual five stages, for engines that keep the first
//! four.

use std::marker::PhantomData;

use super::layouts::NByP;
use crate::api::pdl::dependent_launch_method;
use crate::device::{Device, StreamRef};
use crate::dtype::Half;
use crate::error::Result;
use crate::ops::mamba2::args::{ChunkScanArgs, ChunkTensors};
use crate::tensor::{View, ViewMut};

/// What the first four stages made of a batch's chunks, in TensorRT-LLM's layouts.
#[derive(Clone, Copy, Debug)]
pub struct ChunkInputs<'a, T> {
    tensors: ChunkTensors<'a>,
    element: PhantomData<&'a [T]>,
}

impl<'a, T: Half> ChunkInputs<'a, T> {
    /// Takes the tensors for K slots that each hold a chunk of Q tokens, where Q is 128 or 256. All four
    /// are contiguous, and aligned to 16 bytes.
    ///
    /// - `os`, `[K, heads, N, P]`, is the state that enters each chunk.
    /// - `dc`, `[K, heads, Q]`, has the step sizes.
    /// - `da`, `[K, heads, Q]`, is the cumulative sum of `A` times the step sizes.
    /// - `cb`, `[K, groups, Q, Q]`, is `C Bᵀ`. The elements above its diagonal have no effect.
    #[inline]
    pub fn new(
        os: NByP<View<'a, T, 4>>,
        dc: View<'a, f32, 3>,
        da: View<'a, f32, 3>,
        cb: View<'a, T, 4>,
    ) -> Self {
        let tensors = ChunkTensors { os: os.0.into(), dc: dc.into(), da: da.into(), cb: cb.into() };
        Self { tensors, element: PhantomData }
    }
}

/// A chunk scan that is being described. Nothing happens before [`launch`](Self::launch).
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct ChunkScan<'a, T> {
    device: &'a Device,
    args: ChunkScanArgs<'a>,
    element: PhantomData<&'a mut [T]>,
}

impl Device {
    /// Starts describing the chunk scan alone. Prefer [`Self::scan`], which is faster than five stages.
    ///
    /// `x` and `y` are `[tokens, heads, P]`, and `c` is `[tokens, groups, N]`. By default the batch is
    /// padded: every sequence has the same number of rows and `ceil(rows / Q)` slots, and `last_token_ids`
    /// holds the true lengths. Rows of `y` past a sequence's end are left as they were.
    ///
    /// A length that is negative, or more than the rows, makes the sequence's rows NaN. The next wait then
    /// reports [`Error::TableEntry`](crate::Error::TableEntry).
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let (ones, os) = (device.upload(&[bf16::ONE; 16])?, device.zeros::<bf16>(64)?);
    /// let (dc, da) = (device.upload(&[0.5f32; 128])?, device.zeros::<f32>(128)?);
    /// let (cb, length) = (device.upload(&vec![bf16::ONE; 128 * 128])?, device.upload(&[2])?);
    /// let (x, mut y) = (ones.view([2, 1, 8])?, device.zeros::<bf16>(16)?);
    /// let (dc, da) = (dc.view([1, 1, 128])?, da.view([1, 1, 128])?);
    /// let chunks = ChunkInputs::new(NByP(os.view([1, 1, 8, 8])?), dc, da, cb.view([1, 1, 128, 128])?);
    /// device.chunk_scan(x, x, chunks, length.view([1])?, y.view_mut([2, 1, 8])?).launch(&stream)?;
    /// assert_eq!(y.read(&stream)?[7..9], [0.5, 1.0].map(bf16::from_f32));
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn chunk_scan<'a, T: Half>(
        &'a self,
        x: View<'a, T, 3>,
        c: View<'a, T, 3>,
        chunks: ChunkInputs<'a, T>,
        last_token_ids: View<'a, i32, 1>,
        y: ViewMut<'a, T, 3>,
    ) -> ChunkScan<'a, T> {
        let args =
            ChunkScanArgs::new(x.into(), c.into(), chunks.tensors, last_token_ids.into(), y.into());
        ChunkScan { device: self, args, element: PhantomData }
    }
}

impl<'a, T: Half> ChunkScan<'a, T> {
    /// Whether the sequences follow each other with no padding. `last_token_ids` then holds their ends, `e`.
    ///
    /// The first sequence starts in slot 0, and sequence `i` in slot `ceil(e[i - 1] / Q) + i - 1`. Ends that
    /// decrease or leave the batch are an error, and make all of `y` NaN.
    #[doc(alias = "remove_padding")]
    #[inline]
    pub fn packed(mut self, packed: bool) -> Self {
        self.args.packed = packed;
        self
    }

    /// Adds the skip connection `D x`, with one `D` for each head.
    #[inline]
    pub fn skip(mut self, d: View<'a, f32, 1>) -> Self {
        self.args.d = Some(d.into());
        self
    }

    /// Multiplies the output by `silu(z)`, where `z` has the shape of `x`.
    #[inline]
    pub fn gate(mut self, z: View<'a, T, 3>) -> Self {
        self.args.z = Some(z.into());
        self
    }

    dependent_launch_method!();

    /// Checks the call and enqueues one kernel, with the guarantees of [`Scan::launch`](crate::Scan::launch).
    #[inline]
    pub fn launch<'s>(mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.args.launch(self.device, stream)
    }
}
