//! The dequantizer. Its type is that of the output.

use crate::quantizers::{DequantizeParams, dequantize};

kernels! {
    dequantize:

    /// Decodes any format.
    any(DequantizeParams), max_threads [bf16: 1280, f16: 1280, f32: 1280] = dequantize::<T>;
}
