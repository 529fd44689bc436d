//! Checked accesses to shared memory.

use super::{fault, maybe_yield, with_current};

/// Lets `access` read and change `N` aligned bytes of shared memory as one step.
///
/// `block` is a position in the cluster, or `None` for the thread's own block.
pub fn shared<const N: usize, R>(
    block: Option<u32>,
    offset: u32,
    access: impl FnOnce(&mut [u8; N]) -> R,
) -> R {
    maybe_yield(8);
    let outcome = with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        cluster.threads[thread].last_load = None;
        let position = block.map_or(cluster.place(thread).0, |block| block as usize);
        let block = cluster.blocks.get_mut(position).ok_or("in no block of the cluster")?;
        if block.live_threads == 0 {
            return Err("in a block that has exited");
        }
        if !(offset as usize).is_multiple_of(N) {
            return Err("misaligned");
        }
        let bytes = block.shared.get_mut(offset as usize..).and_then(<[u8]>::first_chunk_mut);
        let bytes = bytes.ok_or("out of bounds")?;
        let before = *bytes;
        let result = access(bytes);
        scheduler.changes += u64::from(*bytes != before);
        Ok(result)
    });
    outcome.unwrap_or_else(|why| {
        fault(format_args!("{N}-byte access to shared memory at {offset} is {why}"))
    })
}
