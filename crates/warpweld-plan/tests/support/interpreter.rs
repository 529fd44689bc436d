//! Runs a program on random schedules, one load or store at a time. It shares nothing with the checker.
//!
//! A granule is one number. Ranks make several calls of different sizes with nothing between them, and
//! spoil their buffers as soon as they have read a result.

use std::collections::{HashMap, VecDeque};

use fastrand::Rng;
use warpweld_plan::program::{
    Action, Area, Collective, Extent, GRANULE, Owner, Program, Reduction, Run, Step,
};

const CALLS: usize = 5;
const MOST_GRANULES: usize = 7;
/// Granules in a round of the pipeline whose unit is least.
const LEAST_UNIT: u64 = 2;

/// Outputs by call, size and rank. Where no collective is named, schedules must agree on them.
type Results = HashMap<[usize; 3], Vec<u64>>;

/// The first wrong result or deadlock in this many schedules.
pub fn find_fault(program: &Program, schedules: u64) -> Option<String> {
    let mut results = Results::new();
    (0..schedules).find_map(|seed| {
        let fault = Machine::new(program, seed, &mut results).run().err()?;
        Some(format!("schedule {seed}: {fault}"))
    })
}

#[derive(Clone, Copy)]
enum Instruction {
    /// An address, how it joins the register, and whether it waits for the flag.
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
    /// Granules in a chunk, for each call.
    sizes: [usize; CALLS],
    /// Granules in each of a rank's six regions.
    region: usize,
    /// Values, and the calls that stored them.
    memory: Vec<(u64, usize)>,
    /// Each rank has this many channel, semaphore and barrier counters, and this many port actors.
    stride: usize,
    counters: Vec<u32>,
    actors: Vec<Actor>,
    /// The call that each rank is in, counting from 1.
    calls: Vec<usize>,
}

