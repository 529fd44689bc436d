//! A call of the convolution in any of its forms, and the results that the reference expects of it.

use anyhow::{Error, Result};
use warpweld::untyped::{Conv1dArgs, SequenceBounds};
use warpweld::{DType, Device, Stream};
use warpweld_reference::compare;
use warpweld_reference::mixer::{convolve, history, next_state};

use super::strided::{Strided, random, rounded, rounds_to};
use crate::harness::image::Misalignment;
use crate::ssd::call::Tables;
use crate::ssd::case::Sequence;

/// What an output holds before the call, unless the call is in place.
const UNWRITTEN: f32 = 77.0;
/// The order in memory of `[slots, channels, columns]` that vLLM has by default.
pub const CHANNELS_LAST: [usize; 3] = [0, 2, 1];

#[derive(Clone)]
pub struct ConvCase {
    /// The types of the activations, the weights, the bias and the states.
    pub types: [DType; 4],
    /// The shape of the activations, with two axes or three.
    pub shape: Vec<usize>,
    /// The order in memory of the axes of the input and of the output. With one order, the call is in place.
    pub orders: Vec<Vec<usize>>,
    pub skew: Misalignment,
    pub width: usize,
    pub silu: bool,
    pub has_bias: bool,
    /// The pool's slots and columns. It has one more slot, which is the null slot if there is one.
    pub pool: [usize; 2],
    pub pool_order: [usize; 3],
    pub sequences: Vec<Sequence>,
    /// The offsets to use in place of the sequences' own.
    pub offsets: Option<Vec<i32>>,
    /// Whether the sequences have one length, and the call no offsets.
    pub is_equal: bool,
    /// Whether one strided table gives the slots. The call then has no write slots and no checkpoints.
    pub has_one_table: bool,
    pub has_null_slot: bool,
    pub accepted: Option<Vec<i32>>,
}

/// The values of a case's operands, in row-major order.
pub struct Values {
    input: Vec<f32>,
    weight: Vec<f32>,
    bias: Vec<f32>,
    pool: Vec<f32>,
}

impl ConvCase {
    /// vLLM's call at a decode step: in place, on a pool whose channels come last, with a null slot.
    pub fn decode(dtype: DType, channels: usize, lengths: &[usize]) -> Self {
        Self {
            types: [dtype; 4],
            shape: vec![lengths.iter().sum(), channels],
            orders: vec![vec![0, 1]],
            skew: Misalignment::default(),
            width: 4,
            silu: true,
            has_bias: true,
            pool: [lengths.len(), 3],
            pool_order: CHANNELS_LAST,
            sequences: Sequence::packed(lengths),
            offsets: None,
            is_equal: false,
            has_one_table: true,
            has_null_slot: true,
            accepted: None,
        }
    }

