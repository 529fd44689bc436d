//! Decides which grids start, which clusters become resident and which thread runs next.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cluster::{Cluster, Status};
use crate::machine::{Board, Command};
use crate::memory::AddressSpace;
use crate::{Config, Launch, Traffic};

/// How many blocks a deadlock report describes.
const REPORTED_BLOCKS: usize = 24;

pub(crate) struct Grid {
    launch: Launch,
    id: u64,
    gpu: usize,
    /// Clusters that wait for room, in the order in which they will get it, last first.
    undispatched: Vec<u32>,
    unfinished_clusters: u32,
    /// Blocks that have neither released the kernel's dependents nor exited.
    pub(crate) holding_blocks: u32,
    /// The longest chain of its threads so far. Its other threads do not follow on from that.
    round_trips: u32,
}

#[derive(Default)]
pub(crate) struct Scheduler {
    pub(crate) config: Config,
    pub(crate) rng: fastrand::Rng,
    pub(crate) memory: Arc<AddressSpace>,
    pub(crate) traffic: Vec<Traffic>,
    /// Per stream, the grids that have started, oldest first.
    running: BTreeMap<u64, VecDeque<Grid>>,
    grids_started: u64,
    pub(crate) clusters: Vec<Cluster>,
    /// The running thread: its cluster's position in `clusters`, and its own in that cluster.
    pub(crate) current: Option<(usize, usize)>,
    /// Counts everything that could end a poll.
    pub(crate) changes: u64,
    /// The device clock. It only runs while no thread can, so a slow CPU expires no deadline.
    pub(crate) clock: Duration,
    pub(crate) fault: Option<String>,
}

impl Scheduler {
    pub(crate) fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// Retires finished work and starts what may follow. Returns whether any command finished.
    pub(crate) fn exchange(&mut self, board: &mut Board) -> bool {
        self.memory = Arc::clone(&board.memory);
        self.traffic.resize(board.traffic.len(), Traffic::default());
        let mut any_finished = false;
        for (&stream, queue) in &mut board.queues {
            let grids = self.running.entry(stream).or_default();
            let before = queue.unfinished;
            while let Some(grid) = grids.pop_front_if(|grid| grid.unfinished_clusters == 0) {
                let trips = &mut self.traffic[grid.gpu].round_trips;
                *trips = grid.round_trips.max(*trips);
                queue.unfinished -= 1;
            }
            while let Some(command) = queue.commands.pop_front_if(|next| may_start(next, grids)) {
                match command {
                    Command::Record(timestamp) => {
                        timestamp.get_or_init(Instant::now);
                        queue.unfinished -= 1;
                    }
                    Command::Run(launch) => {
                        let clusters = launch.blocks / launch.cluster;
                        let mut undispatched: Vec<u32> = (0..clusters).collect();
                        self.rng.shuffle(&mut undispatched);
                        self.grids_started += 1;
                        grids.push_back(Grid {
                            id: self.grids_started,
                            gpu: queue.gpu,
                            undispatched,
                            unfinished_clusters: clusters,
                            holding_blocks: launch.blocks,
                            round_trips: 0,
                            launch,
                        });
                    }
                }
            }
            if queue.unfinished < before {
                any_finished = true;
                self.changes += 1;
            }
        }
        self.running.retain(|_, grids| !grids.is_empty());
        board.queues.retain(|_, queue| queue.unfinished > 0);
        board.traffic.clone_from(&self.traffic);
        any_finished
    }

    /// Makes waiting clusters resident while their GPU has room.
    pub(crate) fn dispatch(&mut self) {
        let mut room = vec![self.config.resident_threads(); self.traffic.len()];
        for cluster in &self.clusters {
            room[cluster.gpu] -= cluster.launch.cluster_threads();
        }
        let mut waiting = Vec::new();
        for (&stream, grids) in &mut self.running {
            let undispatched = grids.iter_mut().filter(|grid| !grid.undispatched.is_empty());
            waiting.extend(undispatched.map(|grid| (stream, grid)));
        }
        self.rng.shuffle(&mut waiting);
        for (stream, grid) in waiting {
            let (size, room) = (grid.launch.cluster_threads(), &mut room[grid.gpu]);
            while let Some(index) = grid.undispatched.pop_if(|_| size <= *room) {
                *room -= size;
                match Cluster::new(&grid.launch, stream, grid.id, grid.gpu) {
                    Ok(mut cluster) => {
                        cluster.index = index;
                        self.clusters.push(cluster);
                    }
                    Err(error) => self.fault = Some(format!("no memory for stacks: {error}")),
                }
            }
        }
    }

