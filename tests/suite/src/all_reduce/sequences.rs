//! Calls that follow each other closely: on a stream, in graphs, and beside other kernels.

use std::time::Duration;

use anyhow::{Context, Error, Result};
use fastrand::Rng;
use warpweld::Algorithm::{LamportOneShot, LamportTwoShot, OneShot, TwoShot};
use warpweld::{Algorithm, Buffer, E4m3, EncodeScale, Group, QuantizedMut, ThreadBootstrap, bf16};
use warpweld_reference::{compare, fp8, fused, sample};

use super::call::{Call, Data, EPS, Method, TYPES, Type};
use super::script::{Script, largest_message};
use super::steps::Steps;
use crate::harness::image::Packing;
use crate::harness::{Machine, Rank, Test, runner};

const LATE: Duration = Duration::from_micros(30);

pub fn tests() -> Vec<Test> {
    vec![
        Test::ranks("long_run", &[4, 2, 8], long_run).on_every_route(),
        Test::ranks("graphs", &[2, 4], graphs).on_every_route(),
        Test::ranks("pdl_pipeline", &[2, 4], pdl_pipeline).on_every_route(),
        Test::alone("many_schedules", many_schedules)
            .on_every_route()
            .only(|machine| machine.simulated && !machine.forced_sm80),
        Test::threads("crowded_gpu", &[2], crowded_gpu).only(|machine| !machine.simulated),
        Test::threads("late_sharer", &[8], late_sharer).only(|machine| !machine.simulated),
        Test::threads("second_stream", &[2], second_stream),
        Test::ranks("two_groups_at_once", &[2, 4], two_groups_at_once).on_every_route(),
    ]
}

/// Many calls, with no wait for the device until the end. Shape, type, method and memory change with
/// periods that share no factor, so that many combinations follow each other.
fn long_run(rank: &Rank) -> Result<()> {
    let methods = [&Method::all()[..], &Method::SUMS[..2]].concat();
    let call = |number: usize| {
        let shape = [[64, 1, 33, 2, 0][number % 5], [64, 264, 7, 512, 40, 1024, 129][number % 7]];
        let steps = [Steps::FUSED, Steps::SUM, Steps::SHARDED, Steps::IN_PLACE][number % 13 % 4];
        let call = Call::new(TYPES[number % 3], shape, methods[number * 4 % 11], steps);
        call.with(Data::Seeded(number as u64)).symmetric(number % 17 % 2 == 1)
    };
    let calls: Vec<_> = (0..rank.machine.scale(400 / rank.world, 10_000)).map(call).collect();
    let mut group = rank.group(largest_message(&calls))?;
    let script = Script::new(rank, &mut group, &calls, Packing::Guarded)?;
    script.run_after(&mut group, |number| rank.delay_in_turn(number, LATE))
}

