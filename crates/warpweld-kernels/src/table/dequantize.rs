//! The dequantizers. Their type is that of the output.

use crate::quantizers::{DequantizeParams, dequantize, dequantize_scaled_rows};

kernels! {
    dequantize:

    /// Decodes any format that has at most one global scale.
    any(DequantizeParams), max_threads [bf16: 1280, f16: 1280, f32: 1280] = dequantize::<T>;
    /// Decodes NVFP4 that has a global scale for each entry or row.
    scaled_rows(DequantizeParams), max_threads [bf16: 1024, f16: 1024, f32: 1024]
        = dequantize_scaled_rows::<T>;
}
