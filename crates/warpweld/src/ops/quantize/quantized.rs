//! Quantized tensors with no type parameters: codes, scales and options, borrowed together.

use warpweld_kernels::quant::Scaling;

use super::format::{Format, ScaleRule};
use super::layout::ScaleLayout;
use crate::tensor::{TensorMut, TensorRef};

/// Says whether a scale multiplies values or codes. Each is the reciprocal of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScaleDirection {
    /// `code = cast(value * scale)`, like an [`EncodeScale`](crate::EncodeScale).
    Encode,
    /// `value = code * scale`, like a [`DecodeScale`](crate::DecodeScale).
    Decode,
}

impl ScaleDirection {
    /// The direction as a kernel sees it.
    pub(super) fn scaling(self) -> Scaling {
        match self {
            Self::Encode => Scaling::ENCODE,
            Self::Decode => Scaling::DECODE,
        }
    }
}

/// One scale for a whole tensor, or NVFP4's global scales, which a call only reads.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TensorScaleRef<'a> {
    /// The scale: an `f32` tensor of shape `[1]`. NVFP4 also takes one for each entry, or for each row.
    pub tensor: TensorRef<'a>,
    /// Whether the scale multiplies values or codes.
    pub direction: ScaleDirection,
}

impl<'a> TensorScaleRef<'a> {
    /// Pairs a scale with its direction.
    #[inline]
    pub fn new(tensor: TensorRef<'a>, direction: ScaleDirection) -> Self {
        Self { tensor, direction }
    }
}

/// The scales of a quantized tensor. `T` is [`TensorRef`] for reading and [`TensorMut`] for writing.
#[derive(Clone, Copy, Debug)]
pub enum Scales<'a, T> {
    /// One scale that the caller has chosen, as in [`Format::Int8`] and [`Format::Fp8`].
    Static(TensorScaleRef<'a>),
    /// Scales that the quantizer computes from the values, as in every other format. The tensor has
    /// one axis, of [`scales_len`](crate::untyped::scales_len) elements.
    Dynamic(T),
}

/// A quantized tensor to be read. It is the untyped form of [`Quantized`](crate::Quantized).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct QuantizedTensorRef<'a> {
    /// What the codes are, and which of them share a scale.
    pub format: Format,
    /// The codes, of [`Format::codes_dtype`] and [`codes_shape`](crate::untyped::codes_shape). Rows
    /// may have any one stride, and may be [padded](Format::padded_shape) to whole blocks.
    pub codes: TensorRef<'a>,
    /// The scales, of [`Format::scales_dtype`].
    pub scales: Scales<'a, TensorRef<'a>>,
    /// The order of the scales, for a format that has a [`Format::block`].
    pub layout: ScaleLayout,
    /// NVFP4's global scale, for the tensor, for each entry, or for each row. The default is 1.
    pub global_scale: Option<TensorScaleRef<'a>>,
}

impl<'a> QuantizedTensorRef<'a> {
    /// Describes a tensor whose scales are in the linear layout.
    #[inline]
    pub fn new(format: Format, codes: TensorRef<'a>, scales: Scales<'a, TensorRef<'a>>) -> Self {
        Self { format, codes, scales, layout: ScaleLayout::Linear, global_scale: None }
    }
}

/// A quantized tensor to be written, with the quantizer's options. It is the untyped form of
/// [`QuantizedMut`](crate::QuantizedMut), whose methods describe each option.
///
/// An option that the format lacks is an error at the launch.
#[derive(Debug)]
#[non_exhaustive]
pub struct QuantizedTensorMut<'a> {
    /// What the codes are, and which of them share a scale.
    pub format: Format,
    /// The codes, of [`Format::codes_dtype`] and [`codes_shape`](crate::untyped::codes_shape). Rows
    /// may have any one stride, and may be [padded](Format::padded_shape) to whole blocks.
    pub codes: TensorMut<'a>,
    /// The scales, of [`Format::scales_dtype`].
    pub scales: Scales<'a, TensorMut<'a>>,
    /// The order of the scales, for a format that has a [`Format::block`].
    pub layout: ScaleLayout,
    /// NVFP4's global scale: an `f32` vector with one element for the tensor, for each entry, or for each
    /// row. The default is 1. In a dynamic one, the call stores encode scales.
    pub global_scale: Option<Scales<'a, TensorMut<'a>>>,
    /// How an MX format rounds its scales. The default is [`ScaleRule::Up`].
    pub rule: Option<ScaleRule>,
    /// The least amax that the scale of an FP8 group or block is made from. The default is 1e-4.
    pub eps: Option<f32>,
    /// Whether the `f32` scales of FP8 groups or blocks are rounded up to powers of two.
    pub power_of_two_scales: bool,
    /// Whether per-token FP8 scales are kept from going below 1/229376.
    pub min_scale: bool,
    /// The bounds `[low, high]` on the values of a per-token format: an `f32` tensor of shape `[2]`.
    pub clamp: Option<TensorRef<'a>>,
    /// Receives the sum of each row of a per-token format: an `f32` vector with one element for each row.
    pub row_sums: Option<TensorMut<'a>>,
}

impl<'a> QuantizedTensorMut<'a> {
    /// Describes a tensor whose scales are in the linear layout, with no option set.
    #[inline]
    pub fn new(format: Format, codes: TensorMut<'a>, scales: Scales<'a, TensorMut<'a>>) -> Self {
        Self {
            format,
            codes,
            scales,
            layout: ScaleLayout::Linear,
            global_scale: None,
            rule: None,
            eps: None,
            power_of_two_scales: false,
            min_scale: false,
            clamp: None,
            row_sums: None,
        }
    }
}
