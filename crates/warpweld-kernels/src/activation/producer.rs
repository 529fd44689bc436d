//! Loads the inputs of an activation, and computes it.

use bytemuck::{Zeroable, cast};

use super::arithmetic::Arithmetic;
use super::params::{ActivationParams, Formula, Function, Second, Source};
use super::portable::clamped_swiglu;
use crate::element::{PACK, add};
use crate::fused::Producer;
use crate::matrix::{Matrix, PackCoord};

/// Produces an activation's values. Unless it is `GENERAL`, there is one input, with no gaps, so the
/// function is GELU or ReLU².
pub(super) struct Activate<'a, const GENERAL: bool>(pub &'a ActivationParams);

impl<const GENERAL: bool> Activate<'_, GENERAL> {
    /// Loads the pack of one input from which the result's pack `at` is computed.
    ///
    /// # Safety
    /// The conditions of [`Producer::load`] hold.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn load_from<T: Arithmetic>(&self, source: &Source, at: PackCoord) -> T::Pack {
        let ActivationParams { common, inputs, .. } = self.0;
        let (entry, head) = (common.batch.rows.split(at.row).0, inputs.head_packs.split(at.pack).0);
        let row = u64::from(at.row).wrapping_mul(source.matrix.row_bytes);
        let row = row.wrapping_add(u64::from(entry).wrapping_mul(source.entry_gap));
        let base = (source.matrix.base.offset::<u8>(row))
            .offset::<u8>(u64::from(at.pack) * u64::from(inputs.pack_bytes))
            .offset(u64::from(head).wrapping_mul(source.head_gap));
        // SAFETY: if the pack exists, the input has its elements at `base`.
        unsafe { Matrix { base, row_bytes: 0 }.load::<T>(PackCoord { pack: 0, ..at }) }
    }

    /// The clamped SwiGLU of two packs whose elements are gate and up in turn.
    #[cfg_attr(gpu, inline(always))]
    fn clamped<T: Arithmetic>(&self, [first, second]: [T::Pack; 2]) -> T::Pack {
        let Formula { factor, limit, .. } = self.0.formula;
        let pairs: [[f32; 2]; PACK] = cast([T::widen(first), T::widen(second)]);
        let mut values = [0.0; PACK];
        for i in 0..PACK {
            values[i] = clamped_swiglu(pairs[i][0], pairs[i][1], factor, limit);
        }
        T::round(values)
    }
}

impl<T: Arithmetic, const GENERAL: bool> Producer<T> for Activate<'_, GENERAL> {
    type Loaded = [T::Pack; 2];

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, at: PackCoord) -> [T::Pack; 2] {
        let ActivationParams { inputs, formula, .. } = self.0;
        let (mut first, mut second) = (at, at);
        second.exists &= formula.second != Second::NONE;
        if let Some(count) = at.elementwise
            && formula.second == Second::INTERLEAVED
        {
            first.elementwise = Some((2 * count).min(PACK as u32));
            second.elementwise = Some((2 * count).saturating_sub(PACK as u32));
        }
        // SAFETY: each input that is given has the elements that this pack is computed from.
        unsafe {
            if !GENERAL {
                return [inputs.first.matrix.load::<T>(at), Zeroable::zeroed()];
            }
            [self.load_from::<T>(&inputs.first, first), self.load_from::<T>(&inputs.second, second)]
        }
    }

    /// Every test here is the same for the whole grid, and is made once for all `N` packs. Zeros give
    /// zeros, as the packs past a row's end need.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn produce<const N: usize>(&self, loaded: [[T::Pack; 2]; N]) -> [T::Pack; N] {
        let Formula { function, second, factor, .. } = self.0.formula;
        let mut x = [T::Pack::zeroed(); N];
        macro_rules! for_packs {
            (|$i:ident| $value:expr) => {
                for $i in 0..N {
                    x[$i] = $value;
                }
            };
        }
        if GENERAL && function == Function::CLAMPED_SWIGLU {
            for_packs!(|i| self.clamped::<T>(loaded[i]));
            return x;
        }
        for_packs!(|i| loaded[i][0]);
        if GENERAL && second == Second::BIAS {
            for_packs!(|i| T::round(add(T::widen(x[i]), T::widen(loaded[i][1]))));
        } else if GENERAL && factor != 1.0 {
            for_packs!(|i| T::scale(x[i], factor));
        }
        match function {
            Function::SILU if GENERAL => for_packs!(|i| T::silu(x[i])),
            Function::SIGMOID if GENERAL => for_packs!(|i| T::sigmoid(x[i])),
            Function::GELU_TANH => for_packs!(|i| T::gelu_tanh(x[i])),
            Function::GELU_ERF => for_packs!(|i| T::gelu_erf(x[i])),
            _ => {
                for_packs!(|i| T::relu(x[i]));
                for_packs!(|i| T::mul(x[i], x[i]));
            }
        }
        if GENERAL && second == Second::UP {
            for_packs!(|i| T::mul(x[i], loaded[i][1]));
        }
        x
    }
}
