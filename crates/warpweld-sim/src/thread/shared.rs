//! Checked accesses to shared memory.

use super::report::{fault, race};
use crate::exec::current::{maybe_yield, with_current};
use crate::memory::shared::{Proxy, SharedLines, Write};

/// Lets `access` read and change `N` aligned bytes of shared memory, with no other thread in
/// between.
///
/// `block` is a block's rank in the cluster, or `None` for the thread's own block.
pub fn shared<const N: usize, R>(
    block: Option<u32>,
    offset: u32,
    access: impl FnOnce(&mut [u8; N]) -> R,
) -> R {
    bytes(block, offset, true, access)
}

/// Like [`shared`], but with no hazard check, because any warp may use an mbarrier at any time.
pub fn mbarrier<R>(block: Option<u32>, offset: u32, access: impl FnOnce(&mut [u8; 8]) -> R) -> R {
    bytes(block, offset, false, access)
}

fn bytes<const N: usize, R>(
    block: Option<u32>,
    offset: u32,
    is_data: bool,
    access: impl FnOnce(&mut [u8; N]) -> R,
) -> R {
    maybe_yield(8);
    let outcome = with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        cluster.threads[thread].last_load = None;
        let (own_block, thread) = cluster.block_and_thread(thread);
        let position = block.map_or(own_block, |block| block as usize);
        let block = cluster.blocks.get_mut(position).ok_or("in no block of the cluster")?;
        if block.live_threads == 0 {
            return Err("in a block that has exited");
        }
        if !(offset as usize).is_multiple_of(N) {
            return Err("misaligned");
        }
        let bytes = block.shared.bytes.get_mut(offset as usize..);
        let bytes = bytes.and_then(<[u8]>::first_chunk_mut).ok_or("out of bounds")?;
        let before = *bytes;
        let result = access(bytes);
        let changed = *bytes != before;
        scheduler.changes += u64::from(changed);
        if is_data && block.shared.is_tracked() {
            let mut lines = block.shared.seen_by(thread as u32, cluster.launch.threads);
            lines.check(offset, N, Proxy::Generic);
            if changed {
                lines.record_write(offset, N, Write::Store);
            }
        }
        Ok((result, block.shared.hazard.take()))
    });
    let (result, hazard) = outcome.unwrap_or_else(|why| {
        fault(format_args!("{N}-byte access to shared memory at {offset} is {why}"))
    });
    if let Some((offset, why)) = hazard {
        race(format_args!("{N}-byte access to shared memory at {offset} is {why}"));
    }
    result
}

/// Lets `access` use the block's shared memory in lines of 16 bytes, with no other thread in
/// between. An error from `access` is a fault, and consists of a line's offset and what is wrong
/// with it.
#[inline]
pub fn shared_lines<R>(
    access: impl FnOnce(&mut SharedLines<'_>) -> Result<R, (u32, &'static str)>,
) -> R {
    maybe_yield(32);
    let (outcome, hazard) = with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        let (block, thread) = cluster.block_and_thread(thread);
        let memory = &mut cluster.blocks[block].shared;
        (access(&mut memory.seen_by(thread as u32, cluster.launch.threads)), memory.hazard.take())
    });
    if let Some((offset, why)) = hazard {
        race(format_args!("the 16 bytes of shared memory at {offset} are {why}"));
    }
    outcome.unwrap_or_else(|(offset, why)| {
        fault(format_args!("the 16 bytes of shared memory at {offset} are {why}"))
    })
}
