//! Quantizing and dequantizing.

use candle_core::{DType, Shape, Tensor};
use warpweld::untyped::{
    DequantizeArgs, QuantizeArgs, QuantizedTensorMut, QuantizedTensorRef, ScaleDirection, Scales,
    TensorScaleRef, codes_shape, scales_len,
};
use warpweld::{Format, ScaleLayout};

use crate::call::Call;
use crate::error::{Error, Result};
use crate::kernels::Kernels;

/// A format, the layout of its scales, and the scale that the caller chooses.
#[derive(Clone, Debug)]
pub struct Quantizer {
    format: Format,
    layout: ScaleLayout,
    scale: Option<(Tensor, ScaleDirection)>,
}

impl From<Format> for Quantizer {
    fn from(format: Format) -> Self {
        Self { format, layout: ScaleLayout::Linear, scale: None }
    }
}

impl Quantizer {
    /// Sets the order of the block scales. The default is [`ScaleLayout::Linear`].
    #[must_use]
    pub fn layout(self, layout: ScaleLayout) -> Self {
        Self { layout, ..self }
    }

    /// Sets the `F32` scale of a static format, or NVFP4's global scale, as a factor of the values.
    #[must_use]
    pub fn encode_scale(self, scale: &Tensor) -> Self {
        Self { scale: Some((scale.clone(), ScaleDirection::Encode)), ..self }
    }

    /// Sets that scale as a factor of the codes.
    #[must_use]
    pub fn decode_scale(self, scale: &Tensor) -> Self {
        Self { scale: Some((scale.clone(), ScaleDirection::Decode)), ..self }
    }
}

/// A quantized tensor. E4M3 is candle's `F8E4M3`, while INT8, pairs of FP4 and E8M0 are the bits of a `U8`.
#[derive(Clone, Debug)]
pub struct Quantized {
    /// How it was quantized.
    pub quantizer: Quantizer,
    /// The shape of the values.
    pub shape: Shape,
    /// The codes.
    pub codes: Tensor,
    /// The scales that were computed, as one axis in the order of their layout. A static format has none.
    pub scales: Option<Tensor>,
}

impl Kernels {
    /// Quantizes `input`, whose last axis is a row. A [`Format`] is a quantizer.
    pub fn quantize(&self, input: &Tensor, quantizer: impl Into<Quantizer>) -> Result<Quantized> {
        let quantized = Quantized::allocate(self, quantizer.into(), input.shape().clone())?;
        self.lend(|call| {
            let mut args = QuantizeArgs::new(call.read("input", input)?, quantized.write(call)?);
            Ok(args.launch(call.device(), call.stream())?)
        })?;
        Ok(quantized)
    }

    /// Returns the codes times their scales, in `F16`, `BF16` or `F32`.
    pub fn dequantize(&self, from: &Quantized, dtype: DType) -> Result<Tensor> {
        let output = self.allocate(&from.shape, dtype)?;
        self.lend(|call| {
            let mut args = DequantizeArgs::new(from.read(call)?, call.write("output", &output)?);
            Ok(args.launch(call.device(), call.stream())?)
        })?;
        Ok(output)
    }
}

impl Quantized {
    pub(crate) fn allocate(kernels: &Kernels, quantizer: Quantizer, shape: Shape) -> Result<Self> {
        let Quantizer { format, layout, .. } = quantizer;
        let stored = |dtype| match dtype {
            warpweld::DType::F32 => DType::F32,
            warpweld::DType::E4m3 => DType::F8E4M3,
            _ => DType::U8,
        };
        let len = scales_len(format, layout, shape.dims())?;
        let scales = (!format.is_static())
            .then(|| kernels.allocate(len, stored(format.scales_dtype(layout))));
        let codes =
            kernels.allocate(codes_shape(format, shape.dims())?, stored(format.codes_dtype()))?;
        Ok(Self { quantizer, shape, codes, scales: scales.transpose()? })
    }

    pub(crate) fn write<'c>(&self, call: &'c Call<'_>) -> Result<QuantizedTensorMut<'c>> {
        let Quantizer { format, layout, .. } = self.quantizer;
        let (scales, global) = self.lend_scales(call, Call::write_as)?;
        let codes = call.write_as("codes", &self.codes, format.codes_dtype())?;
        let mut to = QuantizedTensorMut::new(format, codes, scales);
        (to.layout, to.global_scale) = (layout, global.map(Scales::Static));
        Ok(to)
    }

    fn read<'c>(&self, call: &'c Call<'_>) -> Result<QuantizedTensorRef<'c>> {
        let Quantizer { format, layout, .. } = self.quantizer;
        let (scales, global) = self.lend_scales(call, Call::read_as)?;
        let codes = call.read_as("codes", &self.codes, format.codes_dtype())?;
        let mut from = QuantizedTensorRef::new(format, codes, scales);
        (from.layout, from.global_scale) = (layout, global);
        Ok(from)
    }

    /// Returns the scales and the global scale. The caller's scale is the latter if there are others.
    fn lend_scales<'c, 'k, T>(
        &self,
        call: &'c Call<'k>,
        lend: impl FnOnce(&'c Call<'k>, &'static str, &Tensor, warpweld::DType) -> Result<T>,
    ) -> Result<(Scales<'c, T>, Option<TensorScaleRef<'c>>)> {
        let Quantizer { format, layout, scale } = &self.quantizer;
        let given = match scale {
            Some((scale, way)) => Some(TensorScaleRef::new(call.read("scale", scale)?, *way)),
            None => None,
        };
        match (&self.scales, given) {
            (Some(scales), global) => {
                let scales = lend(call, "scales", scales, format.scales_dtype(*layout))?;
                Ok((Scales::Dynamic(scales), global))
            }
            (None, Some(scale)) => Ok((Scales::Static(scale), None)),
            (None, None) => {
                let problem =
                    format!("has no scale for {format:?}; call `encode_scale` or `decode_scale`");
                Err(Error::argument("quantizer", problem))
            }
        }
    }
}
