//! A combination of the epilogue's steps, described without any memory.

use fastrand::Rng;
use warpweld::{DType, Format};

use crate::harness::image::Misalignment;

pub const EPS: f32 = 1e-5;
/// It differs from [`EPS`] by enough to show if a kernel mixes them up.
pub const SANDWICH_EPS: f32 = 0.03;

/// Each operand is given by its type, or is absent.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub dtype: DType,
    pub shape: [usize; 2],
    pub bias: Option<DType>,
    pub sandwich: Option<DType>,
    /// The sum's factor and the branch's.
    pub branch: Option<[f32; 2]>,
    pub scale: Option<f32>,
    pub residual: Option<DType>,
    /// Whether `z` overwrites the residual.
    pub in_place: bool,
    pub residual_out: Option<DType>,
    pub gamma: Option<DType>,
    pub layer_norm: bool,
    pub weight_bias: f32,
    pub beta: Option<DType>,
    /// Whether `y` is stored as it is.
    pub plain: bool,
    pub format: Option<Format>,
    /// The misalignment and row padding of every float operand, or only of the one with this number.
    pub skew: (Misalignment, Option<usize>),
    /// Whether the first row of the first rank's input ends in NaN.
    pub has_nan: bool,
    pub seed: u64,
}

impl Case {
    /// A call with no step, which stores `y`.
    pub fn new(dtype: DType, shape: [usize; 2]) -> Self {
        Self {
            dtype,
            shape,
            bias: None,
            sandwich: None,
            branch: None,
            scale: None,
            residual: None,
            in_place: false,
            residual_out: None,
            gamma: None,
            layer_norm: false,
            weight_bias: 0.0,
            beta: None,
            plain: true,
            format: None,
            skew: Default::default(),
            has_nan: false,
            seed: 1,
        }
    }

    /// Draws a call. Some calls have few steps or no `f32` operand, so that they take the lean kernels.
    pub fn draw(rng: &mut Rng, dtype: DType, shape: [usize; 2]) -> Self {
        let (rare, f32_share) = ([0.0, 0.2, 0.7][rng.usize(..3)], [0.0, 0.5][rng.usize(..2)]);
        let mut operand = |share: f32| {
            let dtype = if rng.f32() < f32_share { DType::F32 } else { dtype };
            (rng.f32() < share).then_some(dtype)
        };
        let [bias, sandwich, residual, out, gamma, beta] =
            [rare, rare, 0.7, 0.5, 0.8, 0.4].map(&mut operand);
        let in_place = residual.is_some() && rng.bool();
        let factors = [(); 3].map(|()| [0.22, -1.7, 0.0375, 1.0][rng.usize(..4)]);
        let formats = [Format::Fp8PerToken, Format::Fp8PerGroup, Format::Nvfp4];
        let format = rng.choice(formats).filter(|_| rng.bool());
        let [shift, padding] = [(); 2].map(|()| [0, 0, 0, 0, 8, 16, 1, 4][rng.usize(..8)]);
        Self {
            bias,
            sandwich,
            branch: (rng.f32() < rare).then_some([factors[0], factors[1]]),
            scale: (rng.f32() < rare).then_some(factors[2]),
            residual,
            in_place,
            // An `f32` residual needs an `f32` output.
            residual_out: out
                .filter(|_| !in_place)
                .map(|out| if residual == Some(DType::F32) { DType::F32 } else { out }),
            gamma,
            layer_norm: rng.u8(..3) == 0,
            weight_bias: if gamma.or(sandwich).is_some() && rng.bool() { 1.0 } else { 0.0 },
            beta: gamma.and(beta),
            plain: format.is_none() || rng.bool(),
            format,
            skew: (Misalignment { shift, padding }, rng.bool().then(|| rng.usize(..9))),
            has_nan: format.is_none() && rng.u8(..4) == 0,
            seed: rng.u32(..).into(),
            ..Self::new(dtype, shape)
        }
    }

    /// The same call without the steps that need a whole row.
    pub fn elementwise(self) -> Self {
        let (gamma, sandwich, beta, format) = (None, None, None, None);
        Self { gamma, sandwich, beta, format, weight_bias: 0.0, plain: true, ..self }
    }
}

/// Draws the type of the activations. `f32` is the rarest, because it has no mixed operands.
pub fn draw_dtype(rng: &mut Rng) -> DType {
    [DType::Bf16, DType::Bf16, DType::Bf16, DType::F16, DType::F16, DType::F32][rng.usize(..6)]
}
