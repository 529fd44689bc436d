//! Chooses among the kernels that quantize or normalise a matrix.

use warpweld_kernels::element::DType;
use warpweld_kernels::fused::RowParams;
use warpweld_kernels::fused::steps::{Basic, StepSet};
use warpweld_kernels::quant::{Blocking, Scaling};
use warpweld_kernels::quantizers::QuantizeParams;
use warpweld_kernels::table::{Variant, norm, quantize};
use warpweld_simt::entry::Kernel;

use super::rows::RowKernels;
use super::tiles::{TileHints, is_wide, tiles};
use crate::arch::DeviceInfo;
use crate::device::LaunchConfig;
use crate::error::Result;
use crate::ops::quantize::format::Format;

pub(crate) type Quantizer = &'static Kernel<QuantizeParams>;

/// The row kernels for any format, with a residual and RMSNorm.
const FUSED: RowKernels<QuantizeParams> = RowKernels {
    specialized: None,
    clustered: Some(&quantize::fused_cluster),
    resident: Some(&quantize::fused),
    multi_pass: &quantize::fused_multi_pass,
};

/// The row kernels for any call.
const GENERAL: RowKernels<QuantizeParams> = RowKernels {
    specialized: None,
    clustered: Some(&norm::any_cluster),
    resident: Some(&norm::any),
    multi_pass: &norm::any_multi_pass,
};

/// The variant that is compiled for one format. It takes only aligned input with no epilogue, clamp or row
/// sums. It lacks `f32`, which has so many bytes to move that the general kernels are as fast.
fn specialized(format: Format) -> &'static Variant<QuantizeParams> {
    match format {
        Format::Int8 => &quantize::int8,
        Format::Int8PerToken => &quantize::int8_per_token,
        Format::Fp8 => &quantize::fp8,
        Format::Fp8PerToken => &quantize::fp8_per_token,
        Format::Fp8PerGroup => &quantize::fp8_per_group,
        Format::Fp8PerBlock => &quantize::fp8_per_block,
        Format::Nvfp4 => &quantize::nvfp4,
        Format::Mxfp4 => &quantize::mxfp4,
        Format::Mxfp8 => &quantize::mxfp8,
    }
}

/// Every kernel that [`quantize()`] can choose for this format and input type.
pub(crate) fn quantizers(format: Format, dtype: DType) -> impl Iterator<Item = Quantizer> {
    let amax = (format == Format::Nvfp4).then_some(&quantize::amax);
    let narrow = format.encoding().1.spans_lanes().then_some(&quantize::narrow);
    let variants =
        [specialized(format), &quantize::unaligned].into_iter().chain(amax).chain(narrow);
    variants.filter_map(move |variant| variant.get(dtype)).chain(row_kernels(Some(format), dtype))
}

/// Every kernel that [`row_kernel`] can choose for this format and input type, if the call has an epilogue.
pub(crate) fn row_kernels(_: Option<Format>, dtype: DType) -> impl Iterator<Item = Quantizer> {
    FUSED.variants().chain(GENERAL.variants()).filter_map(move |variant| variant.get(dtype))
}

/// Chooses a quantizer, and completes its parameters for its grid. `fused` says that the call has an
/// epilogue, or gaps. The checks refuse an FP8 input for work on whole rows.
pub(crate) fn quantize(
    format: Format,
    dtype: DType,
    params: &mut QuantizeParams,
    fused: bool,
    device: &DeviceInfo,
) -> Result<(Quantizer, LaunchConfig)> {
    let RowParams { shape, quantized, .. } = &params.rows;
    if fused || quantized.scaling == Scaling::PER_TOKEN {
        return Ok(row_kernel(Some(format), dtype, params, device));
    }
    let variant =
        if quantized.blocking == Blocking::MEASURE { &quantize::amax } else { specialized(format) };
    let specialized = variant.get(dtype).filter(|_| is_wide(shape, quantized));
    let hints = TileHints::quantizing(quantized, specialized.is_some());
    let is_narrow = shape.whole_packs == shape.packs && quantized.blocking.spans_lanes();
    let kernel = specialized.or_else(|| quantize::narrow.get(dtype).filter(|_| is_narrow));
    Ok((kernel.unwrap_or(quantize::unaligned.of(dtype)), tiles(params, hints, device)?))
}

/// Chooses a kernel that works on whole rows, and completes its parameters for its grid. A call with no
/// quantizer has no `format`.
pub(crate) fn row_kernel(
    format: Option<Format>,
    dtype: DType,
    params: &mut QuantizeParams,
    device: &DeviceInfo,
) -> (Quantizer, LaunchConfig) {
    let rows = &params.rows;
    let kernels = if params.gaps.are_zero() && Basic::serves(rows.epilogue.steps()) {
        let per_token = format.filter(|format| format.is_per_token() && rows.only_quantizes());
        RowKernels { specialized: per_token.map(specialized), ..FUSED }
    } else {
        GENERAL
    };
    kernels.choose(dtype, params, device)
}
