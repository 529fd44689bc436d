//! The chunk scan alone: `y = exp(dA) (C Os) + M x + D x`, from the earlier stages' results.
//!
//! A block takes 128 rows of a chunk, for two *units* of one group, each up to 64 channels of a head.
//! The units share the left operands, `C` and `CB`. A warp makes two *pieces* of 16 x 64:
//!
//! - of one unit, a strip from each end of the rows, so that all have the same share of the triangle;
//! - or, if the units are *twins* of one head, one strip of both, which have the same `M`.

use core::f32::consts::LOG2_E;
use core::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use warpweld_simt::async_copy;
use warpweld_simt::global::DevPtr;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::hint::{afresh, no_unroll, opaque};
use warpweld_simt::math::{approximate_exp2, fma, saturating_fma};
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::thread::{block_idx_x, sync_threads};
use warpweld_simt::warp::{lane_id, sync_warp};

use super::layer::{Heads, float_or_zero};
use super::sequences::{last_where, load_clamped};
use super::{exp, silu};
use crate::batch::Divisor;
use crate::element::Half;
use crate::tile::{
    Pair, PerColumn, STRIP, STRIPS, Sums, TILE, TILE_BYTES, Tile, Window, warp_index,
};

/// Rows that a block takes, which is also the threads for each of its units.
pub const ROWS: u32 = 2 * TILE;
/// Threads in a block.
pub const THREADS: u32 = 2 * ROWS;
/// The longest chunk.
pub const LONGEST_CHUNK: u32 = 2 * ROWS;
const STAGES: u32 = 3;
/// For each unit, a half of the left operand's rows and its own right operand.
const STAGE_TILES: u32 = 4;
const VECTOR_BYTES: u32 = 4 * TILE;
/// Beside its tiles, a stage has each unit's `dA` and `dc` for its columns.
const STAGE_BYTES: u32 = STAGE_TILES * TILE_BYTES + 4 * VECTOR_BYTES;
/// A block's shared memory, which is all that the smallest GPUs allow.
pub const SHARED_BYTES: u32 = STAGES * STAGE_BYTES;

/// The parameters of [`chunk_scan`], under the names that they have in the formula.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
#[allow(missing_docs)]
pub struct StageParams {
    pub x: Heads,
    pub c: Heads,
    pub z: Heads,
    pub y: Heads,
    /// Dense, by slot, head, N and P.
    pub os: DevPtr<u8>,
    /// Dense, by slot, group, row and column.
    pub cb: DevPtr<u8>,
    /// Dense, by slot, head and row. So is `dc`. Both are aligned to 16 bytes.
    pub da: DevPtr<u32>,
    pub dc: DevPtr<u32>,
    pub d: DevPtr<u32>,
    /// Each sequence's length if the batch is padded, and else their running totals.
    pub last_token_ids: DevPtr<u32>,
    pub sequences: u32,
    pub tokens: u32,
    /// Rows for each sequence of a padded batch, or 0.
    pub padded_length: u32,
    /// Rows in a chunk: [`ROWS`] or [`LONGEST_CHUNK`].
    pub chunk: u32,
    pub heads_in_group: u32,
    pub channels: u32,
    pub state_size: u32,
    pub units_in_head: Divisor,
    /// Blocks for the same rows of one group.
    pub pairs: Divisor,
    pub groups: Divisor,
}

impl StageParams {
    /// The first token of the chunk in a slot, and how many it has.
    ///
    /// # Safety
    /// There is a number for each sequence, and a padded batch has rows for the slot.
    #[inline(always)]
    unsafe fn tokens_of(&self, slot: u32) -> (u32, u32) {
        // SAFETY: the caller's duty.
        let entry =
            |sequence, most| unsafe { load_clamped(self.last_token_ids.at(sequence), most) };
        let chunks = |tokens: u32| (tokens + self.chunk - 1) >> self.chunk.trailing_zeros();
        let (start, end, first_slot) = if self.padded_length > 0 {
            let each = chunks(self.padded_length);
            let (sequence, start) = (slot / each, slot / each * self.padded_length);
            (start, start + entry(sequence, self.padded_length), sequence * each)
        } else {
            let start =
                |sequence: u32| if sequence == 0 { 0 } else { entry(sequence - 1, self.tokens) };
            let first_slot = |sequence: u32| (chunks(start(sequence)) + sequence).saturating_sub(1);
            let sequence = last_where(self.sequences, |sequence| first_slot(sequence) <= slot);
            (start(sequence), entry(sequence, self.tokens), first_slot(sequence))
        };
        let token = start.saturating_add((slot - first_slot).saturating_mul(self.chunk));
        (token, end.saturating_sub(token).min(self.chunk))
    }
}

