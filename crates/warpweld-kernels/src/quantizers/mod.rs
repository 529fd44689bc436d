//! The kernels that quantize, dequantize and move scales on one GPU.

mod dequantize;
pub mod formats;
mod narrow;
mod quantize;
mod scales;

pub use dequantize::{DequantizeParams, dequantize, dequantize_scaled_rows};
pub use narrow::narrow_tiles;
pub use quantize::{
    Gaps, InputScale, QuantizeParams, TILE_STEPS, WIDE_PACKS, cluster_rows, rows, tiles,
};
pub use scales::{GlobalScaleParams, MoveScalesParams, global_scale, move_scales};
