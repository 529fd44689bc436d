//! The interpreter of execution plans. `docs/plans.md` describes its protocols.
//!
//! The host compiles each block's steps into pages of [`Cell`]s. A block brings a page into shared
//! memory, working out this call's addresses and lengths on the way, and then runs its steps. The
//! first page is ready before the kernel before has finished.

mod block;
mod code;
mod copy;
mod counters;
mod handshake;
mod lines;
mod mailbox;
mod operator;
mod packets;
pub mod queue;
mod watch;

pub use code::{Cell, Opcode, Slot, flags};
pub use copy::{LINES_IN_FLIGHT, PlanCopyParams, copy_parts};
pub use counters::COUNTER_BYTES;
pub use handshake::SILENT;
pub use mailbox::LETTER_BYTES;
pub use operator::Operator;
pub use packets::{IS_PACKETS, padded_sources};

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::{grid, hint, thread};

use crate::collective::{Header, Output};
use block::{Block, Step};

/// The offset in a workspace of a word that counts the requests to the proxy.
pub const REQUESTS: u64 = 0;
/// Of a word in which empty calls count themselves. They send no packets, so they use up no flag.
pub const EMPTY_CALLS: u64 = 128;
/// Where the plans' own state may start.
pub const HEADER_BYTES: u64 = 256;
/// The distance between two blocks' counts of calls.
pub const CALLS_STRIDE: u64 = 32;
/// A trace has the times of this many rounds of a pipeline.
pub const TRACED_ROUNDS: u32 = 256;

/// Of [`interpret`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PlanParams {
    /// Block `b` starts on page `b`.
    pub pages: DevPtr<Cell>,
    /// This rank's workspace.
    pub workspace: DevPtr<u8>,
    /// The group's state on this rank.
    pub header: Header,
    /// For each block, how many calls it has begun.
    pub calls: DevPtr<u32>,
    /// A word of host memory: 0, the [name](Cell::words) of the cell that a wait expired on, or a marked
    /// rank on which the handshake failed.
    pub status: DevPtr<u32>,
    /// The proxy's [`queue`], or null.
    pub queue: DevPtr<u8>,
    /// How long one wait may last.
    pub timeout_ns: u64,
    /// Of a chunk of plain data.
    pub chunk_bytes: u64,
    /// What the first slots hold.
    pub slots: [u64; Slot::GIVEN],
    /// Cells in a page.
    pub page_cells: u32,
    /// Where in shared memory the page lies. The slots come before it.
    pub page_offset: u32,
    /// The count of calls wraps after this odd number. A call's flag is one more than its count.
    pub last_call: u32,
    /// 1 if packets move 8 bytes at a time.
    pub narrow_packets: u32,
    /// 1 if the next kernel may start while this one runs.
    pub releases_dependents: u32,
    /// 1 if the switch sums the narrow types in `f32`.
    pub sums_in_f32: u32,
    /// Stands for the call, and must be the same on all ranks.
    pub signature: u32,
    /// This rank.
    pub rank: u32,
    /// Ranks in the group.
    pub world: u32,
    /// 1 if the ranks share no header, so that the proxy carries their tags.
    pub relays_tags: u32,
    /// Filled with NaN if the call fails.
    pub output: Output,
}

/// # Safety
/// The pages are a checked plan's, all that they and the parameters name is live, and the grids of
/// all ranks can be resident at once.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn interpret(params: &PlanParams) {
    // SAFETY: the caller's duty. All threads of a block read the same steps, and so take the same
    // path up to each barrier.
    unsafe {
        let (mut block, mut page) = (Block::begin(params), thread::block_idx_x());
        'call: loop {
            hint::no_unroll();
            let mut step = block.stage(page);
            page = loop {
                hint::no_unroll();
                if step.has(flags::OPENS) {
                    grid::wait_for_predecessor();
                    if params.releases_dependents != 0 {
                        grid::launch_dependents();
                    }
                    if block.flag == 0 {
                        break 'call;
                    }
                }
                // A warp whose handshake has failed still takes the step, so that control flow stays uniform.
                let refused =
                    step.has(flags::OPENS | flags::CONFIRMS) && handshake::run(&block, &step);
                // The steps of a call in which latency counts are spared the jump table.
                let failed = match step.opcode() {
                    Opcode::PACKETS => packets::run(&block, &step),
                    Opcode::END if step.has(flags::SWEEPS) && block.is_wrapping() => false,
                    Opcode::END => return,
                    opcode => match Opcode::of(hint::opaque(opcode.bits())) {
                        Opcode::JUMP => break step.value() as u32,
                        Opcode::REPEAT => break block.repeat(&step),
                        Opcode::SWEEP if packets::sweep(&step) => return,
                        opcode => run(opcode, &block, &step),
                    },
                };
                if step.has(flags::ALIASED) {
                    thread::alias_fence();
                }
                step = step.next();
                if thread::sync_threads_or(refused | failed) {
                    break 'call;
                }
            };
        }
        hint::stop_race_check();
        params.output.fill_with_nan();
    }
}

/// Tells whether a wait of this thread has failed.
#[cfg_attr(gpu, inline(always))]
unsafe fn run(opcode: Opcode, block: &Block<'_>, step: &Step) -> bool {
    // SAFETY: as for `interpret`.
    unsafe {
        match opcode {
            Opcode::LINES if !block.switches(step) => lines::run(step),
            Opcode::SWITCH if block.switches(step) => lines::switch(block, step),
            Opcode::SIGNAL => return counters::signal(block, step),
            Opcode::WAIT => return counters::wait(block, step),
            Opcode::BARRIER => return counters::barrier(block, step),
            Opcode::POST => return queue::post(block, step),
            Opcode::FLUSH => return queue::flush(block, step),
            Opcode::ANNOUNCE => mailbox::announce(block, step),
            Opcode::LOCATE => return mailbox::locate(block, step),
            Opcode::STAMP => block.stamp(step),
            _ => {}
        }
    }
    false
}
