//! How the rows of a [`Packed`](super::Packed) kernel share a CTA, and the sums and maxima over such a row.
//!
//! The sums have the bits of [`Reducer`](super::Reducer)'s. Its first butterfly is a binary tree over 32
//! neighbouring packs, and its second a binary tree over the partials. Here the same trees are walked, but a
//! level whose operands are both in one thread needs no shuffle.

use bytemuck::{Pod, Zeroable, cast};
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::warp::{WARP_SIZE, warp_reduce_max, warp_shuffle_xor};
use warpweld_simt::{hint, thread};

use super::shape::{RowGroup, Shape};
use crate::batch::Divisor;

/// The neighbouring lanes that take neighbouring packs.
pub(super) const QUAD: u32 = 4;
/// The packs that make one partial sum, and also the partials that make one tree.
const TREE: u32 = WARP_SIZE;
/// The lanes that join one tree's partials. Each loads a line of four.
const JOINING_LANES: u32 = TREE / 4;
const PARTIAL_BYTES: u32 = 4;
const MAX_THREADS: u32 = 1024;

/// How a CTA's threads are dealt to its rows.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Packing {
    /// The number of neighbouring threads that hold a row.
    threads: Divisor,
    /// The number of rows in a CTA.
    rows: u32,
    /// The partials that a row's threads make, or 0 if they lie in one warp and so only shuffle.
    partials: u32,
    /// That number, rounded up to whole trees.
    slots: u32,
    /// The threads of a row prefetch the row that is this far ahead.
    pub(super) rows_ahead: u32,
    /// The number of rows whose threads do that.
    pub(super) prefetching_rows: u32,
}

/// The methods for the host.
impl Packing {
    /// The fewest threads that can hold a row of `packs`, if each has `thread_packs`, which is 2, 4 or 8.
    #[inline]
    pub fn threads_for(packs: u32, thread_packs: u32) -> u32 {
        let needed = packs.div_ceil(thread_packs).max(QUAD);
        let granule = JOINING_LANES.max(TREE / thread_packs);
        if needed < granule { needed.next_power_of_two() } else { needed.next_multiple_of(granule) }
    }

    /// Describes a CTA of `rows` rows, which must fill whole warps. A row's `threads` are those of
    /// [`Self::threads_for`], or those rounded up to whole warps.
    #[inline]
    pub fn new(rows: u32, threads: u32, thread_packs: u32) -> Self {
        let partials =
            if WARP_SIZE.is_multiple_of(threads) { 0 } else { threads * thread_packs / TREE };
        let slots = partials.next_multiple_of(TREE);
        Self { threads: Divisor::new(threads), rows, partials, slots, ..Self::zeroed() }
    }

    /// Makes the threads of each row prefetch the row that is `ahead` of it, in a matrix of `rows`.
    #[inline]
    pub fn prefetch_ahead(&mut self, ahead: u32, rows: u32) {
        (self.rows_ahead, self.prefetching_rows) = (ahead, rows.saturating_sub(ahead));
    }

    /// The shared memory that the CTA needs: two buffers for each row, which the reductions use in turn.
    #[inline]
    pub fn shared_bytes(&self) -> u32 {
        2 * self.rows * self.slots * PARTIAL_BYTES
    }
}

impl Packing {
    /// The calling thread's row. A thread past the matrix's end gets the last one, but must not touch it.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn row(&self, shape: &Shape) -> u32 {
        self.row_in_grid().min(shape.rows - 1)
    }

    /// The calling thread's row, which may lie past the matrix's end.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn row_in_grid(&self) -> u32 {
        thread::block_idx_x() * self.rows + self.threads.split(thread::thread_idx_x()).0
    }
}

/// One thread's state in the reductions of its row. It holds `1 << log2_packs` packs.
pub(super) struct PackedRow<'a> {
    packing: &'a Packing,
    log2_packs: u32,
    /// This thread's index among those of its row.
    pub thread: u32,
    /// The row's two buffers. Their trees alternate, so that they are a constant distance apart.
    buffers: SharedPtr,
    /// Which buffer the next reduction uses.
    turn: u32,
}

