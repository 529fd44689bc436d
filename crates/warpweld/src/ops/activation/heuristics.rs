//! Chooses an activation's kernel and grid. Nothing here affects the bits of the result.

use std::ptr;

use warpweld_kernels::activation::{ActivationParams, Function, Second};
use warpweld_kernels::element::DType;
use warpweld_kernels::fused::{RowParams, Shape};
use warpweld_kernels::quant::Blocking;
use warpweld_kernels::quantizers::formats::{self, Format as _};
use warpweld_kernels::table::{self, activation};
use warpweld_simt::entry::Kernel;

use crate::arch::DeviceInfo;
use crate::device::LaunchConfig;
use crate::error::Result;
use crate::ops::quantize::format::Format;
use crate::ops::quantize::heuristics::packed::{is_busy, packed};
use crate::ops::quantize::heuristics::rows::RowKernels;
use crate::ops::quantize::heuristics::tiles::{TileHints, is_wide, tiles};

type Variant = &'static table::Variant<ActivationParams>;
type Choice = (&'static Kernel<ActivationParams>, LaunchConfig);

/// Up to this many packs for each SM, a call's time is that of one thread, which should then take one pack.
const FEW_PACKS_PER_SM: u64 = 256;
/// From this many packs for each SM on, threads of four steps still make three waves. NVFP4 gains
/// from them, because it is short of instructions, and FP8 loses.
const HUGE_PACKS_PER_SM: u64 = 3 * RESIDENT_THREADS * 4 * 2;
/// A shorter row would leave many lanes of a packed kernel idle.
const MIN_PACKED_PACKS: u32 = 128;
/// A row of up to this many packs would give the usual number of threads only one step each.
const SHORT_ROW_PACKS: u32 = 16;
/// The threads of a tile kernel that an SM can hold.
const RESIDENT_THREADS: u64 = 1024;
/// The packs that a thread loads in a large grid. More spread the cost of starting a thread, but leave more
/// SMs idle at the grid's end. A plain output has the most bytes to hide that cost behind, and takes half.
const LOADS_PER_THREAD: u64 = 8;

/// The kernels that are compiled for one kind of output.
struct Specialized {
    /// For a few rows of any activation. Each of its threads takes one pack.
    few: Option<Variant>,
    /// For one input with no gaps.
    ungated: Option<Variant>,
    /// For any activation.
    general: Variant,
    /// A packed kernel for many rows of GELU, whose instructions take longer than its loads.
    gelu: Option<Variant>,
    /// The same for the clamped SwiGLU.
    clamped: Option<Variant>,
}

static PLAIN: Specialized = Specialized {
    few: Some(&activation::plain_few),
    ungated: Some(&activation::plain_ungated),
    general: &activation::plain,
    gelu: None,
    clamped: None,
};
static FP8_PER_GROUP: Specialized = Specialized {
    few: Some(&activation::fp8_per_group_few),
    ungated: Some(&activation::fp8_per_group_ungated),
    general: &activation::fp8_per_group,
    gelu: Some(&activation::gelu_fp8_per_group),
    clamped: None,
};
static FP8_PER_TOKEN: Specialized = Specialized {
    few: Some(&activation::fp8_per_token_few),
    ungated: Some(&activation::fp8_per_token_ungated),
    general: &activation::fp8_per_token,
    gelu: None,
    clamped: None,
};
static NVFP4: Specialized = Specialized {
    few: Some(&activation::nvfp4_few),
    ungated: Some(&activation::nvfp4_ungated),
    general: &activation::nvfp4,
    gelu: Some(&activation::gelu_nvfp4),
    clamped: Some(&activation::clamped_nvfp4),
};
static NVFP4_PER_TOKEN: Specialized = Specialized {
    few: None,
    ungated: None,
    general: &activation::nvfp4_per_token,
    gelu: None,
    clamped: None,
};

impl Specialized {
    /// The kernels for a call's outputs, if there are any.
    fn of(rows @ RowParams { quantized, output, .. }: &RowParams) -> Option<&'static Self> {
        match output.is_given() {
            true => (!rows.stores_codes()).then_some(&PLAIN),
            false if formats::Nvfp4::covers(quantized) => Some(&NVFP4),
            false if formats::Fp8PerGroup::covers(quantized) => Some(&FP8_PER_GROUP),
            false if formats::Fp8PerToken::covers(quantized) => Some(&FP8_PER_TOKEN),
            false => formats::Nvfp4PerToken::covers(quantized).then_some(&NVFP4_PER_TOKEN),
        }
    }

    /// The variants for many rows of this call, from the leanest on.
    fn for_many(&self, params: &ActivationParams) -> [Option<Variant>; 2] {
        [self.ungated.filter(|_| is_ungated(params)), Some(self.general)]
    }

    /// The packed variant that beats the tiles for this call, if there is one. Such a kernel starts a thread in
    /// fewer instructions than a tile's, but scatters its scales, and has a CTA even for rows beyond a count.
    fn packed(&self, params: &ActivationParams, device: &DeviceInfo) -> Option<Variant> {
        let RowParams { shape, quantized, .. } = &params.common.rows;
        if !params.common.batch.counts.is_null() || shape.packs < MIN_PACKED_PACKS {
            return None;
        }
        let variant = match params.formula.function {
            Function::CLAMPED_SWIGLU if !has_gaps(params) => self.clamped,
            Function::GELU_TANH | Function::GELU_ERF if is_ungated(params) => self.gelu,
            _ => None,
        };
        variant.filter(|_| is_busy(shape, device) && is_wide(shape, quantized))
    }
}

