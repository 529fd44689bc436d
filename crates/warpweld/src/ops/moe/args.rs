//! The arguments of the MoE finalize, with no type parameters.

use crate::ops::epilogue::args::EpilogueArgs;
use crate::ops::quantize::args::QuantizedTensorMut;
use crate::tensor::TensorRef;

/// The outputs of a MoE layer's experts, and how each token combines them. [`Experts`](crate::Experts) is
/// its typed form, and describes the arithmetic.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ExpertsArgs<'a> {
    /// The routed experts' outputs, in f16, bf16 or f32. They are `[rows, hidden]` with `indices`, and
    /// otherwise `[tokens, top_k, hidden]`.
    pub outputs: TensorRef<'a>,
    /// The row of `outputs` for each choice, or -1 for none: `[tokens, top_k]` of `i32`, with any strides.
    pub indices: Option<TensorRef<'a>>,
    /// The weight of each choice: `[tokens, top_k]` of f16, bf16 or f32, with any strides. The default is 1.
    pub weights: Option<TensorRef<'a>>,
    /// The factor of the routed experts' sum. It must be finite, and is 1 by default.
    pub factor: f32,
    /// The shared expert's output: `[tokens, hidden]`, in the type of `outputs`.
    pub shared: Option<TensorRef<'a>>,
    /// What multiplies each token's row of `shared`.
    pub shared_gate: Option<SharedGate<'a>>,
}

/// The gate of a shared expert. Its tensor is `[tokens]` of f16, bf16 or f32, with any stride.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum SharedGate<'a> {
    /// The tensor holds the factors.
    Factors(TensorRef<'a>),
    /// The factors are the sigmoids of the tensor's entries, in `f32`.
    Logits(TensorRef<'a>),
}

impl<'a> ExpertsArgs<'a> {
    /// Describes a sum with weights of 1, and no shared expert.
    #[inline]
    pub fn new(outputs: TensorRef<'a>, indices: Option<TensorRef<'a>>) -> Self {
        Self { outputs, indices, weights: None, factor: 1.0, shared: None, shared_gate: None }
    }
}

/// The arguments of [`Device::moe_finalize`](crate::Device::moe_finalize).
#[derive(Debug)]
#[non_exhaustive]
pub struct MoeFinalizeArgs<'a> {
    /// The experts' outputs and their routing.
    pub experts: ExpertsArgs<'a>,
    /// The steps after the sum, and the unquantized outputs.
    pub epilogue: EpilogueArgs<'a>,
    /// The tensor that receives `y`, quantized.
    pub quantized: Option<QuantizedTensorMut<'a>>,
    /// Whether to use programmatic dependent launch (PDL) where the GPU has it. The default is true.
    #[doc(alias = "pdl")]
    pub dependent_launch: bool,
}

impl<'a> MoeFinalizeArgs<'a> {
    /// Describes a finalize. Give it at least one output before the launch.
    #[inline]
    pub fn new(experts: ExpertsArgs<'a>) -> Self {
        Self { experts, epilogue: EpilogueArgs::default(), quantized: None, dependent_launch: true }
    }
}
