//! The residual, RMSNorm and plain output that every fused operation offers.

pub(crate) mod args;

use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::norm;

use crate::ops::check::{Access, Checker};
use crate::tensor::Layout;
use crate::{Error, Result};

pub(crate) use args::MAX_SUMMED_COLUMNS;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Epilogue<const N: usize> {
    pub residual: Option<Layout<N>>,
    pub residual_out: Option<Layout<N>>,
    pub updates_residual: bool,
    pub norm: Option<(Layout<1>, f32)>,
    pub beta: Option<Layout<1>>,
    pub output: Option<Layout<N>>,
}

/// The methods of a builder that has an `epilogue`, a lifetime `'a` and an element type `T`.
macro_rules! epilogue_methods {
    ($rank:tt) => {
        /// Adds the residual, and updates it in place to `z`.
        pub fn add_residual(mut self, residual: ViewMut<'a, T, $rank>) -> Self {
            (self.epilogue.residual, self.epilogue.updates_residual) =
                (Some(residual.layout), true);
            self
        }

        /// Adds the residual, and leaves it as it is.
        pub fn add_residual_from(mut self, residual: View<'a, T, $rank>) -> Self {
            (self.epilogue.residual, self.epilogue.updates_residual) =
                (Some(residual.layout), false);
            self
        }

        /// Stores `z`, also if there is no residual.
        pub fn residual_out(mut self, residual_out: ViewMut<'a, T, $rank>) -> Self {
            self.epilogue.residual_out = Some(residual_out.layout);
            self
        }

        /// Normalises each row. `gamma` is as long as a row, which is at most 1,048,576.
        ///
        /// A row becomes NaN if it is not finite, or if its mean square overflows or underflows `f32`.
        pub fn rms_norm(mut self, gamma: View<'a, T, 1>, eps: f32) -> Self {
            self.epilogue.norm = Some((gamma.layout, eps));
            self
        }

        /// Adds a bias, as long as a row, after the norm.
        pub fn beta(mut self, beta: View<'a, T, 1>) -> Self {
            self.epilogue.beta = Some(beta.layout);
            self
        }

        /// Stores `y`.
        pub fn output(mut self, output: ViewMut<'a, T, $rank>) -> Self {
            self.epilogue.output = Some(output.layout);
            self
        }
    };
}

pub(crate) use epilogue_methods;

impl<const N: usize> Epilogue<N> {
    pub fn stores_z(&self) -> bool {
        self.updates_residual || self.residual_out.is_some()
    }

    pub fn does_anything(&self) -> bool {
        self.residual.is_some() || self.stores_z() || self.norm.is_some() || self.output.is_some()
    }

    /// The kernel's epilogue and its plain output.
    pub fn operands<T>(&self, checker: &mut Checker<'_, N>) -> Result<(norm::Epilogue, Matrix)> {
        self.check_options(checker.columns())?;
        let access = if self.updates_residual { Access::Write } else { Access::Read };
        let residual = checker.matrix::<T>("residual", self.residual, access)?;
        let residual_out = checker.matrix::<T>("residual_out", self.residual_out, Access::Write)?;
        let epilogue = norm::Epilogue {
            residual,
            residual_out: if self.updates_residual { residual } else { residual_out },
            gamma: checker.weights::<T>("gamma", self.norm.map(|(gamma, _)| gamma))?,
            beta: checker.weights::<T>("beta", self.beta)?,
            eps: self.norm.map_or(0.0, |(_, eps)| eps),
            hidden: checker.columns() as f32,
        };
        Ok((epilogue, checker.matrix::<T>("output", self.output, Access::Write)?))
    }

    fn check_options(&self, columns: usize) -> Result<()> {
        let (argument, problem) = match self.norm {
            Some(_) if columns > MAX_SUMMED_COLUMNS => {
                return Err(Error::long_rows(columns, MAX_SUMMED_COLUMNS));
            }
            Some((_, eps)) if !(eps.is_finite() && eps >= 0.0) => {
                ("eps", format!("is {eps}, but must be finite and not negative"))
            }
            None if self.beta.is_some() => ("beta", "is given without `rms_norm`".into()),
            _ if self.updates_residual && self.residual_out.is_some() => (
                "residual_out",
                "is given, but `add_residual` works in place; use `add_residual_from`".into(),
            ),
            _ => return Ok(()),
        };
        Err(Error::argument(argument, problem))
    }
}
