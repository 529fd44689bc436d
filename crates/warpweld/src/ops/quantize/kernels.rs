//! Which kernels serve an input type and a format.

use warpweld_kernels::element::DType;
use warpweld_kernels::quant::kernels::{DequantizeParams, QuantizeParams};
use warpweld_kernels::table::{dequantize, quantize, scales};
use warpweld_simt::entry;

use super::{BadCount, Format};
use crate::dtype::ElementType;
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

pub(super) fn family(input: Option<ElementType>, format: Format) -> Family {
    let dtype = input.map_or(DType::E4m3, DType::from);
    let own = match format {
        Format::Int8 => &quantize::int8,
        Format::Int8PerToken => &quantize::int8_per_token,
        Format::Fp8 => &quantize::fp8,
        Format::Fp8PerToken => &quantize::fp8_per_token,
        Format::Fp8PerGroup => &quantize::fp8_per_group,
        Format::Fp8PerBlock => &quantize::fp8_per_block,
        Format::Nvfp4 => &quantize::nvfp4,
        Format::Mxfp4 => &quantize::mxfp4,
        Format::Mxfp8 => &quantize::mxfp8,
    };
    let fused = [&quantize::fused_cluster, &quantize::fused, &quantize::fused_multi_pass];
    Family {
        own: own.get(dtype),
        measure: quantize::amax.get(dtype).filter(|_| format == Format::Nvfp4),
        ragged: quantize::unaligned.of(dtype),
        fused: input.map(|_| fused.map(|variant| variant.of(dtype))),
    }
}

pub(super) fn dequantizer(element: ElementType) -> &'static entry::Kernel<DequantizeParams> {
    dequantize::any.of(element.into())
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
        let others = [&scales::nvfp4_global.entry, &scales::relayout.entry];
        let dequantizer = T::ELEMENT.map(|element| &dequantizer(element).entry);
        quantizers
            .chain(others)
            .chain(dequantizer)
            .try_for_each(|entry| self.prepare(entry).map(drop))
    }
}
