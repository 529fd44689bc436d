//! Tests of the quantizers, the dequantizer and the scale layouts.

mod call;
mod case;
mod checkpoints;
mod expected;
mod global_scales;
mod huge;
mod interleave;
mod non_finite;
mod norm_range;
mod ragged;
mod random;
mod refusals;
mod row_counts;
mod sequences;
mod shapes;
mod untyped;
mod values;
mod vectors;

pub use case::{Case, PerTensorScale, Scope};
pub use expected::Expected;

use warpweld::{Format, ScaleLayout};

use crate::harness::Test;

pub const FORMATS: [Format; 9] = [
    Format::Int8,
    Format::Int8PerToken,
    Format::Fp8,
    Format::Fp8PerToken,
    Format::Fp8PerGroup,
    Format::Fp8PerBlock,
    Format::Nvfp4,
    Format::Mxfp4,
    Format::Mxfp8,
];
/// The layouts that hold scales of one byte.
const BYTE_LAYOUTS: [ScaleLayout; 4] =
    [ScaleLayout::Linear, ScaleLayout::Tiles128x4, ScaleLayout::Tiles8x4, ScaleLayout::Packed];
/// The layouts that hold `f32` scales.
const FLOAT_LAYOUTS: [ScaleLayout; 3] =
    [ScaleLayout::Linear, ScaleLayout::ColumnMajor, ScaleLayout::ColumnMajorUnpadded];

pub fn tests() -> Vec<Test> {
    [
        values::tests(),
        non_finite::tests(),
        norm_range::tests(),
        shapes::tests(),
        ragged::tests(),
        global_scales::tests(),
        random::tests(),
        interleave::tests(),
        sequences::tests(),
        refusals::tests(),
        untyped::tests(),
        row_counts::tests(),
        vectors::tests(),
        checkpoints::tests(),
        huge::tests(),
    ]
    .concat()
}
