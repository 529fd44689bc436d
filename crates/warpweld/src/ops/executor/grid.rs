//! Chooses the width of a plan's blocks. Nothing here affects the result, or need agree across ranks.

use warpweld_kernels::plan::{CodeWord, LINES_IN_FLIGHT, Var};
use warpweld_kernels::{plan_copy, plan_interpreter};
use warpweld_plan::program::{Action, GRANULE};
use warpweld_simt::warp::WARP_SIZE;

use super::{Plan, survey};
use crate::comm::Communicator;
use crate::device::{LaunchConfig, SharedMemory};
use crate::{DeviceInfo, Error, Result};

/// What the driver adds to each block's shared memory.
const RESERVED_BYTES: u32 = 1024;
const MOST_SHARED_BYTES: u32 = 48 << 10;
/// What a thread moves at once.
const PLAIN_BYTES: u64 = LINES_IN_FLIGHT as u64 * GRANULE;
/// One warp counts the call while another loads the first page.
const NARROWEST_WITH_PACKETS: u32 = 2 * WARP_SIZE;
const COPY_BLOCK: u32 = 256;
/// From this many passes over a share, an even spread of blocks is worth more than an early start.
const PASSES_OF_A_LONG_MOVE: u64 = 8;

#[derive(Clone, Copy)]
pub(super) struct Grid {
    blocks: u32,
    widest: u32,
    pub page_offset: u32,
    shared_bytes: u32,
    /// What the interpreter and the copies around it ask for.
    pub shared: SharedMemory,
    /// The longest share of a move, in chunks: of plain data, and with packets.
    longest: [f64; 2],
    /// With a proxy it is not, because the driver may need the room for a copy.
    pub launches_dependents: bool,
    /// Started beside the call before, blocks would double up on some multiprocessors and leave
    /// others idle.
    is_crowded: bool,
}

impl Grid {
    /// `most_blocks` is the most in any plan of the executor.
    pub fn new(
        comm: &Communicator,
        plan: &Plan,
        page_words: u32,
        most_blocks: u32,
        has_proxy: bool,
    ) -> Result<Self> {
        let (device, ranks_per_device) = (comm.device.info(), comm.roster.ranks_per_device());
        let steps = &plan.program().ranks[comm.rank()].blocks;
        let (blocks, page_offset) =
            (steps.len() as u32, Var::PEERS.plus(2 * plan.ranks() as u32).0 * Var::BYTES);
        let shared_bytes = page_offset + (page_words + 1) * CodeWord::RESOLVED_BYTES;
        // Ranks on one GPU may each have two calls there, of any of the plans.
        let needed = match ranks_per_device {
            1 if has_proxy => 2 * blocks,
            1 => blocks,
            _ => 2 * ranks_per_device * most_blocks,
        };
        let may_keep_others_out =
            (ranks_per_device > 1 || has_proxy) && needed > device.multiprocessors;
        let shared = if may_keep_others_out { SharedMemory::Most } else { SharedMemory::Quarter };
        let room = |threads| resident_blocks(device, threads, (shared_bytes, shared));
        let widths = std::iter::successors(
            Some(1 << plan.program().threads.max(WARP_SIZE).ilog2()),
            |width| Some(width / 2),
        );
        let widest =
            widths.take_while(|&width| width >= WARP_SIZE).find(|&width| room(width) >= needed);
        let cap = comm.options.max_blocks;
        let Some(widest) = widest.filter(|_| blocks <= cap) else {
            let problem = format!(
                "has {plan:?}, whose {blocks} blocks cannot all be resident: with {ranks_per_device} ranks on \
                 the GPU that takes room for {needed}, and there is room for {} with {shared_bytes} \
                 bytes of shared memory each; use a plan with fewer blocks",
                room(WARP_SIZE).min(cap)
            );
            return Err(Error::argument("plans", problem));
        };
        let mut longest = [0.0f64; 2];
        for step in steps.iter().flat_map(|steps| survey::flat(steps)) {
            let is_polled = matches!(&step.action, Action::Send(copy) if copy.awaits_packets);
            if let Some((_, extent)) = survey::runs(&step.action)
                .filter(|_| is_polled || matches!(step.action, Action::Move(_)))
            {
                let longest = &mut longest[usize::from(survey::has_packets(&step.action))];
                *longest = longest.max(f64::from(extent.chunks) / f64::from(extent.shares));
            }
        }
        Ok(Self {
            blocks,
            widest,
            page_offset,
            shared_bytes,
            shared,
            longest,
            launches_dependents: !has_proxy,
            is_crowded: may_keep_others_out,
        })
    }

