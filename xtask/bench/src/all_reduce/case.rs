//! The shapes that the all-reduce is timed at.

use std::fmt;

use warpweld::bf16;

const HIDDEN: usize = 8192;
/// The ranks and the tokens of each case. Beyond these sizes, FlashInfer's grids no longer fit one
/// GPU together.
const DECODE: [(usize, usize); 8] =
    [(2, 1), (2, 8), (2, 32), (4, 1), (4, 8), (4, 16), (8, 1), (8, 8)];

#[derive(Clone, Copy)]
pub struct Case {
    /// Whether a residual, RMSNorm and static FP8 follow the sum.
    pub fused: bool,
    pub ranks: usize,
    pub tokens: usize,
    pub hidden: usize,
}

pub fn cases() -> impl Iterator<Item = Case> {
    [true, false].into_iter().flat_map(|fused| {
        let case = move |(ranks, tokens)| Case { fused, ranks, tokens, hidden: HIDDEN };
        DECODE.into_iter().map(case)
    })
}

impl Case {
    pub fn family(self) -> &'static str {
        if self.fused { "fused" } else { "all-reduce" }
    }

    /// The bytes that all ranks together must read and write of their own tensors.
    pub fn least_bytes(self) -> usize {
        let per_element =
            if self.fused { 3 * size_of::<bf16>() + 1 } else { 2 * size_of::<bf16>() };
        self.ranks * self.tokens * self.hidden * per_element
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ranks, {} x {} bf16", self.ranks, self.tokens, self.hidden)
    }
}
