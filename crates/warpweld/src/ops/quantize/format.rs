//! The quantized formats, and the sizes of their parts.

use warpweld_kernels::quant::{Blocking, Code};

use super::ScaleLayout;
use crate::ops::check::product;
use crate::{Error, Result};

/// What the codes of a quantized tensor are, and which of them share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// `i8`, with one given scale. It alone cannot say NaN: that becomes 0, and an infinity saturates.
    Int8,
    /// `i8`, with a scale for each row.
    Int8PerToken,
    /// E4M3, with one given scale.
    Fp8,
    /// E4M3, with a scale for each row.
    Fp8PerToken,
    /// E4M3, with a scale for each 128 elements of a row.
    Fp8PerGroup,
    /// E4M3, with a scale for each 128 rows by 128 columns.
    Fp8PerBlock,
    /// E2M1, with an E4M3 scale for each 16 elements of a row, and a global scale.
    Nvfp4,
    /// E2M1, with a power of two for each 32 elements of a row.
    Mxfp4,
    /// E4M3, with a power of two for each 32 elements of a row.
    Mxfp8,
}

/// How an MX block's largest magnitude becomes a power of two. All rules decode alike.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleRule {
    /// The least scale that clips nothing, as in TensorRT-LLM, FlashInfer and ModelOpt.
    #[default]
    Up,
    /// The magnitude's own exponent: the OCP rule, and torchao's default.
    Floor,
    /// Its exponent once it is rounded to the codes' precision: torchao's `EVEN`.
    Even,
    /// Its exponent once it is rounded up to a power of two: torchao's `CEIL`.
    Ceil,
}

impl Format {
    /// The rows and columns that share a scale, for the formats that have a [`ScaleLayout`].
    pub fn block(self) -> Option<[usize; 2]> {
        let (_, blocking) = self.parts();
        let width = blocking.width() as usize;
        (blocking != Blocking::NONE)
            .then_some([if blocking.spans_tile() { width } else { 1 }, width])
    }

    /// The shape of the codes of a tensor. FP4 halves the last axis.
    pub fn codes_shape<const N: usize>(self, mut shape: [usize; N]) -> Result<[usize; N]> {
        self.check_columns("shape", split(&shape)[2])?;
        if let Some(columns) = shape.last_mut() {
            *columns /= self.codes_per_byte();
        }
        Ok(shape)
    }

    /// How many scales a tensor has, with the layout's padding. NVFP4's global scale is not counted.
    ///
    /// ```
    /// # use warpweld::{Format, ScaleLayout};
    /// assert_eq!(Format::Nvfp4.scales_len(ScaleLayout::Linear, [3, 96])?, 3 * 6);
    /// assert_eq!(Format::Nvfp4.scales_len(ScaleLayout::Tiles128x4, [3, 96])?, 128 * 8);
    /// # Ok::<(), warpweld::Error>(())
    /// ```
    pub fn scales_len<const N: usize>(
        self,
        layout: ScaleLayout,
        shape: [usize; N],
    ) -> Result<usize> {
        let extent @ [.., columns] = split(&shape);
        self.check_columns("shape", columns)?;
        self.check_layout(layout)?;
        if self.is_static() { Ok(1) } else { layout.stored_len(self.scales_extent(extent)) }
    }

    /// The entries, rows and columns of a tensor's scales. Per token, there is one column.
    pub(super) fn scales_extent(self, [entries, rows, columns]: [usize; 3]) -> [usize; 3] {
        match self.block() {
            Some([height, width]) => [entries, rows.div_ceil(height), columns.div_ceil(width)],
            None => [entries, rows, 1],
        }
    }

    pub(super) fn parts(self) -> (Code, Blocking) {
        match self {
            Self::Int8 | Self::Int8PerToken => (Code::INT8, Blocking::NONE),
            Self::Fp8 | Self::Fp8PerToken => (Code::E4M3, Blocking::NONE),
            Self::Fp8PerGroup => (Code::E4M3, Blocking::GROUP),
            Self::Fp8PerBlock => (Code::E4M3, Blocking::SQUARE),
            Self::Nvfp4 => (Code::E2M1, Blocking::NVFP4),
            Self::Mxfp4 => (Code::E2M1, Blocking::MX),
            Self::Mxfp8 => (Code::E4M3, Blocking::MX),
        }
    }

    pub(super) fn codes_per_byte(self) -> usize {
        if self.parts().0 == Code::E2M1 { 2 } else { 1 }
    }

    pub(super) fn is_static(self) -> bool {
        matches!(self, Self::Int8 | Self::Fp8)
    }

    pub(super) fn is_per_token(self) -> bool {
        matches!(self, Self::Int8PerToken | Self::Fp8PerToken)
    }

    pub(super) fn is_grouped(self) -> bool {
        matches!(self, Self::Fp8PerGroup | Self::Fp8PerBlock)
    }

    pub(super) fn is_mx(self) -> bool {
        matches!(self, Self::Mxfp4 | Self::Mxfp8)
    }

    /// Groups and blocks take any layout, with scales of the type that it holds.
    pub(super) fn check_layout(self, layout: ScaleLayout) -> Result<()> {
        let problem = match self.block() {
            _ if layout == ScaleLayout::Linear || self.is_grouped() => return Ok(()),
            Some(_) if layout.packs_words() => return Ok(()),
            Some(_) => format!(
                "is {layout:?}, which holds scales of 4 bytes, but those of {self:?} have 1"
            ),
            None => format!("is {layout:?}, but the scales of {self:?} are always Linear"),
        };
        Err(Error::argument("layout", problem))
    }

    pub(super) fn check_columns(self, argument: &'static str, columns: usize) -> Result<()> {
        match self.block() {
            Some([_, width]) if !self.is_grouped() && !columns.is_multiple_of(width) => {
                let padded = columns.div_ceil(width).saturating_mul(width);
                let problem = format!(
                    "has rows of {columns} elements, but {self:?} needs a multiple of {width}; pad \
                     them to {padded}"
                );
                Err(Error::argument(argument, problem))
            }
            _ => Ok(()),
        }
    }
}

impl ScaleRule {
    /// What carries into an `f32`'s exponent from exactly the fractions that this rule rounds up.
    pub(super) fn exponent_carry(self, code: Code) -> u32 {
        let above = |fraction: f32| fraction.next_up();
        let least_raised: f32 = match (self, code == Code::E2M1) {
            (Self::Up, true) => above(1.5),
            (Self::Up, false) => above(1.75),
            (Self::Floor, _) => 2.0,
            (Self::Even, true) => 1.75,
            (Self::Even, false) => 1.9375,
            (Self::Ceil, _) => above(1.0),
        };
        2f32.to_bits() - least_raised.to_bits()
    }
}

/// A tensor as a batch of matrices: entries, rows and columns.
pub(super) fn split(shape: &[usize]) -> [usize; 3] {
    match *shape {
        [] => [1, 1, 1],
        [columns] => [1, 1, columns],
        [ref entries @ .., rows, columns] => [product(entries), rows, columns],
    }
}
