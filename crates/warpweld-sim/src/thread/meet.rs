//! Waiting for other threads: warps, blocks, clusters and the kernel before.

use super::{park, suspend, with_current};
use crate::cluster::{Cluster, Meeting, Status, Words};
use crate::launch::WARP_SIZE;
use crate::scheduler::Scheduler;

/// Waits for the whole warp, and lets `read` see every lane's words: up to six, and then zeros.
#[inline]
pub fn warp_exchange<const N: usize, R>(words: [u32; N], read: impl FnOnce(&[Words]) -> R) -> R {
    let (size, mut all) = (|_: &Cluster| WARP_SIZE, Words::default());
    all[..N].copy_from_slice(&words);
    meet(Status::AtWarpInstruction, size, |cluster, warp| &mut cluster.warps[warp], all, read)
}

/// Waits for the whole block, and lets `read` see every thread's word.
///
/// Unlike a GPU, this does not excuse threads that have exited.
pub fn block_barrier<R>(word: u32, read: impl FnOnce(&[u32]) -> R) -> R {
    let size = |cluster: &Cluster| cluster.launch.threads;
    meet(Status::AtBlockBarrier, size, |cluster, at| &mut cluster.blocks[at].barrier, word, read)
}

fn meet<W: Copy + Default, R>(
    status: Status,
    size: impl Fn(&Cluster) -> u32,
    meeting: impl Fn(&mut Cluster, usize) -> &mut Meeting<W>,
    word: W,
    read: impl FnOnce(&[W]) -> R,
) -> R {
    let number = with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        let size = size(cluster) as usize;
        let number = thread / size;
        cluster.threads[thread].status = status;
        if meeting(cluster, number).arrive(thread % size, word) {
            let threads = number * size..(number + 1) * size;
            if status == Status::AtBlockBarrier {
                scheduler
                    .races
                    .block_barriers
                    .pass(&mut cluster.threads[threads.clone()], |thread| &mut thread.view);
                cluster.blocks[number].shared.hazards.pass_barrier();
            }
            cluster.release(threads, status);
        }
        number
    });
    suspend();
    with_current(|scheduler, index, _| {
        read(&meeting(&mut scheduler.clusters[index], number).shared)
    })
}

/// Arrives at the cluster barrier without waiting, and without releasing any access.
pub fn cluster_arrive() {
    with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        cluster.threads[thread].cluster_arrivals += 1;
        cluster.arrivals += 1;
        cluster.barrier.arrive(&cluster.threads[thread].view);
        if cluster.arrivals.is_multiple_of(cluster.threads.len() as u64) {
            cluster.barrier.complete_phase();
            cluster.release(0..cluster.threads.len(), Status::AtClusterBarrier);
        }
    });
}

/// Waits until every thread of the cluster has arrived as often as this one.
pub fn cluster_wait() {
    // `ptxas` puts a warp barrier before it, so a lane that still polls holds up its whole warp.
    warp_exchange([], |_| ());
    let waits = with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        let phases = cluster.arrivals / cluster.threads.len() as u64;
        let thread = &mut cluster.threads[thread];
        if phases < u64::from(thread.cluster_arrivals) {
            thread.status = Status::AtClusterBarrier;
        }
        thread.status != Status::Ready
    });
    if waits {
        suspend();
    }
    with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        cluster.barrier.leave(&mut cluster.threads[thread].view);
    });
}

/// Gives this thread's whole block's consent for the stream's next kernel to start early.
pub fn release_dependents() {
    with_current(|scheduler, index, thread| scheduler.release_dependents(index, thread));
}

/// Waits until the stream's earlier kernels have finished.
pub fn wait_for_predecessor() {
    while !with_current(Scheduler::follow_predecessor) {
        park(Status::AwaitsPredecessor);
    }
}
