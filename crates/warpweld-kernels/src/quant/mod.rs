//! Quantized tensors: as the sink of any kernel, as a source, and the kernels that only convert.
//!
//! A format is a [`Code`], a [`Scaling`] and a [`Blocking`]. They are run-time values, so one body
//! gives every kernel the same bytes. A kernel gets its speed by pinning them to constants.
//!
//! No value that is not finite may become an ordinary number. E4M3 codes carry a NaN themselves. In
//! the other codes it reaches the largest magnitude, as an infinity does in all, and makes the scale NaN.

mod blocks;
mod codes;
mod grid;
pub mod kernels;
mod sink;
mod source;

pub use grid::{Padding, ScaleGrid};
pub use sink::{Factors, sum_of_values};

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;

use crate::choices;
use crate::element::PACK;
use crate::matrix::Matrix;

/// Where a quantized tensor lies, and how it is made.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Quantized {
    /// Its elements. If they are not given, nothing is encoded.
    pub codes: Matrix,
    /// See [`Scaling`].
    pub scale: DevPtr<u32>,
    /// What `scale` points to.
    pub scaling: Scaling,
    /// The type of its elements.
    pub code: Code,
    /// Which elements share a scale in `grid`.
    pub blocking: Blocking,
    /// Whether per-token FP8 scales stop at 1/229376, or group scales are powers of two.
    pub restricts_scales: u32,
    /// Added to the bits of an MX block's largest magnitude, to carry into its exponent.
    pub exponent_carry: u32,
    /// The least magnitude that a group's scale is made from.
    pub eps: f32,
    /// Two `f32` that bound the values of a per-token format, or null.
    pub clamp: DevPtr<u32>,
    /// Receives each row's sum under a per-token format, or null.
    pub sums: DevPtr<u32>,
    /// The blocks' scales.
    pub grid: ScaleGrid,
}

impl Quantized {
    /// The part of the tensor from this row on.
    #[inline]
    pub(crate) fn starting_at_row(mut self, row: u32) -> Self {
        self.codes = self.codes.shifted(row, 0);
        if self.scaling == Scaling::PER_TOKEN {
            self.scale = self.scale.at(row);
        }
        self.grid.first_row += row;
        self
    }

    /// A sink that only raises this tensor's scale to the largest finite magnitude.
    #[inline]
    pub(crate) fn measuring(&self) -> Self {
        // Under this code, the largest magnitude skips NaN.
        let (code, blocking) = (Code::E4M3, Blocking::MEASURE);
        Self { scale: self.scale, code, blocking, ..Self::zeroed() }
    }
}

choices! {
    /// The type of a quantized element.
    Code {
        /// FP8.
        E4M3 = 0,
        /// `i8`.
        INT8 = 1,
        /// FP4, two to a byte.
        E2M1 = 2,
    }
}

choices! {
    /// What [`Quantized::scale`] points to.
    Scaling {
        /// Nothing: the tensor's scale is 1.
        ONE = 0,
        /// The number that values are multiplied by.
        ENCODE = 1,
        /// Its reciprocal.
        DECODE = 2,
        /// One decode scale for each row, which a quantizer writes.
        PER_TOKEN = 3,
    }
}

choices! {
    /// Which elements share a scale in [`Quantized::grid`].
    Blocking {
        /// There are no such scales.
        NONE = 0,
        /// 16 of a row share an E4M3.
        NVFP4 = 1,
        /// 32 of a row share a power of two.
        MX = 2,
        /// 128 of a row.
        GROUP = 3,
        /// 128 of each of 128 rows.
        SQUARE = 4,
        /// Nothing is stored, but [`Quantized::scale`] is raised to the largest finite magnitude.
        MEASURE = 5,
    }
}

/// `f32::is_finite` for a number with no sign, in one comparison.
#[cfg_attr(gpu, inline(always))]
fn is_finite(magnitude: f32) -> bool {
    magnitude <= f32::MAX
}

impl Code {
    /// The largest magnitude that a scale aims for.
    #[cfg_attr(gpu, inline(always))]
    pub fn largest(self) -> f32 {
        match self {
            Self::INT8 => 127.0,
            Self::E2M1 => 6.0,
            _ => 448.0,
        }
    }
}

impl Blocking {
    /// Elements of a row that share a scale.
    #[cfg_attr(gpu, inline(always))]
    pub fn width(self) -> u32 {
        (PACK as u32) << self.pack_shift()
    }

    #[cfg_attr(gpu, inline(always))]
    fn pack_shift(self) -> u32 {
        match self {
            Self::NVFP4 => 1,
            Self::MX => 2,
            _ => 4,
        }
    }

    /// Whether neighbouring lanes find a scale together.
    #[cfg_attr(gpu, inline(always))]
    pub fn spans_lanes(self) -> bool {
        matches!(self, Self::NVFP4 | Self::MX | Self::GROUP)
    }

    /// Whether a whole tile does.
    #[cfg_attr(gpu, inline(always))]
    pub fn spans_tile(self) -> bool {
        matches!(self, Self::SQUARE | Self::MEASURE)
    }
}
