//! Packed arithmetic: each function works on the floats in a 32-bit word separately.
//!
//! Sums round to nearest, ties to even, and keep subnormals. The minimum and the maximum skip a
//! NaN, and order -0 below +0.

macro_rules! lanewise {
    ($($(#[$doc:meta])* $name:ident: $ptx:literal, $lanes:ident, $model:ident;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name(a: u32, b: u32) -> u32 {
            arithmetic!($ptx, reg32, [reg32 a, reg32 b], cpu => model::$lanes(a, b, model::$model))
        }
    )*};
}

lanewise! {
    /// PTX: `add.rn.f32`.
    add_f32: "add.rn.f32 {}, {}, {};", f32, add;
    /// PTX: `min.f32`.
    min_f32: "min.f32 {}, {}, {};", f32, min;
    /// PTX: `max.f32`.
    max_f32: "max.f32 {}, {}, {};", f32, max;
    /// PTX: `add.rn.f16x2`.
    add_f16x2: "add.rn.f16x2 {}, {}, {};", f16x2, add;
    /// PTX: `min.f16x2`.
    min_f16x2: "min.f16x2 {}, {}, {};", f16x2, min;
    /// PTX: `max.f16x2`.
    max_f16x2: "max.f16x2 {}, {}, {};", f16x2, max;
    /// PTX: `min.bf16x2`.
    min_bf16x2: "min.bf16x2 {}, {}, {};", bf16x2, min;
    /// PTX: `max.bf16x2`.
    max_bf16x2: "max.bf16x2 {}, {}, {};", bf16x2, max;
}

/// PTX: `fma.rn.bf16x2` with a factor of one, because `sm_80` has no `add` for this type.
#[inline(always)]
pub fn add_bf16x2(a: u32, b: u32) -> u32 {
    arithmetic!("fma.rn.bf16x2 {}, {}, {}, {};", reg32, [reg32 a, reg32 0x3F80_3F80u32, reg32 b],
        cpu => model::bf16x2(a, b, model::add))
}

/// The models compute in `f32`. That has more than twice the precision of the 16-bit types, so
/// rounding twice changes no sum.
#[cfg(not(target_arch = "nvptx64"))]
mod model {
    use crate::convert;

    type Operation = fn(f32, f32) -> f32;

    pub fn add(a: f32, b: f32) -> f32 {
        a + b
    }

    pub fn min(a: f32, b: f32) -> f32 {
        if b.is_nan() || !a.is_nan() && a.total_cmp(&b).is_lt() { a } else { b }
    }

    pub fn max(a: f32, b: f32) -> f32 {
        -min(-a, -b)
    }

    pub fn f32(a: u32, b: u32, operation: Operation) -> u32 {
        let result = operation(f32::from_bits(a), f32::from_bits(b));
        if result.is_nan() { u32::MAX >> 1 } else { result.to_bits() }
    }

    pub fn f16x2(a: u32, b: u32, operation: Operation) -> u32 {
        let [a, b] = [a, b].map(convert::from_f16x2);
        convert::f16x2(operation(a[0], b[0]), operation(a[1], b[1]))
    }

    pub fn bf16x2(a: u32, b: u32, operation: Operation) -> u32 {
        let [a, b] = [a, b].map(convert::from_bf16x2);
        convert::bf16x2(operation(a[0], b[0]), operation(a[1], b[1]))
    }
}
