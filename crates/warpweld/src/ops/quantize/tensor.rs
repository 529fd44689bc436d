//! Quantized tensors in device memory: codes, scales and options, borrowed together.

use std::marker::PhantomData;

use warpweld_kernels::quant::Scaling;

use super::quantized::{QuantizedTensorMut, ScaleDirection, Scales, TensorScaleRef};
use super::{Format, ScaleLayout, ScaleRule};
use crate::dtype::DType;
use crate::tensor::{Layout, TensorMut, TensorRef};
use crate::{DecodeScale, E2m1x2, E4m3, E8m0, EncodeScale, GroupScale, TensorScale, View, ViewMut};

/// A quantized tensor to be read, by [`Device::dequantize`](crate::Device::dequantize).
///
/// Codes have [`Format::codes_shape`] and any row stride. Scales are flat, with
/// [`Format::scales_len`] elements.
#[derive(Clone, Copy, Debug)]
pub struct Quantized<'a, const N: usize> {
    pub(super) parts: Parts<N>,
    borrow: PhantomData<&'a [u8]>,
}

/// A quantized tensor to be written, by [`Device::quantize`](crate::Device::quantize), and how.
///
/// Its sizes are those of [`Quantized`]. An option that its format lacks is an error at the launch.
#[derive(Debug)]
pub struct QuantizedMut<'a, const N: usize> {
    pub(super) parts: Parts<N>,
    borrow: PhantomData<&'a mut [u8]>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Parts<const N: usize> {
    pub format: Format,
    pub codes: Layout<N>,
    pub scales: Layout<1>,
    pub scale_bytes: usize,
    /// Of `scales` in a static format.
    pub direction: Scaling,
    pub options: Options,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Options {
    pub layout: ScaleLayout,
    pub global_scale: Option<(Layout<1>, Scaling)>,
    pub computes_global_scale: bool,
    pub rule: Option<ScaleRule>,
    pub eps: Option<f32>,
    pub power_of_two: bool,
    pub min_scale: bool,
    pub clamp: Option<Layout<1>>,
    pub row_sums: Option<Layout<1>>,
}

pub(super) fn direction<S: TensorScale>() -> Scaling {
    if S::DECODES { Scaling::DECODE } else { Scaling::ENCODE }
}

macro_rules! constructors {
    ($($tensor:ident $view:ident),*) => {$(
        impl<'a, const N: usize> $tensor<'a, N> {
            fn new<S>(format: Format, codes: Layout<N>, scales: Layout<1>) -> Self {
                let (scale_bytes, options) = (size_of::<S>(), Options::default());
                let direction = Scaling::ONE;
                let parts = Parts { format, codes, scales, scale_bytes, direction, options };
                Self { parts, borrow: PhantomData }
            }

            fn scaled_by<S: TensorScale>(format: Format, codes: Layout<N>, scale: Layout<1>) -> Self {
                let mut tensor = Self::new::<S>(format, codes, scale);
                tensor.parts.direction = direction::<S>();
                tensor
            }

            /// [`Format::Int8`]. The scale is only ever read.
            pub fn int8<S: TensorScale>(codes: $view<'a, i8, N>, scale: View<'a, S, 1>) -> Self {
                Self::scaled_by::<S>(Format::Int8, codes.layout, scale.layout)
            }

            /// [`Format::Fp8`]. The scale is only ever read. Quantizing under one that is 0 or not finite
            /// gives NaN codes.
            pub fn fp8<S: TensorScale>(codes: $view<'a, E4m3, N>, scale: View<'a, S, 1>) -> Self {
                Self::scaled_by::<S>(Format::Fp8, codes.layout, scale.layout)
            }

            /// [`Format::Int8PerToken`].
            pub fn int8_per_token(codes: $view<'a, i8, N>, scales: $view<'a, DecodeScale, 1>) -> Self {
                Self::new::<DecodeScale>(Format::Int8PerToken, codes.layout, scales.layout)
            }

            /// [`Format::Fp8PerToken`].
            pub fn fp8_per_token(codes: $view<'a, E4m3, N>, scales: $view<'a, DecodeScale, 1>) -> Self {
                Self::new::<DecodeScale>(Format::Fp8PerToken, codes.layout, scales.layout)
            }

            /// [`Format::Fp8PerGroup`].
            pub fn fp8_per_group<S: GroupScale>(codes: $view<'a, E4m3, N>, scales: $view<'a, S, 1>) -> Self {
                Self::new::<S>(Format::Fp8PerGroup, codes.layout, scales.layout)
            }

            /// [`Format::Fp8PerBlock`].
            pub fn fp8_per_block<S: GroupScale>(codes: $view<'a, E4m3, N>, scales: $view<'a, S, 1>) -> Self {
                Self::new::<S>(Format::Fp8PerBlock, codes.layout, scales.layout)
            }

            /// [`Format::Nvfp4`], with a global scale of 1 unless another is given.
            pub fn nvfp4(codes: $view<'a, E2m1x2, N>, scales: $view<'a, E4m3, 1>) -> Self {
                Self::new::<E4m3>(Format::Nvfp4, codes.layout, scales.layout)
            }

            /// [`Format::Mxfp4`].
            pub fn mxfp4(codes: $view<'a, E2m1x2, N>, scales: $view<'a, E8m0, 1>) -> Self {
                Self::new::<E8m0>(Format::Mxfp4, codes.layout, scales.layout)
            }

            /// [`Format::Mxfp8`].
            pub fn mxfp8(codes: $view<'a, E4m3, N>, scales: $view<'a, E8m0, 1>) -> Self {
                Self::new::<E8m0>(Format::Mxfp8, codes.layout, scales.layout)
            }

            /// The order of the scales, for a format that has a [`Format::block`].
            pub fn layout(mut self, layout: ScaleLayout) -> Self {
                self.parts.options.layout = layout;
                self
            }

            /// NVFP4's global scale. compressed-tensors stores an [`EncodeScale`], and ModelOpt a
            /// [`DecodeScale`]. Quantizing under one that is not positive and finite gives NaN scales.
            pub fn global_scale<S: TensorScale>(mut self, scale: View<'a, S, 1>) -> Self {
                self.parts.options.global_scale = Some((scale.layout, direction::<S>()));
                self.parts.options.computes_global_scale = false;
                self
            }
        }
    )*};
}

