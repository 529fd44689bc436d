//! The arithmetic of the sink: from values to their largest magnitude, their scale and their codes.

use warpweld_simt::global::DevPtr;

use super::blocks::nvfp4_global_scale;
use super::factors::Factors;
use super::format::{Blocking, Code, Quantized, is_finite};
use crate::element::Element;
use crate::matrix::PackCoord;

/// The largest multiplier of an FP8 row, if its scale has a lower bound.
const MAX_FP8_MULTIPLIER: f32 = 448.0 * 512.0;

impl Quantized {
    /// The largest magnitude in some packs of a row or a tile. A global scale takes only finite values.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn amax<T: Element, const N: usize>(&self, y: [T::Pack; N]) -> f32 {
        if self.computes_global_scales != 0 {
            return T::amax(y.map(T::finite_or_nan));
        }
        let measures = self.blocking == Blocking::MEASURE;
        self.scale_amax::<T, N>(if measures { y.map(T::finite_or_nan) } else { y })
    }

    /// The magnitude that a scale is computed from. It skips a NaN if the code can represent one.
    #[cfg_attr(gpu, inline(always))]
    fn scale_amax<T: Element, const N: usize>(&self, y: [T::Pack; N]) -> f32 {
        if self.code == Code::E4M3 { T::amax(y) } else { T::amax_or_nan(y) }
    }

    /// The factors of a row whose largest magnitude is `amax`. The leader stores the row's scale.
    ///
    /// # Safety
    /// [`Self::needs_amax`] is true, and the row exists and has one leader.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn row_factors<T: Element>(
        &self,
        mut factors: Factors,
        row: u32,
        amax: f32,
        leader: bool,
    ) -> Factors {
        // SAFETY: the row has a scale, and only its leader stores it.
        unsafe {
            if self.computes_global_scales == 0 {
                factors.multiplier = self.row_multiplier::<T>(row, amax, leader);
                return factors;
            }
            let global = nvfp4_global_scale(amax);
            if leader {
                self.scale.at(row).store(global.to_bits());
            }
            (factors.multiplier, factors.reciprocal) = (global, 1.0 / global);
            factors
        }
    }

    /// The multiplier of a row of a format that has no blocks. The leader stores the row's scale.
    ///
    /// # Safety
    /// The conditions of [`Self::row_factors`] hold.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn row_multiplier<T: Element>(&self, row: u32, amax: f32, leader: bool) -> f32 {
        if self.blocking == Blocking::MEASURE {
            // SAFETY: the blocking is `MEASURE`.
            return unsafe { self.measure(amax, leader) };
        }
        let restricted = self.restricts_scales != 0 && self.code == Code::E4M3;
        let (floored, largest) = (amax.max(T::AMAX_FLOOR), self.code.largest());
        let or_nan = |factor: f32| if is_finite(amax) { factor } else { f32::NAN };
        if leader {
            let scale = floored / largest;
            let scale = if restricted { scale.max(1.0 / MAX_FP8_MULTIPLIER) } else { scale };
            // SAFETY: a per-token format has a scale for each row, and only this thread stores it.
            unsafe { self.scale.at(row).store(or_nan(scale).to_bits()) };
        }
        let multiplier = largest / floored;
        or_nan(if restricted { multiplier.min(MAX_FP8_MULTIPLIER) } else { multiplier })
    }

    /// The multiplier of a tile whose largest magnitude is `amax`. The leader stores the tile's scale, which
    /// is number `across` of the row of scales that starts at `scales`.
    ///
    /// # Safety
    /// The tile has one leader, and that thread's scale exists.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn tile_multiplier(
        &self,
        scales: DevPtr<u8>,
        across: u32,
        amax: f32,
        leader: bool,
    ) -> f32 {
        // SAFETY: only `MEASURE` measures. Otherwise only the leader stores, to a scale that exists.
        unsafe {
            if self.blocking == Blocking::MEASURE {
                return self.measure(amax, leader);
            }
            self.group_multiplier(amax, self.grid.column(scales, across), leader)
        }
    }

    /// Raises the global scale to `amax`, and returns a multiplier that changes nothing.
    ///
    /// # Safety
    /// The blocking is [`Blocking::MEASURE`], so `scale` is one word that nothing else changes.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn measure(&self, amax: f32, leader: bool) -> f32 {
        if leader {
            // SAFETY: `scale` is one word that only these atomics touch. Magnitudes are ordered as their
            // bits are.
            unsafe { self.scale.max_relaxed_gpu(amax.to_bits()) };
        }
        1.0
    }

    /// Quantizes and stores `N` neighbouring packs from `at` on, if they exist. The scales of their row
    /// start at `scales`.
    ///
    /// # Safety
    /// The packs are this thread's, and `N` is 1 or 2. If it is 2, there are codes unless the sink only
    /// measures. If lanes share a scale, the whole warp calls this, with zeros for packs that do not exist.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn encode<T: Element, const N: usize>(
        &self,
        at: PackCoord,
        mut y: [T::Pack; N],
        factors: &Factors,
        scales: DevPtr<u8>,
    ) {
        // SAFETY: the whole warp is here for a block's shuffles, and codes are stored only if they exist.
        unsafe {
            let multiplier = if self.blocking.spans_lanes() {
                self.block_multiplier::<N>(at, self.scale_amax::<T, N>(y), factors, scales)
            } else {
                // A given scale cannot become NaN, and the conversion would saturate an infinity.
                if self.is_static() && self.code == Code::E4M3 {
                    y = y.map(T::finite_or_nan);
                }
                factors.multiplier
            };
            let has_codes =
                if N == 2 { self.blocking != Blocking::MEASURE } else { self.codes.is_given() };
            if at.exists && has_codes {
                self.store_codes::<N>(at, y.map(T::widen), multiplier);
            }
        }
    }
}
