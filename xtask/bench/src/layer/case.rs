//! The operations, the outputs and the shapes that the steps of a layer are timed at.

use std::fmt;

use warpweld::{Activation, Format, ScaleLayout, bf16};

/// The least number of elements that a large case reads of its input, which makes 128 MiB.
const LARGE: usize = 1 << 26;
const SMALL_ROWS: [usize; 4] = [1, 8, 32, 128];
const HEAD: usize = 128;
const ALL_WIDTHS: &[usize] = &[4096, 1536, 2880, 5120, 7168, 14_336];
pub const CLAMPED_SWIGLU: [f32; 2] = [1.702, 7.0];

#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Rms,
    /// RMSNorm after a residual, which is updated in place.
    AddRms,
    /// RMSNorm with `1 + w`.
    Gemma,
    /// Gemma's norm, the residual, and Gemma's norm again.
    Sandwich,
    LayerNorm,
    /// RMSNorm of the heads of q, in a qkv row with this many more heads. A plain output is in place.
    HeadNorm {
        others: usize,
    },
    Activation(Activation),
}

#[derive(Clone, Copy)]
pub struct Case {
    pub operation: Operation,
    /// The output's format, or `None` for bf16.
    pub format: Option<Format>,
    /// The tokens, the heads of each, and the width of a head. All but the head norm have one head.
    pub shape: [usize; 3],
}

pub fn cases() -> Vec<Case> {
    use Activation::*;
    let [alpha, limit] = CLAMPED_SWIGLU;
    // The small cases take an operation's first width, which is that of a model that uses it.
    let operations: [(_, &[usize]); 12] = [
        (Operation::Rms, ALL_WIDTHS),
        (Operation::AddRms, &[7168, 1536, 2880, 4096]),
        (Operation::Gemma, &[5120, 1536, 2880]),
        (Operation::Sandwich, &[5376, 1536, 2880]),
        (Operation::LayerNorm, &[4096, 1536, 14_336]),
        (Operation::Activation(SwiGlu), &[14_336, 1536, 2880, 7168]),
        (Operation::Activation(ClampedSwiGlu { alpha, limit }), &[2880, 1536, 4096]),
        (Operation::Activation(GeluTanh), &[4096, 2880, 5120]),
        (Operation::Activation(GeluErf), &[5120, 1536, 4096]),
        (Operation::Activation(GeGluTanh), &[14_336, 2880, 5120]),
        (Operation::Activation(ReluSquared), &[7168, 1536, 2880]),
        (Operation::Activation(SigmoidGate), &[4096, 1536, 7168]),
    ];
    let mut kinds = Vec::from_iter(operations.map(|(operation, widths)| {
        Vec::from_iter(widths.iter().map(|&width| (operation, 1, width)))
    }));
    let of_heads = |(heads, others)| (Operation::HeadNorm { others }, heads, HEAD);
    kinds.push([(32, 16), (64, 16), (5, 2)].map(of_heads).into());

    let formats = [None, Some(Format::Fp8PerToken), Some(Format::Fp8PerGroup), Some(Format::Nvfp4)];
    let (mut large, mut small) = (Vec::new(), Vec::new());
    for (kind, shapes) in kinds.iter().enumerate() {
        for (output, format) in formats.into_iter().enumerate() {
            let case = |(operation, heads, width), tokens| Case {
                operation,
                format,
                shape: [tokens, heads, width],
            };
            let tokens = |shape| LARGE.div_ceil(case(shape, 1).read()).next_multiple_of(128);
            large.extend(shapes.iter().map(|&shape| case(shape, tokens(shape))));
            // Each pair gets every other number of rows, and its neighbours get the rest.
            let rows = SMALL_ROWS.into_iter().skip((kind + output) % 2).step_by(2);
            small.extend(rows.map(|tokens| case(shapes[0], tokens)));
        }
    }
    [large, small].concat()
}

