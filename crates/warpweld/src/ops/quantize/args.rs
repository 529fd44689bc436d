//! The arguments of each operation, with no type parameters.

pub use super::format::{codes_shape, scales_len};
pub use super::layout::stored_len;
pub use super::quantized::{
    QuantizedTensorMut, QuantizedTensorRef, ScaleDirection, Scales, TensorScaleRef,
};
