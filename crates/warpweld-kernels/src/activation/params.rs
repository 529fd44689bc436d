//! The parameters of the activations' kernels.

use bytemuck::{Pod, Zeroable};

use super::functions::Function;
use crate::batch::Divisor;
use crate::choices;
use crate::matrix::Matrix;
use crate::quantizers::QuantizeParams;

/// The parameters of every activation.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ActivationParams {
    /// The shape of the result, the grid and the outputs. It has no input and no epilogue.
    pub common: QuantizeParams,
    /// Where the inputs lie.
    pub inputs: Inputs,
    /// What is computed from them.
    pub formula: Formula,
}

impl AsMut<QuantizeParams> for ActivationParams {
    fn as_mut(&mut self) -> &mut QuantizeParams {
        &mut self.common
    }
}

/// The two packs that each pack of the result is computed from.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Inputs {
    /// The function's argument.
    pub first: Source,
    /// What [`Formula::second`] says.
    pub second: Source,
    /// The number of packs in a head. A row that is not made of heads counts as one long head.
    pub head_packs: Divisor,
    /// The distance between the inputs of neighbouring packs of the result.
    pub pack_bytes: u32,
}

/// A matrix that may have gaps between its entries, or between the heads of a row. Gaps are added modulo
/// 2^64, so they may be negative.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Source {
    /// The matrix that it would be with no gaps.
    pub matrix: Matrix,
    /// The bytes that follow each entry of the batch.
    pub entry_gap: u64,
    /// The bytes that follow each head.
    pub head_gap: u64,
}

/// The arithmetic of an activation.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Formula {
    /// The function.
    pub function: Function,
    /// The part that the second input plays.
    pub second: Second,
    /// What multiplies the function's argument. In the clamped SwiGLU it multiplies only the sigmoid's.
    pub factor: f32,
    /// The bound of the clamped SwiGLU.
    pub limit: f32,
}

choices! {
    /// The part that the second input of an activation plays.
    Second {
        /// There is none.
        NONE = 0,
        /// It multiplies the function's value.
        UP = 1,
        /// It is added to the function's argument.
        BIAS = 2,
        /// It is the pack after the first. The elements of both are gate and up in turn.
        INTERLEAVED = 3,
    }
}
