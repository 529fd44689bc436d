//! The builder of a quantizing call, which can add a residual and apply RMSNorm first.

use std::marker::PhantomData;

use super::tensor::{QuantizedMut, tensor_scale};
use crate::api::epilogue::epilogue_methods;
use crate::api::pdl::dependent_launch_method;
use crate::device::{Device, StreamRef};
use crate::dtype::{E4m3, Element, Quantizable, TensorScale};
use crate::error::Result;
use crate::ops::quantize::args::QuantizeArgs;
use crate::ops::quantize::format::Format;
use crate::ops::quantize::prepare::prepare_format;
use crate::tensor::View;

/// The builder that [`Device::quantize`] returns. Nothing happens before [`launch`](Self::launch).
///
/// ```text
/// z = input + residual                   or input
/// y = z / rms(z) * gamma + beta          or z
/// codes, scales = quantize(y)
/// ```
///
/// The last axis is a row, and axes before the last two are a batch. Rows may have any one stride.
/// With views made from raw pointers, `output` or `residual_out` may be exactly the same memory as
/// `input` or the residual. No other tensors may overlap.
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct Quantize<'a, T, const N: usize> {
    device: &'a Device,
    args: QuantizeArgs<'a>,
    element: PhantomData<&'a T>,
}

impl Device {
    /// Starts describing the quantization of `input`.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let (shape, layout) = ([2, 64], ScaleLayout::Tiles128x4);
    /// let x = device.upload(&[bf16::ONE; 128])?;
    /// let mut codes = device.zeros::<E2m1x2>(64)?;
    /// let mut scales = device.zeros::<E4m3>(Format::Nvfp4.scales_len(layout, shape)?)?;
    /// let mut global = device.zeros::<EncodeScale>(1)?;
    ///
    /// let to = QuantizedMut::nvfp4(codes.view_mut([2, 32])?, scales.view_mut([512])?)
    ///     .layout(layout)
    ///     .compute_global_scale(global.view_mut([1])?);
    /// device.quantize(x.view(shape)?, to).launch(&stream)?;
    ///
    /// assert_eq!(global.read(&stream)?, [EncodeScale(2688.0)]);
    /// assert_eq!(codes.read(&stream)?, [E2m1x2(0x77); 64]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn quantize<'a, T: Quantizable, const N: usize>(
        &'a self,
        input: View<'a, T, N>,
        to: QuantizedMut<'a, N>,
    ) -> Quantize<'a, T, N> {
        Quantize {
            device: self,
            args: QuantizeArgs::new(input.into(), to.into()),
            element: PhantomData,
        }
    }

    /// Loads every kernel that converts between `T` and this format, or moves its scales.
    ///
    /// Without this, a call loads its kernel when it first needs it. That takes a moment, and waits
    /// for the kernels that are running on the GPU. The first call with `row_counts` also allocates the
    /// host memory in which a kernel reports a bad count.
    #[doc(alias = "warmup")]
    pub fn prepare_format<T: Quantizable>(&self, format: Format) -> Result<()> {
        prepare_format(self, T::DTYPE, format)
    }
}

impl<'a, T: Element, const N: usize> Quantize<'a, T, N> {
    epilogue_methods!(N);
}

impl<'a, const N: usize> Quantize<'a, E4m3, N> {
    /// Gives the scale of the FP8 input. With NVFP4 and one given global scale `G`, the default is a decode
    /// scale of `6 / G`.
    #[inline]
    pub fn input_scale<S: TensorScale>(mut self, scale: View<'a, S, 1>) -> Self {
        self.args.input_scale = Some(tensor_scale(scale));
        self
    }
}

impl<'a, T: Quantizable, const N: usize> Quantize<'a, T, N> {
    /// Gives the number of valid rows in each entry of the batch. The other rows are not read. Their
    /// scales and sums become 0, and their codes and other outputs are left as they were.
    ///
    /// If a count is negative, or more than an entry's rows, that entry's values are taken as NaN. Every
    /// wait on the device then gives an error, until [`Device::clear_error`].
    #[doc(alias = "masked_m")]
    #[inline]
    pub fn row_counts(mut self, counts: View<'a, i32, 1>) -> Self {
        self.args.row_counts = Some(counts.into());
        self
    }

    dependent_launch_method!();

    /// Checks the call and enqueues one kernel, or four if it computes a global scale of several rows.
    /// After [`Device::prepare_format`] it neither allocates nor waits, so a CUDA graph can capture it.
    #[inline]
    pub fn launch<'s>(mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.args.launch(self.device, stream)
    }
}