/// Graphs of one to three calls replay on new data, with eager calls between the replays.
fn graphs(rank: &Rank) -> Result<()> {
    let [lamport, two, lamport_two, one, pull, deferred] = Method::SUMS;
    let captures: [&[Method]; 9] = [
        &[lamport],
        &[one],
        &[deferred],
        &[lamport, lamport_two],
        &[two, one],
        &[Method::AllGather, Method::ReduceScatter],
        &[lamport, deferred, lamport_two],
        &[pull, Method::Barrier, two],
        &[lamport, one, lamport],
    ];
    let mut group = rank.group(1 << 16)?;
    for captured in captures {
        // Two eager calls follow the captured ones. Some replays leave them out.
        let calls = |replay: usize| -> Vec<Call> {
            let call = |(number, &method): (usize, &Method)| {
                let data = Data::Seeded((8 * replay + number) as u64);
                let call = Call::new(Type::Bf16, [1 + number % 3, 256], method, Steps::FUSED);
                call.with(data).symmetric(method == two || method == pull)
            };
            captured.iter().chain(&[lamport, one]).enumerate().map(call).collect()
        };
        let count = captured.len();
        let mut script = Script::new(rank, &mut group, &calls(0)[..count], Packing::Guarded)?;
        let mut eager = [
            Script::new(rank, &mut group, &calls(0)[count..][..1], Packing::Guarded)?,
            Script::new(rank, &mut group, &calls(0)[count + 1..], Packing::Guarded)?,
        ];
        let graph = rank.stream.capture(|| {
            (0..count).try_for_each(|number| script.launch(number, &mut group, &rank.stream))
        })?;
        for replay in 0..rank.machine.scale(7, 100) {
            let calls = calls(replay);
            script.refill(&calls[..count])?;
            rank.delay_in_turn(replay, LATE)?;
            // SAFETY: the script and the group outlive the wait in `check`.
            unsafe { graph.launch(&rank.stream) }?;
            script.check(&mut group)?;
            if let Some(eager) = eager.get_mut(replay % 3) {
                eager.refill(&calls[count + replay % 3..][..1])?;
                eager.run(&mut group)?;
            }
        }
    }
    Ok(())
}

/// Every method runs back to back, with a late rank, under many seeds of the simulator.
fn many_schedules(machine: Machine) -> Result<()> {
    const SEEDS: u64 = 40;
    (0..SEEDS).try_for_each(|number| {
        let (seed, world) = (machine.seed * SEEDS + number, 2 + number as usize % 3);
        let body = |rank: &Rank| {
            let (mut rng, all_steps) = (Rng::with_seed(rank.machine.seed), Steps::all());
            let mut calls = Vec::new();
            for method in Method::all() {
                let shape = [rng.usize(1..6), [32, 288, 45][rng.usize(..3)]];
                let drawn = Call::draw(&mut rng, shape, &all_steps);
                calls.push(Call {
                    symmetric: drawn.symmetric,
                    ..Call::new(drawn.element, shape, method, drawn.steps)
                });
            }
            rng.shuffle(&mut calls);
            let mut group = rank.group(largest_message(&calls))?;
            let script = Script::new(rank, &mut group, &calls, Packing::Guarded)?;
            script.run_after(&mut group, |number| rank.delay_in_turn(number / 2, LATE))
        };
        runner::on_threads(Machine { seed, ..machine }, world, body)
            .with_context(|| format!("seed {seed}"))
    })
}

/// A slow producer, two fused calls and a consumer, each of which may start early under PDL.
struct Pipeline {
    shape: [usize; 2],
    staged: Buffer<bf16>,
    x: Buffer<bf16>,
    residual: Buffer<bf16>,
    gamma: Buffer<bf16>,
    between: Buffer<bf16>,
    scale: Buffer<EncodeScale>,
    codes: Buffer<E4m3>,
    consumed: Buffer<u8>,
}

impl Pipeline {
    const MULTIPLIER: f32 = 20.0;

    fn new(rank: &Rank, group: &mut Group, shape @ [tokens, hidden]: [usize; 2]) -> Result<Self> {
        let (device, len) = (&rank.device, tokens * hidden);
        Ok(Self {
            shape,
            staged: device.zeros(len)?,
            x: group.symmetric_zeros(rank.bootstrap, len)?,
            residual: device.zeros(len)?,
            gamma: device.zeros(hidden)?,
            between: device.zeros(len)?,
            scale: device.upload(&[EncodeScale(Self::MULTIPLIER)])?,
            codes: device.zeros(len)?,
            consumed: device.zeros(len)?,
        })
    }

