//! The sizes of a tile, of a warp tile and of a fragment.

pub use warpweld_simt::bulk::{TILE, TILE_BYTES};

/// Rows in a strip, and terms in one step of a product.
pub const WARP_ROWS: u32 = 16;
/// Strips in a tile.
pub const WARP_TILES: usize = (TILE / WARP_ROWS) as usize;
/// Bulk copies and `wgmma` swizzle by address, so their tiles start at a multiple of this.
pub const ALIGNMENT: u32 = 1024;
/// The side of a fragment, which is also the K of one `mma`.
pub const FRAG_SIZE: u32 = 16;
/// The number of fragments along one side of a tile.
pub const FRAGS: usize = (TILE / FRAG_SIZE) as usize;
pub(super) const ROW_BYTES: u32 = TILE_BYTES / TILE;
