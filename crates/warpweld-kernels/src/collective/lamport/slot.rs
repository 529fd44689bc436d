//! The cells of a slot: where they lie, and how they are filled, awaited and emptied.

use bytemuck::Zeroable;
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::warp::WARP_SIZE;
use warpweld_simt::{hint, multimem};

use super::super::DeviceComm;
use super::handshake::Handshake;
use crate::element::{Element, PACK, add};
use crate::matrix::{for_lines, pack_from};

/// In place of a world size that is fixed when the kernel is compiled.
pub const ANY_WORLD: u32 = 0;

/// Every word of an empty slot. In each element type it is made of zeros, so a sender can replace it
/// by 0 and change no sum.
pub const EMPTY_WORD: u32 = 0x8000_0000;

/// In place of a rank whose cell is not waited for.
pub(super) const NOBODY: u32 = u32::MAX;
/// The most lines that a thread polls at once.
const BATCH_LINES: usize = 8;
const RUN_BYTES: u32 = WARP_SIZE * size_of::<Line>() as u32;

/// The bytes of an area in which each of `senders` has `cells` packs of `pack_bytes`.
pub const fn area_bytes(senders: u32, cells: u64, pack_bytes: u64) -> u64 {
    senders as u64 * cells.next_multiple_of(WARP_SIZE as u64) * pack_bytes
}

/// The packs of one or more senders, in the order: run of 32 cells, sender, line, cell.
///
/// A warp's access is then contiguous whatever the type, and a cell's senders lie at constant
/// distances, which costs no registers.
#[derive(Clone, Copy)]
pub(super) struct Area {
    /// Its offset in a workspace.
    pub start: u64,
    pub senders: u32,
}

impl Area {
    #[cfg_attr(gpu, inline(always))]
    pub fn cell<T: Element>(self, workspace: DevPtr<u8>, cell: u32) -> Cell {
        let sender_bytes = T::LINES as u32 * RUN_BYTES;
        let run = u64::from(cell / WARP_SIZE) * u64::from(self.senders * sender_bytes);
        let first = workspace.offset::<Line>(self.start + run).at(cell % WARP_SIZE);
        Cell { first, sender_bytes, senders: self.senders }
    }

    /// Sends a pack to the other `world - 1` ranks, and by multicast to this one too.
    ///
    /// # Safety
    /// As for [`Cell`], on every rank.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn send_to_peers<T: Element>(
        self,
        (link, world): (&DeviceComm, u32),
        (cell, sender): (u32, u32),
        pack: T::Pack,
    ) {
        // SAFETY: the caller's duty.
        unsafe {
            if link.has_multicast() {
                let cell = self.cell::<T>(link.multicast, cell);
                for_lines::<T>(disguise::<T>(pack), |line, bits| {
                    multimem::store_line_relaxed_sys(cell.line(sender, line), bits);
                });
            } else {
                link.for_each_peer(world, |peer| {
                    self.cell::<T>(peer, cell).fill::<T>(sender, pack)
                });
            }
        }
    }
}

/// Every sender's pack at one place in an area.
///
/// Its `unsafe` methods need that place to be in the workspace.
#[derive(Clone, Copy)]
pub(super) struct Cell {
    first: DevPtr<Line>,
    sender_bytes: u32,
    senders: u32,
}

impl Cell {
    #[cfg_attr(gpu, inline(always))]
    fn line(self, sender: u32, line: u32) -> DevPtr<Line> {
        let sender = u64::from(sender) * u64::from(self.sender_bytes);
        self.first.offset(sender + u64::from(line * RUN_BYTES))
    }

    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn fill<T: Element>(self, sender: u32, pack: T::Pack) {
        // SAFETY: see the type.
        for_lines::<T>(disguise::<T>(pack), |line, bits| unsafe {
            self.line(sender, line).store_words_relaxed_sys(bits)
        });
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn look<T: Element>(self, sender: u32) -> T::Pack {
        // SAFETY: see the type.
        pack_from::<T>(|line| unsafe { self.line(sender, line).load_words_relaxed_sys() })
    }

    /// Waits for the pack of a cell that has one sender, which is that `rank`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn receive<T: Element>(
        self,
        (link, handshake): (&DeviceComm, &Handshake),
        rank: u32,
    ) -> T::Pack {
        // SAFETY: see the type.
        unsafe {
            let mut pack = self.look::<T>(0);
            handshake.look(link);
            let awaited = |pack: &T::Pack| is_incomplete::<T>(*pack).then_some(rank);
            handshake.wait(link, &mut pack, awaited, |pack| *pack = self.look::<T>(0));
            pack
        }
    }

    /// Waits for all senders but `skipped`, whose addend is `own`, and sums in rank order.
    /// `WORLD` is their number or [`ANY_WORLD`].
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn sum<T: Element, const WORLD: u32>(
        self,
        (link, handshake): (&DeviceComm, &Handshake),
        skipped: u32,
        own: T::Pack,
    ) -> T::Pack {
        // LLVM would otherwise compute an address for each line ahead of the loop.
        let cell = Self { first: hint::opaque_address(self.first), ..self };
        let batch = if WORLD == ANY_WORLD { BATCH_LINES / T::LINES } else { WORLD as usize };
        let (mut sum, mut first) = ([0.0; PACK], 0);
        // SAFETY: see the type. Only its senders are polled.
        unsafe {
            while first < self.senders {
                // Ranks past the last stay +0, which changes no sum.
                let mut addends = [T::Pack::zeroed(); BATCH_LINES];
                for i in 0..batch {
                    let sender = first + i as u32;
                    if sender < self.senders {
                        addends[i] = disguise::<T>(own);
                        if sender != skipped {
                            addends[i] = cell.look::<T>(sender);
                        }
                    }
                }
                handshake.look(link);
                let awaited = |addends: &[T::Pack; BATCH_LINES]| {
                    let mut awaited = None;
                    for i in (0..batch).rev() {
                        if is_incomplete::<T>(addends[i]) {
                            awaited = Some(first + i as u32);
                        }
                    }
                    awaited
                };
                handshake.wait(link, &mut addends, awaited, |addends| {
                    for i in 0..batch {
                        if is_incomplete::<T>(addends[i]) {
                            addends[i] = cell.look::<T>(first + i as u32);
                        }
                    }
                });
                for i in 0..batch {
                    sum = add(sum, T::widen(addends[i]));
                }
                first += batch as u32;
            }
        }
        T::round(sum)
    }

    /// Nobody fills the cell again before this kernel has finished.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn empty<T: Element, const WORLD: u32>(self, skipped: u32) {
        for sender in 0..self.senders {
            if WORLD == ANY_WORLD {
                hint::no_unroll();
            }
            if sender != skipped {
                for line in 0..T::LINES as u32 {
                    // SAFETY: see the type.
                    unsafe { self.line(sender, line).store_words_relaxed_sys([EMPTY_WORD; 4]) };
                }
            }
        }
    }
}

/// Changes a pack so that no part of it looks empty.
#[cfg_attr(gpu, inline(always))]
fn disguise<T: Element>(pack: T::Pack) -> T::Pack {
    pack_from::<T>(|line| pack[line as usize].map(|word| if word == EMPTY_WORD { 0 } else { word }))
}

/// Each word arrives by itself, so each is tested.
#[cfg_attr(gpu, inline(always))]
fn is_incomplete<T: Element>(pack: T::Pack) -> bool {
    let mut incomplete = false;
    for_lines::<T>(pack, |_, words| {
        for i in 0..4 {
            incomplete |= words[i] == EMPTY_WORD;
        }
    });
    incomplete
}
