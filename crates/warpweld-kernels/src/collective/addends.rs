//! Summing what a barrier has made safe to read.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::Line;
use warpweld_simt::hint;

use super::copies::Located;
use super::{DeviceComm, PeerPtrs};
use crate::batch::Divisor;
use crate::choices;
use crate::element::{Element, PACK, add};
use crate::matrix::{Matrix, PackCoord, pack_from};

choices! {
    /// How addends become one value.
    Reduction {
        /// In `f32` and in rank order, or by the switch in `f32` if they have a multicast view.
        IN_F32 = 0,
        /// The same, but the switch rounds after every addition.
        IN_ELEMENT_TYPE = 1,
        /// Each row has one, which keeps its bits.
        NONE = 2,
    }
}

/// Every rank's addend.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Addends {
    /// Where they are.
    pub copies: PeerPtrs,
    /// This rank's, if it is not among them.
    pub own: Matrix,
    /// What is done with them.
    pub reduction: Reduction,
    /// Without a reduction: how many ranks, from the first, hold the rows in turn.
    pub holders: Divisor,
}

/// [`Addends`] during one kernel.
#[derive(Clone, Copy)]
pub(super) struct Summer<'a> {
    addends: &'a Addends,
    link: &'a DeviceComm,
    pub copies: Located<'a>,
}

impl Addends {
    /// # Safety
    /// As for [`PeerPtrs::list`].
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn list<'a>(
        &'a self,
        link: &'a DeviceComm,
        shared_offset: u32,
    ) -> Summer<'a> {
        // SAFETY: the caller's duty.
        Summer { addends: self, link, copies: unsafe { self.copies.list(link, shared_offset) } }
    }
}

// # Safety
// Each method needs every addend to have the slots that exist. It gives zeros for the others.
impl Summer<'_> {
    /// Whether [`Self::at_once`] can do this slot.
    #[cfg_attr(gpu, inline(always))]
    pub fn takes_one_load(&self, at: PackCoord) -> bool {
        self.addends.reduction == Reduction::NONE
            || self.copies.multicast().is_some() && at.elementwise.is_none()
    }

    /// Without a reduction, the slots are of one row.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn at_once<T: Element, const N: usize>(&self, at: [PackCoord; N]) -> [T::Pack; N] {
        let (in_f32, mut packs) =
            (self.addends.reduction == Reduction::IN_F32, [T::Pack::zeroed(); N]);
        // SAFETY: the caller's duty.
        unsafe {
            let Some(view) = self.copies.multicast() else {
                let holder = self.addends.holders.split(at[0].row).1;
                let only =
                    self.copies.of(if self.copies.healthy { holder } else { self.link.rank });
                for i in 0..N {
                    packs[i] = only.load::<T>(at[i]);
                }
                return packs;
            };
            for i in 0..N {
                if at[i].exists & self.copies.healthy {
                    let from = view.address::<T>(at[i]).cast::<Line>();
                    packs[i] = pack_from::<T>(|line| T::sum_copies(from.at(line), in_f32));
                }
            }
        }
        packs
    }

    /// Loads from `RANKS` ranks at a time. If `ONCE`, the group has no more than that.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn in_order<T: Element, const N: usize, const RANKS: usize, const ONCE: bool>(
        &self,
        at: [PackCoord; N],
    ) -> [T::Pack; N] {
        let (DeviceComm { rank, world, .. }, own) = (*self.link, self.addends.own);
        let (mut totals, mut first) = ([[0.0; PACK]; N], 0);
        loop {
            hint::no_unroll();
            // Ranks past the last stay +0, which changes no sum.
            let mut packs = [[T::Pack::zeroed(); N]; RANKS];
            // SAFETY: the caller's duty. Only ranks of the group are loaded from.
            unsafe {
                for k in 0..RANKS {
                    let sender = first + k as u32;
                    let copy = self.copies.of(sender.min(world - 1));
                    let from = if (sender == rank) & own.is_given() { own } else { copy };
                    let wanted = (sender < world) & self.copies.healthy;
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
