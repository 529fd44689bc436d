//! The decode step: the recurrence token by token, for a few tokens. It is bound by the memory
//! traffic of the states.
//!
//! A *lane group* of adjacent lanes takes eight rows of a state. In each row, a lane has two
//! *quads* of four columns, which are placed so that the group's accesses coalesce.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable, cast};
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::hint::{afresh, no_unroll, settle};
use warpweld_simt::math::fma;
use warpweld_simt::thread::{block_idx_x, thread_idx_x};
use warpweld_simt::warp::{warp_reduce_max, warp_shuffle_xor};

use super::layer::Layer;
use crate::batch::Divisor;
use crate::element::{Floats, Half, PACK};
use crate::recurrent::dither::{Digest, Dither};
use crate::recurrent::math::{exp, silu};
use crate::recurrent::states::StateType;

/// The number of threads in a CTA.
pub const THREADS: u32 = 128;
/// The number of state rows that a lane group takes. With fewer, a 16-bit state would have too few
/// bytes in flight.
pub const ROWS: usize = 8;
/// The number of elements in a quad.
pub const QUAD: usize = 4;

/// The parameters of [`decode`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct DecodeParams {
    /// The operands of the recurrence.
    pub layer: Layer,
    /// The number of CTAs for each sequence.
    pub ctas_per_sequence: Divisor,
    /// The number of lane groups for each head.
    pub lane_groups_per_head: Divisor,
    /// The log2 of the lanes in a group. A group has at least one lane for each pack of a row, and
    /// one for each row.
    pub log2_group_lanes: u32,
    /// Nonzero if the quads of `x`, `B` and `C` are aligned to 8 bytes.
    pub aligned: u32,
}

/// What a lane needs of one token, still in 16 bits. No instruction waits for these loads until
/// they are widened.
#[derive(Clone, Copy, Default)]
struct Token {
    dt: u16,
    z: u16,
    x: [[u32; 2]; 2],
    b: [[u32; 2]; 2],
    c: [[u32; 2]; 2],
}

impl Token {
    /// Starts to load one token. `own` is the row of the group that this lane finishes.
    ///
    /// # Safety
    /// The operands are valid. They have the token, the head, the [`ROWS`] channels from `channel`
    /// on, and the quads at `columns`.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(
        params: &DecodeParams,
        [token, head, channel, own]: [u32; 4],
        columns: [u32; 2],
    ) -> Self {
        let layer = &params.layer;
        let group = layer.heads_per_group.split(head).0;
        let x = layer.x.at(token, head, channel);
        let [b, c] = [&layer.b, &layer.c].map(|it| columns.map(|at| it.at(token, group, at)));
        let quads = [x, x.at(QUAD as u32), b[0], b[1], c[0], c[1]];
        // SAFETY: the operands have these elements. `z` is read only if it was given, and a quad is
        // one access only if the host found it aligned.
        unsafe {
            let dt = layer.dt.at(token, head, 0).load();
            let z =
                if layer.z.is_given() { layer.z.at(token, head, channel + own).load() } else { 0 };
            let [x0, x1, b0, b1, c0, c1] = match params.aligned {
                0 => quads.map(|from| cast([0, 1, 2, 3].map(|at| from.at(at).load()))),
                _ => quads.map(|from| from.cast::<[u32; 2]>().load()),
            };
            Self { dt, z, x: [x0, x1], b: [b0, b1], c: [c0, c1] }
        }
    }
}

#[cfg_attr(gpu, inline(always))]
fn widen<T: Half>(quad: [u32; 2]) -> [f32; QUAD] {
    cast(quad.map(T::widen_pair))
}

/// Where a lane's part of a state lies, in any slot.
struct LaneState {
    element: StateType,
    /// The first column of each quad.
    columns: [u32; 2],
    first_row: u32,
    row_bytes: u32,
    exists: bool,
}

impl LaneState {
    /// Makes the compiler recompute the rows' addresses, because there are no registers to keep
    /// them in.
    #[cfg_attr(gpu, inline(always))]
    fn afresh(&self, counter: u32) -> Self {
        Self { row_bytes: afresh(self.row_bytes, counter), ..*self }
    }

    #[cfg_attr(gpu, inline(always))]
    fn quad(&self, slot: DevPtr<u8>, row: usize, quad: usize) -> DevPtr<Line> {
        let within = row as u32 * self.row_bytes + self.columns[quad] * self.element.bytes();
        slot.offset::<u8>(u64::from(self.first_row) * u64::from(self.row_bytes)).at(within).cast()
    }

