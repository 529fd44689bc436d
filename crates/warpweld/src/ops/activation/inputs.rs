//! Finds the shape of an activation's result, and where its inputs lie.

use bytemuck::Zeroable;
use warpweld_kernels::activation::{Inputs, Second, Source};
use warpweld_kernels::batch::Divisor;
use warpweld_kernels::element::PACK;
use warpweld_kernels::matrix::Matrix;
use warpweld_simt::global::Line;

use super::args::ActivationArgs;
use crate::device::Uses;
use crate::error::{Error, Result};
use crate::ops::norm::heads::check_heads;
use crate::ops::operands::{Access, Operands};
use crate::tensor::{MAX_AXES, TensorRef};

/// A head that no row is longer than.
const WHOLE_ROW: u32 = 1 << 31;

/// How the result's rows are made from the input's.
#[derive(Clone, Copy)]
struct Rows {
    /// The number of results from one row of the input.
    width: usize,
    /// The number of the input's rows, or heads, that are joined into one row of the result, if any are.
    heads: Option<usize>,
    /// The bytes of an input that one result takes.
    result_bytes: usize,
}

impl Rows {
    /// The source for a matrix of the input's shape, which has `gap` bytes after each of its entries.
    fn source(self, (matrix, gap): (Matrix, u64)) -> Source {
        let Some(heads) = self.heads else {
            return Source { matrix, entry_gap: gap, head_gap: 0 };
        };
        let row_bytes = matrix.row_bytes.wrapping_mul(heads as u64).wrapping_add(gap);
        let head_gap =
            matrix.row_bytes.wrapping_sub(self.width.wrapping_mul(self.result_bytes) as u64);
        let head_gap = if heads > 1 { head_gap } else { 0 };
        Source { matrix: Matrix { row_bytes, ..matrix }, entry_gap: 0, head_gap }
    }
}

impl ActivationArgs<'_> {
    /// Checks the inputs. Returns them as a kernel sees them, with the checker for the result's tensors.
    pub(super) fn check_inputs<'u>(
        &self,
        uses: &'u Uses,
        second: Second,
    ) -> Result<(Inputs, Operands<'u>)> {
        let dtype = self.input.dtype();
        let mut given = Operands::new(uses, "input", self.input.shape())?;
        let rows = self.result_rows(given.columns(), second)?;
        let mut operands = self.result_operands(uses, rows)?;
        let mut check = |name, tensor: &TensorRef| {
            check_heads(&mut given, name, tensor, dtype, Access::Read).map(|it| rows.source(it))
        };
        let first = check("input", &self.input)?;
        let further = |elements: usize| Source {
            matrix: first.matrix.shifted(0, elements.wrapping_mul(dtype.bytes())),
            ..first
        };
        let second = match (&self.up, second) {
            (Some(up), _) => check("up", up)?,
            (None, Second::UP) => further(rows.width),
            (None, Second::INTERLEAVED) => further(PACK),
            _ => Source {
                matrix: operands.weights("bias", self.bias.as_ref(), dtype)?,
                ..Source::zeroed()
            },
        };
        let mut head_packs = WHOLE_ROW;
        if first.head_gap | second.head_gap != 0 && !self.input.shape().contains(&0) {
            if !rows.width.is_multiple_of(PACK) {
                let problem = format!(
                    "has heads of {} with gaps between them, which can be joined only if that is a \
                     multiple of {PACK}; give the outputs an axis for the heads",
                    rows.width
                );
                return Err(Error::layout(
                    if first.head_gap != 0 { "input" } else { "up" },
                    problem,
                ));
            }
            head_packs = (rows.width / PACK).min(WHOLE_ROW as usize) as u32;
        }
        for Source { matrix, entry_gap, head_gap } in [first, second] {
            // Every step from the first address must keep its alignment.
            let steps = matrix.row_bytes | entry_gap | head_gap;
            operands.strided(matrix.base.address(), steps as usize, size_of::<Line>());
        }
        let pack_bytes = (PACK * rows.result_bytes) as u32;
        Ok((Inputs { first, second, head_packs: Divisor::new(head_packs), pack_bytes }, operands))
    }

    /// Outputs that have one axis fewer than the input ask for its last two axes to be joined.
    fn result_rows(&self, columns: usize, second: Second) -> Result<Rows> {
        let holds_both = self.activation.is_gated() && self.up.is_none();
        if holds_both && !columns.is_multiple_of(2) {
            let problem = format!(
                "has rows of {columns} elements, but {:?} needs an even number: a gate and an up \
                 projection for each result",
                self.activation
            );
            return Err(Error::argument("input", problem));
        }
        let Some(result) = self.output.as_ref().or(self.to.as_ref().map(|to| &to.codes)) else {
            return Err(Error::argument("output", "is missing; call `output`, `quantize` or both"));
        };
        let (shape, axes) = (self.input.shape(), result.shape().len());
        Ok(Rows {
            width: if holds_both { columns / 2 } else { columns },
            heads: (axes > 0 && axes + 1 == shape.len()).then(|| shape[axes - 1]),
            result_bytes: self.input.dtype().bytes() << u32::from(second == Second::INTERLEAVED),
        })
    }

    fn result_operands<'u>(&self, uses: &'u Uses, rows: Rows) -> Result<Operands<'u>> {
        let axes = self.input.shape().len() - usize::from(rows.heads.is_some());
        let mut shape: [usize; MAX_AXES] = self.input.padded_layout().shape;
        shape[axes - 1] = rows.width.saturating_mul(rows.heads.unwrap_or(1));
        Operands::new(uses, "input", &shape[..axes])
    }
}
