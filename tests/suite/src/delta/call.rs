//! Makes batches for the delta rule, runs them through the untyped arguments, and checks their results.

use std::ops::Range;

use anyhow::{Context, Result};
use warpweld::untyped::{DeltaRuleArgs, ScanMode, SequenceBounds};
use warpweld::{DType, Device, StateLayout, Stream};
use warpweld_reference::delta::{Layer, Tokens, transposed};
use warpweld_reference::ssd::state_values;
use warpweld_reference::{Storage, sample};

use crate::harness::image::Misalignment;
use crate::ssd::case::{CaseOf, Expected, Recurrence, Results, Sequence};
use crate::ssd::operands::{
    EngineTables, Floats, Pool, Speculation, bound, code, round, round_states,
};
use crate::ssd::tensor::Tensor;

pub const LAYOUTS: [StateLayout; 2] = [StateLayout::VByK, StateLayout::KByV];

/// Its pool is `[slots, Hv, V, K]`, whatever layout the device has it in.
pub type Case = CaseOf<Layer>;

impl Recurrence for Layer {
    type Tokens = Tokens;

    fn state(&self) -> [usize; 3] {
        [self.heads, self.value_size, self.key_size]
    }

    fn token_count(&self, tokens: &Tokens) -> usize {
        tokens.g.len() / self.heads
    }

    fn operands(Tokens { q, k, v, g, beta }: &mut Tokens) -> Vec<&mut Vec<f32>> {
        vec![q, k, v, g, beta]
    }

    fn advance(
        &self,
        tokens: &Tokens,
        range: Range<usize>,
        head: usize,
        state: &mut [f64],
    ) -> Vec<f64> {
        self.recur(tokens, range, head, state)
    }
}

/// A prefill of random sequences of these lengths, for a layer like Qwen3-Next's whose `sizes` are
/// `[Hk, Hv, K, V]`.
pub fn case<T: Storage>(seed: u64, sizes: [usize; 4], lengths: &[usize]) -> Case {
    case_of::<T>(seed, sample::delta_layer(seed, sizes), lengths)
}

/// [`case`] for any layer.
pub fn case_of<T: Storage>(seed: u64, layer: Layer, lengths: &[usize]) -> Case {
    let tokens = sample::delta_tokens::<T>(seed, &layer, lengths.iter().sum());
    let (sequences, skew) = (Sequence::packed(lengths), Misalignment::default());
    Case { layer, tokens, sequences, pool: Vec::new(), skew, decodes: false }
        .with_slots(lengths.len())
}

/// A layer of one head, which normalises `q` and `k` but takes its gates as they are given.
pub fn ungated(key_size: usize, value_size: usize) -> Layer {
    Layer { key_heads: 1, heads: 1, key_size, value_size, l2_norm: true, ..Layer::default() }
}

/// A case, and how a call holds its operands.
#[derive(Clone)]
pub struct Setup {
    pub case: Case,
    pub activations: DType,
    /// The types of `g`, `beta`, `a_log` and `dt_bias`.
    pub gates: [DType; 4],
    pub states: DType,
    pub layout: StateLayout,
    /// The number that the tables hold wherever the case has a slot of -1.
    pub null_slot: Option<i32>,
    pub speculation: Option<Speculation>,
    /// Whether the call has neither offsets nor `write_slots`, as in an engine's decode step.
    pub is_rectangular: bool,
    pub split: bool,
}

impl Setup {
    /// The gates and their weights are `f32`, and the states are `[V, K]`.
    pub fn new(case: Case, activations: DType, states: DType) -> Self {
        Self {
            case,
            activations,
            gates: [DType::F32; 4],
            states,
            layout: StateLayout::VByK,
            null_slot: None,
            speculation: None,
            is_rectangular: false,
            split: true,
        }
    }

    /// The same types and options for another case.
    pub fn with(&self, case: Case) -> Self {
        Self { case, ..self.clone() }
    }

    pub fn speculating(mut self, speculation: Speculation) -> Self {
        speculation.assign(&mut self.case.sequences);
        self.case.decodes = true;
        Self { speculation: Some(speculation), ..self }
    }

