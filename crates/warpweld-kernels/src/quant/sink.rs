//! Quantizing, step by step as a walk calls for it.

use core::array::from_fn;

use warpweld_simt::global::DevPtr;

use super::{Blocking, Code, Quantized, Scaling, is_finite};
use crate::element::{Element, PACK};
use crate::matrix::PackCoord;

/// Under minimum scaling, the largest multiplier of a row.
const MOST_FP8_MULTIPLIER: f32 = 448.0 * 512.0;

/// The tensor's numbers, perhaps still on their way.
#[derive(Clone, Copy)]
pub struct Loaded {
    pub(super) scale: f32,
    clamp: [f32; 2],
}

/// What quantizing a row takes, beside the row.
#[derive(Clone, Copy)]
pub struct Factors {
    /// The tensor's, the row's or the tile's.
    pub multiplier: f32,
    /// Of the tensor's multiplier.
    pub(super) reciprocal: f32,
    /// The largest magnitude of an NVFP4 block whose scale is not NaN.
    pub(super) largest_amax: f32,
    clamp: [f32; 2],
}

impl Quantized {
    /// Starts loading the tensor's numbers. Their first use waits, so that is a separate step.
    ///
    /// # Safety
    /// The kernel before has finished.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load(&self) -> Loaded {
        let mut loaded = Loaded { scale: 1.0, clamp: [f32::NEG_INFINITY, f32::INFINITY] };
        // SAFETY: these modes point to one readable `f32`, and a clamp to two.
        unsafe {
            if matches!(self.scaling, Scaling::ENCODE | Scaling::DECODE) {
                loaded.scale = f32::from_bits(self.scale.load());
            }
            if !self.clamp.is_null() {
                loaded.clamp = [0, 1].map(|end| f32::from_bits(self.clamp.at(end).load()));
            }
        }
        loaded
    }

    /// The tensor's multiplier, whichever way its scale was given.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn given_multiplier(&self, loaded: Loaded) -> f32 {
        if self.scaling == Scaling::DECODE { 1.0 / loaded.scale } else { loaded.scale }
    }

    /// What the loaded numbers stand for, for values of type `T`.
    #[cfg_attr(gpu, inline(always))]
    pub fn factors<T: Element>(&self, loaded: Loaded) -> Factors {
        let given = self.given_multiplier(loaded);
        // No decode scale can undo a multiplier of 0 or infinity.
        let is_lost = (given == 0.0) | (given.abs() == f32::INFINITY);
        let multiplier = if is_lost & self.is_static() { f32::NAN } else { given };
        // Tensor cores ignore the sign of an NVFP4 scale, so the global one must be positive. It is
        // infinite when it was made from a tensor of zeros, and zero blocks are still right then.
        let largest_amax = match given {
            f32::INFINITY => 0.0,
            _ if given > 0.0 => f32::MAX,
            _ => f32::NAN,
        };
        let [low, high, ..] = T::widen(T::round(from_fn(|i| loaded.clamp[i % 2])));
        Factors { multiplier, reciprocal: 1.0 / given, largest_amax, clamp: [low, high] }
    }

    /// The largest magnitude in some packs of a row or a tile. A measurement takes only finite values.
    #[cfg_attr(gpu, inline(always))]
    pub fn amax<T: Element, const N: usize>(&self, y: [T::Pack; N]) -> f32 {
        let measures = self.blocking == Blocking::MEASURE;
        self.scale_amax::<T, N>(if measures { y.map(T::finite_or_nan) } else { y })
    }

    /// The magnitude that a scale is made from. It skips a NaN that the code can carry.
    #[cfg_attr(gpu, inline(always))]
    fn scale_amax<T: Element, const N: usize>(&self, y: [T::Pack; N]) -> f32 {
        if self.code == Code::E4M3 { T::amax(y) } else { T::amax_or_nan(y) }
    }

    /// Whether one given scale serves the whole tensor.
    #[cfg_attr(gpu, inline(always))]
    fn is_static(&self) -> bool {
        self.blocking == Blocking::NONE && self.scaling != Scaling::PER_TOKEN
    }

    /// Whether values go through [`Factors::limit`] first.
    #[cfg_attr(gpu, inline(always))]
    pub fn limits(&self) -> bool {
        !self.clamp.is_null() || self.sums_rows()
    }

    /// Whether [`Self::store_sum`] is wanted.
    #[cfg_attr(gpu, inline(always))]
    pub fn sums_rows(&self) -> bool {
        !self.sums.is_null()
    }

    /// Whether [`Self::row_multiplier`] is wanted.
    #[cfg_attr(gpu, inline(always))]
    pub fn needs_amax(&self) -> bool {
        self.scaling == Scaling::PER_TOKEN || self.blocking == Blocking::MEASURE
    }

    /// # Safety
    /// The row exists, and has one leader.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_sum(&self, row: u32, sum: f32, leader: bool) {
        if leader {
            // SAFETY: there is a sum for each row.
            unsafe { self.sums.at(row).store(sum.to_bits()) };
        }
    }

    /// The multiplier of a row whose largest magnitude is `amax`. The leader records the scale.
    ///
    /// # Safety
    /// The row exists, and has one leader.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn row_multiplier<T: Element>(&self, row: u32, amax: f32, leader: bool) -> f32 {
        if self.blocking == Blocking::MEASURE {
            // SAFETY: the caller's duty.
            return unsafe { self.measure(amax, leader) };
        }
        let restricted = self.restricts_scales != 0 && self.code == Code::E4M3;
        let (floored, largest) = (amax.max(T::AMAX_FLOOR), self.code.largest());
        let or_nan = |factor: f32| if is_finite(amax) { factor } else { f32::NAN };
        if leader {
            let scale = floored / largest;
            let scale = if restricted { scale.max(1.0 / MOST_FP8_MULTIPLIER) } else { scale };
            // SAFETY: there is a scale for each row.
            unsafe { self.scale.at(row).store(or_nan(scale).to_bits()) };
        }
        let multiplier = largest / floored;
        or_nan(if restricted { multiplier.min(MOST_FP8_MULTIPLIER) } else { multiplier })
    }

    /// The same for tile number `across` of the rows whose scales are at `scales`.
    ///
    /// # Safety
    /// The tile has one leader, for which that scale exists.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn tile_multiplier(
        &self,
        scales: DevPtr<u8>,
        across: u32,
        amax: f32,
        leader: bool,
    ) -> f32 {
        // SAFETY: the caller's duty.
        unsafe {
            if self.blocking == Blocking::MEASURE {
                return self.measure(amax, leader);
            }
            self.group_multiplier(amax, self.grid.column(scales, across), leader)
        }
    }

    /// # Safety
    /// `scale` is one word, which only this changes during the kernel.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn measure(&self, amax: f32, leader: bool) -> f32 {
        if leader {
            // SAFETY: the caller's duty. Magnitudes are ordered as their bits are.
            unsafe { self.scale.max_relaxed_gpu(amax.to_bits()) };
        }
        1.0
    }

    /// Quantizes and stores `N` neighbouring packs from `at` on, if they exist. `scales` is
    /// [`super::ScaleGrid::row`].
    ///
    /// # Safety
    /// The slots are this thread's, and `N` is 1 or 2. If a scale spans lanes, the whole warp calls
    /// this, with zeros for slots that do not exist.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store<T: Element, const N: usize>(
        &self,
        at: PackCoord,
        mut y: [T::Pack; N],
        factors: &Factors,
        scales: DevPtr<u8>,
    ) {
        // SAFETY: the caller's duty.
        unsafe {
            let multiplier = if self.blocking.spans_lanes() {
                self.block_multiplier::<N>(at, self.scale_amax::<T, N>(y), factors, scales)
            } else {
                // A given scale cannot become NaN, and the cast would saturate an infinity.
                if self.is_static() && self.code == Code::E4M3 {
                    y = y.map(T::finite_or_nan);
                }
                factors.multiplier
            };
            if at.exists && self.codes.is_given() {
                self.store_codes::<N>(at, y.map(T::widen), multiplier);
            }
        }
    }
}

impl Factors {
    /// Clamps a pack, letting NaN through. Elements past the row's end stay 0. Bounds that are NaN or
    /// in the wrong order make it all NaN.
    #[cfg_attr(gpu, inline(always))]
    pub fn limit<T: Element>(&self, at: PackCoord, y: T::Pack) -> T::Pack {
        let ([low, high], mut y) = (self.clamp, T::widen(y));
        for i in 0..PACK {
            let raised = if y[i] < low { low } else { y[i] };
            let clamped = if raised > high { high } else { raised };
            y[i] =
                if at.elementwise.is_none_or(|count| (i as u32) < count) { clamped } else { 0.0 };
        }
        T::round(if low <= high { y } else { [f32::NAN; PACK] })
    }
}

/// A pack's share of its row's sum. `row::reduce` fixes the order from here on.
#[cfg_attr(gpu, inline(always))]
pub fn sum_of_values<T: Element>(y: T::Pack) -> f32 {
    let y = T::widen(y);
    (y[0] + y[2] + y[4] + y[6]) + (y[1] + y[3] + y[5] + y[7])
}
