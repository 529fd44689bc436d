//! Checks a chunk scan, and enqueues its kernel.

use warpweld_kernels::batch::Divisor;
use warpweld_kernels::mamba2::chunk_scan::{
    ChunkScanParams, MAX_CHUNK, ROWS, SHARED_BYTES, THREADS,
};
use warpweld_kernels::tile::TILE;
use warpweld_simt::global::DevPtr;

use super::args::{ChunkScanArgs, ChunkTensors};
use super::kernels;
use super::sizes::Sizes;
use crate::device::{Device, LaunchConfig, StreamRef, Uses};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ops::operands::Operands;
use crate::ops::recurrent::errors::error_records;
use crate::ops::recurrent::tensors::{
    contiguous, head_input, head_output, kernel_count, require_aligned, require_half,
};
use crate::tensor::{TensorRef, product};

impl ChunkScanArgs<'_> {
    /// Checks the call and enqueues one kernel, as [`ChunkScan::launch`](crate::ChunkScan::launch) does.
    pub fn launch<'s>(&mut self, device: &Device, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.check_and_launch(device, stream.into())
    }

    fn check_and_launch(&self, device: &Device, stream: StreamRef<'_>) -> Result<()> {
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        let (dtype, sizes) = (require_half("x", self.x.dtype())?, Sizes::of(&self.x, &self.c)?);
        let (by_head @ [tokens, heads, channels], by_group @ [_, groups, state_size]) =
            (sizes.by_head(), sizes.by_group());
        let (ChunkTensors { os, dc, da, cb }, ends) = (&self.chunks, &self.last_token_ids);
        let [slots, _, chunk] = dc.layout("dc", DType::F32)?.shape;
        let [sequences] = ends.layout("last_token_ids", DType::I32)?.shape;
        let slots_needed = self.check_slots([slots, chunk], sequences, tokens)?;
        let (heads_per_group, tiles_per_head) =
            (sizes.heads / sizes.groups, sizes.channels.div_ceil(TILE));
        let tile_pairs = (heads_per_group * tiles_per_head).div_ceil(2);
        let operands = &Operands::new(uses, "x", &by_head)?;
        let params = ChunkScanParams {
            x: head_input(operands, "x", Some(&self.x), dtype, by_head)?,
            c: head_input(operands, "c", Some(&self.c), dtype, by_group)?,
            z: head_input(operands, "z", self.z.as_ref(), dtype, by_head)?,
            y: head_output(operands, "y", &self.y, dtype, by_head)?,
            os: aligned(operands, "os", os, dtype, [slots, heads, state_size, channels])?,
            cb: aligned(operands, "cb", cb, dtype, [slots, groups, chunk, chunk])?,
            da: aligned(operands, "da", da, DType::F32, [slots, heads, chunk])?,
            dc: aligned(operands, "dc", dc, DType::F32, [slots, heads, chunk])?,
            d: contiguous(operands, "d", self.d.as_ref(), DType::F32, [heads])?,
            last_token_ids: contiguous(
                operands,
                "last_token_ids",
                Some(ends),
                DType::I32,
                [sequences],
            )?,
            errors: error_records(device)?,
            sequences: kernel_count("last_token_ids", "sequences", sequences)?,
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
        let ctas = product(&[slots_needed, chunk / ROWS as usize, groups, tile_pairs as usize]);
        if ctas == 0 {
            return Ok(());
        }
        let config = LaunchConfig {
            blocks: kernel_count("x", "CTAs", ctas)?,
            threads: THREADS,
            cluster: 1,
            shared_bytes: SHARED_BYTES,
            dependent: self.dependent_launch,
        };
        let kernel = kernels::load_chunk_scan(device, dtype, sizes.channels)?;
        // SAFETY: every operand has been checked, and has every chunk slot that the grid covers.
        unsafe { device.launch(stream, kernel, config, &params) }
    }

    /// Returns the number of chunk slots that suffices for any lengths, and checks that the operands have
    /// that many. The host cannot see the lengths themselves.
    fn check_slots(
        &self,
        [slots, chunk]: [usize; 2],
        sequences: usize,
        tokens: usize,
    ) -> Result<usize> {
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
        let needed = match self.packed {
            _ if sequences == 0 || tokens == 0 => 0,
            true => tokens.div_ceil(chunk).saturating_add(sequences - 1),
            false => sequences * (tokens / sequences).div_ceil(chunk),
        };
        if slots < needed {
            let problem = format!(
                "has {slots} slots, but {sequences} sequences in {tokens} rows may need {needed}"
            );
            return Err(Error::argument("dc", problem));
        }
        Ok(needed)
    }
}

/// Checks a contiguous tensor that the kernel loads with `cp.async`, 16 bytes at a time.
fn aligned<E, const N: usize>(
    operands: &Operands<'_>,
    name: &'static str,
    tensor: &TensorRef<'_>,
    dtype: DType,
    shape: [usize; N],
) -> Result<DevPtr<E>> {
    let base = contiguous(operands, name, Some(tensor), dtype, shape)?;
    require_aligned(name, "an address", tensor.address()).map(|()| base)
}
