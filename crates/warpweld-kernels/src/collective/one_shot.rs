//! The Lamport one-shot: every rank pushes its addend to every other, and each sums all rows.
//!
//! There are no flags. An empty cell holds a pattern that no addend is allowed to have, and the
//! thread that reads a cell empties it again. Calls alternate between two slots.

use bytemuck::Zeroable;
use warpweld_simt::global::Line;
use warpweld_simt::{grid, hint, thread};

use super::AllReduceParams;
use super::link::BlockState;
use super::workspace::Area;
use crate::element::{Element, PACK, add};
use crate::matrix::{Slot, for_lines, pack_from};
use crate::row::{Reducer, Source, Walk};

/// In place of a world size that is fixed when the kernel is compiled.
pub const ANY_WORLD: u32 = 0;

/// Every word of an empty slot. In each element type it is made of zeros, so a sender can replace it
/// by 0 and change no sum. Only the low word of each indivisible 64 bits is looked at.
pub const EMPTY_WORD: u32 = 0x8000_0000;
const EMPTY_LINE: Line = [EMPTY_WORD; 4];

/// The most lines that a thread polls at once.
const BATCH_LINES: usize = 8;

/// # Safety
/// The parameters describe live memory of their shape, the launch suits walk `W`, and the grid is
/// resident all at once. `WORLD` is the group's size or [`ANY_WORLD`].
#[inline(always)]
pub unsafe fn one_shot<T: Element, W: Walk, const WORLD: u32>(params: &AllReduceParams) {
    let rows = &params.pinned_rows();
    let inbox = Inbox::<WORLD> { params, state: BlockState { slot: 0, poisoned: false } };
    // SAFETY: the caller's duty. A thread publishes the slots that it later stores, so an output
    // may be the input.
    unsafe {
        let reducer = Reducer::new(rows);
        grid::wait_for_predecessor();
        W::run::<T, _>(rows, inbox, reducer);
    }
}

struct Inbox<'a, const WORLD: u32> {
    params: &'a AllReduceParams,
    state: BlockState,
}

impl<const WORLD: u32> Inbox<'_, WORLD> {
    #[inline(always)]
    fn world(&self) -> u32 {
        if WORLD == ANY_WORLD { self.params.link.world } else { WORLD }
    }

    #[inline(always)]
    fn slot(&self) -> Area {
        let [even, odd] = self.params.areas;
        Area { start: if self.state.slot == 0 { even } else { odd }, senders: self.world() }
    }
}

/// Changes an addend so that no part of it looks empty.
#[inline(always)]
fn disguise<T: Element>(addend: T::Pack) -> T::Pack {
    let hide = |word| if word == EMPTY_WORD { 0 } else { word };
    pack_from::<T>(|line| {
        let [a, b, c, d] = addend[line as usize];
        [hide(a), b, hide(c), d]
    })
}

#[inline(always)]
fn is_incomplete<T: Element>(pack: T::Pack) -> bool {
    let mut incomplete = false;
    for_lines::<T>(pack, |_, [a, _, c, _]| incomplete |= (a == EMPTY_WORD) | (c == EMPTY_WORD));
    incomplete
}

impl<T: Element, const WORLD: u32> Source<T> for Inbox<'_, WORLD> {
    const PUBLISHES: bool = true;

    #[inline(always)]
    unsafe fn fetch(&self, at: Slot) -> T::Pack {
        // SAFETY: the caller vouches for the slot.
        unsafe { self.params.input.load::<T>(at) }
    }

    #[inline(always)]
    unsafe fn open(&mut self) {
        // SAFETY: the kernel before has finished.
        self.state = unsafe { self.params.link.block_state() };
    }

    #[inline(always)]
    unsafe fn publish(&self, at: Slot, addend: T::Pack) {
        let (link, slot) = (&self.params.link, self.slot());
        if !self.state.poisoned {
            // SAFETY: the caller vouches for the cell, which every rank's slot has.
            unsafe {
                link.for_each_peer(self.world(), |peer| {
                    for_lines::<T>(disguise::<T>(addend), |line, bits| {
                        slot.cell::<T>(peer, at.cell).line(link.rank, line).store_relaxed_sys(bits);
                    });
                });
            }
        }
    }

    #[inline(always)]
    unsafe fn published(&self) {
        // SAFETY: the whole grid is here, and past the barrier this block has read its state.
        unsafe {
            thread::sync_threads();
            self.params.link.set_next_slot(self.state.slot ^ 1);
        }
    }

    #[inline(always)]
    unsafe fn complete(&self, at: Slot, own: T::Pack) -> T::Pack {
        let (link, slot) = (&self.params.link, self.slot());
        let batch = if WORLD == ANY_WORLD { BATCH_LINES / T::LINES } else { WORLD as usize };
        let (mut sum, mut first) = ([0.0; PACK], 0);
        // SAFETY: the caller vouches for the cell, and only ranks of the group are polled.
        unsafe {
            let cell = slot.cell::<T>(link.local, at.cell).pinned();
            let receive =
                |sender| pack_from::<T>(|line| cell.line(sender, line).load_relaxed_sys());
            while first < self.world() {
                // Ranks past the last stay +0, which changes no sum.
                let mut addends = [T::Pack::zeroed(); BATCH_LINES];
                for i in 0..batch {
                    let sender = first + i as u32;
                    if sender < self.world() {
                        addends[i] = disguise::<T>(own);
                        if sender != link.rank {
                            addends[i] = receive(sender);
                        }
                    }
                }
                let awaited = |addends: &[T::Pack; BATCH_LINES]| {
                    let mut awaited = None;
                    for i in (0..batch).rev() {
                        if is_incomplete::<T>(addends[i]) {
                            awaited = Some(first + i as u32);
                        }
                    }
                    awaited
                };
                link.wait(&mut addends, awaited, |addends| {
                    for i in 0..batch {
                        if is_incomplete::<T>(addends[i]) {
                            addends[i] = receive(first + i as u32);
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

    #[inline(always)]
    unsafe fn release(&self, at: Slot) {
        let (link, slot) = (&self.params.link, self.slot());
        let cell = slot.cell::<T>(link.local, at.cell);
        for sender in 0..self.world() {
            if WORLD == ANY_WORLD {
                hint::no_unroll();
            }
            if sender != link.rank {
                for line in 0..T::LINES as u32 {
                    // SAFETY: the caller vouches for the cell, which no peer writes again before
                    // this kernel has finished.
                    unsafe { cell.line(sender, line).store_relaxed_sys(EMPTY_LINE) };
                }
            }
        }
    }
}
