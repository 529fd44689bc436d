//! Chooses a kernel and a grid. Nothing here affects the result's bits, or need agree across ranks.

use warpweld_kernels::collective::LIST_BYTES;
use warpweld_kernels::collective::workspace::MAX_BLOCKS;
use warpweld_kernels::row::{RowParams, shared_bytes};
use warpweld_simt::entry::{Entry, Kernel};
use warpweld_simt::warp::WARP_SIZE;

use super::kernels::Walkers;
use crate::DeviceInfo;
use crate::device::LaunchConfig;

/// The fewest blocks that any supported multiprocessor holds.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 16;
/// One warp for each of a multiprocessor's schedulers, which each have a quarter of its registers.
const WARP_FOR_EACH_SCHEDULER: u32 = 4 * WARP_SIZE;
/// Rows are not spread over blocks smaller than this.
const SMALLEST_BLOCK: u32 = WARP_FOR_EACH_SCHEDULER;

const FLAT_BLOCK: u32 = 384;

/// Up to this many bytes for each multiprocessor, half of the GPU moves a message as quickly as all.
const SMALL_BYTES: usize = 64 << 10;

/// How much of its GPU a rank may fill.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OccupancyLimit {
    multiprocessors: u32,
    /// Ranks of the group on this GPU.
    ranks_per_device: u32,
    max_blocks: u32,
    max_cluster: u32,
    /// Whether all blocks wait for other ranks, so that all sharers' must fit at once.
    waits: bool,
}

impl OccupancyLimit {
    pub fn new(device: &DeviceInfo, ranks_per_device: u32, max_blocks: u32) -> Self {
        let (multiprocessors, max_cluster) =
            (device.multiprocessors, device.target.largest_cluster());
        Self { multiprocessors, ranks_per_device, max_blocks, max_cluster, waits: true }
    }

    pub fn capped(self, max_blocks: u32) -> Self {
        Self { max_blocks: self.max_blocks.min(max_blocks), ..self }
    }

    /// Whether latency bounds a message of this size more than bandwidth does.
    pub fn is_small(&self, bytes: usize) -> bool {
        bytes * self.ranks_per_device as usize <= self.multiprocessors as usize * SMALL_BYTES
    }

    /// For a kernel in which at most one block waits.
    pub fn never_waiting(self) -> Self {
        Self { waits: false, ..self }
    }

    /// About how many passes the held kernel takes over this many cells, if its blocks wait.
    pub(super) fn passes<P>(&self, walkers: &Walkers<P>, cells: u32) -> u32 {
        let threads =
            self.multiprocessors * walkers.held.entry.max_threads / (2 * self.ranks_per_device);
        cells.div_ceil(threads.max(1) * walkers.held_packs)
    }

    fn blocks(&self, kernel: &Entry, threads: u32) -> u32 {
        let blocks = if self.waits && threads <= kernel.max_threads {
            self.waiting_blocks(kernel, threads)
        } else {
            let each = (kernel.max_threads / threads).min(BLOCKS_PER_MULTIPROCESSOR);
            (self.multiprocessors * each / self.ranks_per_device).max(each.min(1))
        };
        blocks.min(self.max_blocks)
    }

    /// They take at most half of the GPU. The rest is room for a second group, and for what clusters
    /// cannot use because they must lie in one part of the chip.
    fn waiting_blocks(&self, kernel: &Entry, threads: u32) -> u32 {
        // A block's odd warps may all land on one scheduler.
        let all = match widest_half(kernel) / threads.next_multiple_of(WARP_FOR_EACH_SCHEDULER) {
            0 => self.multiprocessors / 2,
            each => self.multiprocessors * each,
        };
        // A late sharer finds multiprocessors empty, for whatever it has to run first.
        let most = match self.ranks_per_device {
            1 => MAX_BLOCKS,
            ranks_per_device => (self.multiprocessors / ranks_per_device).clamp(1, MAX_BLOCKS),
        };
        (all / self.ranks_per_device).min(most)
    }
}

