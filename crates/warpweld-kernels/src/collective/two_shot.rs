//! The two-shot: each rank sums a shard of the tokens and pushes the sums to all. Every rank then
//! runs the epilogue on all rows, so the residual stays whole and only `s` crosses a link.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::warp::WARP_SIZE;
use warpweld_simt::{grid, thread};

use super::AllReduceParams;
use super::barrier::Barriers;
use super::workspace::Area;
use crate::element::{Element, PACK, add};
use crate::matrix::{Slot, for_lines, pack_from};
use crate::row::{Reducer, Shape, Source, Walk};

/// Loads that a thread keeps in flight: packs when scattering, packs times ranks when summing.
const SCATTER_PACKS: usize = 4;
const SUM_PACKS: usize = 2;
const SUM_RANKS: usize = 4;

/// Deals consecutive units to the ranks, the first few of which get one more.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Shards {
    unit_cells: u32,
    units_each: u32,
    longer_shards: u32,
    largest: u32,
}

impl Shards {
    /// A unit is a token. With fewer tokens than ranks it is a pack, which keeps every link busy
    /// and all shards' room together below twice the message.
    pub fn new(shape: &Shape, world: u32) -> Self {
        let (units, unit_cells) =
            if shape.rows >= world { (shape.rows, shape.packs) } else { (shape.cells(), 1) };
        let largest = units.div_ceil(world) * unit_cells;
        Self { unit_cells, units_each: units / world, longer_shards: units % world, largest }
    }

    /// Cells in the largest shard.
    pub fn largest(&self) -> u32 {
        self.largest
    }

    /// The first cell of a rank's shard, which is also the end of the shard before.
    #[inline(always)]
    fn start(&self, rank: u32) -> u32 {
        (rank * self.units_each + rank.min(self.longer_shards)) * self.unit_cells
    }
}

/// # Safety
/// The parameters describe live memory of their shape, the launch suits walk `W`, and the grid is
/// resident all at once.
#[inline(always)]
pub unsafe fn two_shot<T: Element, W: Walk>(params: &AllReduceParams) {
    let (AllReduceParams { link, areas, .. }, rows) = (params, &params.pinned_rows());
    let addends = Area { start: areas[0], senders: link.world };
    let sums = Area { start: areas[1], senders: 1 };
    // SAFETY: the caller's duty. `sync_threads_or` and `pass` give the whole block one answer.
    unsafe {
        let reducer = Reducer::new(rows);
        grid::wait_for_predecessor();
        let barriers = Barriers::new(link);
        if !thread::sync_threads_or(link.block_state().poisoned) {
            scatter::<T, W>(params, addends);
            // After an expired wait the sums would be wrong, so no peer may be told of them.
            if barriers.pass(0) {
                sum_and_broadcast::<T, W>(params, addends, sums);
                barriers.pass(1);
            }
        }
        grid::launch_dependents();
        W::run::<T, _>(rows, Sums { workspace: link.local, area: sums }, reducer);
    }
}

#[inline(always)]
fn slot_of<W: Walk>(shape: &Shape, cell: u32) -> Slot {
    let row = cell / shape.packs.max(1);
    shape.slot::<W>(row, cell - row * shape.packs)
}

/// Pushes each peer its shard of this rank's addend. Warps take the peers in turn.
///
/// # Safety
/// As for [`two_shot`].
#[inline(always)]
unsafe fn scatter<T: Element, W: Walk>(params: &AllReduceParams, addends: Area) {
    let AllReduceParams { link, input, rows, shards, .. } = params;
    let peers = link.world - 1;
    let items = shards.largest.next_multiple_of(WARP_SIZE) * peers;
    let mut item = thread::index_1d();
    // SAFETY: the caller's duty. Only cells inside the owner's shard are moved.
    unsafe {
        while item < items {
            let mut loaded = [None; SCATTER_PACKS];
            for i in 0..SCATTER_PACKS {
                let (turn, step) =
                    (item / WARP_SIZE / peers.max(1), item / WARP_SIZE % peers.max(1));
                let owner = link.rank + 1 + step;
                let owner = if owner < link.world { owner } else { owner - link.world };
                let index = turn * WARP_SIZE + item % WARP_SIZE;
                let cell = shards.start(owner) + index;
                if cell < shards.start(owner + 1) {
                    let addend = input.load::<T>(slot_of::<W>(&rows.shape, cell));
                    loaded[i] = Some((link.peer(step), index, addend));
                }
                item += thread::num_threads();
            }
            for i in 0..SCATTER_PACKS {
                if let Some((peer, index, addend)) = loaded[i] {
                    store::<T>(addends, peer, link.rank, index, addend);
                }
            }
        }
    }
}

