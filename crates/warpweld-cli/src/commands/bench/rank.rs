//! One rank's part in checking and timing a size.

use std::marker::PhantomData;

use anyhow::{Result, anyhow};
use warpweld::{
    Bootstrap, Buffer, DecodeScale, Device, E4m3, Element, Group, QuantizedMut, Stream, Transport,
};
use warpweld_reference::{Storage, fp8, fused, sample};

use super::{Arguments, Operation};

const EPS: f32 = 1e-6;
/// A launch into a full queue blocks the other threads' launches, which its kernels wait for.
const MAX_LEAD: u32 = 128;

/// The slowest rank's time for a call, and all ranks' wrong values if they were counted.
pub struct Measurement {
    pub microseconds: f64,
    pub wrong: Option<u64>,
}

pub struct Rank<'a, T> {
    arguments: &'a Arguments,
    device: &'a Device,
    bootstrap: &'a dyn Bootstrap,
    stream: Stream,
    group: Group,
    element: PhantomData<T>,
}

struct Operands<T> {
    shape: [usize; 2],
    input: Buffer<T>,
    output: Buffer<T>,
    /// Only for `fused`, whose `output` is the new residual.
    fused: Option<Fused<T>>,
}

struct Fused<T> {
    residual: Buffer<T>,
    gamma: Buffer<T>,
    codes: Buffer<E4m3>,
    scales: Buffer<DecodeScale>,
}

/// Seeds after those of the ranks' inputs.
const RESIDUAL_SEED: u64 = 100;
const GAMMA_SEED: u64 = 101;

impl<'a, T: Element + Storage> Rank<'a, T> {
    pub fn new(
        arguments: &'a Arguments,
        device: &'a Device,
        bootstrap: &'a dyn Bootstrap,
        largest: [usize; 2],
    ) -> Result<Self> {
        let group = Group::new(device, bootstrap, &arguments.route.options::<T>(largest))?;
        Ok(Self {
            arguments,
            device,
            bootstrap,
            stream: device.stream()?,
            group,
            element: PhantomData,
        })
    }

    pub fn transport(&self) -> Transport {
        self.group.transport()
    }

    /// Out of place, and then in place.
    pub fn measure(&mut self, shape: [usize; 2]) -> Result<[Measurement; 2]> {
        let expected = (self.arguments.check > 0).then(|| self.expected(shape));
        let mut measure = |in_place| -> Result<Measurement> {
            let mut operands = self.operands(shape)?;
            self.repeat(1, |rank| {
                launch(&mut rank.group, rank.arguments, &mut operands, in_place, &rank.stream)
            })?;
            self.group.synchronize(&self.stream)?;
            let wrong =
                expected.as_ref().map(|e| self.count_wrong(&operands, in_place, e)).transpose()?;
            let microseconds = self.time(&mut operands, in_place)?;
            let all = self.gather([microseconds, wrong.unwrap_or(0) as f64])?;
            Ok(Measurement {
                microseconds: all.iter().map(|rank| rank[0]).fold(0.0, f64::max),
                wrong: wrong.map(|_| all.iter().map(|rank| rank[1] as u64).sum()),
            })
        };
        Ok([measure(false)?, measure(true)?])
    }

    fn operands(&mut self, shape @ [tokens, hidden]: [usize; 2]) -> Result<Operands<T>> {
        let (device, len) = (self.device, tokens * hidden);
        let seeded = |seed, len| device.upload(&sample::activations::<T>(seed, len));
        let fused = || -> Result<_> {
            Ok(Fused {
                residual: seeded(RESIDUAL_SEED, len)?,
                gamma: seeded(GAMMA_SEED, hidden)?,
                codes: device.zeros(len)?,
                scales: device.zeros(tokens)?,
            })
        };
        let input = self.input(self.group.rank(), len);
        let mut operand = |values: &[T]| {
            self.arguments.route.operand(
                (device, &mut self.group, self.bootstrap),
                &self.stream,
                values,
            )
        };
        Ok(Operands {
            shape,
            input: operand(&input)?,
            output: operand(&vec![T::zero(); len])?,
            fused: (self.arguments.operation == Operation::Fused).then(fused).transpose()?,
        })
    }

    /// Small integers, whose sums are exact also in the order of a switch.
    fn input(&self, rank: usize, len: usize) -> Vec<T> {
        let integer = |x: T| T::round_from(x.widen().clamp(-3.0, 3.0).round() + 0.0);
        sample::activations(rank as u64, len).into_iter().map(integer).collect()
    }

