//! The addresses of one matrix for each rank. The matrices lie in the ranks' own memories, or side by side
//! in this rank's workspace.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::{arch, hint, multimem, thread};

use super::barrier::BarrierGuard;
use super::device_comm::DeviceComm;
use super::workspace::MAX_RANKS;
use crate::element::Element;
use crate::matrix::{Matrix, PackCoord, for_lines};

/// One matrix for each rank. That of rank `k` starts at `table[k] + offset`, or at `k * step + offset` if
/// there is no table.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PeerPtrs {
    /// An address for each rank, or null.
    pub table: DevPtr<u64>,
    /// The distance between the matrices, if there is no table. If it is 0, all ranks share one matrix.
    pub step: u64,
    /// The offset after an even and after an odd number of handshakes. It wraps, so it may be negative.
    pub offsets: [u64; 2],
    /// The distance from one row to the next.
    pub row_bytes: u64,
    /// The multicast address that stands for all of `table` at once, or null if it is not to be used.
    pub multicast: DevPtr<u8>,
    /// How many ranks a store goes to, from the next rank on. This rank comes last.
    pub fan_out: u32,
    /// Unused. It keeps the struct free of padding bytes.
    pub padding: u32,
}

/// The shared memory that a kernel needs for each of its [`PeerPtrs`].
pub const PEER_PTRS_BYTES: u32 = 8 * MAX_RANKS;

/// [`PeerPtrs`] during one kernel, with their start addresses in shared memory.
#[derive(Clone, Copy)]
pub(super) struct CachedPeerPtrs<'a> {
    ptrs: &'a PeerPtrs,
    comm: &'a DeviceComm,
    /// The start addresses, whose loads are in flight during the entry barrier.
    starts: SharedPtr,
    /// Whether the number of handshakes is odd.
    odd: bool,
    /// Whether the call has not failed, so that peers' memory may be touched.
    pub healthy: bool,
}

impl PeerPtrs {
    /// Copies the start addresses to shared memory. No kernel writes a table, so this need not wait for
    /// the previous kernel.
    ///
    /// # Safety
    /// The whole CTA calls this, and has [`PEER_PTRS_BYTES`] of shared memory at that offset.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn cache<'a>(
        &'a self,
        comm: &'a DeviceComm,
        shared_offset: u32,
    ) -> CachedPeerPtrs<'a> {
        let (starts, mut rank) = (SharedPtr::base().offset(shared_offset), thread::thread_idx_x());
        while rank < comm.world {
            hint::no_unroll();
            let stepped = u64::from(rank) * self.step;
            // SAFETY: the table and the shared memory both have an entry for each rank.
            unsafe {
                let start = if self.table.is_null() { stepped } else { self.table.at(rank).load() };
                starts.offset(8 * rank).store_u64(start);
            }
            rank += thread::block_dim_x();
        }
        CachedPeerPtrs { ptrs: self, comm, starts, odd: false, healthy: false }
    }
}

impl CachedPeerPtrs<'_> {
    /// Makes the addresses usable. The CTA must have been through [`BarrierGuard::enter`].
    #[cfg_attr(gpu, inline(always))]
    pub fn open(&mut self, guard: &BarrierGuard<'_>) {
        (self.odd, self.healthy) = (!guard.passed.is_multiple_of(2), guard.healthy);
    }

    #[cfg_attr(gpu, inline(always))]
    fn offset(&self) -> u64 {
        let [even, odd] = self.ptrs.offsets;
        if self.odd { odd } else { even }
    }

    /// The matrix of one rank.
    ///
    /// # Safety
    /// The addresses are open, and `rank` is in the group.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn of(&self, rank: u32) -> Matrix {
        // SAFETY: the shared memory has an entry for each rank, stored before the CTA barrier in `enter`.
        let start = DevPtr::<u8>::new(unsafe { self.starts.offset(8 * rank).load_u64() });
        Matrix { base: start.offset(self.offset()), row_bytes: self.ptrs.row_bytes }
    }

    /// The multicast mapping of all the matrices, which only `multimem` may touch.
    #[cfg_attr(gpu, inline(always))]
    pub fn multicast(&self) -> Option<Matrix> {
        let PeerPtrs { multicast, row_bytes, .. } = *self.ptrs;
        let mapping = Matrix { base: multicast.offset(self.offset()), row_bytes };
        (arch::has_sm90() && !multicast.is_null()).then_some(mapping)
    }

    /// Visits the matrices that a store goes to.
    ///
    /// # Safety
    /// The addresses are open, and the fan-out is at most the number of ranks.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn for_each(&self, mut visit: impl FnMut(Matrix)) {
        for step in 0..self.ptrs.fan_out {
            hint::no_unroll();
            // SAFETY: a step below the number of ranks gives a rank of the group.
            visit(unsafe { self.of(self.comm.rank_after(step)) });
        }
    }

    /// Stores the packs that exist to every matrix of the fan-out. Either all packs are elementwise, or none is.
    ///
    /// # Safety
    /// The addresses are open, every matrix has these packs, and barriers separate this call from all other
    /// accesses to the packs.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn broadcast<T: Element, const N: usize>(
        &self,
        at: [PackCoord; N],
        packs: [T::Pack; N],
    ) {
        if !self.healthy {
            return;
        }
        // SAFETY: the call is healthy, and only packs that exist are stored, which nothing else touches.
        unsafe {
            // There is no multicast store of 16 bits.
            let Some(multicast) = self.multicast().filter(|_| at[0].elementwise.is_none()) else {
                return self.for_each(|matrix| {
                    for i in 0..N {
                        if at[i].exists {
                            matrix.store::<T>(at[i], packs[i]);
                        }
                    }
                });
            };
            for i in 0..N {
                if at[i].exists {
                    let to = multicast.address::<T>(at[i]).cast::<Line>();
                    for_lines::<T>(packs[i], |line, bits| multimem::store_line(to.at(line), bits));
                }
            }
        }
    }
}
