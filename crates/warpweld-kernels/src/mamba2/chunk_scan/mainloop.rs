//! Adds each step's products to a warp's two pieces, and stores them.

use warpweld_simt::hint::{no_unroll, opaque};
use warpweld_simt::math::fma;

use super::decay::between;
use super::params::VECTOR_BYTES;
use super::work_tile::Job;
use crate::element::Half;
use crate::recurrent::tensor::float_or_zero;
use crate::recurrent::math::exp;
use crate::tile::{Pair, PerColumn, FRAG_SIZE, FRAGS, Sums, TILE, Tf32Square, Tile, has_narrow_range};

/// `dA` and `dc` for the columns of a square.
struct Columns {
    earlier: PerColumn<2>,
    steps: PerColumn<2>,
}

impl Columns {
    /// A square of `M` before its mask, from that of `CB` and the `dA` of this lane's two rows.
    #[cfg_attr(gpu, inline(always))]
    fn mixer<T: Half>(&self, cb: [u32; 4], later: [f32; 2]) -> [[f32; 2]; 4] {
        let mut mixer = cb.map(T::widen_pair);
        for pair in (0..4).map(Pair) {
            for at in 0..2 {
                let decay = between(self.earlier.of(pair)[at], later[pair.side()]);
                mixer[pair.0][at] = mixer[pair.0][at] * decay * self.steps.of(pair)[at];
            }
        }
        mixer
    }
}

impl<T: Half, const TWIN: usize> Job<'_, T, TWIN> {
    /// `dA` for this lane's two rows of each piece.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn own_logarithms(&self) -> [[f32; 2]; 2] {
        let load = |piece| {
            let upper = self.vector(self.params.da).at(self.row(piece) + Pair(0).row());
            // SAFETY: the chunk has those rows.
            [upper, upper.at(8)].map(|from| f32::from_bits(unsafe { from.load() }))
        };
        // Twins have the same rows.
        let second = load(1);
        [if TWIN > 0 { second } else { load(0) }, second]
    }

    /// A piece's square of a step's left operand.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn left(&self, step: u32, piece: usize, square: u32) -> [u32; 4] {
        // SAFETY: see the type.
        unsafe { self.stage(step).after(self.half(piece)).square(self.strip(piece), square) }
    }

    #[cfg_attr(gpu, inline(always))]
    fn right(&self, step: u32, piece: usize) -> Tile<T> {
        self.stage(step).after(2 + self.owner(piece))
    }

    /// Replaces those of a piece's sums that stand for channels, as [`Sums::map`] does.
    #[cfg_attr(gpu, inline(always))]
    pub fn update(&self, sums: &mut [Sums; 2], piece: usize, new: impl Fn(Pair, usize, f32) -> f32) {
        let exists = |pair: Pair| !self.is_stub(piece) || pair.pack_column() < FRAG_SIZE;
        sums[piece] =
            sums[piece].map(|pair, at, sum| if exists(pair) { new(pair, at, sum) } else { 0.0 });
    }

    /// Adds 16 terms to both pieces, whose left operands `left` makes. Piece 0 may lie above the diagonal.
    #[cfg_attr(gpu, inline(always))]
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
            sums[1].add_step::<T, FRAGS>(own, |at| right[at]);
            if TWIN > 0 {
                if self.is_stub(0) {
                    return sums[0].add_step::<T, 1>(own, |at| terms(0, at));
                }
                right = [0, 1, 2, 3].map(|at| terms(0, at));
            } else if has_both {
                own = left(0);
            } else {
                return;
            }
            sums[0].add_step::<T, FRAGS>(own, |at| right[at]);
        }
    }

    /// The same in TF32. Each piece loads its own terms, because widened they would not fit.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn add_wide_terms(
        &self,
        [step, square]: [u32; 2],
        has_both: bool,
        left: impl Fn(usize) -> Tf32Square,
        sums: &mut [Sums; 2],
    ) {
        // SAFETY: see the type.
        unsafe {
            let terms = |piece, at| self.right(step, piece).terms::<false>(square, at);
            let own = left(1);
            sums[1].add_step::<T, FRAGS>(own, |at| terms(1, at));
            if self.is_stub(0) {
                sums[0].add_step::<T, 1>(own, |at| terms(0, at));
            } else if TWIN > 0 || has_both {
                let own = if TWIN > 0 { own } else { left(0) };
                sums[0].add_step::<T, FRAGS>(own, |at| terms(0, at));
            }
        }
    }

    /// Adds 64 terms of `C Os`, and scales the sums after the last.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_states(&self, step: u32, later: [[f32; 2]; 2], sums: &mut [Sums; 2]) {
        for square in 0..opaque(FRAGS as u32) {
            no_unroll();
            // SAFETY: see the type.
            unsafe {
                self.add_terms(
                    [step, square],
                    true,
                    #[cfg_attr(gpu, inline(always))]
                    |piece| self.left(step, piece, square),
                    sums,
                )
            }
        }
        if step + 1 == self.state_steps {
            for piece in 0..2 {
                // `between` cannot subtract two infinite sums, and would cap a growing state's
                // decays. NaN sends such rows to the slow path.
                let kept = later[piece]
                    .map(|sum| if (f32::MIN..=0.0).contains(&sum) { exp(sum) } else { f32::NAN });
                self.update(sums, piece, |pair, _, sum| sum * kept[pair.side()]);
            }
        }
    }

    /// Adds those of 64 terms of `M x` that lie on or below the diagonal, and there `D x`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_tokens(&self, step: u32, later: [[f32; 2]; 2], sums: &mut [Sums; 2]) {
        let first = TILE * (step - self.state_steps);
        let squares = ((self.row(1) + FRAG_SIZE).saturating_sub(first) / FRAG_SIZE).min(FRAGS as u32);
        // SAFETY: see the type.
        unsafe {
            for square in 0..squares {
                no_unroll();
                let column = first + FRAG_SIZE * square;
                let vectors = self.vectors(step).offset(4 * FRAG_SIZE * square);
                let earlier = PerColumn::<2>::load(vectors);
                let steps = PerColumn::<2>::load(vectors.offset(VECTOR_BYTES));
                let has_both = self.row(0) >= column;
                let columns = Columns { earlier, steps };
                if has_narrow_range::<T>() {
                    self.add_wide_terms(
                        [step, square],
                        has_both,
                        #[cfg_attr(gpu, inline(always))]
                        |piece| {
                            let cb = self.left(step, piece, square);
                            let mut mixer = columns.mixer::<T>(cb, later[piece]);
                            if self.row(piece) == column {
                                for pair in (0..4).map(Pair) {
                                    let masked = |at| {
                                        if pair.is_lower(at, 0) { mixer[pair.0][at] } else { 0.0 }
                                    };
                                    mixer[pair.0] = [0, 1].map(masked);
                                }
                            }
                            Tf32Square::round(mixer)
                        },
                        sums,
                    );
                    continue;
                }
                self.add_terms(
                    [step, square],
                    has_both,
                    #[cfg_attr(gpu, inline(always))]
                    |piece| {
                        let cb = self.left(step, piece, square);
                        let mut mixer = columns.mixer::<T>(cb, later[piece]).map(T::round_pair);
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
                    let x = self.right(step, piece).rows_afresh(self.strip(piece), step);
                    self.update(sums, piece, |pair, at, sum| fma(d, x.get(pair)[at], sum));
                }
            }
        }
    }
}
