//! The activations' functions on a pack of each type.

use core::array::from_fn;

use half::{bf16, f16};
use warpweld_simt::math::{max_or_nan, mul, mul_bf16x2, mul_f16x2, relu_bf16x2, relu_f16x2};

use super::approximate::{self, Native};
use super::portable;
use crate::element::{Element, PACK};

/// Rounds a formula of each element `$x` of a pack of `$type`. It is a macro so that the formula is
/// certain to be inlined.
macro_rules! map {
    ($type:ty, $pack:expr, |$x:ident| $formula:expr) => {{
        let mut values = <$type>::widen($pack);
        for i in 0..PACK {
            let $x = values[i];
            values[i] = $formula;
        }
        <$type as Element>::round(values)
    }};
}

/// A type that activations are computed for. Each function rounds its results to the type.
pub trait Arithmetic: Element {
    /// `a * b`.
    fn mul(a: Self::Pack, b: Self::Pack) -> Self::Pack;

    /// `max(x, 0)`, or NaN for NaN.
    fn relu(pack: Self::Pack) -> Self::Pack;

    /// Any formula of each element.
    #[cfg_attr(gpu, inline(always))]
    fn map(pack: Self::Pack, formula: impl Fn(f32) -> f32) -> Self::Pack {
        map!(Self, pack, |x| formula(x))
    }

    /// `1 / (1 + exp(-x))`.
    #[cfg_attr(gpu, inline(always))]
    fn sigmoid(pack: Self::Pack) -> Self::Pack {
        map!(Self, pack, |x| portable::sigmoid(x))
    }

    /// `x * sigmoid(x)`.
    #[cfg_attr(gpu, inline(always))]
    fn silu(pack: Self::Pack) -> Self::Pack {
        map!(Self, pack, |x| portable::silu(x))
    }

    /// GELU by tanh.
    #[cfg_attr(gpu, inline(always))]
    fn gelu_tanh(pack: Self::Pack) -> Self::Pack {
        map!(Self, pack, |x| portable::gelu_tanh(x))
    }

    /// GELU by erf.
    #[cfg_attr(gpu, inline(always))]
    fn gelu_erf(pack: Self::Pack) -> Self::Pack {
        map!(Self, pack, |x| portable::gelu_erf(x))
    }
}

macro_rules! by_pairs {
    ($mul:ident, $relu:ident) => {
        #[cfg_attr(gpu, inline(always))]
        fn mul([a]: Self::Pack, [b]: Self::Pack) -> Self::Pack {
            [from_fn(|i| $mul(a[i], b[i]))]
        }

        #[cfg_attr(gpu, inline(always))]
        fn relu([pairs]: Self::Pack) -> Self::Pack {
            [pairs.map($relu)]
        }
    };
}

impl Arithmetic for f16 {
    by_pairs!(mul_f16x2, relu_f16x2);
}

impl Arithmetic for bf16 {
    by_pairs!(mul_bf16x2, relu_bf16x2);

    #[cfg_attr(gpu, inline(always))]
    fn sigmoid(pack: Self::Pack) -> Self::Pack {
        map!(Self, pack, |x| approximate::sigmoid(x, Native))
    }

    #[cfg_attr(gpu, inline(always))]
    fn silu(pack: Self::Pack) -> Self::Pack {
        map!(Self, halved(pack), |half| approximate::silu(half, Native))
    }

    #[cfg_attr(gpu, inline(always))]
    fn gelu_tanh(pack: Self::Pack) -> Self::Pack {
        map!(Self, halved(pack), |half| approximate::gelu_tanh(half, Native))
    }

    #[cfg_attr(gpu, inline(always))]
    fn gelu_erf(pack: Self::Pack) -> Self::Pack {
        map!(Self, halved(pack), |half| approximate::gelu_erf(half, Native))
    }
}

#[cfg_attr(gpu, inline(always))]
fn halved(pack: <bf16 as Element>::Pack) -> <bf16 as Element>::Pack {
    const HALVES: u32 = bf16::from_f32_const(0.5).to_bits() as u32 * 0x1_0001;
    <bf16 as Arithmetic>::mul(pack, [[HALVES; 4]])
}

impl Arithmetic for f32 {
    #[cfg_attr(gpu, inline(always))]
    fn mul(a: Self::Pack, b: Self::Pack) -> Self::Pack {
        let (a, b) = (Self::widen(a), Self::widen(b));
        <Self as Element>::round(from_fn(|i| mul(a[i], b[i])))
    }

    #[cfg_attr(gpu, inline(always))]
    fn relu(pack: Self::Pack) -> Self::Pack {
        map!(Self, pack, |x| max_or_nan(x, 0.0))
    }
}