    pub fn about(&self) -> String {
        let Self { activations, states, layout, case, .. } = self;
        format!("{activations} on {states} in {layout:?}, decodes: {}", case.decodes)
    }

    /// The case as the kernel sees it.
    pub fn rounded(&self) -> Case {
        let mut case = self.case.clone();
        let Case { layer, tokens: Tokens { q, k, v, g, beta }, pool, .. } = &mut case;
        [q, k, v].into_iter().for_each(|values| round(self.activations, values));
        let gates = [Some(g), Some(beta), layer.a_log.as_mut(), layer.dt_bias.as_mut()];
        for (dtype, values) in self.gates.into_iter().zip(gates) {
            values.into_iter().for_each(|values| round(dtype, values));
        }
        round_states(self.states, pool, layer.key_size);
        case
    }

    /// Reads a pool that has this layout, as `[slots, Hv, V, K]`.
    pub fn read_pool(&self, pool: &Pool, stream: &Stream) -> Result<Vec<f32>> {
        let [_, values, keys] = self.case.layer.state();
        Ok(match (self.layout, pool) {
            (StateLayout::VByK, _) => pool.read(stream)?,
            (_, Pool::Floats(pool)) => transposed(&pool.read(stream)?, [keys, values]),
            (_, Pool::Codes { dtype, codes, scales, .. }) => state_values(
                code(*dtype).context("the pool has no codes")?,
                &transposed(&codes.read(stream)?, [keys, values]),
                &scales.read(stream)?,
            ),
        })
    }

    /// Uploads the case's pool in this layout.
    fn upload_pool(&self, device: &Device) -> Result<Pool> {
        let (case, [heads, values, keys]) = (&self.case, self.case.layer.state());
        let upload = |shape, pool: &[f32]| Pool::new(device, self.states, shape, case.skew, pool);
        let shape = [case.slots(), heads, keys, values];
        if self.layout == StateLayout::KByV && code(self.states).is_none() {
            return upload(shape, &transposed(&case.pool, [values, keys]));
        }
        // A scale belongs to a value channel in either layout.
        Ok(match upload([case.slots(), heads, values, keys], &case.pool)? {
            Pool::Codes { dtype, codes, scales, .. } if self.layout == StateLayout::KByV => {
                let codes = transposed(&codes.read(&device.stream()?)?, [values, keys]);
                Pool::Codes { dtype, shape, codes: device.upload(&codes)?, scales }
            }
            pool => pool,
        })
    }

    pub fn check(&self, found: &Results) -> Result<()> {
        let [y, stored] = [self.activations, self.states].map(|dtype| bound(dtype).max(1e-5));
        let padding = if self.null_slot.is_some() { 0.0 } else { f32::NAN };
        let (y, state) = match self.case.decodes {
            // This step rounds the state after every token.
            true if code(self.states).is_some() => (stored, stored),
            true if self.activations != DType::F32 => (y, stored.max(1e-4)),
            true => (y, stored),
            false => (y, stored.max(y)),
        };
        self.rounded().check_against(found, Expected { y, state, padding })
    }

    /// Runs the call, and checks its results against the reference.
    pub fn checked(&self, device: &Device) -> Result<Results> {
        self.run(device).and_then(|results| self.check(&results).map(|()| results))
    }

    pub fn run(&self, device: &Device) -> Result<Results> {
        let (stream, mut call) = (device.stream()?, Call::new(device, self)?);
        call.launch(&stream).and_then(|()| call.results(&stream))
    }
}

/// A [`Setup`]'s tensors on the device.
pub struct Call<'a> {
    device: &'a Device,
    setup: &'a Setup,
    pub tables: EngineTables,
    /// `q`, `k` and `v`.
    pub inputs: [Floats<3>; 3],
    gates: [Floats<2>; 2],
    weights: [Option<Floats<1>>; 2],
    pub o: Floats<3>,
    pub pool: Pool,
    pub ring: Option<Tensor<u8, 2>>,
    scratch: Tensor<u8, 1>,
}

