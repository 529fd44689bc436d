//! Sizes and divides the workspace of a prefill. A call that runs token by token needs none.

use warpweld_kernels::delta::scan::{Factors, MATRICES, MIN_SEGMENTS, RECORD_BYTES, partial_rows};
use warpweld_kernels::recurrent::states::Pool;
use warpweld_kernels::recurrent::tensor::HeadTensor;
use warpweld_kernels::recurrent::tiling::{MIN_SEGMENT_TOKENS, SegmentRule};
use warpweld_kernels::tile::TILE;
use warpweld_simt::global::DevPtr;

use super::args::DeltaRuleArgs;
use super::sizes::Sizes;
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::recurrent::args::ScanMode;
use crate::ops::recurrent::chunked::max_segments;
use crate::ops::recurrent::tensors::kernel_count;

/// The size of one token's rows of the matrices, in one head.
const ROW_BYTES: u64 = (2 * MATRICES * TILE) as u64;
/// A layer with room for at most this many segments fills the GPU with a few whole sequences, and splitting those would
/// only add the first pass. So it splits a sequence only if that is longer than so many shortest segments.
const FEW_SEGMENTS: u32 = 8;

/// A prefill's workspace. In order, it holds the factors' matrices, their records, and the partial states.
pub(super) struct Scratch {
    sizes: Sizes,
    /// Which sequences are split. That changes their bits, so it follows from the layer alone.
    pub rule: SegmentRule,
    /// The most segments that the whole batch can have.
    pub segments: u32,
}

impl Scratch {
    /// Serves `sequences` of at most `longest` tokens each. Unless `may_split`, none is split.
    fn new(sizes: Sizes, sequences: usize, longest: u32, may_split: bool) -> Self {
        let most = max_segments(sizes.heads * sizes.value_size.div_ceil(TILE));
        let rule = SegmentRule {
            most: if may_split && most >= MIN_SEGMENTS { most } else { 1 },
            min_length: if most <= FEW_SEGMENTS {
                FEW_SEGMENTS * MIN_SEGMENT_TOKENS + 1
            } else {
                MIN_SEGMENTS * MIN_SEGMENT_TOKENS
            },
        };
        Self { sizes, rule, segments: rule.most_in_batch(sequences, longest, sizes.tokens) }
    }

    fn state_bytes(&self) -> u64 {
        let Sizes { heads, key_size, value_size, .. } = self.sizes;
        4 * u64::from(heads) * u64::from(partial_rows(key_size, value_size) * key_size)
    }

    /// Where the records start, and where the partial states do.
    fn offsets(&self) -> [u64; 2] {
        let rows = u64::from(self.sizes.tokens) * u64::from(self.sizes.heads);
        [ROW_BYTES, ROW_BYTES + u64::from(RECORD_BYTES)].map(|each| rows.saturating_mul(each))
    }

    pub fn bytes(&self) -> u64 {
        self.offsets()[1].saturating_add(u64::from(self.segments) * self.state_bytes())
    }

    /// The factors and the partial states, in a buffer at `base`.
    pub fn at(&self, base: DevPtr<u8>) -> (Factors, Pool) {
        let [records, states] = self.offsets().map(|offset| base.offset(offset));
        let (head_bytes, slots) = (ROW_BYTES, self.segments);
        let token_bytes = head_bytes * u64::from(self.sizes.heads);
        (
            Factors { matrices: HeadTensor { base, token_bytes, head_bytes }, records },
            Pool { base: states, slot_bytes: self.state_bytes(), slots, limit: slots },
        )
    }
}

impl DeltaRuleArgs<'_> {
    /// The size of the [`scratch`](Self::scratch) that this call needs.
    /// [`Device::delta_rule_scratch_bytes`](crate::Device::delta_rule_scratch_bytes) gives a bound for many calls.
    pub fn scratch_bytes(&self) -> Result<usize> {
        let scratch = self.plan_scratch(Sizes::of(&self.k, &self.v)?);
        Ok(scratch.map_or(0, |scratch| scratch.bytes() as usize))
    }

    /// Returns `None` if the call runs token by token on any device.
    pub(super) fn plan_scratch(&self, sizes: Sizes) -> Option<Scratch> {
        let longest = self.sequences.common_length(sizes.tokens).unwrap_or(sizes.tokens);
        (self.mode == ScanMode::Prefill && self.v.dtype() != DType::F32)
            .then(|| Scratch::new(sizes, self.sequences.count(), longest, self.split))
    }
}

/// The scratch that suffices for any prefill of up to this many sequences and tokens.
pub(crate) fn max_scratch_bytes(
    sequences: usize,
    tokens: usize,
    [heads, key_size, value_size]: [usize; 3],
) -> Result<usize> {
    let sizes = Sizes::new([tokens, 1, key_size], [tokens, heads, value_size])?;
    kernel_count("sequences", "sequences", sequences)?;
    Ok(Scratch::new(sizes, sequences, sizes.tokens, true).bytes() as usize)
}
