//! Loads the norms' kernels ahead of their first launch.

use crate::device::Device;
use crate::dtype::{DType, ElementType};
use crate::error::Result;
use crate::ops::quantize::heuristics;
use crate::ops::quantize::row_counts::bad_count_record;

/// [`Device::prepare_norm`], for values whose type is known only at run time.
pub fn prepare_norm(device: &Device, dtype: DType) -> Result<()> {
    let dtype = ElementType::of("dtype", dtype)?.into();
    bad_count_record(device)?;
    heuristics::row_kernels(None, dtype)
        .try_for_each(|kernel| device.prepare(&kernel.entry).map(drop))
}
