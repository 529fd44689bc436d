//! The causal, depthwise convolution. Its state is the inputs that came just before a sequence.
//!
//! The grid has two kinds of CTA:
//!
//! - A *boundary* CTA has a thread for each channel of one sequence. That thread computes the first
//!   three outputs, which need the state, and stores all the states. So it reads a slot before it
//!   writes it.
//! - An *interior* CTA computes the other outputs, which need only the input. Each thread takes one
//!   pack of channels through a tile of tokens.

use bytemuck::{Pod, Zeroable, cast};
use warpweld_simt::global::DevPtr;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::hint::{no_unroll, opaque};
use warpweld_simt::math::fma;
use warpweld_simt::thread::{block_idx_x, thread_idx_x};

use crate::batch::Divisor;
use crate::element::{Floats, Half, PACK};
use crate::matrix::{Matrix, PackCoord};
use crate::recurrent::math::silu;
use crate::recurrent::sequences::{Batch, Sequences, last_where};
use crate::recurrent::states::{Pool, Pools};

/// The number of threads in a CTA.
pub const THREADS: u32 = 128;
/// The most taps in a filter. A narrower filter lacks the oldest taps.
pub const MAX_WIDTH: usize = 4;
/// The number of tokens that an interior CTA takes.
pub const TOKEN_TILE: u32 = 32;
/// The number of inputs in the state of the widest filter.
const HISTORY: usize = MAX_WIDTH - 1;
/// The number of tokens that an interior thread loads before it uses the first.
const LOADS_IN_FLIGHT: usize = 4;
/// These bits are NaN in both 16-bit types.
const NAN: u16 = 0x7FFF;

/// A pool of states, `[slots, channels, width - 1]`, with any strides.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ConvStates {
    /// The pool's slots.
    pub pool: Pool,
    /// The stride in bytes from one channel to the next.
    pub channel_bytes: u64,
    /// The stride in bytes from one input to the next newer input.
    pub input_bytes: u64,
}

/// The parameters of [`conv`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ConvParams {
    /// The input, `[tokens, channels]`.
    pub input: Matrix,
    /// The output, `[tokens, channels]`.
    pub output: Matrix,
    /// The filters, `[channels, width]`, with the oldest tap first.
    pub weights: Matrix,
    /// The bias of each channel, or null.
    pub bias: DevPtr<u16>,
    /// The batch's sequences and slots.
    pub sequences: Sequences,
    /// The pool that sequences start from.
    pub initial: ConvStates,
    /// The pool that receives the last states.
    pub last: ConvStates,
    /// The pool that receives the checkpoints.
    pub checkpoint: ConvStates,
    /// The number of boundary CTAs for each sequence. These come first in the grid.
    pub boundary_ctas: Divisor,
    /// The number of interior CTAs for each [`TOKEN_TILE`] tokens.
    pub interior_ctas: Divisor,
    /// The number of channels in a row.
    pub channels: u32,
    /// The number of packs in a row that can be moved with vector accesses.
    pub whole_packs: u32,
    /// The number of taps in a filter.
    pub width: u32,
    /// Nonzero to apply SiLU.
    pub silu: u32,
}

/// One channel's weights, oldest first, and its bias.
#[derive(Clone, Copy)]
struct Filter {
    weights: [f32; MAX_WIDTH],
    bias: f32,
}

/// Runs the convolution.
///
/// # Safety
/// Every pointer in `params` that is not null is valid for the shape that its field describes. A
/// CTA has [`THREADS`] threads. The grid has the boundary CTAs of each sequence, and then the
/// interior CTAs of each token tile.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn conv<T: Half>(params: &ConvParams) {
    follow_predecessor();
    let boundary_total = params.sequences.count * params.boundary_ctas.value();
    // SAFETY: the operands are valid, the whole CTA takes the same branch, and the grid names only
    // sequences that exist.
    unsafe {
        let batch = params.sequences.batch();
        if let Some(cta) = block_idx_x().checked_sub(boundary_total) {
            let (token_tile, cta) = params.interior_ctas.split(cta);
            params.convolve_interior::<T>(
                batch,
                token_tile * TOKEN_TILE,
                cta * THREADS + thread_idx_x(),
            );
        } else {
            let (sequence, cta) = params.boundary_ctas.split(block_idx_x());
            params.convolve_boundary::<T>(batch, sequence, cta);
        }
    }
}