    /// Picks a cluster that can run, and readies its polling threads if they may see news.
    pub(crate) fn pick_cluster(&mut self) -> Option<usize> {
        let (clusters, changes) = (&self.clusters, self.changes);
        let those = |test: &dyn Fn(&Cluster) -> bool| -> Vec<usize> {
            (0..clusters.len()).filter(|&index| test(&clusters[index])).collect()
        };
        let ready = those(&|cluster| !cluster.ready.is_empty());
        // Early polls mostly fail, but they are the ones that see half-finished work.
        if !ready.is_empty() && self.rng.u8(..8) != 0 {
            return self.rng.choice(ready);
        }
        let Some(index) = self.rng.choice(those(&|cluster| cluster.polled_at < changes)) else {
            return self.rng.choice(ready);
        };
        let cluster = &mut self.clusters[index];
        cluster.ready.append(&mut cluster.polling);
        cluster.polled_at = u64::MAX;
        Some(index)
    }

    /// Takes a random ready thread of a cluster and makes it current.
    pub(crate) fn pick_thread(&mut self, index: usize) -> Option<usize> {
        let ready = &mut self.clusters[index].ready;
        if ready.is_empty() || self.fault.is_some() {
            return None;
        }
        let thread = ready.swap_remove(self.rng.usize(..ready.len()));
        self.clusters[index].threads[thread].status = Status::Ready;
        self.current = Some((index, thread));
        Some(thread)
    }

    /// The grids that have started on a cluster's stream, and which of them is its own.
    fn grids_of(&mut self, index: usize) -> Option<(&mut VecDeque<Grid>, usize)> {
        let cluster = &self.clusters[index];
        let grids = self.running.get_mut(&cluster.stream)?;
        let position = grids.iter().position(|grid| grid.id == cluster.grid)?;
        Some((grids, position))
    }

    pub(crate) fn has_predecessor(&mut self, index: usize) -> bool {
        self.grids_of(index).is_some_and(|(_, position)| position > 0)
    }

    pub(crate) fn release_dependents(&mut self, index: usize, thread: usize) {
        let (block, _) = self.clusters[index].place(thread);
        let released = &mut self.clusters[index].blocks[block].released_dependents;
        if !std::mem::replace(released, true)
            && let Some((grids, position)) = self.grids_of(index)
        {
            grids[position].holding_blocks -= 1;
        }
    }

    pub(crate) fn exit_thread(&mut self, index: usize, thread: usize) {
        let cluster = &mut self.clusters[index];
        let (block, _) = cluster.place(thread);
        cluster.blocks[block].live_threads -= 1;
        cluster.threads[thread].status = Status::Exited;
        let trips = cluster.threads[thread].trips.longest();
        if cluster.blocks[block].live_threads == 0 {
            self.release_dependents(index, thread);
        }
        if let Some((grids, position)) = self.grids_of(index) {
            grids[position].round_trips = grids[position].round_trips.max(trips);
        }
    }

    pub(crate) fn retire_if_finished(&mut self, index: usize) {
        if self.clusters[index].finished() {
            if let Some((grids, position)) = self.grids_of(index) {
                grids[position].unfinished_clusters -= 1;
            }
            self.clusters.swap_remove(index);
            self.changes += 1;
        }
    }

    /// Whether time or another process could still let some thread go on.
    pub(crate) fn anyone_polls(&self) -> bool {
        self.clusters.iter().any(|cluster| !cluster.polling.is_empty())
    }

    pub(crate) fn deadlock_report(&self) -> String {
        let mut lines: Vec<String> = self.clusters.iter().flat_map(Cluster::waits).collect();
        lines.sort();
        if lines.len() > REPORTED_BLOCKS {
            let rest = lines.split_off(REPORTED_BLOCKS).len();
            lines.push(format!("and {rest} more blocks"));
        }
        for grid in self.running.values().flatten().filter(|grid| !grid.undispatched.is_empty()) {
            let blocks = grid.undispatched.len() * grid.launch.cluster as usize;
            let (name, gpu) = (grid.launch.name, grid.gpu);
            lines.push(format!("`{name}` on GPU {gpu}: {blocks} blocks have no room to start"));
        }
        format!("deadlock\n  {}\n", lines.join("\n  "))
    }
}

fn may_start(command: &Command, running: &VecDeque<Grid>) -> bool {
    match command {
        Command::Run(launch) if launch.dependent => {
            running.iter().all(|grid| grid.holding_blocks == 0)
        }
        _ => running.is_empty(),
    }
}
