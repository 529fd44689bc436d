//! Loads the activations' kernels ahead of their first launch.

use super::heuristics;
use crate::device::Device;
use crate::dtype::{DType, ElementType};
use crate::error::Result;
use crate::ops::quantize::format::Format;
use crate::ops::quantize::launch::sequence::Sequence;

/// [`Device::prepare_activation`], for values whose type is known only at run time.
pub fn prepare_activation(device: &Device, dtype: DType, format: Option<Format>) -> Result<()> {
    let dtype = ElementType::of("dtype", dtype)?.into();
    Sequence::prepare(device)?;
    heuristics::variants(format)
        .filter_map(|variant| variant.get(dtype))
        .try_for_each(|kernel| device.prepare(&kernel.entry).map(drop))
}
