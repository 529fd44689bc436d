//! Looks up the kernels of the convolution and the gated norm, and loads them ahead of their first use.

use warpweld_kernels::element;
use warpweld_kernels::mixer::conv::ConvParams;
use warpweld_kernels::mixer::gated_norm::GatedNormParams;
use warpweld_kernels::table::{Variant, mixer};
use warpweld_simt::entry::Kernel;

use crate::device::Device;
use crate::dtype::DType;
use crate::error::Result;

/// The caller has checked that `dtype` is `f16` or `bf16`.
fn of<P>(variant: &Variant<P>, dtype: DType) -> &'static Kernel<P> {
    variant.of(if dtype == DType::Bf16 { element::DType::Bf16 } else { element::DType::F16 })
}

pub(super) fn conv(dtype: DType) -> &'static Kernel<ConvParams> {
    of(&mixer::conv, dtype)
}

pub(super) fn gated_norm(dtype: DType) -> &'static Kernel<GatedNormParams> {
    of(&mixer::gated_norm, dtype)
}

/// Loads the convolution and the gated norm for activations of `dtype`.
pub(crate) fn load_conv_and_norm(device: &Device, dtype: DType) -> Result<()> {
    let entries = [&conv(dtype).entry, &gated_norm(dtype).entry];
    entries.into_iter().try_for_each(|entry| device.prepare(entry).map(drop))
}
