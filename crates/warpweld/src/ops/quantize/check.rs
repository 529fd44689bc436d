//! Checks a quantized tensor, and turns it into the operands of a kernel.

use bytemuck::Zeroable;
use warpweld_kernels::collective::Output;
use warpweld_kernels::element;
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::quant::{Padding, Quantized, Scaling};
use warpweld_simt::global::DevPtr;

use super::codes::Codes;
use super::format::{Format, ScaleRule};
use super::global_scale::{self, RowAccess};
use super::layout::{ScaleLayout, ScaleStorage};
use super::quantized::{QuantizedTensorMut, QuantizedTensorRef, Scales, TensorScaleRef};
use super::shape::batched;
use crate::dtype::{DType, ElementType};
use crate::error::{Error, Result};
use crate::ops::epilogue::args::MAX_SUMMED_COLUMNS;
use crate::ops::operands::{Access, Operands};
use crate::tensor::{TensorMut, TensorRef};

/// DeepGEMM has the same default.
const DEFAULT_EPS: f32 = 1e-4;
/// With a smaller `eps`, the multiplier of a group of zeros could overflow.
const MIN_EPS: f32 = 1e-35;

/// A checked scale of a whole tensor: its address, and how the kernel applies it.
type CheckedScale = (DevPtr<u32>, Scaling);

/// The type of a quantizer's input, as the table of kernels names it. Refuses a type that has no kernels.
pub(super) fn input_type(argument: &'static str, dtype: DType) -> Result<element::DType> {
    match dtype {
        DType::E4m3 => Ok(element::DType::E4m3),
        DType::F16 | DType::Bf16 | DType::F32 => ElementType::of(argument, dtype).map(Into::into),
        _ => Err(dtype.unexpected(argument, &[DType::F16, DType::Bf16, DType::F32, DType::E4m3])),
    }
}

impl TensorScaleRef<'_> {
    pub(super) fn check(&self, name: &'static str, operands: &Operands) -> Result<CheckedScale> {
        Ok((operands.words(name, Some(&self.tensor), DType::F32, 1)?, self.direction.scaling()))
    }
}

impl QuantizedTensorRef<'_> {
    /// Checks the tensor against the call's shape, and returns it as a kernel sees it.
    pub(super) fn check(&self, operands: &mut Operands) -> Result<Quantized> {
        let Self { format, layout, .. } = *self;
        format.check_layout(layout)?;
        if self.global_scale.is_some() && format != Format::Nvfp4 {
            return Err(wrong_format("global_scale", "Nvfp4", format));
        }
        let codes = Codes::check(format, &self.codes, Access::Read, operands)?;
        let mut quantized = with_defaults(format, &codes);
        match &self.scales {
            Scales::Static(scale) => check_static_scale(format, scale, operands, &mut quantized)?,
            Scales::Dynamic(scales) => {
                check_dynamic_scales(format, layout, (&codes, scales), operands, &mut quantized)?;
            }
        }
        if let Some(scales) = &self.global_scale {
            global_scale::check_given(scales, operands, &mut quantized)?;
        }
        Ok(quantized)
    }
}