/// The widest block that leaves every scheduler half of its registers.
fn widest_half(kernel: &Entry) -> u32 {
    kernel.max_threads / (2 * WARP_FOR_EACH_SCHEDULER) * WARP_FOR_EACH_SCHEDULER
}

/// For a kernel that could use this many threads, and strides if it gets fewer.
pub(crate) fn flat(kernel: &Entry, wanted: u32, budget: &OccupancyLimit) -> LaunchConfig {
    let mut threads = wanted.clamp(1, FLAT_BLOCK).next_multiple_of(WARP_SIZE);
    while threads > WARP_SIZE && budget.blocks(kernel, threads) == 0 {
        threads -= WARP_SIZE;
    }
    let blocks = wanted.div_ceil(threads).min(budget.blocks(kernel, threads)).max(1);
    LaunchConfig { blocks, threads, cluster: 1, shared_bytes: 3 * LIST_BYTES, dependent: false }
}

/// For a kernel that walks rows. It sets the size of their teams.
pub(super) fn by_rows<P>(
    walkers: &Walkers<P>,
    rows: &mut RowParams,
    budget: &OccupancyLimit,
) -> (&'static Kernel<P>, LaunchConfig) {
    let (kernel, team, config) = choose(walkers, &Planner { rows, budget });
    rows.shape.log2_group_ctas = team.ilog2();
    (kernel, config)
}

fn choose<P>(
    walkers: &Walkers<P>,
    planner: &Planner<'_>,
) -> (&'static Kernel<P>, u32, LaunchConfig) {
    let (&Walkers { held, held_packs, streamed }, Planner { rows, budget }) = (walkers, planner);
    let packs = rows.shape.packs;
    let whole_warps = |threads: u32| threads.next_multiple_of(WARP_SIZE);
    if rows.shape.whole_packs == packs {
        let threads = |team: u32| {
            let filled = packs.div_ceil(team);
            whole_warps(filled.div_ceil(held_packs).max(filled.min(SMALLEST_BLOCK)))
        };
        // A cluster of blocks that each need most of a multiprocessor may find no part of the chip with
        // room, once another kernel's smaller blocks wait all over it.
        let finds_room = |&(team, threads): &(u32, u32)| {
            !(budget.waits && rows.reduces() && team > 1 && threads > widest_half(&held.entry))
        };
        if let Some((team, threads)) = planner.spread(&held.entry, threads).filter(finds_room) {
            return (held, team, planner.plan(&held.entry, team, threads, held_packs));
        }
    }
    let kernel = &streamed.entry;
    let mut largest = widest_half(kernel);
    while largest > WARP_SIZE && budget.blocks(kernel, largest) == 0 {
        largest -= WARP_SIZE;
    }
    let threads = |team: u32| whole_warps(packs.div_ceil(team)).min(largest);
    let (team, threads) = planner.spread(kernel, threads).unwrap_or((1, WARP_SIZE));
    let turns = if rows.epilogue.normalises() { packs.div_ceil(team * threads) } else { 1 };
    (streamed, team, planner.plan(kernel, team, threads, turns))
}

struct Planner<'a> {
    rows: &'a RowParams,
    budget: &'a OccupancyLimit,
}

