//! Kernels that only the test suite runs: stand-ins for the kernels before and after the library's,
//! and probes that show what single instructions do.

#![no_std]
#![cfg_attr(target_arch = "nvptx64", feature(abi_ptx))]

pub mod sweep;
pub mod tiles;

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::mbarrier::MBarrier;
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::{arch, cluster, convert, grid, lanes, math, thread, warp};

warpweld_simt::entry_points! {
    slow_copy(CopyParams), max_threads 128 = copy_after_delay;
    probe_arithmetic(ProbeParams), max_threads 128 = arithmetic_probe;
    probe_lanes(ProbeParams), max_threads 128 = lanes_probe;
    probe_exchanges(ProbeParams), max_threads 128 = exchange_probe;
    sweep_conversions(sweep::SweepParams), max_threads 128 = sweep::sweep;
    probe_tiles_bf16(tiles::TileParams), max_threads 128 = tiles::probe::<true>;
    probe_tiles_f16(tiles::TileParams), max_threads 128 = tiles::probe::<false>;
}

/// The parameters of [`slow_copy`], which stands in for a matrix product before or after a
/// collective.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CopyParams {
    /// The source, which is read after the delay.
    pub from: DevPtr<u32>,
    /// The destination, which is written after the delay.
    pub to: DevPtr<u32>,
    /// The number of words to copy. With 0, the kernel only delays its stream.
    pub words: u32,
    /// The delay before the copy, in nanoseconds.
    pub delay_ns: u32,
}

/// # Safety
/// `from` is readable and `to` is writable, for `words` words each.
#[inline(always)]
unsafe fn copy_after_delay(params: &CopyParams) {
    // Dependents are released before anything is written, which is the worst that PDL allows.
    grid::launch_dependents();
    grid::wait_for_predecessor();
    let start = thread::global_timer();
    while thread::global_timer() - start < u64::from(params.delay_ns) {
        thread::spin_loop();
    }
    let mut word = thread::index_1d();
    while word < params.words {
        // SAFETY: `word` is below `words`, and the caller guarantees that both ranges are that
        // long.
        unsafe { params.to.at(word).store(params.from.at(word).load()) };
        word += thread::num_threads();
    }
}

/// The parameters of the probes. Each thread reads three words and writes its results.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ProbeParams {
    /// Three words for each thread.
    pub operands: DevPtr<u32>,
    /// [`RESULTS`] or [`ARITHMETIC_RESULTS`] words for each thread.
    pub results: DevPtr<u32>,
}

/// The number of words that each thread of a probe writes.
pub const RESULTS: usize = 9;
/// The number of words that [`arithmetic`] returns.
pub const ARITHMETIC_RESULTS: usize = 24;

/// # Safety
/// There are three operands and `N` results for each thread of the grid.
#[inline(always)]
unsafe fn probe<const N: usize>(params: &ProbeParams, compute: impl FnOnce([u32; 3]) -> [u32; N]) {
    let index = thread::index_1d();
    // SAFETY: the caller guarantees that this thread's operands and results are in bounds.
    unsafe {
        let results = compute([0, 1, 2].map(|word| params.operands.at(3 * index + word).load()));
        for (word, result) in (N as u32 * index..).zip(results) {
            params.results.at(word).store(result);
        }
    }
}

/// # Safety
/// There are three operands and [`ARITHMETIC_RESULTS`] results for each thread of the grid.
#[inline(always)]
unsafe fn arithmetic_probe(params: &ProbeParams) {
    // SAFETY: the caller guarantees enough operands and results for the grid.
    unsafe { probe(params, arithmetic) }
}

