//! Chooses among the kernels that quantize or normalise a matrix.

use warpweld_kernels::element::DType;
use warpweld_kernels::fused::steps::{Basic, StepSet};
use warpweld_kernels::fused::{RowParams, Shape};
use warpweld_kernels::quant::{Blocking, Scaling};
use warpweld_kernels::quantizers::QuantizeParams;
use warpweld_kernels::table::{Variant, norm, quantize};
use warpweld_simt::entry::Kernel;

use super::lean::{CTA_PACKS, LeanKernels, has_many_rows};
use super::packed::packed;
use super::rows::RowKernels;
use super::tiles::{TileHints, is_wide, tiles};
use crate::arch::DeviceInfo;
use crate::device::LaunchConfig;
use crate::error::Result;
use crate::ops::quantize::format::Format;

pub(crate) type Quantizer = &'static Kernel<QuantizeParams>;

/// The row kernels with a residual and RMSNorm, for any format that computes no global scale of a row.
const FUSED: RowKernels<QuantizeParams> = RowKernels {
    specialized: None,
    clustered: Some(&quantize::fused_cluster),
    resident: Some(&quantize::fused),
    multi_pass: &quantize::fused_multi_pass,
};

/// The row kernels for any call, beside the packed `norm::any`.
const GENERAL: RowKernels<QuantizeParams> = RowKernels {
    specialized: None,
    clustered: Some(&norm::any_cluster),
    resident: None,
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
pub(crate) fn row_kernels(format: Option<Format>, dtype: DType) -> impl Iterator<Item = Quantizer> {
    let lean = LeanKernels::of(format).kernels.iter().map(|lean| lean.variant);
    let general = FUSED.variants().chain(GENERAL.variants()).chain([&norm::any]);
    lean.chain(general).filter_map(move |variant| variant.get(dtype))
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
    let RowParams { shape, epilogue, .. } = &params.rows;
    // One SM is too slow for a long row with a residual, so a cluster wins if each row can have the largest.
    let prefers_cluster = epilogue.residual.is_given()
        && Basic::serves(epilogue.steps())
        && shape.packs >= 4 * CTA_PACKS
        && device.target.has_sm90()
        && shape.rows <= device.multiprocessors / device.target.largest_cluster();
    let lean = LeanKernels::of(format).choose(&params.rows, device).filter(|_| !prefers_cluster);
    if let Some(choice) = lean.and_then(|variant| packed(variant, dtype, params, device)) {
        return choice;
    }
    let rows = &params.rows;
    let Shape { packs, whole_packs, .. } = rows.shape;
    // Even the general packed kernel beats a CTA for each of many tiny rows.
    let is_tiny =
        packs < CTA_PACKS / 4 && whole_packs == packs && has_many_rows(&rows.shape, device);
    let is_basic =
        Basic::serves(rows.epilogue.steps()) && rows.quantized.computes_global_scales == 0;
    if params.gaps.are_zero() && is_basic && !is_tiny {
        let per_token = format.filter(|format| format.is_per_token() && rows.only_quantizes());
        return RowKernels { specialized: per_token.map(specialized), ..FUSED }
            .choose(dtype, params, device);
    }
    let (kernel, config) = GENERAL.choose(dtype, params, device);
    let unclustered =
        if config.cluster == 1 { packed(&norm::any, dtype, params, device) } else { None };
    unclustered.unwrap_or((kernel, config))
}