    /// Writes new inputs, and NaN to everything else. Returns what the consumer should get.
    fn fill(&mut self, rank: &Rank, round: u64) -> Result<Vec<u8>> {
        let (len, stream) = (self.x.len(), &rank.stream);
        let values = |number: usize, len| sample::activations(100 * round + number as u64, len);
        let (residual, gamma) = (values(98, len), values(99, self.shape[1]));
        self.staged.write(stream, &values(rank.index, len))?;
        self.residual.write(stream, &residual)?;
        self.gamma.write(stream, &gamma)?;
        self.x.write(stream, &vec![bf16::NAN; len])?;
        self.between.write(stream, &vec![bf16::NAN; len])?;
        self.codes.write(stream, &vec![E4m3(0x7F); len])?;
        self.consumed.write(stream, &vec![0x7F; len])?;

        let sum = fused::sum((0..rank.world).map(|rank| values(rank, len)));
        let z = fused::add_residual(&sum, &residual);
        let between = fused::rms_norm(&z, &gamma, None, EPS);
        let z = fused::add_residual(&fused::sum((0..rank.world).map(|_| &between)), &z);
        Ok(fp8::quantize(&fused::rms_norm(&z, &gamma, None, EPS), Self::MULTIPLIER))
    }

    fn enqueue(&mut self, rank: &Rank, group: &mut Group, by: [Algorithm; 2]) -> Result<()> {
        let (shape, len, gamma) = (self.shape, self.x.len(), self.gamma.view([self.shape[1]])?);
        let (from, to) = (self.staged.view([len])?.address(), self.x.view([len])?.address());
        // SAFETY: both buffers have `2 * len` bytes, and dropping either waits for the device.
        unsafe { rank.copy_late(from, to, 2 * len, LATE * (1 + rank.index as u32)) }?;
        group
            .all_reduce(self.x.view(shape)?)
            .add_residual(self.residual.view_mut(shape)?)
            .rms_norm(gamma, EPS)
            .output(self.between.view_mut(shape)?)
            .algorithm(by[0])
            .launch(&rank.stream)?;
        group
            .all_reduce(self.between.view(shape)?)
            .add_residual(self.residual.view_mut(shape)?)
            .rms_norm(gamma, EPS)
            .quantize(QuantizedMut::fp8(self.codes.view_mut(shape)?, self.scale.view([1])?))
            .algorithm(by[1])
            .launch(&rank.stream)?;
        let (from, to) = (self.codes.view([len])?.address(), self.consumed.view([len])?.address());
        // SAFETY: both buffers have `len` bytes, and dropping either waits for the device.
        unsafe { rank.copy_late(from, to, len, Duration::ZERO) }
    }
}

fn pdl_pipeline(rank: &Rank) -> Result<()> {
    let (shape, rounds) = rank.machine.scale(([3, 1024], 4), ([8, 8192], 20));
    let mut group = rank.group(2 * shape[0] * shape[1])?;
    let mut pipeline = Pipeline::new(rank, &mut group, shape)?;
    let ring =
        [LamportOneShot, LamportOneShot, TwoShot, TwoShot, LamportTwoShot, OneShot, LamportOneShot];
    for &by in ring.array_windows() {
        rank.host_barrier()?;
        let graph = rank.stream.capture(|| pipeline.enqueue(rank, &mut group, by))?;
        for round in 0..rounds {
            let expected = pipeline.fill(rank, round)?;
            rank.host_barrier()?;
            if round % 2 == 0 {
                pipeline.enqueue(rank, &mut group, by)?;
            } else {
                // SAFETY: the pipeline and the group outlive the wait below.
                unsafe { graph.launch(&rank.stream) }?;
            }
            group.synchronize(&rank.stream)?;
            let consumed = pipeline.consumed.read(&rank.stream)?;
            compare::same_bytes("consumed", &consumed, &expected).map_err(Error::msg)?;
        }
    }
    Ok(())
}

