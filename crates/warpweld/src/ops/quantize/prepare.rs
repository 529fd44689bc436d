//! Loads a format's kernels ahead of their first launch.

use warpweld_kernels::table::{dequantize, scales};

use super::check::input_type;
use super::format::Format;
use super::heuristics;
use super::row_counts::bad_count_record;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::Result;

/// [`Device::prepare_format`], for values whose type is known only at run time.
pub fn prepare_format(device: &Device, dtype: DType, format: Format) -> Result<()> {
    let dtype = input_type("dtype", dtype)?;
    bad_count_record(device)?;
    let quantizers = heuristics::quantizers(format, dtype).map(|kernel| &kernel.entry);
    let scaled_rows = dequantize::scaled_rows.get(dtype).filter(|_| format == Format::Nvfp4);
    let dequantizers = dequantize::any.get(dtype).into_iter().chain(scaled_rows);
    let others = [&scales::nvfp4_global.entry, &scales::relayout.entry];
    quantizers
        .chain(others)
        .chain(dequantizers.map(|kernel| &kernel.entry))
        .try_for_each(|entry| device.prepare(entry).map(drop))
}
