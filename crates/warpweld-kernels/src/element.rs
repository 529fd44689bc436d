//! Storage types, and the pack: the eight neighbouring elements that a thread handles at once.

use core::array::from_fn;
use core::ops::IndexMut;

use bytemuck::{Pod, cast};
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::matrix::Operand;
use warpweld_simt::{convert, math, multimem};

// The table of kernels finds its input types here, under the names that end their symbols.
pub(crate) use {core::primitive::f32, half::bf16, half::f16};

/// The type of a kernel's input, by which the host looks the kernel up in the [table](crate::table).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DType {
    /// `f16`.
    F16,
    /// `bf16`.
    Bf16,
    /// `f32`.
    F32,
    /// FP8 with 4 exponent bits.
    E4m3,
}

/// A type of input that kernels can be compiled for.
pub trait Input {
    /// The same type as a value.
    const DTYPE: DType;
    /// The type in which a kernel holds the input's values.
    type Value: Element;
}

/// FP8 as a type of input. Kernels decode it to `f32`.
#[allow(non_camel_case_types)]
pub struct e4m3;

macro_rules! inputs {
    ($($type:ty: $dtype:ident, $value:ty;)*) => {$(
        impl Input for $type {
            const DTYPE: DType = DType::$dtype;
            type Value = $value;
        }
    )*};
}

inputs! {
    f16: F16, f16;
    bf16: Bf16, bf16;
    f32: F32, f32;
    e4m3: E4m3, f32;
}

/// The number of elements in a pack, whatever their type.
pub const PACK: usize = 8;

/// A pack that has been widened to `f32`.
pub type Floats = [f32; PACK];

/// A type in which activations are stored.
pub trait Element: Pod {
    /// A pack as it lies in memory.
    type Pack: Pod + IndexMut<usize, Output = Line>;
    /// The number of 16-byte lines in a pack.
    const LINES: usize = size_of::<Self::Pack>() / size_of::<Line>();
    /// 1e-6 rounded to this type: the smallest magnitude that a per-token scale is computed from.
    const AMAX_FLOOR: f32;

    /// Widens a pack exactly.
    fn widen(pack: Self::Pack) -> Floats;

    /// Rounds a pack to nearest, ties to even.
    fn round(values: Floats) -> Self::Pack;

    /// Adds two packs. The bits are those of adding in `f32` and rounding, in fewer instructions.
    fn add(a: Self::Pack, b: Self::Pack) -> Self::Pack;

    /// The largest magnitude in some packs, skipping NaN. It is 0 if nothing is left.
    fn amax<const N: usize>(packs: [Self::Pack; N]) -> f32;

    /// The largest magnitude in some packs, or a NaN with no sign if they hold any NaN.
    fn amax_or_nan<const N: usize>(packs: [Self::Pack; N]) -> f32;

    /// Turns infinities into NaN. Finite elements keep their bits.
    fn finite_or_nan(pack: Self::Pack) -> Self::Pack;

    /// Has the NVSwitch sum one line over all ranks (NVLS), in no promised order.
    ///
    /// # Safety
    /// `from` is a readable line of a multicast mapping.
    unsafe fn multimem_sum(from: DevPtr<Line>, in_f32: bool) -> Line;

    /// Loads the first `count` elements one by one. The rest are +0.
    ///
    /// # Safety
    /// Those elements are readable.
    unsafe fn load_some(from: DevPtr<Self>, count: u32) -> Self::Pack;

    /// Stores the first `count` elements one by one.
    ///
    /// # Safety
    /// Those elements are writable.
    unsafe fn store_some(to: DevPtr<Self>, count: u32, pack: Self::Pack);
}

/// A type of 16 bits, which tensor cores multiply.
pub trait Half: Element<Pack = [Line; 1]> {
    /// The type as the tensor cores' instructions name it.
    const OPERAND: Operand;

    /// Widens two elements exactly.
    fn widen_pair(pair: u32) -> [f32; 2];

    /// Rounds two elements to nearest, ties to even.
    fn round_pair(pair: [f32; 2]) -> u32;

    /// Widens one element exactly.
    #[cfg_attr(gpu, inline(always))]
    fn widen_one(bits: u16) -> f32 {
        Self::widen_pair(bits.into())[0]
    }
}

macro_rules! elementwise_access {
    ($bits:ty) => {
        #[cfg_attr(gpu, inline(always))]
        unsafe fn load_some(from: DevPtr<Self>, count: u32) -> Self::Pack {
            let mut elements: [$bits; PACK] = [0; PACK];
            for i in 0..PACK {
                if (i as u32) < count {
                    // SAFETY: this is one of the first `count` elements, which are readable.
                    elements[i] = unsafe { from.cast::<$bits>().at(i as u32).load() };
                }
            }
            cast(elements)
        }

        #[cfg_attr(gpu, inline(always))]
        unsafe fn store_some(to: DevPtr<Self>, count: u32, pack: Self::Pack) {
            let elements: [$bits; PACK] = cast(pack);
            for i in 0..PACK {
                if (i as u32) < count {
                    // SAFETY: this is one of the first `count` elements, which are writable.
                    unsafe { to.cast::<$bits>().at(i as u32).store(elements[i]) };
                }
            }
        }
    };
}

