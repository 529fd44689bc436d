//! Which part of the work a warp has, and where its operands lie.

use core::marker::PhantomData;

use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::afresh;
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::thread::block_idx_x;

use super::params::{ChunkScanParams, ROWS, STAGE_BYTES, STAGE_TILES, STAGES, VECTOR_BYTES};
use crate::element::Half;
use crate::recurrent::tensor::HeadTensor;
use crate::tile::{GlobalTile, SmemTile, TILE, WARP_ROWS, WARP_TILES, uniform, warp_index};

/// One warp's view of its block's job. Its steps are those of `C Os`, those of `M x`, and one for `z`.
///
/// # Safety
/// The whole warp calls each method, and a step's stage is its to use.
pub(super) struct WorkTile<'a, T, const TAIL_FRAGS: usize> {
    pub params: &'a ChunkScanParams,
    pub element: PhantomData<T>,
    /// Which of the block's units it works on, and which of that unit's warps it is.
    pub warpgroup: u32,
    pub warp: u32,
    pub slot: u32,
    pub group: u32,
    pub head: u32,
    pub first_channel: u32,
    /// The head's channels, or 0 if the group has no unit left for this side.
    pub channels: u32,
    pub token: u32,
    pub length: u32,
    pub first_row: u32,
    pub state_steps: u32,
    pub last_step: u32,
}

impl<'a, T: Half, const TAIL_FRAGS: usize> WorkTile<'a, T, TAIL_FRAGS> {
    /// The job, and whether its sequence has failed. The whole block calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn find(params: &'a ChunkScanParams) -> (Self, bool) {
        let (rest, pair) = params.tile_pairs.split(block_idx_x());
        let (run, group) = params.groups.split(rest);
        // The later rows take longer, so they go first.
        let (slot, first_row) =
            if params.chunk == ROWS { (run, 0) } else { (run / 2, !run % 2 * ROWS) };
        // SAFETY: see the type.
        let ((token, length, failed), warp) = unsafe { (params.tokens_of(slot), warp_index()) };
        // SAFETY: see the type.
        let (token, length) = unsafe { (uniform(token), uniform(length)) };
        let (warpgroup, warp) = (warp / WARP_TILES as u32, warp % WARP_TILES as u32);
        let (head, part) = params.tiles_per_head.split(2 * pair + warpgroup);
        let state_steps = params.state_size.div_ceil(TILE);
        let work_tile = Self {
            params,
            element: PhantomData,
            warpgroup,
            // The two warps of a scheduler get opposite shares of each step.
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

    /// There are no registers to keep addresses in from step to step.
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

    /// Whether a piece has only one square of channels.
    #[cfg_attr(gpu, inline(always))]
    pub fn is_narrow(&self, part: usize) -> bool {
        TAIL_FRAGS == 1 && part == 0
    }

    /// The half of the block's rows that a piece lies in.
    #[cfg_attr(gpu, inline(always))]
    pub fn half(&self, part: usize) -> u32 {
        if TAIL_FRAGS > 0 { self.warpgroup } else { part as u32 }
    }

    /// The side whose unit it belongs to.
    #[cfg_attr(gpu, inline(always))]
    pub fn owner(&self, part: usize) -> u32 {
        if TAIL_FRAGS > 0 { 1 - part as u32 } else { self.warpgroup }
    }

    /// Its strip in that half.
    #[cfg_attr(gpu, inline(always))]
    pub fn warp_tile(&self, part: usize) -> u32 {
        if part == 0 || TAIL_FRAGS > 0 { self.warp } else { WARP_TILES as u32 - 1 - self.warp }
    }

    /// Its first row in the chunk.
    #[cfg_attr(gpu, inline(always))]
    pub fn row(&self, part: usize) -> u32 {
        self.first_row + TILE * self.half(part) + WARP_ROWS * self.warp_tile(part)
    }

    /// The unit's part of `x`, `y` or `z`, from a row of the chunk on.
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

    /// The head's `dA` or `dc`.
    #[cfg_attr(gpu, inline(always))]
    pub fn vector(&self, all: DevPtr<u32>) -> DevPtr<u32> {
        all.offset(4 * self.head_index() * u64::from(self.params.chunk))
    }

    /// Where a step has the unit's `dA`, and then its `dc`.
    #[cfg_attr(gpu, inline(always))]
    pub fn vectors(&self, step: u32) -> SharedPtr {
        self.stage(step).after(STAGE_TILES).address().offset(2 * VECTOR_BYTES * self.warpgroup)
    }
}