fn datum(call: usize, rank: usize, index: usize) -> u64 {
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
        let region = *program.chunks.iter().max().unwrap() as usize * MOST_GRANULES;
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
        let sizes = [0; CALLS].map(|_| rng.choice([1, 1, 2, 3, MOST_GRANULES]).unwrap());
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

    /// Always runs the first actor that can go on, so that the last ones fall far behind.
    fn run(mut self) -> Result<(), String> {
        let is_port = |actor: usize| {
            let channels = &self.program.ranks[actor / self.stride].channels;
            channels.get(actor % self.stride).is_some_and(|channel| channel.is_port)
        };
        let mut order: Vec<_> = (0..self.actors.len())
            .filter(|&actor| self.actors[actor].is_block || is_port(actor))
            .collect();
        self.rng.shuffle(&mut order);
        (0..self.calls.len()).try_for_each(|rank| self.turn_over(rank))?;
        let patience = self.rng.choice([2, 8, 64]).unwrap();
        while let Some(place) = order.iter().position(|&actor| self.advance(actor)) {
            let actor = order[place];
            let burst = self.rng.usize(..patience);
            if (0..burst).all(|_| self.advance(actor)) && self.rng.bool() {
                order.remove(place);
                order.insert(self.rng.usize(..=order.len()), actor);
            }
            if self.actors[actor].is_block && self.actors[actor].code.is_empty() {
                self.turn_over(self.actors[actor].rank)?;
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

    /// Plays the caller: once the rank's blocks are done, takes the result and starts the next call.
    fn turn_over(&mut self, rank: usize) -> Result<(), String> {
        let blocks: Vec<_> = (0..self.actors.len())
            .filter(|&at| self.actors[at].is_block && self.actors[at].rank == rank)
            .collect();
        while self.calls[rank] <= CALLS && blocks.iter().all(|&at| self.actors[at].code.is_empty())
        {
            if self.calls[rank] > 0 && !self.has_result(rank) {
                return Err(format!("rank {rank} has a wrong result in call {}", self.calls[rank]));
            }
            self.memory[rank * 6 * self.region..][..2 * self.region]
                .fill((datum(0, rank, self.calls[rank]), 0));
            self.calls[rank] += 1;
            let call = self.calls[rank];
            if call > CALLS {
                break;
            }
            let input = self.address(call, rank, Area::Input, 0);
            for index in 0..self.program.chunks[0] as usize * self.sizes[call - 1] {
                self.memory[input + index].0 = datum(call, rank, index);
            }
            let barriers = (rank * 3 + 2) * self.stride;
            self.counters[barriers..][..self.stride].fill(0);
            for (&actor, steps) in blocks.iter().zip(&self.program.ranks[rank].blocks) {
                let meetings = vec![0; self.stride];
                let mut compiler =
                    Compiler { machine: self, call, rank, meetings, code: Vec::new() };
                compiler.steps(steps, 0, usize::MAX);
                self.actors[actor].code = compiler.code.into();
            }
        }
        Ok(())
    }

    fn has_result(&mut self, rank: usize) -> bool {
        let (call, ranks) = (self.calls[rank], self.calls.len());
        let [input, output, ..] = self.program.chunks.map(|n| n as usize * self.sizes[call - 1]);
        let found = &self.memory[self.address(call, rank, Area::Output, 0)..][..output];
        let is =
            |expected: &dyn Fn(usize) -> u64| (0..output).all(|at| found[at].0 == expected(at));
        let is_reduced = |start: usize| {
            [Reduction::Sum, Reduction::Min, Reduction::Max].into_iter().any(|by| {
                let inputs = |at| (0..ranks).map(move |peer| datum(call, peer, start + at));
                is(&|at| inputs(at).reduce(|a, b| combine(a, b, by)).unwrap())
            })
        };
        let part = input / ranks;
        match self.program.collective {
            Collective::AllReduce => is_reduced(0),
            Collective::ReduceScatter => is_reduced(rank * part),
            Collective::AllGather => is(&|at| datum(call, at / input, at % input)),
            Collective::AllToAll => is(&|at| datum(call, at / part, rank * part + at % part)),
            Collective::SendReceive | Collective::Broadcast => {
                (0..ranks).any(|peer| is(&|at| datum(call, peer, at)))
            }
            _ => {
                let found: Vec<_> = found.iter().map(|granule| granule.0).collect();
                *self.results.entry([call, input, rank]).or_insert(found.clone()) == found
            }
        }
    }

    fn address(&self, call: usize, rank: usize, area: Area, chunk: u32) -> usize {
        let Program { in_place, collective, chunks, doubles_scratch, .. } = *self.program;
        let (region, first) = match (area, collective) {
            (Area::Scratch, _) => (2 + call % 2 * usize::from(doubles_scratch), 0),
            (Area::Packets, _) => (4 + call % 2, 0),
            _ if !in_place => (area as usize, 0),
            (Area::Input, Collective::AllGather) => (0, chunks[0]),
            (Area::Output, Collective::ReduceScatter) => (0, chunks[1]),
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
    /// Arrivals at each barrier that the block has waited for.
    meetings: Vec<u32>,
    code: Vec<Instruction>,
}

impl Compiler<'_, '_> {
    /// Compiles the `length` granules of each run from `start`.
    fn steps(&mut self, steps: &[Step], start: usize, length: usize) {
        let (program, stride, rank) = (self.machine.program, self.machine.stride, self.rank);
        let counter = |rank: usize, kind: usize, id: u32| (rank * 3 + kind) * stride + id as usize;
        let port = |id: u32| rank * stride + id as usize;
        for step in steps {
            let mut each = |ids: &[u32], instruction: &dyn Fn(u32) -> Instruction| {
                self.code.extend(ids.iter().map(|&id| instruction(id)));
            };
            match &step.action {
                Action::Nothing => {}
                Action::Wait(ids) => each(ids, &|id| Instruction::Take(counter(rank, 0, id))),
                Action::Release(ids) => each(ids, &|id| Instruction::Add(counter(rank, 1, id))),
                Action::Acquire(ids) => each(ids, &|id| Instruction::Take(counter(rank, 1, id))),
                Action::Flush(ids) => each(ids, &|id| Instruction::Drain(port(id))),
                &Action::Barrier(id) => {
                    let (at, arrivals) = (counter(rank, 2, id), &mut self.meetings[id as usize]);
                    *arrivals += program.ranks[rank].barriers[id as usize];
                    self.code.extend([Instruction::Add(at), Instruction::Reach(at, *arrivals)]);
                }
                Action::Signal(ids) => {
                    for &id in ids {
                        let channel = program.ranks[rank].channels[id as usize];
                        self.code
                            .extend(channel.is_port.then_some(Instruction::Queue(port(id), 1)));
                        let far_end = counter(channel.peer as usize, 0, channel.far_end.unwrap());
                        self.code.push(Instruction::Add(far_end));
                    }
                }
                Action::Move(data) => {
                    let (from, mut to) =
                        (self.places(&data.sources), self.places(&data.destinations));
                    for at in self.granules(data.extent, start, length) {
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
                    let [from, to] = [copy.from, copy.to].map(|run| self.places(&[run])[0].0);
                    let granules = self.granules(copy.extent, start, length);
                    let awaited = granules.iter().filter(|_| copy.awaits_packets);
                    self.code.extend(awaited.map(|at| Instruction::Load(from + at, None, true)));
                    self.code.push(Instruction::Queue(port(copy.channel), granules.len()));
                    self.code
                        .extend(granules.iter().map(|at| Instruction::Copy(from + at, to + at)));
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

    /// Where each run starts on each rank that has it, and whether it holds packets.
    fn places(&self, runs: &[Run]) -> Vec<(usize, bool)> {
        let mut places = Vec::new();
        for &Run { owner, area, chunk } in runs {
            let ranks = match owner {
                Owner::Rank(rank) => vec![rank],
                Owner::Group(group) => self.machine.program.groups[group as usize].clone(),
            };
            let address = |rank| self.machine.address(self.call, rank as usize, area, chunk);
            places.extend(ranks.into_iter().map(|rank| (address(rank), area == Area::Packets)));
        }
        places
    }

    /// The granules of a run that a step moves, in random order.
    fn granules(&mut self, extent: Extent, start: usize, length: usize) -> Vec<usize> {
        let whole = extent.chunks as usize * self.machine.sizes[self.call - 1];
        let share = extent.share_of(length.min(whole.saturating_sub(start)) as u64 * GRANULE);
        let granules = (share.start / GRANULE..share.end / GRANULE).map(|at| start + at as usize);
        let mut granules: Vec<_> = granules.collect();
        self.machine.rng.shuffle(&mut granules);
        granules
    }
}