/// Sums this rank's shard in rank order, and pushes the result to every rank.
///
/// # Safety
/// As for [`two_shot`], after the first barrier.
#[inline(always)]
unsafe fn sum_and_broadcast<T: Element, W: Walk>(
    params: &AllReduceParams,
    addends: Area,
    sums: Area,
) {
    let AllReduceParams { link, input, rows, shards, .. } = params;
    let start = shards.start(link.rank);
    let cells = shards.start(link.rank + 1) - start;
    let mut next = thread::index_1d();
    // SAFETY: the caller's duty. Only cells inside this rank's shard are touched.
    unsafe {
        while next < cells {
            let index = |i: usize| next + i as u32 * thread::num_threads();
            let mut own = [T::Pack::zeroed(); SUM_PACKS];
            for i in 0..SUM_PACKS {
                if index(i) < cells {
                    own[i] = input.load::<T>(slot_of::<W>(&rows.shape, start + index(i)));
                }
            }
            let (mut totals, mut first) = ([[0.0; PACK]; SUM_PACKS], 0);
            while first < link.world {
                let mut packs = [[T::Pack::zeroed(); SUM_RANKS]; SUM_PACKS];
                for i in 0..SUM_PACKS {
                    for k in 0..SUM_RANKS {
                        let sender = first + k as u32;
                        let wanted =
                            (sender < link.world) & (sender != link.rank) & (index(i) < cells);
                        packs[i][k] = load::<T>(addends, link.local, sender, index(i), wanted);
                    }
                }
                for i in 0..SUM_PACKS {
                    for k in 0..SUM_RANKS {
                        let pack = if first + k as u32 == link.rank { own[i] } else { packs[i][k] };
                        totals[i] = add(totals[i], T::widen(pack));
                    }
                }
                first += SUM_RANKS as u32;
            }
            for i in 0..SUM_PACKS {
                if index(i) < cells {
                    let sum = T::round(totals[i]);
                    let send = |to| store::<T>(sums, to, 0, start + index(i), sum);
                    link.for_each_peer(link.world, send);
                    send(link.local);
                }
            }
            next = index(SUM_PACKS);
        }
    }
}

/// Gives zeros unless the pack is `wanted`.
///
/// # Safety
/// If it is, the area has the cell, and a barrier separates this from its store.
#[inline(always)]
unsafe fn load<T: Element>(
    area: Area,
    workspace: DevPtr<u8>,
    sender: u32,
    cell: u32,
    wanted: bool,
) -> T::Pack {
    // SAFETY: the caller's duty.
    pack_from::<T>(|line| unsafe {
        area.cell::<T>(workspace, cell).line(sender, line).load_if(wanted)
    })
}

/// # Safety
/// The area has the cell, and barriers separate this from its loads.
#[inline(always)]
unsafe fn store<T: Element>(
    area: Area,
    workspace: DevPtr<u8>,
    sender: u32,
    cell: u32,
    pack: T::Pack,
) {
    // SAFETY: the caller's duty.
    for_lines::<T>(pack, |line, bits| unsafe {
        area.cell::<T>(workspace, cell).line(sender, line).store(bits)
    });
}

/// The sums of all ranks' shards, once they have landed here.
struct Sums {
    workspace: DevPtr<u8>,
    area: Area,
}

impl<T: Element> Source<T> for Sums {
    #[inline(always)]
    unsafe fn fetch(&self, at: Slot) -> T::Pack {
        // SAFETY: the caller vouches for the slot, and the second barrier has passed.
        unsafe { load::<T>(self.area, self.workspace, 0, at.cell, at.exists) }
    }
}
