//! The causal convolution of each channel, with its state: the inputs just before a sequence.
//!
//! One thread takes a channel's first outputs in a sequence, and all of its states, so it has read a
//! slot before it writes it. The other outputs need only the input, and go by packs.

use bytemuck::{Pod, Zeroable, cast};
use warpweld_simt::global::DevPtr;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::hint::{no_unroll, opaque};
use warpweld_simt::math::fma;
use warpweld_simt::thread::{block_idx_x, thread_idx_x};

use crate::recurrent::sequences::{Batch, Sequences, last_where};
use crate::recurrent::math::silu;
use crate::recurrent::states::{Pool, Pools};
use crate::batch::Divisor;
use crate::element::{Floats, Half, PACK};
use crate::matrix::{Matrix, PackCoord};

/// Threads in a block.
pub const THREADS: u32 = 128;
/// The widest filter. A narrower one lacks its oldest taps.
pub const WIDEST: usize = 4;
/// Tokens that a thread takes a pack through.
pub const RUN: u32 = 32;
const HISTORY: usize = WIDEST - 1;
/// Loads that a thread has in flight.
const AT_ONCE: usize = 4;
/// These bits are NaN in both 16-bit types.
const NAN: u16 = 0x7FFF;

/// A pool of states, by slot, channel and age.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Histories {
    /// The slots.
    pub pool: Pool,
    /// Bytes from one channel to the next.
    pub channel_bytes: u64,
    /// Bytes from one input to the next newer.
    pub input_bytes: u64,
}

/// The parameters of [`conv`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ConvParams {
    /// By token and channel.
    pub input: Matrix,
    /// By token and channel.
    pub output: Matrix,
    /// By channel, oldest first.
    pub weights: Matrix,
    /// By channel, or null.
    pub bias: DevPtr<u16>,
    /// The batch.
    pub sequences: Sequences,
    /// What sequences start from.
    pub initial: Histories,
    /// Where they end.
    pub last: Histories,
    /// Where checkpoints go.
    pub saved: Histories,
    /// Blocks for each sequence's first outputs. These come first in the grid.
    pub opening_blocks: Divisor,
    /// Blocks for each [`RUN`].
    pub run_blocks: Divisor,
    /// In a row.
    pub channels: u32,
    /// Packs in a row that can be moved in wide accesses.
    pub whole_packs: u32,
    /// Of the filter.
    pub width: u32,
    /// Nonzero to apply SiLU.
    pub activates: u32,
}

/// One channel's weights, oldest first.
#[derive(Clone, Copy)]
struct Filter {
    weights: [f32; WIDEST],
    bias: f32,
}

/// # Safety
/// The operands are as their types say. Each sequence and then each run has its blocks of [`THREADS`].
#[cfg_attr(gpu, inline(always))]
pub unsafe fn conv<T: Half>(params: &ConvParams) {
    follow_predecessor();
    let openings = params.sequences.count * params.opening_blocks.value();
    // SAFETY: the caller's duty.
    unsafe {
        let batch = params.sequences.batch();
        if let Some(block) = block_idx_x().checked_sub(openings) {
            let (run, block) = params.run_blocks.split(block);
            params.run::<T>(batch, run * RUN, block * THREADS + thread_idx_x());
        } else {
            let (sequence, block) = params.opening_blocks.split(block_idx_x());
            params.open::<T>(batch, sequence, block);
        }
    }
}

#[cfg_attr(gpu, inline(always))]
fn element(matrix: &Matrix, row: u32, column: u32) -> DevPtr<u16> {
    matrix.base.offset::<u16>(u64::from(row) * matrix.row_bytes).at(column)
}

/// # Safety
/// For each method, the operands are as their types say. The whole block calls those that take a batch.
impl ConvParams {
    #[cfg_attr(gpu, inline(always))]
    fn pools(&self) -> Pools {
        Pools { initial: self.initial.pool, last: self.last.pool, saved: self.saved.pool }
    }

