//! The gated norm's parameters.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;

use crate::batch::Divisor;
use crate::matrix::Matrix;
use crate::mixer::floats::FloatType;

/// A matrix of `[tokens, channels]` whose groups of channels may lie any distance apart.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Grouped {
    /// The first element, or null for an argument that was not given, and the stride between tokens.
    pub rows: Matrix,
    /// The bytes, modulo 2^64, from the end of a group to the start of the next. It is 0 for a null matrix.
    pub gap: u64,
}

impl Grouped {
    /// The matrix in which the channels of `group` have their usual columns.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn for_group(&self, group: u32) -> Matrix {
        Matrix { base: self.rows.base.offset(self.gap.wrapping_mul(group.into())), ..self.rows }
    }
}

/// The parameters of every gated norm.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct GatedNormParams {
    /// The input.
    pub input: Grouped,
    /// The gate `z`.
    pub gate: Grouped,
    /// The weights, or null if the call only sums. Groups that share their weights have a negative gap.
    pub weight: Grouped,
    /// The output, or null.
    pub output: Grouped,
    /// The vector that receives each group's sum of squares, or null.
    pub sums_out: DevPtr<u32>,
    /// The sums of squares to use in place of the groups' own, or null.
    pub sums_in: DevPtr<u32>,
    /// The number of groups in a row.
    pub groups: Divisor,
    /// The number of threads in a team, which is [`team_threads`](super::team_threads) of `packs`.
    pub team_threads: Divisor,
    /// The number of teams in a CTA.
    pub teams: u32,
    /// The number of rows.
    pub tokens: u32,
    /// The number of packs in a group.
    pub packs: u32,
    /// Nonzero if packs can be moved with vector accesses.
    pub aligned: u32,
    /// Nonzero to gate after the norm.
    pub gates_last: u32,
    /// The type of the weights.
    pub weight_type: FloatType,
    /// The number of squares in a sum, over all ranks that share the group.
    pub squares: f32,
    /// The number that is added to the mean square.
    pub eps: f32,
}
