//! The layout of the scan's shared memory. In order, it holds the stages' tiles, their records, and their
//! mbarriers.

use warpweld_simt::mbarrier::MBarrier;

use super::factors::{MATRICES, Records};
use crate::element::Half;
use crate::recurrent::pipeline::Pipeline;
use crate::recurrent::storage::Storage;
use crate::tile::{ALIGNMENT_SLACK, SmemTile, TILE_BYTES};

/// What decides the layout for one launch.
#[derive(Clone, Copy)]
pub struct SmemLayout {
    /// The number of tiles in each of a chunk's `K` and `Q`.
    pub k_tiles: u32,
    /// The number of consumers, each of which has a tile of `V`.
    pub consumers: u32,
    /// The ring of stages.
    pub pipeline: Pipeline,
}

/// A [`SmemLayout`] at its address in a running CTA.
pub(super) type SharedStorage = Storage<SmemLayout>;

/// One chunk's operands. `k` and `q` are each the first of `k_tiles` tiles. The two terms of `z` follow `n`, as they
/// do in the scratch. `v` is the first consumer's tile, which that consumer overwrites with `O`.
#[derive(Clone, Copy)]
pub(super) struct Stage<T> {
    pub k: SmemTile<T>,
    pub q: SmemTile<T>,
    pub n: SmemTile<T>,
    pub z: SmemTile<T>,
    pub v: SmemTile<T>,
    pub records: Records,
}

impl SmemLayout {
    /// The dynamic shared memory that a CTA needs, including the slack to align it.
    pub fn bytes(self) -> u32 {
        ALIGNMENT_SLACK + self.barriers_at() + 8 * Pipeline::MAX_STAGES
    }

    #[cfg_attr(gpu, inline(always))]
    fn stage_tiles(&self) -> u32 {
        2 * self.k_tiles + MATRICES + self.consumers
    }

    #[cfg_attr(gpu, inline(always))]
    fn records_at(&self) -> u32 {
        self.pipeline.stages * self.stage_tiles() * TILE_BYTES
    }

    #[cfg_attr(gpu, inline(always))]
    fn barriers_at(&self) -> u32 {
        self.records_at() + self.pipeline.stages * Records::BYTES
    }
}

impl SharedStorage {
    /// The mbarrier that counts the bytes of a stage's TMA loads.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn barrier(&self, stage: u32) -> MBarrier {
        MBarrier(self.base.offset(self.barriers_at() + 8 * stage))
    }

    #[cfg_attr(gpu, inline(always))]
    pub(super) fn stage<T: Half>(&self, stage: u32) -> Stage<T> {
        let k = SmemTile::at(self.base).after(stage * self.stage_tiles());
        let n = k.after(2 * self.k_tiles);
        let records = Records(self.base.offset(self.records_at() + stage * Records::BYTES));
        Stage { k, q: k.after(self.k_tiles), n, z: n.after(1), v: n.after(MATRICES), records }
    }
}
