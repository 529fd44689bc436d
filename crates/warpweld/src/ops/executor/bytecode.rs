//! Encodes the interpreter's instructions, and packs them into pages.

use bytemuck::Zeroable;
use warpweld_kernels::plan::{CodeWord, IS_PACKETS, Opcode, Var, flags};
use warpweld_plan::program::Extent;

/// The usual limit on a page. A page is longer only if a single instruction is.
const PAGE_WORDS: usize = 256;
/// The length of an instruction with no operands, such as the one that ends each page.
const BARE_WORDS: usize = 2;

/// Returns a word whose value is the same in every call.
pub(super) fn constant(value: u64) -> CodeWord {
    CodeWord { value, ..CodeWord::zeroed() }
}

/// Returns the span word for a block's share. `unit` is the unit of the enclosing pipeline, if any.
pub(super) fn span(Extent { chunks, share, shares }: Extent, unit: Option<u64>) -> CodeWord {
    // The fractions are rounded up, so that the kernel's product rounds down to what a division
    // would give.
    let [value, end] =
        [share, share + 1].map(|share| (u128::from(share) << 63).div_ceil(shares.into()) as u64);
    CodeWord {
        value,
        args: bytemuck::cast(end),
        var: Var::SPAN,
        chunks,
        stride: unit.unwrap_or(u64::MAX),
    }
}

/// One instruction, before it is encoded.
pub(super) struct Instruction {
    pub opcode: Opcode,
    pub flags: u32,
    /// The header word. Encoding overwrites its arguments.
    pub header: CodeWord,
    pub span: CodeWord,
    pub sources: Vec<CodeWord>,
    pub destinations: Vec<CodeWord>,
}

impl Instruction {
    pub fn new(opcode: Opcode, sources: Vec<CodeWord>) -> Self {
        let (header, span) = (CodeWord::zeroed(), CodeWord::zeroed());
        Self { opcode, flags: 0, header, span, sources, destinations: Vec::new() }
    }

    pub fn bare(opcode: Opcode, header: CodeWord, span: CodeWord) -> Self {
        Self { header, span, ..Self::new(opcode, Vec::new()) }
    }

    /// Returns whether the instruction may wait for something that a rank in a different call would
    /// never do.
    fn may_wait(&self) -> bool {
        let is_polled = |source: &CodeWord| source.value & IS_PACKETS != 0;
        matches!(
            self.opcode,
            Opcode::WAIT | Opcode::BARRIER | Opcode::FLUSH | Opcode::RECEIVE_ADDRESSES
        ) || self.opcode == Opcode::MOVE_PACKETS && self.sources.iter().any(is_polled)
    }

    /// Encodes the instruction. Operand counts beyond 16 bits are truncated, but such a page does
    /// not fit in shared memory and is refused.
    fn code_words(self) -> impl Iterator<Item = CodeWord> {
        let counts = self.sources.len() as u32 | (self.destinations.len() as u32) << 16;
        let header = CodeWord { args: [self.opcode.bits() | self.flags, counts], ..self.header };
        [header, self.span].into_iter().chain(self.sources).chain(self.destinations)
    }
}

/// Packs each block's instructions into pages. Block `b` starts on page `b`, and further pages
/// follow those.
pub(super) struct Assembler {
    pages: Vec<Vec<CodeWord>>,
    block: usize,
    current: usize,
    /// Whether the current block has yet to wait for the other ranks' tags.
    needs_tags: bool,
}

impl Assembler {
    pub fn new(blocks: usize) -> Self {
        Self { pages: vec![Vec::new(); blocks], block: 0, current: 0, needs_tags: true }
    }

    /// Appends an instruction. The block's first instruction that may wait also waits for the tags,
    /// so that they add no latency of their own.
    pub fn push(&mut self, mut inst: Instruction) {
        if inst.may_wait() && std::mem::take(&mut self.needs_tags) {
            inst.flags |= flags::AWAITS_HANDSHAKE;
        }
        let (code_words, used) =
            (Vec::from_iter(inst.code_words()), self.pages[self.current].len());
        if used > 0 && used + code_words.len() + BARE_WORDS > PAGE_WORDS {
            self.new_page();
        }
        self.pages[self.current].extend(code_words);
    }

    /// Appends an instruction that waits for the other ranks' tags.
    pub fn await_tags(&mut self) {
        self.needs_tags = false;
        self.push(Instruction {
            flags: flags::AWAITS_HANDSHAKE,
            ..Instruction::new(Opcode::NOP, Vec::new())
        });
    }

    /// Appends that instruction unless the block has already waited for the tags.
    pub fn await_tags_once(&mut self) {
        if self.needs_tags {
            self.await_tags();
        }
    }

    /// Continues on a new page, and returns its number.
    pub fn new_page(&mut self) -> u32 {
        self.leave(|next| {
            Instruction::bare(Opcode::JUMP, constant(next.into()), CodeWord::zeroed())
        })
    }

    /// Ends a loop that starts on page `first`, and repeats until the rounds cover `chunks`.
    pub fn repeat(&mut self, first: u32, unit: u64, chunks: u32) {
        let span = |next| CodeWord { args: [first, next], chunks, ..CodeWord::zeroed() };
        self.leave(|next| Instruction::bare(Opcode::REPEAT, constant(unit), span(next)));
    }

    fn leave(&mut self, inst: impl FnOnce(u32) -> Instruction) -> u32 {
        // A block's first instruction begins the handshake, which a jump cannot do.
        if self.pages[self.block].is_empty() {
            self.push(Instruction::new(Opcode::NOP, Vec::new()));
        }
        let next = self.pages.len();
        self.pages[self.current].extend(inst(next as u32).code_words());
        self.pages.push(Vec::new());
        self.current = next;
        next as u32
    }

    /// Ends the current block, and continues with the next.
    pub fn end_block(&mut self) {
        self.pages[self.current].extend(Instruction::new(Opcode::END, Vec::new()).code_words());
        self.pages[self.block][0].args[0] |= flags::BEGINS_HANDSHAKE;
        self.block += 1;
        (self.current, self.needs_tags) = (self.block, true);
    }

    /// Returns all pages, padded to the same length, and that length. An extra page at the end
    /// performs only the handshake, for empty calls.
    pub fn finish(mut self) -> (Vec<CodeWord>, u32) {
        (self.block, self.current) = (self.pages.len(), self.pages.len());
        self.pages.push(Vec::new());
        self.await_tags();
        self.end_block();
        let longest = self.pages.iter().map(Vec::len).max().unwrap_or(0);
        self.pages.iter_mut().for_each(|page| page.resize(longest, CodeWord::zeroed()));
        (self.pages.concat(), longest as u32)
    }
}
