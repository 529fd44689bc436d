//! The description of one collective call, from which both its operands and its expected results are made.

use std::ops::Range;

use fastrand::Rng;
use warpweld::Algorithm;
use warpweld_reference::{Storage, sample};

use super::experts::Routing;
use super::steps::{Further, Plain, Quant, Residual, Steps};
use crate::harness::image::Misalignment;

pub const EPS: f32 = 1e-5;
pub const TYPES: [Type; 3] = [Type::Bf16, Type::F16, Type::F32];

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub element: Type,
    pub shape: [usize; 2],
    pub method: Method,
    pub steps: Steps,
    pub further: Further,
    /// If this is given, the addend is a MoE finalize, and the input is its shared expert.
    pub experts: Option<Routing>,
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
    /// A MoE finalize on one device, which is no collective.
    Alone,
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
    Bias,
    Sandwich,
    Branch,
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
            further: Further::Off,
            experts: None,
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

    /// The same call with these steps, if its method has an epilogue.
    pub fn with_further(self, further: Further) -> Self {
        let has_y = self.steps.plain != Plain::Off || self.steps.quant.is_some();
        if self.method.takes(Steps::FUSED) && has_y { Self { further, ..self } } else { self }
    }

    pub fn symmetric(self, symmetric: bool) -> Self {
        Self { symmetric: [symmetric; 2], ..self }
    }

    pub fn message_bytes(&self) -> usize {
        let element_bytes = if self.element == Type::F32 { 4 } else { 2 };
        self.shape[0] * self.shape[1].next_multiple_of(8) * element_bytes
    }

    pub fn values<T: Storage>(&self, operand: Operand) -> Vec<T> {
        let [tokens, hidden] = self.shape;
        let (len, number) = match operand {
            Operand::Gamma => (hidden, 0),
            Operand::Beta => (hidden, 1),
            Operand::Bias => (hidden, 125),
            Operand::Sandwich => (hidden, 126),
            Operand::Branch => (tokens * hidden, 127),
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
}
