//! Sets up a chunk's triangular system: a warp's 16 rows of `L` and `M`, and the numbers of its tokens.

use half::bf16;
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::{no_unroll, opaque};
use warpweld_simt::math::{approximate_exp2, approximate_log2, fma};
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::warp::{lane_id, sync_warp};

use super::conditioning::Token;
use super::gates::GateVectors;
use super::smem::SharedStorage;
use crate::delta::layer::Layer;
use crate::delta::scan::factors::{FIELDS, Field, Method};
use crate::element::Half;
use crate::recurrent::decays::decay_between;
use crate::recurrent::scheduler::lane_afresh;
use crate::tile::{
    Accumulator, AsyncAccumulator, Block, FRAG_SIZE, FRAGS, Pair, PerColumn, Scale, SplitTile,
    WARP_ROWS, has_narrow_range, power_of_two, split_pair, wait_for_mma,
};

/// The length of a row of a block of `f32` in shared memory.
const BLOCK_ROW_BYTES: u32 = 4 * FRAG_SIZE;

/// What the value heads of one key head share. Each array has this lane's two rows.
pub(super) struct KeyProducts {
    /// The warp's rows of `K Kᵀ` up to the diagonal.
    keys: Accumulator,
    /// The same part of `Q Kᵀ`, times the factor and the scale of each query. A row of this reaches only its own token's output.
    queries: Accumulator,
    key_squares: [f32; 2],
    key_factors: [f32; 2],
    query_factors: [f32; 2],
    /// For f16, the scales that give the rows of `Q` a length of about 1.
    query_scales: [Scale; 2],
}

/// One head's numbers for this lane's two rows.
pub(super) struct Rows {
    /// The diagonal of `Z`.
    pub diagonal: [f32; 2],
    /// Each [`Field`] of the records.
    fields: [[f32; 2]; FIELDS],
}

/// For f16, the scale that brings a length to between `2^exponent` and twice that. The floor keeps the scale of
/// a zero far from overflowing.
#[cfg_attr(gpu, inline(always))]
fn scale_to<T: Half>(exponent: i32, factor: f32, squares: f32) -> Scale {
    if !has_narrow_range::<T>() {
        return Scale::ONE;
    }
    let length = factor.abs() * approximate_exp2(0.5 * approximate_log2(squares));
    Scale::fitting(length.max(power_of_two(-60)) * power_of_two(14 - exponent))
}

