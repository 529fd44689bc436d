//! The last of the usual five stages, for engines that keep the first four.

use std::marker::PhantomData;

use warpweld_kernels::batch::Divisor;
use warpweld_kernels::mamba2::chunk_scan::{self, ChunkScanParams, MAX_CHUNK, ROWS};
use warpweld_kernels::tile::TILE;
use warpweld_simt::global::DevPtr;

use super::tensors::{Sizes, Tensors, aligned, count};
use super::{NByP, errors, kernels};
use crate::device::{LaunchConfig, Uses};
use crate::ops::check::product;
use crate::tensor::Layout;
use crate::{Device, Error, Half, Result, StreamRef, View, ViewMut};

/// What the first four stages made of a batch's chunks, in TensorRT-LLM's layouts.
#[derive(Clone, Copy, Debug)]
pub struct ChunkInputs<'a, T> {
    os: Layout<4>,
    dc: Layout<3>,
    da: Layout<3>,
    cb: Layout<4>,
    element: PhantomData<&'a [T]>,
}

impl<'a, T: Half> ChunkInputs<'a, T> {
    /// For K slots of Q rows, where Q is 128 or 256. All four are contiguous, and aligned to 16 bytes.
    ///
    /// `os`, `[K, heads, N, P]`, is the state that enters each chunk. `dc` and `da`, `[K, heads, Q]`,
    /// are the steps and the running sum of `A` times them. `cb`, `[K, groups, Q, Q]`, is `C Bᵀ`; what
    /// lies above its diagonal has no effect.
    pub fn new(
        os: NByP<View<'a, T, 4>>,
        dc: View<'a, f32, 3>,
        da: View<'a, f32, 3>,
        cb: View<'a, T, 4>,
    ) -> Self {
        Self { os: os.0.layout, dc: dc.layout, da: da.layout, cb: cb.layout, element: PhantomData }
    }
}

/// A chunk scan that is being described. Nothing happens before [`launch`](Self::launch).
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct ChunkScan<'a, T> {
    device: &'a Device,
    x: Layout<3>,
    c: Layout<3>,
    chunks: ChunkInputs<'a, T>,
    last_token_ids: Layout<1>,
    y: Layout<3>,
    packed: bool,
    d: Option<Layout<1>>,
    z: Option<Layout<3>>,
    dependent: bool,
}

impl Device {
    /// Starts describing the chunk scan alone. [`Self::scan`] is faster than any five stages.
    ///
    /// `x` and `y` are `[tokens, heads, P]`, and `c` is `[tokens, groups, N]`. By default the batch is
    /// padded: each sequence has as many rows and `ceil(rows / Q)` slots, and `last_token_ids` holds
    /// their lengths. Rows of `y` past a sequence's end are left as they were.
    ///
    /// A length that is negative or more than the rows makes the sequence's rows NaN, and the next wait
    /// reports [`Error::TableEntry`].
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
    pub fn chunk_scan<'a, T: Half>(
        &'a self,
        x: View<'a, T, 3>,
        c: View<'a, T, 3>,
        chunks: ChunkInputs<'a, T>,
        last_token_ids: View<'a, i32, 1>,
        y: ViewMut<'a, T, 3>,
    ) -> ChunkScan<'a, T> {
        let (x, c, y, last_token_ids) = (x.layout, c.layout, y.layout, last_token_ids.layout);
        ChunkScan {
            device: self,
            x,
            c,
            chunks,
            last_token_ids,
            y,
            packed: false,
            d: None,
            z: None,
            dependent: true,
        }
    }
}

impl<'a, T: Half> ChunkScan<'a, T> {
    /// Whether sequences follow each other with no gap. `last_token_ids` then holds their ends, `e`,
    /// and the first slot of each sequence `i` but the first is `ceil(e[i - 1] / Q) + i - 1`. Ends
    /// that decrease or leave the batch are an error, and make all of `y` NaN.
    pub fn packed(self, packed: bool) -> Self {
        Self { packed, ..self }
    }

    /// Adds `D x`, with a `D` for each head.
    pub fn skip(self, d: View<'a, f32, 1>) -> Self {
        Self { d: Some(d.layout), ..self }
    }

    /// Multiplies the output by `silu(z)`, where `z` has the shape of `x`.
    pub fn gate(self, z: View<'a, T, 3>) -> Self {
        Self { z: Some(z.layout), ..self }
    }

    /// As [`AllReduce::dependent_launch`](crate::AllReduce::dependent_launch).
    pub fn dependent_launch(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }

    /// Checks the call and enqueues one kernel, as [`Scan::launch`](crate::Scan::launch) does.
    pub fn launch<'s>(self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        let uses = &Uses::new(self.device);
        let (stream, tensors) = (uses.on(stream.into())?, Tensors(uses));
        let sizes = Sizes::new(self.x.shape, self.c.shape)?;
        let (by_head @ [tokens, heads, channels], by_group @ [_, groups, state_size]) =
            (sizes.by_head(), sizes.by_group());
        let ([slots, _, chunk], [sequences]) = (self.chunks.dc.shape, self.last_token_ids.shape);
        let used = self.slots_used()?;
        let (heads_per_group, tiles_per_head) =
            (sizes.heads / sizes.groups, sizes.channels.div_ceil(TILE));
        let tile_pairs = (heads_per_group * tiles_per_head).div_ceil(2);
        let params = ChunkScanParams {
            x: tensors.heads("x", Some(self.x), by_head)?,
            c: tensors.heads("c", Some(self.c), by_group)?,
            z: tensors.heads("z", self.z, by_head)?,
            y: tensors.output("y", self.y, by_head)?,
            os: wide::<u16, 4>(
                tensors,
                "os",
                self.chunks.os,
                [slots, heads, state_size, channels],
            )?
            .cast(),
            cb: wide::<u16, 4>(tensors, "cb", self.chunks.cb, [slots, groups, chunk, chunk])?
                .cast(),
            da: wide(tensors, "da", self.chunks.da, [slots, heads, chunk])?,
            dc: wide(tensors, "dc", self.chunks.dc, [slots, heads, chunk])?,
            d: tensors.dense("d", self.d, [heads])?,
            last_token_ids: tensors.dense(
                "last_token_ids",
                Some(self.last_token_ids),
                [sequences],
            )?,
            errors: errors::records(self.device)?,
            sequences: count("last_token_ids", "sequences", sequences)?,
            tokens: sizes.tokens,
            padded_length: if self.packed { 0 } else { (tokens / sequences.max(1)) as u32 },
            chunk: chunk as u32,
            heads_per_group,
            channels: sizes.channels,
            state_size: sizes.state_size,
            tiles_per_head: Divisor::new(tiles_per_head),
            tile_pairs: Divisor::new(tile_pairs),
            groups: Divisor::new(sizes.groups),
        };
        let blocks = count(
            "x",
            "blocks",
            product(&[used, chunk / ROWS as usize, groups, tile_pairs as usize]),
        )?;
        if blocks == 0 {
            return Ok(());
        }
        let (threads, shared_bytes) = (chunk_scan::THREADS, chunk_scan::SHARED_BYTES);
        let config =
            LaunchConfig { blocks, threads, cluster: 1, shared_bytes, dependent: self.dependent };
        let kernel = kernels::stage::<T>(self.device, sizes.channels)?;
        // SAFETY: every operand has been checked, and has every slot that the grid names.
        unsafe { self.device.launch(stream, kernel, config, &params) }
    }

    /// The slots that suffice for any lengths, which the operands must have.
    fn slots_used(&self) -> Result<usize> {
        let ([slots, _, chunk], [sequences], tokens) =
            (self.chunks.dc.shape, self.last_token_ids.shape, self.x.shape[0]);
        if chunk != ROWS as usize && chunk != MAX_CHUNK as usize {
            let problem =
                format!("has chunks of {chunk}, but they must be of {ROWS} or {MAX_CHUNK}");
            return Err(Error::argument("dc", problem));
        }
        if !self.packed && !tokens.is_multiple_of(sequences) {
            let problem = format!(
                "has {tokens} rows, which {sequences} padded sequences cannot share evenly"
            );
            return Err(Error::argument("x", problem));
        }
        let used = match self.packed {
            _ if sequences == 0 || tokens == 0 => 0,
            true => tokens.div_ceil(chunk).saturating_add(sequences - 1),
            false => sequences * (tokens / sequences).div_ceil(chunk),
        };
        if slots < used {
            let problem = format!(
                "has {slots} slots, but {sequences} sequences in {tokens} rows may need {used}"
            );
            return Err(Error::argument("dc", problem));
        }
        Ok(used)
    }
}

/// A contiguous tensor that can be copied in lines.
fn wide<E, const N: usize>(
    tensors: Tensors,
    name: &'static str,
    view: Layout<N>,
    shape: [usize; N],
) -> Result<DevPtr<E>> {
    let pointer = tensors.dense(name, Some(view), shape)?;
    aligned(name, "an address", view.address).map(|()| pointer)
}
