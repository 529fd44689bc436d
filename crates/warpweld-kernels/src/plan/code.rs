//! The form in which the host hands steps to the interpreter.
//!
//! A step is a header, a span, its sources and its destinations: a cell each. A header's words are
//! its opcode with its [`flags`], and its two counts, of 16 bits each.

use bytemuck::{Pod, Zeroable};

use crate::choices;

choices! {
    /// What a step does. Where only sources are named, it has no destinations.
    Opcode {
        /// Ends the block.
        END = 0,
        /// Folds the sources into the destinations, where some of either are packets. The header's
        /// value is an [operator](super::Operator::with_identity), and an address of packets has a
        /// [mark](super::IS_PACKETS).
        PACKETS = 1,
        /// The same on plain data. It is passed over where the `SWITCH` before it has run.
        LINES = 2,
        /// Moves one source to one destination. The first word of either is 1 if it is a multicast
        /// address, and 2 in a destination that needs an alias fence after the load.
        SWITCH = 3,
        /// Adds one to each source, a counter. Its first word is the offset of the sender's own
        /// counter, plus 1 if several blocks use that.
        SIGNAL = 4,
        /// Takes one from each source, a counter whose first word is what it starts with.
        WAIT = 5,
        /// Meets at its source, a counter whose first word is how many blocks do.
        BARRIER = 6,
        /// Queues a copy from each source, or a signal if that is null, to its destination. The first
        /// word of a source is 1 for packets, and that of a destination is its rank.
        POST = 7,
        /// Waits for all that is queued. Its source only has a name.
        FLUSH = 8,
        /// Tells each source, a mailbox, where a buffer lies. Its first word is twice the rank that
        /// is told, plus 1 for the output.
        ANNOUNCE = 9,
        /// Fills a slot from each source, a mailbox. Its first word is as above, for the sender.
        LOCATE = 10,
        /// Does only what its flags ask for.
        CHECK = 11,
        /// Ends every block but the last to reach its source, a counter. That one zeroes the span of its
        /// destination.
        SWEEP = 12,
        /// Stores the time at the header's value, plus the span's value for each round.
        STAMP = 13,
        /// Goes to the page that is the header's value.
        JUMP = 14,
        /// Ends a round of as many bytes as the header's value. If the rounds cover the span's value
        /// it goes to the page in the span's second word, and else to that in its first.
        REPEAT = 15,
    }
}

impl Opcode {
    /// Its number.
    pub const fn bits(self) -> u32 {
        self.0
    }

    #[cfg_attr(gpu, inline(always))]
    pub(super) fn of(word: u32) -> Self {
        Self(word & 0xFF)
    }
}

/// What a header adds to its opcode.
pub mod flags {
    /// First waits for the kernel before, and begins the call's handshake. The step must be one that
    /// ends in a block barrier.
    pub const OPENS: u32 = 1 << 8;
    /// Ends with an alias fence.
    pub const ALIASED: u32 = 1 << 9;
    /// An `END` that the last two calls before the flag wraps pass over.
    pub const SWEEPS: u32 = 1 << 10;
    /// Its packets release and acquire.
    pub const FENCED: u32 = 1 << 11;
    /// The switch can do this step if it can store.
    pub const SWITCH_STORES: u32 = 1 << 12;
    /// The switch can do this step if it can sum.
    pub const SWITCH_SUMS: u32 = 1 << 13;
    /// A `SIGNAL` that speaks only of earlier kernels, and so has nothing to release.
    pub const RELAXED: u32 = 1 << 14;
    /// First waits for the other ranks' tags. The step must be one that ends in a block barrier.
    pub const CONFIRMS: u32 = 1 << 15;
    /// From this bit on, `PACKETS` has the number of its sources before they were
    /// [padded](crate::plan::padded_sources).
    pub const TERMS_SHIFT: u32 = 16;
}

/// A number that changes from call to call, in shared memory. Those that come in pairs are for the
/// input and for the output.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Slot(pub u32);

impl Slot {
    /// Holds 0.
    pub const ZERO: Self = Self(0);
    /// A pair: the buffer's address.
    pub const OWN: Self = Self(1);
    /// A pair: its multicast address.
    pub const MULTICAST: Self = Self(3);
    /// A pair: the address of a table, by rank, of where that rank sees the allocation.
    pub const VIEWS: Self = Self(5);
    /// A pair: the allocation's number above the buffer's offset, which has [`Self::OFFSET_BITS`].
    pub const PLACE: Self = Self(7);
    /// What the switch can do, as [`flags`].
    pub const SWITCH: Self = Self(9);
    /// Three: the operators of the sum, the least and the greatest.
    pub const OPERATORS: Self = Self(10);
    /// How many slots the host gives.
    pub const GIVEN: usize = 13;
    /// The flag of the call's packets.
    pub(super) const FLAG: Self = Self(13);
    /// The tag of the call's handshake.
    pub(super) const TAG: Self = Self(14);
    /// A pair for each rank: the address of its buffer.
    pub const PEERS: Self = Self(15);
    /// No slot. It marks a cell as a span.
    pub const SPAN: Self = Self(u32::MAX);

    /// See [`Self::PLACE`].
    pub const OFFSET_BITS: u32 = 40;
    /// What a slot takes of shared memory.
    pub const BYTES: u32 = 16;

    /// A later one.
    #[cfg_attr(gpu, inline(always))]
    pub const fn plus(self, index: u32) -> Self {
        Self(self.0 + index)
    }
}

/// A value and two words, as they lie in device memory.
///
/// On its way to shared memory the value gains what `slot` holds, `chunks` chunks, and in every
/// second call `stride`.
///
/// A span becomes two offsets instead. Of `chunks` chunks it takes this round's `stride` bytes, and
/// of those the share between two fractions of 2^63: the value, and the words.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Cell {
    /// Mostly an address.
    pub value: u64,
    /// In an operand the second is a name, which is not 0, for a failed wait to report.
    pub words: [u32; 2],
    /// See the type.
    pub slot: Slot,
    /// See the type.
    pub chunks: u32,
    /// See the type.
    pub stride: u64,
}

impl Cell {
    /// What a cell takes of shared memory.
    pub const STAGED_BYTES: u32 = 16;
}
