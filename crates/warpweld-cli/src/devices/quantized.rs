//! The device memory that a quantizer writes.

use anyhow::Result;
use warpweld::untyped::{
    QuantizedTensorMut, ScaleDirection, Scales, TensorScaleRef, codes_shape, scales_len,
};
use warpweld::{Device, Format, ScaleLayout, Stream};

use super::tensor::DeviceTensor;
use crate::files::quantized::QuantizedSpec;

/// The codes and scales of a quantized tensor that is yet to be written.
pub struct QuantizedBuffers {
    format: Format,
    layout: ScaleLayout,
    pub codes: DeviceTensor,
    scales: DeviceTensor,
    /// The encode scale of the whole tensor, if the user gave one.
    multiplier: Option<f32>,
    /// Holds `multiplier`, or receives the global scale that the quantizer computes.
    tensor_scale: DeviceTensor,
}

impl QuantizedBuffers {
    /// Allocates for a call whose input has `shape`.
    ///
    /// `multiplier` is the encode scale of a static format, or NVFP4's global scale. Without one, a
    /// static format has the scale 1, and NVFP4's global scale is computed.
    pub fn new(
        device: &Device,
        spec: &QuantizedSpec,
        shape: &[usize],
        multiplier: Option<f32>,
    ) -> Result<Self> {
        let (format, layout) = (spec.format(), spec.layout());
        let (codes_shape, scales_len) =
            (codes_shape(format, shape)?, scales_len(format, layout, shape)?);
        Ok(Self {
            format,
            layout,
            codes: DeviceTensor::zeros(device, format.codes_dtype(), &codes_shape)?,
            scales: DeviceTensor::zeros(device, format.scales_dtype(layout), &[scales_len])?,
            multiplier,
            tensor_scale: DeviceTensor::from_slice(device, &[multiplier.unwrap_or(1.0)])?,
        })
    }

    /// Lends the buffers to the call that writes them.
    pub fn tensor_mut(&mut self) -> Result<QuantizedTensorMut<'_>> {
        let given = |scale| Scales::Static(TensorScaleRef::new(scale, ScaleDirection::Encode));
        let dynamic = Scales::Dynamic(self.scales.tensor_mut()?);
        let (scales, global_scale) = match (self.format, self.multiplier) {
            (Format::Nvfp4, Some(_)) => (dynamic, Some(given(self.tensor_scale.tensor()?))),
            (Format::Nvfp4, None) => {
                (dynamic, Some(Scales::Dynamic(self.tensor_scale.tensor_mut()?)))
            }
            (format, _) if format.is_static() => (given(self.tensor_scale.tensor()?), None),
            _ => (dynamic, None),
        };
        let mut tensor = QuantizedTensorMut::new(self.format, self.codes.tensor_mut()?, scales);
        (tensor.layout, tensor.global_scale) = (self.layout, global_scale);
        Ok(tensor)
    }

    /// The bytes of a file's `scale`. For a static format, a file holds the decode scale.
    pub fn read_scales(&self, stream: &Stream) -> Result<Vec<u8>> {
        if self.format.is_static() {
            return Ok((1.0 / self.multiplier.unwrap_or(1.0)).to_le_bytes().into());
        }
        self.scales.read(stream)
    }

    /// NVFP4's global scale, whether it was given or computed.
    pub fn read_global_scale(&self, stream: &Stream) -> Result<f32> {
        Ok(bytemuck::pod_read_unaligned(&self.tensor_scale.read(stream)?))
    }
}