#[cfg_attr(gpu, inline(always))]
fn element(matrix: &Matrix, row: u32, column: u32) -> DevPtr<u16> {
    matrix.base.offset::<u16>(u64::from(row) * matrix.row_bytes).at(column)
}

impl ConvParams {
    #[cfg_attr(gpu, inline(always))]
    fn pools(&self) -> Pools {
        Pools { initial: self.initial.pool, last: self.last.pool, checkpoint: self.checkpoint.pool }
    }

    /// Loads one channel's filter.
    ///
    /// # Safety
    /// The operands are valid, and `channel` is below `channels`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn filter<T: Half>(&self, channel: u32) -> Filter {
        let load = |wanted: bool, from: DevPtr<u16>| {
            // SAFETY: a load is wanted only for a tap that the filter has, or for a bias that was
            // given.
            if wanted { T::widen_one(unsafe { from.load() }) } else { 0.0 }
        };
        let weights = [0, 1, 2, 3].map(|tap| {
            let index = (tap + self.width).wrapping_sub(MAX_WIDTH as u32);
            load(index < self.width, element(&self.weights, channel, index))
        });
        Filter { weights, bias: load(!self.bias.is_null(), self.bias.at(channel)) }
    }

    #[cfg_attr(gpu, inline(always))]
    fn apply(&self, filter: &Filter, inputs: [f32; MAX_WIDTH]) -> f32 {
        let mut sum = filter.bias;
        for tap in 0..MAX_WIDTH {
            // Missing taps are skipped, because zero times an infinite input would be NaN.
            if tap as u32 + self.width >= MAX_WIDTH as u32 {
                sum = fma(filter.weights[tap], inputs[tap], sum);
            }
        }
        if self.silu != 0 { silu(sum) } else { sum }
    }

    /// The address in a slot of input `age`, where 0 is the oldest of [`HISTORY`] inputs. It is
    /// null if there is no such slot, or if the filter is too narrow to keep that input.
    #[cfg_attr(gpu, inline(always))]
    fn stored(&self, states: &ConvStates, slot: u32, channel: u32, age: usize) -> DevPtr<u16> {
        let slot = states.pool.slot(slot);
        match (age as u32 + self.width).checked_sub(MAX_WIDTH as u32) {
            Some(index) if !slot.is_null() => slot.offset(
                u64::from(channel) * states.channel_bytes + u64::from(index) * states.input_bytes,
            ),
            _ => DevPtr::NULL,
        }
    }

    /// Computes the first outputs of sequence `index`, and stores its checkpoints and its last
    /// state.
    ///
    /// # Safety
    /// The whole CTA calls this, the operands are valid, and the batch has that sequence.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn convolve_boundary<T: Half>(&self, batch: Batch, index: u32, cta: u32) {
        let channel = cta * THREADS + thread_idx_x();
        // SAFETY: the whole CTA checks the sequence before any thread leaves. After that, a thread
        // touches only its own channel, of the sequence's own tokens and of slots that the pools
        // have.
        unsafe {
            let Some(sequence) = batch.get(index) else { return };
            let sequence = batch.checked(sequence, self.pools(), cta == 0);
            if channel >= self.channels {
                return;
            }
            let history = [0, 1, 2].map(|age| {
                let from = self.stored(&self.initial, sequence.read_slot, channel, age);
                if from.is_null() { 0 } else { from.load() }
            });
            // Positions count from the oldest input of the history, and continue into the
            // sequence's tokens.
            let input = |position: u32| match position {
                _ if sequence.failed => NAN,
                0 => history[0],
                1 => history[1],
                2 => history[2],
                _ => {
                    element(&self.input, sequence.start + position - HISTORY as u32, channel).load()
                }
            };
            let filter = self.filter::<T>(channel);
            for token in 0..sequence.length.min(HISTORY as u32) {
                no_unroll();
                let output =
                    self.apply(&filter, [0, 1, 2, 3].map(|tap| T::widen_one(input(token + tap))));
                element(&self.output, sequence.start + token, channel)
                    .store(T::round_pair([output; 2]) as u16);
            }
            for entry in 0..self.sequences.checkpoints + 1 {
                no_unroll();
                let ((length, slot), states) = match entry < self.sequences.checkpoints {
                    true => (self.sequences.checkpoint(&sequence, entry), self.checkpoint),
                    false => ((sequence.length, sequence.write_slot), self.last),
                };
                for age in 0..HISTORY {
                    let to = self.stored(&states, slot, channel, age);
                    if length <= sequence.length && !to.is_null() {
                        to.store(input(length + age as u32));
                    }
                }
            }
        }
    }

    /// Returns two bit masks over the token tile that starts at `first`. The first has the tokens
    /// that lie far enough into their sequence to need no state. The second has those of them whose
    /// sequence has failed.
    ///
    /// # Safety
    /// The whole CTA calls this with the same `first`, and the operands are valid.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn interior_tokens(&self, batch: Batch, first: u32) -> [u32; 2] {
        let count = self.sequences.count;
        let before = |token: u32| {
            u32::MAX.checked_shl(token.saturating_sub(first)).map_or(u32::MAX, |rest| !rest)
        };
        // SAFETY: every index is below `count`, and the whole CTA visits the same sequences, as
        // `checked` needs.
        unsafe {
            let mut index = last_where(count, |index| batch.offset(index) <= first);
            let (mut tokens, mut failed) = (0, 0);
            while index < count && batch.offset(index) < first + TOKEN_TILE {
                no_unroll();
                if let Some(it) = batch.get(index).filter(|it| it.length > HISTORY as u32) {
                    let own = before(it.start + it.length) & !before(it.start + HISTORY as u32);
                    tokens |= own;
                    failed |= if batch.checked(it, self.pools(), false).failed { own } else { 0 };
                }
                index += 1;
            }
            [tokens, failed]
        }
    }

    /// Computes one pack of channels, for the interior tokens of the token tile that starts at
    /// `first`.
    ///
    /// # Safety
    /// The whole CTA calls this with the same `first`, and the operands are valid.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn convolve_interior<T: Half>(&self, batch: Batch, first: u32, pack: u32) {
        // SAFETY: no thread has left yet, so the whole CTA makes this call with the same `first`.
        let [interior, failed] = unsafe { self.interior_tokens(batch, first) };
        let count = self.channels.saturating_sub(pack * PACK as u32).min(PACK as u32);
        if count == 0 {
            return;
        }
        let elementwise = (pack >= self.whole_packs).then_some(count);
        let coord = |row| PackCoord {
            row,
            pack,
            pack_index: 0,
            exists: row < self.sequences.tokens,
            elementwise,
        };
        // SAFETY: the pack has at least one channel, and the filters' channels are clamped. Loads
        // skip rows outside the batch, and stores go only to tokens in the masks.
        unsafe {
            for position in 0..if failed != 0 { TOKEN_TILE } else { 0 } {
                no_unroll();
                if failed >> position & 1 != 0 {
                    self.output.store::<T>(coord(first + position), cast([NAN; PACK]));
                }
            }
            let interior = interior & !failed;
            let mut filters = [Filter { weights: [0.0; MAX_WIDTH], bias: 0.0 }; PACK];
            for at in 0..PACK {
                filters[at] =
                    self.filter::<T>((pack * PACK as u32 + at as u32).min(self.channels - 1));
            }
            let mut inputs = [[[0; 4]]; HISTORY + LOADS_IN_FLIGHT];
            // The first iteration only fills the history.
            for iter in 0..opaque(TOKEN_TILE / LOADS_IN_FLIGHT as u32 + 1) {
                no_unroll();
                let position = |at: usize| {
                    (LOADS_IN_FLIGHT as u32 * iter + at as u32).wrapping_sub(LOADS_IN_FLIGHT as u32)
                };
                for age in 0..HISTORY {
                    inputs[age] = inputs[LOADS_IN_FLIGHT + age];
                }
                for at in 0..LOADS_IN_FLIGHT {
                    inputs[HISTORY + at] =
                        self.input.load::<T>(coord(first.wrapping_add(position(at))));
                }
                for at in 0..LOADS_IN_FLIGHT {
                    if interior.checked_shr(position(at)).is_some_and(|bits| bits & 1 != 0) {
                        let taps = [0, 1, 2, 3].map(|tap| T::widen(inputs[at + tap]));
                        let mut outputs: Floats = [0.0; PACK];
                        for lane in 0..PACK {
                            outputs[lane] = self.apply(&filters[lane], taps.map(|tap| tap[lane]));
                        }
                        self.output.store::<T>(coord(first + position(at)), T::round(outputs));
                    }
                }
            }
        }
    }
}