constructors!(Quantized View, QuantizedMut ViewMut);

impl<'a, const N: usize> QuantizedMut<'a, N> {
    /// Finds NVFP4's global scale, `2688 / amax` of the finite values or else 1, and stores it. It
    /// reads the input twice.
    pub fn compute_global_scale(mut self, scale: ViewMut<'a, EncodeScale, 1>) -> Self {
        self.parts.options.global_scale = Some((scale.layout, Scaling::ENCODE));
        self.parts.options.computes_global_scale = true;
        self
    }

    /// How an MX format rounds its scales.
    pub fn rule(mut self, rule: ScaleRule) -> Self {
        self.parts.options.rule = Some(rule);
        self
    }

    /// The least magnitude that the scale of an FP8 group or block is made from. The default is 1e-4.
    pub fn eps(mut self, eps: f32) -> Self {
        self.parts.options.eps = Some(eps);
        self
    }

    /// Whether scales of FP8 groups or blocks are rounded up to powers of two, as [`E8m0`] ones always are.
    pub fn power_of_two_scales(mut self, rounds: bool) -> Self {
        self.parts.options.power_of_two = rounds;
        self
    }

    /// Whether per-token FP8 scales are kept from going below 1/229376. It does nothing to per-token INT8.
    pub fn min_scale(mut self, floors: bool) -> Self {
        self.parts.options.min_scale = floors;
        self
    }

    /// Clamps the values of a per-token format to `[low, high]`, each rounded to the input's type.
    /// Infinities are clamped too, and NaN passes. Bounds that are NaN or in the wrong order give NaN.
    pub fn clamp(mut self, bounds: View<'a, f32, 1>) -> Self {
        self.parts.options.clamp = Some(bounds.layout);
        self
    }

    /// Stores the sum of each row of a per-token format: clamped, and not yet quantized. A row may
    /// then have at most 1,048,576 elements.
    pub fn row_sums(mut self, sums: ViewMut<'a, f32, 1>) -> Self {
        self.parts.options.row_sums = Some(sums.layout);
        self
    }
}

impl<'a, const N: usize> From<QuantizedMut<'a, N>> for QuantizedTensorMut<'a> {
    fn from(QuantizedMut { parts, .. }: QuantizedMut<'a, N>) -> Self {
        let Parts { format, options, .. } = parts;
        let floats = |layout| TensorRef::new(layout, DType::F32);
        let given = |scale, scaling| {
            let direction = if scaling == Scaling::DECODE {
                ScaleDirection::Decode
            } else {
                ScaleDirection::Encode
            };
            Scales::Static(TensorScaleRef::new(floats(scale), direction))
        };
        let dtype = match parts.scale_bytes {
            4 => DType::F32,
            _ => format.scales_dtype(ScaleLayout::Packed),
        };
        Self {
            format,
            codes: TensorMut(TensorRef::new(parts.codes, format.codes_dtype())),
            scales: match format.is_static() {
                true => given(parts.scales, parts.direction),
                false => Scales::Dynamic(TensorMut(TensorRef::new(parts.scales, dtype))),
            },
            layout: options.layout,
            global_scale: options.global_scale.map(|(scale, scaling)| {
                match options.computes_global_scale {
                    true => Scales::Dynamic(TensorMut(floats(scale))),
                    false => given(scale, scaling),
                }
            }),
            rule: options.rule,
            eps: options.eps,
            power_of_two_scales: options.power_of_two,
            min_scale: options.min_scale,
            clamp: options.clamp.map(floats),
            row_sums: options.row_sums.map(floats).map(TensorMut),
        }
    }
}
