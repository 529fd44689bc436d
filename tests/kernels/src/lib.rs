//! Kernels that only the test suite runs: neighbours for the library's kernels, and probes that
//! show what single instructions do.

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

/// Of [`slow_copy`], which stands in for a matrix product before or after a collective.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CopyParams {
    /// Read after the delay.
    pub from: DevPtr<u32>,
    /// Written after the delay.
    pub to: DevPtr<u32>,
    /// How much to copy. With 0, the kernel only makes its stream late.
    pub words: u32,
    /// How long to wait first.
    pub delay_ns: u32,
}

/// # Safety
/// Both ranges are live.
#[inline(always)]
unsafe fn copy_after_delay(params: &CopyParams) {
    // Released before anything is written: the worst that a predecessor may do.
    grid::launch_dependents();
    grid::wait_for_predecessor();
    let start = thread::global_timer();
    while thread::global_timer() - start < u64::from(params.delay_ns) {
        thread::spin_loop();
    }
    let mut word = thread::index_1d();
    while word < params.words {
        // SAFETY: the caller's duty.
        unsafe { params.to.at(word).store(params.from.at(word).load()) };
        word += thread::num_threads();
    }
}

/// Of the probes. Each thread reads three words and writes its results.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ProbeParams {
    /// Three words for each thread.
    pub operands: DevPtr<u32>,
    /// [`RESULTS`] or [`ARITHMETIC_RESULTS`] words for each thread.
    pub results: DevPtr<u32>,
}

/// Words that a thread of a probe writes.
pub const RESULTS: usize = 9;
/// The same for [`arithmetic`].
pub const ARITHMETIC_RESULTS: usize = 15;

/// # Safety
/// The ranges fit the grid.
#[inline(always)]
unsafe fn probe<const N: usize>(params: &ProbeParams, compute: impl FnOnce([u32; 3]) -> [u32; N]) {
    let index = thread::index_1d();
    // SAFETY: the caller's duty.
    unsafe {
        let results = compute([0, 1, 2].map(|word| params.operands.at(3 * index + word).load()));
        for (word, result) in (N as u32 * index..).zip(results) {
            params.results.at(word).store(result);
        }
    }
}

/// # Safety
/// As for [`probe`].
#[inline(always)]
unsafe fn arithmetic_probe(params: &ProbeParams) {
    // SAFETY: the caller's duty.
    unsafe { probe(params, arithmetic) }
}

/// Every arithmetic instruction but those of [`sweep`], on the same operands.
/// Off the GPU, these are the models.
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
        canonical(low),
        canonical(high),
        canonical(math::fma(a, b, c)),
        canonical(math::sqrt(a)),
        canonical(a / b),
        canonical(a.abs().max(b.abs())),
    ]
}

/// # Safety
/// As for [`probe`].
#[inline(always)]
unsafe fn lanes_probe(params: &ProbeParams) {
    // SAFETY: the caller's duty.
    unsafe { probe(params, lanewise) }
}

/// The same for the instructions of [`lanes`].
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

/// Shared memory that [`probe_exchanges`] needs.
pub const EXCHANGE_SHARED_BYTES: u32 = 8 + 2 * 4 * 128;

/// Every instruction by which threads talk. Its blocks have 128 threads, in clusters of 2 on sm_90.
///
/// # Safety
/// As for [`probe`], and the launch is as described.
#[inline(always)]
unsafe fn exchange_probe(params: &ProbeParams) {
    let (me, block) = (thread::thread_idx_x(), thread::block_idx_x());
    let barrier = MBarrier(SharedPtr::base());
    let cell = |array: u32, index: u32| SharedPtr::base().offset(8 + 4 * (128 * array + index));
    // SAFETY: the caller's duty. Every thread takes the same path.
    unsafe {
        probe(params, |[a, b, c]| {
            cell(0, me).store_f32(f32::from_bits(a));
            thread::sync_threads();
            let mut from_other_block = 0.0;
            if arch::has_sm90() {
                if me == 0 {
                    barrier.init();
                    barrier.arrive_expecting(4 * 128);
                }
                cluster::arrive_relaxed();
                cluster::wait();
                barrier.send_f32(1 - block % 2, cell(1, me), f32::from_bits(b));
                while !barrier.try_wait(0) {
                    thread::spin_loop();
                }
                from_other_block = cell(1, 127 - me).load_f32();
            }
            [
                warp::warp_shuffle_xor(f32::from_bits(a), 1).to_bits(),
                warp::warp_shuffle_xor(f32::from_bits(b), c % 32).to_bits(),
                warp::warp_reduce_max(c),
                thread::sync_threads_or(a % 128 == 0).into(),
                cell(0, 127 - me).load_f32().to_bits(),
                from_other_block.to_bits(),
                warp::lane_id(),
                thread::block_dim_x(),
                thread::grid_dim_x(),
            ]
        });
    }
}
