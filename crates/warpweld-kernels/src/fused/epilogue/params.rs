//! The epilogue's operands, and what the host asks about them.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;

use super::steps::{StepSet, Steps};
use crate::matrix::Matrix;

/// The operands and options of the epilogue. All zeros is the epilogue with no step.
///
/// The fields that [`Basic`](super::steps::Basic) kernels do not read lie together, so that those kernels
/// skip a whole line of the constant cache.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Epilogue {
    /// The matrix that is added to `s`.
    pub residual: Matrix,
    /// The matrix that receives `z`. It may be `residual`.
    pub residual_out: Matrix,
    /// The norm's weights. Giving them turns the norm on.
    pub gamma: Matrix,
    /// The bias that is added after the norm.
    pub beta: Matrix,
    /// The number that is added to the norm's mean square or variance.
    pub eps: f32,
    /// The length of a row, as the divisor of a mean square.
    pub hidden: f32,
    /// The steps beyond the basic ones. A basic step is on if its operand is given.
    pub further_steps: Steps,
    /// The operands that are `f32` beside 16-bit activations.
    pub f32_operands: F32Operands,
    /// `1 / hidden`.
    pub inverse_hidden: f32,
    /// The number that is added to the weights of both norms.
    pub weight_bias: f32,
    /// The number that is added to the sandwich norm's mean square.
    pub sandwich_eps: f32,
    /// The factor of `s` before the residual is added.
    pub scale: f32,
    /// The factor of `s` before `branch` is added.
    pub own_factor: f32,
    /// The factor of `branch`.
    pub branch_factor: f32,
    /// The vector that is added to `s`.
    pub bias: Matrix,
    /// The sandwich norm's weights.
    pub sandwich: DevPtr<u8>,
    /// The second branch.
    pub branch: Matrix,
}

/// A set of the epilogue's operands. `residual_out` is no member, because it has the type of `z`.
#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct F32Operands(u32);

impl F32Operands {
    /// [`Epilogue::residual`].
    pub const RESIDUAL: Self = Self(1);
    /// [`Epilogue::gamma`].
    pub const GAMMA: Self = Self(1 << 1);
    /// [`Epilogue::beta`].
    pub const BETA: Self = Self(1 << 2);
    /// [`Epilogue::bias`].
    pub const BIAS: Self = Self(1 << 3);
    /// [`Epilogue::sandwich`].
    pub const SANDWICH: Self = Self(1 << 4);

    /// Adds an operand to the set.
    #[inline]
    pub fn insert(&mut self, operand: Self) {
        self.0 |= operand.0;
    }

    #[inline(always)]
    pub(super) fn contains(self, operand: Self) -> bool {
        self.0 & operand.0 != 0
    }
}

impl Epilogue {
    /// Whether the call uses a step. This is a constant if `E` leaves no choice.
    #[cfg_attr(gpu, inline(always))]
    pub(in crate::fused) fn has<E: StepSet>(&self, step: Steps) -> bool {
        let is_on = match step {
            Steps::RESIDUAL => self.residual.is_given(),
            Steps::STORE_Z => self.residual_out.is_given(),
            Steps::NORM => self.gamma.is_given(),
            Steps::BETA => self.beta.is_given(),
            _ => self.further_steps.contains(step),
        };
        E::CERTAIN.contains(step) | (E::POSSIBLE.contains(step) & is_on)
    }
}

/// The methods for the host, which thereby needs no list of the operands.
impl Epilogue {
    /// The steps that this call uses. Only a kernel that [serves](StepSet::serves) them may
    /// be chosen.
    #[inline]
    pub fn steps(&self) -> Steps {
        self.further_steps
            .with(Steps::RESIDUAL.only_if(self.residual.is_given()))
            .with(Steps::STORE_Z.only_if(self.residual_out.is_given()))
            .with(Steps::NORM.only_if(self.gamma.is_given()))
            .with(Steps::BETA.only_if(self.beta.is_given()))
    }

    /// Whether there is either norm, which takes sums over each row.
    #[inline]
    pub fn normalises(&self) -> bool {
        self.gamma.is_given() || self.further_steps.contains(Steps::SANDWICH)
    }

    /// The size of the part of `z` that goes with this many bytes of the input.
    #[inline]
    pub fn z_bytes(&self, input_bytes: usize) -> usize {
        input_bytes.saturating_mul(1 + usize::from(self.further_steps.contains(Steps::F32_Z)))
    }

    /// The matrices that the epilogue reads. Each has the shape of the input, or was not given.
    #[inline]
    pub fn inputs(&self) -> [Matrix; 2] {
        [self.residual, self.branch]
    }

    /// The same epilogue with no outputs.
    #[inline]
    pub(in crate::fused) fn without_outputs(self) -> Self {
        Self { residual_out: Matrix::zeroed(), ..self }
    }

    /// The same epilogue on the part of the input that starts `rows` rows down and `bytes` bytes along.
    /// A row that is normalised is never cut, so the norms' vectors stay.
    #[inline]
    pub(in crate::fused) fn shifted(self, rows: u32, bytes: usize) -> Self {
        let along = |operand| bytes << u32::from(self.f32_operands.contains(operand));
        Self {
            residual: self.residual.shifted(rows, along(F32Operands::RESIDUAL)),
            residual_out: self.residual_out.shifted(rows, self.z_bytes(bytes)),
            bias: self.bias.shifted(0, along(F32Operands::BIAS)),
            branch: self.branch.shifted(rows, bytes),
            ..self
        }
    }

    /// The options that ranks must agree on when each computes `y` for some rows on behalf of all.
    #[inline]
    pub fn signature(&self) -> [u64; 4] {
        [
            [self.steps().bits(), self.f32_operands.0],
            [self.eps, self.sandwich_eps].map(f32::to_bits),
            [self.weight_bias, self.scale].map(f32::to_bits),
            [self.own_factor, self.branch_factor].map(f32::to_bits),
        ]
        .map(bytemuck::cast)
    }
}
