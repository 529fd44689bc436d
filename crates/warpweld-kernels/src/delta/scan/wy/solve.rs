//! Solves a chunk's system for a warp's 16 rows of `Z`, and stores those with the same rows of `N`.

use half::bf16;
use warpweld_simt::hint::opaque;
use warpweld_simt::warp::sync_warp;

use super::smem::SharedStorage;
use super::system::KeyProducts;
use crate::delta::scan::factors::MATRICES;
use crate::element::Half;
use crate::tile::{
    Block, COPY_ITERS, FRAG_SIZE, FRAGS, GlobalTile, PerColumn, SmemTile, Split, SplitTile, TILE,
    has_narrow_range,
};

/// One head's system.
///
/// # Safety
/// The whole CTA calls each method, after the barrier that publishes the system and before the next barrier.
pub(super) struct Solver<T> {
    pub smem: SharedStorage<T>,
    /// The elements of the diagonal of `Z` in this lane's two rows.
    pub diagonal: [f32; 2],
    pub warp_tile: u32,
}

impl<T: Half> Solver<T> {
    /// Computes the warp's rows, and stores them in the chunk's `matrices`, which are aligned and writable.
    /// Unless `SPLITS`, every operand has one term, and so has `Z`.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn run<const SPLITS: bool>(&self, matrices: GlobalTile, products: &mut KeyProducts) {
        // SAFETY: the system is complete. The warp's barrier publishes its staged rows, and only the chunk's
        // tokens are stored.
        unsafe {
            // Each warp has its own code, because branches would keep the products from overlapping. Without
            // `opaque`, each would also have addresses of its own, which would be hoisted and spill.
            match opaque(self.warp_tile) {
                0 => self.substitute::<0, SPLITS>(products),
                1 => self.substitute::<1, SPLITS>(products),
                2 => self.substitute::<2, SPLITS>(products),
                _ => self.substitute::<3, SPLITS>(products),
            }
            sync_warp();
            for tile in 0..MATRICES - u32::from(!SPLITS) {
                let staged = self.smem.staging.after(tile);
                matrices.right(TILE * tile).store_aligned::<T, COPY_ITERS>(staged, self.warp_tile);
            }
        }
    }

    /// Stages the rows of warp tile `FIRST`. The more of `Z` that has, the less of the products it needs.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn substitute<const FIRST: usize, const SPLITS: bool>(
        &self,
        products: &mut KeyProducts,
    ) {
        let (mut z, SharedStorage { l, m, .. }) = ([Split::<bf16>::ZERO; FRAGS], self.smem);
        // SAFETY: the whole warp is here, and loads only blocks on and below the diagonal.
        unsafe {
            for index in 0..FIRST {
                self.stage::<SPLITS>(index, Block::ZERO, None);
            }
            for index in FIRST..FRAGS {
                let mut known = Block::ZERO.map(|pair, at, zero| {
                    let is_diagonal = (index == FIRST) & (pair.row() == pair.column() + at as u32);
                    if is_diagonal { 1.0 } else { zero }
                });
                for earlier in FIRST..FRAGS {
                    if earlier < index {
                        known = l.add_product::<true, SPLITS>(known, &z[earlier], earlier, index);
                    }
                }
                let solved =
                    l.add_product::<false, SPLITS>(Block::ZERO, &known.split(), index, index);
                // Scaling the first block last saves one rounding of the largest elements.
                let factors = if index == FIRST { self.diagonal } else { [1.0; 2] };
                z[index] = solved.map(|pair, _, it| it * factors[pair.row_half()]).split();
                let mut n = Block::ZERO;
                for earlier in FIRST..FRAGS {
                    if earlier <= index {
                        n = m.add_product::<true, SPLITS>(n, &z[earlier], earlier, index);
                    }
                }
                self.stage::<SPLITS>(index, n, Some(z[index]));
            }
        }
        products.forget_after(FIRST);
    }

    /// Stages one block of `N` and of `Z`. The latter is `None` if it is zeros.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn stage<const SPLITS: bool>(&self, index: usize, n: Block, z: Option<Split<bf16>>) {
        let (staging, terms) = (self.smem.staging, self.smem.staging.after(1));
        // SAFETY: the staged rows are this warp's own, and a barrier has published the column scales.
        unsafe {
            staging.store_a(self.warp_tile, index, n.round::<T>());
            if let (true, Some(z)) = (has_narrow_range::<T>(), z) {
                let scales = PerColumn::<2>::load(
                    self.smem.column_scales().offset(4 * FRAG_SIZE * index as u32),
                );
                let scaled = z.sum().map(|pair, at, it| it * scales.of(pair)[at]);
                return SplitTile(terms).store(self.warp_tile, index, scaled.split());
            }
            let z = z.unwrap_or(Split::ZERO);
            if SPLITS {
                SplitTile(SmemTile::at(terms.address())).store(self.warp_tile, index, z);
            } else {
                terms.store_a(self.warp_tile, index, z.high);
            }
        }
    }
}
