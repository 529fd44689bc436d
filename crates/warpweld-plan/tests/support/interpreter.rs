//! Runs a program on random schedules, one load or store at a time. It shares no code with the
//! checker, and so serves as the checker's oracle.
//!
//! One number stands for 16 bytes of data, which is called an element here. Ranks make several
//! calls of different sizes back to back, and overwrite their buffers as soon as they have read a
//! result.

use std::collections::{HashMap, VecDeque};

use fastrand::Rng;
use warpweld_plan::program::{
    Action, BufferType, CHUNK_ALIGNMENT, ChunkRef, Collective, Extent, Owner, Program, Reduction,
    Step,
};

const CALLS: usize = 5;
const MAX_ELEMENTS: usize = 7;
/// The number of elements in a round of the pipeline with the smallest unit.
const LEAST_UNIT: u64 = 2;

/// The outputs by call, size and rank. For a custom collective, all schedules must agree on them.
type Results = HashMap<[usize; 3], Vec<u64>>;

/// Returns the first wrong result or deadlock in this many schedules.
pub fn find_fault(program: &Program, schedules: u64) -> Option<String> {
    let mut results = Results::new();
    (0..schedules).find_map(|seed| {
        let fault = Machine::new(program, seed, &mut results).run().err()?;
        Some(format!("schedule {seed}: {fault}"))
    })
}

#[derive(Clone, Copy)]
enum Instruction {
    /// Loads from an address. The other fields are how the value combines with the register, and
    /// whether the load waits for the flag.
    Load(usize, Option<Reduction>, bool),
    Store(usize),
    /// Moves a value with its flag.
    Copy(usize, usize),
    Add(usize),
    Take(usize),
    /// Waits until a counter has reached a value.
    Reach(usize, u32),
    /// Moves this many of the following instructions to a port's actor.
    Queue(usize, usize),
    Drain(usize),
}

/// A block or a port channel.
#[derive(Default)]
struct Actor {
    rank: usize,
    is_block: bool,
    code: VecDeque<Instruction>,
    register: u64,
}

struct Machine<'a> {
    program: &'a Program,
    results: &'a mut Results,
    rng: Rng,
    /// The number of elements in a chunk, for each call.
    sizes: [usize; CALLS],
    /// The number of elements in each of a rank's six regions.
    region: usize,
    /// Each value, with the call that stored it.
    memory: Vec<(u64, usize)>,
    /// Each rank has this many channel, semaphore and barrier counters, and this many port actors.
    stride: usize,
    counters: Vec<u32>,
    actors: Vec<Actor>,
    /// The call that each rank is in, counting from 1.
    calls: Vec<usize>,
}

fn test_value(call: usize, rank: usize, index: usize) -> u64 {
    Rng::with_seed((call << 48 | rank << 40 | index) as u64).u64(..)
}

fn combine(a: u64, b: u64, reduction: Reduction) -> u64 {
    match reduction {
        Reduction::Min => a.min(b),
        Reduction::Max => a.max(b),
        _ => a.wrapping_add(b),
    }
}

impl<'a> Machine<'a> {
    fn new(program: &'a Program, seed: u64, results: &'a mut Results) -> Self {
        let mut rng = Rng::with_seed(seed);
        let ranks = program.ranks.len();
        let region = *program.chunks.iter().max().unwrap() as usize * MAX_ELEMENTS;
        let lengths = program
            .ranks
            .iter()
            .map(|r| r.channels.len().max(r.semaphores.len()).max(r.barriers.len()));
        let stride = lengths.max().unwrap();
        let mut actors: Vec<_> = (0..ranks * stride).map(|_| Actor::default()).collect();
        let mut counters = vec![0; ranks * 3 * stride];
        for (rank, part) in program.ranks.iter().enumerate() {
            counters[(rank * 3 + 1) * stride..][..part.semaphores.len()]
                .copy_from_slice(&part.semaphores);
            actors.extend(part.blocks.iter().map(|_| Actor {
                rank,
                is_block: true,
                ..Actor::default()
            }));
        }
        let sizes = [0; CALLS].map(|_| rng.choice([1, 1, 2, 3, MAX_ELEMENTS]).unwrap());
        let memory = vec![(0, 0); ranks * 6 * region];
        Self {
            program,
            results,
            rng,
            sizes,
            region,
            memory,
            stride,
            counters,
            actors,
            calls: vec![0; ranks],
        }
    }

