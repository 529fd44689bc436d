//! The builders of the quantizers.

pub use crate::ops::quantize::{
    Dequantize, Format, MoveScales, Quantize, Quantized, QuantizedMut, ScaleLayout, ScaleRule,
};
