//! The packed kernels that have constants for the format and for the epilogue's steps.

use warpweld_kernels::fused::steps::{StepSet, Steps};
use warpweld_kernels::fused::{RowParams, Shape};
use warpweld_kernels::norm::Unquantized;
use warpweld_kernels::norm::classes::{
    BareRms, Layer, NoSteps, PlainLayer, PlainRms, Rms, Sandwich,
};
use warpweld_kernels::quant::Quantized;
use warpweld_kernels::quantizers::QuantizeParams;
use warpweld_kernels::quantizers::formats;
use warpweld_kernels::table::{Variant, norm};

use super::packed::is_busy;
use super::tiles::is_wide;
use crate::arch::DeviceInfo;
use crate::ops::quantize::format::Format;

/// A row of at most this many packs would leave half the registers of the usual kernel empty.
const HALF_SPAN: u32 = 8;
/// From this many packs on, a row has enough work for a CTA of its own.
pub(super) const CTA_PACKS: u32 = 256;
/// With longer rows and 4 packs in each thread, an SM holds too few CTAs for their loads and stores to overlap.
const LONG_PACKS: u32 = 1024;

/// Whether starting a CTA for each row would take a noticeable time.
pub(super) fn has_many_rows(shape: &Shape, device: &DeviceInfo) -> bool {
    shape.rows > 4 * device.multiprocessors
}

/// The calls for which a variant is the best, among those that have its steps and its format.
#[derive(Clone, Copy)]
enum Calls {
    All,
    /// Rows of at most half a span.
    Narrow,
    /// Calls with no unquantized output.
    OnlyCodes,
    /// Many rows that are too short for a CTA each, with no unquantized output.
    Short,
    /// Enough rows to keep the GPU busy, which fill longer spans, with no unquantized output.
    Large,
    /// Enough rows to keep the GPU busy, of more than [`LONG_PACKS`] each.
    Long,
}

/// A variant, and the calls that it is chosen for.
pub(super) struct Lean {
    pub variant: &'static Variant<QuantizeParams>,
    covers: fn(&Quantized) -> bool,
    serves: fn(Steps) -> bool,
    calls: Calls,
}

/// The variants for one format, from the most particular on.
pub(super) struct LeanKernels {
    pub kernels: &'static [Lean],
}

const fn lean<F: formats::Format, E: StepSet>(
    variant: &'static Variant<QuantizeParams>,
    calls: Calls,
) -> Lean {
    Lean { variant, covers: F::covers, serves: E::serves, calls }
}

impl LeanKernels {
    /// The variants for a format, or for calls with no quantizer.
    pub fn of(format: Option<Format>) -> Self {
        macro_rules! kernels {
            ($($format:ty { $($steps:ty: $variant:ident, $calls:expr;)* })*) => {{
                static KERNELS: &[Lean] =
                    &[$($(lean::<$format, $steps>(&norm::$variant, $calls),)*)*];
                Self { kernels: KERNELS }
            }};
        }
        match format {
            None => kernels! {
                Unquantized {
                    Rms: rms_narrow, Calls::Narrow;
                    PlainRms: long_rms, Calls::Long;
                    Rms: rms, Calls::All;
                    Sandwich: sandwich, Calls::All;
                    Layer: layer, Calls::All;
                }
            },
            Some(Format::Fp8) => kernels! {
                formats::Fp8 {
                    Rms: rms_fp8, Calls::All;
                }
            },
            Some(Format::Fp8PerToken) => kernels! {
                formats::Fp8PerToken {
                    NoSteps: fp8_per_token, Calls::Short;
                    PlainRms: long_rms_fp8_per_token, Calls::Large;
                    Rms: rms_fp8_per_token, Calls::All;
                    Sandwich: sandwich_fp8_per_token, Calls::All;
                    PlainLayer: long_layer_fp8_per_token, Calls::Large;
                    Layer: layer_fp8_per_token, Calls::All;
                }
            },
            Some(Format::Fp8PerGroup) => kernels! {
                formats::Fp8PerGroup {
                    PlainRms: long_rms_fp8_per_group, Calls::Large;
                    Rms: rms_fp8_per_group, Calls::All;
                    Sandwich: sandwich_fp8_per_group, Calls::All;
                    PlainLayer: long_layer_fp8_per_group, Calls::Large;
                    Layer: layer_fp8_per_group, Calls::All;
                }
            },
            Some(Format::Nvfp4) => kernels! {
                formats::Nvfp4 {
                    BareRms<false>: bare_rms_nvfp4, Calls::Large;
                    BareRms<true>: biased_rms_nvfp4, Calls::Large;
                    Rms: rms_nvfp4, Calls::All;
                    Sandwich: sandwich_nvfp4, Calls::All;
                    PlainLayer: long_layer_nvfp4, Calls::Large;
                    Layer: layer_nvfp4, Calls::All;
                }
                formats::Nvfp4PerToken {
                    NoSteps: nvfp4_per_token, Calls::OnlyCodes;
                    Rms: rms_nvfp4_per_token, Calls::All;
                }
            },
            Some(_) => Self { kernels: &[] },
        }
    }

    /// The best of the variants that can do a call, if a row fits into their registers.
    pub fn choose(
        &self,
        RowParams { shape, epilogue, output, quantized }: &RowParams,
        device: &DeviceInfo,
    ) -> Option<&'static Variant<QuantizeParams>> {
        // A variant with a quantizer takes runs of two packs.
        if quantized.codes.is_given() && !is_wide(shape, quantized) {
            return None;
        }
        let (steps, is_busy) = (epilogue.steps(), is_busy(shape, device));
        let is_best = |lean: &&Lean| match lean.calls {
            Calls::All => true,
            Calls::Narrow => shape.packs <= HALF_SPAN,
            Calls::OnlyCodes | Calls::Short | Calls::Large if output.is_given() => false,
            Calls::OnlyCodes => true,
            Calls::Short => shape.packs < CTA_PACKS && has_many_rows(shape, device),
            Calls::Large => is_busy && shape.packs >= CTA_PACKS / 2,
            Calls::Long => is_busy && shape.packs > LONG_PACKS,
        };
        self.kernels
            .iter()
            .filter(is_best)
            .find(|lean| (lean.serves)(steps) && (lean.covers)(quantized))
            .map(|lean| lean.variant)
    }
}
