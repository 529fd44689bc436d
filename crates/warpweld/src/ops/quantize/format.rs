//! The quantized formats, and the types and sizes of their codes and scales.

use warpweld_kernels::quant::{Blocking, Code};

use super::layout::ScaleLayout;
use super::shape::{MAX_COLUMNS, batched};
use crate::dtype::DType;
use crate::error::{Error, Result};

/// What the codes of a quantized tensor are, and which of them share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// `i8` codes, with one static scale. This is the only format that cannot represent NaN: a NaN becomes
    /// 0, and an infinity saturates.
    Int8,
    /// `i8` codes, with a scale for each row.
    Int8PerToken,
    /// E4M3 codes, with one static scale.
    Fp8,
    /// E4M3 codes, with a scale for each row.
    Fp8PerToken,
    /// E4M3 codes, with a scale for each 128 elements of a row.
    Fp8PerGroup,
    /// E4M3 codes, with a scale for each 128 rows by 128 columns.
    Fp8PerBlock,
    /// E2M1 codes, with an E4M3 scale for each 16 elements of a row, and a global scale.
    Nvfp4,
    /// E2M1 codes, with a UE8M0 scale for each 32 elements of a row.
    Mxfp4,
    /// E4M3 codes, with a UE8M0 scale for each 32 elements of a row.
    Mxfp8,
}

/// How an MX block's largest magnitude (amax) becomes a power of two. The rule does not affect dequantizing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleRule {
    /// The smallest scale that clips nothing, as in TensorRT-LLM, FlashInfer and ModelOpt.
    #[default]
    Up,
    /// The exponent of the amax, rounded down. This is the OCP rule, and torchao's default.
    Floor,
    /// The exponent of the amax after rounding it to the codes' precision, as in torchao's `EVEN`.
    Even,
    /// The exponent of the amax after rounding it up to a power of two, as in torchao's `CEIL`.
    Ceil,
}

impl Format {
    /// The rows and columns that share a scale. Only formats that have such blocks have a [`ScaleLayout`].
    pub fn block(self) -> Option<[usize; 2]> {
        let (_, blocking) = self.encoding();
        let width = blocking.width() as usize;
        (blocking != Blocking::NONE)
            .then_some([if blocking.spans_tile() { width } else { 1 }, width])
    }

    /// The shape of the codes for values of this shape. FP4 halves the last axis, rounding up.
    pub fn codes_shape<const N: usize>(self, mut shape: [usize; N]) -> Result<[usize; N]> {
        self.pack_columns(&mut shape);
        Ok(shape)
    }

    /// The shape of these values with each row padded to whole blocks.
    ///
    /// Codes may have the [`codes_shape`](Self::codes_shape) of this shape, or of one with more whole blocks
    /// in a row. The scales then have that shape's [`scales_len`](Self::scales_len). A quantizer writes 0
    /// to the padding of both.
    ///
    /// ```
    /// # use warpweld::Format;
    /// assert_eq!(Format::Nvfp4.codes_shape([3, 232])?, [3, 116]);
    /// assert_eq!(Format::Nvfp4.codes_shape(Format::Nvfp4.padded_shape([3, 232])?)?, [3, 120]);
    /// # Ok::<(), warpweld::Error>(())
    /// ```
    pub fn padded_shape<const N: usize>(self, mut shape: [usize; N]) -> Result<[usize; N]> {
        self.pad_columns(&mut shape).map(|()| shape)
    }

    /// The type of the codes.
    pub fn codes_dtype(self) -> DType {
        match self {
            Self::Int8 | Self::Int8PerToken => DType::I8,
            Self::Nvfp4 | Self::Mxfp4 => DType::E2m1x2,
            Self::Fp8 | Self::Fp8PerToken | Self::Fp8PerGroup | Self::Fp8PerBlock | Self::Mxfp8 => {
                DType::E4m3
            }
        }
    }

    /// The type of the scales in this layout. FP8 groups and blocks in the linear layout may also have
    /// scales of [`DType::E8m0`].
    pub fn scales_dtype(self, layout: ScaleLayout) -> DType {
        match self {
            Self::Nvfp4 => DType::E4m3,
            Self::Mxfp4 | Self::Mxfp8 => DType::E8m0,
            Self::Fp8PerGroup | Self::Fp8PerBlock if layout.packs_words() => DType::E8m0,
            _ => DType::F32,
        }
    }

