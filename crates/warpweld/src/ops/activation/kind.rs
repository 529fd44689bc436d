//! The activations that there are.

use warpweld_kernels::activation::Function;

/// An activation function. `rn` rounds to the input's type, where PyTorch rounds too.
///
/// A *gated* activation has two inputs, the gate `g` and the up projection `u`. They are the halves of
/// the input's rows, or else two tensors: see [`Activate::up`](crate::Activate::up).
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `rn(rn(silu(g)) * u)`, where `silu(g)` is `g * sigmoid(g)`. With two tensors, this is the SiLU gate.
    #[doc(alias = "silu_and_mul")]
    SwiGlu,
    /// The SwiGLU of gpt-oss, in whose rows `g` and `u` alternate. It lowers `g` to `limit`, clamps `u` to
    /// `±limit`, and gives `rn((u + 1) * g * sigmoid(alpha * g))`.
    #[doc(alias = "swigluoai_and_mul")]
    ClampedSwiGlu {
        /// The slope of the sigmoid, which is 1.702 in gpt-oss. It must be positive and finite.
        alpha: f32,
        /// The bound, which is 7 in gpt-oss. It must be positive, and may be infinite.
        limit: f32,
    },
    /// `rn(rn(gelu(g)) * u)`, with the GELU of [`Self::GeluTanh`].
    #[doc(alias = "gelu_tanh_and_mul")]
    GeGluTanh,
    /// `rn(rn(gelu(g)) * u)`, with the GELU of [`Self::GeluErf`].
    #[doc(alias = "gelu_and_mul")]
    GeGluErf,
    /// `rn(rn(sigmoid(g)) * u)`.
    #[doc(alias = "glu")]
    SigmoidGate,
    /// `rn(x / 2 * (1 + tanh(sqrt(2 / π) * (x + 0.044715 x³))))`.
    #[doc(alias = "gelu_new", alias = "gelu_pytorch_tanh")]
    GeluTanh,
    /// `rn(x / 2 * (1 + erf(x / sqrt(2))))`.
    #[doc(alias = "gelu")]
    GeluErf,
    /// `rn(max(x, 0)²)`.
    #[doc(alias = "relu2")]
    ReluSquared,
}

impl Activation {
    /// Whether each result comes from two elements, a gate and an up projection.
    pub fn is_gated(self) -> bool {
        match self {
            Self::GeluTanh | Self::GeluErf | Self::ReluSquared => false,
            Self::SwiGlu | Self::ClampedSwiGlu { .. } | Self::SigmoidGate => true,
            Self::GeGluTanh | Self::GeGluErf => true,
        }
    }

    pub(super) fn function(self) -> Function {
        match self {
            Self::SwiGlu => Function::SILU,
            Self::ClampedSwiGlu { .. } => Function::CLAMPED_SWIGLU,
            Self::GeGluTanh | Self::GeluTanh => Function::GELU_TANH,
            Self::GeGluErf | Self::GeluErf => Function::GELU_ERF,
            Self::SigmoidGate => Function::SIGMOID,
            Self::ReluSquared => Function::RELU_SQUARED,
        }
    }
}
