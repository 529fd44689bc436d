//! Chooses the message sizes at which a plan is checked.

use std::collections::BTreeSet;

use crate::program::{Action, BufferType, CHUNK_ALIGNMENT, Program};

/// A set of sizes that together represent every message at which no pipeline has a second round.
pub(super) struct Sizes {
    /// A size at which every two shares that can overlap do overlap. It represents all larger
    /// sizes.
    pub exact: Size,
    /// The sizes at which some share of packets may be empty, and so order nothing for its reader.
    pub smaller: Vec<Size>,
}

#[derive(Clone, Copy)]
pub(super) struct Size {
    pub chunk_bytes: u64,
    /// Whether blocks acquire only from the packets at the end of a chunk, which exist at every
    /// size.
    pub is_conservative: bool,
    /// Only the ratio of chunk size to unit matters, so units are divided by the first number and
    /// multiplied by the second. With `None`, every pipeline does all its work in one round.
    pub unit_scale: Option<(u64, u64)>,
}

impl Size {
    pub fn conservative(self) -> Self {
        Self { is_conservative: true, ..self }
    }

    pub fn unit_bytes(self, unit: u64) -> u64 {
        self.unit_scale
            .map_or(u64::MAX, |(divisor, factor)| (unit / divisor).saturating_mul(factor))
    }
}

pub(super) fn of_one_round(program: &Program) -> Sizes {
    let size = |units: u64| Size {
        chunk_bytes: units * CHUNK_ALIGNMENT,
        is_conservative: false,
        unit_scale: None,
    };
    let units = resolution(&share_counts(program));
    let has_packets = program.chunks[BufferType::Packets as usize] > 0;
    let smaller = (1..units).rev().filter(|_| has_packets).map(size).collect();
    Sizes { exact: size(units), smaller }
}

/// Returns the sizes of all thread block groups, including those inside pipelines. The set always
/// contains 1.
pub(super) fn share_counts(program: &Program) -> BTreeSet<u64> {
    let steps = program.steps().flat_map(|step| match &step.action {
        Action::Pipeline(pipeline) => &pipeline.steps[..],
        _ => std::slice::from_ref(step),
    });
    steps.map(|step| step.action.extent().shares.into()).chain([1]).collect()
}

/// Returns the smallest chunk size, in units of 16 bytes, from which different boundaries of these
/// shares never round to the same offset.
fn resolution(shares: &BTreeSet<u64>) -> u64 {
    let multiples = shares.iter().flat_map(|&a| shares.iter().map(move |&b| a / gcd(a, b) * b));
    multiples.max().unwrap_or(1)
}

pub(super) fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
