//! Adds each step's products to a warp's two accumulators.

use warpweld_simt::hint::{no_unroll, opaque};
use warpweld_simt::math::fma;

use super::decay::decay_between;
use super::params::VECTOR_BYTES;
use super::work_tile::WorkTile;
use crate::element::Half;
use crate::recurrent::math::exp;
use crate::recurrent::tensor::float_or_zero;
use crate::tile::{
    Accumulator, FRAG_SIZE, FRAGS, Pair, PerColumn, SmemTile, TILE, Tf32Fragment, has_narrow_range,
};

/// `dA` and `dc` for the columns of one fragment.
struct Columns {
    column_cumsum: PerColumn<2>,
    deltas: PerColumn<2>,
}

impl Columns {
    /// Computes a fragment of `M`, before its mask, from that fragment of `CB` and the `dA` of this
    /// lane's two rows.
    #[cfg_attr(gpu, inline(always))]
    fn m_values<T: Half>(&self, cb: [u32; 4], row_cumsum: [f32; 2]) -> [[f32; 2]; 4] {
        let mut m_values = cb.map(T::widen_pair);
        for pair in (0..4).map(Pair) {
            for at in 0..2 {
                let decay =
                    decay_between(self.column_cumsum.of(pair)[at], row_cumsum[pair.row_half()]);
                m_values[pair.0][at] = m_values[pair.0][at] * decay * self.deltas.of(pair)[at];
            }
        }
        m_values
    }
}

