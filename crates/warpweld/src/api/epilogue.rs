//! The methods that the builders of all fused operations share.

/// Defines the methods that fill an [`EpilogueArgs`](crate::untyped::EpilogueArgs).
///
/// The builder has a lifetime `'a` and an element type `T`, and keeps the epilogue in
/// `self.args.epilogue`. Its matrices have `$axes` axes.
macro_rules! epilogue_methods {
    ($axes:tt) => {
        /// Adds the residual, and updates it in place to `z`.
        #[inline]
        pub fn add_residual(mut self, residual: $crate::tensor::ViewMut<'a, T, $axes>) -> Self {
            let residual = $crate::ops::epilogue::args::Residual::InPlace(residual.into());
            self.args.epilogue.residual = Some(residual);
            self
        }

        /// Adds the residual, and leaves it as it is.
        #[inline]
        pub fn add_residual_from(mut self, residual: $crate::tensor::View<'a, T, $axes>) -> Self {
            let residual = $crate::ops::epilogue::args::Residual::ReadOnly(residual.into());
            self.args.epilogue.residual = Some(residual);
            self
        }

        /// Stores `z`, even if there is no residual.
        #[inline]
        pub fn residual_out(mut self, residual_out: $crate::tensor::ViewMut<'a, T, $axes>) -> Self {
            self.args.epilogue.residual_out = Some(residual_out.into());
            self
        }

        /// Normalises each row. `gamma` is as long as a row, which has at most 1,048,576 elements.
        ///
        /// A row becomes NaN if it is not finite, or if its mean square overflows or underflows `f32`.
        #[inline]
        pub fn rms_norm(mut self, gamma: $crate::tensor::View<'a, T, 1>, eps: f32) -> Self {
            let norm = $crate::ops::epilogue::args::Norm::Rms { gamma: gamma.into(), eps };
            self.args.epilogue.norm = Some(norm);
            self
        }

        /// Adds a bias, as long as a row, after the norm.
        #[inline]
        pub fn beta(mut self, beta: $crate::tensor::View<'a, T, 1>) -> Self {
            self.args.epilogue.beta = Some(beta.into());
            self
        }

        /// Stores `y`.
        #[inline]
        pub fn output(mut self, output: $crate::tensor::ViewMut<'a, T, $axes>) -> Self {
            self.args.epilogue.output = Some(output.into());
            self
        }
    };
}

pub(crate) use epilogue_methods;
