//! Typed quantized tensors. Their constructors pair each format with the types of its codes and scales.

use crate::dtype::{DecodeScale, E2m1x2, E4m3, E8m0, EncodeScale, GroupScale, TensorScale};
use crate::ops::quantize::format::{Format, ScaleRule};
use crate::ops::quantize::layout::ScaleLayout;
use crate::ops::quantize::quantized::{
    QuantizedTensorMut, QuantizedTensorRef, ScaleDirection, Scales, TensorScaleRef,
};
use crate::tensor::{View, ViewMut};

/// A quantized tensor that [`Device::dequantize`](crate::Device::dequantize) reads.
///
/// The codes have [`Format::codes_shape`] and any row stride. The scales have one axis, of
/// [`Format::scales_len`] elements. In a format with blocks, both may be those of a
/// [padded shape](Format::padded_shape).
#[derive(Clone, Copy, Debug)]
pub struct Quantized<'a, const N: usize>(QuantizedTensorRef<'a>);

/// A quantized tensor that [`Device::quantize`](crate::Device::quantize) or an all-reduce writes, with
/// the quantizer's options.
///
/// Its sizes are those of [`Quantized`]. An option that its format lacks is an error at the launch.
#[derive(Debug)]
pub struct QuantizedMut<'a, const N: usize>(QuantizedTensorMut<'a>);

/// Turns the direction that a scale's type states into a value.
#[inline]
pub(super) fn tensor_scale<S: TensorScale>(scale: View<'_, S, 1>) -> TensorScaleRef<'_> {
    let direction = if S::DECODES { ScaleDirection::Decode } else { ScaleDirection::Encode };
    TensorScaleRef::new(scale.into(), direction)
}

/// Defines what both tensors have. `$view` is the view of the codes, and `$untyped` the wrapped struct.
macro_rules! shared_methods {
    ($tensor:ident, $view:ident, $untyped:ident) => {
        impl<'a, const N: usize> $tensor<'a, N> {
            /// Describes a tensor in [`Format::Int8`]. Calls only read the scale.
            #[inline]
            pub fn int8<S: TensorScale>(codes: $view<'a, i8, N>, scale: View<'a, S, 1>) -> Self {
                Self($untyped::new(Format::Int8, codes.into(), Scales::Static(tensor_scale(scale))))
            }

            /// Describes a tensor in [`Format::Fp8`]. Calls only read the scale. Quantizing with a scale
            /// that is 0 or not finite gives NaN codes.
            #[inline]
            pub fn fp8<S: TensorScale>(codes: $view<'a, E4m3, N>, scale: View<'a, S, 1>) -> Self {
                Self($untyped::new(Format::Fp8, codes.into(), Scales::Static(tensor_scale(scale))))
            }

            /// Describes a tensor in [`Format::Int8PerToken`].
            #[inline]
            pub fn int8_per_token(
                codes: $view<'a, i8, N>,
                scales: $view<'a, DecodeScale, 1>,
            ) -> Self {
                Self($untyped::new(
                    Format::Int8PerToken,
                    codes.into(),
                    Scales::Dynamic(scales.into()),
                ))
            }

            /// Describes a tensor in [`Format::Fp8PerToken`].
            #[inline]
            pub fn fp8_per_token(
                codes: $view<'a, E4m3, N>,
                scales: $view<'a, DecodeScale, 1>,
            ) -> Self {
                Self($untyped::new(
                    Format::Fp8PerToken,
                    codes.into(),
                    Scales::Dynamic(scales.into()),
                ))
            }

            /// Describes a tensor in [`Format::Fp8PerGroup`].
            #[inline]
            pub fn fp8_per_group<S: GroupScale>(
                codes: $view<'a, E4m3, N>,
                scales: $view<'a, S, 1>,
            ) -> Self {
                Self($untyped::new(
                    Format::Fp8PerGroup,
                    codes.into(),
                    Scales::Dynamic(scales.into()),
                ))
            }

            /// Describes a tensor in [`Format::Fp8PerBlock`].
            #[inline]
            pub fn fp8_per_block<S: GroupScale>(
                codes: $view<'a, E4m3, N>,
                scales: $view<'a, S, 1>,
            ) -> Self {
                Self($untyped::new(
                    Format::Fp8PerBlock,
                    codes.into(),
                    Scales::Dynamic(scales.into()),
                ))
            }

            /// Describes a tensor in [`Format::Nvfp4`]. Its global scale is 1 unless another is given.
            #[inline]
            pub fn nvfp4(codes: $view<'a, E2m1x2, N>, scales: $view<'a, E4m3, 1>) -> Self {
                Self($untyped::new(Format::Nvfp4, codes.into(), Scales::Dynamic(scales.into())))
            }

            /// Describes a tensor in [`Format::Mxfp4`].
            #[inline]
            pub fn mxfp4(codes: $view<'a, E2m1x2, N>, scales: $view<'a, E8m0, 1>) -> Self {
                Self($untyped::new(Format::Mxfp4, codes.into(), Scales::Dynamic(scales.into())))
            }

            /// Describes a tensor in [`Format::Mxfp8`].
            #[inline]
            pub fn mxfp8(codes: $view<'a, E4m3, N>, scales: $view<'a, E8m0, 1>) -> Self {
                Self($untyped::new(Format::Mxfp8, codes.into(), Scales::Dynamic(scales.into())))
            }

            /// Sets the order of the scales, for a format that has a [`Format::block`].
            #[doc(alias = "swizzle")]
            #[inline]
            pub fn layout(mut self, layout: ScaleLayout) -> Self {
                self.0.layout = layout;
                self
            }
        }

        impl<'a, const N: usize> From<$tensor<'a, N>> for $untyped<'a> {
            #[inline]
            fn from(tensor: $tensor<'a, N>) -> Self {
                tensor.0
            }
        }
    };
}