fn has_gaps(params: &ActivationParams) -> bool {
    params.inputs.first.entry_gap | params.inputs.first.head_gap != 0
}

/// Whether a call has one input with no gaps.
fn is_ungated(params: &ActivationParams) -> bool {
    params.formula.second == Second::NONE && !has_gaps(params)
}

/// Every variant that [`choose`] can take for this format, or for a plain output alone.
pub(super) fn variants(format: Option<Format>) -> impl Iterator<Item = Variant> {
    let specialized = match format {
        None => [Some(&PLAIN), None],
        Some(Format::Fp8PerGroup) => [Some(&FP8_PER_GROUP), None],
        Some(Format::Fp8PerToken) => [Some(&FP8_PER_TOKEN), None],
        Some(Format::Nvfp4) => [Some(&NVFP4), Some(&NVFP4_PER_TOKEN)],
        Some(_) => [None; 2],
    };
    let is_per_token = format.is_some_and(Format::is_per_token);
    let by_rows = is_per_token || format == Some(Format::Nvfp4);
    let general = [
        by_rows.then_some(&activation::whole_rows),
        by_rows.then_some(&activation::multi_pass),
        (format.is_some() && !is_per_token).then_some(&activation::aligned),
        (!is_per_token).then_some(&activation::unaligned),
    ];
    let specialized = specialized.into_iter().flatten();
    let of = |it: &Specialized| [it.few, it.ungated, Some(it.general), it.gelu, it.clamped];
    specialized.flat_map(of).chain(general).flatten()
}

/// Chooses a kernel, and completes its parameters with what its grid needs.
pub(super) fn choose(
    dtype: DType,
    params: &mut ActivationParams,
    device: &DeviceInfo,
) -> Result<Choice> {
    let rows @ RowParams { shape, quantized, .. } = &params.common.rows;
    // A plain output has no scale, whose cost a thread of two packs would halve.
    let most = if rows.stores_codes() { FEW_PACKS_PER_SM } else { 2 * FEW_PACKS_PER_SM };
    let are_few = packs_per_sm(shape, device) <= most;
    let specialized = Specialized::of(rows);
    if quantized.needs_amax() && quantized.blocking != Blocking::MEASURE {
        return Ok(by_rows(specialized, are_few, dtype, params, device));
    }
    let variant = specialized.and_then(|it| it.packed(params, device));
    match variant.and_then(|variant| packed(variant, dtype, &mut params.common, device)) {
        Some(choice) => Ok(choice),
        None => by_tiles(specialized, are_few, dtype, params, device),
    }
}