impl Case {
    pub fn family(self) -> &'static str {
        if self.is_large() { "layer-large" } else { "layer-small" }
    }

    fn is_large(self) -> bool {
        !SMALL_ROWS.contains(&self.shape[0])
    }

    /// The number of sets of buffers that calls rotate through. Two large sets far exceed L2.
    pub fn buffers(self) -> usize {
        if self.is_large() { 2 } else { 1 }
    }

    pub fn calls(self) -> usize {
        if self.is_large() { 10 } else { 200 }
    }

    /// The shape of the output as a matrix, with a row for each head.
    pub fn matrix(self) -> [usize; 2] {
        let [tokens, heads, width] = self.shape;
        [tokens * heads, width]
    }

    /// The elements of the input that are read for each token.
    fn read(self) -> usize {
        use Activation::{GeluErf, GeluTanh, ReluSquared};
        let [_, heads, width] = self.shape;
        match self.operation {
            Operation::Activation(GeluTanh | GeluErf | ReluSquared) => width,
            Operation::Activation(_) => 2 * width,
            _ => heads * width,
        }
    }

    /// The length of a token's row of the input.
    pub fn stride(self) -> usize {
        match self.operation {
            Operation::HeadNorm { others } => self.read() + others * HEAD,
            _ => self.read(),
        }
    }

    pub fn has_residual(self) -> bool {
        matches!(self.operation, Operation::AddRms | Operation::Sandwich)
    }

    pub fn is_gemma(self) -> bool {
        matches!(self.operation, Operation::Gemma | Operation::Sandwich)
    }

    pub fn is_in_place(self) -> bool {
        matches!(self.operation, Operation::HeadNorm { .. }) && self.format.is_none()
    }

    /// The layout that a GEMM reads the scales in. Heads go to attention, which has no such layout.
    pub fn layout(self) -> ScaleLayout {
        match (self.operation, self.format) {
            (Operation::HeadNorm { .. }, _) => ScaleLayout::Linear,
            (_, Some(Format::Fp8PerGroup)) => ScaleLayout::ColumnMajor,
            (_, Some(Format::Nvfp4)) => ScaleLayout::Tiles128x4,
            _ => ScaleLayout::Linear,
        }
    }

    /// The bytes that a call must read and write, leaving out the weights and the scales' padding.
    pub fn least_bytes(self) -> usize {
        let [rows, width] = self.matrix();
        let written = match self.format {
            None => width * size_of::<bf16>(),
            Some(Format::Nvfp4) => width / 2 + width / 16,
            Some(Format::Fp8PerGroup) => width + width.div_ceil(128) * size_of::<f32>(),
            Some(_) => width + size_of::<f32>(),
        };
        let residual = if self.has_residual() { 2 * rows * width } else { 0 };
        (self.shape[0] * self.read() + residual) * size_of::<bf16>() + rows * written
    }

    /// The names of the operation and of the output, which torch_layer.py also reads.
    pub fn names(self) -> [&'static str; 2] {
        let operation = match self.operation {
            Operation::Rms => "rms",
            Operation::AddRms => "add-rms",
            Operation::Gemma => "gemma",
            Operation::Sandwich => "sandwich",
            Operation::LayerNorm => "layer-norm",
            Operation::HeadNorm { .. } => "head-norm",
            Operation::Activation(Activation::SwiGlu) => "swiglu",
            Operation::Activation(Activation::ClampedSwiGlu { .. }) => "clamped-swiglu",
            Operation::Activation(Activation::GeluTanh) => "gelu-tanh",
            Operation::Activation(Activation::GeluErf) => "gelu-erf",
            Operation::Activation(Activation::GeGluTanh) => "geglu",
            Operation::Activation(Activation::ReluSquared) => "relu2",
            Operation::Activation(_) => "sigmoid-gate",
        };
        [operation, self.format.map_or("bf16", crate::formats::name)]
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([operation, output], [tokens, heads, width]) = (self.names(), self.shape);
        let heads = if heads > 1 { format!("{heads} x ") } else { String::new() };
        write!(formatter, "{operation} to {output}, {tokens} x {heads}{width}")
    }
}
