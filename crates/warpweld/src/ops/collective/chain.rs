//! Launches the kernels of one call.

use std::cell::Cell;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use warpweld_kernels::batch::Divisor;
use warpweld_kernels::collective::{
    Addends, Barriers, CHUNK, CopyParams, EntryBarrier, LIST_BYTES, LineMove, Outputs, PeerPtrs,
    Reduction, ScaleMove, Shards, Side, SumParams, SumRowsParams,
};
use warpweld_kernels::copy_parts;
use warpweld_kernels::quant::Padding;
use warpweld_simt::entry::Kernel;
use warpweld_simt::warp::WARP_SIZE;

use super::Collectives;
use super::algorithm::Algorithm;
use super::call::Call;
use super::heuristics::{self, OccupancyLimit};
use super::kernels::{Family, load};
use super::places::LINE_BYTES;
use crate::comm::Communicator;
use crate::comm::signature::{Operation, digest};
use crate::comm::workspace::Workspace;
use crate::device::{LaunchConfig, Submission, Uses};
use crate::{Buffer, Result, Stream, StreamRef};
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::row::RowParams;
use warpweld_simt::global::DevPtr;

/// Blocks that wait at an entry barrier may fill only half of the GPU. Beyond this many passes over
/// the rows, it is quicker to give that barrier a kernel of its own.
const MOST_WAITING_PASSES: u32 = 3;

/// Which ends of a kernel have a barrier.
#[derive(Clone, Copy)]
pub(crate) struct BarrierConfig {
    pub entry: EntryBarrier,
    pub exit: bool,
}

impl BarrierConfig {
    pub const NONE: Self = Self::entry(EntryBarrier::NONE);
    pub const EXIT: Self = Self { exit: true, ..Self::NONE };

    pub const fn entry(entry: EntryBarrier) -> Self {
        Self { entry, exit: false }
    }

    fn all_wait(self) -> bool {
        self.entry != EntryBarrier::NONE
    }
}

/// Whose parts a copy moves.
#[derive(Clone, Copy)]
pub(crate) enum Whose {
    Own,
    Peers,
    All,
}

/// The work of the kernel that copies.
#[derive(Clone, Copy, Zeroable)]
pub(crate) struct Moves {
    pub lines: LineMove,
    pub scales: ScaleMove,
    pub padding: Padding,
}

impl Moves {
    /// Of rows that have `row_bytes`, and count as `row_lines` in `parts`.
    pub fn of_lines(parts: Shards, row_bytes: usize, row_lines: u32, from: Side, to: Side) -> Self {
        let (full_lines, tail) = ((row_bytes / LINE_BYTES) as u32, (row_bytes % LINE_BYTES) as u32);
        let row_lines = Divisor::new(row_lines);
        let lines = LineMove { parts, from, to, row_lines, full_lines, tail, padding: 0 };
        Self { lines, ..Self::zeroed() }
    }
}

/// Whoever calls a method that launches has checked its operands against their shapes, and keeps
/// within the workspace. That is the kernels' contract.
#[derive(Clone, Copy)]
pub(crate) struct Launcher<'a> {
    pub state: &'a Workspace,
    pub config: &'a Collectives,
    pub stream: Submission<'a>,
    pub budget: OccupancyLimit,
    pub dependent: bool,
    /// See [`Barriers::signature`].
    pub signature: u32,
    outputs: &'a Outputs,
    launched: &'a Cell<bool>,
}

/// What every kernel of a call knows of the whole call.
#[derive(Clone, Copy)]
pub(crate) struct CallInfo {
    signature: u32,
    outputs: Outputs,
}

impl CallInfo {
    /// For a call on a matrix of `shape`, whose `element` stands for its type.
    pub fn new(operation: Operation, element: u64, shape: [usize; 2], outputs: Outputs) -> Self {
        let signature = digest([operation as u64, element, shape[0] as u64, shape[1] as u64]);
        Self { signature, outputs }
    }
}