/// The decay between two values of `dA`, and at most 1. Scaling their difference by a power of two is
/// exact, and lets the instruction that takes it also cap it.
#[inline(always)]
fn between(earlier: f32, later: f32) -> f32 {
    const TO_ZERO: f32 = 128.0;
    approximate_exp2(saturating_fma(earlier, 1.0 / TO_ZERO, later / -TO_ZERO) * (-TO_ZERO * LOG2_E))
}

/// One warp's view of its block's job. Its steps are those of `C Os`, those of `M x`, and one for `z`.
///
/// # Safety
/// The whole warp calls each method, and a step's stage is its to use.
struct Job<'a, T, const TWINS: bool> {
    params: &'a StageParams,
    element: PhantomData<T>,
    /// Which of the block's units it works on, and which of that unit's warps it is.
    side: u32,
    warp: u32,
    slot: u32,
    group: u32,
    head: u32,
    first_channel: u32,
    /// The head's channels, or 0 if the group has no unit left for this side.
    channels: u32,
    token: u32,
    length: u32,
    first_row: u32,
    state_steps: u32,
    last_step: u32,
}

/// # Safety
/// The operands are as their types say. There is a block of [`THREADS`] with [`SHARED_BYTES`] for each
/// pair, group, run of [`ROWS`] and slot. With `TWINS`, a head has an even number of units.
#[inline(always)]
pub unsafe fn chunk_scan<T: Half, const TWINS: bool>(params: &StageParams) {
    follow_predecessor();
    // SAFETY: the caller's duty. A step's barrier shows its copies, and frees the stage before it.
    unsafe {
        let job = Job::<T, TWINS>::find(params);
        if job.first_row >= job.length {
            return;
        }
        let mut sums = [Sums::ZERO; 2];
        for next in 0..job.last_step + STAGES {
            no_unroll();
            let job = job.afresh(next);
            // The next turn waits for these loads, which the first copies must not.
            let later = if next >= STAGES - 1 { job.own_logarithms() } else { [[0.0; 2]; 2] };
            async_copy::wait::<{ STAGES - 2 }>();
            sync_threads();
            job.copy(next);
            async_copy::commit();
            match next.checked_sub(STAGES - 1) {
                Some(step) if step < job.state_steps => job.add_states(step, later, &mut sums),
                Some(step) if step < job.last_step => job.add_tokens(step, later, &mut sums),
                _ => (),
            }
        }
        job.afresh(job.last_step).finish(sums);
    }
}

impl<'a, T: Half, const TWINS: bool> Job<'a, T, TWINS> {
    #[inline(always)]
    unsafe fn find(params: &'a StageParams) -> Self {
        let (rest, pair) = params.pairs.split(block_idx_x());
        let (run, group) = params.groups.split(rest);
        // The later rows take longer, so they go first.
        let (slot, first_row) =
            if params.chunk == ROWS { (run, 0) } else { (run / 2, !run % 2 * ROWS) };
        // SAFETY: see the type.
        let ((token, length), warp) = unsafe { (params.tokens_of(slot), warp_index()) };
        let (side, warp) = (warp / STRIPS as u32, warp % STRIPS as u32);
        let (head, part) = params.units_in_head.split(2 * pair + side);
        let state_steps = params.state_size.div_ceil(TILE);
        Self {
            params,
            element: PhantomData,
            side,
            // The two warps of a scheduler get opposite shares of each step.
            warp: if side == 0 { warp } else { STRIPS as u32 - 1 - warp },
            slot,
            group,
            head: group * params.heads_in_group + head.min(params.heads_in_group - 1),
            first_channel: part * TILE,
            channels: if head < params.heads_in_group { params.channels } else { 0 },
            token,
            length,
            first_row,
            state_steps,
            last_step: state_steps + length.min(first_row + ROWS).div_ceil(TILE),
        }
    }

    /// There are no registers to keep addresses in from step to step.
    #[inline(always)]
    fn afresh(&self, step: u32) -> Self {
        let [head, group, slot, token, warp, length] =
            [self.head, self.group, self.slot, self.token, self.warp, self.length]
                .map(|it| afresh(it, step));
        Self { head, group, slot, token, warp, length, ..*self }
    }

    #[inline(always)]
    fn stage(&self, step: u32) -> Tile<T> {
        Tile::at(SharedPtr::base().offset(step % STAGES * STAGE_BYTES))
    }

    /// Whether the later twin has only one square of channels.
    #[inline(always)]
    fn has_stub(&self) -> bool {
        self.channels <= (self.first_channel | TILE) + STRIP
    }

    /// The half of the block's rows that a piece lies in.
    #[inline(always)]
    fn half(&self, piece: usize) -> u32 {
        if TWINS { self.side } else { piece as u32 }
    }

