//! The ways to do an all-reduce, and the table that picks one.

/// How ranks exchange their addends. Every choice gives the same bits, unless the group has opted
/// into [`load_reduce`](crate::GroupOptions::load_reduce).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// That of the group's first [`AlgorithmRule`] that covers the message, or else [`Self::TwoShot`].
    #[default]
    Auto,
    /// Each rank pushes its addend to every other, and sums all rows. One exchange: for decode.
    LamportOneShot,
    /// Each rank sums a share of the message, and pushes the sums. Two exchanges, and few bytes.
    LamportTwoShot,
    /// After a barrier, each rank sums all rows.
    OneShot,
    /// Between barriers, each rank sums a shard and stores the result on every rank: for prefill.
    TwoShot,
    /// The same, but each rank fetches the others' sums. Only for a plain sum, and only peer to peer.
    TwoShotPull,
}

/// A row of the table that [`Algorithm::Auto`] follows. See
/// [`GroupOptions::rules`](crate::GroupOptions::rules).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AlgorithmRule {
    pub(crate) algorithm: Algorithm,
    /// For an ordinary input, and for one in a symmetric buffer.
    pub(crate) up_to: [usize; 2],
    pub(crate) max_blocks: u32,
}

impl AlgorithmRule {
    /// Uses `algorithm` for messages of up to this many bytes.
    pub fn new(algorithm: Algorithm, up_to_bytes: usize) -> Self {
        Self { algorithm, up_to: [up_to_bytes; 2], max_blocks: u32::MAX }
    }

    /// Gives another limit for an input that lies in a symmetric buffer.
    #[must_use]
    pub fn symmetric_up_to(mut self, bytes: usize) -> Self {
        self.up_to[1] = bytes;
        self
    }

    /// Caps the blocks of each kernel further than the group does.
    #[must_use]
    pub fn max_blocks(self, blocks: usize) -> Self {
        Self { max_blocks: blocks.try_into().unwrap_or(u32::MAX), ..self }
    }

    /// The table in `docs/collectives.md`.
    pub(crate) fn defaults(world: usize, load_reduces: bool) -> Vec<Self> {
        const MIB: usize = 1 << 20;
        if world <= 2 {
            // A two-shot would send just as many bytes.
            return vec![Self::new(Algorithm::LamportOneShot, 2 * MIB).symmetric_up_to(MIB)];
        }
        // The switch halves the bytes of the two-shot with barriers.
        let two_shot = if load_reduces { MIB / 2 } else { MIB };
        vec![
            Self::new(Algorithm::LamportOneShot, MIB / world),
            Self::new(Algorithm::LamportTwoShot, two_shot).symmetric_up_to(2 * two_shot / world),
        ]
    }
}
