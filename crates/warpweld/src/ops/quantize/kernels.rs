//! Which kernels serve an input type and a format.

use warpweld_kernels as k;
use warpweld_kernels::quant::kernels::{DequantizeParams, QuantizeParams};
use warpweld_simt::entry;

use super::{BadCount, Format};
use crate::dtype::ElementType::{self, Bf16, F16, F32};
use crate::{Device, Quantizable, Result};

pub(super) type Kernel = &'static entry::Kernel<QuantizeParams>;

/// The kernels that a quantizing call chooses among.
pub(super) struct Family {
    /// For aligned input with no epilogue, clamp or sum, if there is one: by rows if per token, else by tiles.
    pub own: Option<Kernel>,
    /// Measures aligned input, by tiles.
    pub measure: Option<Kernel>,
    /// For all other work by tiles.
    pub ragged: Kernel,
    /// For all other work by rows: those that a cluster holds, that a block holds, and the rest. FP8
    /// input has none.
    pub fused: Option<[Kernel; 3]>,
}

fn typed<P>(element: ElementType, [bf16, f16, f32]: [&entry::Kernel<P>; 3]) -> &entry::Kernel<P> {
    match element {
        Bf16 => bf16,
        F16 => f16,
        F32 => f32,
    }
}

pub(super) fn family(input: Option<ElementType>, format: Format) -> Family {
    let Some(element) = input else {
        let own = match format {
            Format::Nvfp4 => Some(&k::nvfp4_e4m3),
            Format::Mxfp4 => Some(&k::mxfp4_e4m3),
            _ => None,
        };
        return Family { own, measure: None, ragged: &k::ragged_e4m3, fused: None };
    };
    let own = match format {
        Format::Int8 => [&k::int8_bf16, &k::int8_f16],
        Format::Int8PerToken => [&k::int8_token_bf16, &k::int8_token_f16],
        Format::Fp8 => [&k::fp8_bf16, &k::fp8_f16],
        Format::Fp8PerToken => [&k::fp8_token_bf16, &k::fp8_token_f16],
        Format::Fp8PerGroup => [&k::group_bf16, &k::group_f16],
        Format::Fp8PerBlock => [&k::square_bf16, &k::square_f16],
        Format::Nvfp4 => [&k::nvfp4_bf16, &k::nvfp4_f16],
        Format::Mxfp4 => [&k::mxfp4_bf16, &k::mxfp4_f16],
        Format::Mxfp8 => [&k::mxfp8_bf16, &k::mxfp8_f16],
    };
    let measure = [&k::measure_bf16, &k::measure_f16];
    let spread = [&k::fused_spread_bf16, &k::fused_spread_f16, &k::fused_spread_f32];
    let held = [&k::fused_bf16, &k::fused_f16, &k::fused_f32];
    let streamed = [&k::fused_streamed_bf16, &k::fused_streamed_f16, &k::fused_streamed_f32];
    // With twice the bytes to move, `f32` leaves the general kernels time enough.
    let for_halves = |[bf16, f16]: [Kernel; 2]| match element {
        Bf16 => Some(bf16),
        F16 => Some(f16),
        F32 => None,
    };
    Family {
        own: for_halves(own),
        measure: for_halves(measure).filter(|_| format == Format::Nvfp4),
        ragged: typed(element, [&k::ragged_bf16, &k::ragged_f16, &k::ragged_f32]),
        fused: Some([spread, held, streamed].map(|kernels| typed(element, kernels))),
    }
}

pub(super) fn dequantizer(element: ElementType) -> &'static entry::Kernel<DequantizeParams> {
    typed(element, [&k::dequantize_bf16, &k::dequantize_f16, &k::dequantize_f32])
}

impl Device {
    /// Loads every kernel that converts between `T` and this format, or moves its scales.
    ///
    /// Without this, a call loads its kernel when it first needs it. That takes a moment, and waits
    /// for the kernels that are running on the GPU. The first call with `row_counts` also allocates the
    /// host memory that a bad count is reported in.
    pub fn prepare_format<T: Quantizable>(&self, format: Format) -> Result<()> {
        BadCount::record(self)?;
        let Family { own, measure, ragged, fused } = family(T::ELEMENT, format);
        let quantizers = [own, measure, Some(ragged)].into_iter().flatten();
        let quantizers = quantizers.chain(fused.into_iter().flatten()).map(|kernel| &kernel.entry);
        let others = [&k::nvfp4_global_scale.entry, &k::relayout_scales.entry];
        let dequantizer = T::ELEMENT.map(|element| &dequantizer(element).entry);
        quantizers
            .chain(others)
            .chain(dequantizer)
            .try_for_each(|entry| self.prepare(entry).map(drop))
    }
}