    /// The output, and the codes if there are any.
    fn expected(&self, [tokens, hidden]: [usize; 2]) -> (Vec<T>, Vec<u8>) {
        let seeded = |seed| sample::activations::<T>(seed, tokens * hidden);
        let sum = fused::sum((0..self.group.size()).map(|rank| self.input(rank, tokens * hidden)));
        if self.arguments.operation == Operation::AllReduce {
            return (sum, Vec::new());
        }
        let z = fused::add_residual(&sum, &seeded(RESIDUAL_SEED));
        let y = fused::rms_norm(&z, &sample::activations(GAMMA_SEED, hidden), None, EPS);
        (z, fp8::quantize_per_token(&y, hidden).0)
    }

    fn count_wrong(
        &self,
        operands: &Operands<T>,
        in_place: bool,
        (output, codes): &(Vec<T>, Vec<u8>),
    ) -> Result<u64> {
        let written = match &operands.fused {
            _ if !in_place => &operands.output,
            Some(fused) => &fused.residual,
            None => &operands.input,
        };
        let written = written.read(&self.stream)?;
        let mut wrong = written.iter().zip(output).filter(|(a, b)| a.bits() != b.bits()).count();
        if let Some(fused) = &operands.fused {
            let written = fused.codes.read(&self.stream)?;
            wrong += written.iter().zip(codes).filter(|(a, b)| a.0 != **b).count();
        }
        Ok(wrong as u64)
    }

    fn time(&mut self, operands: &mut Operands<T>, in_place: bool) -> Result<f64> {
        let arguments @ &Arguments { iters, warmup_iters, cudagraph, .. } = self.arguments;
        let mut call = |group: &mut Group, stream: &Stream| {
            launch(group, arguments, operands, in_place, stream)
        };
        let capture = || (0..iters).try_for_each(|_| call(&mut self.group, &self.stream));
        let graph = (cudagraph > 0).then(|| self.stream.capture(capture)).transpose()?;
        let mut step = |rank: &mut Self| match &graph {
            // SAFETY: the operands and the group outlive the wait below.
            Some(graph) => Ok(unsafe { graph.launch(&rank.stream) }?),
            None => call(&mut rank.group, &rank.stream),
        };
        let (steps, calls_each) = if cudagraph > 0 { (cudagraph, iters) } else { (iters, 1) };
        self.repeat(warmup_iters.div_ceil(calls_each), &mut step)?;
        let start = self.stream.record()?;
        self.repeat(steps, &mut step)?;
        let end = self.stream.record()?;
        self.group.synchronize(&self.stream)?;
        Ok(end.since(&start)?.as_secs_f64() * 1e6 / f64::from(steps) / f64::from(calls_each))
    }

    /// Ranks start together, so that none is still allocating when another's kernel waits for it.
    fn repeat(&mut self, times: u32, mut step: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        for done in 0..times {
            if done % MAX_LEAD == 0 {
                self.gather([0.0; 2])?;
            }
            step(self)?;
        }
        Ok(())
    }

    fn gather(&self, own: [f64; 2]) -> Result<Vec<[f64; 2]>> {
        let all = self.bootstrap.all_gather(bytemuck::bytes_of(&own));
        Ok(bytemuck::pod_collect_to_vec(&all.map_err(|error| anyhow!(error))?))
    }
}

fn launch<T: Element>(
    group: &mut Group,
    arguments: &Arguments,
    operands: &mut Operands<T>,
    in_place: bool,
    stream: &Stream,
) -> Result<()> {
    let Operands { shape, input, output, fused } = operands;
    let shape @ [tokens, hidden] = *shape;
    let call = match fused {
        None if in_place => group.all_reduce_in_place(input.view_mut(shape)?),
        _ => group.all_reduce(input.view(shape)?),
    };
    let call = call.algorithm(arguments.route.algorithm());
    let call = match fused {
        None if in_place => call,
        None => call.output(output.view_mut(shape)?),
        Some(Fused { residual, gamma, codes, scales }) => {
            let to =
                QuantizedMut::fp8_per_token(codes.view_mut(shape)?, scales.view_mut([tokens])?);
            let call = call.rms_norm(gamma.view([hidden])?, EPS);
            let call = call.quantize(to);
            if in_place {
                call.add_residual(residual.view_mut(shape)?)
            } else {
                call.add_residual_from(residual.view(shape)?).residual_out(output.view_mut(shape)?)
            }
        }
    };
    Ok(call.launch(stream)?)
}