impl QuantizedTensorMut<'_> {
    /// [`Self::check_with`], for a call that has every kind of kernel.
    pub(crate) fn check(
        &self,
        operands: &mut Operands,
        has_row_counts: bool,
    ) -> Result<(Quantized, Padding)> {
        self.check_with(operands, has_row_counts, RowAccess::RowsOrTiles)
    }

    /// Checks the tensor against the call's shape. Returns it as a kernel sees it, and its padding. That
    /// includes the scales of unused rows if the call `has_row_counts`.
    pub(super) fn check_with(
        &self,
        operands: &mut Operands,
        has_row_counts: bool,
        access: RowAccess,
    ) -> Result<(Quantized, Padding)> {
        let Self { format, layout, .. } = *self;
        format.check_layout(layout)?;
        self.check_options(operands.columns())?;
        let codes = Codes::check(format, &self.codes.0, Access::Write, operands)?;
        let mut quantized = with_defaults(format, &codes);
        quantized.restricts_scales |= u32::from(self.min_scale || self.power_of_two_scales);
        if let Some(rule) = self.rule {
            quantized.exponent_carry = rule.exponent_carry(quantized.code);
        }
        quantized.eps = self.eps.unwrap_or(DEFAULT_EPS);
        quantized.clamp = operands.words("clamp", self.clamp.as_ref(), DType::F32, 2)?;
        let row_sums = self.row_sums.as_ref().map(|sums| &sums.0);
        quantized.sums = operands.words("row_sums", row_sums, DType::F32, operands.rows())?;
        let mut padding = match &self.scales {
            Scales::Static(scale) => {
                check_static_scale(format, scale, operands, &mut quantized)?;
                Padding::zeroed()
            }
            Scales::Dynamic(TensorMut(scales)) => {
                let [.., used] = format.scales_extent(batched(operands.shape()));
                check_dynamic_scales(format, layout, (&codes, scales), operands, &mut quantized)?
                    .padding(used, has_row_counts)
            }
        };
        match &self.global_scale {
            Some(Scales::Static(scales)) => {
                global_scale::check_given(scales, operands, &mut quantized)?;
            }
            Some(Scales::Dynamic(TensorMut(scales))) => {
                global_scale::check_computed(scales, operands, access, &mut quantized)?;
            }
            None => {}
        }
        let has_unused_scales = has_row_counts && quantized.computes_global_scales != 0;
        let global_scales = if has_unused_scales { quantized.scale } else { DevPtr::NULL };
        padding.of_rows = codes.row_padding(operands.rows(), global_scales)?;
        Ok((quantized, padding))
    }

    /// Checks the tensor as the output of an all-reduce, which lacks some formats and options. Returns
    /// it as a kernel sees it, the scales to zero, and the number of scales written for each row.
    pub(crate) fn check_for_all_reduce(
        &self,
        operands: &mut Operands,
    ) -> Result<(Quantized, Padding, u32)> {
        let (quantized, padding) = self.check_with(operands, false, RowAccess::OnlyRows)?;
        let unsupported = if self.format == Format::Fp8PerBlock {
            "is Fp8PerBlock"
        } else if matches!(self.global_scale, Some(Scales::Dynamic(_)))
            && quantized.computes_global_scales == 0
        {
            "has `compute_global_scale` for more than one row at a time"
        } else if quantized.scale_rows.value() != 0 {
            "has a given `global_scale` for each entry or row"
        } else if padding.of_rows.codes.is_given() {
            "has padded codes"
        } else if quantized.limits() {
            "has `clamp` or `row_sums`"
        } else if self.format.is_static() {
            return Ok((quantized, padding, 0));
        } else {
            let [.., scale_columns] = self.format.scales_extent(batched(operands.shape()));
            return Ok((quantized, padding, scale_columns as u32));
        };
        let remedy = "which the all-reduce lacks; quantize its `output` with `Device::quantize`";
        Err(Error::argument("to", format!("{unsupported}, {remedy}")))
    }

    /// The scales that a collective fills with NaN if it fails. A static scale is never written, so it
    /// has no rows. Call this only after the tensor has passed its check.
    pub(crate) fn written_scales(&self) -> Output {
        let (scales, rows) = match &self.scales {
            Scales::Static(scale) => (&scale.tensor, 0),
            Scales::Dynamic(TensorMut(scales)) => (scales, 1),
        };
        let matrix = Matrix { base: DevPtr::new(scales.address()), row_bytes: 0 };
        Output { matrix, rows, bytes: (scales.shape()[0] * scales.dtype().bytes()) as u64 }
    }

    /// The number of global scales that the call computes. Call this only after the tensor has passed its check.
    pub(super) fn computed_global_scales(&self) -> u32 {
        match &self.global_scale {
            Some(Scales::Dynamic(scales)) => scales.shape()[0] as u32,
            _ => 0,
        }
    }

    fn check_options(&self, columns: usize) -> Result<()> {
        let format = self.format;
        let per_token = (format.is_per_token(), "the per-token formats");
        let grouped = (format.is_grouped(), "FP8 groups and blocks");
        for (name, is_given, (applies, formats)) in [
            ("global_scale", self.global_scale.is_some(), (format == Format::Nvfp4, "Nvfp4")),
            ("rule", self.rule.is_some(), (format.is_mx(), "the MX formats")),
            ("eps", self.eps.is_some(), grouped),
            ("power_of_two_scales", self.power_of_two_scales, grouped),
            ("min_scale", self.min_scale, per_token),
            ("clamp", self.clamp.is_some(), per_token),
            ("row_sums", self.row_sums.is_some(), per_token),
        ] {
            if is_given && !applies {
                return Err(wrong_format(name, formats, format));
            }
        }
        if self.row_sums.is_some() && columns > MAX_SUMMED_COLUMNS {
            let problem =
                format!("needs rows of at most {MAX_SUMMED_COLUMNS} elements, not {columns}");
            return Err(Error::argument("row_sums", problem));
        }
        match self.eps {
            Some(eps) if !(eps.is_finite() && eps >= MIN_EPS) => {
                let problem = format!("is {eps}, but must be finite and at least {MIN_EPS:e}");
                Err(Error::argument("eps", problem))
            }
            _ => Ok(()),
        }
    }
}

