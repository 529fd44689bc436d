//! The functions that there are. Each has a bit of [`Function`], and an arm of [`Function::apply`].

use super::arithmetic::Arithmetic;
use crate::choices;

/// Replaces each pack `$i` of the array `$packs`. It is a macro so that the value is certain to be inlined.
macro_rules! for_packs {
    ($packs:ident, |$i:ident| $value:expr) => {
        for $i in 0..$packs.len() {
            $packs[$i] = $value;
        }
    };
}

pub(super) use for_packs;

choices! {
    /// The function of an activation. Each has a bit of its own.
    Function {
        /// `x * sigmoid(x)`. It always has an up input.
        SILU = 1,
        /// `1 / (1 + exp(-x))`. It always has an up input.
        SIGMOID = 2,
        /// GELU by tanh.
        GELU_TANH = 4,
        /// GELU by erf.
        GELU_ERF = 8,
        /// `max(x, 0)²`.
        RELU_SQUARED = 16,
        /// The SwiGLU of gpt-oss, which is the only function of interleaved inputs.
        CLAMPED_SWIGLU = 32,
    }
}

impl Function {
    /// Whether this is `other`. Tests for equality would become a jump table, whose load from constant
    /// memory misses the cache in every short kernel.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn is(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// The function of `N` packs. The tests are made once for all of them. Only a `GENERAL` kernel has the
    /// functions that need an up input.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn apply<T: Arithmetic, const GENERAL: bool, const N: usize>(
        self,
        mut x: [T::Pack; N],
    ) -> [T::Pack; N] {
        if GENERAL && self.is(Self::SILU) {
            for_packs!(x, |i| T::silu(x[i]));
        } else if self.is(Self::GELU_TANH) {
            for_packs!(x, |i| T::gelu_tanh(x[i]));
        } else if self.is(Self::GELU_ERF) {
            for_packs!(x, |i| T::gelu_erf(x[i]));
        } else if GENERAL && self.is(Self::SIGMOID) {
            for_packs!(x, |i| T::sigmoid(x[i]));
        } else {
            for_packs!(x, |i| T::relu(x[i]));
            for_packs!(x, |i| T::mul(x[i], x[i]));
        }
        x
    }
}
