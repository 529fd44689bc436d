//! The layout of the WY pass's shared memory.

use half::bf16;
use warpweld_simt::shared::SharedPtr;

use super::conditioning::Conditioning;
use super::gates::GateVectors;
use crate::delta::scan::factors::MATRICES;
use crate::element::Half;
use crate::tile::{ALIGNMENT, ALIGNMENT_SLACK, SmemTile, SplitTile, TILE, TILE_BYTES, WARP_TILES};

/// The most value heads that a CTA takes. Each warp computes the gates of one.
pub const MAX_HEADS: u32 = WARP_TILES as u32;
const COLUMN_SCALES_AT: u32 = MAX_HEADS * GateVectors::BYTES;
const CONDITIONING_AT: u32 = COLUMN_SCALES_AT + 4 * TILE;
const TILES_AT: u32 = (CONDITIONING_AT + Conditioning::BYTES).next_multiple_of(ALIGNMENT);
/// The number of tiles that hold `L` and `M`.
const SYSTEM_TILES: u32 = 4;

/// The dynamic shared memory that a CTA needs, including the slack to align it.
pub fn shared_bytes(k_tiles: u32) -> u32 {
    ALIGNMENT_SLACK + TILES_AT + (SYSTEM_TILES + MATRICES).max(2 * k_tiles) * TILE_BYTES
}

#[derive(Clone, Copy)]
pub(super) struct SharedStorage<T> {
    base: SharedPtr,
    /// The tiles of `Q` and `K`, in turn. All the other tiles later overwrite them.
    operands: SmemTile<T>,
    /// The blocks of `L` below the diagonal. On the diagonal lie the transposed inverses of the blocks of `I - L`.
    pub l: SplitTile<bf16>,
    /// The blocks of `M`, on and below the diagonal.
    pub m: SplitTile<bf16>,
    /// The matrices on their way to the scratch. Each warp has its own rows.
    pub staging: SmemTile<T>,
}

impl<T: Half> SharedStorage<T> {
    /// Places the layout at the first aligned address of the CTA's shared memory.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn new() -> Self {
        // SAFETY: the whole warp calls this function, as `kept` needs.
        let base = unsafe { SharedPtr::base().aligned(ALIGNMENT).kept() };
        let (operands, l) =
            (SmemTile::at(base.offset(TILES_AT)), SmemTile::at(base.offset(TILES_AT)));
        Self {
            base,
            operands,
            l: SplitTile(l),
            m: SplitTile(l.after(2)),
            staging: operands.after(SYSTEM_TILES),
        }
    }

    /// One tile of `Q`, and the same tile of `K`.
    #[cfg_attr(gpu, inline(always))]
    pub fn queries_and_keys(&self, tile: u32) -> (SmemTile<T>, SmemTile<T>) {
        (self.operands.after(2 * tile), self.operands.after(2 * tile + 1))
    }

    /// For f16, the `f32` scale of each column of `Z`, which is about the length of that token's key.
    #[cfg_attr(gpu, inline(always))]
    pub fn column_scales(&self) -> SharedPtr {
        self.base.offset(COLUMN_SCALES_AT)
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn conditioning(&self) -> Conditioning {
        Conditioning(self.base.offset(CONDITIONING_AT))
    }

    /// The gates of one of the CTA's heads.
    #[cfg_attr(gpu, inline(always))]
    pub fn gates(&self, index: u32) -> GateVectors {
        GateVectors(self.base.offset(index * GateVectors::BYTES))
    }
}
