//! The arguments of the norms on one GPU, with no type parameters.

pub use super::prepare::prepare_norm;
use crate::ops::epilogue::args::EpilogueArgs;
use crate::ops::quantize::args::QuantizedTensorMut;
use crate::tensor::{TensorMut, TensorRef};

/// The arguments of the epilogue on one GPU. [`Normalize`](crate::Normalize) is its typed form, and
/// describes the strides and which tensors may overlap.
///
/// ```
/// # use warpweld::*;
/// use warpweld::untyped::{Norm, NormArgs};
/// # let device = Simulator::new(0)?.device();
/// # let stream = device.stream()?;
/// let (mut x, gamma) = (device.upload(&[4.0f32, -4.0])?, device.upload(&[1.0f32, 3.0])?);
///
/// let mut args = NormArgs::in_place(x.tensor_mut(DType::F32, &[1, 2])?);
/// args.epilogue.norm = Some(Norm::Rms { gamma: gamma.tensor(DType::F32, &[2])?, eps: 0.0 });
/// args.launch(&device, &stream)?;
///
/// assert_eq!(x.read(&stream)?, [1.0, -3.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct NormArgs<'a> {
    /// The values, in f16, bf16 or `f32`. The last axis is a row, and the axes before the last two are a
    /// batch. If it is `None`, the call is in place: the epilogue's `output` is also the input.
    pub input: Option<TensorRef<'a>>,
    /// The steps and the unquantized outputs.
    pub epilogue: EpilogueArgs<'a>,
    /// The tensor that receives `y`, quantized.
    pub quantized: Option<QuantizedTensorMut<'a>>,
    /// The number of valid rows in each entry of the batch, as an `i32` vector. See
    /// [`Quantize::row_counts`](crate::Quantize::row_counts).
    pub row_counts: Option<TensorRef<'a>>,
    /// Whether to use programmatic dependent launch (PDL) where the GPU has it. The default is true.
    #[doc(alias = "pdl")]
    pub dependent_launch: bool,
}

impl<'a> NormArgs<'a> {
    /// Describes a call that reads `input`. Give it at least one output before the launch.
    #[inline]
    pub fn new(input: TensorRef<'a>) -> Self {
        Self::with_defaults(Some(input), None)
    }

    /// Describes a call in which `data` is both the input and the output.
    #[inline]
    pub fn in_place(data: TensorMut<'a>) -> Self {
        Self::with_defaults(None, Some(data))
    }

    #[inline]
    pub(crate) fn with_defaults(
        input: Option<TensorRef<'a>>,
        output: Option<TensorMut<'a>>,
    ) -> Self {
        let epilogue = EpilogueArgs { output, ..EpilogueArgs::default() };
        Self { input, epilogue, quantized: None, row_counts: None, dependent_launch: true }
    }
}
