//! Tests of buffers, groups and graphs that move between streams.
//!
//! A slow kernel holds up the stream that must go first, so a missing wait gives stale values on a
//! GPU. The simulator also reports it as a race.

use std::panic::resume_unwind;
use std::sync::Barrier;
use std::time::Duration;

use anyhow::{Result, ensure};
use warpweld::{
    Buffer, CustomKernel, DecodeScale, Device, Format, Quantized, QuantizedMut, Stream, StreamRef,
    Target,
};
use warpweld_simt::global::DevPtr;
use warpweld_test_kernels::{CopyParams, slow_copy};

use crate::harness::{Machine, Rank, Test, load, refused};

const LEN: usize = 64;
const DELAY: Duration = Duration::from_millis(50);

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("streams/reads_follow_writes", reads_follow_writes),
        Test::on_each_target("streams/writes_follow_all_uses", writes_follow_all_uses),
        Test::alone("streams/readers_overlap", readers_overlap),
        Test::alone("streams/ordered_work_is_not_waited_for", ordered_work_is_not_waited_for),
        Test::alone("streams/dropped_and_borrowed", dropped_and_borrowed),
        Test::alone("streams/random_programs", random_programs),
        Test::alone("streams/threads_share_a_stream", threads_share_a_stream),
        Test::alone("streams/threads_share_a_split_view", threads_share_a_split_view),
        Test::on_each_target("streams/events", events),
        Test::alone("streams/replays_are_ordered", replays_are_ordered),
        Test::alone("streams/during_a_capture", during_a_capture),
        Test::alone("streams/modules_outlive_their_handles", modules_outlive_their_handles),
        Test::threads("streams/collectives", &[2], collectives),
    ]
}

/// A buffer of INT8 codes and a buffer of floats, with the two launches that copy one into the other.
pub struct Pair {
    device: Device,
    codes: Buffer<i8>,
    values: Buffer<f32>,
    one: Buffer<DecodeScale>,
}

impl Pair {
    /// Makes a pair whose codes are 1 and whose values are 0.
    pub fn new(device: &Device) -> Result<Self> {
        device.prepare_format::<f32>(Format::Int8)?;
        let (codes, values) = (device.upload(&[1; LEN])?, device.zeros(LEN)?);
        Ok(Self { device: device.clone(), codes, values, one: device.upload(&[DecodeScale(1.0)])? })
    }

    pub fn decode<'s>(&mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.decode_with(&self.device.clone(), stream)
    }

    pub fn decode_with<'s>(
        &mut self,
        device: &Device,
        stream: impl Into<StreamRef<'s>>,
    ) -> Result<()> {
        let from = Quantized::int8(self.codes.view([LEN])?, self.one.view([1])?);
        Ok(device.dequantize(from, self.values.view_mut([LEN])?).launch(stream)?)
    }

    fn decode_to(&self, values: &mut Buffer<f32>, stream: &Stream) -> Result<()> {
        let from = Quantized::int8(self.codes.view([LEN])?, self.one.view([1])?);
        Ok(self.device.dequantize(from, values.view_mut([LEN])?).launch(stream)?)
    }

    pub fn encode<'s>(&mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        let to = QuantizedMut::int8(self.codes.view_mut([LEN])?, self.one.view([1])?);
        Ok(self.device.quantize(self.values.view([LEN])?, to).launch(stream)?)
    }
}

pub fn slow_kernel(device: &Device) -> Result<CustomKernel<CopyParams>> {
    load(device, &slow_copy)
}

/// Holds up a stream for [`DELAY`].
pub fn delay(kernel: &CustomKernel<CopyParams>, stream: &Stream) -> Result<()> {
    let (from, to, delay_ns) = (DevPtr::NULL, DevPtr::NULL, DELAY.as_nanos() as u32);
    let call = kernel.call(CopyParams { from, to, words: 0, delay_ns }).threads(32);
    // SAFETY: the kernel copies no words, so it touches no memory.
    Ok(unsafe { call.launch(stream) }?)
}

/// What a test needs. All of it is made before the first launch, because allocating can wait for the device.
struct Rig {
    pair: Pair,
    spare: Buffer<f32>,
    streams: [Stream; 3],
    slow: CustomKernel<CopyParams>,
}

fn rig(machine: Machine) -> Result<Rig> {
    let device = machine.device(0)?;
    let streams = [device.stream()?, device.stream()?, device.stream()?];
    let (pair, spare, slow) = (Pair::new(&device)?, device.zeros(LEN)?, slow_kernel(&device)?);
    Ok(Rig { pair, spare, streams, slow })
}

