//! A collective whose operands have been checked, and how it is cut into pieces that fit the workspace.

use bytemuck::Zeroable;
use warpweld_kernels::collective::{Outputs, needs_every_option};
use warpweld_kernels::element::PACK;
use warpweld_kernels::fused::steps::Steps;
use warpweld_kernels::fused::{Epilogue, RowParams, Shape};
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::moe::Experts;
use warpweld_kernels::quant::{Code, Padding};

use super::settings::padded_row_bytes;
use crate::comm::signature::{Operation, digest};
use crate::dtype::ElementType;
use crate::error::{Error, Result};
use crate::ops::operands;

/// What every kernel of a call knows of the whole call.
#[derive(Clone, Copy)]
pub(super) struct CallInfo {
    /// A hash of the call, which the ranks compare in every handshake.
    pub signature: u32,
    /// The bytes that a kernel fills with NaN if the call fails.
    pub outputs: Outputs,
}

impl CallInfo {
    /// Describes a call on a matrix of `shape`. `element` is any number that identifies its type.
    pub fn new(operation: Operation, element: u64, shape: [usize; 2], outputs: Outputs) -> Self {
        let signature = digest([operation as u64, element, shape[0] as u64, shape[1] as u64]);
        Self { signature, outputs }
    }

    /// Makes the ranks agree on the whole epilogue, if it has more than the residual and RMSNorm. Ranks may
    /// differ in those two wherever each computes its own rows.
    #[inline]
    pub fn sign_further_steps(&mut self, epilogue: &Epilogue) {
        if epilogue.further_steps != Steps::NONE {
            self.signature =
                digest([self.signature.into()].into_iter().chain(epilogue.signature()));
        }
    }
}

/// The operands of an all-gather.
#[derive(Clone, Copy)]
pub(super) struct Gather {
    pub rows: u32,
    pub row_bytes: usize,
    /// A matrix of the full shape, of which only this rank's rows are read. It may be `to`.
    pub from: Matrix,
    pub to: Matrix,
}

/// The operands of an all-reduce or a reduce-scatter.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub element: ElementType,
    pub columns: usize,
    /// This rank's addend, or the shared expert's output if there are `experts`.
    pub input: Matrix,
    /// The routed experts, if the addend is a MoE finalize.
    pub experts: Option<Experts>,
    /// The shape, the epilogue and the outputs.
    pub rows: RowParams,
    /// The padding of the quantizer's scales, which the call must zero.
    pub padding: Padding,
    /// The number of scales that the quantizer writes for each row.
    pub scale_columns: u32,
    /// Whether only this rank's rows of the residual are valid.
    pub sharded: bool,
}

/// How much of a message fits the workspace at once.
#[derive(Clone, Copy)]
pub(super) struct Capacity {
    pub bytes: usize,
    /// The bytes that one row takes there.
    pub row_bytes: usize,
    /// Whether this is a Lamport slot, whose size
    /// [`GroupOptions::one_shot_limit`](crate::GroupOptions::one_shot_limit) sets.
    pub is_lamport_slot: bool,
}

impl Call {
    /// A sum with no epilogue.
    pub fn plain(
        element: ElementType,
        columns: usize,
        shape: Shape,
        input: Matrix,
        output: Matrix,
    ) -> Self {
        let rows = RowParams { shape, output, ..Zeroable::zeroed() };
        let padding = Padding::zeroed();
        Self {
            element,
            columns,
            input,
            experts: None,
            rows,
            padding,
            scale_columns: 0,
            sharded: false,
        }
    }

    pub fn tokens(&self) -> u32 {
        self.rows.shape.rows
    }

    /// This rank's addend, if it lies in memory.
    pub fn addend(&self) -> Matrix {
        if self.experts.is_some() { Matrix::zeroed() } else { self.input }
    }

    /// Whether the call needs the kernels that have every option.
    pub fn is_general(&self) -> bool {
        self.experts.is_some() || needs_every_option(&self.rows)
    }

    /// The number of packs in all rows together.
    pub fn packs(&self) -> u32 {
        self.rows.shape.total_packs()
    }

    pub fn pack_bytes(&self) -> usize {
        PACK * self.element.bytes()
    }

    /// The bytes of a row in the workspace, where it is padded to whole packs.
    pub fn row_bytes(&self) -> usize {
        padded_row_bytes(self.element, self.columns)
    }

    /// The bytes of the message in the workspace.
    pub fn bytes(&self) -> usize {
        self.tokens() as usize * self.row_bytes()
    }

    /// The bytes of a row in the caller's tensors.
    pub fn exact_row_bytes(&self) -> usize {
        self.columns * self.element.bytes()
    }

    /// The bytes of a row of quantized codes.
    pub fn code_row_bytes(&self) -> usize {
        if self.rows.quantized.code == Code::E2M1 { self.columns.div_ceil(2) } else { self.columns }
    }

    /// The same call on `count` rows from `first` on. Only the piece with row 0 zeroes the padding.
    pub fn on_rows(&self, first: u32, count: u32) -> Self {
        Self {
            input: self.input.shifted(first, 0),
            experts: self.experts.map(|experts| experts.shifted(first, 0)),
            rows: self.rows.on_rows(first, count),
            padding: if first == 0 { self.padding } else { Padding::zeroed() },
            ..*self
        }
    }

    /// The same call on `count` columns of its only row, which must be one that can be split.
    fn on_columns(&self, first: usize, count: usize) -> Self {
        let shape = operands::shape(1, count, self.rows.shape.whole_packs > 0);
        let bytes = first * self.element.bytes();
        let (input, rows) = (self.input.shifted(0, bytes), self.rows.on_columns(bytes, shape));
        let experts = self.experts.map(|experts| experts.shifted(0, bytes));
        Self { columns: count, input, experts, rows, ..*self }
    }

    /// Runs the call in as few pieces as the capacity allows, or refuses it before the first piece.
    pub fn in_pieces(
        &self,
        capacity: Capacity,
        mut run: impl FnMut(&Self) -> Result<()>,
    ) -> Result<()> {
        let tokens = self.tokens();
        if tokens as usize * capacity.row_bytes <= capacity.bytes {
            return run(self);
        }
        let rows_that_fit = capacity.bytes / capacity.row_bytes;
        if rows_that_fit > 0 {
            let piece_rows = tokens.div_ceil(tokens.div_ceil(rows_that_fit as u32));
            return (0..tokens)
                .step_by(piece_rows as usize)
                .try_for_each(|first| run(&self.on_rows(first, piece_rows.min(tokens - first))));
        }
        if !self.rows.can_split_rows() {
            return Err(self.too_large(capacity, 1));
        }
        let piece_columns = capacity.bytes / self.pack_bytes() * PACK;
        for row in 0..tokens {
            for first in (0..self.columns).step_by(piece_columns) {
                let count = piece_columns.min(self.columns - first);
                run(&self.on_rows(row, 1).on_columns(first, count))?;
            }
        }
        Ok(())
    }

    /// The error for a call of which `rows` rows must fit the capacity at once, and do not.
    pub fn too_large(&self, capacity: Capacity, rows: u32) -> Error {
        let (element, bytes) = (self.element.name(), rows as usize * capacity.row_bytes);
        let mut remedy =
            format!("`GroupOptions::new::<{element}>({rows}, {})` or more", self.columns);
        if capacity.is_lamport_slot {
            remedy += &format!(", and `one_shot_limit({bytes})`");
        }
        Error::WorkspaceTooSmall { bytes, capacity: capacity.bytes, remedy }
    }
}