    /// The number of scales for values of this shape, with the layout's padding. NVFP4's global scale is
    /// not counted.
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
        scales_len(self, layout, &shape)
    }

    /// Turns the shape of the values into the shape of the codes.
    fn pack_columns(self, shape: &mut [usize]) {
        if let Some(columns) = shape.last_mut() {
            *columns = columns.div_ceil(self.codes_per_byte());
        }
    }

    /// Pads the rows of a shape to whole blocks.
    fn pad_columns(self, shape: &mut [usize]) -> Result<()> {
        if let (Some(columns), Some([_, width])) = (shape.last_mut(), self.block()) {
            let too_long = || Error::long_rows(*columns, MAX_COLUMNS);
            *columns = columns.checked_next_multiple_of(width).ok_or_else(too_long)?;
        }
        Ok(())
    }

    /// The numbers of entries, rows and columns of a tensor's scales. A per-token format has one column.
    pub(super) fn scales_extent(self, [entries, rows, columns]: [usize; 3]) -> [usize; 3] {
        match self.block() {
            Some([height, width]) => [entries, rows.div_ceil(height), columns.div_ceil(width)],
            None => [entries, rows, 1],
        }
    }

    /// The format as a kernel sees it.
    pub(super) fn encoding(self) -> (Code, Blocking) {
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
        if self.encoding().0 == Code::E2M1 { 2 } else { 1 }
    }

    /// Whether the caller gives one scale for the tensor, so that the quantizer computes none.
    pub fn is_static(self) -> bool {
        matches!(self, Self::Int8 | Self::Fp8)
    }

    /// Whether each row has one scale.
    pub fn is_per_token(self) -> bool {
        matches!(self, Self::Int8PerToken | Self::Fp8PerToken)
    }

    /// Whether this is FP8 in groups or blocks.
    pub fn is_grouped(self) -> bool {
        matches!(self, Self::Fp8PerGroup | Self::Fp8PerBlock)
    }

    /// Whether this is an OCP microscaling (MX) format.
    pub fn is_mx(self) -> bool {
        matches!(self, Self::Mxfp4 | Self::Mxfp8)
    }

    /// Refuses a layout that cannot hold this format's scales. FP8 groups and blocks take any layout,
    /// because their scales can have either size.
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
}

/// [`Format::codes_shape`], for a shape whose number of axes is known only at run time.
pub fn codes_shape(format: Format, shape: &[usize]) -> Result<Vec<usize>> {
    let mut shape = shape.to_vec();
    format.pack_columns(&mut shape);
    Ok(shape)
}

/// [`Format::padded_shape`], for a shape whose number of axes is known only at run time.
pub fn padded_shape(format: Format, shape: &[usize]) -> Result<Vec<usize>> {
    let mut shape = shape.to_vec();
    format.pad_columns(&mut shape).map(|()| shape)
}

/// [`Format::scales_len`], for a shape whose number of axes is known only at run time.
pub fn scales_len(format: Format, layout: ScaleLayout, shape: &[usize]) -> Result<usize> {
    format.check_layout(layout)?;
    if format.is_static() { Ok(1) } else { layout.stored_len(format.scales_extent(batched(shape))) }
}

impl ScaleRule {
    /// The number that a kernel adds to the bits of an amax. The sum carries into the exponent exactly
    /// when this rule rounds the scale up.
    pub(super) fn exponent_carry(self, code: Code) -> u32 {
        let above = |fraction: f32| fraction.next_up();
        let first_rounded_up: f32 = match (self, code == Code::E2M1) {
            (Self::Up, true) => above(1.5),
            (Self::Up, false) => above(1.75),
            (Self::Floor, _) => 2.0,
            (Self::Even, true) => 1.75,
            (Self::Even, false) => 1.9375,
            (Self::Ceil, _) => above(1.0),
        };
        2f32.to_bits() - first_rounded_up.to_bits()
    }
}