    /// No wider than moves each share in one pass.
    pub fn config(&self, chunk_bytes: u64, packet_bytes: u64) -> LaunchConfig {
        let [plain, packed] = self.longest.map(|chunks| (chunks * chunk_bytes as f64) as u64);
        let wanted =
            (plain / PLAIN_BYTES).max(packed / packet_bytes).min(self.widest.into()) as u32;
        let narrowest = if self.longest[1] > 0.0 { NARROWEST_WITH_PACKETS } else { WARP_SIZE };
        // Beside packets, a warp with nothing to move makes the handshake at no cost in latency.
        let spared =
            if self.longest[1] > 0.0 { wanted.next_multiple_of(WARP_SIZE) + WARP_SIZE } else { 0 };
        let threads = wanted.next_power_of_two().max(narrowest).max(spared).min(self.widest);
        let is_long = plain / PLAIN_BYTES / u64::from(threads) >= PASSES_OF_A_LONG_MOVE;
        let dependent = self.launches_dependents && !(self.is_crowded && is_long);
        let (blocks, shared_bytes) = (self.blocks, self.shared_bytes);
        LaunchConfig { blocks, threads, cluster: 1, shared_bytes, dependent }
    }
}

fn resident_blocks(
    device: &DeviceInfo,
    threads: u32,
    (shared_bytes, shared): (u32, SharedMemory),
) -> u32 {
    let most = if matches!(device.capability, 80 | 90 | 100) { 32 } else { 16 };
    let by_memory = match shared_bytes {
        ..=MOST_SHARED_BYTES => {
            (device.shared_bytes * shared.percent() / 100 / (shared_bytes + RESERVED_BYTES)).max(1)
        }
        _ => 0,
    };
    device.multiprocessors * (plan_interpreter.entry.max_threads / threads).min(by_memory).min(most)
}

/// For a copy of parts of this length. It never starts early, where it could take the room of a
/// peer's plan.
pub(crate) fn of_copy(device: &DeviceInfo, bytes: u64, is_aligned: bool) -> LaunchConfig {
    let wanted = bytes.div_ceil(if is_aligned { PLAIN_BYTES } else { PLAIN_BYTES / 8 });
    let threads = (wanted.min(COPY_BLOCK.into()) as u32).next_multiple_of(WARP_SIZE);
    let most = device.multiprocessors * plan_copy.entry.max_threads / COPY_BLOCK;
    let blocks = wanted.div_ceil(threads.into()).min(most.into()) as u32;
    LaunchConfig { blocks, threads, cluster: 1, shared_bytes: 0, dependent: false }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_long_calls_on_a_crowded_gpu_give_up_their_early_start() {
        let starts_early = |is_crowded, chunk_bytes| {
            let grid = Grid {
                blocks: 32,
                widest: 512,
                page_offset: 0,
                shared_bytes: 0,
                shared: SharedMemory::Most,
                longest: [1.0 / 32.0, 0.0],
                launches_dependents: true,
                is_crowded,
            };
            grid.config(chunk_bytes, 8).dependent
        };
        assert!(!starts_early(true, 16 << 20));
        assert!(starts_early(true, 1 << 20));
        assert!(starts_early(false, 16 << 20));
    }
}
