//! The norms that there are.

use warpweld_kernels::fused::steps::Steps;

use crate::tensor::TensorRef;

/// The norm of an [`EpilogueArgs`](crate::untyped::EpilogueArgs). A normalised row has at most 1,048,576 elements.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Norm<'a> {
    /// RMSNorm: `z / sqrt(mean(z²) + eps) * gamma`.
    ///
    /// A row becomes NaN if it is not finite, or if its mean square overflows or underflows `f32`.
    Rms {
        /// The vector of weights.
        gamma: TensorRef<'a>,
        /// The number that is added to the mean square. It must be finite and not negative.
        eps: f32,
    },
    /// LayerNorm: `(z - mean(z)) / sqrt(var(z) + eps) * gamma`.
    ///
    /// A row becomes NaN if it is not finite, or if its sum or its variance overflows or underflows `f32`.
    Layer {
        /// The vector of weights.
        gamma: TensorRef<'a>,
        /// The number that is added to the variance. It must be finite and not negative.
        eps: f32,
    },
}

impl<'a> Norm<'a> {
    /// The kernels' kind of norm, the weights and `eps`.
    #[inline]
    pub(super) fn parts(&self) -> (Steps, &TensorRef<'a>, f32) {
        match self {
            Self::Rms { gamma, eps } => (Steps::NONE, gamma, *eps),
            Self::Layer { gamma, eps } => (Steps::LAYER_NORM, gamma, *eps),
        }
    }
}
