//! Uploads a [`Case`] to a device, runs it, and reads the results.

use anyhow::Result;
use warpweld::{Device, PByN, Scan, Sequences, Stream};

use super::case::{Case, Results, Sequence};
use super::support::{Half, State};
use super::tensor::Tensor;
use crate::harness::image::Misalignment;

/// Sets further options of a call.
pub type Options<T> = for<'s> fn(Scan<'s, T>) -> Scan<'s, T>;

/// The device tables that describe a batch's sequences.
pub struct Tables {
    pub offsets: Tensor<i32, 1>,
    pub read: Tensor<i32, 1>,
    pub write: Tensor<i32, 1>,
    resumed: Tensor<u8, 1>,
    pub lengths: Tensor<i32, 2>,
    pub slots: Tensor<i32, 2>,
}

impl Tables {
    pub fn new(device: &Device, sequences: &[Sequence]) -> Result<Self> {
        let count = sequences.len();
        let entries = sequences.iter().map(|it| it.checkpoints.len()).max().unwrap_or(0);
        let each = |of: fn(&Sequence) -> i32| Vec::from_iter(sequences.iter().map(of));
        let table = |column: usize| {
            let entry = |at: usize| {
                sequences[at / entries].checkpoints.get(at % entries).map_or(-1, |it| it[column])
            };
            Tensor::plain(
                device,
                [count, entries],
                &Vec::from_iter((0..count * entries).map(entry)),
            )
        };
        let first = sequences.first().map_or(0, |it| it.tokens.start as i32);
        Ok(Self {
            offsets: Tensor::plain(
                device,
                [count + 1],
                &[vec![first], each(|it| it.tokens.end as i32)].concat(),
            )?,
            read: Tensor::plain(device, [count], &each(|it| it.read))?,
            write: Tensor::plain(device, [count], &each(|it| it.write))?,
            resumed: Tensor::plain(
                device,
                [count],
                &Vec::from_iter(sequences.iter().map(|it| it.resumed.into())),
            )?,
            lengths: table(0)?,
            slots: table(1)?,
        })
    }

    pub fn sequences(&self) -> Result<Sequences<'_>> {
        Ok(Sequences::packed(self.offsets.view()?)
            .slots(self.read.view()?)
            .write_slots(self.write.view()?)
            .resumed(self.resumed.view()?)
            .checkpoints(self.lengths.view()?, self.slots.view()?))
    }
}

/// A case's tensors on the device, with activations of `T` and states of `S`.
pub struct Call<'a, T: Half, S: State> {
    device: &'a Device,
    case: &'a Case,
    pub tables: Tables,
    pub x: Tensor<T, 3>,
    dt: Tensor<T, 2>,
    pub b: Tensor<T, 3>,
    c: Tensor<T, 3>,
    z: Option<Tensor<T, 3>>,
    a: Tensor<f32, 1>,
    bias: Option<Tensor<f32, 1>>,
    d: Option<Tensor<f32, 1>>,
    pub y: Tensor<T, 3>,
    pub pool: Tensor<S, 4>,
    scratch: Tensor<u8, 1>,
}

impl<'a, T: Half, S: State> Call<'a, T, S> {
    pub fn new(device: &'a Device, case: &'a Case) -> Result<Self> {
        let Case { layer, tokens, skew, .. } = case;
        let (count, state) = (case.token_count(), [layer.heads, layer.channels, layer.state_size]);
        let (by_head, by_group) = ([count, state[0], state[1]], [count, layer.groups, state[2]]);
        let vector = |values: &Vec<f32>| Tensor::plain(device, [values.len()], values);
        let scratch = device.scan_scratch_bytes(case.sequences.len(), count, state)?;
        let pool_skew = Misalignment { shift: 8 * skew.shift, padding: 8 * skew.padding };
        Ok(Self {
            device,
            case,
            tables: Tables::new(device, &case.sequences)?,
            x: Tensor::new(device, by_head, *skew, &tokens.x)?,
            dt: Tensor::new(device, [count, state[0]], *skew, &tokens.dt)?,
            b: Tensor::new(device, by_group, *skew, &tokens.b)?,
            c: Tensor::new(device, by_group, *skew, &tokens.c)?,
            z: tokens.z.as_ref().map(|z| Tensor::new(device, by_head, *skew, z)).transpose()?,
            a: vector(&layer.a)?,
            bias: layer.dt_bias.as_ref().map(vector).transpose()?,
            d: layer.d.as_ref().map(vector).transpose()?,
            y: Tensor::blank(device, by_head, *skew)?,
            pool: Tensor::new(
                device,
                [case.slots(), state[0], state[1], state[2]],
                pool_skew,
                &case.pool,
            )?,
            scratch: Tensor::plain(device, [scratch], &vec![0xFF; scratch])?,
        })
    }

    /// Describes the call without its states, and also returns the pool so that the test can give
    /// it any role.
    pub fn describe(&mut self) -> Result<(Scan<'_, T>, &mut Tensor<S, 4>)> {
        let (layer, start) =
            (&self.case.layer, if self.case.decodes { Device::decode_step } else { Device::scan });
        let (x, dt, b, c) = (self.x.view()?, self.dt.view()?, self.b.view()?, self.c.view()?);
        let mut call = start(self.device, x, dt, self.a.view()?, b, c, self.y.view_mut()?)
            .sequences(self.tables.sequences()?)
            .dt_softplus(layer.softplus)
            .scratch(self.scratch.view_mut()?);
        if let Some([min, max]) = layer.limits {
            call = call.dt_limits(min, max);
        }
        if let Some(bias) = &self.bias {
            call = call.dt_bias(bias.view()?);
        }
        if let Some(z) = &self.z {
            call = call.gate(z.view()?);
        }
        call = match self.d.as_ref().map(Tensor::view).transpose()? {
            Some(d) if d.shape() == [layer.heads] => call.skip(d),
            Some(d) => call.skip_per_channel(d.reshape([layer.heads, layer.channels])?),
            None => call,
        };
        Ok((call, &mut self.pool))
    }

    /// Launches the call with its states updated in place, and with any further `options`.
    pub fn launch_with(&mut self, stream: &Stream, options: Options<T>) -> Result<()> {
        let (call, pool) = self.describe()?;
        Ok(options(call.state_pool(PByN(pool.view_mut()?))).launch(stream)?)
    }

    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        self.launch_with(stream, |call| call)
    }

    pub fn results(&self, stream: &Stream) -> Result<Results> {
        Ok(Results { y: self.y.read(stream)?, pool: self.pool.read(stream)? })
    }
}

/// Runs a case, and does not check its results.
pub fn unchecked<T: Half, S: State>(device: &Device, case: &Case) -> Result<Results> {
    let (stream, mut call) = (device.stream()?, Call::<T, S>::new(device, case)?);
    call.launch(&stream)?;
    call.results(&stream)
}

/// Runs a case with further options, and checks its results against the reference.
pub fn checked_with<T: Half, S: State>(
    device: &Device,
    case: &Case,
    options: Options<T>,
) -> Result<Results> {
    let (stream, mut call) = (device.stream()?, Call::<T, S>::new(device, case)?);
    call.launch_with(&stream, options)?;
    let results = call.results(&stream)?;
    case.check::<T, S>(&results).map(|()| results)
}

pub fn checked<T: Half, S: State>(device: &Device, case: &Case) -> Result<Results> {
    checked_with::<T, S>(device, case, |call| call)
}