fn packs_per_sm(shape: &Shape, device: &DeviceInfo) -> u64 {
    (u64::from(shape.rows) * u64::from(shape.packs)).div_ceil(device.multiprocessors.max(1).into())
}

fn by_rows(
    specialized: Option<&Specialized>,
    are_few: bool,
    dtype: DType,
    params: &mut ActivationParams,
    device: &DeviceInfo,
) -> Choice {
    let RowParams { shape, quantized, .. } = &params.common.rows;
    let runs = specialized.filter(|_| is_wide(shape, quantized)).map(|it| it.for_many(params));
    // While there are SMs for two CTAs of each row, a cluster can put them to work.
    let leaves_sms_idle = are_few || shape.rows <= device.multiprocessors / 2;
    let few = specialized.and_then(|it| it.few).filter(|_| leaves_sms_idle);
    let multi_pass = &activation::multi_pass;
    let row_groups = RowKernels { specialized: None, clustered: few, resident: few, multi_pass };
    if few.is_some() {
        let choice = row_groups.choose(dtype, &mut params.common, device);
        if !ptr::eq(choice.0, multi_pass.of(dtype)) {
            return choice;
        }
    }
    let mut variants = runs.into_iter().flatten().flatten().chain([&activation::whole_rows]);
    let choice = variants.find_map(|variant| packed(variant, dtype, &mut params.common, device));
    choice.unwrap_or_else(|| row_groups.choose(dtype, &mut params.common, device))
}

fn by_tiles(
    specialized: Option<&Specialized>,
    are_few: bool,
    dtype: DType,
    params: &mut ActivationParams,
    device: &DeviceInfo,
) -> Result<Choice> {
    let rows @ RowParams { shape, quantized, .. } = &params.common.rows;
    let fits = |variant: &Variant| {
        let is_whole = shape.whole_packs == shape.packs;
        let is_aligned = if variant.packs > 1 { is_wide(shape, quantized) } else { is_whole };
        is_aligned && variant.get(dtype).is_some()
    };
    let few = specialized.and_then(|it| it.few);
    let [ungated, general] = specialized.map_or([None; 2], |it| it.for_many(params));
    let quantizes = rows.stores_codes() || quantized.blocking == Blocking::MEASURE;
    let aligned =
        (quantizes && quantized.blocking != Blocking::SQUARE).then_some(&activation::aligned);
    // The kernel for a few rows also serves any number of rows that have an odd number of packs.
    let candidates = [few.filter(|_| are_few), ungated, general, few, aligned];
    let variant = candidates.into_iter().flatten().find(fits).unwrap_or(&activation::unaligned);

    let loads = if rows.stores_codes() { LOADS_PER_THREAD } else { LOADS_PER_THREAD / 2 };
    let step_loads = variant.packs * if params.formula.second == Second::NONE { 1 } else { 2 };
    let steps = loads / u64::from(step_loads);
    let [min_steps, max_steps] = if few.is_some_and(|few| ptr::eq(few, variant)) {
        [1, 1]
    } else if !quantizes && !are_few {
        // Two steps are in flight at once, and their one wave of threads beats two waves of one step.
        [2, steps]
    } else if variant.packs > 1
        && quantized.blocking == Blocking::NVFP4
        && packs_per_sm(shape, device) >= HUGE_PACKS_PER_SM
    {
        [1, 4]
    } else {
        [1, steps]
    };
    let hints = TileHints::quantizing(quantized, true);
    // Threads of two packs can halve their number in a short row, and still fill a cache line.
    let min_lanes =
        hints.min_lanes / if shape.packs <= SHORT_ROW_PACKS { variant.packs } else { 1 };
    let hints = TileHints { step_packs: variant.packs, min_steps, max_steps, min_lanes, ..hints };
    let common = &mut params.common;
    let config = tiles(common, hints, device)?;
    // Only a grid whose threads all start at once has time to spare before the previous kernel ends.
    let threads = u64::from(config.blocks) * u64::from(config.threads);
    let starts_at_once = threads <= RESIDENT_THREADS * u64::from(device.multiprocessors);
    common.rows.shape.prefetches = (starts_at_once && common.batch.counts.is_null()).into();
    Ok((variant.of(dtype), config))
}
