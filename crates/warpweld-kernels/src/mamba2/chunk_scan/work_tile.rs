//! Which rows and channels a warp computes, and where their operands lie.

use core::marker::PhantomData;

use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::afresh;
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::thread::block_idx_x;

use super::params::{ChunkScanParams, ROWS, STAGE_BYTES, STAGE_TILES, STAGES, VECTOR_BYTES};
use crate::element::Half;
use crate::recurrent::tensor::HeadTensor;
use crate::tile::{GlobalTile, SmemTile, TILE, WARP_ROWS, WARP_TILES, uniform, warp_index};

/// One warp's view of its CTA's work tile.
///
/// The mainloop has a *step* for each 64 terms of `C Os`, then one for each 64 terms of `M x`, and
/// last one that loads `z`. A warp *holds* a step's stage from that step's barrier until the next.
pub(super) struct WorkTile<'a, T, const TAIL_FRAGS: usize> {
    pub params: &'a ChunkScanParams,
    pub element: PhantomData<T>,
    /// The warpgroup, 0 or 1, which is also the index of the CTA's head tile that it loads.
    pub warpgroup: u32,
    /// The warp's index in its warpgroup. The order is reversed in warpgroup 1.
    pub warp: u32,
    pub slot: u32,
    pub group: u32,
    pub head: u32,
    pub first_channel: u32,
    /// The number of channels in the head, or 0 if the group has no head tile left for this
    /// warpgroup.
    pub channels: u32,
    /// The chunk's first token, counted from the batch's first.
    pub token: u32,
    /// The number of tokens in the chunk.
    pub length: u32,
    /// The first of the chunk's rows that the CTA takes.
    pub first_row: u32,
    /// The number of steps of `C Os`.
    pub state_steps: u32,
    /// The index of the step that loads `z`.
    pub last_step: u32,
}

impl<'a, T: Half, const TAIL_FRAGS: usize> WorkTile<'a, T, TAIL_FRAGS> {
    /// Finds this warp's work tile, and whether its sequence has failed.
    ///
    /// # Safety
    /// The whole CTA calls this, in a launch that meets the conditions of
    /// [`chunk_scan`](super::chunk_scan).
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn find(params: &'a ChunkScanParams) -> (Self, bool) {
        let (rest, pair) = params.tile_pairs.split(block_idx_x());
        let (run, group) = params.groups.split(rest);
        // A chunk's later rows take longer, so their CTAs go first.
        let (slot, first_row) =
            if params.chunk == ROWS { (run, 0) } else { (run / 2, !run % 2 * ROWS) };
        // SAFETY: the whole CTA calls this function, and the host sized the grid so that the slot
        // exists.
        let ((token, length, failed), warp) = unsafe { (params.tokens_of(slot), warp_index()) };
        // SAFETY: the whole warp reaches these shuffles.
        let (token, length) = unsafe { (uniform(token), uniform(length)) };
        let (warpgroup, warp) = (warp / WARP_TILES as u32, warp % WARP_TILES as u32);
        let (head, part) = params.tiles_per_head.split(2 * pair + warpgroup);
        let state_steps = params.state_size.div_ceil(TILE);
        let work_tile = Self {
            params,
            element: PhantomData,
            warpgroup,
            // The two warps that share an SM sub-partition get opposite shares of each step.
            warp: if warpgroup == 0 { warp } else { WARP_TILES as u32 - 1 - warp },
            slot,
            group,
            head: group * params.heads_per_group + head.min(params.heads_per_group - 1),
            first_channel: part * TILE,
            channels: if head < params.heads_per_group { params.channels } else { 0 },
            token,
            length,
            first_row,
            state_steps,
            last_step: state_steps + length.min(first_row + ROWS).div_ceil(TILE),
        };
        (work_tile, failed)
    }

    /// Makes the compiler recompute addresses in each step, because there are no registers to keep
    /// them in.
    #[cfg_attr(gpu, inline(always))]
    pub fn afresh(&self, step: u32) -> Self {
        let Self { group, head, first_channel, slot, token, warp, length, .. } = *self;
        let [group, head, first_channel, slot, token, warp, length] =
            [group, head, first_channel, slot, token, warp, length].map(|it| afresh(it, step));
        Self { group, head, first_channel, slot, token, warp, length, ..*self }
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn stage(&self, step: u32) -> SmemTile<T> {
        SmemTile::at(SharedPtr::base().offset(step % STAGES * STAGE_BYTES))
    }

    /// Whether a part has only one fragment of channels.
    #[cfg_attr(gpu, inline(always))]
    pub fn is_narrow(&self, part: usize) -> bool {
        TAIL_FRAGS == 1 && part == 0
    }

    /// The half of the CTA's rows that a part lies in.
    #[cfg_attr(gpu, inline(always))]
    pub fn half(&self, part: usize) -> u32 {
        if TAIL_FRAGS > 0 { self.warpgroup } else { part as u32 }
    }

    /// The warpgroup whose head tile a part belongs to.
    #[cfg_attr(gpu, inline(always))]
    pub fn owner(&self, part: usize) -> u32 {
        if TAIL_FRAGS > 0 { 1 - part as u32 } else { self.warpgroup }
    }

    /// The index of a part's warp tile within its half of the rows.
    #[cfg_attr(gpu, inline(always))]
    pub fn warp_tile(&self, part: usize) -> u32 {
        if part == 0 || TAIL_FRAGS > 0 { self.warp } else { WARP_TILES as u32 - 1 - self.warp }
    }

    /// A part's first row in the chunk.
    #[cfg_attr(gpu, inline(always))]
    pub fn row(&self, part: usize) -> u32 {
        self.first_row + TILE * self.half(part) + WARP_ROWS * self.warp_tile(part)
    }

    /// The head tile's part of `x`, `y` or `z`, from one row of the chunk on.
    #[cfg_attr(gpu, inline(always))]
    pub fn head_tile(&self, tensor: &HeadTensor, row: u32) -> GlobalTile {
        tensor
            .global_tile(self.token, self.head, self.length, self.channels)
            .right(self.first_channel)
            .down(row)
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn head_index(&self) -> u64 {
        let heads = self.params.groups.value() * self.params.heads_per_group;
        u64::from(self.slot) * u64::from(heads) + u64::from(self.head)
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn group_index(&self) -> u64 {
        u64::from(self.slot) * u64::from(self.params.groups.value()) + u64::from(self.group)
    }

    /// The head's part of `dA` or `dc`, for this chunk.
    #[cfg_attr(gpu, inline(always))]
    pub fn vector(&self, all: DevPtr<u32>) -> DevPtr<u32> {
        all.offset(4 * self.head_index() * u64::from(self.params.chunk))
    }

    /// The address in a step's stage of the head tile's `dA`, which its `dc` follows.
    #[cfg_attr(gpu, inline(always))]
    pub fn vectors(&self, step: u32) -> SharedPtr {
        self.stage(step).after(STAGE_TILES).address().offset(2 * VECTOR_BYTES * self.warpgroup)
    }
}