    /// Always advances the first actor that is not blocked, so that the last actors fall far
    /// behind.
    fn run(mut self) -> Result<(), String> {
        let is_port = |actor: usize| {
            let channels = &self.program.ranks[actor / self.stride].channels;
            channels.get(actor % self.stride).is_some_and(|channel| channel.is_port)
        };
        let mut order: Vec<_> = (0..self.actors.len())
            .filter(|&actor| self.actors[actor].is_block || is_port(actor))
            .collect();
        self.rng.shuffle(&mut order);
        (0..self.calls.len()).try_for_each(|rank| self.next_call(rank))?;
        let patience = self.rng.choice([2, 8, 64]).unwrap();
        while let Some(place) = order.iter().position(|&actor| self.advance(actor)) {
            let actor = order[place];
            let burst = self.rng.usize(..patience);
            if (0..burst).all(|_| self.advance(actor)) && self.rng.bool() {
                order.remove(place);
                order.insert(self.rng.usize(..=order.len()), actor);
            }
            if self.actors[actor].is_block && self.actors[actor].code.is_empty() {
                self.next_call(self.actors[actor].rank)?;
            }
        }
        if self.calls.iter().all(|&call| call > CALLS) { Ok(()) } else { Err("deadlock".into()) }
    }

    fn advance(&mut self, index: usize) -> bool {
        let actor = &self.actors[index];
        let (Some(&next), call) = (actor.code.front(), self.calls[actor.rank]) else {
            return false;
        };
        let is_blocked = match next {
            Instruction::Load(address, _, awaits) => awaits && self.memory[address].1 != call,
            Instruction::Take(counter) => self.counters[counter] == 0,
            Instruction::Reach(counter, value) => self.counters[counter] < value,
            Instruction::Drain(port) => !self.actors[port].code.is_empty(),
            _ => false,
        };
        if is_blocked {
            return false;
        }
        let actor = &mut self.actors[index];
        actor.code.pop_front();
        match next {
            Instruction::Load(address, reduction, _) => {
                let value = self.memory[address].0;
                actor.register = reduction.map_or(value, |by| combine(actor.register, value, by));
            }
            Instruction::Store(address) => self.memory[address] = (actor.register, call),
            Instruction::Copy(from, to) => self.memory[to] = self.memory[from],
            Instruction::Add(counter) => self.counters[counter] += 1,
            Instruction::Take(counter) => self.counters[counter] -= 1,
            Instruction::Queue(port, count) => {
                let requests: Vec<_> = actor.code.drain(..count).collect();
                self.actors[port].code.extend(requests);
            }
            Instruction::Reach(..) | Instruction::Drain(_) => {}
        }
        true
    }

    /// Acts as the caller. Once the rank's blocks are done, it checks the result and starts the
    /// next call.
    fn next_call(&mut self, rank: usize) -> Result<(), String> {
        let blocks: Vec<_> = (0..self.actors.len())
            .filter(|&at| self.actors[at].is_block && self.actors[at].rank == rank)
            .collect();
        while self.calls[rank] <= CALLS && blocks.iter().all(|&at| self.actors[at].code.is_empty())
        {
            if self.calls[rank] > 0 && !self.has_result(rank) {
                return Err(format!("rank {rank} has a wrong result in call {}", self.calls[rank]));
            }
            self.memory[rank * 6 * self.region..][..2 * self.region]
                .fill((test_value(0, rank, self.calls[rank]), 0));
            self.calls[rank] += 1;
            let call = self.calls[rank];
            if call > CALLS {
                break;
            }
            let input = self.address(call, rank, BufferType::Input, 0);
            for index in 0..self.program.chunks[0] as usize * self.sizes[call - 1] {
                self.memory[input + index].0 = test_value(call, rank, index);
            }
            let barriers = (rank * 3 + 2) * self.stride;
            self.counters[barriers..][..self.stride].fill(0);
            for (&actor, steps) in blocks.iter().zip(&self.program.ranks[rank].blocks) {
                let arrivals_seen = vec![0; self.stride];
                let mut compiler =
                    Compiler { machine: self, call, rank, arrivals_seen, code: Vec::new() };
                compiler.steps(steps, 0, usize::MAX);
                self.actors[actor].code = compiler.code.into();
            }
        }
        Ok(())
    }