    /// The side whose unit it belongs to.
    #[inline(always)]
    fn owner(&self, piece: usize) -> u32 {
        if TWINS { 1 - piece as u32 } else { self.side }
    }

    /// Its strip in that half.
    #[inline(always)]
    fn strip(&self, piece: usize) -> u32 {
        if piece == 0 || TWINS { self.warp } else { STRIPS as u32 - 1 - self.warp }
    }

    /// Its first row in the chunk.
    #[inline(always)]
    fn row(&self, piece: usize) -> u32 {
        self.first_row + TILE * self.half(piece) + STRIP * self.strip(piece)
    }

    /// The unit's part of `x`, `y` or `z`, from a row of the chunk on.
    #[inline(always)]
    fn unit(&self, tensor: &Heads, row: u32) -> Window {
        tensor
            .window(self.token, self.head, self.length, self.channels)
            .right(self.first_channel)
            .down(row)
    }

    #[inline(always)]
    fn head_index(&self) -> u64 {
        let heads = self.params.groups.value() * self.params.heads_in_group;
        u64::from(self.slot) * u64::from(heads) + u64::from(self.head)
    }

    /// The head's `dA` or `dc`.
    #[inline(always)]
    fn vector(&self, all: DevPtr<u32>) -> DevPtr<u32> {
        all.offset(4 * self.head_index() * u64::from(self.params.chunk))
    }

    /// Where a step has the unit's `dA`, and then its `dc`.
    #[inline(always)]
    fn vectors(&self, step: u32) -> SharedPtr {
        self.stage(step).after(STAGE_TILES).address().offset(2 * VECTOR_BYTES * self.side)
    }

    #[inline(always)]
    unsafe fn copy(&self, step: u32) {
        let StageParams { chunk, state_size, channels, .. } = *self.params;
        let dense = |base: DevPtr<u8>, index: u64, rows: u32, columns: u32| {
            let row_bytes = 2 * u64::from(columns);
            Window {
                corner: base.offset(index * u64::from(rows) * row_bytes),
                row_bytes,
                rows,
                columns,
            }
        };
        let own_rows = self.first_row + TILE * self.side;
        let [left, right] = if step < self.state_steps {
            let c = self.params.c.window(self.token, self.group, self.length, state_size);
            let os = dense(self.params.os, self.head_index(), state_size, channels);
            let os = Window { columns: self.channels, ..os }.right(self.first_channel);
            [c.down(own_rows).right(TILE * step), os.down(TILE * step)]
        } else if step < self.last_step {
            let column = TILE * (step - self.state_steps);
            let index = u64::from(self.slot) * u64::from(self.params.groups.value())
                + u64::from(self.group);
            if self.warp == 0 {
                let vector = if lane_id() < 16 { self.params.da } else { self.params.dc };
                let from = self.vector(vector).at(column + 4 * (lane_id() % 16)).cast();
                // SAFETY: see the type. The chunk has these columns.
                unsafe {
                    async_copy::copy_or_zero(self.vectors(step).offset(16 * lane_id()), from, true)
                }
            }
            let cb = dense(self.params.cb, index, chunk, chunk);
            let cb = Window { rows: self.length, columns: own_rows + TILE, ..cb };
            [cb.down(own_rows).right(column), self.unit(&self.params.x, column)]
        } else if step == self.last_step && self.params.z.is_given() {
            [0, TILE].map(|row| self.unit(&self.params.z, self.first_row + row))
        } else {
            return;
        };
        // SAFETY: see the type.
        unsafe {
            // Nobody reads what lies wholly above the diagonal.
            if step == self.last_step || left.columns > 0 {
                left.fill(self.stage(step).after(self.side), self.warp);
            }
            right.fill(self.stage(step).after(2 + self.side), self.warp);
        }
    }

    /// `dA` for this lane's two rows of each piece.
    #[inline(always)]
    unsafe fn own_logarithms(&self) -> [[f32; 2]; 2] {
        [0, 1].map(|piece| {
            let upper = self.vector(self.params.da).at(self.row(piece) + Pair(0).row());
            // SAFETY: the chunk has those rows.
            [upper, upper.at(8)].map(|from| f32::from_bits(unsafe { from.load() }))
        })
    }

    /// A piece's square of a step's left operand.
    #[inline(always)]
    unsafe fn left(&self, step: u32, piece: usize, square: u32) -> [u32; 4] {
        // SAFETY: see the type.
        unsafe { self.stage(step).after(self.half(piece)).square(self.strip(piece), square) }
    }

    #[inline(always)]
    fn right(&self, step: u32, piece: usize) -> Tile<T> {
        self.stage(step).after(2 + self.owner(piece))
    }

