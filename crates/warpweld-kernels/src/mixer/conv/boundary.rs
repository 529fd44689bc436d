//! The start of a sequence, which needs its initial state, and all the states that the sequence stores.

use core::array::from_fn;

use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::no_unroll;
use warpweld_simt::thread::thread_idx_x;

use super::params::{ConvParams, ConvStates, LOADS_IN_FLIGHT, THREADS};
use crate::element::Input;
use crate::mixer::floats::FloatType;
use crate::recurrent::sequences::{Batch, Sequence};

/// One channel of one sequence, in a kernel for `TAPS` taps. `KEPT` is one less.
struct Channel<'a, const TAPS: usize, const KEPT: usize> {
    params: &'a ConvParams,
    sequence: Sequence,
    index: u32,
    /// The type of the activations.
    float: FloatType,
    /// The addresses of the sequence's first input and output.
    input: DevPtr<u8>,
    output: DevPtr<u8>,
    /// The inputs before the first token, oldest first, in the states' type.
    history: [u32; KEPT],
}

impl ConvParams {
    /// Stores the checkpoints and the last state of sequence `index`, and computes its first outputs.
    ///
    /// # Safety
    /// The whole CTA calls this, the operands are valid, and the batch has that sequence.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn convolve_boundary<T: Input, const TAPS: usize, const KEPT: usize>(
        &self,
        batch: Batch,
        index: u32,
        cta: u32,
    ) {
        let (channel, float) = (cta * THREADS + thread_idx_x(), FloatType::of::<T>());
        // SAFETY: the whole CTA checks the sequence before any thread leaves. After that, a thread
        // touches only its own channel, of the sequence's own tokens and of slots that the pools
        // have. The accepted count has been checked against the columns.
        unsafe {
            let found = batch.get(index);
            if channel < self.channels {
                for token in batch.zeroed_tokens(index, found.is_none()) {
                    no_unroll();
                    float.store(self.output.at(index, token, channel), 0);
                }
            }
            let Some(mut sequence) = found else { return };
            let first_column = batch.last_accepted(&mut sequence, self.window_tokens);
            self.check_window(&mut sequence);
            let sequence = batch.checked(sequence, self.pools(), cta == 0);
            if channel >= self.channels {
                return;
            }
            let state = self.initial.channel(sequence.read_slot, channel);
            let history = self.state_type.load(|age, _| {
                let column = self.column_of::<TAPS>(age).filter(|_| !state.is_null())?;
                Some(self.initial.column(state, first_column + column))
            });
            let channel = Channel::<TAPS, KEPT> {
                params: self,
                sequence,
                index: channel,
                float,
                input: self.input.at(index, sequence.start, channel),
                output: self.output.at(index, sequence.start, channel),
                history,
            };
            channel.run();
        }
    }

    /// The column of input `age`, where 0 is the oldest of `TAPS - 1` inputs, unless the filter is too
    /// narrow to keep that input.
    #[cfg_attr(gpu, inline(always))]
    fn column_of<const TAPS: usize>(&self, age: u32) -> Option<u32> {
        (age + self.width).checked_sub(TAPS as u32)
    }
}

impl<const TAPS: usize, const KEPT: usize> Channel<'_, TAPS, KEPT> {
    /// Loads the inputs of `N` tokens from `first` on. Those that are not below `end` are zero. `first`
    /// may have wrapped below zero.
    ///
    /// # Safety
    /// The operands are valid, and `end` is at most the sequence's length.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load<const N: usize>(&self, first: u32, end: u32) -> [u32; N] {
        let token_bytes = self.params.input.rows.row_bytes;
        // SAFETY: only tokens of the sequence are read.
        unsafe {
            self.float.load(|at, _| {
                let token = first.wrapping_add(at);
                (token < end).then(|| self.input.offset(u64::from(token) * token_bytes))
            })
        }
    }

    /// Stores the states, and then the outputs, which may overwrite the inputs.
    ///
    /// # Safety
    /// The operands are valid, and the sequence has been checked.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn run(&self) {
        let Self { params, sequence, float, .. } = self;
        let (end, mut done) = (sequence.length.min(params.boundary_tokens), 0);
        // SAFETY: only this channel of the sequence's tokens is touched, and a token is loaded before its
        // output is stored.
        unsafe {
            let mut ahead = self.load::<LOADS_IN_FLIGHT>(0, end);
            let [filter] = params.filters(self.index);
            self.store_states();
            let mut history = params.state_type.widen(self.history);
            while done < end {
                no_unroll();
                let inputs = float.widen(ahead);
                ahead = self.load(done + LOADS_IN_FLIGHT as u32, end);
                for at in 0..LOADS_IN_FLIGHT {
                    let token = done + at as u32;
                    let taps: [f32; TAPS] =
                        from_fn(|tap| if tap < KEPT { history[tap] } else { inputs[at] });
                    let output = float.round(params.apply(&filter, taps));
                    if token < end {
                        let to =
                            self.output.offset(u64::from(token) * params.output.rows.row_bytes);
                        float.store(to, if sequence.failed { float.nan() } else { output });
                    }
                    history = from_fn(|age| taps[age + 1]);
                }
                done += LOADS_IN_FLIGHT as u32;
            }
        }
    }

    /// Stores the checkpoints, and the last state or the window.
    ///
    /// # Safety
    /// The operands are valid, the sequence has been checked, and no output has been stored.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store_states(&self) {
        let Self { params, sequence, float, history, .. } = self;
        let (tables, state_type) = (&params.sequences, params.state_type);
        let or_nan = |bits: u32| if sequence.failed { state_type.nan() } else { bits };
        // A window starts with the state after the first token.
        let last = if params.speculates() { sequence.length.min(1) } else { sequence.length };
        // SAFETY: only slots that the pools have are written. A window has `window_tokens` columns from
        // `width - 2` on, and only a failed sequence has more tokens.
        unsafe {
            for entry in 0..tables.checkpoints + 1 {
                no_unroll();
                let place = |states: &ConvStates, (length, slot): (u32, u32)| {
                    (length, states.channel(slot, self.index), states.column_bytes)
                };
                let (length, state, column_bytes) = match entry < tables.checkpoints {
                    true => place(&params.checkpoint, tables.checkpoint(sequence, entry)),
                    false => place(&params.last, (last, sequence.write_slot)),
                };
                if length > sequence.length || state.is_null() {
                    continue;
                }
                let inputs = self.load::<KEPT>(length.wrapping_sub(KEPT as u32), length);
                for age in 0..KEPT {
                    let mut bits = float.convert(inputs[age], state_type);
                    for older in age..KEPT {
                        bits = if length == (older - age) as u32 { history[older] } else { bits };
                    }
                    if let Some(column) = params.column_of::<TAPS>(age as u32) {
                        state_type
                            .store(state.offset(u64::from(column) * column_bytes), or_nan(bits));
                    }
                }
            }
            let window = params.last.channel(sequence.write_slot, self.index);
            if params.speculates() & !window.is_null() {
                let end = if sequence.failed { params.window_tokens } else { sequence.length };
                for token in 1..end {
                    no_unroll();
                    let [bits] = self.load(token, sequence.length);
                    let to = params.last.column(window, params.width - 2 + token);
                    state_type.store(to, or_nan(float.convert(bits, state_type)));
                }
            }
        }
    }
}
