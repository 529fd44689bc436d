//! A norm on one GPU, described without any memory.

use warpweld::{Format, ScaleLayout};

use crate::harness::image::Packing;

/// The steps that a call has beside its residual.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Steps {
    None,
    Rms,
    /// RMSNorm with a weight bias of 1.
    Gemma,
    /// LayerNorm with `beta`.
    Layer,
    /// RMSNorm after a sandwich norm. With no residual, it takes the kernels for any call.
    Sandwich,
}

/// Where `y` goes as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Output {
    None,
    InPlace,
    /// To a tensor with these strides for its entries and its rows.
    Strided([usize; 2]),
}

#[derive(Clone, Debug)]
pub struct Case {
    /// The numbers of entries, rows and columns.
    pub shape: [usize; 3],
    /// The input's strides for its entries and its rows.
    pub strides: [usize; 2],
    pub steps: Steps,
    /// Whether a residual is added, and updated in place.
    pub residual: bool,
    pub output: Output,
    pub format: Option<Format>,
    pub counts: Option<Vec<i32>>,
    pub packing: Packing,
    pub seed: u64,
}

impl Case {
    /// A call on contiguous tensors, which stores `y` as it is only if it has no format.
    pub fn new(
        steps: Steps,
        format: Option<Format>,
        shape @ [_, rows, columns]: [usize; 3],
    ) -> Self {
        let strides = [rows * columns, columns];
        let output = if format.is_some() { Output::None } else { Output::Strided(strides) };
        let (counts, packing) = (None, Packing::Guarded);
        Self { shape, strides, steps, residual: false, output, format, counts, packing, seed: 1 }
    }

    /// The layout in which matrix products take the format's scales.
    pub fn layout(&self) -> ScaleLayout {
        match self.format {
            Some(Format::Nvfp4 | Format::Mxfp8) => ScaleLayout::Tiles128x4,
            Some(Format::Fp8PerGroup) => ScaleLayout::ColumnMajor,
            _ => ScaleLayout::Linear,
        }
    }

    /// Whether an entry's row count is out of range, which makes its values NaN.
    pub fn is_bad(&self, entry: usize) -> bool {
        self.counts.as_ref().is_some_and(|counts| counts[entry] as usize > self.shape[1])
    }

    /// The number of rows that the call writes in an entry.
    pub fn written_rows(&self, entry: usize) -> usize {
        self.counts
            .as_ref()
            .map_or(self.shape[1], |counts| self.shape[1].min(counts[entry] as usize))
    }
}
