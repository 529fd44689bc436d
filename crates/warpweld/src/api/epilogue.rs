//! The methods that the builders of all fused operations share.

/// Defines the methods that fill an [`EpilogueArgs`](crate::untyped::EpilogueArgs).
///
/// The builder has a lifetime `'a` and an element type `T`, and keeps the epilogue in
/// `self.args.epilogue`. Its matrices have `$axes` axes.
macro_rules! epilogue_methods {
    ($axes:tt) => {
        $crate::api::epilogue::with_f32_form! {
            /// Adds a bias, as long as a row, before every other step. An all-reduce adds it once, to
            /// the sum.
            bias, bias_f32(bias: View, 1) => bias = bias.into();

            /// Applies RMSNorm before the residual is added, as Gemma does.
            sandwich_norm, sandwich_norm_f32(gamma: View, 1, eps) => sandwich_norm =
                $crate::ops::epilogue::args::SandwichNorm { gamma: gamma.into(), eps };

            /// Adds the residual, and updates it in place to `z`.
            add_residual, add_residual_f32(residual: ViewMut, $axes) => residual =
                $crate::ops::epilogue::args::Residual::InPlace(residual.into());

            /// Adds the residual, and leaves it as it is.
            add_residual_from, add_residual_from_f32(residual: View, $axes) => residual =
                $crate::ops::epilogue::args::Residual::ReadOnly(residual.into());

            /// Stores `z`, even if there is no residual.
            residual_out, residual_out_f32(residual_out: ViewMut, $axes) => residual_out =
                residual_out.into();

            /// Normalises each row by RMSNorm. `gamma` is as long as a row, which has at most 1,048,576
            /// elements.
            ///
            /// A row becomes NaN if it is not finite, or if its mean square overflows or underflows `f32`.
            rms_norm, rms_norm_f32(gamma: View, 1, eps) => norm =
                $crate::ops::epilogue::args::Norm::Rms { gamma: gamma.into(), eps };

            /// Normalises each row by LayerNorm, in place of RMSNorm. [`beta`](Self::beta) gives its bias.
            ///
            /// A row becomes NaN if it is not finite, or if its sum or its variance overflows or
            /// underflows `f32`.
            layer_norm, layer_norm_f32(gamma: View, 1, eps) => norm =
                $crate::ops::epilogue::args::Norm::Layer { gamma: gamma.into(), eps };

            /// Adds a bias, as long as a row, after the norm.
            beta, beta_f32(beta: View, 1) => beta = beta.into();
        }

        /// Replaces the sum `s` by `s * own_factor + branch * branch_factor` before the residual is added,
        /// as Falcon-H1 does. An all-reduce does not sum `branch`, so every rank has the whole of it.
        #[inline]
        pub fn add_branch(
            mut self,
            branch: $crate::tensor::View<'a, T, $axes>,
            own_factor: f32,
            branch_factor: f32,
        ) -> Self {
            let values = branch.into();
            let branch = $crate::ops::epilogue::args::Branch { values, own_factor, branch_factor };
            self.args.epilogue.branch = Some(branch);
            self
        }

        /// Multiplies the sum by `factor` just before the residual is added, as Granite does.
        #[inline]
        pub fn scale(mut self, factor: f32) -> Self {
            self.args.epilogue.scale = Some(factor);
            self
        }

        /// Adds a number, in `f32`, to the weights of the norm and of the sandwich norm. Gemma's is 1.
        #[inline]
        pub fn weight_bias(mut self, weight_bias: f32) -> Self {
            self.args.epilogue.weight_bias = weight_bias;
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

/// Defines each method twice: for an operand of the builder's type, and for one of `f32`. A single generic
/// method would leave the compiler unable to infer an operand's type from the builder's.
macro_rules! with_f32_form {
    ($(
        $(#[$doc:meta])*
        $name:ident, $f32_name:ident($operand:ident: $view:ident, $axes:tt $(, $number:ident)?)
            => $field:ident = $value:expr;
    )*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name(
            mut self,
            $operand: $crate::tensor::$view<'a, T, $axes>
            $(, $number: f32)?
        ) -> Self {
            self.args.epilogue.$field = Some($value);
            self
        }

        #[doc = concat!(
            "[`", stringify!($name), "`](Self::", stringify!($name), ") with `", stringify!($operand),
            "` in `f32`, whatever the type of the activations."
        )]
        #[inline]
        pub fn $f32_name(
            mut self,
            $operand: $crate::tensor::$view<'a, f32, $axes>
            $(, $number: f32)?
        ) -> Self {
            self.args.epilogue.$field = Some($value);
            self
        }
    )*};
}

pub(crate) use {epilogue_methods, with_f32_form};
