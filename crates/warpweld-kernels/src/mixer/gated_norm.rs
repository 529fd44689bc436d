//! RMSNorm over groups of channels, with a SiLU gate before or after it. A CTA takes one group of
//! one token.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::hint::opaque;
use warpweld_simt::math::{fma, sqrt};
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::thread::{block_dim_x, block_idx_x, sync_threads, thread_idx_x};
use warpweld_simt::warp::{WARP_SIZE, lane_id};

use crate::batch::Divisor;
use crate::element::{Floats, Half, PACK};
use crate::fused::butterfly_sum;
use crate::matrix::{Matrix, PackCoord};
use crate::recurrent::math::silu;
use crate::recurrent::tensor::float_or_zero;

/// The number of packs that a thread holds in registers.
pub const PACKS: usize = 2;
/// The size of a CTA's shared memory. It has one sum for each warp, and a second set of sums for a
/// group that must be rescaled.
pub const SHARED_BYTES: u32 = 2 * 4 * WARP_SIZE;
/// 2^-100. A smaller mean square may have lost some of its terms to underflow.
const MIN_MEAN: f32 = f32::from_bits((127 - 100) << 23);
/// 2^80. This factor or its inverse brings the squares of any finite group into the range of `f32`.
const RESCALE: f32 = f32::from_bits((127 + 80) << 23);

/// The parameters of [`gated_norm`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct GatedNormParams {
    /// The input, `[tokens, channels]`.
    pub input: Matrix,
    /// The gate `z`, `[tokens, channels]`.
    pub gate: Matrix,
    /// The weight of each channel, or null if there is no output.
    pub weight: Matrix,
    /// The output, `[tokens, channels]`, or null.
    pub output: Matrix,
    /// The vector that receives each CTA's sum of squares, or null.
    pub sums_out: DevPtr<u32>,
    /// The sums of squares to use in place of the CTAs' own, or null.
    pub sums_in: DevPtr<u32>,
    /// The number of groups in a row.
    pub groups: Divisor,
    /// The number of packs in a group.
    pub packs: u32,
    /// Nonzero if packs can be moved with vector accesses.
    pub aligned: u32,
    /// Nonzero to gate after the norm.
    pub gates_last: u32,
    /// The number of squares in a sum, over all ranks that share the group.
    pub squares: f32,
    /// The number that is added to the mean square.
    pub eps: f32,
}

/// Runs the gated norm.
///
/// # Safety
/// Every pointer in `params` that is not null is valid for the shape that its field describes. The
/// grid has a CTA for each group of each token. A CTA has whole warps, enough of them to hold the
/// group, and [`SHARED_BYTES`] of shared memory.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn gated_norm<T: Half>(params: &GatedNormParams) {
    let (row, group) = params.groups.split(block_idx_x());
    let coords = [0, 1].map(|iter| {
        let pack = iter * block_dim_x() + thread_idx_x();
        let elementwise = (params.aligned == 0).then_some(PACK as u32);
        PackCoord {
            row,
            pack: group * params.packs + pack,
            pack_index: 0,
            exists: pack < params.packs,
            elementwise,
        }
    });
    follow_predecessor();
    // SAFETY: the operands are valid, packs outside the group are skipped, and the sums have an
    // entry for each CTA. The whole CTA makes each call of `cta_sum`.
    unsafe {
        let mut loaded = [[[[0; 4]]; 3]; PACKS];
        for iter in 0..PACKS {
            loaded[iter][0] = params.input.load::<T>(coords[iter]);
            loaded[iter][1] = params.gate.load::<T>(coords[iter]);
            loaded[iter][2] = params.weight.load_if_given::<T>(coords[iter]);
        }
        let mut gated: [Floats; PACKS] = [[0.0; PACK]; PACKS];
        for iter in 0..PACKS {
            let (input, gate) = (T::widen(loaded[iter][0]), T::widen(loaded[iter][1]));
            for at in 0..PACK {
                gated[iter][at] = input[at] * silu(gate[at]);
            }
        }
        let inputs = [loaded[0][0], loaded[1][0]];
        let mut sum = cta_sum(params.sum_of_squares::<T>(inputs, &gated, 1.0), 0);
        if !params.sums_out.is_null() && thread_idx_x() == 0 {
            params.sums_out.at(block_idx_x()).store(sum.to_bits());
        }
        if !params.sums_in.is_null() {
            sum = float_or_zero(params.sums_in, block_idx_x());
        }
        let (mut mean, mut factor) = (sum / params.squares + params.eps, 1.0);
        // Every thread has the same sum, so either the whole CTA takes this branch or none of it
        // does.
        if !(MIN_MEAN..=f32::MAX).contains(&mean) {
            factor = if mean < MIN_MEAN { RESCALE } else { 1.0 / RESCALE };
            // Widening the inputs again takes fewer registers than keeping them widened.
            let inputs = inputs.map(|[line]| [line.map(opaque)]);
            sum = cta_sum(params.sum_of_squares::<T>(inputs, &gated, factor), 1);
            // Other ranks' squares cannot be summed again, and an infinite sum would give zeros.
            let is_known = params.sums_in.is_null() & sum.is_finite();
            let rescaled = sum / params.squares + params.eps * factor * factor;
            mean = if is_known { rescaled } else { f32::NAN };
        }
        let scale = factor * (1.0 / sqrt(mean));
        for iter in 0..PACKS {
            let mut output = T::widen(loaded[iter][2]);
            for at in 0..PACK {
                output[at] *= gated[iter][at] * scale;
            }
            if coords[iter].exists {
                params.output.store_if_given::<T>(coords[iter], T::round(output));
            }
        }
    }
}

impl GatedNormParams {
    /// This thread's part of the sum, with each value multiplied by `factor` first.
    #[cfg_attr(gpu, inline(always))]
    fn sum_of_squares<T: Half>(
        &self,
        inputs: [T::Pack; PACKS],
        gated: &[Floats; PACKS],
        factor: f32,
    ) -> f32 {
        let mut sum = 0.0;
        for iter in 0..PACKS {
            let input = T::widen(inputs[iter]);
            for at in 0..PACK {
                let value = factor * if self.gates_last != 0 { input[at] } else { gated[iter][at] };
                sum = fma(value, value, sum);
            }
        }
        sum
    }
}

/// Sums `own` over the CTA, and gives every thread the result.
///
/// # Safety
/// The whole CTA calls this, at most once for each `round`, which is 0 or 1.
#[cfg_attr(gpu, inline(always))]
unsafe fn cta_sum(own: f32, round: u32) -> f32 {
    let partial = |warp: u32| SharedPtr::base().offset(4 * (WARP_SIZE * round + warp));
    // SAFETY: the whole CTA reaches the shuffles and the barrier. Each round has its own words of
    // shared memory, which are read only after the barrier.
    unsafe {
        let of_warp = butterfly_sum(own);
        if lane_id() == 0 {
            partial(thread_idx_x() / WARP_SIZE).store_f32(of_warp);
        }
        sync_threads();
        butterfly_sum(if lane_id() * WARP_SIZE < block_dim_x() {
            partial(lane_id()).load_f32()
        } else {
            0.0
        })
    }
}
