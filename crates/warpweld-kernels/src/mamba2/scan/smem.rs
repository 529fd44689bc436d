//! What lies where in a block's shared memory.

use core::ops::Deref;

use warpweld_simt::mbarrier::MBarrier;
use warpweld_simt::shared::SharedPtr;

use super::decays::{self, Decays};
use crate::element::Half;
use crate::recurrent::pipeline::Pipeline;
use crate::tile::{ALIGNMENT, SmemTile, TILE_BYTES};

/// The carrier's chunk, the mixer's, and the one after.
const DECAY_SETS: u32 = 3;
const BARRIERS_AT: u32 = DECAY_SETS * decays::BYTES;
const TILES_AT: u32 = (BARRIERS_AT + 8 * Pipeline::MAX_STAGES).next_multiple_of(ALIGNMENT);

/// The layout for one launch. A *stage* holds a chunk's tiles: `x`, `B`, `C` and `z`.
#[derive(Clone, Copy)]
pub struct SmemLayout {
    /// Tiles in each of `B` and `C`.
    pub n_tiles: u32,
    /// Whether the pass makes `y`, and so needs `C` and `M`.
    pub has_outputs: bool,
    /// Whether it needs `z`.
    pub gated: bool,
    /// The ring.
    pub pipeline: Pipeline,
}

/// A [`SmemLayout`] in a running block.
#[derive(Clone, Copy)]
pub(super) struct SharedStorage {
    layout: SmemLayout,
    base: SharedPtr,
}

impl Deref for SharedStorage {
    type Target = SmemLayout;

    #[cfg_attr(gpu, inline(always))]
    fn deref(&self) -> &SmemLayout {
        &self.layout
    }
}

/// One chunk's tiles. `y` replaces `x`.
#[derive(Clone, Copy)]
pub(super) struct Stage<T> {
    pub x: SmemTile<T>,
    pub b: SmemTile<T>,
    pub c: SmemTile<T>,
    pub z: SmemTile<T>,
}

impl SmemLayout {
    /// The shared memory that a block needs.
    pub fn bytes(self) -> u32 {
        ALIGNMENT
            + TILES_AT
            + (self.m_tiles() + self.pipeline.stages * self.stage_tiles()) * TILE_BYTES
    }

    #[cfg_attr(gpu, inline(always))]
    fn m_tiles(&self) -> u32 {
        if self.has_outputs { 1 + u32::from(self.pipeline.overlaps()) } else { 0 }
    }

    #[cfg_attr(gpu, inline(always))]
    fn stage_tiles(&self) -> u32 {
        1 + self.n_tiles * (1 + u32::from(self.has_outputs)) + u32::from(self.gated)
    }
}

impl SharedStorage {
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn new(layout: SmemLayout) -> Self {
        // SAFETY: the caller's duty.
        Self { layout, base: unsafe { SharedPtr::base().aligned(ALIGNMENT).kept() } }
    }

    #[cfg_attr(gpu, inline(always))]
    pub(super) fn decays(&self, chunk: u32) -> Decays {
        Decays(self.base.offset(chunk % DECAY_SETS * decays::BYTES))
    }

    /// Counts the bytes of a stage's bulk copies.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn barrier(&self, stage: u32) -> MBarrier {
        MBarrier(self.base.offset(BARRIERS_AT + 8 * stage))
    }

    /// A chunk's `M`.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn m_tile<T: Half>(&self, chunk: u32) -> SmemTile<T> {
        SmemTile::at(self.base.offset(TILES_AT)).after(chunk & u32::from(self.pipeline.overlaps()))
    }

    #[cfg_attr(gpu, inline(always))]
    pub(super) fn stage<T: Half>(&self, stage: u32) -> Stage<T> {
        let x = SmemTile::at(self.base.offset(TILES_AT))
            .after(self.m_tiles() + stage * self.stage_tiles());
        Stage { x, b: x.after(1), c: x.after(1 + self.n_tiles), z: x.after(1 + 2 * self.n_tiles) }
    }
}
