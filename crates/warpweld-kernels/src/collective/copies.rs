//! One matrix for each rank: in the ranks' own memories, or side by side in this one's.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::{arch, hint, multimem, thread};

use super::DeviceComm;
use super::barrier::BarrierGuard;
use super::workspace::MAX_RANKS;
use crate::element::Element;
use crate::matrix::{Matrix, PackCoord, for_lines};

/// Rank `k`'s starts at `table[k] + offset`, or with no table at `k * step + offset`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PeerPtrs {
    /// An address for each rank, or null.
    pub table: DevPtr<u64>,
    /// Without a table. If it is 0, all ranks stand for one matrix.
    pub step: u64,
    /// After an even and after an odd number of handshakes. It wraps, as a negative number would.
    pub offsets: [u64; 2],
    /// From one row to the next.
    pub row_bytes: u64,
    /// Takes the place of `table[k]` for all `k` at once, if it is to be used.
    pub multicast: DevPtr<u8>,
    /// How many copies a store goes to, from the next rank's on. This rank's comes last.
    pub fan_out: u32,
    /// Unused.
    pub padding: u32,
}

/// The shared memory that a kernel needs for each of its [`PeerPtrs`].
pub const LIST_BYTES: u32 = 8 * MAX_RANKS;

/// [`PeerPtrs`] during one kernel.
#[derive(Clone, Copy)]
pub(super) struct Located<'a> {
    copies: &'a PeerPtrs,
    link: &'a DeviceComm,
    /// The copies' starts, which are fetched while the entry barrier lasts.
    list: SharedPtr,
    /// Whether the number of handshakes is odd.
    odd: bool,
    /// Whether they may be touched.
    pub healthy: bool,
}

impl PeerPtrs {
    /// Lists them in shared memory. No kernel writes a table, so this need not wait for the one before.
    ///
    /// # Safety
    /// The whole block calls this, and has [`LIST_BYTES`] there for it.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn list<'a>(
        &'a self,
        link: &'a DeviceComm,
        shared_offset: u32,
    ) -> Located<'a> {
        let (list, mut rank) = (SharedPtr::base().offset(shared_offset), thread::thread_idx_x());
        while rank < link.world {
            hint::no_unroll();
            let stepped = u64::from(rank) * self.step;
            // SAFETY: the caller's duty. A table has an entry for each rank.
            unsafe {
                let start = if self.table.is_null() { stepped } else { self.table.at(rank).load() };
                list.offset(8 * rank).store_u64(start);
            }
            rank += thread::block_dim_x();
        }
        Located { copies: self, link, list, odd: false, healthy: false }
    }
}

impl Located<'_> {
    /// Makes them usable, once the block has entered.
    #[cfg_attr(gpu, inline(always))]
    pub fn open(&mut self, passage: &BarrierGuard<'_>) {
        (self.odd, self.healthy) = (!passage.passed.is_multiple_of(2), passage.healthy);
    }

    #[cfg_attr(gpu, inline(always))]
    fn offset(&self) -> u64 {
        let [even, odd] = self.copies.offsets;
        if self.odd { odd } else { even }
    }

    /// # Safety
    /// `rank` is in the group.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn of(&self, rank: u32) -> Matrix {
        // SAFETY: the list has an entry for each rank.
        let start = DevPtr::<u8>::new(unsafe { self.list.offset(8 * rank).load_u64() });
        Matrix { base: start.offset(self.offset()), row_bytes: self.copies.row_bytes }
    }

    /// The view of all at once, which only `multimem` may touch.
    #[cfg_attr(gpu, inline(always))]
    pub fn multicast(&self) -> Option<Matrix> {
        let PeerPtrs { multicast, row_bytes, .. } = *self.copies;
        let view = Matrix { base: multicast.offset(self.offset()), row_bytes };
        (arch::has_sm90() && !multicast.is_null()).then_some(view)
    }

    /// Visits the copies that a store goes to.
    ///
    /// # Safety
    /// There are no more of them than ranks.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn for_each(&self, mut visit: impl FnMut(Matrix)) {
        for step in 0..self.copies.fan_out {
            hint::no_unroll();
            // SAFETY: the caller's duty.
            visit(unsafe { self.of(self.link.rank_after(step)) });
        }
    }

    /// Stores the packs whose slots exist. Either all are elementwise, or none is.
    ///
    /// # Safety
    /// Every copy has these slots, and barriers part this from all other accesses to them.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn broadcast<T: Element, const N: usize>(
        &self,
        at: [PackCoord; N],
        packs: [T::Pack; N],
    ) {
        if !self.healthy {
            return;
        }
        // SAFETY: the caller's duty.
        unsafe {
            // There is no multicast store of 16 bits.
            let Some(view) = self.multicast().filter(|_| at[0].elementwise.is_none()) else {
                return self.for_each(|copy| {
                    for i in 0..N {
                        if at[i].exists {
                            copy.store::<T>(at[i], packs[i]);
                        }
                    }
                });
            };
            for i in 0..N {
                if at[i].exists {
                    let to = view.address::<T>(at[i]).cast::<Line>();
                    for_lines::<T>(packs[i], |line, bits| multimem::store_line(to.at(line), bits));
                }
            }
        }
    }
}
