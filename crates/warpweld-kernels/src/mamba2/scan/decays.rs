//! A chunk's steps and decays, which one warp works out from `dt`.

use core::f32::consts::LOG2_E;

use warpweld_simt::math::approximate_exp2;
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::warp::{WARP_SIZE, lane_id, warp_shuffle_idx};

use crate::mamba2::layer::Discretization;
use crate::tile::{TILE, WARP_TILES};

const VECTOR_BYTES: u32 = 4 * TILE;
const FLAGS_AT: u32 = 6 * VECTOR_BYTES;
/// Each warp writes a flag, so each flag has a cell of its own.
const FLAG_BYTES: u32 = 16;
pub(super) const BYTES: u32 = FLAGS_AT + FLAG_BYTES * WARP_TILES as u32;
/// No step's logarithm counts for less, because a huge one would swallow the small ones after it in the
/// running sum. Any decay across such a step is exactly 0, since `ex2` flushes what is below 2^-126.
const MIN_LOG2_DECAY: f32 = -128.0;

/// Six vectors in shared memory, each with a number for every token, and a flag for each strip.
#[derive(Clone, Copy)]
pub(super) struct Decays(pub SharedPtr);

/// The decay between two running sums. The floor keeps those small enough that their rounding moves it
/// by less than the operands' own, so it needs no cap at 1.
#[cfg_attr(gpu, inline(always))]
pub(super) fn decay_between(earlier: f32, later: f32) -> f32 {
    approximate_exp2(later - earlier)
}

impl Decays {
    /// The running sum of `A d`, as a logarithm to base 2.
    #[cfg_attr(gpu, inline(always))]
    pub fn cumsum(self) -> SharedPtr {
        self.0
    }

    /// `d`.
    #[cfg_attr(gpu, inline(always))]
    pub fn deltas(self) -> SharedPtr {
        self.0.offset(VECTOR_BYTES)
    }

    /// What is left at each token of the state that entered the chunk.
    #[cfg_attr(gpu, inline(always))]
    pub fn state_decays(self) -> SharedPtr {
        self.0.offset(2 * VECTOR_BYTES)
    }

    /// Each token's weight in the state that leaves the chunk.
    #[cfg_attr(gpu, inline(always))]
    pub fn weights(self) -> SharedPtr {
        self.0.offset(3 * VECTOR_BYTES)
    }

    /// In f16, [`Self::state_decays`] times the scale of the token's row of `M`. The mixer writes these.
    #[cfg_attr(gpu, inline(always))]
    pub fn scaled_state_decays(self) -> SharedPtr {
        self.0.offset(4 * VECTOR_BYTES)
    }

    /// The inverses of those scales, which the mixer writes too.
    #[cfg_attr(gpu, inline(always))]
    pub fn inverse_scales(self) -> SharedPtr {
        self.0.offset(5 * VECTOR_BYTES)
    }

    /// Notes whether a strip of channels may have an `x` that is not finite.
    ///
    /// # Safety
    /// The whole warp calls this, and nobody is reading the flag.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn set_may_be_non_finite(self, warp_tile: u32, may_be_non_finite: bool) {
        if lane_id() == 0 {
            // SAFETY: the caller's duty.
            unsafe {
                self.0.offset(FLAGS_AT + FLAG_BYTES * warp_tile).store_f32(if may_be_non_finite {
                    1.0
                } else {
                    0.0
                })
            }
        }
    }

    /// # Safety
    /// The whole warp calls this. The flag has been set, before a barrier.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn may_be_non_finite(self, warp_tile: u32) -> bool {
        // SAFETY: the caller's duty.
        unsafe { self.0.offset(FLAGS_AT + FLAG_BYTES * warp_tile).load_f32() != 0.0 }
    }

    /// The last of [`Self::state_decays`].
    ///
    /// # Safety
    /// The vectors have been written, before a barrier.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn chunk_decay(self) -> f32 {
        // SAFETY: the caller's duty.
        unsafe { self.state_decays().offset(VECTOR_BYTES - 4).load_f32() }
    }

    /// Writes the first four vectors, for a chunk with `tokens` left in its span. Each lane gives the
    /// steps of two neighbouring tokens, which are 0 past the end.
    ///
    /// # Safety
    /// The whole warp calls this, and nobody else is using the vectors.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn write(self, discretization: Discretization, deltas: [f32; 2], tokens: u32) {
        let own = [0, 1].map(|at| {
            let log_decay = discretization.log_decay(deltas[at]) * LOG2_E;
            let log_decay = if log_decay < MIN_LOG2_DECAY { MIN_LOG2_DECAY } else { log_decay };
            if 2 * lane_id() + (at as u32) < tokens { log_decay } else { 0.0 }
        });
        // SAFETY: the caller's duty.
        unsafe {
            let of_lane =
                |value: f32, lane| f32::from_bits(warp_shuffle_idx(value.to_bits(), lane));
            let of_earlier = |value, by| {
                let found = of_lane(value, lane_id().wrapping_sub(by));
                if lane_id() >= by { found } else { 0.0 }
            };
            let mut inclusive = own[0] + own[1];
            for bit in 0..WARP_SIZE.ilog2() {
                inclusive += of_earlier(inclusive, 1 << bit);
            }
            let cumsum = [of_earlier(inclusive, 1) + own[0], inclusive];
            let last = of_lane(inclusive, WARP_SIZE - 1);
            let store = |vector: SharedPtr, pair: [f32; 2]| {
                vector.offset(8 * lane_id()).store_u64(bytemuck::cast(pair));
            };
            store(self.cumsum(), cumsum);
            store(self.deltas(), deltas);
            store(self.state_decays(), cumsum.map(approximate_exp2));
            store(self.weights(), [0, 1].map(|at| decay_between(cumsum[at], last) * deltas[at]));
        }
    }
}