impl<T: Half, const TAIL_FRAGS: usize> WorkTile<'_, T, TAIL_FRAGS> {
    /// Loads `dA` for this lane's two rows of each part.
    ///
    /// # Safety
    /// The operands are valid.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn row_cumsums(&self) -> [[f32; 2]; 2] {
        let load = |part| {
            let upper = self.vector(self.params.da).at(self.row(part) + Pair(0).row());
            // SAFETY: `dA` has every row of the chunk, even those past the sequence's end.
            [upper, upper.at(8)].map(|from| f32::from_bits(unsafe { from.load() }))
        };
        // If both head tiles are in one head, the two parts have the same rows.
        let second = load(1);
        [if TAIL_FRAGS > 0 { second } else { load(0) }, second]
    }

    /// Loads one fragment of a step's A operand, for a part.
    ///
    /// # Safety
    /// The whole warp calls this, while it holds the step's stage.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn left(&self, step: u32, part: usize, fragment: u32) -> [u32; 4] {
        // SAFETY: the whole warp holds the stage, whose loads have been published.
        unsafe { self.stage(step).after(self.half(part)).load_a(self.warp_tile(part), fragment) }
    }

    /// The tile with a step's B operand, for a part.
    #[cfg_attr(gpu, inline(always))]
    fn right(&self, step: u32, part: usize) -> SmemTile<T> {
        self.stage(step).after(2 + self.owner(part))
    }

    /// Applies [`Accumulator::map`] to a part, but zeroes the columns that a narrow part does not
    /// have.
    #[cfg_attr(gpu, inline(always))]
    pub fn update(
        &self,
        acc: &mut [Accumulator; 2],
        part: usize,
        new: impl Fn(Pair, usize, f32) -> f32,
    ) {
        let exists = |pair: Pair| !self.is_narrow(part) || pair.pack_column() < FRAG_SIZE;
        acc[part] =
            acc[part].map(|pair, at, sum| if exists(pair) { new(pair, at, sum) } else { 0.0 });
    }

    /// Adds one K step of 16 to both parts. `left` makes a part's A fragment. Unless `has_both`,
    /// part 0 lies above the diagonal and is skipped.
    ///
    /// # Safety
    /// The whole warp calls this with the same arguments, while it holds the step's stage.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn mma_both(
        &self,
        [step, fragment]: [u32; 2],
        has_both: bool,
        left: impl Fn(usize) -> [u32; 4],
        acc: &mut [Accumulator; 2],
    ) {
        // SAFETY: the whole warp holds the step's stage, and takes the same branches to each
        // `ldmatrix` and `mma`.
        unsafe {
            let load_b = |part, at| self.right(step, part).load_b::<false>(fragment, at);
            let (mut own, mut right) = (left(1), [0, 1, 2, 3].map(|at| load_b(1, at)));
            acc[1].mma_step::<T, FRAGS>(own, |at| right[at]);
            if TAIL_FRAGS > 0 {
                if self.is_narrow(0) {
                    return acc[0].mma_step::<T, 1>(own, |at| load_b(0, at));
                }
                right = [0, 1, 2, 3].map(|at| load_b(0, at));
            } else if has_both {
                own = left(0);
            } else {
                return;
            }
            acc[0].mma_step::<T, FRAGS>(own, |at| right[at]);
        }
    }

    /// [`Self::mma_both`] in TF32. Each part loads its own B fragments, because once widened they
    /// would not fit in registers.
    ///
    /// # Safety
    /// The whole warp calls this with the same arguments, while it holds the step's stage.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn mma_both_tf32(
        &self,
        [step, fragment]: [u32; 2],
        has_both: bool,
        left: impl Fn(usize) -> Tf32Fragment,
        acc: &mut [Accumulator; 2],
    ) {
        // SAFETY: the whole warp holds the step's stage, and takes the same branches to each
        // `ldmatrix` and `mma`.
        unsafe {
            let load_b = |part, at| self.right(step, part).load_b::<false>(fragment, at);
            let own = left(1);
            acc[1].mma_step::<T, FRAGS>(own, |at| load_b(1, at));
            if self.is_narrow(0) {
                acc[0].mma_step::<T, 1>(own, |at| load_b(0, at));
            } else if TAIL_FRAGS > 0 || has_both {
                let own = if TAIL_FRAGS > 0 { own } else { left(0) };
                acc[0].mma_step::<T, FRAGS>(own, |at| load_b(0, at));
            }
        }
    }

    /// Adds 64 terms of `C Os`. After the last such step, this multiplies the accumulators by
    /// `exp(dA)`.
    ///
    /// # Safety
    /// The whole warp calls this, while it holds the step's stage.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_states(
        &self,
        step: u32,
        row_cumsum: [[f32; 2]; 2],
        acc: &mut [Accumulator; 2],
    ) {
        for fragment in 0..opaque(FRAGS as u32) {
            no_unroll();
            // SAFETY: the whole warp holds the step's stage, and takes the same branches to each
            // `ldmatrix` and `mma`.
            unsafe {
                self.mma_both(
                    [step, fragment],
                    true,
                    #[cfg_attr(gpu, inline(always))]
                    |part| self.left(step, part, fragment),
                    acc,
                )
            }
        }
        if step + 1 == self.state_steps {
            for part in 0..2 {
                // `decay_between` cannot subtract two infinite sums, and would cap the decays of a
                // growing state. NaN sends such rows to the slow path.
                let state_decays = row_cumsum[part]
                    .map(|sum| if (f32::MIN..=0.0).contains(&sum) { exp(sum) } else { f32::NAN });
                self.update(acc, part, |pair, _, sum| sum * state_decays[pair.row_half()]);
            }
        }
    }

    /// Adds those of 64 terms of `M x` that lie on or below the diagonal. The step that has the
    /// diagonal also adds `D x`.
    ///
    /// # Safety
    /// The whole warp calls this, while it holds the step's stage.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_tokens(
        &self,
        step: u32,
        row_cumsum: [[f32; 2]; 2],
        acc: &mut [Accumulator; 2],
    ) {
        let first = TILE * (step - self.state_steps);
        let fragments =
            ((self.row(1) + FRAG_SIZE).saturating_sub(first) / FRAG_SIZE).min(FRAGS as u32);
        // SAFETY: the whole warp holds the step's stage, and takes the same branches to each
        // `ldmatrix` and `mma`.
        unsafe {
            for fragment in 0..fragments {
                no_unroll();
                let column = first + FRAG_SIZE * fragment;
                let vectors = self.vectors(step).offset(4 * FRAG_SIZE * fragment);
                let column_cumsum = PerColumn::<2>::load(vectors);
                let deltas = PerColumn::<2>::load(vectors.offset(VECTOR_BYTES));
                let has_both = self.row(0) >= column;
                let columns = Columns { column_cumsum, deltas };
                if has_narrow_range::<T>() {
                    self.mma_both_tf32(
                        [step, fragment],
                        has_both,
                        #[cfg_attr(gpu, inline(always))]
                        |part| {
                            let cb = self.left(step, part, fragment);
                            let mut m_values = columns.m_values::<T>(cb, row_cumsum[part]);
                            if self.row(part) == column {
                                for pair in (0..4).map(Pair) {
                                    let masked = |at| {
                                        if pair.is_lower(at, 0) {
                                            m_values[pair.0][at]
                                        } else {
                                            0.0
                                        }
                                    };
                                    m_values[pair.0] = [0, 1].map(masked);
                                }
                            }
                            Tf32Fragment::round(m_values)
                        },
                        acc,
                    );
                    continue;
                }
                self.mma_both(
                    [step, fragment],
                    has_both,
                    #[cfg_attr(gpu, inline(always))]
                    |part| {
                        let cb = self.left(step, part, fragment);
                        let mut m_values =
                            columns.m_values::<T>(cb, row_cumsum[part]).map(T::round_pair);
                        if self.row(part) == column {
                            for pair in (0..4).map(Pair) {
                                m_values[pair.0] &= pair.lower_mask(0);
                            }
                        }
                        m_values
                    },
                    acc,
                );
            }
            for part in 0..2 {
                if !self.params.d.is_null() && self.row(part).wrapping_sub(first) < TILE {
                    let d = float_or_zero(self.params.d, self.head);
                    let x = self.right(step, part).load_rows_afresh(self.warp_tile(part), step);
                    self.update(acc, part, |pair, at, sum| fma(d, x.get(pair)[at], sum));
                }
            }
        }
    }
}
