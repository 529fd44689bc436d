//! Runs a [`Case`] through the untyped arguments, with a type of its own for each operand, and with tables
//! as engines keep them.

use anyhow::Result;
use warpweld::untyped::{ScanArgs, ScanMode};
use warpweld::{DType, Device, Stream, TensorMut, TensorRef, bf16, f16};
use warpweld_reference::Storage;
use warpweld_reference::casts::Code;
use warpweld_reference::ssd::{speculate, state_scale, state_values};

use super::call::Tables;
use super::case::{Case, Expected, Results, Sequence};
use super::support::tolerance;
use super::tensor::Tensor;
use crate::harness::image::Misalignment;

pub const FLOATS: [DType; 3] = [DType::Bf16, DType::F16, DType::F32];
pub const STATES: [DType; 5] = [DType::Bf16, DType::F16, DType::F32, DType::I8, DType::E4m3];
/// An entry that no kernel may follow.
pub const JUNK: i32 = 1 << 20;

/// The codes of an 8-bit type.
pub fn code(dtype: DType) -> Option<Code> {
    match dtype {
        DType::I8 => Some(Code::Int8),
        DType::E4m3 => Some(Code::E4m3),
        _ => None,
    }
}

/// The bound on the relative error of results that are rounded to `dtype`, a few times at most.
fn bound(dtype: DType) -> f64 {
    match dtype {
        DType::Bf16 => tolerance::<bf16>(),
        DType::F16 => tolerance::<f16>(),
        DType::I8 => 4e-2,
        DType::E4m3 => 0.12,
        _ => 3e-6,
    }
}

/// A [`Tensor`] of any float type.
pub enum Floats<const N: usize> {
    Bf16(Tensor<bf16, N>),
    F16(Tensor<f16, N>),
    F32(Tensor<f32, N>),
}

macro_rules! typed {
    ($floats:expr, $tensor:ident => $body:expr) => {
        match $floats {
            Floats::Bf16($tensor) => $body,
            Floats::F16($tensor) => $body,
            Floats::F32($tensor) => $body,
        }
    };
}

impl<const N: usize> Floats<N> {
    fn new(
        device: &Device,
        dtype: DType,
        shape: [usize; N],
        skew: Misalignment,
        values: &[f32],
    ) -> Result<Self> {
        Ok(match dtype {
            DType::Bf16 => Self::Bf16(Tensor::new(device, shape, skew, values)?),
            DType::F16 => Self::F16(Tensor::new(device, shape, skew, values)?),
            _ => Self::F32(Tensor::new(device, shape, skew, values)?),
        })
    }

    fn input(&self) -> Result<TensorRef<'_>> {
        typed!(self, tensor => Ok(tensor.view()?.into()))
    }

    fn output(&mut self) -> Result<TensorMut<'_>> {
        typed!(self, tensor => Ok(tensor.view_mut()?.into()))
    }

    fn read(&self, stream: &Stream) -> Result<Vec<f32>> {
        typed!(self, tensor => tensor.read(stream))
    }
}

/// A pool of states.
pub enum Pool {
    Floats(Floats<4>),
    Codes { dtype: DType, codes: warpweld::Buffer<u8>, scales: Tensor<f32, 3> },
}

/// Rounds states to the nearest codes, and returns those and their scales. A scale is cut to 12 bits, so
/// that rounding the result again finds the same one.
fn quantize(code: Code, values: &[f32], columns: usize) -> (Vec<u8>, Vec<f32>) {
    let scale = |row| f32::from_bits(state_scale(code, row).to_bits() & !0xFFF);
    let scales = Vec::from_iter(values.chunks(columns).map(scale));
    let codes =
        values.iter().enumerate().map(|(at, value)| code.encode(value / scales[at / columns]));
    (codes.collect(), scales)
}

/// A speculating batch's table of slots, and its accepted counts.
#[derive(Clone, Debug)]
pub struct Speculation {
    pub table: Vec<Vec<i32>>,
    pub accepted: Vec<i32>,
}

/// A case, and how a call holds its operands.
#[derive(Clone)]
pub struct Mixed {
    pub case: Case,
    pub activations: DType,
    pub dt: DType,
    /// The types of `A`, `dt_bias` and `D`.
    pub vectors: [DType; 3],
    pub states: DType,
    /// The number that the tables hold wherever the case has a slot of -1.
    pub null_slot: Option<i32>,
    pub speculation: Option<Speculation>,
}

impl Mixed {
    /// `dt` has the activations' type, and the vectors are `f32`.
    pub fn new(case: Case, activations: DType, states: DType) -> Self {
        let vectors = [DType::F32; 3];
        Self {
            case,
            activations,
            dt: activations,
            vectors,
            states,
            null_slot: None,
            speculation: None,
        }
    }