#[cold]
fn wrong_format(option: &'static str, formats: &str, format: Format) -> Error {
    Error::argument(option, format!("is for {formats}, not for {format:?}"))
}

/// A kernel's operand that has these codes, default options and no scales yet.
fn with_defaults(format: Format, codes: &Codes) -> Quantized {
    let (code, blocking) = format.encoding();
    Quantized {
        codes: codes.matrix,
        code,
        blocking,
        exponent_carry: ScaleRule::default().exponent_carry(code),
        eps: DEFAULT_EPS,
        ..Zeroable::zeroed()
    }
}

fn check_static_scale(
    format: Format,
    scale: &TensorScaleRef,
    operands: &Operands,
    quantized: &mut Quantized,
) -> Result<()> {
    if !format.is_static() {
        let problem =
            format!("is Static, but {format:?} has dynamic scales; give `Scales::Dynamic`");
        return Err(Error::argument("scales", problem));
    }
    (quantized.scale, quantized.scaling) = scale.check("scale", operands)?;
    Ok(())
}

fn check_dynamic_scales(
    format: Format,
    layout: ScaleLayout,
    (codes, scales): (&Codes, &TensorRef),
    operands: &Operands,
    quantized: &mut Quantized,
) -> Result<ScaleStorage> {
    if format.is_static() {
        let problem =
            format!("is Dynamic, but {format:?} has one given scale; give `Scales::Static`");
        return Err(Error::argument("scales", problem));
    }
    let dtype = match scales.dtype() {
        // Groups and blocks take either type. `ScaleStorage` refuses one that the layout cannot hold.
        dtype @ (DType::F32 | DType::E8m0) if format.is_grouped() => dtype,
        _ => format.scales_dtype(layout),
    };
    let [entries, data_rows, _] = batched(operands.shape());
    let storage = ScaleStorage {
        layout,
        extent: format.scales_extent([entries, data_rows, codes.columns]),
        scale_bytes: dtype.bytes(),
        data_rows,
        block_rows: format.block().map_or(1, |[rows, _]| rows),
    };
    operands.tensor("scales", scales, dtype, &[storage.len()?])?;
    quantized.grid = storage.grid("scales", scales.address())?;
    // UE8M0 can hold only powers of two.
    quantized.restricts_scales |= u32::from(format.is_grouped() && dtype == DType::E8m0);
    if format.is_per_token() {
        (quantized.scale, quantized.scaling) = (quantized.grid.base.cast(), Scaling::PER_TOKEN);
    }
    Ok(storage)
}
