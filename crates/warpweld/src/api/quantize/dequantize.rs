//! The builder of a call that turns codes and scales back into values.

use std::marker::PhantomData;

use super::tensor::Quantized;
use crate::api::pdl::dependent_launch_method;
use crate::device::{Device, StreamRef};
use crate::dtype::Element;
use crate::error::Result;
use crate::ops::quantize::args::DequantizeArgs;
use crate::tensor::{View, ViewMut};

/// The builder that [`Device::dequantize`] returns. Nothing happens before [`launch`](Self::launch).
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct Dequantize<'a, T, const N: usize> {
    device: &'a Device,
    args: DequantizeArgs<'a>,
    element: PhantomData<&'a mut T>,
}

impl Device {
    /// Starts describing `output = code * scale`, which is computed in `f32` and rounded once.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let (codes, scale) = (device.upload(&[-4i8, 6])?, device.upload(&[DecodeScale(0.5)])?);
    /// let mut y = device.zeros::<f32>(2)?;
    /// let from = Quantized::int8(codes.view([2])?, scale.view([1])?);
    /// device.dequantize(from, y.view_mut([2])?).launch(&stream)?;
    /// assert_eq!(y.read(&stream)?, [-2.0, 3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn dequantize<'a, T: Element, const N: usize>(
        &'a self,
        from: Quantized<'a, N>,
        output: ViewMut<'a, T, N>,
    ) -> Dequantize<'a, T, N> {
        Dequantize {
            device: self,
            args: DequantizeArgs::new(from.into(), output.into()),
            element: PhantomData,
        }
    }
}

impl<'a, T: Element, const N: usize> Dequantize<'a, T, N> {
    /// Gives the number of valid rows in each entry of the batch. The other rows are neither read nor
    /// written. A count out of range fails as in [`Quantize::row_counts`](crate::Quantize::row_counts).
    #[doc(alias = "masked_m")]
    #[inline]
    pub fn row_counts(mut self, counts: View<'a, i32, 1>) -> Self {
        self.args.row_counts = Some(counts.into());
        self
    }

    dependent_launch_method!();

    /// Checks the call and enqueues one kernel. After [`Device::prepare_format`] it neither allocates nor
    /// waits, so a CUDA graph can capture it.
    #[inline]
    pub fn launch<'s>(mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.args.launch(self.device, stream)
    }
}