impl<'a> Call<'a> {
    pub fn new(device: &'a Device, setup: &'a Setup) -> Result<Self> {
        let case @ Case { layer, tokens, skew, sequences, .. } = &setup.case;
        let (count, [heads, values, keys]) = (case.token_count(), layer.state());
        let (of_keys, of_values) = ([count, layer.key_heads, keys], [count, heads, values]);
        let tensor =
            |shape, values: &[f32]| Floats::new(device, setup.activations, shape, *skew, values);
        let gate =
            |at: usize, values| Floats::new(device, setup.gates[at], [count, heads], *skew, values);
        let weight = |at: usize, values: &Option<Vec<f32>>| {
            let upload =
                |it| Floats::new(device, setup.gates[at], [heads], Misalignment::default(), it);
            values.as_deref().map(upload).transpose()
        };
        let scratch =
            device.delta_rule_scratch_bytes(sequences.len(), count, [heads, keys, values])?;
        Ok(Self {
            device,
            setup,
            tables: EngineTables::new(
                device,
                sequences,
                setup.null_slot,
                setup.speculation.as_ref(),
            )?,
            inputs: [
                tensor(of_keys, &tokens.q)?,
                tensor(of_keys, &tokens.k)?,
                tensor(of_values, &tokens.v)?,
            ],
            gates: [gate(0, &tokens.g)?, gate(1, &tokens.beta)?],
            weights: [weight(2, &layer.a_log)?, weight(3, &layer.dt_bias)?],
            o: tensor(of_values, &vec![f32::NAN; tokens.v.len()])?,
            pool: setup.upload_pool(device)?,
            ring: None,
            scratch: Tensor::plain(device, [scratch], &vec![0xFF; scratch])?,
        })
    }

    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        let Setup { case: case @ Case { layer, .. }, layout, split, .. } = self.setup;
        let ([q, k, v], [g, beta]) =
            (self.inputs.each_ref().map(Floats::input), self.gates.each_ref().map(Floats::input));
        let [a_log, dt_bias] =
            self.weights.each_ref().map(|it| it.as_ref().map(Floats::input).transpose());
        let mut args = DeltaRuleArgs::new(q?, k?, v?, g?, beta?, self.o.output()?);
        args.mode = if case.decodes { ScanMode::Decode } else { ScanMode::Prefill };
        (args.a_log, args.dt_bias, args.l2_norm, args.scale) =
            (a_log?, dt_bias?, layer.l2_norm, layer.scale);
        (args.beta_sigmoid, args.beta_scale) =
            (layer.beta_sigmoid, layer.beta_scale.unwrap_or(1.0));
        (args.scratch, args.split) = (Some(self.scratch.view_mut()?.into()), *split);
        (args.sequences, args.layout) = (self.tables.arguments()?, Some(*layout));
        if self.setup.is_rectangular {
            (args.sequences.bounds, args.sequences.write_slots) =
                (SequenceBounds::Equal(case.sequences.len()), None);
        }
        (args.states.state_pool, args.scales.state_scales) = self.pool.arguments()?;
        args.state_ring = self.ring.as_mut().map(Tensor::view_mut).transpose()?.map(Into::into);
        Ok(args.launch(self.device, stream)?)
    }

    pub fn results(&self, stream: &Stream) -> Result<Results> {
        Ok(Results { y: self.o.read(stream)?, pool: self.setup.read_pool(&self.pool, stream)? })
    }
}

/// The types and the layout for each kernel that takes any tables, or for a prefill each way to store a state.
pub fn each_kernel(case: &Case) -> [Setup; 4] {
    let setup = |activations, states| Setup::new(case.clone(), activations, states);
    [
        setup(DType::Bf16, DType::Bf16),
        Setup { layout: StateLayout::KByV, ..setup(DType::F16, DType::F32) },
        Setup { layout: StateLayout::KByV, ..setup(DType::Bf16, DType::I8) },
        setup(DType::F32, DType::E4m3),
    ]
}
