//! The arguments of the epilogue that every fused operation has.

pub use super::norm::Norm;
use crate::tensor::{TensorMut, TensorRef};

/// The longest row that a kernel can sum, because the partial sums must fit in shared memory.
pub(crate) const MAX_SUMMED_COLUMNS: usize = 1 << 20;

/// What a fused operation does to the values `s` that it has produced. Every step is optional.
///
/// ```text
/// s = s + bias
/// s = sandwich_norm(s)
/// s = s * own_factor + branch * branch_factor
/// z = s * scale + residual
/// y = norm(z) + beta
/// ```
///
/// Matrices have the shape of the operation's input, and vectors are as long as one of its rows. Every tensor
/// has the input's type, except that the vectors, `residual` and `residual_out` may be `f32`. Each operation
/// above rounds to the input's type, but `z` stays `f32` if `residual` or `residual_out` is.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct EpilogueArgs<'a> {
    /// The vector that is added to `s` first.
    pub bias: Option<TensorRef<'a>>,
    /// The RMSNorm that is applied to `s`, before the residual.
    pub sandwich_norm: Option<SandwichNorm<'a>>,
    /// A second branch that is added to `s`.
    pub branch: Option<Branch<'a>>,
    /// The last factor of `s` before the residual. It must be finite.
    pub scale: Option<f32>,
    /// The matrix that is added to `s`.
    pub residual: Option<Residual<'a>>,
    /// The matrix that receives `z`, even if there is no residual. It cannot be combined with
    /// [`Residual::InPlace`].
    pub residual_out: Option<TensorMut<'a>>,
    /// The norm that is applied to each row of `z`.
    pub norm: Option<Norm<'a>>,
    /// The number that is added, in `f32`, to the weights of `norm` and `sandwich_norm`. Gemma's is 1.
    pub weight_bias: f32,
    /// The vector that is added after the norm. It needs `norm`.
    pub beta: Option<TensorRef<'a>>,
    /// The matrix that receives `y`.
    pub output: Option<TensorMut<'a>>,
}

/// The RMSNorm of an [`EpilogueArgs`] that comes before the residual.
#[derive(Clone, Copy, Debug)]
pub struct SandwichNorm<'a> {
    /// The vector of weights.
    pub gamma: TensorRef<'a>,
    /// The number that is added to the mean square. It must be finite and not negative.
    pub eps: f32,
}

/// The second branch of an [`EpilogueArgs`]. Both factors must be finite.
#[derive(Clone, Copy, Debug)]
pub struct Branch<'a> {
    /// The branch's values. An all-reduce does not sum them, so every rank has the whole.
    pub values: TensorRef<'a>,
    /// The factor of `s`.
    pub own_factor: f32,
    /// The factor of `values`.
    pub branch_factor: f32,
}

/// The residual of an [`EpilogueArgs`].
#[derive(Debug)]
pub enum Residual<'a> {
    /// The residual is added, and then overwritten with `z`.
    InPlace(TensorMut<'a>),
    /// The residual is added, and left as it is.
    ReadOnly(TensorRef<'a>),
}

impl EpilogueArgs<'_> {
    /// Whether no step and no output was asked for. A quantizer then takes a kernel that has no epilogue,
    /// so this must cover every step.
    pub(crate) fn is_empty(&self) -> bool {
        // Every field is named, so that a new step does not compile until it has been considered here.
        matches!(
            self,
            Self {
                bias: None,
                sandwich_norm: None,
                branch: None,
                scale: None,
                residual: None,
                residual_out: None,
                norm: None,
                weight_bias: _,
                beta: _,
                output: None,
            }
        )
    }

    /// Whether `z` is stored, in place or to `residual_out`.
    pub(crate) fn stores_z(&self) -> bool {
        self.updates_residual() || self.residual_out.is_some()
    }

    /// Whether `y` differs from `z`, so that a call which stored only `z` would lose work.
    pub(crate) fn changes_z(&self) -> bool {
        self.norm.is_some()
    }

    pub(super) fn updates_residual(&self) -> bool {
        matches!(self.residual, Some(Residual::InPlace(_)))
    }
}
