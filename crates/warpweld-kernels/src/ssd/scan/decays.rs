//! A chunk's steps and decays, which one warp works out from `dt`.

use core::f32::consts::LOG2_E;

use warpweld_simt::math::approximate_exp2;
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::warp::{WARP_SIZE, lane_id, warp_shuffle_idx};

use crate::tile::TILE;

const VECTOR_BYTES: u32 = 4 * TILE;
pub(super) const BYTES: u32 = 4 * VECTOR_BYTES;
/// No step's logarithm counts for less. `2^-100` is as good as 0, and a larger step would swallow
/// the small ones after it in the running sum.
const FLOOR: f32 = -100.0;

/// Four vectors in shared memory, each with a number for every token.
#[derive(Clone, Copy)]
pub(super) struct Decays(pub SharedPtr);

/// The decay between two running sums. Rounding can put them in the wrong order.
#[cfg_attr(gpu, inline(always))]
pub(super) fn between(earlier: f32, later: f32) -> f32 {
    approximate_exp2((later - earlier).min(0.0))
}

impl Decays {
    /// The running sum of `A d`, as a logarithm to base 2.
    #[cfg_attr(gpu, inline(always))]
    pub fn logarithms(self) -> SharedPtr {
        self.0
    }

    /// `d`.
    #[cfg_attr(gpu, inline(always))]
    pub fn steps(self) -> SharedPtr {
        self.0.offset(VECTOR_BYTES)
    }

    /// What is left at each token of the state that entered the chunk.
    #[cfg_attr(gpu, inline(always))]
    pub fn kept(self) -> SharedPtr {
        self.0.offset(2 * VECTOR_BYTES)
    }

    /// Each token's weight in the state that leaves the chunk.
    #[cfg_attr(gpu, inline(always))]
    pub fn weights(self) -> SharedPtr {
        self.0.offset(3 * VECTOR_BYTES)
    }

    /// The last of [`Self::kept`].
    ///
    /// # Safety
    /// The vectors have been written, before a barrier.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn whole(self) -> f32 {
        // SAFETY: the caller's duty.
        unsafe { self.kept().offset(VECTOR_BYTES - 4).load_f32() }
    }

    /// Writes the vectors. Each lane gives the steps of two neighbouring tokens.
    ///
    /// # Safety
    /// The whole warp calls this, and nobody else is using the vectors.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn write(self, a: f32, steps: [f32; 2]) {
        let own = steps.map(|step| {
            let logarithm = a * LOG2_E * step;
            if logarithm < FLOOR { FLOOR } else { logarithm }
        });
        // SAFETY: the caller's duty.
        unsafe {
            let of_lane =
                |value: f32, lane| f32::from_bits(warp_shuffle_idx(value.to_bits(), lane));
            let of_earlier = |value, by| {
                let found = of_lane(value, lane_id().wrapping_sub(by));
                if lane_id() >= by { found } else { 0.0 }
            };
            let mut through = own[0] + own[1];
            for bit in 0..WARP_SIZE.ilog2() {
                through += of_earlier(through, 1 << bit);
            }
            let sums = [of_earlier(through, 1) + own[0], through];
            let last = of_lane(through, WARP_SIZE - 1);
            let store = |vector: SharedPtr, pair: [f32; 2]| {
                vector.offset(8 * lane_id()).store_u64(bytemuck::cast(pair));
            };
            store(self.logarithms(), sums);
            store(self.steps(), steps);
            store(self.kept(), sums.map(approximate_exp2));
            store(self.weights(), [0, 1].map(|at| between(sums[at], last) * steps[at]));
        }
    }
}