fn holds<T>(buffer: &Buffer<T>, stream: &Stream, value: T) -> Result<()>
where
    T: bytemuck::Pod + PartialEq + std::fmt::Debug,
{
    let found = buffer.read(stream)?;
    ensure!(found.iter().all(|&it| it == value), "{:?} is not {value:?}", &found[..4]);
    Ok(())
}

/// Fails unless the work that `enqueue` puts on `free` ends while `held` is still held up.
fn overtakes(free: &Stream, held: &Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<()> {
    let end = held.record()?;
    enqueue()?;
    let lead = end.since(&free.record()?)?;
    ensure!(lead > DELAY / 10, "a stream waited for work that it does not depend on");
    Ok(())
}

fn reads_follow_writes(machine: Machine) -> Result<()> {
    let Rig { mut pair, mut spare, streams: [a, b, c], slow } = rig(machine)?;
    delay(&slow, &a)?;
    pair.decode(&a)?;
    holds(&pair.values, &b, 1.0)?;

    pair.values.write(&a, &[2.0; LEN])?;
    delay(&slow, &a)?;
    pair.encode(&a)?;
    pair.decode_to(&mut spare, &b)?;
    holds(&spare, &c, 2.0)
}

fn writes_follow_all_uses(machine: Machine) -> Result<()> {
    let Rig { mut pair, mut spare, streams: [a, b, c], slow } = rig(machine)?;
    // The reader that is held up is not the most recent reader.
    delay(&slow, &a)?;
    pair.decode_to(&mut spare, &a)?;
    pair.decode(&b)?;
    pair.codes.write(&c, &[3; LEN])?;
    holds(&spare, &a, 1.0)?;

    // The writer's own stream has to follow a read elsewhere, between two of its writes.
    pair.encode(&a)?;
    delay(&slow, &b)?;
    pair.decode_to(&mut spare, &b)?;
    pair.values.write(&c, &[4.0; LEN])?;
    pair.encode(&a)?;
    holds(&pair.codes, &a, 4)?;
    holds(&spare, &b, 1.0)?;

    delay(&slow, &a)?;
    pair.decode(&a)?;
    pair.values.write(&b, &[5.0; LEN])?;
    a.synchronize()?;
    holds(&pair.values, &a, 5.0)
}

fn readers_overlap(machine: Machine) -> Result<()> {
    let Rig { mut pair, mut spare, streams: [a, b, _], slow } = rig(machine)?;
    delay(&slow, &a)?;
    pair.decode(&a)?;
    overtakes(&b, &a, || pair.decode_to(&mut spare, &b))?;

    // A view that could write counts as a reader once it is lent for reading.
    let Pair { device, codes, values, one } = &mut pair;
    let codes = codes.view_mut([LEN])?;
    let decode = |to: &mut Buffer<f32>, stream: &Stream| {
        let from = Quantized::int8(codes.as_view(), one.view([1])?);
        Ok(device.dequantize(from, to.view_mut([LEN])?).launch(stream)?)
    };
    delay(&slow, &a)?;
    decode(values, &a)?;
    overtakes(&b, &a, || decode(&mut spare, &b))
}

/// Waiting for a stream's later work would deadlock ranks that share weights and a GPU.
fn ordered_work_is_not_waited_for(machine: Machine) -> Result<()> {
    let Rig { mut pair, mut spare, streams: [a, b, c], slow } = rig(machine)?;
    type Order<'a> = &'a dyn Fn(&Pair) -> warpweld::Result<()>;
    let ways: [Order; 5] = [
        &|_| a.synchronize(),
        &|pair| pair.one.read(&a).map(drop),
        &|_| a.record()?.synchronize(),
        &|_| b.wait(&a.record()?),
        &|_| c.wait(&a.record()?).and_then(|()| c.synchronize()),
    ];
    for (value, order) in (1..).zip(ways) {
        pair.values.write(&a, &[value as f32; LEN])?;
        pair.encode(&a)?;
        order(&pair)?;
        delay(&slow, &a)?;
        overtakes(&b, &a, || pair.decode_to(&mut spare, &b))?;
        holds(&spare, &b, value as f32)?;
    }
    Ok(())
}

fn dropped_and_borrowed(machine: Machine) -> Result<()> {
    let Rig { mut pair, streams: [a, b, c], slow, .. } = rig(machine)?;
    delay(&slow, &a)?;
    pair.decode(&a)?;
    drop(a);
    holds(&pair.values, &b, 1.0)?;

    pair.values.write(&b, &[2.0; LEN])?;
    delay(&slow, &b)?;
    pair.encode(&b)?;
    // SAFETY: the stream outlives the loan, and is waited for before the buffers are used again.
    pair.decode(unsafe { StreamRef::from_raw(c.as_raw()) })?;
    c.synchronize()?;
    drop(c);
    holds(&pair.values, &b, 2.0)
}

/// Every step runs on a random stream, and the results must be those of a single stream.
fn random_programs(machine: Machine) -> Result<()> {
    let Rig { mut pair, mut spare, slow, .. } = rig(machine)?;
    // There are more streams than a buffer's usage record has slots, so some streams share a slot.
    let streams = (0..20).map(|_| pair.device.stream()).collect::<Result<Vec<_>, _>>()?;
    let mut random = fastrand::Rng::with_seed(machine.seed);
    let (mut code, mut value, mut copy) = (1, 0, 0);
    for _ in 0..1000 {
        let [stream, other] = [(); 2].map(|()| &streams[[0, 1, 2, 16, 17][random.usize(..5)]]);
        match random.u8(..100) {
            0 => delay(&slow, stream)?,
            1..25 => value = pair.decode(stream).map(|()| code)?,
            25..50 => code = pair.encode(stream).map(|()| value)?,
            50..70 => copy = pair.decode_to(&mut spare, stream).map(|()| code)?,
            70..80 => {
                value = random.i8(-100..100);
                pair.values.write(stream, &[value.into(); LEN])?;
            }
            80..85 => holds(&pair.codes, stream, code)?,
            85..90 => holds(&spare, stream, copy.into())?,
            90..95 => stream.wait(&other.record()?)?,
            _ => stream.synchronize()?,
        }
    }
    holds(&pair.values, &streams[0], value.into())
}

/// One thread's wait for a stream must not mark another thread's concurrent launch as finished.
fn threads_share_a_stream(machine: Machine) -> Result<()> {
    let Rig { mut pair, streams: [a, b, _], .. } = rig(machine)?;
    std::thread::scope(|scope| {
        let launcher = scope.spawn(|| {
            (0..100).try_for_each(|round| {
                pair.codes.write(&b, &[round; LEN])?;
                pair.decode(&a)?;
                holds(&pair.values, &b, round.into())
            })
        });
        while !launcher.is_finished() {
            a.synchronize()?;
        }
        launcher.join().unwrap_or_else(|panic| resume_unwind(panic))
    })
}

/// Two threads write the parts of one view on a stream each, and a read must wait for both.
fn threads_share_a_split_view(machine: Machine) -> Result<()> {
    let Rig { mut pair, streams: [a, b, c], .. } = rig(machine)?;
    let Pair { device, codes, values, one } = &mut pair;
    for round in 0..100 {
        codes.write(&c, &[round; LEN])?;
        let (first, second) = values.view_mut([LEN])?.split_at(0, LEN / 2)?;
        let start = Barrier::new(2);
        let decode = |part, stream: &Stream| {
            start.wait();
            let from = Quantized::int8(codes.view_prefix([LEN / 2])?, one.view([1])?);
            device.dequantize(from, part).launch(stream)
        };
        std::thread::scope(|scope| {
            let other = scope.spawn(|| decode(first, &a));
            decode(second, &b).and(other.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })?;
        holds(values, &c, round.into())?;
    }
    Ok(())
}

/// The library cannot see what a custom kernel uses, so only an event can order such kernels.
fn events(machine: Machine) -> Result<()> {
    let copy_twice = |order: &dyn Fn(&Stream, &Stream) -> warpweld::Result<()>| {
        let Rig { mut pair, mut spare, streams: [a, b, _], slow } = rig(machine)?;
        let mut source = pair.device.upload(&[7.0; LEN])?;
        let mut addresses = Vec::new();
        for buffer in [&mut source, &mut spare, &mut pair.values] {
            addresses.push(DevPtr::new(buffer.view_mut([LEN])?.address()));
        }
        let copy = |step: usize, delay: Duration, stream: &Stream| {
            let (from, to, words) = (addresses[step], addresses[step + 1], LEN as u32);
            let call = slow.call(CopyParams { from, to, words, delay_ns: delay.as_nanos() as u32 });
            // SAFETY: the buffers outlive the run, and only the simulator is left to race.
            unsafe { call.dependent_launch(true).launch(stream) }
        };
        copy(0, DELAY, &a)?;
        order(&a, &b)?;
        copy(1, Duration::ZERO, &b)?;
        b.synchronize()?;
        a.synchronize()?;
        holds(&pair.values, &b, 7.0)
    };
    copy_twice(&|a, b| b.wait(&a.record()?))?;
    copy_twice(&|a, _| a.record()?.synchronize())?;
    if machine.simulated {
        refused(copy_twice(&|a, _| a.record().map(drop)), &["race"])?;
        let (here, there) = (machine.device(0)?.stream()?, machine.device(0)?.stream()?);
        refused(here.wait(&there.record()?), &["`event`"])?;
    }
    Ok(())
}

fn replays_are_ordered(machine: Machine) -> Result<()> {
    let Rig { mut pair, streams: [a, b, c], slow, .. } = rig(machine)?;
    let graph = a.capture(|| pair.decode(&a))?;
    // SAFETY: no other thread uses the buffers.
    let replay = |stream: &Stream| unsafe { graph.launch(stream) };
    delay(&slow, &b)?;
    replay(&b)?;
    holds(&pair.values, &c, 1.0)?;

    delay(&slow, &a)?;
    replay(&a)?;
    pair.codes.write(&b, &[2; LEN])?;
    holds(&pair.values, &c, 1.0)?;

    delay(&slow, &b)?;
    pair.encode(&b)?;
    replay(&a)?;
    holds(&pair.values, &a, 1.0)?;

    // The new buffer may well have the old one's address.
    drop(pair.codes);
    let _successor = pair.device.zeros::<i8>(LEN)?;
    refused(replay(&a), &["`graph`", "dropped"])
}

fn during_a_capture(machine: Machine) -> Result<()> {
    let Rig { mut pair, mut spare, streams: [a, b, _], slow } = rig(machine)?;
    let (event, unused) = (b.record()?, pair.device.zeros::<u8>(1)?);
    pair.values.write(&a, &[2.0; LEN])?;
    delay(&slow, &a)?;
    pair.encode(&a)?;
    let graph = a.capture(|| {
        pair.decode(&a)?;
        // This runs at once, behind what the stream was given before its capture.
        pair.decode_to(&mut spare, &b)?;
        let outcomes = [
            a.synchronize(),
            a.record().map(drop),
            a.wait(&event),
            pair.codes.read(&a).map(drop),
            pair.codes.write(&a, &[0; LEN]),
            a.capture(|| Ok(())).map(drop),
        ];
        drop((unused, slow));
        outcomes.into_iter().try_for_each(|outcome| refused(outcome, &["being captured"]))
    })?;
    holds(&spare, &b, 2.0)?;
    pair.codes.write(&b, &[3; LEN])?;
    // SAFETY: no other thread uses the buffers.
    unsafe { graph.launch(&a) }?;
    holds(&pair.values, &b, 3.0)
}

fn modules_outlive_their_handles(machine: Machine) -> Result<()> {
    let Rig { mut pair, streams: [a, ..], .. } = rig(machine)?;
    let device = pair.device.with_target(Target::Sm80)?;
    let slow = slow_kernel(&device)?;
    let mut launch = || delay(&slow, &a).and_then(|()| pair.decode_with(&device, &a));
    launch()?;
    let graph = a.capture(launch)?;
    drop((slow, device));
    holds(&pair.values, &a, 1.0)?;
    pair.codes.write(&a, &[2; LEN])?;
    // SAFETY: no other thread uses the buffers.
    unsafe { graph.launch(&a) }?;
    holds(&pair.values, &a, 2.0)
}

fn collectives(rank: &Rank) -> Result<()> {
    let (device, a, b) = (&rank.device, &rank.stream, &rank.device.stream()?);
    let (mut x, mut y) = (device.upload(&[1f32; LEN])?, device.upload(&[10f32; LEN])?);
    let (mut group, mut all) = (rank.group(8 * LEN)?, device.zeros::<f32>(2 * LEN)?);
    let mut sum = |x: &mut Buffer<f32>, stream: &Stream| {
        group.release_stream();
        group.all_reduce_in_place(x.view_mut([1, LEN])?).launch(stream)
    };
    let graph = b.capture(|| sum(&mut y, b))?;
    rank.host_barrier()?;

    // These calls have only the group in common. Out of order, one rank's `y` would meet another's `x`.
    rank.delay_in_turn(0, DELAY)?;
    sum(&mut x, a)?;
    sum(&mut y, b)?;
    rank.delay_in_turn(1, DELAY)?;
    sum(&mut x, a)?;
    // SAFETY: no other thread uses the buffer or the group.
    unsafe { graph.launch(b) }?;
    holds(&x, b, 4.0)?;
    holds(&y, a, 40.0)?;

    // A wait between the two launches of a deferred call does not cover the second.
    let sums = group.all_reduce_in_place(x.view_mut([1, LEN])?).launch_deferred(a)?;
    a.synchronize()?;
    rank.delay_in_turn(0, DELAY)?;
    sums.finish()?;
    holds(&x, b, 8.0)?;

    rank.delay_in_turn(1, DELAY)?;
    group.all_gather(x.view([1, LEN])?, all.view_mut([2, LEN])?).launch(a)?;
    x.write(b, &[0.0; LEN])?;
    holds(&all, b, 8.0)?;
    rank.host_barrier()?;
    drop(group);
    // SAFETY: no other thread uses the buffer or the group.
    refused(unsafe { graph.launch(b) }, &["`graph`", "dropped"])
}
