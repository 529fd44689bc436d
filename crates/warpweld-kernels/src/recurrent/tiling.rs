//! How the host divides a chunked scan among CTAs and passes, whatever the recurrence.

use bytemuck::{Pod, Zeroable};

use super::sequences::Sequences;
use super::states::{Pool, States};
use super::tensor::HeadTensor;
use crate::batch::Divisor;
use crate::tile::TILE;

/// The fewest tokens in a segment. A shorter segment would not repay the first pass.
pub const MIN_SEGMENT_TOKENS: u32 = 1024;

/// Decides from a sequence's length alone how it is split into segments, because that changes its bits.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct SegmentRule {
    /// The most segments that one sequence is split into.
    pub most: u32,
    /// The fewest tokens in a sequence that is split.
    pub min_length: u32,
}

impl SegmentRule {
    /// How many segments a sequence is split into, or 0 if it stays whole.
    #[cfg_attr(gpu, inline(always))]
    pub fn count(self, length: u32) -> u32 {
        let count = self.most.min(length / MIN_SEGMENT_TOKENS);
        if (count > 1) & (length >= self.min_length) { count } else { 0 }
    }

    /// The most segments in a batch of `tokens`, whose `sequences` have at most `longest` each.
    pub fn most_in_batch(self, sequences: usize, longest: u32, tokens: u32) -> u32 {
        let if_all_longest = sequences.saturating_mul(self.count(longest) as usize);
        if_all_longest.min((tokens / MIN_SEGMENT_TOKENS) as usize) as u32
    }
}

/// What one pass of a scan covers, and how it loads its chunks.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Tiling {
    /// One `f32` state for each segment. The first pass gives a sequence's first segment the sequence's
    /// initial state, and every other segment what the segment before it adds to the state.
    pub partial_states: Pool,
    /// The number of head tiles in one head.
    pub tiles_per_head: Divisor,
    /// The number of head tiles in all heads.
    pub head_tiles: Divisor,
    /// Which sequences are split into segments.
    pub segments: SegmentRule,
    /// The number of pipeline stages, each of which holds one chunk.
    pub stages: u32,
    /// Nonzero if TMA loads the chunks that have all 64 tokens.
    pub use_tma: u32,
    /// Zero in the first pass, and nonzero in the pass that computes the outputs.
    pub has_outputs: u32,
    /// An unused word that fills the struct's padding.
    pub padding: u32,
}

/// What the [scheduler](super::scheduler) reads from a scan's parameters.
pub(crate) struct ScanOperands<'a> {
    pub tiling: &'a Tiling,
    pub sequences: &'a Sequences,
    pub states: &'a States,
    pub outputs: &'a HeadTensor,
    /// The number of channels in each head of the outputs.
    pub channels: u32,
    /// The number of heads that share the operands of one group.
    pub heads_per_group: Divisor,
}

/// The parameters of a scan that the [scheduler](super::scheduler) serves.
pub(crate) trait Scan {
    /// Whether the chunks must be the same in every pass. They then end at each checkpoint, and at each
    /// multiple of 64 tokens from the sequence's start. Otherwise they start anew at a checkpoint, and
    /// the first pass ignores checkpoints.
    const HAS_FIXED_CHUNKS: bool;

    fn operands(&self) -> ScanOperands<'_>;

    /// The number of channels in a head tile, which divides the number of threads in a CTA.
    #[cfg_attr(gpu, inline(always))]
    fn tile_channels(&self) -> u32 {
        TILE
    }
}