    fn has_result(&mut self, rank: usize) -> bool {
        let (call, ranks) = (self.calls[rank], self.calls.len());
        let [input, output, ..] = self.program.chunks.map(|n| n as usize * self.sizes[call - 1]);
        let found = &self.memory[self.address(call, rank, BufferType::Output, 0)..][..output];
        let is =
            |expected: &dyn Fn(usize) -> u64| (0..output).all(|at| found[at].0 == expected(at));
        let is_reduced = |start: usize| {
            [Reduction::Sum, Reduction::Min, Reduction::Max].into_iter().any(|by| {
                let inputs = |at| (0..ranks).map(move |peer| test_value(call, peer, start + at));
                is(&|at| inputs(at).reduce(|a, b| combine(a, b, by)).unwrap())
            })
        };
        let part = input / ranks;
        match self.program.collective {
            Collective::AllReduce => is_reduced(0),
            Collective::ReduceScatter => is_reduced(rank * part),
            Collective::AllGather => is(&|at| test_value(call, at / input, at % input)),
            Collective::AllToAll => is(&|at| test_value(call, at / part, rank * part + at % part)),
            Collective::SendReceive | Collective::Broadcast => {
                (0..ranks).any(|peer| is(&|at| test_value(call, peer, at)))
            }
            _ => {
                let found: Vec<_> = found.iter().map(|element| element.0).collect();
                *self.results.entry([call, input, rank]).or_insert(found.clone()) == found
            }
        }
    }

    fn address(&self, call: usize, rank: usize, buffer_type: BufferType, chunk: u32) -> usize {
        let Program { in_place, collective, chunks, doubles_scratch, .. } = *self.program;
        let (region, first) = match (buffer_type, collective) {
            (BufferType::Scratch, _) => (2 + call % 2 * usize::from(doubles_scratch), 0),
            (BufferType::Packets, _) => (4 + call % 2, 0),
            _ if !in_place => (buffer_type as usize, 0),
            (BufferType::Input, Collective::AllGather) => (0, chunks[0]),
            (BufferType::Output, Collective::ReduceScatter) => (0, chunks[1]),
            _ => (0, 0),
        };
        let chunk = rank * first as usize + chunk as usize;
        (rank * 6 + region) * self.region + chunk * self.sizes[call - 1]
    }
}

/// Turns one block's steps into instructions, for one call.
struct Compiler<'a, 'b> {
    machine: &'b mut Machine<'a>,
    call: usize,
    rank: usize,
    /// The number of arrivals at each barrier that the block has waited for.
    arrivals_seen: Vec<u32>,
    code: Vec<Instruction>,
}

