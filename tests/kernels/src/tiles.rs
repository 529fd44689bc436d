//! A probe of the instructions that move and multiply tiles, for one warpgroup.

use bytemuck::{Pod, Zeroable, cast};
use warpweld_simt::arch::{has_sm90, has_sm90a};
use warpweld_simt::bulk::{TILE_BYTES, TensorMap, copy_tile};
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::matrix::{self, Operand};
use warpweld_simt::mbarrier::MBarrier;
use warpweld_simt::shared::{SharedPtr, proxy_fence, swizzled};
use warpweld_simt::warpgroup::{self, InFlight, WARPGROUP_SIZE};
use warpweld_simt::{async_copy, math, thread, warp};

/// The size of the CTA's shared memory: three tiles, an mbarrier, and the slack to align them.
pub const SHARED_BYTES: u32 = 3 * TILE_BYTES + 2048;
/// The number of 16-byte lines that each thread writes. The lines of instructions that the target
/// lacks are left as they were.
pub const LINES: usize = 30;
/// The number of lines that each thread moves to fill a tile.
const LINES_PER_THREAD: u32 = TILE_BYTES / 16 / WARPGROUP_SIZE;

/// The parameters of [`probe`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TileParams {
    /// The tensor map of the TMA load, which only `sm_90a` makes.
    pub map: TensorMap,
    /// A tile of small whole numbers, whose products add up exactly in any order.
    pub tile: DevPtr<Line>,
    /// The results, [`LINES`] for each thread. The first line has approximations of `2^x`, `log2 x`
    /// and `1 / x`.
    pub results: DevPtr<Line>,
    /// The coordinates at which the TMA load starts.
    pub index: [u32; 3],
    /// An unused word that fills the struct's padding.
    pub padding: u32,
}

/// Runs each instruction once, and writes what it gave.
///
/// # Safety
/// The grid is one CTA of one warpgroup, with [`SHARED_BYTES`]. `tile` is readable, `results` is
/// writable, and on `sm_90a` the tensor map is valid.
#[inline(always)]
pub unsafe fn probe<const BF16: bool>(params: &TileParams) {
    let (me, operand) = (thread::thread_idx_x(), if BF16 { Operand::Bf16 } else { Operand::F16 });
    let tile = |index: u32| SharedPtr::base().aligned(1024).offset(index * TILE_BYTES);
    let line_at = |index: u32, line: u32| tile(index).offset(swizzled(16 * line));
    let (barrier, mut next) = (MBarrier(tile(3)), params.results.at(me * LINES as u32));
    // SAFETY: the whole warpgroup takes the same path, and each instruction runs only on a target
    // that has it. A barrier lies between each write to shared memory and other threads' reads.
    unsafe {
        let mut put = |line: Line| {
            next.store(line);
            next = next.at(1);
        };
        let x = (me + 1) as f32 * 0.37;
        let shuffled = f32::from_bits(warp::warp_shuffle_idx(x.to_bits(), 5 * me + 3));
        put(cast([
            math::approximate_exp2(-x),
            math::approximate_log2(x),
            math::approximate_reciprocal(x),
            shuffled,
        ]));
        put(cast([0.01, -1.0, 3.0, f32::NAN].map(|by| math::saturating_fma(x, by, 0.25))));

        for own in (0..LINES_PER_THREAD).map(|iter| iter * WARPGROUP_SIZE + me) {
            async_copy::copy_or_zero(line_at(0, own), params.tile.at(own), own % 37 != 0);
            async_copy::commit();
        }
        async_copy::wait::<0>();
        proxy_fence();
        if has_sm90a() && me == 0 {
            barrier.init();
            barrier.arrive_expecting(TILE_BYTES);
            copy_tile::<0>(tile(1), &params.map, params.index, barrier);
        }
        thread::sync_threads();

        let row = |step: u32| line_at(0, (7 * me + 131 * step) % (TILE_BYTES / 16));
        let left = [0, 1, 2, 3].map(|step| matrix::load::<false>(row(step)));
        let [a, b, c, d] = matrix::load::<true>(row(4));
        put(left[0]);
        put([a, b, c, d]);
        put(cast(matrix::multiply(operand, [1.0, -2.0, me as f32, 0.5], left[1], [a, d])));
        // These operands are odd multiples of one half, with noise in the bits that TF32 ignores.
        let noisy = |by: u32| f32::from_bits((((me * by) % 19) as f32 - 9.5).to_bits() | (me * 61));
        put(cast(matrix::multiply_tf32([0.5; 4], [3, 5, 7, 11].map(noisy), [2, 13].map(noisy))));
        put([a, b, me, u32::MAX].map(|value| warp::warp_reduce_sum(value)));
        put(cast(
            [x, -x, f32::NEG_INFINITY, f32::NAN].map(|value| math::max_magnitude(value, 9.0)),
        ));
        if !has_sm90() {
            return;
        }
        matrix::store::<false>(line_at(2, 5 * me % 128), left[2]);
        matrix::store::<true>(line_at(2, 128 + 3 * me % 128), left[3]);
        thread::sync_threads();
        put(line_at(2, me).load_line());
        put(line_at(2, 128 + me).load_line());
        if !has_sm90a() {
            return;
        }
        barrier.wait(0);
        warp::sync_warp();
        for iter in 0..LINES_PER_THREAD {
            put(tile(1).offset(16 * (iter * WARPGROUP_SIZE + me)).load_line());
        }
        let mut sums = [InFlight::new([3.0; 32]), InFlight::new([0.0; 32])];
        sums[0].add_product::<false>(operand, left, tile(0));
        warpgroup::wait::<0>();
        sums[1].add_product::<true>(operand, left, tile(1));
        sums[1].add_product_of_tiles(operand, tile(0), tile(1));
        warpgroup::wait::<0>();
        let lines: [Line; 16] = cast(sums.map(|sums| sums.landed()));
        lines.into_iter().for_each(put);
    }
}
