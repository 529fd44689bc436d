//! The layout of a CTA's shared memory. In order, it holds the decays, the stages' mbarriers, the
//! tiles of `M`, and the stages.

use warpweld_simt::mbarrier::MBarrier;

use super::decays::{self, Decays};
use crate::element::Half;
use crate::recurrent::pipeline::Pipeline;
use crate::recurrent::storage::Storage;
use crate::tile::{ALIGNMENT, SmemTile, TILE_BYTES};

/// The number of chunks whose decays are held: one for each consumer, and the next, which the
/// producer writes.
const DECAY_SETS: u32 = 3;
const BARRIERS_AT: u32 = DECAY_SETS * decays::BYTES;
const TILES_AT: u32 = (BARRIERS_AT + 8 * Pipeline::MAX_STAGES).next_multiple_of(ALIGNMENT);

/// What decides the layout for one launch.
#[derive(Clone, Copy)]
pub struct SmemLayout {
    /// The number of tiles in each of a chunk's `B` and `C`.
    pub n_tiles: u32,
    /// Whether the pass computes `y`, and so needs `C` and `M`.
    pub has_outputs: bool,
    /// Whether the pass needs `z`.
    pub gated: bool,
    /// The ring of stages. Each stage holds one chunk's `x`, `B`, `C` and `z`.
    pub pipeline: Pipeline,
}

/// A [`SmemLayout`] at its address in a running CTA.
pub(super) type SharedStorage = Storage<SmemLayout>;

/// One chunk's tiles. `b` and `c` are each the first of `n_tiles` tiles, and `y` overwrites `x`.
#[derive(Clone, Copy)]
pub(super) struct Stage<T> {
    pub x: SmemTile<T>,
    pub b: SmemTile<T>,
    pub c: SmemTile<T>,
    pub z: SmemTile<T>,
}

impl SmemLayout {
    /// The dynamic shared memory that a CTA needs, including the slack to align it.
    pub fn bytes(self) -> u32 {
        ALIGNMENT
            + TILES_AT
            + (self.m_tiles() + self.pipeline.stages * self.stage_tiles()) * TILE_BYTES
    }

    /// The number of tiles for `M`. It is double-buffered if the two consumers overlap.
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
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn decays(&self, chunk: u32) -> Decays {
        Decays(self.base.offset(chunk % DECAY_SETS * decays::BYTES))
    }

    /// The mbarrier that counts the bytes of a stage's TMA loads.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn barrier(&self, stage: u32) -> MBarrier {
        MBarrier(self.base.offset(BARRIERS_AT + 8 * stage))
    }

    /// The tile that holds a chunk's `M`.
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