impl Planner<'_> {
    /// Picks a team's size and its blocks' threads, if any fits. A multiprocessor moves few bytes a
    /// cycle, so rows are spread wider for as long as some multiprocessors would be idle.
    fn spread(&self, kernel: &Entry, threads_for: impl Fn(u32) -> u32) -> Option<(u32, u32)> {
        let largest_team = if self.rows.reduces() { self.budget.max_cluster } else { MAX_BLOCKS };
        let mut best = None;
        for team in (0..=largest_team.ilog2()).map(|shift| 1 << shift) {
            let threads = threads_for(team);
            let blocks = self.budget.blocks(kernel, threads);
            if blocks < team {
                continue;
            }
            if let Some((_, wider)) = best {
                let wanted =
                    self.rows.shape.rows.saturating_mul(team * self.budget.ranks_per_device);
                let idle = wanted <= self.budget.multiprocessors;
                // Blocks that fill a multiprocessor would leave every other one empty.
                let too_wide = wider > widest_half(kernel);
                if !too_wide && (threads < SMALLEST_BLOCK || !idle) {
                    break;
                }
            }
            best = Some((team, threads));
        }
        best
    }

    fn plan(&self, kernel: &Entry, team: u32, threads: u32, turns: u32) -> LaunchConfig {
        let teams = (self.budget.blocks(kernel, threads) / team).clamp(1, self.rows.shape.rows);
        let reduces = self.rows.reduces();
        LaunchConfig {
            blocks: teams * team,
            threads,
            cluster: if reduces { team } else { 1 },
            shared_bytes: if reduces { shared_bytes(team * threads, turns) } else { 0 },
            dependent: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use proptest::prelude::*;
    use proptest::sample::select;
    use warpweld_simt::global::DevPtr;

    use super::super::kernels::Family;
    use super::*;
    use crate::dtype::ElementType;
    use crate::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_plan_can_be_launched_and_is_resident(
            element in select(&[ElementType::Bf16, ElementType::F32]),
            which in 0..5usize,
            (world, ranks_per_device) in (1..=16u32).prop_flat_map(|world| (Just(world), 1..=world)),
            (tokens, packs) in (1..300u32, prop_oneof![1..2100u32, 1..=1u32 << 17]),
            (aligned, normalises) in any::<(bool, bool)>(),
            (multiprocessors, max_cluster) in (16..200u32, select(&[1u32, 8])),
            max_blocks in prop_oneof![1..20u32, Just(MAX_BLOCKS)],
        ) {
            let mut rows = RowParams::zeroed();
            (rows.shape.rows, rows.shape.packs) = (tokens, packs);
            rows.shape.whole_packs = if aligned { packs } else { 0 };
            rows.epilogue.gamma.base = DevPtr::new(normalises.into());
            let budget = OccupancyLimit { multiprocessors, ranks_per_device, max_blocks, max_cluster, waits: true };
            let family = Family::of(element);
            fn planned<P>(walkers: &Walkers<P>, rows: &mut RowParams, budget: &OccupancyLimit) -> (&'static Entry, LaunchConfig, u32) {
                let (kernel, config) = by_rows(walkers, rows, budget);
                let held = if std::ptr::eq(kernel, walkers.held) { walkers.held_packs } else { 0 };
                (&kernel.entry, config, held)
            }
            let (kernel, config, held) = match which {
                0 => planned(&family.fastest_one_shot(world as usize), &mut rows, &budget),
                1 => planned(&family.one_shot, &mut rows, &budget),
                2 => planned(&family.two_shot, &mut rows, &budget),
                3 => planned(&family.few_rows, &mut rows, &budget),
                _ => planned(&family.many_rows, &mut rows, &budget),
            };
            let team = 1 << rows.shape.log2_group_ctas;

            let LaunchConfig { blocks, threads, cluster, shared_bytes, .. } = config;
            prop_assert!(threads % WARP_SIZE == 0 && threads <= kernel.max_threads);
            prop_assert!(blocks % team == 0 && (1..=tokens).contains(&(blocks / team)));
            prop_assert!(blocks <= max_blocks && cluster <= max_cluster && shared_bytes <= 48 << 10);
            // Warps on one of four schedulers: as many as it can hold, and the most from one block.
            let (room, warps) = (kernel.max_threads / 128, threads.div_ceil(128));
            let on_fullest = (ranks_per_device * blocks).div_ceil(multiprocessors);
            let leaves_every_other = cluster == 1 && 2 * ranks_per_device * blocks <= multiprocessors;
            prop_assert!(2 * on_fullest * warps <= room || leaves_every_other);
            prop_assert!((ranks_per_device - 1) * blocks < multiprocessors);
            prop_assert!(held == 0 || aligned && team * threads * held >= packs);
        }
    }
}