impl Compiler<'_, '_> {
    /// Compiles the steps for the `length` elements from `start` in each range.
    fn steps(&mut self, steps: &[Step], start: usize, length: usize) {
        let (program, stride, rank) = (self.machine.program, self.machine.stride, self.rank);
        let counter = |rank: usize, kind: usize, id: u32| (rank * 3 + kind) * stride + id as usize;
        let port = |id: u32| rank * stride + id as usize;
        for step in steps {
            let mut each = |ids: &[u32], instruction: &dyn Fn(u32) -> Instruction| {
                self.code.extend(ids.iter().map(|&id| instruction(id)));
            };
            match &step.action {
                Action::Nop => {}
                Action::Wait(ids) => each(ids, &|id| Instruction::Take(counter(rank, 0, id))),
                Action::Release(ids) => each(ids, &|id| Instruction::Add(counter(rank, 1, id))),
                Action::Acquire(ids) => each(ids, &|id| Instruction::Take(counter(rank, 1, id))),
                Action::Flush(ids) => each(ids, &|id| Instruction::Drain(port(id))),
                &Action::Barrier(id) => {
                    let (at, arrivals) =
                        (counter(rank, 2, id), &mut self.arrivals_seen[id as usize]);
                    *arrivals += program.ranks[rank].barriers[id as usize];
                    self.code.extend([Instruction::Add(at), Instruction::Reach(at, *arrivals)]);
                }
                Action::Signal(ids) => {
                    for &id in ids {
                        let channel = program.ranks[rank].channels[id as usize];
                        self.code
                            .extend(channel.is_port.then_some(Instruction::Queue(port(id), 1)));
                        let peer_end = counter(channel.peer as usize, 0, channel.peer_end.unwrap());
                        self.code.push(Instruction::Add(peer_end));
                    }
                }
                Action::Move(data) => {
                    let (from, mut to) =
                        (self.addresses(&data.sources), self.addresses(&data.destinations));
                    for at in self.elements(data.extent, start, length) {
                        self.code.extend(from.iter().enumerate().map(
                            |(index, &(first, awaits))| {
                                Instruction::Load(
                                    first + at,
                                    (index > 0).then_some(data.reduction),
                                    awaits,
                                )
                            },
                        ));
                        self.machine.rng.shuffle(&mut to);
                        self.code
                            .extend(to.iter().map(|(first, _)| Instruction::Store(first + at)));
                    }
                }
                Action::Send(copy) => {
                    let [from, to] = [copy.from, copy.to].map(|run| self.addresses(&[run])[0].0);
                    let elements = self.elements(copy.extent, start, length);
                    let awaited = elements.iter().filter(|_| copy.awaits_packets);
                    self.code.extend(awaited.map(|at| Instruction::Load(from + at, None, true)));
                    self.code.push(Instruction::Queue(port(copy.channel), elements.len()));
                    self.code
                        .extend(elements.iter().map(|at| Instruction::Copy(from + at, to + at)));
                }
                Action::Pipeline(pipeline) => {
                    let all = program.ranks.iter().flat_map(|rank| &rank.blocks).flatten();
                    let units = all.filter_map(|step| match &step.action {
                        Action::Pipeline(pipeline) => Some(pipeline.unit),
                        _ => None,
                    });
                    let unit = (pipeline.unit / units.min().unwrap() * LEAST_UNIT) as usize;
                    let total = pipeline.chunks as usize * self.machine.sizes[self.call - 1];
                    (0..total)
                        .step_by(unit)
                        .for_each(|start| self.steps(&pipeline.steps, start, unit));
                }
            }
        }
    }

    /// Returns where each range starts on each rank that owns it, and whether it holds packets.
    fn addresses(&self, ranges: &[ChunkRef]) -> Vec<(usize, bool)> {
        let mut addresses = Vec::new();
        for &ChunkRef { owner, buffer_type, chunk } in ranges {
            let ranks = match owner {
                Owner::Rank(rank) => vec![rank],
                Owner::Group(group) => self.machine.program.groups[group as usize].clone(),
            };
            let address = |rank| self.machine.address(self.call, rank as usize, buffer_type, chunk);
            addresses.extend(
                ranks.into_iter().map(|rank| (address(rank), buffer_type == BufferType::Packets)),
            );
        }
        addresses
    }

    /// Returns the elements of a range that a step moves, in random order.
    fn elements(&mut self, extent: Extent, start: usize, length: usize) -> Vec<usize> {
        let whole = extent.chunks as usize * self.machine.sizes[self.call - 1];
        let share =
            extent.share_of(length.min(whole.saturating_sub(start)) as u64 * CHUNK_ALIGNMENT);
        let elements = (share.start / CHUNK_ALIGNMENT..share.end / CHUNK_ALIGNMENT)
            .map(|at| start + at as usize);
        let mut elements: Vec<_> = elements.collect();
        self.machine.rng.shuffle(&mut elements);
        elements
    }
}
