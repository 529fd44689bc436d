//! The kernels that sum between barriers: by cells with no epilogue, and by rows with one.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::{hint, thread};

use super::addends::Summer;
use super::barrier::BarrierGuard;
use super::copies::Located;
use super::{Addends, Barriers, DeviceComm, LIST_BYTES, Outputs, PeerPtrs, without_limits};
use crate::batch::Divisor;
use crate::element::Element;
use crate::matrix::PackCoord;
use crate::quant::Padding;
use crate::row::{Reducer, RowParams, RowSchedule, Shape, Source};

/// The only argument of [`sum`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SumParams {
    /// The group.
    pub link: DeviceComm,
    /// Around the work.
    pub barriers: Barriers,
    /// What is summed.
    pub addends: Addends,
    /// Receive the sums.
    pub to: PeerPtrs,
    /// Of every matrix.
    pub shape: Shape,
    /// Packs in a row.
    pub packs: Divisor,
    /// The first cell, the first from which on they go element by element, and the end.
    pub cells: [u32; 3],
    /// All of the call's, in case it fails.
    pub outputs: Outputs,
}

/// # Safety
/// The parameters describe live memory of their shape, and a block has twice [`LIST_BYTES`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn sum<T: Element>(params: &SumParams) {
    let SumParams { link, cells: [first, ragged, end], .. } = params;
    // SAFETY: the caller's duty. A thread stores only the cells that it has loaded.
    unsafe {
        let (mut from, mut to) = (params.addends.list(link, 0), params.to.list(link, LIST_BYTES));
        let mut passage = params.barriers.approach(link);
        passage.enter();
        from.copies.open(&passage);
        to.open(&passage);
        macro_rules! each {
            ($cells:literal, $range:expr, $whole:literal, |$at:ident| $sums:expr) => {{
                let mut next = $range.start + thread::index_1d();
                while next < $range.end {
                    hint::no_unroll();
                    let $at = params.slots::<$cells>(next, $range.end, $whole);
                    to.broadcast::<T, $cells>($at, $sums);
                    next += $cells * thread::num_threads();
                }
            }};
        }
        let whole = *first..*ragged;
        if from.takes_one_load(params.shape.slot_if_whole(0, 0, true)) {
            each!(4, whole, true, |at| from.at_once::<T, 4>(at));
        } else {
            // Each keeps eight loads in flight.
            match (T::LINES, link.world) {
                (1, ..=2) => each!(4, whole, true, |at| from.in_order::<T, 4, 2, true>(at)),
                (1, 3..=4) => each!(2, whole, true, |at| from.in_order::<T, 2, 4, true>(at)),
                (1, _) => each!(1, whole, true, |at| from.in_order::<T, 1, 8, false>(at)),
                (_, ..=2) => each!(2, whole, true, |at| from.in_order::<T, 2, 2, true>(at)),
                _ => each!(1, whole, true, |at| from.in_order::<T, 1, 4, false>(at)),
            }
        }
        each!(1, (*ragged..*end), false, |at| from.in_order::<T, 1, 1, false>(at));
        passage.leave(&params.outputs);
    }
}

impl SumParams {
    #[cfg_attr(gpu, inline(always))]
    fn slots<const N: usize>(&self, first: u32, end: u32, whole: bool) -> [PackCoord; N] {
        core::array::from_fn(|i| {
            let cell = first + i as u32 * thread::num_threads();
            let (row, pack) = self.packs.split(cell);
            let shape = Shape { whole_packs: 0, ..self.shape };
            PackCoord { exists: cell < end, ..shape.slot_if_whole(row, pack, whole) }
        })
    }
}

/// The only argument of [`sum_rows`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SumRowsParams {
    /// The group.
    pub link: DeviceComm,
    /// Around the work.
    pub barriers: Barriers,
    /// What is summed.
    pub addends: Addends,
    /// Receive `y`, beside the outputs of `rows`.
    pub to: PeerPtrs,
    /// Where in shared memory, after what the walk needs, there is twice [`LIST_BYTES`].
    pub lists: u64,
    /// What becomes of the sum. There is at least one.
    pub rows: RowParams,
    /// The scales to zero.
    pub padding: Padding,
    /// All of the call's, in case it fails.
    pub outputs: Outputs,
}

/// A thread loads from `RANKS` ranks at a time. Unless it `QUANTIZES`, the kernel has half the code
/// and registers, and starts microseconds sooner.
///
/// # Safety
/// The parameters describe live memory of their shape, and the launch suits walk `W`.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn sum_rows<T: Element, W: RowSchedule, const RANKS: usize, const QUANTIZES: bool>(
    params: &SumRowsParams,
) {
    let (link, lists) = (&params.link, params.lists as u32);
    let mut rows = without_limits(&params.rows);
    if !QUANTIZES {
        rows.quantized = Zeroable::zeroed();
    }
    // SAFETY: the caller's duty.
    unsafe {
        let reducer = Reducer::new(&rows);
        let (from, to) =
            (params.addends.list(link, lists), params.to.list(link, lists + LIST_BYTES));
        let mut passage = params.barriers.approach(link);
        W::run::<T, _>(&rows, Summed::<RANKS> { from, to, passage: &mut passage }, reducer);
        if QUANTIZES {
            params.padding.clear_with_whole_grid(&rows.quantized.grid);
        }
        passage.leave(&params.outputs);
    }
}

struct Summed<'a, 'b, const RANKS: usize> {
    from: Summer<'a>,
    to: Located<'a>,
    passage: &'b mut BarrierGuard<'a>,
}

impl<T: Element, const RANKS: usize> Source<T> for Summed<'_, '_, RANKS> {
    /// The first row's residual arrives while the barrier lasts.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn open(&mut self) {
        // SAFETY: the whole grid is here.
        unsafe { self.passage.enter() };
        self.from.copies.open(self.passage);
        self.to.open(self.passage);
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn fetch(&self, _: PackCoord) -> T::Pack {
        T::Pack::zeroed()
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn complete_all<const N: usize>(
        &self,
        at: [PackCoord; N],
        _: [T::Pack; N],
    ) -> [T::Pack; N] {
        // SAFETY: the caller vouches for the slots.
        unsafe {
            match at[0].elementwise {
                _ if self.from.takes_one_load(at[0]) => self.from.at_once::<T, N>(at),
                Some(_) => self.from.in_order::<T, N, 1, false>(at),
                None => self.from.in_order::<T, N, RANKS, false>(at),
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn share<const N: usize>(&self, at: [PackCoord; N], y: [T::Pack; N]) {
        // SAFETY: the caller vouches for the slots.
        unsafe { self.to.broadcast::<T, N>(at, y) }
    }
}
