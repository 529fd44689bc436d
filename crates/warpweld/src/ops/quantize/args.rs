//! The arguments of each quantizing operation, with no type parameters.

pub use super::format::{codes_shape, padded_shape, scales_len};
use super::layout::ScaleLayout;
pub use super::layout::stored_len;
pub use super::prepare::prepare_format;
pub use super::quantized::{
    QuantizedTensorMut, QuantizedTensorRef, ScaleDirection, Scales, TensorScaleRef,
};
use crate::ops::epilogue::args::EpilogueArgs;
use crate::tensor::{TensorMut, TensorRef};

/// The arguments of a quantizing call. [`Quantize`](crate::Quantize) is its typed form, and describes
/// the arithmetic and which tensors may overlap.
///
/// ```
/// # use warpweld::*;
/// use warpweld::untyped::{QuantizeArgs, QuantizedTensorMut, Scales};
/// # let device = Simulator::new(0)?.device();
/// # let stream = device.stream()?;
/// let x = device.upload(&[-127.0f32, 3.0])?;
/// let (mut codes, mut scales) = (device.zeros::<i8>(2)?, device.zeros::<f32>(1)?);
///
/// let to = QuantizedTensorMut::new(
///     Format::Int8PerToken,
///     codes.tensor_mut(DType::I8, &[1, 2])?,
///     Scales::Dynamic(scales.tensor_mut(DType::F32, &[1])?),
/// );
/// QuantizeArgs::new(x.tensor(DType::F32, &[1, 2])?, to).launch(&device, &stream)?;
///
/// assert_eq!((codes.read(&stream)?, scales.read(&stream)?), (vec![-127, 3], vec![1.0]));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct QuantizeArgs<'a> {
    /// The values, in f16, bf16, `f32` or E4M3. The last axis is a row, and the axes before the last two
    /// are a batch.
    pub input: TensorRef<'a>,
    /// The codes and scales to write.
    pub to: QuantizedTensorMut<'a>,
    /// The residual and the norm that come before quantizing. An E4M3 input can have neither.
    pub epilogue: EpilogueArgs<'a>,
    /// The scale of an E4M3 input. With NVFP4 and one static global scale `G`, the default is a decode
    /// scale of `6 / G`.
    pub input_scale: Option<TensorScaleRef<'a>>,
    /// The number of valid rows in each entry of the batch, as an `i32` vector. See
    /// [`Quantize::row_counts`](crate::Quantize::row_counts).
    pub row_counts: Option<TensorRef<'a>>,
    /// Whether to use programmatic dependent launch (PDL) where the GPU has it. The default is true.
    #[doc(alias = "pdl")]
    pub dependent_launch: bool,
}

impl<'a> QuantizeArgs<'a> {
    /// Describes a call that only quantizes.
    #[inline]
    pub fn new(input: TensorRef<'a>, to: QuantizedTensorMut<'a>) -> Self {
        let epilogue = EpilogueArgs::default();
        Self { input, to, epilogue, input_scale: None, row_counts: None, dependent_launch: true }
    }
}

/// The arguments of `output = code * scale`. [`Dequantize`](crate::Dequantize) is its typed form.
#[derive(Debug)]
#[non_exhaustive]
pub struct DequantizeArgs<'a> {
    /// The codes and scales to read.
    pub from: QuantizedTensorRef<'a>,
    /// Receives the values, in f16, bf16 or `f32`.
    pub output: TensorMut<'a>,
    /// The number of valid rows in each entry of the batch, as an `i32` vector. The other rows are
    /// neither read nor written.
    pub row_counts: Option<TensorRef<'a>>,
    /// Whether to use programmatic dependent launch (PDL) where the GPU has it. The default is true.
    #[doc(alias = "pdl")]
    pub dependent_launch: bool,
}

impl<'a> DequantizeArgs<'a> {
    /// Describes a call that dequantizes every row.
    #[inline]
    pub fn new(from: QuantizedTensorRef<'a>, output: TensorMut<'a>) -> Self {
        Self { from, output, row_counts: None, dependent_launch: true }
    }
}

/// Which way a [`MoveScalesArgs`] copies, and the layout that is not the linear one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScaleMove {
    /// From the linear layout into this one, whose padding is zeroed.
    #[doc(alias = "swizzle")]
    Interleave(ScaleLayout),
    /// From this layout into the linear one, which drops the padding.
    #[doc(alias = "unswizzle")]
    Deinterleave(ScaleLayout),
}

/// The arguments of a copy of scales from one layout to another. [`MoveScales`](crate::MoveScales) is
/// its typed form.
///
/// The linear tensor is contiguous, with shape `[M, C]` or a batch of those. The interleaved one has one
/// axis, of [`stored_len`] elements. Both have the same type, which can be any of 1 or 4 bytes.
#[derive(Debug)]
#[non_exhaustive]
pub struct MoveScalesArgs<'a> {
    /// The scales to read.
    pub from: TensorRef<'a>,
    /// Receives the scales.
    pub to: TensorMut<'a>,
    /// Which of the two tensors is interleaved, and in which layout.
    pub direction: ScaleMove,
    /// Whether to use programmatic dependent launch (PDL) where the GPU has it. The default is true.
    #[doc(alias = "pdl")]
    pub dependent_launch: bool,
}

impl<'a> MoveScalesArgs<'a> {
    /// Describes a copy.
    #[inline]
    pub fn new(from: TensorRef<'a>, to: TensorMut<'a>, direction: ScaleMove) -> Self {
        Self { from, to, direction, dependent_launch: true }
    }
}
