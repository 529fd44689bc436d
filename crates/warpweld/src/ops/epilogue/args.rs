//! The arguments of the epilogue that every fused operation has, and their checks.
//!
//! This is the host's only list of the epilogue's steps. Other host code asks the kernel's
//! [`Epilogue`] what it does.

use warpweld_kernels::fused::Epilogue;
use warpweld_kernels::matrix::Matrix;

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ops::operands::{Access, Operands};
use crate::tensor::{TensorMut, TensorRef};

/// The longest row that a kernel can sum, because the partial sums must fit in shared memory.
pub(crate) const MAX_SUMMED_COLUMNS: usize = 1 << 20;

/// What a fused operation does to the values `s` that it has produced. Every step is optional.
///
/// ```text
/// z = s + residual          or s
/// y = norm(z) + beta        or z
/// ```
///
/// Every tensor has the type of the operation's input. Matrices also have the input's shape, and vectors
/// are as long as one of its rows.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct EpilogueArgs<'a> {
    /// The matrix that is added to `s`.
    pub residual: Option<Residual<'a>>,
    /// The matrix that receives `z`, even if there is no residual. It cannot be combined with
    /// [`Residual::InPlace`].
    pub residual_out: Option<TensorMut<'a>>,
    /// The norm that is applied to each row of `z`.
    pub norm: Option<Norm<'a>>,
    /// The vector that is added after the norm. It needs `norm`.
    pub beta: Option<TensorRef<'a>>,
    /// The matrix that receives `y`.
    pub output: Option<TensorMut<'a>>,
}

/// The residual of an [`EpilogueArgs`].
#[derive(Debug)]
pub enum Residual<'a> {
    /// The residual is added, and then overwritten with `z`.
    InPlace(TensorMut<'a>),
    /// The residual is added, and left as it is.
    ReadOnly(TensorRef<'a>),
}

/// The norm of an [`EpilogueArgs`]. A normalised row has at most 1,048,576 elements.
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
}

impl EpilogueArgs<'_> {
    /// Whether no step and no output was asked for. A quantizer then takes a kernel that has no epilogue,
    /// so this must cover every step.
    pub(crate) fn is_empty(&self) -> bool {
        self.residual.is_none() && !self.stores_z() && !self.changes_z() && self.output.is_none()
    }

    /// Whether `z` is stored, in place or to `residual_out`.
    pub(crate) fn stores_z(&self) -> bool {
        self.updates_residual() || self.residual_out.is_some()
    }

    /// Whether `y` differs from `z`, so that a call which stored only `z` would lose work. Every step
    /// after `z` must count here, because [`Self::is_empty`] relies on it.
    pub(crate) fn changes_z(&self) -> bool {
        // Every field is named, so that a new step does not compile until it has been considered here.
        let Self { norm, beta: _, residual: _, residual_out: _, output: _ } = self;
        norm.is_some()
    }

    fn updates_residual(&self) -> bool {
        matches!(self.residual, Some(Residual::InPlace(_)))
    }

    /// Checks every tensor against the call's shape and `dtype`. Returns the kernel's epilogue, and the
    /// matrix that receives `y`.
    #[inline]
    pub(crate) fn check(
        &self,
        operands: &mut Operands<'_>,
        dtype: DType,
    ) -> Result<(Epilogue, Matrix)> {
        self.check_options(operands.columns())?;
        let (residual, access) = match &self.residual {
            Some(Residual::InPlace(residual)) => (Some(&residual.0), Access::Write),
            Some(Residual::ReadOnly(residual)) => (Some(residual), Access::Read),
            None => (None, Access::Read),
        };
        let residual = operands.matrix("residual", residual, dtype, access)?;
        let residual_out = written(operands, "residual_out", &self.residual_out, dtype)?;
        let (gamma, eps) = match &self.norm {
            Some(Norm::Rms { gamma, eps }) => (Some(gamma), *eps),
            None => (None, 0.0),
        };
        let epilogue = Epilogue {
            residual,
            residual_out: if self.updates_residual() { residual } else { residual_out },
            gamma: operands.weights("gamma", gamma, dtype)?,
            beta: operands.weights("beta", self.beta.as_ref(), dtype)?,
            eps,
            hidden: operands.columns() as f32,
        };
        Ok((epilogue, written(operands, "output", &self.output, dtype)?))
    }

    fn check_options(&self, columns: usize) -> Result<()> {
        let (argument, problem) = match self.norm {
            Some(_) if columns > MAX_SUMMED_COLUMNS => {
                return Err(Error::long_rows(columns, MAX_SUMMED_COLUMNS));
            }
            Some(Norm::Rms { eps, .. }) if !(eps.is_finite() && eps >= 0.0) => {
                ("eps", format!("is {eps}, but must be finite and not negative"))
            }
            None if self.beta.is_some() => ("beta", "is given without `rms_norm`".into()),
            _ if self.updates_residual() && self.residual_out.is_some() => (
                "residual_out",
                "is given, but `add_residual` works in place; use `add_residual_from`".into(),
            ),
            _ => return Ok(()),
        };
        Err(Error::argument(argument, problem))
    }
}

/// Checks an optional output of the call's shape.
#[inline]
fn written(
    operands: &mut Operands<'_>,
    name: &'static str,
    tensor: &Option<TensorMut<'_>>,
    dtype: DType,
) -> Result<Matrix> {
    operands.matrix(name, tensor.as_ref().map(|tensor| &tensor.0), dtype, Access::Write)
}
