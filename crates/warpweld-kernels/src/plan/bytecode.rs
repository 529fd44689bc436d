//! The bytecode in which the host hands a plan to the interpreter.
//!
//! An instruction is a sequence of [`CodeWord`]s: a header, a span, the sources and then the
//! destinations. The header's first argument is the opcode with its [`flags`]. Its second holds the
//! numbers of sources and of destinations, in 16 bits each. The span gives the range of bytes that
//! this block moves.

use bytemuck::{Pod, Zeroable};

use crate::choices;

choices! {
    /// The operation of an instruction. One whose description names no destination has none.
    Opcode {
        /// Ends the block.
        END = 0,
        /// Reduces the sources into the destinations, where some of either hold packets. The
        /// header's value is an [operator](super::Operator::with_identity), and the address of
        /// packets has [`IS_PACKETS`](super::IS_PACKETS) set.
        MOVE_PACKETS = 1,
        /// Reduces plain sources into plain destinations. It is skipped if the `MOVE_NVLS` before
        /// it has run.
        MOVE_PLAIN = 2,
        /// Moves one source to one destination with `multimem` instructions. Bit 0 of an operand's
        /// argument marks a multicast address, and bit 1 marks a destination that needs an alias
        /// fence after the load.
        MOVE_NVLS = 3,
        /// Adds one to each source, which is a counter. Its argument is the offset of the sender's
        /// local counter, plus 1 if several blocks share that counter.
        SIGNAL = 4,
        /// Waits to take one from each source, which is a counter. Its argument is the counter's
        /// initial value.
        WAIT = 5,
        /// Waits at a barrier between blocks. The source is its counter, and the argument is the
        /// number of blocks.
        BARRIER = 6,
        /// Asks the proxy to copy each source to its destination, or to signal there if the source
        /// is null. A source's argument is 1 for packets, and a destination's argument is its rank.
        POST = 7,
        /// Waits until the proxy has completed all queued requests. The source carries only a wait
        /// id.
        FLUSH = 8,
        /// Writes the address of this rank's input or output to each source, which is a peer's
        /// mailbox. Its argument is twice the receiving rank, plus 1 for the output.
        SEND_ADDRESSES = 9,
        /// Reads a peer's address from each source, which is a local mailbox, into a variable. Its
        /// argument is twice the sending rank, plus 1 for the output.
        RECEIVE_ADDRESSES = 10,
        /// Does only what its flags ask for.
        NOP = 11,
        /// Ends every block except the last to arrive at the source, which is a counter. The last
        /// block zeroes the span of the destination.
        CLEAR_PACKETS = 12,
        /// Stores the time at the address in the header's value, plus the span's value for each
        /// round.
        TIMESTAMP = 13,
        /// Jumps to the page whose number is the header's value.
        JUMP = 14,
        /// Ends a round of a pipeline, whose unit is the header's value. If the rounds so far cover
        /// the span's value, it jumps to the page in the span's second argument. Otherwise it jumps
        /// back to the page in the first.
        REPEAT = 15,
    }
}

impl Opcode {
    /// Returns the opcode's encoding.
    pub const fn bits(self) -> u32 {
        self.0
    }

    #[cfg_attr(gpu, inline(always))]
    pub(super) fn of(word: u32) -> Self {
        Self(word & 0xFF)
    }
}

/// The bits that a header combines with its opcode.
pub mod flags {
    /// The instruction first waits for the previous kernel (PDL), and begins the call's handshake.
    /// It must be an instruction that ends in a block barrier.
    pub const BEGINS_HANDSHAKE: u32 = 1 << 8;
    /// The instruction ends with an alias fence.
    pub const ALIAS_FENCE: u32 = 1 << 9;
    /// This `END` is skipped in the last two calls before the flag wraps, which go on to clear
    /// their packets.
    pub const SKIPPED_ON_WRAP: u32 = 1 << 10;
    /// The instruction's packets have release and acquire semantics.
    pub const FENCED: u32 = 1 << 11;
    /// NVLS can perform this move if multicast stores are available.
    pub const NVLS_STORE: u32 = 1 << 12;
    /// NVLS can perform this move if it can sum the call's element type.
    pub const NVLS_REDUCE: u32 = 1 << 13;
    /// This `SIGNAL` publishes only the work of earlier kernels, and so needs no release.
    pub const RELAXED: u32 = 1 << 14;
    /// The instruction first waits for the other ranks' tags. It must be an instruction that ends
    /// in a block barrier.
    pub const AWAITS_HANDSHAKE: u32 = 1 << 15;
    /// From this bit up, `MOVE_PACKETS` holds the number of its sources before they were
    /// [padded](crate::plan::padded_sources).
    pub const TERMS_SHIFT: u32 = 16;
}

/// The index of a per-call variable in shared memory. Where variables come in pairs, the first is
/// for the input and the second for the output.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Var(pub u32);

impl Var {
    /// A variable that always holds 0.
    pub const ZERO: Self = Self(0);
    /// A pair with the buffer's local address.
    pub const LOCAL: Self = Self(1);
    /// A pair with the buffer's multicast address.
    pub const MULTICAST: Self = Self(3);
    /// A pair with the address of a table that gives, for each rank, the address at which that rank
    /// maps the buffer's allocation.
    pub const PEER_MAPPINGS: Self = Self(5);
    /// A pair with the buffer's location: its allocation's number, above its offset in the low
    /// [`Self::OFFSET_BITS`].
    pub const LOCATION: Self = Self(7);
    /// The NVLS operations that this call may use, as [`flags`].
    pub const NVLS: Self = Self(9);
    /// Three variables with the operators for the sum, the minimum and the maximum.
    pub const OPERATORS: Self = Self(10);
    /// The number of variables that the host initialises.
    pub const FROM_HOST: usize = 13;
    /// The flag of the call's packets.
    pub(super) const FLAG: Self = Self(13);
    /// The tag of the call's handshake in the low half, and the handshake's number in the high half.
    pub(super) const TAG: Self = Self(14);
    /// A pair for each rank, with the address of that rank's buffer.
    pub const PEERS: Self = Self(15);
    /// Not a variable: this value marks a code word as a span.
    pub const SPAN: Self = Self(u32::MAX);

    /// The number of bits for the offset in [`Self::LOCATION`].
    pub const OFFSET_BITS: u32 = 40;
    /// The shared memory that a variable takes.
    pub const BYTES: u32 = 16;

    /// Returns the variable `index` places after this one.
    #[cfg_attr(gpu, inline(always))]
    pub const fn plus(self, index: u32) -> Self {
        Self(self.0 + index)
    }
}

/// One word of bytecode, as it lies in device memory.
///
/// Loading a page resolves each word for the current call. The value gains the variable `var` and
/// the size of `chunks` chunks. Every second call also adds `stride`, which selects the other half
/// of a double buffer.
///
/// A span resolves to a start and an end offset instead. From a range of `chunks` chunks it takes
/// the current round's `stride` bytes. From those it takes the share between two fractions of 2^63,
/// which are held in `value` and in `args`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct CodeWord {
    /// The constant part of the value, which is usually an address.
    pub value: u64,
    /// Two arguments. In an operand, the second is the nonzero id that a failed wait reports.
    pub args: [u32; 2],
    /// The variable to add to the value.
    pub var: Var,
    /// The number of chunks to add to the value.
    pub chunks: u32,
    /// The distance between the halves of a double buffer, or a span's pipeline unit.
    pub stride: u64,
}

impl CodeWord {
    /// The shared memory that a resolved word takes.
    pub const RESOLVED_BYTES: u32 = 16;
}