shared_methods!(Quantized, View, QuantizedTensorRef);
shared_methods!(QuantizedMut, ViewMut, QuantizedTensorMut);

impl<'a, const N: usize> Quantized<'a, N> {
    /// Gives NVFP4's global scale. compressed-tensors stores an [`EncodeScale`], and ModelOpt a
    /// [`DecodeScale`]. The vector has one scale for the tensor, for each entry of the batch, or for each row.
    #[inline]
    pub fn global_scale<S: TensorScale>(mut self, scale: View<'a, S, 1>) -> Self {
        self.0.global_scale = Some(tensor_scale(scale));
        self
    }
}

impl<'a, const N: usize> QuantizedMut<'a, N> {
    /// Gives NVFP4's global scale, in either direction. The vector has one scale for the tensor, for each
    /// entry of the batch, or for each row. If one is not positive and finite, its block scales become NaN.
    #[inline]
    pub fn global_scale<S: TensorScale>(mut self, scale: View<'a, S, 1>) -> Self {
        self.0.global_scale = Some(Scales::Static(tensor_scale(scale)));
        self
    }

    /// Computes NVFP4's global scale and stores it. The vector has one scale for the tensor, for each entry
    /// of the batch, or for each row. Each is `2688 / amax` of its finite values, or 1 if that is not finite.
    ///
    /// A row's scale comes from the kernel that quantizes. For the others, the call reads the input twice.
    #[inline]
    pub fn compute_global_scale(mut self, scale: ViewMut<'a, EncodeScale, 1>) -> Self {
        self.0.global_scale = Some(Scales::Dynamic(scale.into()));
        self
    }

    /// Sets how an MX format rounds its scales.
    #[inline]
    pub fn rule(mut self, rule: ScaleRule) -> Self {
        self.0.rule = Some(rule);
        self
    }

    /// Sets the least amax that the scale of an FP8 group or block is made from. The default is 1e-4.
    #[inline]
    pub fn eps(mut self, eps: f32) -> Self {
        self.0.eps = Some(eps);
        self
    }

    /// Says whether the scales of FP8 groups or blocks are rounded up to powers of two. Scales of type
    /// [`E8m0`] always are.
    #[inline]
    #[doc(alias = "use_ue8m0")]
    pub fn power_of_two_scales(mut self, rounds: bool) -> Self {
        self.0.power_of_two_scales = rounds;
        self
    }

    /// Says whether per-token FP8 scales are kept from going below 1/229376. Per-token INT8 ignores it.
    #[inline]
    pub fn min_scale(mut self, floors: bool) -> Self {
        self.0.min_scale = floors;
        self
    }

    /// Clamps the values of a per-token format to `[low, high]`, each rounded to the input's type.
    /// Infinities are clamped too, and NaN passes. Bounds that are NaN or in the wrong order give NaN.
    #[inline]
    pub fn clamp(mut self, bounds: View<'a, f32, 1>) -> Self {
        self.0.clamp = Some(bounds.into());
        self
    }

    /// Stores the sum of each row of a per-token format, after clamping and before quantizing. A row may
    /// then have at most 1,048,576 elements.
    #[inline]
    pub fn row_sums(mut self, sums: ViewMut<'a, f32, 1>) -> Self {
        self.0.row_sums = Some(sums.into());
        self
    }
}
