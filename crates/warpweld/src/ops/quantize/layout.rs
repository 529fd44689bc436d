//! The orders in which block scales are stored.

use bytemuck::Zeroable;
use warpweld_kernels::batch::Divisor;
use warpweld_kernels::quant::{Padding, ScaleGrid};
use warpweld_simt::global::DevPtr;

use super::shape::{MAX_COUNT, batched, too_large};
use crate::error::{Error, Result};

/// Kernels handle the scales of a row in groups of four, called quads.
const QUAD: usize = 4;

/// Where the scale of row `m` and column `c` lies in a matrix of `M` by `C` scales.
///
/// `T` is `C / 4` rounded up, and `P` is `M` rounded up to a multiple of 4. Each entry of a batch is
/// padded separately, and a quantizer writes 0 to all padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleLayout {
    /// `m*C + c`, as in checkpoints.
    #[default]
    Linear,
    /// `((m/128)*T + c/4)*512 + (m%32)*16 + (m%128/32)*4 + c%4`, the swizzled layout of Blackwell's
    /// block-scaled GEMMs. Scales are bytes.
    #[doc(alias = "swizzled")]
    Tiles128x4,
    /// `((m/8)*T + c/4)*32 + (m%8)*4 + c%4`, FlashInfer's layout for few rows. Scales are bytes.
    Tiles8x4,
    /// `c*P + m`, DeepGEMM's layout on Hopper. Scales are `f32`.
    ColumnMajor,
    /// `c*M + m`. Scales are `f32`.
    ColumnMajorUnpadded,
    /// `((c/4)*P + m)*4 + c%4`, DeepGEMM's layout on Blackwell. Scales are bytes.
    Packed,
}

impl ScaleLayout {
    /// The number of elements that this layout needs for scales of this shape, whose last two axes are
    /// `M` and `C`. To start from the shape of the values, use
    /// [`Format::scales_len`](crate::Format::scales_len).
    pub fn stored_len<const N: usize>(self, shape: [usize; N]) -> Result<usize> {
        stored_len(self, &shape)
    }

    /// The numbers of rows and columns with their padding, unless they overflow.
    fn padded(self, rows: usize, columns: usize) -> Option<[usize; 2]> {
        let [row_multiple, column_multiple] = match self {
            Self::Linear | Self::ColumnMajorUnpadded => [1, 1],
            Self::Tiles128x4 => [128, QUAD],
            Self::Tiles8x4 => [8, QUAD],
            Self::ColumnMajor => [4, 1],
            Self::Packed => [4, QUAD],
        };
        Some([
            rows.checked_next_multiple_of(row_multiple)?,
            columns.checked_next_multiple_of(column_multiple)?,
        ])
    }

    /// Whether four neighbouring scales of a row are stored together in one 32-bit word.
    pub(super) fn packs_words(self) -> bool {
        matches!(self, Self::Tiles128x4 | Self::Tiles8x4 | Self::Packed)
    }
}

/// [`ScaleLayout::stored_len`], for a shape whose number of axes is known only at run time.
pub fn stored_len(layout: ScaleLayout, shape: &[usize]) -> Result<usize> {
    let [entries, rows, columns] = batched(shape);
    if shape.contains(&0) {
        return Ok(0);
    }
    let len = layout.padded(rows, columns).and_then(|[rows, columns]| {
        entries.checked_mul(rows)?.checked_mul(columns).filter(|&len| len < usize::MAX)
    });
    len.ok_or_else(|| Error::argument("shape", format!("{shape:?} is more than can be addressed")))
}

/// How the scales of one tensor lie in device memory.
#[derive(Clone, Copy)]
pub(super) struct ScaleStorage {
    pub layout: ScaleLayout,
    /// The numbers of entries, rows and columns of scales, without padding.
    pub extent: [usize; 3],
    pub scale_bytes: usize,
    /// The number of rows of data in an entry.
    pub data_rows: usize,
    /// The number of rows of data that share a row of scales.
    pub block_rows: usize,
}