impl<'a> PackedRow<'a> {
    /// Zeroes the slots that get no partial, if the kernel `reduces`. It reads no device memory.
    ///
    /// # Safety
    /// The whole CTA calls this once, and has the threads and the shared memory of `packing`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn new(packing: &'a Packing, thread_packs: u32, reduces: bool) -> Self {
        let (row, thread) = packing.threads.split(thread::thread_idx_x());
        // The bound lets the compiler turn the distances between a thread's packs into immediate offsets.
        let thread = hint::opaque(thread) % MAX_THREADS;
        let buffers = SharedPtr::base().offset(2 * row * packing.slots * PARTIAL_BYTES);
        // LLVM would otherwise keep the terms of this address, in a register each.
        let buffers = hint::opaque_shared(buffers);
        let this = Self { packing, log2_packs: thread_packs.ilog2(), thread, buffers, turn: 0 };
        let mut slot = packing.partials + thread;
        while reduces && slot < packing.slots {
            hint::no_unroll();
            // SAFETY: only this thread stores to these slots, and all loads follow a barrier.
            unsafe {
                this.slot(0, slot).store_f32(0.0);
                this.slot(1, slot).store_f32(0.0);
            }
            slot += packing.threads.value();
        }
        this
    }

    /// Where a partial lies in one of the two buffers.
    #[cfg_attr(gpu, inline(always))]
    fn slot(&self, buffer: u32, index: u32) -> SharedPtr {
        self.buffers.offset((index + index / TREE * TREE + buffer * TREE) * PARTIAL_BYTES)
    }

    /// The threads of this row, as the sink sees them. A row that is not valid has no leader.
    #[cfg_attr(gpu, inline(always))]
    pub fn group(&self, row: u32, is_valid: bool) -> RowGroup {
        let threads = self.packing.threads.value();
        let thread = if is_valid { self.thread } else { threads };
        RowGroup { first_row: row, groups: 0, thread, threads }
    }

    /// The sum of a row's terms. Each thread has a term for each pack of each of its runs.
    ///
    /// # Safety
    /// The whole CTA calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn sum<const RUN: usize, const STEPS: usize>(
        &mut self,
        terms: [[f32; RUN]; STEPS],
    ) -> f32 {
        // SAFETY: the whole CTA is here.
        unsafe { self.sum_quads(Self::quad_sum(terms)) }
    }

    /// The first part of [`Self::sum`], which adds up the terms of a quad.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn quad_sum<const RUN: usize, const STEPS: usize>(
        terms: [[f32; RUN]; STEPS],
    ) -> f32 {
        let (add, mut steps) = (|a: f32, b: f32| a + b, [0.0; STEPS]);
        for step in 0..STEPS {
            // SAFETY: the whole warp is here.
            steps[step] = unsafe { across(0..QUAD.ilog2(), tree(terms[step], add), add) };
        }
        tree(steps, add)
    }

    /// The rest of [`Self::sum`].
    ///
    /// # Safety
    /// The whole CTA calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn sum_quads(&mut self, of_quad: f32) -> f32 {
        // SAFETY: the whole CTA is here.
        let sum = unsafe { self.join_quads(of_quad, |a, b| a + b) };
        // The `Reducer` starts from +0, and so never gives -0.
        sum + 0.0
    }

    /// Folds the values of a row's threads, for an operation whose order does not show and for which 0
    /// changes nothing.
    ///
    /// # Safety
    /// The whole CTA calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn fold(&mut self, value: f32, join: impl Fn(f32, f32) -> f32 + Copy) -> f32 {
        // SAFETY: the whole CTA is here.
        unsafe { self.join_quads(across(0..QUAD.ilog2(), value, join), join) }
    }

    /// Whether `condition` holds in any of the threads that must take part in this thread's reductions.
    /// It is the same in all threads of a row.
    ///
    /// # Safety
    /// The whole CTA calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn any(&self, condition: bool) -> bool {
        // SAFETY: the whole CTA is here, and takes one branch. The reduction over the warp also tells
        // ptxas that the result of the barrier's vote is uniform.
        unsafe {
            let shares_barriers = (self.packing.partials != 0) & (self.packing.rows > 1);
            let in_cta = shares_barriers && thread::sync_threads_or(condition);
            warp_reduce_max((in_cta | condition).into()) != 0
        }
    }

    /// Joins the values of a row's quads. All lanes of a quad have the same one.
    ///
    /// # Safety
    /// The whole CTA calls this.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn join_quads(&mut self, mut value: f32, join: impl Fn(f32, f32) -> f32 + Copy) -> f32 {
        let buffer = self.turn;
        self.turn ^= 1;
        // SAFETY: the whole CTA takes the same branches. A row's threads start at a multiple of all lanes
        // that shuffle together. One lane stores each partial, and no thread can store to this buffer again
        // before all have passed the next reduction's barrier, and so have loaded from it.
        unsafe {
            if self.packing.partials == 0 {
                let threads = self.packing.threads.value();
                if threads > QUAD {
                    value = across(2..3, value, join);
                    if threads > 2 * QUAD {
                        value = across(3..4, value, join);
                        if threads > 4 * QUAD {
                            value = across(4..5, value, join);
                        }
                    }
                }
                return value;
            }
            let levels = TREE.ilog2() - self.log2_packs;
            value = across(QUAD.ilog2()..levels, value, join);
            if self.thread.is_multiple_of(1 << levels) {
                self.slot(buffer, self.thread >> levels).store_f32(value);
            }
            thread::sync_threads();
            let own = self.slot(buffer, self.thread % JOINING_LANES * 4);
            let (mut partials, mut slot) = (cast::<_, [f32; 4]>(own.load_line()), TREE);
            while slot < self.packing.slots {
                hint::no_unroll();
                let more: [f32; 4] = cast(own.offset(2 * slot * PARTIAL_BYTES).load_line());
                for i in 0..4 {
                    partials[i] = join(partials[i], more[i]);
                }
                slot += TREE;
            }
            across(0..JOINING_LANES.ilog2(), tree(partials, join), join)
        }
    }
}

/// Joins neighbours, then neighbouring pairs, and so on. `N` is 1, 2, 4 or 8.
#[cfg_attr(gpu, inline(always))]
fn tree<const N: usize>(values: [f32; N], join: impl Fn(f32, f32) -> f32) -> f32 {
    let four = |a, b, c, d| join(join(a, b), join(c, d));
    match values[..] {
        [a, b, c, d, e, f, g, h] => join(four(a, b, c, d), four(e, f, g, h)),
        [a, b, c, d] => four(a, b, c, d),
        [a, b] => join(a, b),
        _ => values[0],
    }
}

/// Takes some levels of a butterfly. Level `l` joins the lanes whose indices differ in bit `l`.
///
/// # Safety
/// The whole warp calls this.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn across(
    levels: core::ops::Range<u32>,
    mut value: f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    for level in levels {
        // SAFETY: the whole warp is here, and all lanes take the same levels.
        value = join(value, unsafe { warp_shuffle_xor(value, 1 << level) });
    }
    value
}
