//! From codes and scales back to values.

use warpweld_kernels::quant::kernels::DequantizeParams;

use super::{Quantized, heuristics, kernels, old_check};
use crate::device::Uses;
use crate::ops::check::{Access, Checker};
use crate::tensor::Layout;
use crate::{Device, Element, Result, StreamRef, View, ViewMut};

/// A call that is being described. Nothing happens before [`launch`](Self::launch).
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct Dequantize<'a, T, const N: usize> {
    device: &'a Device,
    from: Quantized<'a, N>,
    output: ViewMut<'a, T, N>,
    row_counts: Option<Layout<1>>,
    dependent: bool,
}

impl Device {
    /// Starts describing `output = code * scale`, in `f32` and rounded once.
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
    pub fn dequantize<'a, T: Element, const N: usize>(
        &'a self,
        from: Quantized<'a, N>,
        output: ViewMut<'a, T, N>,
    ) -> Dequantize<'a, T, N> {
        Dequantize { device: self, from, output, row_counts: None, dependent: true }
    }
}

impl<'a, T: Element, const N: usize> Dequantize<'a, T, N> {
    /// Says how many rows of each entry count. The others are neither read nor written. A count out of
    /// range fails as in [`Quantize::row_counts`](crate::Quantize::row_counts).
    pub fn row_counts(self, counts: View<'a, i32, 1>) -> Self {
        Self { row_counts: Some(counts.layout), ..self }
    }

    /// As [`AllReduce::dependent_launch`](crate::AllReduce::dependent_launch).
    pub fn dependent_launch(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }

    /// Checks the call and enqueues one kernel, as [`Quantize::launch`](crate::Quantize::launch) does.
    pub fn launch<'s>(self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        let (device, stream) = (self.device, stream.into());
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        let mut checker = Checker::new(uses, self.output.shape());
        let output = checker.matrix::<T>("output", Some(self.output.layout), Access::Write)?;
        let batch = old_check::batch(device, &checker, self.row_counts)?;
        let (input, _) = self.from.parts.operands(&mut checker, &batch, Access::Read)?;
        if self.output.layout.is_empty() {
            return Ok(());
        }
        let shape = checker.walked();
        let (tiles, mut config) =
            heuristics::by_tiles(&shape, &batch, heuristics::Grain::DECODING, device.info())?;
        config.dependent = self.dependent;
        let params = DequantizeParams { input, output, shape, batch, tiles };
        // SAFETY: every operand has been checked against the shape, and the tiles cover it.
        unsafe { device.launch(stream, kernels::dequantizer(T::TYPE), config, &params) }
    }
}
