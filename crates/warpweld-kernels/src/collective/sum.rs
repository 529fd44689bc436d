//! The kernels that sum between barriers: by cells with no epilogue, and by rows with one.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::{hint, thread};

use super::addends::Summer;
use super::copies::Located;
use super::{Addends, Barriers, Copies, Link, without_limits};
use crate::batch::Divisor;
use crate::element::Element;
use crate::matrix::Slot;
use crate::quant::Padding;
use crate::row::{Reducer, Rows, Shape, Source, Walk};

/// The only argument of [`sum`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SumParams {
    /// The group.
    pub link: Link,
    /// Around the work.
    pub barriers: Barriers,
    /// What is summed.
    pub addends: Addends,
    /// Receive the sums.
    pub to: Copies,
    /// Of every matrix.
    pub shape: Shape,
    /// Packs in a row.
    pub packs: Divisor,
    /// The first cell, the first from which on they go element by element, and the end.
    pub cells: [u32; 3],
}

/// How many packs of 16 bytes a thread of [`sum`] works on, so as to have eight loads in flight.
pub const fn cells_at_once(world: u32) -> u32 {
    match world {
        ..=2 => 4,
        3..=4 => 2,
        _ => 1,
    }
}

/// # Safety
/// The parameters describe live memory of their shape.
#[inline(always)]
pub unsafe fn sum<T: Element>(params: &SumParams) {
    let SumParams { link, cells: [first, ragged, end], .. } = params;
    // SAFETY: the caller's duty. A thread stores only the cells that it has loaded.
    unsafe {
        let passage = params.barriers.enter(link);
        let (from, to) = (params.addends.locate(link, &passage), params.to.locate(link, &passage));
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
            match (T::LINES, cells_at_once(link.world)) {
                (1, 4) => each!(4, whole, true, |at| from.in_order::<T, 4, 2, true>(at)),
                (1, 2) => each!(2, whole, true, |at| from.in_order::<T, 2, 4, true>(at)),
                (1, _) => each!(1, whole, true, |at| from.in_order::<T, 1, 8, false>(at)),
                (_, 4) => each!(2, whole, true, |at| from.in_order::<T, 2, 2, true>(at)),
                _ => each!(1, whole, true, |at| from.in_order::<T, 1, 4, false>(at)),
            }
        }
        each!(1, (*ragged..*end), false, |at| from.in_order::<T, 1, 1, false>(at));
        passage.leave();
    }
}

impl SumParams {
    #[inline(always)]
    fn slots<const N: usize>(&self, first: u32, end: u32, whole: bool) -> [Slot; N] {
        core::array::from_fn(|i| {
            let cell = first + i as u32 * thread::num_threads();
            let (row, pack) = self.packs.split(cell);
            let shape = Shape { whole_packs: 0, ..self.shape };
            Slot { exists: cell < end, ..shape.slot_if_whole(row, pack, whole) }
        })
    }
}

/// The only argument of [`sum_rows`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SumRowsParams {
    /// The group.
    pub link: Link,
    /// Around the work.
    pub barriers: Barriers,
    /// What is summed.
    pub addends: Addends,
    /// Receive `y`, beside the outputs of `rows`.
    pub to: Copies,
    /// What becomes of the sum. There is at least one.
    pub rows: Rows,
    /// The scales to zero.
    pub padding: Padding,
}

/// # Safety
/// The parameters describe live memory of their shape, and the launch suits walk `W`.
#[inline(always)]
pub unsafe fn sum_rows<T: Element, W: Walk>(params: &SumRowsParams) {
    let (link, rows) = (&params.link, &without_limits(&params.rows));
    // SAFETY: the caller's duty.
    unsafe {
        let reducer = Reducer::new(rows);
        let passage = params.barriers.enter(link);
        let (from, to) = (params.addends.locate(link, &passage), params.to.locate(link, &passage));
        W::run::<T, _>(rows, Summed { from, to }, reducer);
        params.padding.clear_with_whole_grid(&rows.quantized.grid);
        passage.leave();
    }
}

struct Summed<'a> {
    from: Summer<'a>,
    to: Located<'a>,
}

impl<T: Element> Source<T> for Summed<'_> {
    #[inline(always)]
    unsafe fn fetch(&self, _: Slot) -> T::Pack {
        T::Pack::zeroed()
    }

    #[inline(always)]
    unsafe fn complete_all<const N: usize>(&self, at: [Slot; N], _: [T::Pack; N]) -> [T::Pack; N] {
        // SAFETY: the caller vouches for the slots.
        unsafe {
            match (N, T::LINES) {
                _ if self.from.takes_one_load(at[0]) => self.from.at_once::<T, N>(at),
                (1, _) if at[0].elementwise.is_some() => self.from.in_order::<T, N, 1, false>(at),
                (1, 1) => self.from.in_order::<T, N, 8, false>(at),
                (1, _) => self.from.in_order::<T, N, 4, false>(at),
                (_, 1) => self.from.in_order::<T, N, 2, false>(at),
                _ => self.from.in_order::<T, N, 1, false>(at),
            }
        }
    }

    #[inline(always)]
    unsafe fn share<const N: usize>(&self, at: [Slot; N], y: [T::Pack; N]) {
        // SAFETY: the caller vouches for the slots.
        unsafe { self.to.broadcast::<T, N>(at, y) }
    }
}
