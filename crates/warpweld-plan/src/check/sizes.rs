//! The message sizes at which a plan is followed.

use super::budget::too_large;
use crate::error::Result;
use crate::program::{Action, Area, GRANULE, Program};

/// The least unit is scaled to about this many granules, in which every share has some.
const SCALED_UNIT: u64 = 1 << 22;
/// Keeps the bytes of the longest run within 64 bits.
const LARGEST_UNIT: u64 = 1 << 30;
/// Rounds at which a pipeline is followed, in quarters.
const QUARTER_ROUNDS: [u64; 5] = [2, 4, 8, 12, 17];
/// The most rounds that are followed to use up a semaphore's initial value.
const MOST_ROUNDS: u64 = 256;

pub(super) struct Sizes {
    /// At which every two shares that can overlap do. It stands for all larger sizes.
    pub exact: Size,
    /// At which some share of packets may be empty, and so tell its reader nothing.
    pub smaller: Vec<Size>,
    /// At which pipelines go round.
    pub rounds: Vec<Size>,
}

#[derive(Clone, Copy)]
pub(super) struct Size {
    pub chunk_bytes: u64,
    /// Whether blocks learn only from the packets that end a chunk, which are there at every size.
    pub is_cautious: bool,
    /// Only the ratio of chunk to unit matters, so units are divided by one and multiplied by the other.
    unit_scale: (u64, u64),
}

impl Size {
    pub fn cautious(self) -> Self {
        Self { is_cautious: true, ..self }
    }

    pub fn unit_bytes(self, unit: u64) -> u64 {
        (unit / self.unit_scale.0).saturating_mul(self.unit_scale.1).saturating_mul(GRANULE)
    }
}

pub(super) fn to_check(program: &Program) -> Result<Sizes> {
    let (mut shares, mut pipelines) = (vec![1], Vec::new());
    for step in program.ranks.iter().flat_map(|rank| &rank.blocks).flatten() {
        match &step.action {
            Action::Move(data) => shares.push(data.extent.shares.into()),
            Action::Send(transfer) => shares.push(transfer.extent.shares.into()),
            Action::Pipeline(pipeline) => {
                pipelines.push((pipeline.unit, u64::from(pipeline.chunks)))
            }
            _ => {}
        }
    }
    let divisor = pipelines.iter().fold(0, |divisor, &(unit, _)| gcd(divisor, unit)).max(1);
    let least = pipelines.iter().map(|&(unit, _)| unit / divisor).min().unwrap_or(1);
    let unit_scale = (divisor, SCALED_UNIT.div_ceil(least));
    let size = |granules: u64| Size {
        chunk_bytes: granules.max(1) * GRANULE,
        is_cautious: false,
        unit_scale,
    };

    let exact = size(resolution(shares));
    let has_packets = program.chunks[Area::Packets as usize] > 0;
    let smaller =
        (1..exact.chunk_bytes / GRANULE).rev().filter(|_| has_packets).map(size).collect();
    let mut sizes = Sizes { exact, smaller, rounds: Vec::new() };

    let credit = program.ranks.iter().flat_map(|rank| &rank.semaphores).max();
    let past_credit = credit.map_or(0, |&credit| 4 * MOST_ROUNDS.min(u64::from(credit) + 2));
    let quarters = QUARTER_ROUNDS.into_iter().chain((past_credit > 17).then_some(past_credit));
    pipelines.sort_unstable();
    pipelines.dedup();
    for (unit, chunks) in pipelines {
        let unit = size(1).unit_bytes(unit) / GRANULE;
        if unit > LARGEST_UNIT {
            return Err(too_large("the ratio between pipeline units"));
        }
        sizes.rounds.extend(quarters.clone().map(|quarters| size(unit * quarters / 4 / chunks)));
    }
    Ok(sizes)
}

/// Granules in a chunk from which on no two different edges of these shares round to the same one.
fn resolution(shares: Vec<u64>) -> u64 {
    let mut distinct = Vec::new();
    for count in shares {
        if !distinct.contains(&count) {
            distinct.push(count);
        }
    }
    let multiples = distinct.iter().flat_map(|&a| distinct.iter().map(move |&b| a / gcd(a, b) * b));
    multiples.max().unwrap_or(1)
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}