    /// Rounds every operand to its type, so that the reference sees what the kernel does.
    pub fn rounded(mut self) -> Self {
        let round = |dtype, values: &mut Vec<f32>| match dtype {
            DType::Bf16 => values.iter_mut().for_each(|it| *it = bf16::round_from(*it).widen()),
            DType::F16 => values.iter_mut().for_each(|it| *it = f16::round_from(*it).widen()),
            _ => (),
        };
        let Case { layer, tokens, pool, .. } = &mut self.case;
        for values in [&mut tokens.x, &mut tokens.b, &mut tokens.c].into_iter().chain(&mut tokens.z)
        {
            round(self.activations, values);
        }
        round(self.dt, &mut tokens.dt);
        let vectors = [Some(&mut layer.a), layer.dt_bias.as_mut(), layer.d.as_mut()];
        for (dtype, values) in self.vectors.into_iter().zip(vectors) {
            values.into_iter().for_each(|values| round(dtype, values));
        }
        if let Some(code) = code(self.states) {
            let (codes, scales) = quantize(code, pool, layer.state_size);
            *pool = state_values(code, &codes, &scales);
        }
        self
    }

    /// Gives the case's sequences the slots that a table and its counts stand for. A row that starts with
    /// -1 is padding.
    pub fn speculating(mut self, speculation: Speculation) -> Self {
        let rows = speculation.table.iter().zip(&speculation.accepted);
        for (sequence, (row, &accepted)) in self.case.sequences.iter_mut().zip(rows) {
            *sequence = Sequence::new(sequence.tokens.clone(), -1);
            if row[0] >= 0 {
                let (read, saved) = speculate(row, accepted as usize, sequence.tokens.len());
                sequence.read = read;
                sequence.checkpoints =
                    saved.into_iter().map(|(done, slot)| [done as i32, slot]).collect();
            }
        }
        self.case.decodes = true;
        Self { speculation: Some(speculation), ..self }
    }

    pub fn check(&self, found: &Results) -> Result<()> {
        let (y, stored) = (bound(self.activations), bound(self.states));
        let padding = if self.null_slot.is_some() { 0.0 } else { f32::NAN };
        let expected = match self.case.decodes {
            // This step rounds the state after every token.
            true if code(self.states).is_some() => Expected { y: stored, state: stored, padding },
            // These kernels have an approximate softplus.
            true if self.activations != DType::F32 => {
                Expected { y, state: stored.max(1e-4), padding }
            }
            _ => Expected { y, state: stored.max(y), padding },
        };
        self.case.check_against(found, expected)
    }

    /// Runs the call, and checks its results against the reference.
    pub fn checked(&self, device: &Device) -> Result<Results> {
        let results = self.run(device)?;
        self.check(&results).map(|()| results)
    }

    pub fn run(&self, device: &Device) -> Result<Results> {
        let (stream, mut call) = (device.stream()?, MixedCall::new(device, self)?);
        call.launch(device, &stream)?;
        call.results(&stream)
    }
}

/// A [`Mixed`] case's tensors on the device.
pub struct MixedCall<'a> {
    mixed: &'a Mixed,
    tables: Tables,
    /// The slots, with junk in every other column. Without speculation, the columns are those of `slots`
    /// and `write_slots`.
    slots: Tensor<i32, 3>,
    pub accepted: Tensor<i32, 1>,
    activations: [Floats<3>; 3],
    dt: Floats<2>,
    z: Option<Floats<3>>,
    vectors: [Option<Floats<1>>; 3],
    y: Floats<3>,
    pub pool: Pool,
    scratch: Tensor<u8, 1>,
}