impl KeyProducts {
    /// Multiplies the chunk's keys and queries, and writes the warp's column scales.
    ///
    /// # Safety
    /// The whole CTA calls this, after the barrier that publishes the tiles of `K` and `Q`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn new<T: Half>(
        layer: &Layer,
        smem: SharedStorage<T>,
        k_tiles: u32,
        warp_tile: u32,
    ) -> Self {
        let (mut keys, mut queries, mut gram) = (Accumulator::ZERO, Accumulator::ZERO, Block::ZERO);
        // SAFETY: the tiles are complete and fenced, and each accumulator is read only after the wait.
        unsafe {
            for tile in 0..k_tiles {
                no_unroll();
                let (q, k) = smem.queries_and_keys(tile);
                let own_queries = q.load_rows_afresh(warp_tile, tile);
                let (mut by_keys, mut by_queries) =
                    (AsyncAccumulator::new(keys), AsyncAccumulator::new(queries));
                by_keys.mma_lower(&k.load_rows_afresh(warp_tile, tile), warp_tile, k);
                by_queries.mma_lower(&own_queries, warp_tile, k);
                wait_for_mma::<0>();
                (keys, queries) = (by_keys.finished(), by_queries.finished());
                gram = gram.add_gram(&own_queries);
            }
            let mut own_block = keys.block(0);
            for index in 1..FRAGS {
                let block = keys.block(index);
                own_block =
                    own_block.map(
                        |pair, at, it| {
                            if index as u32 == warp_tile { block.get(pair)[at] } else { it }
                        },
                    );
            }
            let (key_squares, query_squares) = (own_block.diagonal(), gram.diagonal());
            let (mut key_factors, mut query_factors, mut query_scales) =
                ([0.0; 2], [0.0; 2], [Scale::ONE; 2]);
            for half in 0..2 {
                key_factors[half] = layer.inverse_norm(key_squares[half]);
                query_factors[half] = layer.scale * layer.inverse_norm(query_squares[half]);
                query_scales[half] = scale_to::<T>(0, query_factors[half], query_squares[half]);
                if has_narrow_range::<T>() && lane_id().is_multiple_of(4) {
                    let to =
                        smem.column_scales().offset(4 * (WARP_ROWS * warp_tile + Pair(half).row()));
                    to.store_f32(scale_to::<T>(0, 1.0, key_squares[half]).inverse());
                }
            }
            let reading = [0, 1].map(|half| query_factors[half] * query_scales[half].0);
            let queries = queries.scale_rows(reading).settled();
            Self { keys, queries, key_squares, key_factors, query_factors, query_scales }
        }
    }

    /// Zeroes the blocks after the warp's own, which nothing reads. That frees their registers up to this point.
    #[cfg_attr(gpu, inline(always))]
    pub fn forget_after(&mut self, warp_tile: usize) {
        let kept = |pair: Pair, _, it| if pair.0 / 4 <= warp_tile { it } else { 0.0 };
        (self.keys, self.queries) = (self.keys.map(kept), self.queries.map(kept));
    }

    /// Applies a head's gates to this lane's two tokens.
    ///
    /// # Safety
    /// A barrier has published the gates.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn tokens(&self, gates: GateVectors, warp_tile: u32) -> [Token; 2] {
        let mut tokens = [Token::default(); 2];
        for half in 0..2 {
            // SAFETY: the vectors are complete.
            let [cumsum, beta, log_decay] =
                unsafe { gates.of(WARP_ROWS * warp_tile + Pair(half).row()) };
            let (factor, squares) = (self.key_factors[half], self.key_squares[half]);
            tokens[half] = Token { erasing: beta * factor * factor, squares, log_decay, cumsum };
        }
        tokens
    }

    /// The numbers that a head's solver and the scan need for this lane's two tokens.
    ///
    /// # Safety
    /// A barrier has published the gates.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn rows<T: Half>(&self, gates: GateVectors, method: Method, warp_tile: u32) -> Rows {
        let mut rows = Rows { diagonal: [0.0; 2], fields: [[0.0; 2]; FIELDS] };
        // SAFETY: the vectors are complete.
        let total = unsafe { gates.total() };
        for half in 0..2 {
            // SAFETY: the vectors are complete.
            let [cumsum, beta, log_decay] =
                unsafe { gates.of(WARP_ROWS * warp_tile + Pair(half).row()) };
            let (factor, squares, decay) =
                (self.key_factors[half], self.key_squares[half], approximate_exp2(cumsum));
            // In f16, the scale of a zero key's row would overflow.
            let weight =
                if !has_narrow_range::<T>() || squares > 0.0 { beta * factor } else { 0.0 };
            // A token's row of the matrices is about as long as its own update. This scale leaves it room to grow 256 times.
            let scale = scale_to::<T>(6, weight, squares);
            rows.diagonal[half] = weight * scale.0;
            let mut set = |field: Field, chunked: f32, sequential: f32| {
                rows.fields[field as usize][half] =
                    if method == Method::SEQUENTIAL { sequential } else { chunked };
            };
            let (query, query_scale) = (self.query_factors[half], self.query_scales[half]);
            set(Field::Key, -decay * factor, -factor);
            set(Field::Query, decay * query * query_scale.0, query);
            set(
                Field::Weight,
                decay_between(cumsum, total) * scale_to::<T>(0, 1.0, squares).0,
                beta * factor,
            );
            set(Field::Residual, scale.inverse(), log_decay);
            rows.fields[Field::Output as usize][half] = query_scale.inverse();
            rows.fields[Field::Chunk as usize][half] =
                if Pair(0).row() == 0 { approximate_exp2(total) } else { f32::from_bits(method.0) };
        }
        rows
    }

    /// Writes the warp's rows of `L` and `M`, and its verdict on their conditioning.
    ///
    /// # Safety
    /// The whole warp calls this, and no other warp is using those rows or the verdicts. A barrier has published
    /// the gates, and the terms of the conditioning.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn write_system<T: Half>(
        &self,
        smem: SharedStorage<T>,
        gates: GateVectors,
        tokens: &[Token; 2],
        warp_tile: u32,
    ) {
        let own_block = smem.staging.element(WARP_ROWS * warp_tile, 0);
        let mut sums = [0.0; 4];
        // SAFETY: the whole warp takes each branch together, and writes only its own rows of each tile.
        unsafe {
            for index in 0..FRAGS {
                if index as u32 > warp_tile {
                    break;
                }
                let earlier =
                    PerColumn::<2>::load(gates.cumsum().offset(BLOCK_ROW_BYTES * index as u32));
                let decays = Block::ZERO.map(|pair, at, _| {
                    decay_between(earlier.of(pair)[at], tokens[pair.row_half()].cumsum)
                });
                let decayed = {
                    #[cfg_attr(gpu, inline(always))]
                    |products: Block| products.map(|pair, at, it| it * decays.get(pair)[at])
                };
                let (keys, mut m) = (self.keys.block(index), decayed(self.queries.block(index)));
                let l = decayed(keys).map(|pair, _, it| it * -tokens[pair.row_half()].erasing);
                let mut overlaps = decayed(keys).map(|pair, at, it| it * keys.get(pair)[at]);
                if index as u32 == opaque(warp_tile) {
                    (m, overlaps) = (m.lower(), overlaps.lower());
                    for pair in (0..4).filter(|&pair| pair != 2).map(Pair) {
                        let to = own_block.offset(BLOCK_ROW_BYTES * pair.row() + 4 * pair.column());
                        to.store_u64(bytemuck::cast(l.get(pair)));
                    }
                } else {
                    smem.l.store(warp_tile, index, l.split());
                }
                smem.m.store(warp_tile, index, m.split());
                sums = smem.conditioning().add(sums, index, &overlaps);
            }
            smem.conditioning().write_verdict(tokens, sums, gates.total(), warp_tile);
            sync_warp();
            invert(own_block, smem.l, warp_tile);
        }
    }
}