/// Folds all pairs of 16-bit elements in some packs. A tree keeps the chain of dependencies short.
#[cfg_attr(gpu, inline(always))]
fn fold_pairs<const N: usize>(packs: [[Line; 1]; N], join: impl Fn(u32, u32) -> u32) -> u32 {
    let of = |[[a, b, c, d]]: [Line; 1]| join(join(a, b), join(c, d));
    let mut joined = of(packs[0]);
    for i in 1..N {
        joined = join(joined, of(packs[i]));
    }
    joined
}

macro_rules! half_element {
    (
        $type:ty, $operand:path, $widen:path, $round:path, $add:path,
        $larger:path, $larger_or_nan:path, $finite_or_nan:path, $sum:path
    ) => {
        impl Half for $type {
            const OPERAND: Operand = $operand;

            #[cfg_attr(gpu, inline(always))]
            fn widen_pair(pair: u32) -> [f32; 2] {
                $widen(pair)
            }

            #[cfg_attr(gpu, inline(always))]
            fn round_pair([low, high]: [f32; 2]) -> u32 {
                $round(low, high)
            }
        }

        impl Element for $type {
            type Pack = [Line; 1];
            const AMAX_FLOOR: f32 = <$type>::from_f32_const(1e-6).to_f32_const();

            #[cfg_attr(gpu, inline(always))]
            fn widen(pack: Self::Pack) -> Floats {
                cast(pack[0].map($widen))
            }

            #[cfg_attr(gpu, inline(always))]
            fn round(values: Floats) -> Self::Pack {
                [from_fn(|i| $round(values[2 * i], values[2 * i + 1]))]
            }

            #[cfg_attr(gpu, inline(always))]
            fn add([a]: Self::Pack, [b]: Self::Pack) -> Self::Pack {
                [from_fn(|i| $add(a[i], b[i]))]
            }

            #[cfg_attr(gpu, inline(always))]
            fn amax<const N: usize>(packs: [Self::Pack; N]) -> f32 {
                let [even, odd] = $widen(fold_pairs(packs, $larger));
                even.abs().max(odd.abs()).max(0.0)
            }

            #[cfg_attr(gpu, inline(always))]
            fn amax_or_nan<const N: usize>(packs: [Self::Pack; N]) -> f32 {
                let [even, odd] = $widen(fold_pairs(packs, $larger_or_nan));
                math::max_magnitude_or_nan(even, odd)
            }

            #[cfg_attr(gpu, inline(always))]
            fn finite_or_nan(pack: Self::Pack) -> Self::Pack {
                [pack[0].map($finite_or_nan)]
            }

            #[cfg_attr(gpu, inline(always))]
            unsafe fn multimem_sum(from: DevPtr<Line>, in_f32: bool) -> Line {
                // SAFETY: `from` is a readable line of a multicast mapping.
                unsafe { $sum(from, in_f32) }
            }

            elementwise_access!(u16);
        }
    };
}

half_element!(
    bf16,
    Operand::Bf16,
    convert::from_bf16x2,
    convert::bf16x2,
    math::add_bf16x2,
    math::max_magnitude_bf16x2,
    math::max_magnitude_or_nan_bf16x2,
    math::finite_or_nan_bf16x2,
    multimem::sum_bf16
);
half_element!(
    f16,
    Operand::F16,
    convert::from_f16x2,
    convert::f16x2,
    math::add_f16x2,
    math::max_magnitude_f16x2,
    math::max_magnitude_or_nan_f16x2,
    math::finite_or_nan_f16x2,
    multimem::sum_f16
);

impl Element for f32 {
    type Pack = [Line; 2];
    const AMAX_FLOOR: f32 = 1e-6;

    #[cfg_attr(gpu, inline(always))]
    fn widen(pack: Self::Pack) -> Floats {
        cast(pack)
    }

    #[cfg_attr(gpu, inline(always))]
    fn round(values: Floats) -> Self::Pack {
        cast(values)
    }

    #[cfg_attr(gpu, inline(always))]
    fn add(a: Self::Pack, b: Self::Pack) -> Self::Pack {
        cast(add(cast(a), cast(b)))
    }

    #[cfg_attr(gpu, inline(always))]
    fn amax<const N: usize>(packs: [Self::Pack; N]) -> f32 {
        let mut largest = 0.0f32;
        for pack in 0..N {
            let values = Self::widen(packs[pack]);
            for i in 0..PACK {
                largest = largest.max(values[i].abs());
            }
        }
        largest
    }

    #[cfg_attr(gpu, inline(always))]
    fn amax_or_nan<const N: usize>(packs: [Self::Pack; N]) -> f32 {
        let mut largest = 0.0;
        for pack in 0..N {
            let values = Self::widen(packs[pack]);
            for i in 0..PACK {
                largest = math::max_magnitude_or_nan(largest, values[i]);
            }
        }
        largest
    }

    #[cfg_attr(gpu, inline(always))]
    fn finite_or_nan(pack: Self::Pack) -> Self::Pack {
        let values = Self::widen(pack);
        cast(values.map(|value| math::fma(value, 0.0, value)))
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn multimem_sum(from: DevPtr<Line>, _: bool) -> Line {
        // SAFETY: `from` is a readable line of a multicast mapping.
        unsafe { multimem::sum_f32(from) }
    }

    elementwise_access!(u32);
}

/// Adds two packs element by element.
#[cfg_attr(gpu, inline(always))]
pub fn add(a: Floats, b: Floats) -> Floats {
    from_fn(|i| a[i] + b[i])
}