/// Rank 0 spins with CTAs on every SM, while rank 1 first runs every kernel in another group.
fn crowded_gpu(rank: &Rank) -> Result<()> {
    let bootstrap = ThreadBootstrap::create(1)?.remove(0);
    let alone = Rank::new(rank.machine, rank.device.clone(), &bootstrap)?;
    let shapes = [[1, 8], [3, 45], [64, 8192]];
    let fused = |method| shapes.map(|shape| Call::new(Type::Bf16, shape, method, Steps::FUSED));
    let others: Vec<_> = Method::all().into_iter().flat_map(fused).collect();
    let mut other_group = alone.group(largest_message(&others))?;
    let mut others = Script::new(&alone, &mut other_group, &others, Packing::Guarded)?;
    let mut group = rank.group_with(&Rank::options(1 << 22).timeout(Duration::from_secs(5)))?;
    for (shape, steps) in
        [([400, 7], Steps::FUSED), ([400, 256], Steps::SUM), ([1, 1 << 17], Steps::SUM)]
    {
        others.rewind()?;
        let call = Call::new(Type::Bf16, shape, LamportOneShot, steps);
        let script = Script::new(rank, &mut group, &[call], Packing::Guarded)?;
        if rank.index == 1 {
            std::thread::sleep(Duration::from_millis(50));
            others.run(&mut other_group)?;
        }
        script.run(&mut group)?;
        rank.host_barrier()?;
    }
    Ok(())
}

/// All ranks share a GPU. All but one are already spinning, in many CTAs of one warp, when the last starts
/// its call with a copy in wide CTAs. Grids that would keep that copy out stall only under memcheck.
fn late_sharer(rank: &Rank) -> Result<()> {
    let narrow = |element| {
        let call = move |method| Call::new(element, [300, 32], method, Steps::FUSED);
        Method::all().into_iter().map(call)
    };
    let calls: Vec<_> = TYPES.into_iter().flat_map(narrow).collect();
    let mut group = rank.group(largest_message(&calls))?;
    Script::new(rank, &mut group, &calls, Packing::Guarded)?.run_after(&mut group, |_| {
        if rank.index == 0 {
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    })
}

/// A group orders its calls even when they are on different streams.
fn second_stream(rank: &Rank) -> Result<()> {
    let calls = [Call::new(Type::F16, [2, 64], Algorithm::Auto, Steps::FUSED); 3];
    let (mut group, other) = (rank.group(256)?, rank.device.stream()?);
    let script = Script::new(rank, &mut group, &calls, Packing::Guarded)?;
    rank.delay_in_turn(0, Duration::from_millis(20))?;
    script.launch(0, &mut group, &rank.stream)?;
    script.launch(1, &mut group, &other)?;
    // After a call on a `Stream`, this must not lose the order between the calls.
    group.release_stream();
    script.launch(2, &mut group, &rank.stream)?;
    script.check(&mut group)
}

/// The ranks start the two groups' calls in opposite orders, with grids as large as they get.
fn two_groups_at_once(rank: &Rank) -> Result<()> {
    let shape = rank.machine.scale([8, 2048], [160, 8192]);
    let calls = |first: usize| -> Vec<Call> {
        let call = |number: usize| {
            let call = Call::new(Type::Bf16, shape, Method::SUMS[number % 6], Steps::FUSED);
            call.with(Data::Seeded(number as u64)).symmetric(number % 6 != 1 || first == 0)
        };
        (first..first + 6).map(call).collect()
    };
    let bytes = largest_message(&calls(0));
    let (mut groups, other) = ([rank.group(bytes)?, rank.group(bytes)?], rank.device.stream()?);
    let streams = [&rank.stream, &other];
    let scripts = [
        Script::new(rank, &mut groups[0], &calls(0), Packing::Guarded)?,
        Script::new(rank, &mut groups[1], &calls(7), Packing::Guarded)?,
    ];
    for which in [rank.index % 2, 1 - rank.index % 2] {
        let (script, group) = (&scripts[which], &mut groups[which]);
        (0..6).try_for_each(|number| script.launch(number, group, streams[which]))?;
    }
    other.synchronize()?;
    scripts.iter().zip(&mut groups).try_for_each(|(script, group)| script.check(group))
}