/// Inverts the identity minus the strictly lower part of `block`, by substitution. Each half of the warp has a
/// column in each lane, and stores one of the two terms of the transpose on the diagonal of `to`.
///
/// # Safety
/// The whole warp calls this, and has written `block`. No other warp is using its rows of `to`.
#[cfg_attr(gpu, inline(always))]
unsafe fn invert(block: SharedPtr, to: SplitTile<bf16>, warp_tile: u32) {
    const SIZE: usize = FRAG_SIZE as usize;
    // Hoisted out of the loop over heads, the lane's column of the identity would spill.
    let lane = lane_afresh(warp_tile);
    let (column, term) = (lane % FRAG_SIZE, lane / FRAG_SIZE);
    let mut inverse = [0.0; SIZE];
    // SAFETY: only lines that hold some of the lower part are loaded, and each lane stores its own row.
    unsafe {
        for row in 0..SIZE {
            inverse[row] = if row as u32 == column { 1.0 } else { 0.0 };
            for quad in 0..SIZE / 4 {
                if 4 * quad < row {
                    let line =
                        block.offset(BLOCK_ROW_BYTES * row as u32 + 16 * quad as u32).load_line();
                    for at in 0..4 {
                        if 4 * quad + at < row {
                            inverse[row] =
                                fma(f32::from_bits(line[at]), inverse[4 * quad + at], inverse[row]);
                        }
                    }
                }
            }
        }
        let first = FRAG_SIZE * warp_tile;
        for pack in 0..2 {
            let mut line = [0; 4];
            for pair in 0..4 {
                let at = 8 * pack + 2 * pair;
                let [high, low] = split_pair::<bf16>([inverse[at], inverse[at + 1]]);
                line[pair] = if term == 0 { high } else { low };
            }
            to.0.after(term).element(first + column, first + 8 * pack as u32).store_line(line);
        }
    }
}

impl Rows {
    /// Writes the records of the warp's tokens. A row's four lanes take its fields in turn.
    ///
    /// # Safety
    /// `records` is writable for a chunk of this many `tokens`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn write_records(&self, records: DevPtr<u8>, tokens: u32, warp_tile: u32) {
        let own = lane_afresh(warp_tile) % 4;
        for half in 0..2 {
            let row = WARP_ROWS * warp_tile + Pair(half).row();
            for round in 0..FIELDS.div_ceil(4) as u32 {
                let (field, mut value) = (4 * round + own, 0.0);
                for index in 0..FIELDS {
                    value = if index as u32 == field { self.fields[index][half] } else { value };
                }
                if (row & !1 < tokens) & (field < FIELDS as u32) {
                    // SAFETY: the chunk has the first of the record's two tokens.
                    unsafe { records.offset::<f32>(Field::offset(field, row).into()).store(value) };
                }
            }
        }
    }
}