impl ScaleStorage {
    /// The number of scales with their padding. Fails if the layout cannot hold scales of this size.
    pub fn len(&self) -> Result<usize> {
        let (layout, bytes) = (self.layout, self.scale_bytes);
        let needed_bytes = if layout.packs_words() { 1 } else { size_of::<f32>() };
        if layout != ScaleLayout::Linear && bytes != needed_bytes {
            let problem = format!(
                "is {layout:?}, which holds scales of {needed_bytes} bytes, but these have {bytes}"
            );
            return Err(Error::argument("layout", problem));
        }
        layout.stored_len(self.extent)
    }

    /// How a kernel addresses the scales at `address`, once [`Self::len`] has succeeded. The grid of an
    /// empty tensor is all zeros.
    pub fn grid(&self, name: &'static str, address: u64) -> Result<ScaleGrid> {
        let (layout, bytes, [entries, rows, columns]) =
            (self.layout, self.scale_bytes, self.extent);
        let Some([stored_rows, stored_columns]) =
            layout.padded(rows, columns).filter(|_| !self.extent.contains(&0))
        else {
            return Ok(ScaleGrid::zeroed());
        };
        if layout.packs_words() && !address.is_multiple_of(QUAD as u64) {
            let problem =
                format!("starts at {address:#x}, but {layout:?} needs a multiple of {QUAD}");
            return Err(Error::layout(name, problem));
        }
        let quads = entries * stored_rows * columns.div_ceil(QUAD);
        if quads > MAX_COUNT || self.data_rows > MAX_COUNT {
            return Err(too_large(name, quads.max(self.data_rows), "rows of up to four scales"));
        }
        // A band is a group of rows that are interleaved. The strides count scales.
        let (band_rows, [band_stride, row_stride, quad_stride, column_stride]) = match layout {
            ScaleLayout::Linear => (1, [columns, 0, QUAD, 1]),
            ScaleLayout::Tiles128x4 => (128, [128 * stored_columns, 16, 512, 1]),
            ScaleLayout::Tiles8x4 => (8, [8 * stored_columns, QUAD, 32, 1]),
            ScaleLayout::Packed => (1, [QUAD, 0, QUAD * stored_rows, 1]),
            _ => (1usize, [1, 0, QUAD * stored_rows, stored_rows]),
        };
        let quad_bytes = u32::try_from(quad_stride * bytes).map_err(|_| {
            let max_rows = u32::MAX as usize / (QUAD * bytes) / 4 * 4;
            Error::argument(
                name,
                format!("has {rows} rows, but {layout:?} holds at most {max_rows}"),
            )
        })?;
        Ok(ScaleGrid {
            base: DevPtr::new(address),
            entry_bytes: (stored_rows * stored_columns * bytes) as u64,
            band_bytes: (band_stride * bytes) as u64,
            band_shift: band_rows.ilog2(),
            row_bytes: row_stride as u32,
            quad_bytes,
            column_bytes: (column_stride * bytes) as u32,
            scale_bytes: bytes as u32,
            height_shift: self.block_rows.ilog2(),
            data_rows: Divisor::new(self.data_rows as u32),
            first_row: 0,
        })
    }

    /// The scales that a kernel must zero, once [`Self::grid`] has succeeded. The first `used` columns
    /// belong to values. If the call `has_row_counts`, any row may be unused.
    pub fn padding(&self, used: usize, has_row_counts: bool) -> Padding {
        let [entries, rows, columns] = self.extent;
        let [stored_rows, stored_columns] = self.layout.padded(rows, columns).unwrap_or_default();
        let first_row = if has_row_counts || stored_columns > used { 0 } else { rows };
        let (rows, row_quads) = (stored_rows.saturating_sub(first_row), columns.div_ceil(QUAD));
        if self.extent.contains(&0) {
            return Padding::zeroed();
        }
        Padding {
            first_block: u32::MAX,
            quads: (entries * rows * row_quads) as u32,
            first_row: first_row as u32,
            rows: Divisor::new(rows.max(1) as u32),
            row_quads: Divisor::new(row_quads as u32),
            columns: used as u32,
            stored_columns: stored_columns as u32,
            in_words: self.layout.packs_words().into(),
            of_rows: Zeroable::zeroed(),
        }
    }
}
