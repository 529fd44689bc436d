//! Loads the inputs of an activation, and computes it.

use bytemuck::{Zeroable, cast};
use warpweld_simt::global::DevPtr;
use warpweld_simt::math::wide_product;

use super::arithmetic::Arithmetic;
use super::functions::{Function, for_packs};
use super::params::{ActivationParams, Formula, Inputs, Second, Source};
use super::portable::clamped_swiglu;
use crate::element::PACK;
use crate::fused::Producer;
use crate::matrix::{Matrix, PackCoord};

/// Produces an activation's values. Unless it is `GENERAL`, there is one input, with no gaps, so the
/// function is GELU or ReLU².
pub(super) struct Activate<'a, const GENERAL: bool>(pub &'a ActivationParams);

impl<const GENERAL: bool> Activate<'_, GENERAL> {
    /// Where one input has the elements from which the result's pack `at` is computed.
    #[cfg_attr(gpu, inline(always))]
    fn address<T>(&self, source: &Source, at: PackCoord) -> DevPtr<u16> {
        if !GENERAL {
            return source.matrix.address::<T>(at).cast();
        }
        let ActivationParams { common, inputs, .. } = self.0;
        let (entry, head) = (common.batch.rows.split(at.row).0, inputs.head_packs.split(at.pack).0);
        let further = |from: DevPtr<u16>, count: u32, bytes: u64| -> DevPtr<u16> {
            from.offset(u64::from(count).wrapping_mul(bytes))
        };
        let row = further(source.matrix.base.cast(), at.row, source.matrix.row_bytes);
        let row = further(row, entry, source.entry_gap);
        further(row.offset(wide_product(at.pack, inputs.pack_bytes)), head, source.head_gap)
    }

    #[cfg_attr(gpu, inline(always))]
    fn has_second(&self) -> bool {
        GENERAL && self.0.formula.second != Second::NONE
    }
}

/// The clamped SwiGLU of two packs whose elements are gate and up in turn.
#[cfg_attr(gpu, inline(always))]
fn clamped<T: Arithmetic>(formula: &Formula, [first, second]: [T::Pack; 2]) -> T::Pack {
    let pairs: [[f32; 2]; PACK] = cast([T::widen(first), T::widen(second)]);
    let mut values = [0.0; PACK];
    for i in 0..PACK {
        values[i] = clamped_swiglu(pairs[i][0], pairs[i][1], formula.factor, formula.limit);
    }
    T::round(values)
}

impl<T: Arithmetic, const GENERAL: bool> Producer<T> for Activate<'_, GENERAL> {
    type Loaded = [T::Pack; 2];

    #[cfg_attr(gpu, inline(always))]
    unsafe fn prefetch(&self, at: PackCoord) {
        let Inputs { first, second, .. } = &self.0.inputs;
        // SAFETY: each input that is given has the elements that this pack is computed from.
        unsafe {
            self.address::<T>(first, at).prefetch_if(at.exists);
            if GENERAL {
                self.address::<T>(second, at).prefetch_if(at.exists & self.has_second());
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, at: PackCoord) -> [T::Pack; 2] {
        let ActivationParams { common, inputs, formula } = self.0;
        let mut counts = [at.elementwise; 2];
        if let Some(count) = at.elementwise
            && formula.second == Second::INTERLEAVED
        {
            let first = (2 * count).min(PACK as u32);
            counts = [Some(first), Some(2 * count - first)];
        }
        let mut loaded = [T::Pack::zeroed(); 2];
        for i in 0..1 + usize::from(GENERAL) {
            let base = self.address::<T>([&inputs.first, &inputs.second][i], at);
            let exists = at.exists & (i == 0 || self.has_second());
            let there =
                PackCoord { exists, elementwise: counts[i], ..common.rows.shape.coord(0, 0, true) };
            // SAFETY: each input that is given has the elements that this pack is computed from.
            loaded[i] = unsafe { Matrix { base: base.cast(), row_bytes: 0 }.load::<T>(there) };
        }
        loaded
    }

    /// Every test here is the same for the whole grid, and is made once for all `N` packs. Zeros give
    /// zeros, as the packs past a row's end need.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn produce<const N: usize>(&self, loaded: [[T::Pack; 2]; N]) -> [T::Pack; N] {
        let Formula { function, second, factor, .. } = self.0.formula;
        let mut x = [T::Pack::zeroed(); N];
        if GENERAL && function.is(Function::CLAMPED_SWIGLU) {
            for_packs!(x, |i| clamped::<T>(&self.0.formula, loaded[i]));
            return x;
        }
        for_packs!(x, |i| loaded[i][0]);
        if GENERAL && second == Second::BIAS {
            for_packs!(x, |i| T::add(x[i], loaded[i][1]));
        } else if GENERAL && factor != 1.0 {
            for_packs!(x, |i| T::map(x[i], |x| x * factor));
        }
        x = function.apply::<T, GENERAL, N>(x);
        if GENERAL && second == Second::UP {
            for_packs!(x, |i| T::mul(x[i], loaded[i][1]));
        }
        x
    }
}

/// Produces the clamped SwiGLU of whole packs with no gaps, so that one address serves all of a thread's loads.
pub(super) struct Clamped<'a>(pub &'a ActivationParams);

impl Clamped<'_> {
    /// The two packs of the input from which the result's pack `at` is computed.
    #[cfg_attr(gpu, inline(always))]
    fn halves(at: PackCoord) -> [PackCoord; 2] {
        [0, 1].map(|i| PackCoord { pack: 2 * at.pack + i, constant: 2 * at.constant + i, ..at })
    }
}

impl<T: Arithmetic> Producer<T> for Clamped<'_> {
    type Loaded = [T::Pack; 2];

    #[cfg_attr(gpu, inline(always))]
    unsafe fn prefetch(&self, at: PackCoord) {
        let from = self.0.inputs.first.matrix.address::<T>(Self::halves(at)[0]);
        // SAFETY: the input has two packs for each of the result's.
        unsafe { from.cast::<u16>().prefetch_if(at.exists) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, at: PackCoord) -> [T::Pack; 2] {
        let (input, [first, second]) = (&self.0.inputs.first.matrix, Self::halves(at));
        // SAFETY: the input has two packs for each of the result's.
        unsafe { [input.load::<T>(first), input.load::<T>(second)] }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn produce<const N: usize>(&self, loaded: [[T::Pack; 2]; N]) -> [T::Pack; N] {
        let mut x = [T::Pack::zeroed(); N];
        for_packs!(x, |i| clamped::<T>(&self.0.formula, loaded[i]));
        x
    }
}

/// Computes each pack of another producer as soon as it is loaded, which frees the registers of its inputs.
pub(super) struct Eager<P>(pub P);

impl<T: Arithmetic, const GENERAL: bool> Producer<T> for Eager<Activate<'_, GENERAL>> {
    type Loaded = T::Pack;

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, at: PackCoord) -> T::Pack {
        // SAFETY: the inner producer has the same inputs, and needs no opening.
        unsafe { Producer::<T>::produce(&self.0, [Producer::<T>::load(&self.0, at)])[0] }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn produce<const N: usize>(&self, loaded: [T::Pack; N]) -> [T::Pack; N] {
        loaded
    }
}