    pub fn channels(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    fn pool_shape(&self) -> [usize; 3] {
        [self.pool[0] + 1, self.channels(), self.pool[1]]
    }

    pub fn sample(&self, rng: &mut fastrand::Rng) -> Values {
        let channels = self.channels();
        let lens = [
            self.shape.iter().product(),
            channels * self.width,
            channels,
            self.pool_shape().iter().product(),
        ];
        let [input, weight, bias, pool] =
            [0, 1, 2, 3].map(|at| random(rng, self.types[at], lens[at], 2.0));
        Values { input, weight, bias, pool }
    }

    /// Runs the call on random values with a lone NaN, and compares its output and its pool with the reference.
    pub fn check(&self, device: &Device, rng: &mut fastrand::Rng) -> Result<()> {
        let (stream, mut values) = (device.stream()?, self.sample(rng));
        if let Some(lone) = values.input.get_mut(5 * self.channels()) {
            *lone = f32::NAN;
        }
        let [output, pool] = self.run(device, &stream, &values, || Ok(()))?;
        let (expected, after) = self.expected(&values);
        compare::all("output", &output, &expected, rounds_to(self.types[0])).map_err(Error::msg)?;
        compare::same_floats("pool", &pool, &after).map_err(Error::msg)
    }

    fn expected(&self, values: &Values) -> (Vec<f64>, Vec<f32>) {
        let (channels, width, [slots, columns]) = (self.channels(), self.width, self.pool);
        let untouched = |&input: &f32| match self.orders.len() {
            _ if self.has_null_slot => 0.0,
            1 => f64::from(input),
            _ => f64::from(UNWRITTEN),
        };
        let (mut output, mut pool) =
            (Vec::from_iter(values.input.iter().map(untouched)), values.pool.clone());
        for (index, sequence) in
            self.sequences.iter().enumerate().filter(|(_, it)| !it.is_padding())
        {
            let accepted = self.accepted.as_ref().map(|counts| counts[index] as usize);
            for channel in 0..channels {
                let state = |slot: usize| (slot * channels + channel) * columns;
                let mut inputs = match sequence.source(slots) {
                    Some(slot) => {
                        history(&values.pool[state(slot)..][..columns], width, accepted).to_vec()
                    }
                    None => vec![0.0; width - 1],
                };
                let places = sequence.tokens.clone().map(|token| token * channels + channel);
                inputs.extend(places.clone().map(|place| values.input[place]));
                let bias = if self.has_bias { values.bias[channel] } else { 0.0 };
                let outputs =
                    convolve(&inputs, &values.weight[channel * width..][..width], bias, self.silu);
                places.zip(outputs).for_each(|(place, value)| output[place] = value);
                let stops = sequence.stops(slots);
                for (at, &(length, slot)) in stops.iter().enumerate() {
                    let Some(slot) = slot else { continue };
                    let speculates = accepted.is_some() && at + 1 == stops.len();
                    let kept = next_state(&inputs[..width - 1 + length], width, speculates);
                    for (to, &input) in pool[state(slot)..].iter_mut().zip(kept) {
                        *to = rounded(self.types[3], input);
                    }
                }
            }
        }
        (output, pool)
    }

    /// Makes the call, calls `launched`, and reads the output and the pool.
    pub fn run(
        &self,
        device: &Device,
        stream: &Stream,
        values: &Values,
        launched: impl FnOnce() -> Result<()>,
    ) -> Result<[Vec<f32>; 2]> {
        let ([dtype, weight_type, bias_type, state_type], skew) = (self.types, self.skew);
        let upload = |order: &[usize], values: &[f32]| {
            Strided::new(device, (dtype, &self.shape), (order, skew), values)
        };
        let mut input = upload(&self.orders[0], &values.input)?;
        let blank = vec![UNWRITTEN; values.input.len()];
        let mut output = self.orders.get(1).map(|order| upload(order, &blank)).transpose()?;
        // Padding that keeps the rows aligned would still keep the call from the kernels for dense filters.
        let dense = if skew.padding % 8 == 0 { Misalignment { padding: 0, ..skew } } else { skew };
        let channels = self.channels();
        let weight = Strided::row_major(
            device,
            (weight_type, &[channels, self.width]),
            dense,
            &values.weight,
        )?;
        let bias = Strided::row_major(device, (bias_type, &[channels]), skew, &values.bias)?;
        let layout =
            (&self.pool_order[..], if self.pool_order == CHANNELS_LAST { skew } else { dense });
        let mut pool =
            Strided::new(device, (state_type, &self.pool_shape()), layout, &values.pool)?;

        let (count, null_slot) = (self.sequences.len(), self.pool[0] as i32);
        let mut sequences = self.sequences.clone();
        for it in sequences.iter_mut().step_by(2).filter(|_| self.has_null_slot) {
            [it.read, it.write] =
                [it.read, it.write].map(|slot| if slot < 0 { null_slot } else { slot });
        }
        let mut tables = Tables::new(device, &sequences)?;
        if let Some(offsets) = &self.offsets {
            tables.offsets.overwrite(stream, offsets)?;
        }
        // Only the first column counts, so the others hold a slot that is beyond the pool.
        let table =
            device.upload(&Vec::from_iter(sequences.iter().flat_map(|it| [it.read, 999, 999])))?;
        let resumed =
            device.upload(&Vec::from_iter(sequences.iter().map(|it| u8::from(it.resumed))))?;
        let accepted = self.accepted.as_ref().map(|counts| device.upload(counts)).transpose()?;

        let mut args = match &mut output {
            Some(output) => {
                Conv1dArgs::new(input.tensor()?, weight.tensor()?, output.tensor_mut()?)
            }
            None => Conv1dArgs::in_place(input.tensor_mut()?, weight.tensor()?),
        };
        args.sequences = tables.sequences()?.into();
        if self.is_equal {
            args.sequences.bounds = SequenceBounds::Equal(count);
        }
        if self.has_one_table {
            args.sequences.slots = Some(table.tensor(DType::I32, &[count, 3])?);
            let is_mixed = sequences.iter().any(|it| !it.resumed);
            args.sequences.resumed = is_mixed.then_some(resumed.tensor(DType::U8, &[count])?);
            (args.sequences.write_slots, args.sequences.checkpoints) = (None, None);
        }
        args.sequences.null_slot = self.has_null_slot.then_some(null_slot);
        args.sequences.num_accepted_tokens =
            accepted.as_ref().map(|counts| counts.tensor(DType::I32, &[count])).transpose()?;
        args.bias = self.has_bias.then_some(bias.tensor()?);
        let is_ambiguous = accepted.is_none() && self.width > 1 && self.pool[1] == self.width;
        let columns = self.pool[1] - usize::from(is_ambiguous);
        args.states.state_pool = Some(pool.tensor_mut()?.narrow(2, 0..columns)?);
        args.silu = self.silu;
        args.launch(device, stream)?;
        launched()?;
        Ok([output.as_ref().unwrap_or(&input).read(stream)?, pool.read(stream)?])
    }
}
