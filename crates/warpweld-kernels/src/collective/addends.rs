//! Loads and sums the ranks' addends, once a barrier has made them safe to read.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::Line;
use warpweld_simt::hint;

use super::device_comm::DeviceComm;
use super::peer_ptrs::{CachedPeerPtrs, PeerPtrs};
use crate::batch::Divisor;
use crate::choices;
use crate::element::{Element, PACK, add};
use crate::matrix::{Matrix, PackCoord, pack_from};

choices! {
    /// How addends become one value.
    Reduction {
        /// They are summed in `f32`: in rank order, or by the NVSwitch (NVLS) if they have a multicast mapping.
        IN_F32 = 0,
        /// As `IN_F32`, except that the NVSwitch rounds to the element type after every addition.
        IN_ELEMENT_TYPE = 1,
        /// Each row has only one addend, which keeps its bits.
        NONE = 2,
    }
}

/// Every rank's addend.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Addends {
    /// Where the addends lie.
    pub ptrs: PeerPtrs,
    /// This rank's addend, if it does not lie with the others.
    pub own: Matrix,
    /// How the addends become one value.
    pub reduction: Reduction,
    /// With [`Reduction::NONE`], row `r` is loaded from the rank that is `r` modulo this number.
    pub owners: Divisor,
}

/// Reads [`Addends`] during one kernel. Packs that do not exist come out as zeros.
#[derive(Clone, Copy)]
pub(super) struct AddendReader<'a> {
    addends: &'a Addends,
    comm: &'a DeviceComm,
    pub peers: CachedPeerPtrs<'a>,
}

impl Addends {
    /// Caches the addends' addresses at this offset in shared memory.
    ///
    /// # Safety
    /// The conditions of [`PeerPtrs::cache`] hold.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn reader<'a>(
        &'a self,
        comm: &'a DeviceComm,
        shared_offset: u32,
    ) -> AddendReader<'a> {
        // SAFETY: the whole CTA is here, and has the shared memory.
        AddendReader { addends: self, comm, peers: unsafe { self.ptrs.cache(comm, shared_offset) } }
    }
}

impl AddendReader<'_> {
    /// Whether [`Self::load_once`] can get this pack.
    #[cfg_attr(gpu, inline(always))]
    pub fn takes_one_load(&self, at: PackCoord) -> bool {
        self.addends.reduction == Reduction::NONE
            || self.peers.multicast().is_some() && at.elementwise.is_none()
    }

    /// Gets each pack with one load: from its only owner, or summed by the NVSwitch.
    ///
    /// # Safety
    /// The addresses are open, [`Self::takes_one_load`] is true, and every addend has the packs that exist.
    /// Without a reduction, the packs lie in one row.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_once<T: Element, const N: usize>(&self, at: [PackCoord; N]) -> [T::Pack; N] {
        let (in_f32, mut packs) =
            (self.addends.reduction == Reduction::IN_F32, [T::Pack::zeroed(); N]);
        // SAFETY: only packs that exist are loaded, and peers are touched only while the call is healthy.
        unsafe {
            let Some(multicast) = self.peers.multicast() else {
                let owner = self.addends.owners.split(at[0].row).1;
                let from = self.peers.of(if self.peers.healthy { owner } else { self.comm.rank });
                for i in 0..N {
                    packs[i] = from.load::<T>(at[i]);
                }
                return packs;
            };
            for i in 0..N {
                if at[i].exists & self.peers.healthy {
                    let from = multicast.address::<T>(at[i]).cast::<Line>();
                    packs[i] = pack_from::<T>(|line| T::multimem_sum(from.at(line), in_f32));
                }
            }
        }
        packs
    }

    /// Sums in rank order, and loads from `RANKS` ranks at a time. `ONCE` says that the group has no more
    /// ranks than that.
    ///
    /// # Safety
    /// The addresses are open, and every addend has the packs that exist.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn sum<T: Element, const N: usize, const RANKS: usize, const ONCE: bool>(
        &self,
        at: [PackCoord; N],
    ) -> [T::Pack; N] {
        let (DeviceComm { rank, world, .. }, own) = (*self.comm, self.addends.own);
        let (mut totals, mut first) = ([[0.0; PACK]; N], 0);
        loop {
            hint::no_unroll();
            // The addends of ranks past the last stay +0, which changes no sum.
            let mut packs = [[T::Pack::zeroed(); N]; RANKS];
            // SAFETY: only packs that exist are loaded, from ranks of the group, while the call is healthy.
            unsafe {
                for k in 0..RANKS {
                    let sender = first + k as u32;
                    let theirs = self.peers.of(sender.min(world - 1));
                    let from = if (sender == rank) & own.is_given() { own } else { theirs };
                    let wanted = (sender < world) & self.peers.healthy;
                    for i in 0..N {
                        let at = PackCoord { exists: at[i].exists & wanted, ..at[i] };
                        packs[k][i] = from.load::<T>(at);
                    }
                }
            }
            for i in 0..N {
                for k in 0..RANKS {
                    totals[i] = add(totals[i], T::widen(packs[k][i]));
                }
            }
            first += RANKS as u32;
            if ONCE || first >= world {
                let mut sums = packs[0];
                for i in 0..N {
                    sums[i] = T::round(totals[i]);
                }
                return sums;
            }
        }
    }
}
