//! Quantizing on one GPU, alone or after a residual and RMSNorm.

pub(crate) mod args;
mod check;
mod dequantize;
mod format;
mod heuristics;
mod interleave;
mod kernels;
mod layout;
mod old_check;
mod quantized;
mod row_counts;
mod shape;
mod tensor;

pub use dequantize::Dequantize;
pub use format::{Format, ScaleRule};
pub use interleave::MoveScales;
pub use layout::ScaleLayout;
pub(crate) use row_counts::BadCount;
pub use tensor::{Quantized, QuantizedMut};

use bytemuck::Zeroable;
use shape::{MAX_COLUMNS, MAX_COUNT, too_large};
use warpweld_kernels::batch::Divisor;
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::nvfp4_global_scale;
use warpweld_kernels::quant::kernels::{GlobalScaleParams, InputScale, QuantizeParams};
use warpweld_kernels::quant::{self as quant, Blocking, Code, Scaling};
use warpweld_kernels::row::RowParams;
use warpweld_simt::warp::WARP_SIZE;

use crate::device::{LaunchConfig, Uses};
use crate::ops::check::{Access, Checker, product};
use crate::ops::epilogue::{Epilogue, epilogue_methods};
use crate::tensor::Layout;
use crate::{
    Device, E4m3, Element, Error, Quantizable, Result, StreamRef, TensorScale, View, ViewMut,
};

/// A call that is being described. Nothing happens before [`launch`](Self::launch).
///
/// ```text
/// z = input + residual                   or input
/// y = z / rms(z) * gamma + beta          or z
/// codes, scales = quantize(y)
/// ```
///
/// The last axis is a row, and axes before the last two are a batch. Rows may have any one stride.
/// Through raw views, `output` or `residual_out` may be the very same view as `input` or the
/// residual. Nothing else may overlap.
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct Quantize<'a, T, const N: usize> {
    device: &'a Device,
    input: View<'a, T, N>,
    to: QuantizedMut<'a, N>,
    epilogue: Epilogue<N>,
    input_scale: Option<(Layout<1>, Scaling)>,
    row_counts: Option<Layout<1>>,
    dependent: bool,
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
    pub fn quantize<'a, T: Quantizable, const N: usize>(
        &'a self,
        input: View<'a, T, N>,
        to: QuantizedMut<'a, N>,
    ) -> Quantize<'a, T, N> {
        let (epilogue, dependent) = (Epilogue::default(), true);
        Quantize {
            device: self,
            input,
            to,
            epilogue,
            input_scale: None,
            row_counts: None,
            dependent,
        }
    }
}

impl<'a, T: Element, const N: usize> Quantize<'a, T, N> {
    epilogue_methods!(N);
}

impl<'a, const N: usize> Quantize<'a, E4m3, N> {
    /// The scale of the FP8 input. With NVFP4 and a given global scale `G`, it defaults to a decode
    /// scale of `6 / G`.
    pub fn input_scale<S: TensorScale>(self, scale: View<'a, S, 1>) -> Self {
        Self { input_scale: Some((scale.layout, tensor::direction::<S>())), ..self }
    }
}

impl<'a, T: Quantizable, const N: usize> Quantize<'a, T, N> {
    /// Says how many rows of each entry count. The others are not read, their scales and sums become
    /// 0, and nothing else of them is written.
    ///
    /// A count that is negative, or more than an entry's rows, makes NaN of that entry's values. Every
    /// wait on the device then gives an error, until [`Device::clear_error`].
    pub fn row_counts(self, counts: View<'a, i32, 1>) -> Self {
        Self { row_counts: Some(counts.layout), ..self }
    }

    /// As [`AllReduce::dependent_launch`](crate::AllReduce::dependent_launch).
    pub fn dependent_launch(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }

    /// Checks the call and enqueues one kernel, or four to compute a global scale. After
    /// [`Device::prepare_format`] it neither allocates nor waits, so it can be captured in a graph.
    pub fn launch<'s>(self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        let (device, stream, format) = (self.device, stream.into(), self.to.parts.format);
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        let mut params = self.operands(uses)?;
        let family = kernels::family(T::ELEMENT, format);
        let fused = self.epilogue.does_anything();
        let shape = params.rows.shape;
        // An empty row still has a per-token scale.
        let has_work = shape.rows > 0 && (shape.packs > 0 || format.is_per_token());
        let plan = |params: &mut QuantizeParams| {
            has_work.then(|| heuristics::choose(&family, params, fused, device.info())).transpose()
        };
        let run = |plan: Option<(kernels::Kernel, LaunchConfig)>, params: &QuantizeParams| {
            let Some((kernel, config)) = plan else { return Ok(()) };
            let config = LaunchConfig { dependent: self.dependent, ..config };
            // SAFETY: every operand has been checked against the shape, and the plan suits them.
            unsafe { device.launch(stream, kernel, config, params) }
        };
        let quantizing = plan(&mut params)?;
        if self.to.parts.options.computes_global_scale {
            let mut measure = measuring(&params);
            let (measuring, scale) = (plan(&mut measure)?, params.rows.quantized.scale);
            let config =
                LaunchConfig { dependent: self.dependent, ..heuristics::grid(1, WARP_SIZE) };
            let step = |measured| GlobalScaleParams { scale, measured };
            // SAFETY: `scale` is one writable word.
            unsafe { device.launch(stream, &nvfp4_global_scale, config, &step(0)) }?;
            run(measuring, &measure)?;
            // SAFETY: as above.
            unsafe { device.launch(stream, &nvfp4_global_scale, config, &step(1)) }?;
        }
        run(quantizing, &params)
    }

    fn operands(&self, uses: &Uses) -> Result<QuantizeParams> {
        let (parts, mut checker) = (&self.to.parts, Checker::new(uses, self.input.shape()));
        let input = checker.matrix::<T>("input", Some(self.input.layout), Access::Read)?;
        let batch = old_check::batch(self.device, &checker, self.row_counts)?;
        let (quantized, padding) = parts.operands(&mut checker, &batch, Access::Write)?;
        let (epilogue, plain) = self.epilogue.operands::<T>(&mut checker)?;
        let fused = self.epilogue.does_anything();
        if fused && parts.format == Format::Fp8PerBlock {
            let problem =
                "is Fp8PerBlock, which spans rows, and so takes no residual, norm or output";
            return Err(Error::argument("to", problem));
        }
        let input_scale = match T::ELEMENT {
            None => self.fp8_scale(&checker, &quantized)?,
            Some(_) => InputScale::zeroed(),
        };
        let rows = RowParams { shape: checker.walked(), epilogue, plain, quantized };
        let mut params =
            QuantizeParams { input, batch, tiles: Zeroable::zeroed(), padding, rows, input_scale };
        if parts.format.is_static() && !fused && self.row_counts.is_none() {
            flatten::<T>(&mut params, checker.columns(), product(&checker.shape));
        }
        Ok(params)
    }

    fn fp8_scale(&self, checker: &Checker<'_, N>, to: &quant::Quantized) -> Result<InputScale> {
        let (format, options) = (self.to.parts.format, &self.to.parts.options);
        match self.input_scale {
            _ if format != Format::Nvfp4 && !format.is_mx() => {
                let problem =
                    format!("is FP8, which can become Nvfp4, Mxfp4 or Mxfp8, not {format:?}");
                Err(Error::argument("input", problem))
            }
            Some((scale, scaling)) => {
                let scale = checker.words("input_scale", Some(scale), 1)?;
                Ok(InputScale { scale, scaling, numerator: 1.0 })
            }
            None if options.global_scale.is_some() && !options.computes_global_scale => {
                Ok(InputScale {
                    scale: to.scale,
                    scaling: to.scaling,
                    numerator: Code::E2M1.largest(),
                })
            }
            None => Err(Error::argument(
                "input_scale",
                "is missing; only Nvfp4 with a given global scale has a default",
            )),
        }
    }
}

/// Makes a contiguous tensor one row, so that the length of its own rows does not slow it.
fn flatten<T>(params: &mut QuantizeParams, columns: usize, len: usize) {
    let (input, codes) = (params.input, params.rows.quantized.codes);
    let dense = |matrix: Matrix, bytes: usize| matrix.row_bytes == (columns * bytes) as u64;
    if dense(input, size_of::<T>()) && dense(codes, 1) && (1..=MAX_COLUMNS).contains(&len) {
        let aligned = input.base.address() % 16 == 0 && codes.base.address() % 8 == 0;
        params.rows.shape = crate::ops::check::shape(1, len, aligned);
        (params.batch.rows, params.rows.quantized.codes.row_bytes) = (Divisor::new(1), 0);
    }
}

/// The same call, which stores nothing but the largest magnitude of `y`.
fn measuring(params: &QuantizeParams) -> QuantizeParams {
    let (mut measure, scale) = (*params, params.rows.quantized.scale);
    measure.padding = Zeroable::zeroed();
    measure.rows.plain = Zeroable::zeroed();
    measure.rows.epilogue.residual_out = Zeroable::zeroed();
    // Under this code the largest magnitude skips NaN.
    let (code, blocking) = (Code::E4M3, Blocking::MEASURE);
    measure.rows.quantized = quant::Quantized { scale, code, blocking, ..Zeroable::zeroed() };
    measure
}