    /// Loads 16 bytes of each row, or 32 for `f32`, as they lie in the slot. A null slot gives
    /// zeros.
    ///
    /// # Safety
    /// `slot` is null, or holds a readable state of this layer.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, slot: DevPtr<u8>) -> [[Line; ROWS]; 2] {
        // SAFETY: the load is predicated on the slot not being null, and on the state having this
        // lane's columns.
        let line = |row, quad, wanted: bool| unsafe {
            self.quad(slot, row, quad).load_if(wanted & self.exists & !slot.is_null())
        };
        [
            from_fn(|row| line(row, 0, true)),
            from_fn(|row| line(row, 1, self.element == StateType::F32)),
        ]
    }

    #[cfg_attr(gpu, inline(always))]
    fn widen(&self, [firsts, seconds]: [[Line; ROWS]; 2]) -> [Floats; ROWS] {
        match self.element {
            StateType::F32 => from_fn(|row| cast([firsts[row], seconds[row]])),
            StateType::BF16 => {
                firsts.map(|line| cast(line.map(|pair| StateType::BF16.widen_pair(pair))))
            }
            _ => firsts.map(|line| cast(line.map(|pair| StateType::F16.widen_pair(pair)))),
        }
    }

    /// Stores the lane's part of the state, unless the slot is null.
    ///
    /// # Safety
    /// The whole warp calls this with the same slot, which is null or holds a writable state of
    /// this layer.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store(
        &self,
        slot: DevPtr<u8>,
        state: &[Floats; ROWS],
        digest: Digest,
        may_be_nan: bool,
    ) {
        if slot.is_null() {
            return;
        }
        // SAFETY: the slot is not null, so it is writable, and only lanes whose columns exist
        // store. The whole warp has the same type, so it reaches `store_rounded` together.
        unsafe {
            match self.element {
                StateType::F32 if self.exists => {
                    for row in 0..ROWS {
                        let lines: [Line; 2] = cast(state[row]);
                        self.quad(slot, row, 0).store(lines[0]);
                        self.quad(slot, row, 1).store(lines[1]);
                    }
                }
                StateType::F32 => (),
                StateType::BF16 => {
                    self.store_rounded(StateType::BF16, slot, state, digest, may_be_nan)
                }
                _ => self.store_rounded(StateType::F16, slot, state, digest, true),
            }
        }
    }

    /// Stores the lane's part in 16 bits, rounded stochastically.
    ///
    /// # Safety
    /// The whole warp calls this with the same slot, which holds a writable state of this layer.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store_rounded(
        &self,
        element: StateType,
        slot: DevPtr<u8>,
        state: &[Floats; ROWS],
        digest: Digest,
        may_be_nan: bool,
    ) {
        // SAFETY: no lane has left yet, so the whole warp takes part in the reduction.
        let dither = unsafe { digest.dither() };
        if !self.exists {
            return;
        }
        // SAFETY: the slot is writable, and the state has this lane's columns.
        unsafe {
            // The test for NaN is a third of the rounding's instructions.
            if may_be_nan {
                self.store_pairs(
                    slot,
                    state,
                    dither,
                    #[cfg_attr(gpu, inline(always))]
                    |dither, pair| dither.round_pair(element, pair),
                );
            } else {
                self.store_pairs(slot, state, dither, Dither::round_numbers_to_bf16);
            }
        }
    }

    /// Stores the state in 16 bits, as `round` makes them of each pair and its dither.
    ///
    /// # Safety
    /// The slot is writable, and the state has this lane's columns.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store_pairs(
        &self,
        slot: DevPtr<u8>,
        state: &[Floats; ROWS],
        dither: Dither,
        round: impl Fn(Dither, [f32; 2]) -> u32,
    ) {
        for row in 0..ROWS {
            let first = (self.first_row + row as u32) * (self.row_bytes / 2) + self.columns[0];
            let (dither, pairs): (_, [[f32; 2]; 4]) = (dither.after(first), cast(state[row]));
            let mut line = [0; 4];
            for pair in 0..4 {
                line[pair] = round(dither.after(2 * pair as u32), pairs[pair]);
            }
            // SAFETY: the slot is writable, and the state has this lane's columns.
            unsafe { self.quad(slot, row, 0).store(line) }
        }
    }
}

/// Reduces the rows to one value, as a tree. Each node is `choose(even, odd, bit)`, where `bit` is
/// the bit of the row's number that tells its two inputs apart.
#[cfg_attr(gpu, inline(always))]
fn reduce_rows(rows: [f32; ROWS], choose: impl Fn(f32, f32, u32) -> f32) -> f32 {
    let [a, b, c, d] = from_fn(|pair| choose(rows[2 * pair], rows[2 * pair + 1], 1));
    choose(choose(a, b, 2), choose(c, d, 2), 4)
}

/// Gives each lane its group's sum for row `lane % ROWS`.
///
/// # Safety
/// The whole warp calls this.
#[cfg_attr(gpu, inline(always))]
unsafe fn sum_over_group(rows: [f32; ROWS], lane: u32, log2_group_lanes: u32) -> f32 {
    // SAFETY: the whole warp calls this function, and all lanes make the same number of shuffles.
    unsafe {
        let halve = |even: f32, odd: f32, bit: u32| {
            let (kept, given) = if lane & bit == 0 { (even, odd) } else { (odd, even) };
            kept + warp_shuffle_xor(given, bit)
        };
        let mut sum = reduce_rows(rows, halve);
        for bit in ROWS.ilog2()..log2_group_lanes {
            no_unroll();
            sum += warp_shuffle_xor(sum, 1 << bit);
        }
        sum
    }
}

