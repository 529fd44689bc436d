//! Chooses a kernel and a grid. Nothing here affects the result's bits, or need agree across ranks.

use warpweld_kernels::collective::workspace::MAX_BLOCKS;
use warpweld_kernels::row::{Rows, shared_bytes};
use warpweld_simt::warp::WARP_SIZE;

use super::kernels::{self, Kernel};
use crate::device::Geometry;
use crate::element::ElementType;
use crate::{Algorithm, DeviceInfo};

/// The fewest blocks that any supported multiprocessor holds.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 16;
/// Rows are not spread over blocks smaller than this: one warp for each scheduler.
const SMALLEST_BLOCK: u32 = 128;

/// How much of its GPU a rank may fill with blocks that wait for each other.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    multiprocessors: u32,
    /// Ranks of the group on this GPU. They must all fit at once.
    sharers: u32,
    max_blocks: u32,
    max_cluster: u32,
}

impl Budget {
    pub fn new(device: &DeviceInfo, sharers: u32, max_blocks: u32) -> Self {
        Self {
            multiprocessors: device.multiprocessors,
            sharers,
            max_blocks: max_blocks.min(MAX_BLOCKS),
            max_cluster: device.target.largest_cluster(),
        }
    }

    /// A group takes at most half of the GPU. The rest is room for a second group, and for what
    /// clusters cannot use because they must lie in one part of the chip.
    fn blocks(&self, kernel: Kernel, threads: u32) -> u32 {
        let each = (kernel.entry.max_threads / threads).min(BLOCKS_PER_MULTIPROCESSOR);
        (self.multiprocessors * each / (2 * self.sharers)).min(self.max_blocks)
    }
}

pub(super) struct Plan {
    pub kernel: Kernel,
    pub geometry: Geometry,
    /// Blocks that share a row: a power of two.
    pub team: u32,
}

pub(super) fn choose(
    element: ElementType,
    algorithm: Algorithm,
    world: usize,
    rows: &Rows,
    budget: &Budget,
) -> Plan {
    let pair = kernels::select(element, algorithm, world);
    let planner = Planner { rows, budget };
    let packs = rows.shape.packs;
    let whole_warps = |threads: u32| threads.next_multiple_of(WARP_SIZE);
    if rows.shape.whole_packs == packs {
        let threads = |team: u32| {
            let filled = packs.div_ceil(team);
            whole_warps(filled.div_ceil(pair.held_packs).max(filled.min(SMALLEST_BLOCK)))
        };
        if let Some((team, threads)) = planner.spread(pair.held, threads) {
            return planner.plan(pair.held, team, threads, pair.held_packs);
        }
    }
    let kernel = pair.streamed;
    let mut largest = kernel.entry.max_threads / 2;
    while largest > WARP_SIZE && budget.blocks(kernel, largest) == 0 {
        largest -= WARP_SIZE;
    }
    let threads = |team: u32| whole_warps(packs.div_ceil(team)).min(largest);
    let (team, threads) = planner.spread(kernel, threads).unwrap_or((1, WARP_SIZE));
    let turns = if rows.epilogue.normalises() { packs.div_ceil(team * threads) } else { 1 };
    planner.plan(kernel, team, threads, turns)
}

struct Planner<'a> {
    rows: &'a Rows,
    budget: &'a Budget,
}

impl Planner<'_> {
    /// Picks a team's size and its blocks' threads, if any fits. A multiprocessor moves few bytes a
    /// cycle, so rows are spread wider for as long as some multiprocessors would be idle.
    fn spread(&self, kernel: Kernel, threads_for: impl Fn(u32) -> u32) -> Option<(u32, u32)> {
        let largest_team = if self.rows.reduces() { self.budget.max_cluster } else { MAX_BLOCKS };
        let mut best = None;
        for team in (0..=largest_team.ilog2()).map(|shift| 1 << shift) {
            let threads = threads_for(team);
            let blocks = self.budget.blocks(kernel, threads);
            if blocks < team {
                continue;
            }
            if let Some((_, wider)) = best {
                let wanted = self.rows.shape.rows.saturating_mul(team * self.budget.sharers);
                let idle = wanted <= self.budget.multiprocessors;
                // Blocks that fill a multiprocessor would leave every other one empty.
                let too_wide = 2 * wider > kernel.entry.max_threads;
                if !too_wide && (threads < SMALLEST_BLOCK || !idle) {
                    break;
                }
            }
            best = Some((team, threads));
        }
        best
    }

    fn plan(&self, kernel: Kernel, team: u32, threads: u32, turns: u32) -> Plan {
        let teams = (self.budget.blocks(kernel, threads) / team).clamp(1, self.rows.shape.rows);
        let reduces = self.rows.reduces();
        let geometry = Geometry {
            blocks: teams * team,
            threads,
            cluster: if reduces { team } else { 1 },
            shared_bytes: if reduces { shared_bytes(team * threads, turns) } else { 0 },
            dependent: false,
        };
        Plan { kernel, geometry, team }
    }
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use proptest::prelude::*;
    use proptest::sample::select;
    use warpweld_simt::global::DevPtr;

    use super::*;
    use crate::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn every_plan_can_be_launched_and_is_resident(
            element in select(&[ElementType::Bf16, ElementType::F32]),
            algorithm in select(&[Algorithm::LamportOneShot, Algorithm::TwoShot]),
            (world, sharers) in (1..=16u32).prop_flat_map(|world| (Just(world), 1..=world)),
            (tokens, packs) in (1..300u32, prop_oneof![1..2100u32, 1..=1u32 << 17]),
            (aligned, normalises) in any::<(bool, bool)>(),
            (multiprocessors, max_cluster) in (14..200u32, select(&[1u32, 8])),
            max_blocks in prop_oneof![1..20u32, Just(MAX_BLOCKS)],
        ) {
            let mut rows = Rows::zeroed();
            (rows.shape.rows, rows.shape.packs) = (tokens, packs);
            rows.shape.whole_packs = if aligned { packs } else { 0 };
            rows.epilogue.gamma.base = DevPtr::new(normalises.into());
            let budget = Budget { multiprocessors, sharers, max_blocks, max_cluster };
            let Plan { kernel, geometry, team } =
                choose(element, algorithm, world as usize, &rows, &budget);

            let Geometry { blocks, threads, cluster, shared_bytes, .. } = geometry;
            prop_assert!(threads % WARP_SIZE == 0 && threads <= kernel.entry.max_threads);
            prop_assert!(blocks % team == 0 && (1..=tokens).contains(&(blocks / team)));
            prop_assert!(blocks <= max_blocks && cluster <= max_cluster && shared_bytes <= 48 << 10);
            let room = multiprocessors * (kernel.entry.max_threads / threads);
            prop_assert!(2 * sharers * blocks <= room);
            let pair = kernels::select(element, algorithm, world as usize);
            if std::ptr::eq(kernel, pair.held) {
                prop_assert!(aligned && team * threads * pair.held_packs >= packs);
            }
        }
    }
}
