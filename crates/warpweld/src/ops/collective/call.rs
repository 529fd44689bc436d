//! An all-reduce whose operands have been checked, and the pieces that it can be cut into.

use bytemuck::Zeroable;
use warpweld_kernels::collective::Output;
use warpweld_kernels::element::PACK;
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::quant::{Code, Padding, Scaling};
use warpweld_kernels::row::RowParams;

use super::settings::{MAX_MESSAGE_BYTES, row_bytes};
use crate::dtype::ElementType;
use crate::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub element: ElementType,
    pub columns: usize,
    pub input: Matrix,
    pub rows: RowParams,
    pub padding: Padding,
    /// The scales that it writes for each row.
    pub scale_columns: u32,
    /// Whether only this rank's rows of the residual count.
    pub sharded: bool,
}

/// How much of a message fits the workspace at once.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub bytes: usize,
    /// What a row takes of that.
    pub row_bytes: usize,
    /// Whether [`GroupOptions::one_shot_limit`](crate::GroupOptions::one_shot_limit) bounds it.
    pub in_slots: bool,
}

/// Refuses a message that kernels could not number.
pub(crate) fn check_size(argument: &'static str, rows: usize, row_bytes: usize) -> Result<()> {
    match rows.saturating_mul(row_bytes) {
        ..=MAX_MESSAGE_BYTES => Ok(()),
        bytes => {
            let problem =
                format!("has {bytes} bytes, but a message has at most {MAX_MESSAGE_BYTES}");
            Err(Error::argument(argument, problem))
        }
    }
}

/// The matrix from a place in it on.
pub(crate) fn shifted(matrix: Matrix, rows: u32, bytes: usize) -> Matrix {
    let offset = u64::from(rows) * matrix.row_bytes + bytes as u64;
    if matrix.is_given() { Matrix { base: matrix.base.offset(offset), ..matrix } } else { matrix }
}

/// A matrix in which `shard` is the rows from `first_row` on. No other row may be touched.
pub(crate) fn around(shard: Matrix, first_row: u32) -> Matrix {
    let before = u64::from(first_row).wrapping_mul(shard.row_bytes);
    Matrix { base: shard.base.offset(before.wrapping_neg()), ..shard }
}

/// A matrix as the output of a call, if it is given.
pub(crate) fn output(matrix: Matrix, rows: usize, bytes: usize) -> Output {
    let rows = if matrix.is_given() && bytes > 0 { rows as u64 } else { 0 };
    Output { matrix, rows, bytes: bytes as u64 }
}

impl Call {
    /// The sum alone.
    pub fn plain(element: ElementType, columns: usize, input: Matrix, rows: RowParams) -> Self {
        let padding = Padding::zeroed();
        Self { element, columns, input, rows, padding, scale_columns: 0, sharded: false }
    }

    pub fn tokens(&self) -> u32 {
        self.rows.shape.rows
    }

    pub fn pack_bytes(&self) -> usize {
        PACK * self.element.bytes()
    }

    /// Of a row in the workspace.
    pub fn row_bytes(&self) -> usize {
        row_bytes(self.element, self.columns)
    }

    pub fn bytes(&self) -> usize {
        self.tokens() as usize * self.row_bytes()
    }

    /// Of a row of the caller's.
    pub fn exact_row_bytes(&self) -> usize {
        self.columns * self.element.bytes()
    }

    pub fn code_row_bytes(&self) -> usize {
        if self.rows.quantized.code == Code::E2M1 { self.columns / 2 } else { self.columns }
    }

    pub fn quantizes(&self) -> bool {
        self.rows.quantized.codes.is_given()
    }

    /// Whether it stores the sum as it is, to `rows.plain`, and nothing else.
    pub fn is_plain(&self) -> bool {
        let epilogue = &self.rows.epilogue;
        !(epilogue.residual.is_given()
            || epilogue.residual_out.is_given()
            || epilogue.normalises()
            || self.quantizes())
    }

    /// The same call on some of its rows. The part that has the first row zeroes the padding.
    pub fn on_rows(mut self, first: u32, count: u32) -> Self {
        let RowParams { shape, epilogue, plain, quantized } = &mut self.rows;
        shape.rows = count;
        let (residual, residual_out) = (&mut epilogue.residual, &mut epilogue.residual_out);
        for matrix in [&mut self.input, residual, residual_out, plain, &mut quantized.codes] {
            *matrix = shifted(*matrix, first, 0);
        }
        if quantized.scaling == Scaling::PER_TOKEN {
            quantized.scale = quantized.scale.at(first);
        }
        quantized.grid.first_row += first;
        if first > 0 {
            self.padding = Padding::zeroed();
        }
        self
    }

    /// The same on part of one row, which is neither normalised nor quantized.
    fn on_columns(mut self, first: usize, count: usize) -> Self {
        let RowParams { shape, epilogue, plain, .. } = &mut self.rows;
        *shape = crate::ops::check::shape(1, count, shape.whole_packs > 0);
        for matrix in [&mut self.input, &mut epilogue.residual, &mut epilogue.residual_out, plain] {
            *matrix = shifted(*matrix, 0, first * self.element.bytes());
        }
        Self { columns: count, ..self }
    }

    /// Runs it in as few pieces as the room allows, or refuses it before the first.
    pub fn in_pieces(&self, room: Room, mut run: impl FnMut(&Self) -> Result<()>) -> Result<()> {
        let (tokens, fitting) = (self.tokens(), room.bytes / room.row_bytes);
        if tokens as usize <= fitting {
            return run(self);
        }
        if fitting > 0 {
            let each = tokens.div_ceil(tokens.div_ceil(fitting as u32));
            let mut firsts = (0..tokens).step_by(each as usize);
            return firsts
                .try_for_each(|first| run(&self.on_rows(first, each.min(tokens - first))));
        }
        if self.rows.epilogue.normalises() || self.quantizes() {
            return Err(self.too_large(room, 1));
        }
        let each = room.bytes / self.pack_bytes() * PACK;
        for row in 0..tokens {
            for first in (0..self.columns).step_by(each) {
                run(&self.on_rows(row, 1).on_columns(first, each.min(self.columns - first)))?;
            }
        }
        Ok(())
    }

    /// The error for when this many rows have to fit at once, and do not.
    pub fn too_large(&self, room: Room, rows: u32) -> Error {
        let (element, bytes) = (self.element.name(), rows as usize * room.row_bytes);
        let mut remedy =
            format!("`GroupOptions::new::<{element}>({rows}, {})` or more", self.columns);
        if room.in_slots {
            remedy += &format!(", and `one_shot_limit({bytes})`");
        }
        Error::WorkspaceTooSmall { bytes, capacity: room.bytes, remedy }
    }
}
