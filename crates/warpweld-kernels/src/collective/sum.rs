//! The kernel that sums a range of packs between barriers, with no epilogue.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::{hint, thread};

use super::addends::Addends;
use super::barrier::Barriers;
use super::device_comm::DeviceComm;
use super::outputs::Outputs;
use super::peer_ptrs::{PEER_PTRS_BYTES, PeerPtrs};
use crate::batch::Divisor;
use crate::element::Element;
use crate::fused::Shape;
use crate::matrix::PackCoord;

/// The parameters of [`sum`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SumParams {
    /// The group.
    pub comm: DeviceComm,
    /// The barriers before and after the work.
    pub barriers: Barriers,
    /// The matrices that are summed.
    pub addends: Addends,
    /// The matrices that receive the sums.
    pub to: PeerPtrs,
    /// The shape of every matrix.
    pub shape: Shape,
    /// The number of packs in a row.
    pub packs: Divisor,
    /// Three pack indices: the first to sum, the first that must be moved element by element, and the end.
    pub pack_range: [u32; 3],
    /// All outputs of the call, which become NaN if it fails.
    pub outputs: Outputs,
}

/// Sums a range of packs over the ranks, and stores each sum to one rank or to several.
///
/// # Safety
/// The parameters describe live memory of their shape, and each CTA has twice [`PEER_PTRS_BYTES`] of shared memory.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn sum<T: Element>(params: &SumParams) {
    let SumParams { comm, pack_range: [first, ragged, end], .. } = params;
    // SAFETY: the whole grid passes the barriers, and touches peers only between them. A thread stores only
    // the packs that it has loaded, so an output may be an addend.
    unsafe {
        let mut from = params.addends.reader(comm, 0);
        let mut to = params.to.cache(comm, PEER_PTRS_BYTES);
        let mut guard = params.barriers.begin(comm);
        guard.enter();
        from.peers.open(&guard);
        to.open(&guard);
        // A grid-stride loop, in which each thread sums `$packs` packs at a time.
        macro_rules! each {
            ($packs:literal, $range:expr, $whole:literal, |$at:ident| $sums:expr) => {{
                let mut next = $range.start + thread::index_1d();
                while next < $range.end {
                    hint::no_unroll();
                    let $at = params.coords::<$packs>(next, $range.end, $whole);
                    to.broadcast::<T, $packs>($at, $sums);
                    next += $packs * thread::num_threads();
                }
            }};
        }
        let whole = *first..*ragged;
        if from.takes_one_load(params.shape.coord(0, 0, true)) {
            each!(4, whole, true, |at| from.load_once::<T, 4>(at));
        } else {
            // Each arm keeps eight 16-byte loads in flight.
            match (T::LINES, comm.world) {
                (1, ..=2) => each!(4, whole, true, |at| from.sum::<T, 4, 2, true>(at)),
                (1, 3..=4) => each!(2, whole, true, |at| from.sum::<T, 2, 4, true>(at)),
                (1, _) => each!(1, whole, true, |at| from.sum::<T, 1, 8, false>(at)),
                (_, ..=2) => each!(2, whole, true, |at| from.sum::<T, 2, 2, true>(at)),
                _ => each!(1, whole, true, |at| from.sum::<T, 1, 4, false>(at)),
            }
        }
        each!(1, (*ragged..*end), false, |at| from.sum::<T, 1, 1, false>(at));
        guard.exit(&params.outputs);
    }
}

impl SumParams {
    /// The coordinates of `N` packs that lie a grid apart, from the index `first` on.
    #[cfg_attr(gpu, inline(always))]
    fn coords<const N: usize>(&self, first: u32, end: u32, whole: bool) -> [PackCoord; N] {
        core::array::from_fn(|i| {
            let pack_index = first + i as u32 * thread::num_threads();
            let (row, pack) = self.packs.split(pack_index);
            let shape = Shape { whole_packs: 0, ..self.shape };
            PackCoord { exists: pack_index < end, ..shape.coord(row, pack, whole) }
        })
    }
}
