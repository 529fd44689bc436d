//! The formats and the shapes that the quantizers are timed at.

use std::fmt;

use warpweld::{Format, ScaleLayout};

use crate::formats;

const LARGE: [[usize; 2]; 2] = [[16_384, 8192], [16_384, 4096]];
const SMALL: [[usize; 2]; 3] = [[1, 8192], [16, 8192], [128, 8192]];

#[derive(Clone, Copy)]
pub struct Case {
    pub format: Format,
    pub layout: ScaleLayout,
    pub shape: [usize; 2],
    pub work: Work,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Quantize,
    /// Adds a residual and applies RMSNorm before it quantizes.
    Fused,
    Dequantize,
}

pub fn cases() -> Vec<Case> {
    use Format::*;
    use ScaleLayout::{ColumnMajor, Linear, Tiles128x4};
    let of = |work, shapes: &[[usize; 2]], formats: &[(Format, ScaleLayout)]| -> Vec<Case> {
        let of_format = |&(format, layout)| {
            shapes.iter().map(move |&shape| Case { format, layout, shape, work })
        };
        formats.iter().flat_map(of_format).collect()
    };
    let linear = [Int8, Fp8PerToken, Fp8PerGroup, Mxfp8, Fp8, Int8PerToken, Fp8PerBlock]
        .map(|f| (f, Linear));
    let swizzled =
        [(Fp8PerGroup, ColumnMajor), (Mxfp8, Tiles128x4), (Nvfp4, Tiles128x4), (Mxfp4, Tiles128x4)];
    let for_layers = [(Fp8PerToken, Linear), (Nvfp4, Tiles128x4)];
    [
        of(Work::Quantize, &LARGE, &[&linear[..], &swizzled].concat()),
        of(Work::Quantize, &SMALL, &linear[..4]),
        of(Work::Fused, &[LARGE[0], SMALL[1]], &for_layers),
        of(Work::Dequantize, &LARGE[..1], &for_layers),
    ]
    .concat()
}

impl Case {
    pub fn family(self) -> &'static str {
        match (self.work, self.format) {
            (Work::Fused, _) => "norm-quant",
            (Work::Dequantize, _) => "dequant",
            _ if !self.is_large() => "quant-small",
            (_, Format::Nvfp4 | Format::Mxfp4) => "fp4-large",
            _ => "quant-large",
        }
    }

    fn is_large(self) -> bool {
        LARGE.contains(&self.shape)
    }

    /// The number of sets of buffers that calls rotate through. Two large sets far exceed L2.
    pub fn buffers(self) -> usize {
        if self.is_large() { 2 } else { 1 }
    }

    pub fn calls(self) -> usize {
        if self.is_large() { 10 } else { 200 }
    }

    /// The names of the format and of the layout, which torch_compile.py also reads.
    pub fn names(self) -> [&'static str; 2] {
        [formats::name(self.format), formats::layout_name(self.layout)]
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, [rows, columns]) = (self.names().join(" "), self.shape);
        write!(formatter, "{}, {rows} x {columns} bf16", name.trim_end())
    }
}