    /// The channel exists.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn filter<T: Half>(&self, channel: u32) -> Filter {
        let load = |wanted: bool, from: DevPtr<u16>| {
            // SAFETY: see above.
            if wanted { T::widen_one(unsafe { from.load() }) } else { 0.0 }
        };
        let weights = [0, 1, 2, 3].map(|tap| {
            let index = (tap + self.width).wrapping_sub(WIDEST as u32);
            load(index < self.width, element(&self.weights, channel, index))
        });
        Filter { weights, bias: load(!self.bias.is_null(), self.bias.at(channel)) }
    }

    #[cfg_attr(gpu, inline(always))]
    fn apply(&self, filter: &Filter, inputs: [f32; WIDEST]) -> f32 {
        let mut sum = filter.bias;
        for tap in 0..WIDEST {
            // Zero times an infinite input would be NaN.
            if tap as u32 + self.width >= WIDEST as u32 {
                sum = fma(filter.weights[tap], inputs[tap], sum);
            }
        }
        if self.activates != 0 { silu(sum) } else { sum }
    }

    /// Where a slot has the input that is `age` of [`HISTORY`], oldest first. Null if it has none.
    #[cfg_attr(gpu, inline(always))]
    fn stored(&self, states: &Histories, slot: u32, channel: u32, age: usize) -> DevPtr<u16> {
        let slot = states.pool.slot(slot);
        match (age as u32 + self.width).checked_sub(WIDEST as u32) {
            Some(index) if !slot.is_null() => slot.offset(
                u64::from(channel) * states.channel_bytes + u64::from(index) * states.input_bytes,
            ),
            _ => DevPtr::NULL,
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn open<T: Half>(&self, batch: Batch, index: u32, block: u32) {
        let channel = block * THREADS + thread_idx_x();
        // SAFETY: see above. Only the sequence's own tokens are touched.
        unsafe {
            let Some(sequence) = batch.get(index) else { return };
            let sequence = batch.checked(sequence, self.pools(), block == 0);
            if channel >= self.channels {
                return;
            }
            let history = [0, 1, 2].map(|age| {
                let from = self.stored(&self.initial, sequence.read_slot, channel, age);
                if from.is_null() { 0 } else { from.load() }
            });
            // Counted from the oldest of the history.
            let input = |place: u32| match place {
                _ if sequence.failed => NAN,
                0 => history[0],
                1 => history[1],
                2 => history[2],
                _ => element(&self.input, sequence.start + place - HISTORY as u32, channel).load(),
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
                    true => (self.sequences.checkpoint(&sequence, entry), self.saved),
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

    /// The tokens of a run, as bits, that lie far enough into a sequence to need no state. The second
    /// word has those of them whose sequence has failed.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn inner_tokens(&self, batch: Batch, first: u32) -> [u32; 2] {
        let count = self.sequences.count;
        let before = |token: u32| {
            u32::MAX.checked_shl(token.saturating_sub(first)).map_or(u32::MAX, |rest| !rest)
        };
        // SAFETY: see above.
        unsafe {
            let mut index = last_where(count, |index| batch.offset(index) <= first);
            let (mut tokens, mut failed) = (0, 0);
            while index < count && batch.offset(index) < first + RUN {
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

    #[cfg_attr(gpu, inline(always))]
    unsafe fn run<T: Half>(&self, batch: Batch, first: u32, pack: u32) {
        // SAFETY: see above.
        let [inner, failed] = unsafe { self.inner_tokens(batch, first) };
        let count = self.channels.saturating_sub(pack * PACK as u32).min(PACK as u32);
        if count == 0 {
            return;
        }
        let elementwise = (pack >= self.whole_packs).then_some(count);
        let slot = |row| PackCoord {
            row,
            pack,
            pack_index: 0,
            exists: row < self.sequences.tokens,
            elementwise,
        };
        // SAFETY: see above.
        unsafe {
            for place in 0..if failed != 0 { RUN } else { 0 } {
                no_unroll();
                if failed >> place & 1 != 0 {
                    self.output.store::<T>(slot(first + place), cast([NAN; PACK]));
                }
            }
            let inner = inner & !failed;
            let mut filters = [Filter { weights: [0.0; WIDEST], bias: 0.0 }; PACK];
            for at in 0..PACK {
                filters[at] =
                    self.filter::<T>((pack * PACK as u32 + at as u32).min(self.channels - 1));
            }
            let mut inputs = [[[0; 4]]; HISTORY + AT_ONCE];
            // The first turn only fills the history.
            for turn in 0..opaque(RUN / AT_ONCE as u32 + 1) {
                no_unroll();
                let place =
                    |at: usize| (AT_ONCE as u32 * turn + at as u32).wrapping_sub(AT_ONCE as u32);
                for age in 0..HISTORY {
                    inputs[age] = inputs[AT_ONCE + age];
                }
                for at in 0..AT_ONCE {
                    inputs[HISTORY + at] =
                        self.input.load::<T>(slot(first.wrapping_add(place(at))));
                }
                for at in 0..AT_ONCE {
                    if inner.checked_shr(place(at)).is_some_and(|bits| bits & 1 != 0) {
                        let taps = [0, 1, 2, 3].map(|tap| T::widen(inputs[at + tap]));
                        let mut outputs: Floats = [0.0; PACK];
                        for lane in 0..PACK {
                            outputs[lane] = self.apply(&filters[lane], taps.map(|tap| tap[lane]));
                        }
                        self.output.store::<T>(slot(first + place(at)), T::round(outputs));
                    }
                }
            }
        }
    }
}
