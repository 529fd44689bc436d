//! Which part of the work a warp has, and where its operands lie.

use core::marker::PhantomData;

use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::afresh;
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::thread::block_idx_x;

use super::params::{ChunkScanParams, ROWS, STAGE_BYTES, STAGE_TILES, STAGES, VECTOR_BYTES};
use crate::element::Half;
use crate::recurrent::tensor::Heads;
use crate::tile::{STRIP, STRIPS, TILE, Tile, Window, uniform, warp_index};

/// One warp's view of its block's job. Its steps are those of `C Os`, those of `M x`, and one for `z`.
///
/// # Safety
/// The whole warp calls each method, and a step's stage is its to use.
pub(super) struct Job<'a, T, const TWIN: usize> {
    pub params: &'a ChunkScanParams,
    pub element: PhantomData<T>,
    /// Which of the block's units it works on, and which of that unit's warps it is.
    pub side: u32,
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

impl<'a, T: Half, const TWIN: usize> Job<'a, T, TWIN> {
    /// The job, and whether its sequence has failed. The whole block calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn find(params: &'a ChunkScanParams) -> (Self, bool) {
        let (rest, pair) = params.pairs.split(block_idx_x());
        let (run, group) = params.groups.split(rest);
        // The later rows take longer, so they go first.
        let (slot, first_row) =
            if params.chunk == ROWS { (run, 0) } else { (run / 2, !run % 2 * ROWS) };
        // SAFETY: see the type.
        let ((token, length, failed), warp) = unsafe { (params.tokens_of(slot), warp_index()) };
        // SAFETY: see the type.
        let (token, length) = unsafe { (uniform(token), uniform(length)) };
        let (side, warp) = (warp / STRIPS as u32, warp % STRIPS as u32);
        let (head, part) = params.units_in_head.split(2 * pair + side);
        let state_steps = params.state_size.div_ceil(TILE);
        let job = Self {
            params,
            element: PhantomData,
            side,
            // The two warps of a scheduler get opposite shares of each step.
            warp: if side == 0 { warp } else { STRIPS as u32 - 1 - warp },
            slot,
            group,
            head: group * params.heads_in_group + head.min(params.heads_in_group - 1),
            first_channel: part * TILE,
            channels: if head < params.heads_in_group { params.channels } else { 0 },
            token,
            length,
            first_row,
            state_steps,
            last_step: state_steps + length.min(first_row + ROWS).div_ceil(TILE),
        };
        (job, failed)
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
    pub fn stage(&self, step: u32) -> Tile<T> {
        Tile::at(SharedPtr::base().offset(step % STAGES * STAGE_BYTES))
    }

    /// Whether a piece has only one square of channels.
    #[cfg_attr(gpu, inline(always))]
    pub fn is_stub(&self, piece: usize) -> bool {
        TWIN == 1 && piece == 0
    }

    /// The half of the block's rows that a piece lies in.
    #[cfg_attr(gpu, inline(always))]
    pub fn half(&self, piece: usize) -> u32 {
        if TWIN > 0 { self.side } else { piece as u32 }
    }

    /// The side whose unit it belongs to.
    #[cfg_attr(gpu, inline(always))]
    pub fn owner(&self, piece: usize) -> u32 {
        if TWIN > 0 { 1 - piece as u32 } else { self.side }
    }

    /// Its strip in that half.
    #[cfg_attr(gpu, inline(always))]
    pub fn strip(&self, piece: usize) -> u32 {
        if piece == 0 || TWIN > 0 { self.warp } else { STRIPS as u32 - 1 - self.warp }
    }

    /// Its first row in the chunk.
    #[cfg_attr(gpu, inline(always))]
    pub fn row(&self, piece: usize) -> u32 {
        self.first_row + TILE * self.half(piece) + STRIP * self.strip(piece)
    }

    /// The unit's part of `x`, `y` or `z`, from a row of the chunk on.
    #[cfg_attr(gpu, inline(always))]
    pub fn unit(&self, tensor: &Heads, row: u32) -> Window {
        tensor
            .window(self.token, self.head, self.length, self.channels)
            .right(self.first_channel)
            .down(row)
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn head_index(&self) -> u64 {
        let heads = self.params.groups.value() * self.params.heads_in_group;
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
        self.stage(step).after(STAGE_TILES).address().offset(2 * VECTOR_BYTES * self.side)
    }
}
