//! Waits for other threads: those of the warp, the block, the cluster or the previous kernel.

use crate::exec::cluster::{Cluster, LaneWords, Rendezvous, Status};
use crate::exec::current::{park, suspend, with_current};
use crate::exec::scheduler::Scheduler;
use crate::launch::WARP_SIZE;

/// Waits for the whole warp, and lets `read` see every lane's words. Each lane passes up to six
/// words, which are padded with zeros.
#[inline]
pub fn warp_exchange<const N: usize, R>(
    words: [u32; N],
    read: impl FnOnce(&[LaneWords]) -> R,
) -> R {
    let (size, mut all) = (|_: &Cluster| WARP_SIZE, LaneWords::default());
    all[..N].copy_from_slice(&words);
    rendezvous_with(
        Status::AtWarpInstruction,
        size,
        |cluster, warp| &mut cluster.warps[warp],
        all,
        read,
    )
}

/// Waits for the whole block, and lets `read` see every thread's word.
///
/// Unlike a GPU's barrier, this one also waits for threads that have exited, so an early exit is
/// reported as a deadlock.
pub fn block_barrier<R>(word: u32, read: impl FnOnce(&[u32]) -> R) -> R {
    let size = |cluster: &Cluster| cluster.launch.threads;
    rendezvous_with(
        Status::AtBlockBarrier,
        size,
        |cluster, at| &mut cluster.blocks[at].barrier,
        word,
        read,
    )
}

fn rendezvous_with<W: Copy + Default, R>(
    status: Status,
    size: impl Fn(&Cluster) -> u32,
    rendezvous: impl Fn(&mut Cluster, usize) -> &mut Rendezvous<W>,
    word: W,
    read: impl FnOnce(&[W]) -> R,
) -> R {
    let number = with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        let size = size(cluster) as usize;
        let number = thread / size;
        cluster.threads[thread].status = status;
        if rendezvous(cluster, number).arrive(thread % size, word) {
            let threads = number * size..(number + 1) * size;
            if status == Status::AtBlockBarrier {
                scheduler
                    .races
                    .block_barriers
                    .pass(&mut cluster.threads[threads.clone()], |thread| &mut thread.thread_clock);
                cluster.blocks[number].shared.hazards.pass_barrier();
            }
            cluster.release(threads, status);
        }
        number
    });
    suspend();
    with_current(|scheduler, index, _| {
        read(&rendezvous(&mut scheduler.clusters[index], number).values)
    })
}

/// Arrives at the cluster barrier without waiting, and without releasing any access.
pub fn cluster_arrive() {
    with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        cluster.threads[thread].cluster_arrivals += 1;
        cluster.arrivals += 1;
        cluster.barrier.arrive(&cluster.threads[thread].thread_clock);
        if cluster.arrivals.is_multiple_of(cluster.threads.len() as u64) {
            cluster.barrier.complete_phase();
            cluster.release(0..cluster.threads.len(), Status::AtClusterBarrier);
        }
    });
}

/// Waits until every thread of the cluster has arrived as often as this one.
pub fn cluster_wait() {
    // `ptxas` puts a warp barrier before the wait, so a lane that still polls holds up its whole
    // warp.
    warp_exchange([], |_| ());
    let must_wait = with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        let phases = cluster.arrivals / cluster.threads.len() as u64;
        let thread = &mut cluster.threads[thread];
        if phases < u64::from(thread.cluster_arrivals) {
            thread.status = Status::AtClusterBarrier;
        }
        thread.status != Status::Ready
    });
    if must_wait {
        suspend();
    }
    with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        cluster.barrier.leave(&mut cluster.threads[thread].thread_clock);
    });
}

/// Models `griddepcontrol.launch_dependents`. One thread's call counts for its whole block.
pub fn release_dependents() {
    with_current(|scheduler, index, thread| scheduler.release_dependents(index, thread));
}

/// Models `griddepcontrol.wait`: waits until the stream's earlier kernels have finished.
pub fn wait_for_predecessor() {
    while !with_current(Scheduler::follow_predecessor) {
        park(Status::AwaitsPredecessor);
    }
}

/// Ends a failed iteration of a spin loop. Returns once memory or the clock may have changed.
pub fn poll() {
    park(Status::Polls);
}
