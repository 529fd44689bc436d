//! The barrier transport, and the fused kernel that uses it.
//!
//! A kernel has no cross-rank barrier in its middle, so this transport cannot send: every rank's `x` must
//! be in memory that its peers can read before the entry barrier. The producer therefore runs in an earlier
//! kernel, which is the caller's own for a symmetric input, and otherwise [`copy`](super::copy) or the
//! [MoE finalize](crate::moe).

use bytemuck::{Pod, Zeroable};
use warpweld_simt::hint;

use super::addends::{AddendReader, Addends};
use super::barrier::{BarrierGuard, Barriers};
use super::device_comm::DeviceComm;
use super::options::with_options_of;
use super::outputs::Outputs;
use super::peer_ptrs::{CachedPeerPtrs, PEER_PTRS_BYTES, PeerPtrs};
use super::produced::Produced;
use crate::element::Element;
use crate::fused::{RowParams, RowSchedule, Transport};
use crate::matrix::PackCoord;
use crate::quant::Padding;

/// The parameters of [`sum_rows`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SumRowsParams {
    /// The group.
    pub comm: DeviceComm,
    /// The barriers before and after the work.
    pub barriers: Barriers,
    /// The matrices that are summed.
    pub addends: Addends,
    /// The matrices that receive `y`, beside the outputs in `rows`.
    pub to: PeerPtrs,
    /// The offset in shared memory, after the reducer's part, of twice [`PEER_PTRS_BYTES`].
    pub peer_ptrs_offset: u64,
    /// The shape, the epilogue and the outputs. There is at least one row.
    pub rows: RowParams,
    /// The scales to zero.
    pub padding: Padding,
    /// All outputs of the call, which become NaN if it fails.
    pub outputs: Outputs,
}

/// Sums rows over the ranks, and takes them through the epilogue to the sink.
///
/// A thread loads from `RANKS` ranks at a time. A kernel without `QUANTIZES` has half the code and half the
/// registers, and starts microseconds sooner.
///
/// # Safety
/// The parameters describe live memory of their shape, the launch meets the conditions of the schedule `S`,
/// and each CTA has the shared memory that the parameters name.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn sum_rows<T: Element, S: RowSchedule, const RANKS: usize, const QUANTIZES: bool>(
    params: &SumRowsParams,
) {
    let (comm, offset) = (&params.comm, params.peer_ptrs_offset as u32);
    let mut rows = with_options_of::<S::Steps>(&params.rows);
    if !QUANTIZES {
        rows.quantized = Zeroable::zeroed();
    }
    // SAFETY: the whole grid is here. `begin` waits for the previous kernel, and the transport's `open`
    // passes the entry barrier, before anything that they guard is read.
    unsafe {
        let reducer = rows.reducer_for::<S::Steps>();
        let from = params.addends.reader(comm, offset);
        let to = params.to.cache(comm, offset + PEER_PTRS_BYTES);
        let mut guard = params.barriers.begin(comm);
        let transport = BarrierTransport::<RANKS> { from, to, guard: &mut guard };
        S::run::<T, _>(&rows, Produced, transport, reducer);
        if QUANTIZES {
            params.padding.clear_with_whole_grid(&rows.quantized.grid);
        }
        guard.exit(&params.outputs);
    }
}

/// Loads the ranks' addends after an entry barrier, `RANKS` at a time.
struct BarrierTransport<'a, 'b, const RANKS: usize> {
    from: AddendReader<'a>,
    to: CachedPeerPtrs<'a>,
    guard: &'b mut BarrierGuard<'a>,
}

impl<T: Element, const RANKS: usize> Transport<T> for BarrierTransport<'_, '_, RANKS> {
    /// The loads of the first row's residual are in flight during the barrier.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn open(&mut self) {
        // SAFETY: the whole grid is here, once.
        unsafe { self.guard.enter() };
        self.from.peers.open(self.guard);
        self.to.open(self.guard);
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn receive<const N: usize>(
        &self,
        mut at: [PackCoord; N],
        _: [T::Pack; N],
    ) -> [T::Pack; N] {
        if N == 1 && RANKS > 1 && T::LINES == 1 {
            // The pack's offsets would otherwise be hoisted out of the loop over rows, and then spill.
            at[0].pack = hint::afresh(at[0].pack, at[0].row);
        }
        // SAFETY: the entry barrier has been passed, and every addend has these packs of one row.
        unsafe {
            match at[0].elementwise {
                _ if self.from.takes_one_load(at[0]) => self.from.load_once::<T, N>(at),
                Some(_) => self.from.sum::<T, N, 1, false>(at),
                None => self.from.sum::<T, N, RANKS, false>(at),
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn broadcast<const N: usize>(&self, at: [PackCoord; N], y: [T::Pack; N]) {
        // SAFETY: the packs are this thread's on every rank, and no rank reads them before the next barrier.
        unsafe { self.to.broadcast::<T, N>(at, y) }
    }
}
