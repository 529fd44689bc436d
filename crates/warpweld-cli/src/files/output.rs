//! A result, on its way to the output file.

use warpweld::DType;

/// A tensor that a subcommand writes.
pub struct Output {
    pub name: &'static str,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// The elements, in row-major order.
    pub bytes: Vec<u8>,
}

impl Output {
    /// An `f32` tensor of shape `[1]`.
    pub fn scalar(name: &'static str, value: f32) -> Self {
        Self { name, dtype: DType::F32, shape: vec![1], bytes: value.to_le_bytes().into() }
    }

    /// Gives the same elements another shape.
    pub fn with_shape(self, shape: &[usize]) -> Self {
        Self { shape: shape.into(), ..self }
    }
}
