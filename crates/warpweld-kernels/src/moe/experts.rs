//! The operands of the MoE finalize.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;

use super::table::{Entries, Table};

/// The routed experts' outputs, and how each token combines them. The shared expert's output is a matrix of
/// the result's shape, which a kernel takes as its input.
///
/// If all fields are zero, the result is that matrix, except that -0 becomes +0.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Experts {
    /// The first row of the routed experts' outputs.
    pub outputs: DevPtr<u8>,
    /// The distance from one of those rows to the next.
    pub row_bytes: u32,
    /// The number of those rows, which is below 2^31.
    pub rows: u32,
    /// The number of choices that each token has.
    pub top_k: u32,
    /// The token of the kernel's first row, which is not 0 in the later pieces of a large call.
    pub first_token: u32,
    /// The row of each choice, or -1. Without this table, each token has `top_k` consecutive rows.
    pub indices: Table,
    /// The weight of each choice. Without this table, it is 1.
    pub weights: Table,
    /// Each token's factor for the shared expert. Without this table, it is 1.
    pub gate: Table,
    /// The type of `indices`.
    pub index_type: Entries,
    /// The type of `weights`.
    pub weight_type: Entries,
    /// The type of `gate`.
    pub gate_type: Entries,
    /// The factor of the routed experts' sum.
    pub factor: f32,
    /// Host memory that reports an index which is out of range. The low word receives one more than the
    /// token, and the high word receives the index. It is needed only with `indices`.
    pub bad_index: DevPtr<u64>,
    /// 1 if the shared expert's factor is the sigmoid of `gate`.
    pub gate_has_logits: u32,
    /// Unused. It keeps the struct free of padding bytes.
    pub padding: u32,
}

impl Experts {
    /// The part of the work that starts `tokens` rows down and `bytes` bytes along.
    #[inline]
    pub fn shifted(self, tokens: u32, bytes: usize) -> Self {
        let outputs = self.outputs.offset(bytes as u64);
        Self { outputs, first_token: self.first_token + tokens, ..self }
    }
}