/// Runs the decode step.
///
/// # Safety
/// Every pointer in `params` that is not null is valid for the shape that its field describes. A
/// CTA has [`THREADS`] threads, and the grid has `ctas_per_sequence` CTAs for each sequence.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn decode<T: Half>(params: &DecodeParams) {
    let Layer { sequences, states, state_size, .. } = &params.layer;
    let layer = &params.layer;
    let (index, cta) = params.ctas_per_sequence.split(block_idx_x());
    let thread = cta * THREADS + thread_idx_x();
    let (lane_group, lane) =
        (thread >> params.log2_group_lanes, thread & ((1 << params.log2_group_lanes) - 1));
    let (head, row_block) = params.lane_groups_per_head.split(lane_group);
    let exists = (head < layer.heads) & (lane * (PACK as u32) < *state_size);
    let writes = (head < layer.heads) & (lane < ROWS as u32);
    // A lane that has nothing to do repeats the first lane's loads, so that it can stay in the
    // shuffles.
    let (head, pack) = (if head < layer.heads { head } else { 0 }, if exists { lane } else { 0 });
    let (channel, own) = (row_block * ROWS as u32, lane % ROWS as u32);
    let is_f32 = states.element == StateType::F32;
    let lane_state = LaneState {
        element: states.element,
        columns: if is_f32 {
            [4 * pack, 4 * pack + state_size / 2]
        } else {
            [8 * pack, 8 * pack + 4]
        },
        first_row: head * layer.channels + channel,
        row_bytes: state_size * states.element.bytes(),
        exists,
    };
    follow_predecessor();
    // SAFETY: the operands are valid, and the whole CTA has the same sequence, whose slots are
    // checked before use. A lane writes only the elements of the state that it alone has read.
    unsafe {
        let batch = sequences.batch();
        let Some(sequence) = batch.get(index) else { return };
        let sequence = batch.checked(sequence, states.pools(), cta == 0);
        // The state has the longest latency, so it is loaded first and used last.
        let lines = lane_state.load(states.initial.slot(sequence.read_slot));
        let (discretization, mut inputs) = (layer.discretization(head), Token::default());
        if sequence.length > 0 {
            inputs = Token::load(params, [sequence.start, head, channel, own], lane_state.columns);
        }
        // Each of the group's first eight lanes finishes one row of `y`.
        let skip = layer.skip(head, channel + own);
        let mut digest = Digest::default().with::<{ 4 * ROWS }>(cast(lines[0]));
        // `settle` keeps this a branch, which costs less than a select for each element.
        let mut state = if sequence.failed {
            [[settle(f32::NAN); PACK]; ROWS]
        } else {
            lane_state.widen(lines)
        };
        let mut may_be_nan = true;
        for done in 0.. {
            no_unroll();
            for entry in 0..sequences.checkpoints {
                no_unroll();
                let (length, slot) = sequences.checkpoint(&sequence, entry);
                if length == done {
                    lane_state.afresh(entry).store(
                        states.checkpoint.slot(slot),
                        &state,
                        digest,
                        true,
                    );
                }
            }
            if done == sequence.length {
                break;
            }
            let delta = layer.delta::<T>(discretization, inputs.dt);
            digest =
                digest.with::<12>(cast([inputs.x, inputs.b, inputs.c])).with([delta.to_bits()]);
            let [x, b, c]: [Floats; 3] =
                [inputs.x, inputs.b, inputs.c].map(|quads| cast(quads.map(widen::<T>)));
            let (decay, mut y) = (exp(discretization.log_decay(delta)), [0.0; ROWS]);
            for row in 0..ROWS {
                for column in 0..PACK {
                    state[row][column] = fma(state[row][column], decay, delta * x[row] * b[column]);
                    y[row] = fma(state[row][column], c[column], y[row]);
                }
                y[row] = if exists { y[row] } else { 0.0 };
            }
            let y = sum_over_group(y, afresh(lane, done), params.log2_group_lanes);
            // Any NaN in the warp's part of the state has reached one of these sums.
            may_be_nan = warp_reduce_max(y.is_nan().into()) != 0;
            let token = sequence.start + done;
            if writes {
                let gate = if layer.z.is_given() { silu(T::widen_one(inputs.z)) } else { 1.0 };
                let x = reduce_rows(x, |even, odd, bit| if lane & bit == 0 { even } else { odd });
                let y = fma(skip, x, y) * gate;
                layer
                    .y
                    .at(token, afresh(head, done), channel + lane)
                    .store(T::round_pair([y; 2]) as u16);
            }
            if done + 1 < sequence.length {
                inputs = Token::load(
                    params,
                    [token + 1, afresh(head, done), channel, own],
                    lane_state.columns,
                );
            }
        }
        lane_state.afresh(sequence.length).store(
            states.last.slot(sequence.write_slot),
            &state,
            digest,
            may_be_nan,
        );
    }
}