/// Runs every arithmetic instruction on the same operands, except the conversions that [`sweep`]
/// covers. On a CPU this runs the models.
#[inline(always)]
pub fn arithmetic(operands: [u32; 3]) -> [u32; ARITHMETIC_RESULTS] {
    let [a, b, c] = operands.map(f32::from_bits);
    let canonical = |x: f32| if x.is_nan() { u32::MAX } else { x.to_bits() };
    let canonical_halves = |pair: u32, infinity: u32| {
        (pair & 0x7FFF).min(infinity + 1) | (pair >> 16 & 0x7FFF).min(infinity + 1) << 16
    };
    let [low, high] = convert::from_f16x2(operands[0]);
    [
        math::mul(a, b).to_bits(),
        canonical_halves(math::max_magnitude_bf16x2(operands[0], operands[1]), 0x7F80),
        canonical_halves(math::max_magnitude_f16x2(operands[0], operands[1]), 0x7C00),
        canonical_halves(math::max_magnitude_or_nan_bf16x2(operands[0], operands[1]), 0x7F80),
        canonical_halves(math::max_magnitude_or_nan_f16x2(operands[0], operands[1]), 0x7C00),
        math::finite_or_nan_bf16x2(operands[0]),
        math::finite_or_nan_f16x2(operands[0]),
        math::max_magnitude_or_nan(a, b).to_bits(),
        math::min_or_nan(a, b).to_bits(),
        math::max_or_nan(a, b).to_bits(),
        math::clamp_or_nan(a, 7.0).to_bits(),
        math::mul_bf16x2(operands[0], operands[1]),
        math::mul_f16x2(operands[0], operands[1]),
        math::add_bf16x2(operands[0], operands[1]),
        math::add_f16x2(operands[0], operands[1]),
        math::relu_bf16x2(operands[0]),
        math::relu_f16x2(operands[0]),
        canonical(math::magnitude(a)),
        canonical(low),
        canonical(high),
        canonical(math::fma(a, b, c)),
        canonical(math::sqrt(a)),
        canonical(a / b),
        canonical(a.abs().max(b.abs())),
    ]
}

/// # Safety
/// There are three operands and [`RESULTS`] results for each thread of the grid.
#[inline(always)]
unsafe fn lanes_probe(params: &ProbeParams) {
    // SAFETY: the caller guarantees enough operands and results for the grid.
    unsafe { probe(params, lanewise) }
}

/// Runs every instruction of [`lanes`] on the same operands. On a CPU this runs the models.
#[inline(always)]
pub fn lanewise([a, b, _]: [u32; 3]) -> [u32; RESULTS] {
    [
        lanes::add_f32(a, b),
        lanes::min_f32(a, b),
        lanes::max_f32(a, b),
        lanes::add_f16x2(a, b),
        lanes::min_f16x2(a, b),
        lanes::max_f16x2(a, b),
        lanes::add_bf16x2(a, b),
        lanes::min_bf16x2(a, b),
        lanes::max_bf16x2(a, b),
    ]
}

/// The bytes of shared memory that [`probe_exchanges`] needs.
pub const EXCHANGE_SHARED_BYTES: u32 = 8 + 2 * 4 * 128;

/// Runs every instruction by which threads exchange data.
///
/// # Safety
/// There are three operands and [`RESULTS`] results for each thread of the grid. Blocks have 128
/// threads and [`EXCHANGE_SHARED_BYTES`], and from `sm_90` on they are in clusters of 2.
#[inline(always)]
unsafe fn exchange_probe(params: &ProbeParams) {
    let (me, block) = (thread::thread_idx_x(), thread::block_idx_x());
    let barrier = MBarrier(SharedPtr::base());
    let word = |array: u32, index: u32| SharedPtr::base().offset(8 + 4 * (128 * array + index));
    // SAFETY: the caller guarantees the ranges and the launch's shape. Every thread takes the same
    // path, so all reach each barrier and shuffle.
    unsafe {
        probe(params, |[a, b, c]| {
            word(0, me).store_f32(f32::from_bits(a));
            thread::sync_threads();
            let mut from_other_block = 0.0;
            if arch::has_sm90() {
                if me == 0 {
                    barrier.init();
                    barrier.arrive_expecting(4 * 128);
                }
                cluster::arrive_relaxed();
                cluster::wait();
                barrier.send_f32(1 - block % 2, word(1, me), f32::from_bits(b));
                while !barrier.try_wait(0) {
                    thread::spin_loop();
                }
                from_other_block = word(1, 127 - me).load_f32();
            }
            [
                warp::warp_shuffle_xor(f32::from_bits(a), 1).to_bits(),
                warp::warp_shuffle_xor(f32::from_bits(b), c % 32).to_bits(),
                warp::warp_reduce_max(c),
                thread::sync_threads_or(a % 128 == 0).into(),
                word(0, 127 - me).load_f32().to_bits(),
                from_other_block.to_bits(),
                warp::lane_id(),
                thread::block_dim_x(),
                thread::grid_dim_x(),
            ]
        });
    }
}
