//! The description of one collective call, from which both its operands and its expected results are made.

use std::ops::Range;

use fastrand::Rng;
use warpweld::{Algorithm, Element};
use warpweld_reference::{Storage, fused, sample};

use super::steps::{Norm, Plain, Quant, Residual, Steps};
use crate::harness::image::{Contents, Image, Misalignment, TensorLocation};
use crate::quantize::{Expected, PerTensorScale};

pub const EPS: f32 = 1e-5;
pub const TYPES: [Type; 3] = [Type::Bf16, Type::F16, Type::F32];
/// What scales hold before a call. A GEMM would read it as NaN if it stayed in a layout's padding.
const STALE_SCALE: u8 = 0x7F;

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub element: Type,
    pub shape: [usize; 2],
    pub method: Method,
    pub steps: Steps,
    pub data: Data,
    /// Whether the input lies in a symmetric buffer, and whether the other operands do.
    pub symmetric: [bool; 2],
    /// The misalignment and row padding of every operand, or only of the operand with this number.
    pub skew: (Misalignment, Option<usize>),
    /// Whether the call uses PDL.
    pub dependent: bool,
}

/// The collective that is called, and for an all-reduce its algorithm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    By(Algorithm),
    Deferred,
    ReduceScatter,
    AllGather,
    Barrier,
}

impl Method {
    /// Every method that does an all-reduce.
    pub const SUMS: [Self; 6] = [
        Self::By(Algorithm::LamportOneShot),
        Self::By(Algorithm::TwoShot),
        Self::By(Algorithm::LamportTwoShot),
        Self::By(Algorithm::OneShot),
        Self::By(Algorithm::TwoShotPull),
        Self::Deferred,
    ];
    pub const OTHERS: [Self; 3] = [Self::ReduceScatter, Self::AllGather, Self::Barrier];

    pub fn all() -> Vec<Self> {
        [&Self::SUMS[..], &Self::OTHERS].concat()
    }

    /// Whether this method supports these steps.
    pub fn takes(self, steps: Steps) -> bool {
        match self {
            Self::By(Algorithm::TwoShot | Algorithm::Auto) => true,
            Self::By(Algorithm::TwoShotPull)
            | Self::ReduceScatter
            | Self::AllGather
            | Self::Barrier => steps.is_plain(),
            _ => !steps.residual.is_sharded(),
        }
    }
}

impl From<Algorithm> for Method {
    fn from(algorithm: Algorithm) -> Self {
        Self::By(algorithm)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Bf16,
    F16,
    F32,
}

#[derive(Clone, Copy, Debug)]
pub enum Data {
    /// Random activations from this seed.
    Seeded(u64),
    /// Such activations rounded to small integers, whose sums are exact in any order.
    Integers(u64),
    /// The bits of each element, by its index.
    Bits(fn(Type, Operand, usize) -> u32),
}

#[derive(Clone, Copy)]
pub enum Operand {
    Input { rank: usize },
    Residual,
    Gamma,
    Beta,
}

/// Where a call's tensors lie. A shard is placed as the full matrix that it is part of.
pub struct Placement {
    pub input: TensorLocation,
    pub residual: Option<TensorLocation>,
    pub residual_out: Option<TensorLocation>,
    pub gamma: Option<TensorLocation>,
    pub beta: Option<TensorLocation>,
    pub output: Option<TensorLocation>,
    /// The codes, the scales that the call writes, and the scale that it reads.
    pub quantized: Option<[TensorLocation; 3]>,
}

/// A rank's rows, as the documentation defines them.
pub fn shard(tokens: usize, rank: usize, world: usize) -> Range<usize> {
    let start = rank * (tokens / world) + rank.min(tokens % world);
    start..start + tokens / world + usize::from(rank < tokens % world)
}

impl Call {
    /// Steps that the method or the shape does not support are replaced by the nearest that it does.
    pub fn new(
        element: Type,
        shape: [usize; 2],
        method: impl Into<Method>,
        mut steps: Steps,
    ) -> Self {
        let method = method.into();
        if !method.takes(steps) && steps.residual.is_sharded() {
            steps.residual = Residual::InPlace;
        }
        if !method.takes(steps) {
            steps = if steps.plain == Plain::OverInput { Steps::IN_PLACE } else { Steps::SUM };
        }
        if steps.quant.is_some_and(|quant| quant.format.codes_shape(shape).is_err()) {
            steps.quant = Some(Quant::PER_TOKEN);
        }
        // A call with no elements writes no scale either.
        if shape[1] == 0 && steps.quant.is_some() {
            steps = Steps { plain: Plain::Apart, quant: None, ..steps };
        }
        let (data, symmetric) = (Data::Seeded((shape[0] * 31 + shape[1]) as u64), [false; 2]);
        Self {
            element,
            shape,
            method,
            steps,
            data,
            symmetric,
            skew: Default::default(),
            dependent: true,
        }
    }

