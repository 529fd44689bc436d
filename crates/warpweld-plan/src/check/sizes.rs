//! The message sizes at which a plan is followed.

use std::collections::BTreeSet;

use crate::program::{Action, Area, GRANULE, Program};

/// Sizes that together stand for every message at which no pipeline has a second round.
pub(super) struct Sizes {
    /// At which every two shares that can overlap do. It stands for all larger sizes.
    pub exact: Size,
    /// At which some share of packets may be empty, and so tell its reader nothing.
    pub smaller: Vec<Size>,
}

#[derive(Clone, Copy)]
pub(super) struct Size {
    pub chunk_bytes: u64,
    /// Whether blocks learn only from the packets that end a chunk, which are there at every size.
    pub is_cautious: bool,
    /// Only the ratio of chunk to unit matters, so units are divided by one number and multiplied by
    /// the other. With `None`, every pipeline does all its work in one round.
    pub unit_scale: Option<(u64, u64)>,
}

impl Size {
    pub fn cautious(self) -> Self {
        Self { is_cautious: true, ..self }
    }

    pub fn unit_bytes(self, unit: u64) -> u64 {
        self.unit_scale
            .map_or(u64::MAX, |(divisor, factor)| (unit / divisor).saturating_mul(factor))
    }
}

pub(super) fn of_one_round(program: &Program) -> Sizes {
    let size = |granules: u64| Size {
        chunk_bytes: granules * GRANULE,
        is_cautious: false,
        unit_scale: None,
    };
    let granules = resolution(&share_counts(program));
    let has_packets = program.chunks[Area::Packets as usize] > 0;
    let smaller = (1..granules).rev().filter(|_| has_packets).map(size).collect();
    Sizes { exact: size(granules), smaller }
}

/// The numbers of blocks that share a step, inside pipelines too. It includes 1.
pub(super) fn share_counts(program: &Program) -> BTreeSet<u64> {
    let steps = program.steps().flat_map(|step| match &step.action {
        Action::Pipeline(pipeline) => &pipeline.steps[..],
        _ => std::slice::from_ref(step),
    });
    steps.map(|step| step.action.extent().shares.into()).chain([1]).collect()
}

/// Granules in a chunk from which on no two different edges of these shares round to the same one.
fn resolution(shares: &BTreeSet<u64>) -> u64 {
    let multiples = shares.iter().flat_map(|&a| shares.iter().map(move |&b| a / gcd(a, b) * b));
    multiples.max().unwrap_or(1)
}

pub(super) fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