impl<'a> MixedCall<'a> {
    pub fn new(device: &Device, mixed: &'a Mixed) -> Result<Self> {
        let case @ Case { layer, tokens, skew, .. } = &mixed.case;
        let (count, state @ [heads, channels, columns]) =
            (case.token_count(), [layer.heads, layer.channels, layer.state_size]);
        let (by_head, by_group) = ([count, heads, channels], [count, layer.groups, columns]);
        let tensor =
            |shape, values: &[f32]| Floats::new(device, mixed.activations, shape, *skew, values);
        let vector = |at: usize, values: Option<&Vec<f32>>| {
            let upload = |it: &Vec<f32>| {
                Floats::new(device, mixed.vectors[at], [it.len()], Misalignment::default(), it)
            };
            values.map(upload).transpose()
        };

        let named = |slot: i32| if slot == -1 { mixed.null_slot.unwrap_or(-1) } else { slot };
        let mut sequences = case.sequences.clone();
        sequences.iter_mut().flat_map(|it| &mut it.checkpoints).for_each(|it| it[1] = named(it[1]));
        let Speculation { table, accepted } = mixed.speculation.clone().unwrap_or_else(|| {
            let table = sequences.iter().map(|it| vec![it.read, it.write]).collect();
            Speculation { table, accepted: Vec::new() }
        });
        let entries =
            Vec::from_iter(table.concat().into_iter().flat_map(|slot| [named(slot), JUNK]));

        let pool = if let Some(code) = code(mixed.states) {
            let (codes, scales) = quantize(code, &case.pool, columns);
            let scales = Tensor::new(device, [case.slots(), heads, channels], *skew, &scales)?;
            Pool::Codes { dtype: mixed.states, codes: device.upload(&codes)?, scales }
        } else {
            let skew = Misalignment { shift: 8 * skew.shift, padding: 8 * skew.padding };
            let shape = [case.slots(), heads, channels, columns];
            Pool::Floats(Floats::new(device, mixed.states, shape, skew, &case.pool)?)
        };
        let scratch = device.scan_scratch_bytes(sequences.len(), count, state)?;
        Ok(Self {
            mixed,
            tables: Tables::new(device, &sequences)?,
            slots: Tensor::plain(device, [table.len(), table[0].len(), 2], &entries)?,
            accepted: Tensor::plain(device, [accepted.len()], &accepted)?,
            activations: [
                tensor(by_head, &tokens.x)?,
                tensor(by_group, &tokens.b)?,
                tensor(by_group, &tokens.c)?,
            ],
            dt: Floats::new(device, mixed.dt, [count, heads], *skew, &tokens.dt)?,
            z: tokens.z.as_ref().map(|z| tensor(by_head, z)).transpose()?,
            vectors: [
                vector(0, Some(&layer.a))?,
                vector(1, layer.dt_bias.as_ref())?,
                vector(2, layer.d.as_ref())?,
            ],
            y: tensor(by_head, &vec![f32::NAN; tokens.x.len()])?,
            pool,
            scratch: Tensor::plain(device, [scratch], &vec![0xFF; scratch])?,
        })
    }

    pub fn launch(&mut self, device: &Device, stream: &Stream) -> Result<()> {
        let (case @ Case { layer, .. }, count) =
            (&self.mixed.case, self.mixed.case.sequences.len());
        let [x, b, c] = self.activations.each_ref().map(Floats::input);
        let [a, bias, d] =
            self.vectors.each_ref().map(|it| it.as_ref().map(Floats::input).transpose());
        let a = a?.expect("a layer has `A`");
        let mut args = ScanArgs::new(x?, self.dt.input()?, a, b?, c?, self.y.output()?);
        args.mode = if case.decodes { ScanMode::Decode } else { ScanMode::Prefill };
        (args.dt_bias, args.dt_softplus) = (bias?, layer.softplus);
        args.dt_limits = layer.limits.unwrap_or(args.dt_limits);
        args.d = match d? {
            Some(d) if d.shape() != [layer.heads] => {
                Some(d.reshape(&[layer.heads, layer.channels])?)
            }
            per_head => per_head,
        };
        args.z = self.z.as_ref().map(Floats::input).transpose()?;
        args.scratch = Some(self.scratch.view_mut()?.into());

        args.sequences = self.tables.sequences()?.into();
        args.sequences.null_slot = self.mixed.null_slot;
        let slots = self.slots.view()?;
        let (first, columns) = (slots.address(), slots.shape()[1]);
        // SAFETY: each view has every other entry of some columns of the table, which outlives the call.
        let table = |skipped: u64, shape: &[usize]| unsafe {
            TensorRef::from_raw(
                first + 8 * skipped,
                DType::I32,
                shape,
                &[2 * columns, 2][..shape.len()],
            )
        };
        if self.mixed.speculation.is_some() {
            args.sequences.slots = Some(table(0, &[count, columns])?);
            (args.sequences.write_slots, args.sequences.checkpoints) = (None, None);
            args.sequences.num_accepted_tokens = Some(self.accepted.view()?.into());
        } else {
            args.sequences.slots = Some(table(0, &[count])?);
            args.sequences.write_slots = Some(table(1, &[count])?);
        }

        match &mut self.pool {
            Pool::Floats(pool) => args.states.state_pool = Some(pool.output()?),
            Pool::Codes { dtype, codes, scales } => {
                let shape = [case.slots(), layer.heads, layer.channels, layer.state_size];
                args.states.state_pool = Some(codes.tensor_mut(*dtype, &shape)?);
                args.scales.state_scales = Some(scales.view_mut()?.into());
            }
        }
        Ok(args.launch(device, stream)?)
    }

    pub fn results(&self, stream: &Stream) -> Result<Results> {
        let pool = match &self.pool {
            Pool::Floats(pool) => pool.read(stream)?,
            Pool::Codes { dtype, codes, scales } => {
                let code = code(*dtype).expect("the pool has 8 bits");
                state_values(code, &codes.read(stream)?, &scales.read(stream)?)
            }
        };
        Ok(Results { y: self.y.read(stream)?, pool })
    }
}
