//! The builders that quantize, dequantize and move scales.

mod dequantize;
mod move_scales;
mod quantizer;
mod tensor;

pub use dequantize::Dequantize;
pub use move_scales::MoveScales;
pub use quantizer::Quantize;
pub use tensor::{Quantized, QuantizedMut};

pub use crate::ops::quantize::format::{Format, ScaleRule};
pub use crate::ops::quantize::layout::ScaleLayout;