impl Collectives {
    /// Lets `enqueue` launch one call's kernels, if the group may take a call on this stream.
    pub fn enqueue(
        &self,
        comm: &mut Communicator,
        (uses, stream): (&Uses, StreamRef<'_>),
        dependent: bool,
        CallInfo { signature, outputs }: &CallInfo,
        enqueue: impl FnOnce(Launcher<'_>) -> Result<()>,
    ) -> Result<()> {
        let (state, stream) = (comm.workspace()?, comm.last_stream.next(uses, stream)?);
        let (launched, budget, signature) = (&Cell::new(false), self.budget, *signature);
        let outcome = enqueue(Launcher {
            state,
            config: self,
            stream,
            budget,
            dependent,
            signature,
            outputs,
            launched,
        });
        if launched.get() {
            // Half a call cannot be repeated: its barriers would meet the wrong ones of the peers.
            if let Err(error) = &outcome {
                state.status.broken.get_or_init(|| error.clone());
            }
            comm.last_stream.launched(stream);
        }
        outcome
    }

    /// Sums one row of the group's element type, before the group has a communicator. Both buffers
    /// are one row long.
    pub fn sum_for_self_test(
        &self,
        workspace: &Workspace,
        algorithm: Algorithm,
        input: &Buffer<u8>,
        output: &mut Buffer<u8>,
        stream: &Stream,
    ) -> Result<()> {
        let (bytes, uses) = (input.len(), Uses::new(&workspace.device));
        let columns = bytes / self.element.bytes();
        let matrix = |address| Matrix { base: DevPtr::new(address), row_bytes: 0 };
        let plain = matrix(output.view_mut([bytes])?.address());
        let rows = RowParams {
            shape: crate::ops::operands::shape(1, columns, true),
            plain,
            ..Zeroable::zeroed()
        };
        let call = Call::plain(self.element, columns, matrix(input.view([bytes])?.address()), rows);
        let CallInfo { signature, outputs } =
            &CallInfo::new(Operation::AllReduce, 0, [1, columns], Zeroable::zeroed());
        let (stream, launched) = (uses.on(stream.into())?, &Cell::new(false));
        Launcher {
            state: workspace,
            config: self,
            stream,
            budget: self.budget,
            dependent: true,
            signature: *signature,
            outputs,
            launched,
        }
        .all_reduce(&call, algorithm)
    }
}

impl Launcher<'_> {
    pub fn rank(&self) -> u32 {
        self.state.device_comm.rank
    }

    pub fn world(&self) -> u32 {
        self.state.device_comm.world
    }

    /// Adds to what its handshakes check that all ranks agree on.
    pub fn signed(self, words: impl IntoIterator<Item = u64>) -> Self {
        Self { signature: digest([self.signature.into()].into_iter().chain(words)), ..self }
    }

    /// A barrier that only lets the caller overwrite what peers were reading, if it is `wanted`.
    pub fn last_barrier(&self, wanted: bool) -> bool {
        #[cfg(feature = "internals")]
        let wanted = wanted && !self.config.drops_last_barriers;
        wanted
    }

    /// Places a barrier between two kernels, and gives the exit of the first and the entry of the second.
    /// With an entry, the second starts while the first runs, but may fill only half of the GPU.
    pub fn between(&self, call: &Call, after: EntryBarrier) -> (bool, EntryBarrier) {
        let small = self.budget.is_small(call.bytes());
        if small { (false, after) } else { (true, EntryBarrier::NONE) }
    }

    pub fn launch<P: Pod>(
        &self,
        kernel: &'static Kernel<P>,
        config: LaunchConfig,
        params: &P,
    ) -> Result<()> {
        let config = LaunchConfig { dependent: self.dependent, ..config };
        let (device, function) = (&self.state.device, load(&self.state.device, &kernel.entry)?);
        // SAFETY: see the type.
        unsafe { device.launch_function(self.stream, kernel, function, config, params) }?;
        self.launched.set(true);
        Ok(())
    }

    fn barriers(&self, BarrierConfig { entry, exit }: BarrierConfig) -> Barriers {
        let (signature, aliased) = (self.signature, self.state.has_multicast().into());
        Barriers { entry, exit: exit.into(), signature, aliased }
    }

    fn budget(&self, ends: BarrierConfig) -> OccupancyLimit {
        if ends.all_wait() { self.budget } else { self.budget.never_waiting() }
    }

    /// Makes a call that moves nothing. Its peers must still learn that theirs is the same.
    pub fn handshake(&self) -> Result<()> {
        self.barriers_alone(BarrierConfig::EXIT)
    }

    pub fn barriers_alone(&self, ends: BarrierConfig) -> Result<()> {
        self.copy(ends, Whose::Own, Moves::zeroed())
    }

    pub fn copy(&self, ends: BarrierConfig, whose: Whose, moves: Moves) -> Result<()> {
        let (Moves { mut lines, mut scales, padding }, peers) = (moves, self.world() - 1);
        let (first_step, ranks) = match whose {
            Whose::Own => (peers, 1),
            Whose::Peers => (0, peers),
            Whose::All => (0, peers + 1),
        };
        if ranks == 0 {
            (lines.parts, scales.parts) = (Shards::zeroed(), Shards::zeroed());
        }
        let warps =
            lines.parts.longest().div_ceil(CHUNK).max(scales.parts.longest().div_ceil(WARP_SIZE));
        let threads = (warps * ranks * WARP_SIZE).max(padding.quads.div_ceil(4));
        if threads == 0 && !ends.all_wait() && !ends.exit {
            return Ok(());
        }
        let (link, barriers) = (self.state.device_comm, self.barriers(ends));
        let ranks = Divisor::new(ranks.max(1));
        let outputs = *self.outputs;
        let params =
            CopyParams { link, barriers, ranks, first_step, lines, scales, padding, outputs };
        self.launch(
            &copy_parts,
            heuristics::flat(&copy_parts.entry, threads, &self.budget(ends)),
            &params,
        )
    }

    /// Sums some cells of a call's input.
    pub fn sum(
        &self,
        ends: BarrierConfig,
        call: &Call,
        cells: Range<u32>,
        (addends, to): (Addends, PeerPtrs),
    ) -> Result<()> {
        let (shape, kernel) = (call.rows.shape, Family::of(call.element).sum);
        let whole = match shape.rows {
            _ if shape.whole_packs == shape.packs => cells.end,
            1 => shape.whole_packs,
            _ => 0,
        };
        let params = SumParams {
            link: self.state.device_comm,
            barriers: self.barriers(ends),
            addends,
            to,
            shape,
            packs: Divisor::new(shape.packs),
            cells: [cells.start, whole.clamp(cells.start, cells.end), cells.end],
            outputs: *self.outputs,
        };
        self.launch(
            kernel,
            heuristics::flat(&kernel.entry, cells.len() as u32, &self.budget(ends)),
            &params,
        )
    }

    /// Sums all rows of a call, and takes them through its epilogue.
    pub fn sum_rows(
        &self,
        mut ends: BarrierConfig,
        call: &Call,
        (addends, to): (Addends, PeerPtrs),
    ) -> Result<()> {
        let (family, mut rows) = (Family::of(call.element), call.rows);
        if call.tokens() == 0 {
            return self.barriers_alone(ends);
        }
        let cells = rows.shape.total_packs();
        let walkers = match () {
            () if call.quantizes() => &family.quantized_rows,
            () if self.budget.passes(&family.few_rows, cells) <= 1 => &family.few_rows,
            () => &family.many_rows,
        };
        // Several addends' loads keep the memory busy as it is.
        rows.shape.prefetches = (addends.reduction == Reduction::NONE).into();
        if ends.all_wait() && self.budget.passes(walkers, cells) > MOST_WAITING_PASSES {
            self.barriers_alone(BarrierConfig::entry(ends.entry))?;
            ends.entry = EntryBarrier::NONE;
        }
        let (kernel, mut config) = heuristics::by_rows(walkers, &mut rows, &self.budget(ends));
        let lists = config.shared_bytes.into();
        config.shared_bytes += 2 * LIST_BYTES;
        let (link, barriers, padding) = (self.state.device_comm, self.barriers(ends), call.padding);
        self.launch(
            kernel,
            config,
            &SumRowsParams {
                link,
                barriers,
                addends,
                to,
                lists,
                rows,
                padding,
                outputs: *self.outputs,
            },
        )
    }
}
