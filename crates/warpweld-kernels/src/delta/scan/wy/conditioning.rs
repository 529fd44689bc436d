//! Estimates how much a chunk amplifies rounding errors, and chooses its [`Method`] by that.
//!
//! Let a token's *rate* `b` be `beta` times the squared length of its key. Along that key, the token adds `b²` times
//! the square of its value to the square of the state, and takes `b (2 - b)` of the latter away. A row's *gain* and
//! *loss* sum those two over its token and all earlier ones, times their decays and the squared cosines of their keys.
//!
//! - The gain over the loss is the *growth*: how much the square of the state comes to exceed that of a value. The
//!   squared error from rounding the residuals is in proportion to it.
//! - The mean of the two, without the row's own rate, is the *overlap*: how much earlier updates cancel with this one.
//!
//! Rows count by `b²`, as their updates do.

use half::bf16;
use warpweld_simt::math::{approximate_exp2, approximate_reciprocal, fma};
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::warp::{WARP_SIZE, lane_id, warp_shuffle_xor};

use crate::delta::scan::factors::Method;
use crate::element::Half;
use crate::recurrent::scheduler::lane_afresh;
use crate::tile::{Block, FRAG_SIZE, OperandA, Pair, TILE, WARP_ROWS, WARP_TILES, power_of_two};

/// The most growth for two terms. At this growth, the relative errors in bf16 are about 8e-3.
const MAX_GROWTH: f32 = 10.0;
/// The most `(1 + growth) (1 + 2 overlap)` for one term. There, the relative errors in bf16 are about 5e-3.
const MAX_CANCELLATION: f32 = 2.75;
/// A rate over 2 diverges. This one amplifies less in a chunk than the scales of f16 allow, and leaves room for
/// keys that were rounded after their norm.
const MAX_RATE: f32 = 2.05;
/// The least loss that a row counts with, so that one token alone seldom decides.
const MIN_LOSS: f32 = 1.0 / 64.0;
const VERDICTS_AT: u32 = 4 * TILE;

/// One token's numbers.
#[derive(Clone, Copy, Default)]
pub(super) struct Token {
    /// `beta` times the squared factor of the key.
    pub erasing: f32,
    /// The sum of the key's squares.
    pub squares: f32,
    pub log_decay: f32,
    pub cumsum: f32,
}

/// In shared memory, each token's terms of the gain and the loss in bf16, and then each warp's verdict.
#[derive(Clone, Copy)]
pub(super) struct Conditioning(pub SharedPtr);

impl Conditioning {
    pub const BYTES: u32 = VERDICTS_AT + 8 * WARP_TILES as u32;

    /// Where an even token's term lies, before that of the next. `which` is 0 for the gain, and 1 for the loss.
    #[cfg_attr(gpu, inline(always))]
    fn pair(self, token: u32, which: u32) -> SharedPtr {
        self.0.offset(4 * (token + which))
    }

    /// Writes the terms of the warp's tokens.
    ///
    /// # Safety
    /// The whole warp calls this, and no warp is reading the terms.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn write_terms(self, tokens: &[Token; 2], warp_tile: u32) {
        let which = lane_afresh(warp_tile) % 4;
        for half in 0..2 {
            let (Token { erasing, squares, .. }, row) =
                (tokens[half], WARP_ROWS * warp_tile + Pair(half).row());
            let term =
                erasing * if which == 0 { erasing * squares } else { fma(-erasing, squares, 2.0) };
            if which < 2 {
                let to = self.pair(row & !1, which).offset(2 * (row % 2));
                // SAFETY: each lane stores its own element.
                unsafe { to.store_u16(bf16::round_pair([term; 2]) as u16) };
            }
        }
    }

    /// Adds one block of columns to the gain and the loss of this lane's two rows. `overlaps` has the squared
    /// products of the keys, times the decays.
    ///
    /// # Safety
    /// The whole warp calls this, and a barrier has published the terms.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add(self, sums: [f32; 4], index: usize, overlaps: &Block) -> [f32; 4] {
        // The product's even columns are the gain and its odd ones the loss, so every lane gets both.
        let first = self.pair(FRAG_SIZE * index as u32 + Pair(0).column(), Pair(0).row() % 2);
        // SAFETY: the terms are complete, and the whole warp reaches the `mma`.
        unsafe {
            let terms = [first.load_f32(), first.offset(4 * 8).load_f32()];
            overlaps.round::<bf16>().multiply::<bf16>(sums, terms.map(f32::to_bits))
        }
    }

    /// Writes by how much the warp's rows exceed each of the two limits. `total` is the chunk's last cumulative sum.
    ///
    /// # Safety
    /// The whole warp calls this, and no warp is reading the verdicts.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn write_verdict(
        self,
        tokens: &[Token; 2],
        sums: [f32; 4],
        total: f32,
        warp_tile: u32,
    ) {
        let (mut excess, forgotten) = ([0.0; 2], 1.0 + MIN_LOSS - approximate_exp2(2.0 * total));
        for half in 0..2 {
            let Token { erasing, squares, log_decay, cumsum } = tokens[half];
            let (rate, inverse) =
                (erasing * squares, approximate_reciprocal(squares.max(power_of_two(-100))));
            let (gain, loss) = (sums[2 * half] * inverse, sums[2 * half + 1] * inverse);
            let growth = gain * approximate_reciprocal(loss.max(0.0) + forgotten);
            let cancellation = (1.0 + growth) * (1.0 + gain + loss - 2.0 * rate);
            // The residuals have only what is left of the state at their token.
            let in_residuals = growth * approximate_exp2(2.0 * cumsum);
            // The bound on `erasing` keeps the matrices far from overflowing.
            let is_stable = (log_decay <= 0.0)
                & (0.0..=MAX_RATE).contains(&rate)
                & (0.0..power_of_two(40)).contains(&erasing);
            let weight = if is_stable { rate * rate } else { f32::NAN };
            excess[0] = fma(weight, in_residuals - MAX_GROWTH, excess[0]);
            excess[1] = fma(weight, cancellation - MAX_CANCELLATION, excess[1]);
        }
        // SAFETY: the whole warp reaches the shuffles, and one lane stores the warp's own verdict.
        unsafe {
            for bit in 2..WARP_SIZE.ilog2() {
                for at in 0..2 {
                    excess[at] += warp_shuffle_xor(excess[at], 1 << bit);
                }
            }
            if lane_id() == 0 {
                self.0.offset(VERDICTS_AT + 8 * warp_tile).store_u64(bytemuck::cast(excess));
            }
        }
    }

    /// The cheapest method that is precise enough. NaN exceeds every limit.
    ///
    /// # Safety
    /// A barrier has published the verdicts.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn method(self, allows_one_term: bool) -> Method {
        let first = self.0.offset(VERDICTS_AT);
        // SAFETY: all four warps have written their verdicts.
        let verdicts: [[f32; 2]; WARP_TILES] =
            bytemuck::cast(unsafe { [first.load_line(), first.offset(16).load_line()] });
        let holds = |at: usize| {
            verdicts[0][at] + verdicts[1][at] + (verdicts[2][at] + verdicts[3][at]) <= 0.0
        };
        match (holds(0), allows_one_term & holds(1)) {
            (true, true) => Method::ONE_TERM,
            (true, false) => Method::TWO_TERMS,
            (false, _) => Method::SEQUENTIAL,
        }
    }
}
