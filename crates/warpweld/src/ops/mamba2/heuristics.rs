//! How a scan is cut into blocks. Whatever affects its bits follows from the layer's sizes alone.

use warpweld_kernels::mamba2::scan::{MIN_SEGMENT_TOKENS, SmemLayout, segment_count};
use warpweld_kernels::recurrent::pipeline::Pipeline;
use warpweld_kernels::tile::TILE;

use super::tensors::Sizes;
use crate::{Error, Result};

/// The carrier has registers for this many columns.
const LARGEST_STATE: usize = 256;
/// A long sequence is split to make about this many blocks, whichever GPU runs it.
const BLOCKS_WANTED: u32 = 128;
/// Each segment reads the partial states of all before it.
const MOST_WAYS: u32 = 32;

/// The tiles that a kernel holds a row of the state in.
pub(super) fn n_tiles(state_size: usize) -> Result<u32> {
    if state_size > LARGEST_STATE {
        let problem = format!("has a state size of {state_size}, but the most is {LARGEST_STATE}");
        return Err(Error::argument("c", problem));
    }
    Ok((state_size as u32).div_ceil(TILE).next_power_of_two())
}

/// The splitting of a batch's long sequences.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Split {
    /// Blocks for a sequence or a segment.
    pub head_tiles: u32,
    /// The most segments in a sequence.
    pub max_segments: u32,
    /// The most segments that the batch can have.
    pub segments: u32,
    /// Of a partial state.
    pub state_bytes: u64,
}

impl Split {
    /// For `sequences` of at most `longest` tokens.
    pub fn new(sizes: &Sizes, sequences: usize, longest: u32, allowed: bool) -> Self {
        let head_tiles = sizes.heads * sizes.channels.div_ceil(TILE);
        let max_segments = if allowed { (BLOCKS_WANTED / head_tiles).min(MOST_WAYS) } else { 1 };
        let most = sequences.saturating_mul(segment_count(longest, max_segments) as usize);
        Self {
            head_tiles,
            max_segments,
            segments: most.min((sizes.tokens / MIN_SEGMENT_TOKENS) as usize) as u32,
            state_bytes: 4 * u64::from(sizes.heads * sizes.channels * sizes.state_size),
        }
    }

    /// Where the partial decays follow the partial states.
    pub fn decays_at(&self) -> u64 {
        u64::from(self.segments) * self.state_bytes
    }

    pub fn scratch_bytes(&self) -> u64 {
        self.decays_at() + 4 * u64::from(self.segments) * u64::from(self.head_tiles)
    }
}

/// The most stages that fit, and at least one.
pub(super) fn room(n_tiles: u32, has_outputs: bool, gated: bool, shared_bytes: u32) -> SmemLayout {
    let with = |stages| SmemLayout {
        n_tiles,
        has_outputs,
        gated: gated && has_outputs,
        pipeline: Pipeline { stages },
    };
    let mut rooms = (1..=Pipeline::MAX_STAGES).rev().map(with);
    rooms.find(|room| room.bytes() <= shared_bytes).unwrap_or(with(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_state_fits_the_smallest_gpu() {
        let smallest = 99 << 10;
        assert!(room(n_tiles(LARGEST_STATE).unwrap(), true, true, smallest).bytes() <= smallest);
        assert!(warpweld_kernels::mamba2::chunk_scan::SHARED_BYTES <= smallest);
    }

    /// mamba_ssm keeps a state in `f32` and one in 16 bits for each chunk of at most 256 tokens.
    #[test]
    fn scratch_is_under_a_quarter_of_the_usual_states() {
        for (heads, channels, state_size) in [(1, 8, 8), (3, 32, 64), (16, 64, 128), (4, 128, 256)]
        {
            for (count, length) in [(1, 2048), (1, 163_840), (8, 8192), (64, 2048)] {
                let sizes =
                    Sizes::new([count * length, heads, channels], [0, 1, state_size]).unwrap();
                let scratch = Split::new(&sizes, count, length as u32, true).scratch_bytes();
                let usual = count * length / 256 * heads * channels * state_size * 6;
                assert!(scratch > 0 && 4 * scratch <= usual as u64);
            }
        }
    }
}
