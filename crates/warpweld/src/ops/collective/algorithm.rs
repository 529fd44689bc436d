//! The algorithms of the all-reduce, and the rules by which `Auto` picks one.

/// How ranks exchange their addends. Every choice gives the same bits, unless the group has opted
/// into [`load_reduce`](crate::GroupOptions::load_reduce).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Follows the first [`AlgorithmRule`] of the group that covers the message. If none does, it is
    /// [`Self::TwoShot`].
    #[default]
    Auto,
    /// Each rank pushes its addend to every peer, and sums all rows. It takes one exchange, and suits
    /// decode.
    LamportOneShot,
    /// Each rank sums a share of the message, and pushes the sums. It takes two exchanges, but sends
    /// fewer bytes.
    LamportTwoShot,
    /// After a barrier, each rank sums all rows.
    OneShot,
    /// Between barriers, each rank sums a shard and stores the result on every rank. It suits
    /// prefill.
    TwoShot,
    /// A two-shot in which each rank loads its peers' sums. It does only the plain sum, and never uses
    /// multicast.
    TwoShotPull,
}

/// A row of the table that [`Algorithm::Auto`] follows. See
/// [`GroupOptions::rules`](crate::GroupOptions::rules).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AlgorithmRule {
    pub(super) algorithm: Algorithm,
    /// The largest message in bytes: first in unregistered memory, and then in a symmetric buffer.
    pub(super) up_to: [usize; 2],
    pub(super) max_blocks: u32,
}

impl AlgorithmRule {
    /// Uses `algorithm` for messages of up to this many bytes.
    pub fn new(algorithm: Algorithm, up_to_bytes: usize) -> Self {
        Self { algorithm, up_to: [up_to_bytes; 2], max_blocks: u32::MAX }
    }

    /// Sets another limit for an input that lies in a symmetric buffer.
    #[must_use]
    pub fn symmetric_up_to(mut self, bytes: usize) -> Self {
        self.up_to[1] = bytes;
        self
    }

    /// Limits the CTAs of each kernel further than the group does.
    #[must_use]
    pub fn max_blocks(self, blocks: usize) -> Self {
        Self { max_blocks: blocks.try_into().unwrap_or(u32::MAX), ..self }
    }

    /// The default table, which `docs/collectives.md` shows.
    pub(super) fn defaults(world: usize, load_reduces: bool) -> Vec<Self> {
        const MIB: usize = 1 << 20;
        if world <= 2 {
            // A two-shot would send just as many bytes.
            return vec![Self::new(Algorithm::LamportOneShot, 2 * MIB).symmetric_up_to(MIB)];
        }
        // Sums in the switch halve the bytes of the two-shot with barriers, so that one wins sooner.
        let two_shot = if load_reduces { MIB / 2 } else { MIB };
        vec![
            Self::new(Algorithm::LamportOneShot, MIB / world),
            Self::new(Algorithm::LamportTwoShot, two_shot).symmetric_up_to(2 * two_shot / world),
        ]
    }
}
