//! The device memory that a quantizer writes.

use anyhow::Result;
use warpweld::untyped::{
    QuantizedTensorMut, ScaleDirection, Scales, TensorScaleRef, codes_shape, scales_len,
};
use warpweld::{DType, Device, Format, ScaleLayout, Stream};

use super::tensor::DeviceTensor;
use crate::files::quantized::QuantizedSpec;

/// The codes and scales of a quantized tensor that is yet to be written.
pub struct QuantizedBuffers {
    format: Format,
    layout: ScaleLayout,
    pub codes: DeviceTensor,
    scales: DeviceTensor,
    /// The encode scale of a static format, or NVFP4's global scales.
    pub multipliers: DeviceTensor,
    /// Whether the user gave those, so that the quantizer does not compute them.
    are_given: bool,
}

impl QuantizedBuffers {
    /// Allocates for a call whose input has `shape`.
    ///
    /// `multipliers` has the encode scale of a static format, or NVFP4's global scales. Without them, a
    /// static format has the scale 1, and NVFP4's global scales are computed.
    pub fn new(
        device: &Device,
        spec: &QuantizedSpec,
        shape: &[usize],
        multipliers: Option<&[f32]>,
    ) -> Result<Self> {
        let (format, layout, mut shape) = (spec.format(), spec.layout(), shape.to_vec());
        if let Some((columns, padded)) = shape.last_mut().zip(spec.padded_columns) {
            *columns = padded;
        }
        let (codes_shape, scales_len) =
            (codes_shape(format, &shape)?, scales_len(format, layout, &shape)?);
        Ok(Self {
            format,
            layout,
            codes: DeviceTensor::zeros(device, format.codes_dtype(), &codes_shape)?,
            scales: DeviceTensor::zeros(device, format.scales_dtype(layout), &[scales_len])?,
            multipliers: match multipliers {
                Some(given) => DeviceTensor::from_slice(device, given)?,
                None if format.is_static() => DeviceTensor::from_slice(device, &[1f32])?,
                None => DeviceTensor::zeros(device, DType::F32, &[spec.global_scales_len()])?,
            },
            are_given: multipliers.is_some(),
        })
    }

    /// Lends the buffers to the call that writes them.
    pub fn tensor_mut(&mut self) -> Result<QuantizedTensorMut<'_>> {
        let given = |scale| Scales::Static(TensorScaleRef::new(scale, ScaleDirection::Encode));
        let dynamic = Scales::Dynamic(self.scales.tensor_mut()?);
        let (scales, global_scale) = match (self.format, self.are_given) {
            (Format::Nvfp4, true) => (dynamic, Some(given(self.multipliers.tensor()?))),
            (Format::Nvfp4, false) => {
                (dynamic, Some(Scales::Dynamic(self.multipliers.tensor_mut()?)))
            }
            (format, _) if format.is_static() => (given(self.multipliers.tensor()?), None),
            _ => (dynamic, None),
        };
        let mut tensor = QuantizedTensorMut::new(self.format, self.codes.tensor_mut()?, scales);
        (tensor.layout, tensor.global_scale) = (self.layout, global_scale);
        Ok(tensor)
    }

    /// The bytes of a file's `scale`. For a static format, a file holds the decode scale.
    pub fn read_scales(&self, stream: &Stream) -> Result<Vec<u8>> {
        if self.format.is_static() {
            let multiplier: f32 = bytemuck::pod_read_unaligned(&self.multipliers.read(stream)?);
            return Ok(multiplier.recip().to_le_bytes().into());
        }
        self.scales.read(stream)
    }
}
