//! The description of a quantized tensor, as kernels receive it.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;

use super::grid::ScaleGrid;
use crate::batch::Divisor;
use crate::choices;
use crate::element::PACK;
use crate::matrix::Matrix;

/// Where a quantized tensor lies, and how its values are quantized.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Quantized {
    /// The quantized elements. If they are not given, nothing is encoded.
    pub codes: Matrix,
    /// The scale of the tensor, or those of its entries or rows, as `scaling` and `scale_rows` say.
    pub scale: DevPtr<u32>,
    /// The number of rows that share a global scale which is given or measured. It is [`Divisor::NONE`] if
    /// one scale serves the tensor.
    pub scale_rows: Divisor,
    /// 1 if the scales that [`Scaling::PER_TOKEN`] writes are NVFP4's global scales.
    pub computes_global_scales: u32,
    /// What `scale` points to.
    pub scaling: Scaling,
    /// The type of the quantized elements.
    pub code: Code,
    /// Which elements share a scale in `grid`.
    pub blocking: Blocking,
    /// 1 if per-token FP8 scales are at least 1/229376, or if group scales are powers of two.
    pub restricts_scales: u32,
    /// What is added to the bits of an MX block's largest magnitude, so that the exponent is rounded.
    pub exponent_carry: u32,
    /// The smallest magnitude that a group's scale is computed from.
    pub eps: f32,
    /// Two `f32` that bound the values of a per-token format, or null.
    pub clamp: DevPtr<u32>,
    /// An `f32` for the sum of each row of a per-token format, or null.
    pub sums: DevPtr<u32>,
    /// The scales of the blocks or groups.
    pub grid: ScaleGrid,
}

impl Quantized {
    /// Whether one given scale serves the whole tensor.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn is_static(&self) -> bool {
        self.blocking == Blocking::NONE && self.scaling != Scaling::PER_TOKEN
    }

    /// Whether values go through the clamp, which they do for a clamp or for row sums.
    #[cfg_attr(gpu, inline(always))]
    pub fn limits(&self) -> bool {
        !self.clamp.is_null() || self.sums_rows()
    }

    /// Whether each row's sum is stored.
    #[cfg_attr(gpu, inline(always))]
    pub fn sums_rows(&self) -> bool {
        !self.sums.is_null()
    }

    /// Whether a row schedule must find each row's largest magnitude.
    #[cfg_attr(gpu, inline(always))]
    pub fn needs_amax(&self) -> bool {
        self.scaling == Scaling::PER_TOKEN || self.blocking == Blocking::MEASURE
    }

    /// The tensor as a thread sees it that stays in this row, which must exist. Its global scale is that of
    /// the row, or of the row's entry.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn for_row(&self, row: u32) -> Self {
        let scale = self.scale.at(self.scale_rows.split(row).0);
        Self { scale, scale_rows: Divisor::NONE, ..*self }
    }

    /// The same tensor with constants in place of the options that an all-reduce lacks, so that the compiler
    /// drops their code.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn for_all_reduce(&self) -> Self {
        let (clamp, sums, scale_rows) = (DevPtr::NULL, DevPtr::NULL, Divisor::NONE);
        Self { clamp, sums, scale_rows, computes_global_scales: 0, ..*self }
    }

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

    /// A sink that only raises each global scale to the largest finite magnitude of its rows.
    #[inline]
    pub(crate) fn measuring(&self) -> Self {
        // Under this code, the largest magnitude skips NaN.
        let (code, blocking) = (Code::E4M3, Blocking::MEASURE);
        Self { scale: self.scale, scale_rows: self.scale_rows, code, blocking, ..Self::zeroed() }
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
        /// The encode scale, which values are multiplied by.
        ENCODE = 1,
        /// The decode scale, which codes are multiplied by.
        DECODE = 2,
        /// One scale for each row, which a quantizer writes. It is a decode scale, except in NVFP4.
        PER_TOKEN = 3,
    }
}

choices! {
    /// Which elements share a scale in [`Quantized::grid`].
    Blocking {
        /// There are no such scales.
        NONE = 0,
        /// 16 elements of a row share an E4M3 scale.
        NVFP4 = 1,
        /// 32 elements of a row share a power of two.
        MX = 2,
        /// 128 elements of a row share a scale.
        GROUP = 3,
        /// A block of 128 x 128 elements shares a scale.
        SQUARE = 4,
        /// Nothing is stored, but [`Quantized::scale`] is raised to the largest finite magnitude.
        MEASURE = 5,
    }
}

/// Whether a number with no sign is finite. This takes one comparison.
#[cfg_attr(gpu, inline(always))]
pub(super) fn is_finite(magnitude: f32) -> bool {
    magnitude <= f32::MAX
}

impl Code {
    /// The largest code, which a scale maps the largest magnitude to.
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
    /// The number of elements of a row that share a scale.
    #[cfg_attr(gpu, inline(always))]
    pub fn width(self) -> u32 {
        (PACK as u32) << self.pack_shift()
    }

    /// `1 << pack_shift` packs of a row share a scale.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn pack_shift(self) -> u32 {
        match self {
            Self::NVFP4 => 1,
            Self::MX => 2,
            _ => 4,
        }
    }

    /// Whether neighbouring lanes of a warp compute a scale together.
    #[cfg_attr(gpu, inline(always))]
    pub fn spans_lanes(self) -> bool {
        matches!(self, Self::NVFP4 | Self::MX | Self::GROUP)
    }

    /// Whether all threads of a tile compute a scale together.
    #[cfg_attr(gpu, inline(always))]
    pub fn spans_tile(self) -> bool {
        matches!(self, Self::SQUARE | Self::MEASURE)
    }
}
