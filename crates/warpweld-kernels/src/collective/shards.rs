//! Splits a tensor into a shard of consecutive units for each rank. A unit may be a row, a pack, a 16-byte
//! line or a word.

use bytemuck::{Pod, Zeroable};

use crate::choices;

choices! {
    /// Where a rank's slice starts in a matrix.
    Placement {
        /// At its place in the whole tensor.
        WHOLE = 0,
        /// Straight after the slice of the previous rank.
        PACKED = 1,
        /// At 0, because the slice has a matrix to itself.
        ALONE = 2,
    }
}

/// One slice of each rank's shard. At first the slice is the whole shard.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Shards {
    /// This many ranks, from the first, have the longer shards.
    longer: u32,
    /// The lengths of the longer and the shorter shards.
    shards: [u32; 2],
    /// The number of units of each shard that come before its slice.
    skipped: u32,
    /// The lengths of the slices of the longer and the shorter shards.
    lengths: [u32; 2],
}

impl Shards {
    /// Splits units evenly among the ranks. The first ranks get one more, if some are left over.
    pub fn split(units: u32, world: u32) -> Self {
        let shards = [units.div_ceil(world), units / world];
        Self { longer: units % world, shards, skipped: 0, lengths: shards }
    }

    /// Gives every rank all the units.
    pub fn all(units: u32) -> Self {
        Self { lengths: [units; 2], ..Self::zeroed() }
    }

    /// The same shards, counted in units that are `factor` times smaller.
    pub fn times(self, factor: u32) -> Self {
        Self {
            longer: self.longer,
            shards: self.shards.map(|length| length * factor),
            skipped: self.skipped * factor,
            lengths: self.lengths.map(|length| length * factor),
        }
    }

    /// Cuts the shards into successive slices of at most `most` units.
    pub fn slices(self, most: u32) -> impl Iterator<Item = Self> {
        (0..self.longest()).step_by(most.max(1) as usize).map(move |skipped| {
            let lengths = self.shards.map(|shard| shard.saturating_sub(skipped).min(most));
            Self { skipped, lengths, ..self }
        })
    }

    /// The number of units in the longest slice.
    #[cfg_attr(gpu, inline(always))]
    pub fn longest(&self) -> u32 {
        self.lengths[0]
    }

    /// The number of units in a rank's slice.
    #[cfg_attr(gpu, inline(always))]
    pub fn len(&self, rank: u32) -> u32 {
        let [long, short] = self.lengths;
        if rank < self.longer { long } else { short }
    }

    /// The first unit of a rank's slice.
    #[cfg_attr(gpu, inline(always))]
    pub fn start(&self, rank: u32, placement: Placement) -> u32 {
        let longer = rank.min(self.longer);
        let before = |[long, short]: [u32; 2]| longer * long + (rank - longer) * short;
        match placement {
            Placement::WHOLE => before(self.shards) + self.skipped,
            Placement::PACKED => before(self.lengths),
            _ => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_cover_every_unit_once_and_pack_without_gaps() {
        for (units, world, most) in (0..4000u32).map(|n| (n % 97, 1 + n % 13, 1 + n % 11)) {
            let mut visits = [0; 3 * 97];
            for slice in Shards::split(units, world).times(3).slices(most) {
                for rank in 0..world {
                    let (start, len) = (slice.start(rank, Placement::WHOLE), slice.len(rank));
                    (start..start + len).for_each(|unit| visits[unit as usize] += 1);
                    let packed = [rank, rank + 1].map(|rank| slice.start(rank, Placement::PACKED));
                    assert!(len <= most.min(slice.longest()) && packed[1] - packed[0] == len);
                }
            }
            let (inside, outside) = visits.split_at(3 * units as usize);
            assert!(inside.iter().all(|&n| n == 1) && outside.iter().all(|&n| n == 0));
        }
    }
}