    /// Adds 16 terms to both pieces, whose left operands `left` makes. Piece 0 may lie above the diagonal.
    #[inline(always)]
    unsafe fn add_terms(
        &self,
        [step, square]: [u32; 2],
        has_both: bool,
        left: impl Fn(usize) -> [u32; 4],
        sums: &mut [Sums; 2],
    ) {
        // SAFETY: see the type.
        unsafe {
            let terms = |piece, at| self.right(step, piece).terms::<false>(square, at);
            let (mut own, mut right) = (left(1), [0, 1, 2, 3].map(|at| terms(1, at)));
            sums[1].add_step::<T, STRIPS>(own, |at| right[at]);
            if TWINS {
                if self.has_stub() {
                    return sums[0].add_step::<T, 1>(own, |at| terms(0, at));
                }
                right = [0, 1, 2, 3].map(|at| terms(0, at));
            } else if has_both {
                own = left(0);
            } else {
                return;
            }
            sums[0].add_step::<T, STRIPS>(own, |at| right[at]);
        }
    }

    /// Adds 64 terms of `C Os`, and scales the sums after the last.
    #[inline(always)]
    unsafe fn add_states(&self, step: u32, later: [[f32; 2]; 2], sums: &mut [Sums; 2]) {
        for square in 0..opaque(STRIPS as u32) {
            no_unroll();
            // SAFETY: see the type.
            unsafe {
                self.add_terms(
                    [step, square],
                    true,
                    #[inline(always)]
                    |piece| self.left(step, piece, square),
                    sums,
                )
            }
        }
        if step + 1 == self.state_steps {
            for piece in 0..2 {
                let kept = later[piece].map(exp);
                sums[piece] = sums[piece].map(|pair, _, sum| sum * kept[pair.side()]);
            }
        }
    }

    /// Adds those of 64 terms of `M x` that lie on or below the diagonal, and there `D x`.
    #[inline(always)]
    unsafe fn add_tokens(&self, step: u32, later: [[f32; 2]; 2], sums: &mut [Sums; 2]) {
        let first = TILE * (step - self.state_steps);
        let squares = ((self.row(1) + STRIP).saturating_sub(first) / STRIP).min(STRIPS as u32);
        // SAFETY: see the type.
        unsafe {
            for square in 0..squares {
                no_unroll();
                let column = first + STRIP * square;
                let vectors = self.vectors(step).offset(4 * STRIP * square);
                let earlier = PerColumn::<2>::load(vectors);
                let steps = PerColumn::<2>::load(vectors.offset(VECTOR_BYTES));
                self.add_terms(
                    [step, square],
                    self.row(0) >= column,
                    #[inline(always)]
                    |piece| {
                        let mut mixer = self.left(step, piece, square);
                        for pair in (0..4).map(Pair) {
                            mixer[pair.0] = T::round_pair([0, 1].map(|at| {
                                let decay =
                                    between(earlier.of(pair)[at], later[piece][pair.side()]);
                                T::widen_pair(mixer[pair.0])[at] * decay * steps.of(pair)[at]
                            }));
                        }
                        if self.row(piece) == column {
                            for pair in (0..4).map(Pair) {
                                mixer[pair.0] &= pair.lower_mask(0);
                            }
                        }
                        mixer
                    },
                    sums,
                );
            }
            for piece in 0..2 {
                if !self.params.d.is_null() && self.row(piece).wrapping_sub(first) < TILE {
                    let d = float_or_zero(self.params.d, self.head);
                    let x = self.right(step, piece).rows(self.strip(piece));
                    sums[piece] = sums[piece].map(|pair, at, sum| fma(d, x.get(pair)[at], sum));
                }
            }
        }
    }

    /// Gates the sums, and stores them through the tiles that `z` came in.
    #[inline(always)]
    unsafe fn finish(&self, mut sums: [Sums; 2]) {
        for piece in 0..2 {
            let (half, owner, strip) = (self.half(piece), self.owner(piece), self.strip(piece));
            let tile = self.stage(self.last_step).after(2 * half + owner);
            let owner =
                Self { first_channel: self.first_channel ^ (TILE * (owner ^ self.side)), ..*self };
            // SAFETY: see the type. No other warp uses these strips.
            unsafe {
                if self.params.z.is_given() {
                    let z = tile.rows(strip);
                    sums[piece] = sums[piece].map(|pair, at, sum| sum * silu(z.get(pair)[at]));
                    sync_warp();
                }
                tile.set_rows(strip, sums[piece].round());
                sync_warp();
                owner.unit(&self.params.y, self.first_row + TILE * half).drain(tile, strip);
            }
        }
    }
}
