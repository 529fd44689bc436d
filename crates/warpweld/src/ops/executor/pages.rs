//! Steps in the interpreter's form, and the pages that they are laid out on.

use bytemuck::Zeroable;
use warpweld_kernels::plan::{CodeWord, IS_PACKETS, Opcode, Var, flags};
use warpweld_plan::program::Extent;

/// A page has more only for a step that is longer.
const PAGE_CELLS: usize = 256;
/// Of a step with no operands, as each page ends with.
const BARE_CELLS: usize = 2;

/// A cell that keeps its value.
pub(super) fn constant(value: u64) -> CodeWord {
    CodeWord { value, ..CodeWord::zeroed() }
}

/// `unit` is that of the pipeline, if there is one.
pub(super) fn span(Extent { chunks, share, shares }: Extent, unit: Option<u64>) -> CodeWord {
    // Rounded up, so that the kernel's product rounds down to what a division would give.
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

pub(super) struct Code {
    pub opcode: Opcode,
    pub flags: u32,
    /// Its words are overwritten.
    pub header: CodeWord,
    pub span: CodeWord,
    pub sources: Vec<CodeWord>,
    pub destinations: Vec<CodeWord>,
}

impl Code {
    pub fn new(opcode: Opcode, sources: Vec<CodeWord>) -> Self {
        let (header, span) = (CodeWord::zeroed(), CodeWord::zeroed());
        Self { opcode, flags: 0, header, span, sources, destinations: Vec::new() }
    }

    pub fn bare(opcode: Opcode, header: CodeWord, span: CodeWord) -> Self {
        Self { header, span, ..Self::new(opcode, Vec::new()) }
    }

    /// Whether it may wait for something that a rank which made another call would never do.
    fn may_wait(&self) -> bool {
        let is_polled = |source: &CodeWord| source.value & IS_PACKETS != 0;
        matches!(self.opcode, Opcode::WAIT | Opcode::BARRIER | Opcode::FLUSH)
            || self.opcode == Opcode::MOVE_PACKETS && self.sources.iter().any(is_polled)
    }

    /// Counts beyond 16 bits are cut off, but no such page fits shared memory.
    fn cells(self) -> impl Iterator<Item = CodeWord> {
        let counts = self.sources.len() as u32 | (self.destinations.len() as u32) << 16;
        let header = CodeWord { args: [self.opcode.bits() | self.flags, counts], ..self.header };
        [header, self.span].into_iter().chain(self.sources).chain(self.destinations)
    }
}

/// The first pages are where the blocks start.
pub(super) struct Pages {
    pages: Vec<Vec<CodeWord>>,
    block: usize,
    current: usize,
    /// Whether the block has yet to wait for the other ranks' tags.
    unconfirmed: bool,
}

impl Pages {
    pub fn new(blocks: usize) -> Self {
        Self { pages: vec![Vec::new(); blocks], block: 0, current: 0, unconfirmed: true }
    }

    /// The block's first step that may wait also waits for the tags, so that they cost no time of their own.
    pub fn push(&mut self, mut code: Code) {
        if code.may_wait() && std::mem::take(&mut self.unconfirmed) {
            code.flags |= flags::AWAITS_HANDSHAKE;
        }
        let (cells, used) = (Vec::from_iter(code.cells()), self.pages[self.current].len());
        if used > 0 && used + cells.len() + BARE_CELLS > PAGE_CELLS {
            self.turn();
        }
        self.pages[self.current].extend(cells);
    }

    /// Waits for the other ranks' tags here.
    pub fn confirm(&mut self) {
        self.unconfirmed = false;
        self.push(Code { flags: flags::AWAITS_HANDSHAKE, ..Code::new(Opcode::NOP, Vec::new()) });
    }

    /// The same, unless the block has done so.
    pub fn confirm_once(&mut self) {
        if self.unconfirmed {
            self.confirm();
        }
    }

    /// Goes on on a new page, and gives its number.
    pub fn turn(&mut self) -> u32 {
        self.leave(|next| Code::bare(Opcode::JUMP, constant(next.into()), CodeWord::zeroed()))
    }

    /// Repeats all from page `first` on, until the rounds cover `chunks`.
    pub fn repeat(&mut self, first: u32, unit: u64, chunks: u32) {
        let span = |next| CodeWord { args: [first, next], chunks, ..CodeWord::zeroed() };
        self.leave(|next| Code::bare(Opcode::REPEAT, constant(unit), span(next)));
    }

    fn leave(&mut self, code: impl FnOnce(u32) -> Code) -> u32 {
        // A block's first step begins the handshake, which a jump cannot do.
        if self.pages[self.block].is_empty() {
            self.push(Code::new(Opcode::NOP, Vec::new()));
        }
        let next = self.pages.len();
        self.pages[self.current].extend(code(next as u32).cells());
        self.pages.push(Vec::new());
        self.current = next;
        next as u32
    }

    /// Goes on with the next block.
    pub fn end_block(&mut self) {
        self.pages[self.current].extend(Code::new(Opcode::END, Vec::new()).cells());
        self.pages[self.block][0].args[0] |= flags::BEGINS_HANDSHAKE;
        self.block += 1;
        (self.current, self.unconfirmed) = (self.block, true);
    }

    /// All pages, made equally long, and that length. One more at the end only makes the handshake.
    pub fn finish(mut self) -> (Vec<CodeWord>, u32) {
        (self.block, self.current) = (self.pages.len(), self.pages.len());
        self.pages.push(Vec::new());
        self.confirm();
        self.end_block();
        let longest = self.pages.iter().map(Vec::len).max().unwrap_or(0);
        self.pages.iter_mut().for_each(|page| page.resize(longest, CodeWord::zeroed()));
        (self.pages.concat(), longest as u32)
    }
}
