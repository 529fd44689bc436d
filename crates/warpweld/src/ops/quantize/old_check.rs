//! Turns a quantized tensor's views into a kernel's operands, or says why it cannot.

use bytemuck::Zeroable;
use warpweld_kernels::batch::{Batch, Divisor};
use warpweld_kernels::collective::Output;
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::quant::{Padding, Quantized, Scaling};
use warpweld_simt::global::DevPtr;

use super::layout::ScaleStorage;
use super::shape::batched;
use super::tensor::Parts;
use super::{BadCount, Format, MAX_COLUMNS, MAX_COUNT, QuantizedMut, too_large};
use crate::ops::check::{Access, Checker};
use crate::ops::epilogue::MAX_SUMMED_COLUMNS;
use crate::tensor::Layout;
use crate::{Device, Error, Result};

/// DeepGEMM's.
const DEFAULT_EPS: f32 = 1e-4;
/// Below this, a zero group's multiplier could overflow.
const LEAST_EPS: f32 = 1e-35;

/// The rows that count, after checking that a kernel can number them all.
pub(super) fn batch<const N: usize>(
    device: &Device,
    checker: &Checker<'_, N>,
    counts: Option<Layout<1>>,
) -> Result<Batch> {
    let [entries, rows, columns] = batched(&checker.shape);
    if columns > MAX_COLUMNS {
        return Err(Error::long_rows(columns, MAX_COLUMNS));
    }
    if checker.rows() > MAX_COUNT {
        return Err(too_large("input", checker.rows(), "rows"));
    }
    let counts = checker.words("row_counts", counts, entries)?;
    let bad_count = if counts.is_null() { DevPtr::NULL } else { BadCount::record(device)? };
    Ok(Batch { counts, bad_count, rows: Divisor::new(rows.clamp(1, MAX_COUNT) as u32), padding: 0 })
}

impl QuantizedMut<'_, 2> {
    /// The scales that a call writes, for it to spoil if it fails. A static format only reads its one.
    pub(crate) fn written_scales(&self) -> Output {
        let Parts { format, scales, scale_bytes, .. } = self.parts;
        let matrix = Matrix { base: DevPtr::new(scales.address), row_bytes: 0 };
        let bytes = (scales.shape[0] * scale_bytes) as u64;
        Output { matrix, rows: (!format.is_static()).into(), bytes }
    }

    /// The tensor as a kernel sees it, if it is one that the all-reduce can write, the scales to
    /// zero, and how many scales it writes for each row.
    pub(crate) fn for_all_reduce(
        &self,
        checker: &mut Checker<'_, 2>,
    ) -> Result<(Quantized, Padding, u32)> {
        let (quantized, padding) = self.parts.operands(checker, &Batch::zeroed(), Access::Write)?;
        let Parts { format, options, .. } = self.parts;
        let lacking = match () {
            () if format == Format::Fp8PerBlock => "is Fp8PerBlock",
            () if options.computes_global_scale => "has `compute_global_scale`",
            () if quantized.limits() => "has `clamp` or `row_sums`",
            () if format.is_static() => return Ok((quantized, padding, 0)),
            () => {
                return Ok((
                    quantized,
                    padding,
                    format.scales_extent(batched(&checker.shape))[2] as u32,
                ));
            }
        };
        let remedy = "which the all-reduce lacks; quantize its `output` with `Device::quantize`";
        Err(Error::argument("to", format!("{lacking}, {remedy}")))
    }
}

impl<const N: usize> Parts<N> {
    /// The tensor as a kernel sees it, and the scales that a quantizer must zero.
    pub fn operands(
        &self,
        checker: &mut Checker<'_, N>,
        batch: &Batch,
        access: Access,
    ) -> Result<(Quantized, Padding)> {
        let (Self { format, options, .. }, extent) = (self, batched(&checker.shape));
        let name = if access == Access::Write { "input" } else { "output" };
        format.check_columns(name, checker.columns())?;
        format.check_layout(options.layout)?;
        self.check_options(checker.columns())?;
        let (code, blocking) = format.encoding();
        let in_bytes = format.is_grouped() && self.scale_bytes == 1;
        let mut quantized = Quantized {
            codes: checker.packed::<u8>("codes", self.codes, format.codes_per_byte(), access)?,
            code,
            blocking,
            restricts_scales: (options.min_scale || options.power_of_two || in_bytes).into(),
            exponent_carry: options.rule.unwrap_or_default().exponent_carry(code),
            eps: options.eps.unwrap_or(DEFAULT_EPS),
            clamp: checker.words("clamp", options.clamp, 2)?,
            sums: checker.words("row_sums", options.row_sums, checker.rows())?,
            ..Zeroable::zeroed()
        };
        if format.is_static() {
            quantized.scale = checker.words("scale", Some(self.scales), 1)?;
            quantized.scaling = self.direction;
            return Ok((quantized, Padding::zeroed()));
        }
        let scales = ScaleStorage {
            layout: options.layout,
            extent: format.scales_extent(extent),
            scale_bytes: self.scale_bytes,
            data_rows: extent[1],
            block_rows: format.block().map_or(1, |[height, _]| height),
        };
        checker.tensor("scales", &self.scales, [scales.len()?], self.scale_bytes)?;
        quantized.grid = scales.grid("scales", self.scales.address)?;
        if format.is_per_token() {
            (quantized.scale, quantized.scaling) = (quantized.grid.base.cast(), Scaling::PER_TOKEN);
        } else if let Some((scale, direction)) = options.global_scale {
            quantized.scale = checker.words("global_scale", Some(scale), 1)?;
            quantized.scaling = direction;
        }
        Ok((quantized, scales.padding(!batch.counts.is_null())))
    }

    fn check_options(&self, columns: usize) -> Result<()> {
        let Self { format, options, .. } = self;
        let per_token = (format.is_per_token(), "the per-token formats");
        let grouped = (format.is_grouped(), "FP8 groups and blocks");
        for (name, given, (applies, formats)) in [
            ("global_scale", options.global_scale.is_some(), (*format == Format::Nvfp4, "Nvfp4")),
            ("rule", options.rule.is_some(), (format.is_mx(), "the MX formats")),
            ("eps", options.eps.is_some(), grouped),
            ("power_of_two_scales", options.power_of_two, grouped),
            ("min_scale", options.min_scale, per_token),
            ("clamp", options.clamp.is_some(), per_token),
            ("row_sums", options.row_sums.is_some(), per_token),
        ] {
            if given && !applies {
                return Err(Error::argument(name, format!("is for {formats}, not for {format:?}")));
            }
        }
        if options.row_sums.is_some() && columns > MAX_SUMMED_COLUMNS {
            let problem =
                format!("needs rows of at most {MAX_SUMMED_COLUMNS} elements, not {columns}");
            return Err(Error::argument("row_sums", problem));
        }
        match options.eps {
            Some(eps) if !(eps.is_finite() && eps >= LEAST_EPS) => {
                let problem = format!("is {eps}, but must be finite and at least {LEAST_EPS:e}");
                Err(Error::argument("eps", problem))
            }
            _ => Ok(()),
        }
    }
}