    /// Draws a random call on this shape.
    pub fn draw(rng: &mut Rng, shape: [usize; 2], all_steps: &[Steps]) -> Self {
        let mut steps = all_steps[rng.usize(..all_steps.len())];
        steps.quant = steps.quant.and_then(|_| rng.choice(Quant::ALL));
        let method = match rng.choice(Method::all()) {
            Some(method) if !steps.residual.is_sharded() => method,
            _ => Algorithm::TwoShot.into(),
        };
        let steps = if rng.u8(..6) == 0 { Steps::IN_PLACE } else { steps };
        let mut offset = || [0, 0, 8, 16, 1, 5][rng.usize(..6)];
        let skew = Misalignment { shift: offset(), padding: offset() };
        Self {
            data: Data::Seeded(rng.u32(..).into()),
            symmetric: [rng.bool(), rng.bool()],
            skew: (skew, rng.bool().then(|| rng.usize(..7))),
            dependent: rng.bool(),
            ..Self::new(TYPES[rng.usize(..3)], shape, method, steps)
        }
    }

    pub fn with(self, data: Data) -> Self {
        Self { data, ..self }
    }

    pub fn symmetric(self, symmetric: bool) -> Self {
        Self { symmetric: [symmetric; 2], ..self }
    }

    pub fn message_bytes(&self) -> usize {
        let element_bytes = if self.element == Type::F32 { 4 } else { 2 };
        self.shape[0] * self.shape[1].next_multiple_of(8) * element_bytes
    }

    fn values<T: Storage>(&self, operand: Operand) -> Vec<T> {
        let [tokens, hidden] = self.shape;
        let (len, number) = match operand {
            Operand::Gamma => (hidden, 0),
            Operand::Beta => (hidden, 1),
            Operand::Residual => (tokens * hidden, 2),
            Operand::Input { rank } => (tokens * hidden, 3 + rank as u64),
        };
        let seeded = |seed: u64| sample::activations::<T>(seed.wrapping_mul(128) + number, len);
        // A switch may sum -0 and -0 to -0, where the reference gives +0. So no input is -0.
        let integer = |x: T| T::round_from(x.widen().clamp(-3.0, 3.0).round() + 0.0);
        match self.data {
            Data::Seeded(seed) => seeded(seed),
            Data::Integers(seed) => seeded(seed).into_iter().map(integer).collect(),
            Data::Bits(bits) => {
                (0..len).map(|index| T::with_bits(bits(self.element, operand, index))).collect()
            }
        }
    }

