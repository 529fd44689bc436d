//! Chooses an activation's kernel and grid. Nothing here affects the bits of the result.

use std::ptr;

use warpweld_kernels::activation::{ActivationParams, Second};
use warpweld_kernels::element::DType;
use warpweld_kernels::fused::RowParams;
use warpweld_kernels::quant::Blocking;
use warpweld_kernels::quantizers::formats::{self, Format as _};
use warpweld_kernels::table::{self, activation};
use warpweld_simt::entry::Kernel;

use crate::arch::DeviceInfo;
use crate::device::LaunchConfig;
use crate::error::Result;
use crate::ops::quantize::format::Format;
use crate::ops::quantize::heuristics::rows::RowKernels;
use crate::ops::quantize::heuristics::tiles::{TileHints, is_wide, tiles};

type Variant = &'static table::Variant<ActivationParams>;
type Choice = (&'static Kernel<ActivationParams>, LaunchConfig);

/// Up to this many packs for each SM, a call's time is that of one thread, which should then take one pack.
const FEW_PACKS_PER_SM: u64 = 256;
/// The threads of a tile kernel that an SM can hold.
const RESIDENT_THREADS: u64 = 1024;
/// The packs that a thread loads in a large grid. More spread the cost of starting a thread, but leave more
/// SMs idle at the grid's end. A plain output has the most bytes to hide that cost behind, and takes half.
const LOADS_PER_THREAD: u64 = 8;

/// The tile kernels that are compiled for one kind of output.
#[derive(Clone, Copy)]
struct Specialized {
    /// For a few rows of any activation.
    few: Variant,
    /// For one input with no gaps.
    ungated: Variant,
    /// For any activation.
    general: Variant,
}

static PLAIN: Specialized = Specialized {
    few: &activation::plain_few,
    ungated: &activation::plain_ungated,
    general: &activation::plain,
};
static FP8_PER_GROUP: Specialized = Specialized {
    few: &activation::fp8_per_group_few,
    ungated: &activation::fp8_per_group_ungated,
    general: &activation::fp8_per_group,
};
static NVFP4: Specialized = Specialized {
    few: &activation::nvfp4_few,
    ungated: &activation::nvfp4_ungated,
    general: &activation::nvfp4,
};

/// Every variant that [`choose`] can take for this format, or for a plain output alone.
pub(super) fn variants(format: Option<Format>) -> impl Iterator<Item = Variant> {
    let specialized = match format {
        None => Some(PLAIN),
        Some(Format::Fp8PerGroup) => Some(FP8_PER_GROUP),
        Some(Format::Nvfp4) => Some(NVFP4),
        Some(_) => None,
    };
    let specialized = specialized.into_iter().flat_map(|it| [it.few, it.ungated, it.general]);
    let by_rows = format.filter(|&format| format.is_per_token() || format == Format::Nvfp4);
    let by_rows = by_rows.map(|format| row_kernels(format == Format::Fp8PerToken).variants());
    specialized
        .chain(by_rows.into_iter().flatten())
        .chain(format.map(|_| &activation::aligned))
        .chain([&activation::unaligned])
}

/// Chooses a kernel, and completes its parameters with what its grid needs.
pub(super) fn choose(
    dtype: DType,
    params: &mut ActivationParams,
    device: &DeviceInfo,
) -> Result<Choice> {
    let RowParams { quantized, output, .. } = &params.common.rows;
    if quantized.needs_amax() && quantized.blocking != Blocking::MEASURE {
        let only_fp8 = !output.is_given() && formats::Fp8PerToken::covers(quantized);
        return Ok(row_kernels(only_fp8).choose(dtype, &mut params.common, device));
    }
    let variant = tile_variant(dtype, params, device);
    let rows = &params.common.rows;
    let loads = if rows.stores_codes() { LOADS_PER_THREAD } else { LOADS_PER_THREAD / 2 };
    let inputs = if params.formula.second == Second::NONE { 1 } else { 2 };
    let (step_packs, max_steps) = (variant.packs, loads / u64::from(inputs * variant.packs));
    let takes_one_step = [PLAIN, FP8_PER_GROUP, NVFP4].iter().any(|it| ptr::eq(it.few, variant));
    let max_steps = if takes_one_step { 1 } else { max_steps };
    let hints = TileHints { step_packs, max_steps, ..TileHints::quantizing(&rows.quantized, true) };
    let config = tiles(&mut params.common, hints, device)?;
    // Only a grid whose threads all start at once has time to spare before the previous kernel ends.
    let threads = u64::from(config.blocks) * u64::from(config.threads);
    let prefetches = threads <= RESIDENT_THREADS * u64::from(device.multiprocessors);
    params.common.rows.shape.prefetches =
        (prefetches && params.common.batch.counts.is_null()).into();
    Ok((variant.of(dtype), config))
}

fn row_kernels(only_fp8: bool) -> RowKernels<ActivationParams> {
    RowKernels {
        specialized: only_fp8.then_some(&activation::fp8_per_token),
        clustered: only_fp8.then_some(&activation::fp8_per_token_cluster),
        resident: Some(&activation::resident),
        multi_pass: &activation::multi_pass,
    }
}

/// The leanest tile kernel that can do the call.
fn tile_variant(dtype: DType, params: &ActivationParams, device: &DeviceInfo) -> Variant {
    let rows @ RowParams { shape, quantized, output, .. } = &params.common.rows;
    let specialized = match output.is_given() {
        true => (!rows.stores_codes()).then_some(&PLAIN),
        false if formats::Nvfp4::covers(quantized) => Some(&NVFP4),
        false => formats::Fp8PerGroup::covers(quantized).then_some(&FP8_PER_GROUP),
    };
    let first = params.inputs.first;
    let is_ungated = params.formula.second == Second::NONE && first.entry_gap | first.head_gap == 0;
    let packs = u64::from(shape.rows) * u64::from(shape.packs);
    let are_few = packs <= FEW_PACKS_PER_SM * u64::from(device.multiprocessors);
    let fits = |variant: &Variant| {
        let aligned = if variant.packs > 1 {
            is_wide(shape, quantized)
        } else {
            shape.whole_packs == shape.packs
        };
        aligned && variant.get(dtype).is_some()
    };
    let candidates = specialized.map_or([None; 4], |it| {
        let [few, ungated] = [are_few.then_some(it.few), is_ungated.then_some(it.ungated)];
        // A kernel with one pack for each step also serves rows of an odd number of packs.
        [few, ungated, Some(it.general), Some(it.few)]
    });
    let aligned = (rows.stores_codes() || quantized.blocking == Blocking::MEASURE)
        && quantized.blocking != Blocking::SQUARE;
    let mut candidates =
        candidates.into_iter().flatten().chain(aligned.then_some(&activation::aligned));
    candidates.find(fits).unwrap_or(&activation::unaligned)
}
