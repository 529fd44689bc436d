//! A resident cluster: its threads, its blocks' shared memory, and its barriers.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io;
use std::sync::Arc;

use corosensei::{Coroutine, Yielder};

use super::grid::Grid;
use crate::injector::Origin;
use crate::launch::{Launch, WARP_SIZE};
use crate::memory::shared::SharedMemory;
use crate::race::barrier::ClusterBarrier;
use crate::race::thread_clock::ThreadClock;
use crate::traffic::RoundTrips;
use crate::util::ready_queue::ReadyQueue;
use crate::util::stack::{self, Stack};

pub(crate) type Body = Coroutine<(), (), (), Stack>;

/// The first function on a GPU thread's stack, which calls the kernel.
pub(crate) type Enter = fn(&Yielder<(), ()>, Arc<dyn Fn() + Send + Sync>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Status {
    Ready,
    AtBlockBarrier,
    AtWarpInstruction,
    AtClusterBarrier,
    AwaitsPredecessor,
    Polls,
    Exited,
}

pub(crate) struct Thread {
    /// The thread's coroutine. The worker takes it out while the thread runs.
    pub(crate) body: Option<Body>,
    pub(crate) yielder: *const Yielder<(), ()>,
    pub(crate) status: Status,
    pub(crate) trips: RoundTrips,
    pub(crate) thread_clock: ThreadClock,
    /// The value of `Scheduler::changes` when this thread began its latest poll.
    pub(crate) changes_seen: u64,
    pub(crate) last_load: Option<u64>,
    pub(crate) cluster_arrivals: u32,
}

/// The words that one lane passes to a warp instruction. An `mma` has the most operands, six.
pub type LaneWords = [u32; 6];

/// A barrier for consecutive threads, at which each thread passes a value to all the others.
pub(crate) struct Rendezvous<W = u32> {
    arrived: usize,
    incoming: Vec<W>,
    /// The values of the last completed round. They stay valid until all threads have arrived
    /// again.
    pub(crate) values: Vec<W>,
}

impl<W: Copy + Default> Rendezvous<W> {
    fn of(threads: u32) -> Self {
        let words = vec![W::default(); threads as usize];
        Self { arrived: 0, incoming: words.clone(), values: words }
    }

    /// Returns whether this arrival was the last.
    pub(crate) fn arrive(&mut self, index: usize, word: W) -> bool {
        self.incoming[index] = word;
        self.arrived = (self.arrived + 1) % self.incoming.len();
        if self.arrived == 0 {
            std::mem::swap(&mut self.incoming, &mut self.values);
        }
        self.arrived == 0
    }
}

pub(crate) struct Block {
    pub(crate) shared: SharedMemory,
    pub(crate) barrier: Rendezvous,
    pub(crate) live_threads: u32,
    pub(crate) released_dependents: bool,
}

pub(crate) struct Cluster {
    pub(crate) launch: Launch,
    pub(crate) stream: u64,
    pub(crate) grid: u32,
    pub(crate) gpu: usize,
    /// The cluster's index in its grid.
    pub(crate) index: u32,
    pub(crate) threads: Vec<Thread>,
    pub(crate) warps: Vec<Rendezvous<LaneWords>>,
    pub(crate) blocks: Vec<Block>,
    /// The number of arrivals at the cluster barrier, over all its phases.
    pub(crate) arrivals: u64,
    pub(crate) barrier: ClusterBarrier,
    pub(crate) ready: ReadyQueue,
    pub(crate) polling: Vec<usize>,
    /// The least `changes_seen` among the polling threads.
    pub(crate) polled_at: u64,
}

impl Cluster {
    pub(crate) fn new(grid: &Grid, index: u32, enter: Enter) -> io::Result<Self> {
        let Grid { launch, boundaries, .. } = grid;
        let size = launch.cluster_threads();
        let new_thread = |(stack, thread): (Stack, u32)| {
            let block = index * launch.cluster + thread / launch.threads;
            let body = launch.body.clone();
            Thread {
                body: Some(Body::with_stack(stack, move |yielder, ()| enter(yielder, body))),
                yielder: std::ptr::null(),
                status: Status::Ready,
                trips: RoundTrips::default(),
                thread_clock: boundaries.enter(block, (thread % launch.threads) as u16),
                changes_seen: 0,
                last_load: None,
                cluster_arrivals: 0,
            }
        };
        let new_block = |_| Block {
            shared: SharedMemory::new(launch.shared_bytes),
            barrier: Rendezvous::of(launch.threads),
            live_threads: launch.threads,
            released_dependents: false,
        };
        Ok(Self {
            launch: launch.clone(),
            stream: grid.stream,
            grid: boundaries.grid(),
            gpu: grid.gpu,
            index,
            threads: stack::take(size as usize)?.into_iter().zip(0..).map(new_thread).collect(),
            warps: (0..size / WARP_SIZE).map(|_| Rendezvous::of(WARP_SIZE)).collect(),
            blocks: (0..launch.cluster).map(new_block).collect(),
            arrivals: 0,
            barrier: boundaries.cluster_barrier(),
            ready: ReadyQueue::all(size as usize),
            polling: Vec::new(),
            polled_at: u64::MAX,
        })
    }

    /// Splits a thread's index in the cluster into its block's index and its index in that block.
    pub(crate) fn block_and_thread(&self, thread: usize) -> (usize, usize) {
        let threads = self.launch.threads as usize;
        (thread / threads, thread % threads)
    }

    pub(crate) fn finished(&self) -> bool {
        self.blocks.iter().all(|block| block.live_threads == 0)
    }

    /// Wakes those of `threads` whose status is `what`. All of `threads` have now waited for each
    /// other, so they share their round-trip counts.
    pub(crate) fn release(&mut self, threads: std::ops::Range<usize>, what: Status) {
        let trips = self.threads[threads.clone()].iter().map(|thread| thread.trips);
        let trips = trips.fold(RoundTrips::default(), RoundTrips::joined);
        for index in threads {
            let thread = &mut self.threads[index];
            thread.trips = trips;
            if thread.status == what {
                thread.status = Status::Ready;
                self.ready.threads.push(index);
            }
        }
    }

    #[inline]
    pub(crate) fn origin(&self, thread: usize) -> Origin {
        let ThreadClock { block, thread, .. } = self.threads[thread].thread_clock;
        Origin { kernel: self.launch.name, gpu: self.gpu, block, thread: thread.into() }
    }

    pub(crate) fn describe_block(&self, block: usize) -> String {
        let index = self.index * self.launch.cluster + block as u32;
        format!("`{}` on GPU {}, block {index}", self.launch.name, self.gpu)
    }

    /// Describes what the threads wait for, in one line for each block that has not exited.
    pub(crate) fn describe_waits(&self) -> impl Iterator<Item = String> {
        let blocks = self.threads.chunks(self.launch.threads as usize).enumerate();
        blocks.filter(|&(block, _)| self.blocks[block].live_threads > 0).map(|(block, threads)| {
            let mut kinds = BTreeMap::new();
            for (index, thread) in threads.iter().enumerate() {
                kinds.entry(thread.status).or_insert((index, 0)).1 += 1;
            }
            let mut line = self.describe_block(block) + ":";
            for (status, (first, count)) in kinds {
                let what = match (status, threads[first].last_load) {
                    (Status::Ready, _) => "can run".into(),
                    (Status::AtBlockBarrier, _) => "wait at the block barrier".into(),
                    (Status::AtWarpInstruction, _) => "wait for the rest of their warp".into(),
                    (Status::AtClusterBarrier, _) => "wait at the cluster barrier".into(),
                    (Status::AwaitsPredecessor, _) => "wait for the previous kernel".into(),
                    (Status::Polls, Some(address)) => format!("poll {address:#x}"),
                    (Status::Polls, None) => "poll shared memory or the clock".into(),
                    (Status::Exited, _) => "have exited".into(),
                };
                let _ = write!(line, " {count} threads (first: {first}) {what};");
            }
            line
        })
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let bodies = self.threads.iter_mut().filter_map(|thread| thread.body.take());
        stack::give_back(bodies.map(|mut body| {
            // SAFETY: a thread is unfinished only if the machine has stopped or been dropped. Its
            // stack holds a kernel's plain values and one `Arc`, which leaks. Nothing refers into
            // the stack.
            unsafe { body.force_reset() };
            body.into_stack()
        }));
    }
}
