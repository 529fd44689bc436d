//! The grids of the kernels on one GPU, with the CTAs that zero unused scales.

use warpweld_kernels::quant::Padding;

use crate::device::LaunchConfig;

/// The threads of a small CTA: one warp for each of an SM's four schedulers.
pub(super) const SMALL_CTA: u32 = 128;
/// The groups of four scales, or pieces of rows, that each thread of a padding CTA looks at.
const PADDING_STEPS: u32 = 4;
const MOVE_SCALES_THREADS: u32 = 256;

/// Chooses the grid that copies `quads` groups of four scales, and zeroes the padding.
pub(crate) fn move_scales(quads: u32, padding: &mut Padding) -> LaunchConfig {
    let mut config = grid(quads.div_ceil(MOVE_SCALES_THREADS), MOVE_SCALES_THREADS);
    append_padding(&mut config, padding);
    config
}

/// A grid with no clusters and no shared memory.
pub(crate) fn grid(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig { blocks, threads, cluster: 1, shared_bytes: 0, dependent: true }
}

/// Appends to the grid the CTAs that zero unused scales.
pub(crate) fn append_padding(config: &mut LaunchConfig, padding: &mut Padding) {
    let blocks = padding.quads.max(padding.of_rows.pieces).div_ceil(config.threads * PADDING_STEPS);
    padding.first_block = config.blocks;
    config.blocks += blocks.next_multiple_of(config.cluster);
}