    /// Adds one rank's tensors to a memory image, with the reference's results as their expected contents.
    pub fn place<T: Element + Storage>(
        &self,
        image: &mut Image,
        label: &str,
        (rank, world): (usize, usize),
    ) -> Placement {
        let (Steps { residual, norm, plain, quant }, [tokens, hidden]) = (self.steps, self.shape);
        let reads = !matches!(residual, Residual::Off | Residual::OnlyWritten);
        let old = reads.then(|| self.values::<T>(Operand::Residual));
        let gamma = (norm != Norm::Off).then(|| self.values::<T>(Operand::Gamma));
        let beta = (norm == Norm::GammaBeta).then(|| self.values::<T>(Operand::Beta));
        let inputs: Vec<Vec<T>> =
            (0..world).map(|rank| self.values(Operand::Input { rank })).collect();

        let sum = fused::sum(&inputs);
        let z = old.as_ref().map_or(sum.clone(), |old| fused::add_residual(&sum, old));
        let y = match &gamma {
            Some(gamma) if hidden > 0 => fused::rms_norm(&z, gamma, beta.as_deref(), EPS),
            _ => z.clone(),
        };
        let quantized = quant.map(|quant| (quant, Expected::new(&quant.case(self.shape), &y)));
        // A NaN with every bit set would be mistaken for the filler of untouched memory.
        let [z, y] = [z, y].map(|all| {
            all.into_iter().map(|x| if x.is_nan() { T::nan() } else { x }).collect::<Vec<_>>()
        });
        let filler = vec![T::with_bits(u32::MAX); z.len()];
        let elements = |rank| {
            let rows = shard(tokens, rank, world);
            rows.start * hidden..rows.end * hidden
        };
        let own_rows = |own: &[T], others: &[T]| {
            let mut all = others.to_vec();
            all[elements(rank)].copy_from_slice(&own[elements(rank)]);
            all
        };
        let before = if plain == Plain::OverInput { &inputs[rank] } else { &filler };
        let y = match self.method {
            Method::ReduceScatter => own_rows(&y, before),
            Method::AllGather => {
                (0..world).flat_map(|rank| &inputs[rank][elements(rank)]).copied().collect()
            }
            Method::Barrier => before.clone(),
            _ => y,
        };

        let spot = |number| {
            let skew = if self.skew.1.is_some_and(|only| only != number) {
                Misalignment::default()
            } else {
                self.skew.0
            };
            // Only symmetric operands need the same layout on all ranks, so rank 1 differs in the others.
            let symmetric = self.symmetric[usize::from(number > 0)];
            (if symmetric || rank != 1 { skew } else { Misalignment::default() }, symmetric)
        };
        let name = |name| format!("`{name}` of {label}");
        let mut floats = |number, tensor, rows, before: Option<&[T]>, after: Option<&[T]>| {
            let is_nan = |bytes: &[u8]| bytemuck::pod_read_unaligned::<T>(bytes).is_nan();
            let contents = Contents { before, after, is_nan };
            image.place_at(name(tensor), [rows, hidden], spot(number), contents)
        };
        let over_input = (plain == Plain::OverInput).then_some(&y[..]);
        let input = floats(0, "input", tokens, Some(&inputs[rank]), over_input);
        let old_and_new = old.map(|old| match residual {
            Residual::InPlace => (old, Some(z.clone())),
            Residual::Sharded => (own_rows(&old, &filler), Some(own_rows(&z, &filler))),
            Residual::Gathered => (own_rows(&old, &filler), Some(z.clone())),
            _ => (old, None),
        });
        let mut placement = Placement {
            input,
            residual: old_and_new
                .map(|(old, new)| floats(1, "residual", tokens, Some(&old), new.as_deref())),
            residual_out: matches!(residual, Residual::Apart | Residual::OnlyWritten)
                .then(|| floats(2, "residual_out", tokens, None, Some(&z))),
            gamma: gamma.map(|gamma| floats(3, "gamma", 1, Some(&gamma), None)),
            beta: beta.map(|beta| floats(4, "beta", 1, Some(&beta), None)),
            output: match plain {
                Plain::Off => None,
                Plain::Apart => Some(floats(5, "output", tokens, None, Some(&y))),
                Plain::OverInput => Some(input),
            },
            quantized: None,
        };
        if let Some((quant, Expected { code, codes, scales, .. })) = quantized {
            let (codes, stale) = (code.pack(&codes), vec![STALE_SCALE; scales.len()]);
            let given = match quant.scale {
                PerTensorScale::Encode(scale) | PerTensorScale::Decode(scale) => {
                    scale.to_ne_bytes()
                }
                _ => [0; 4],
            };
            let mut bytes = |tensor, shape, spot, before: Option<&[u8]>, after| {
                image.place_at(
                    name(tensor),
                    shape,
                    spot,
                    Contents { before, after, is_nan: |_| false },
                )
            };
            let (row_bytes, dense) =
                (codes.len().checked_div(tokens), (Misalignment::default(), false));
            placement.quantized = Some([
                bytes("codes", [tokens, row_bytes.unwrap_or(hidden)], spot(6), None, Some(&codes)),
                bytes("scales", [1, scales.len()], dense, Some(&stale), Some(&scales)),
                bytes("scale", [1, 4], dense, Some(&given), None),
            ]);
        }
        placement
    }
}
