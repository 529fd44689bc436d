//! Floating-point operations that `core` lacks. Rust's own `+`, `*` and `/` follow IEEE 754 on a
//! GPU too, and are never fused.

/// `a * b + c`, rounded once. PTX: `fma.rn.f32`.
#[inline(always)]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    arithmetic!("fma.rn.f32 {}, {}, {}, {};", reg32, [reg32 a, reg32 b, reg32 c],
        cpu => a.mul_add(b, c))
}

/// [`fma`] clamped to `0..=1`, with 0 for NaN. PTX: `fma.rn.sat.f32`.
#[inline(always)]
pub fn saturating_fma(a: f32, b: f32, c: f32) -> f32 {
    arithmetic!("fma.rn.sat.f32 {}, {}, {}, {};", reg32, [reg32 a, reg32 b, reg32 c],
        cpu => if a.mul_add(b, c) > 0.0 { a.mul_add(b, c).min(1.0) } else { 0.0 })
}

/// The correctly rounded square root. PTX: `sqrt.rn.f32`.
#[inline(always)]
pub fn sqrt(x: f32) -> f32 {
    arithmetic!("sqrt.rn.f32 {}, {};", reg32, [reg32 x], cpu => x.sqrt())
}

/// `a * b`, where every NaN is `0x7FFF_FFFF`. PTX: `mul.rn.f32`.
#[inline(always)]
pub fn mul(a: f32, b: f32) -> f32 {
    arithmetic!("mul.rn.f32 {}, {}, {};", reg32, [reg32 a, reg32 b],
        cpu => if (a * b).is_nan() { CANONICAL_NAN } else { a * b })
}

/// `2^x` within 2 units in the last place. A subnormal result is 0. PTX: `ex2.approx.ftz.f32`.
#[inline(always)]
pub fn approximate_exp2(x: f32) -> f32 {
    arithmetic!("ex2.approx.ftz.f32 {}, {};", reg32, [reg32 x], cpu => flushed(x.exp2()))
}

/// The logarithm to base 2, with an absolute or a relative error of at most `2^-22`, whichever is
/// larger. PTX: `lg2.approx.ftz.f32`.
#[inline(always)]
pub fn approximate_log2(x: f32) -> f32 {
    arithmetic!("lg2.approx.ftz.f32 {}, {};", reg32, [reg32 x], cpu => flushed(x).log2())
}

/// `1 / x` within 1 unit in the last place. Subnormals are 0. PTX: `rcp.approx.ftz.f32`.
#[inline(always)]
pub fn approximate_reciprocal(x: f32) -> f32 {
    arithmetic!("rcp.approx.ftz.f32 {}, {};", reg32, [reg32 x], cpu => flushed(1.0 / flushed(x)))
}

/// `1 / x`, rounded once, for a NaN or an `x` from 2^-126 up to but not including 2^126. Any other `x` with no
/// sign gives NaN or a number below 2^-125. These are the instructions that the assembler makes of `rcp.rn.f32`,
/// without its branch on the range. PTX: `rcp.approx.ftz.f32` and `fma.rn.f32`.
#[inline(always)]
pub fn reciprocal_of_normal(x: f32) -> f32 {
    arithmetic!(
        "{{ .reg .f32 r, e; rcp.approx.ftz.f32 r, {1}; fma.rn.f32 e, r, {1}, 0fBF800000; \
            neg.f32 e, e; fma.rn.f32 {0}, r, e, r; }}",
        reg32,
        [reg32 x],
        cpu => if x.is_normal() && x.abs() * f32::MIN_POSITIVE < 1.0 { 1.0 / x } else { f32::NAN }
    )
}

#[cfg(not(target_arch = "nvptx64"))]
fn flushed(x: f32) -> f32 {
    if x.is_subnormal() { 0.0f32.copysign(x) } else { x }
}

/// The smaller of `|x|` and `cap`, skipping NaN. Unlike Rust's `abs`, this `abs` costs no
/// instruction of its own. PTX: `abs.f32` and `min.f32`.
#[inline(always)]
pub fn min_magnitude(x: f32, cap: f32) -> f32 {
    arithmetic!("{{ .reg .f32 a; abs.f32 a, {1}; min.f32 {0}, a, {2}; }}", reg32,
        [reg32 x, reg32 cap], cpu => x.abs().min(cap))
}

/// The larger of `|a|` and `|b|`, or `0x7FFF_FFFF` if either is NaN. PTX: `abs.f32` and `max.NaN.f32`.
#[inline(always)]
pub fn max_magnitude_or_nan(a: f32, b: f32) -> f32 {
    arithmetic!("{{ .reg .f32 a, b; abs.f32 a, {1}; abs.f32 b, {2}; max.NaN.f32 {0}, a, b; }}",
        reg32, [reg32 a, reg32 b],
        cpu => if a.is_nan() || b.is_nan() { CANONICAL_NAN } else { a.abs().max(b.abs()) })
}

/// The smaller of `a` and `b`, or `0x7FFF_FFFF` if either is NaN. PTX: `min.NaN.f32`.
#[inline(always)]
pub fn min_or_nan(a: f32, b: f32) -> f32 {
    arithmetic!("min.NaN.f32 {}, {}, {};", reg32, [reg32 a, reg32 b],
        cpu => if a.is_nan() || b.is_nan() { CANONICAL_NAN } else { core::cmp::min_by(a, b, f32::total_cmp) })
}

/// The larger of `a` and `b`, or `0x7FFF_FFFF` if either is NaN. PTX: `max.NaN.f32`.
#[inline(always)]
pub fn max_or_nan(a: f32, b: f32) -> f32 {
    arithmetic!("max.NaN.f32 {}, {}, {};", reg32, [reg32 a, reg32 b],
        cpu => if a.is_nan() || b.is_nan() { CANONICAL_NAN } else { core::cmp::max_by(a, b, f32::total_cmp) })
}

/// `x` clamped to `-bound..=bound`, or `0x7FFF_FFFF` for NaN. `bound` must be positive. PTX:
/// `min.NaN.xorsign.abs.f32`, or a minimum and a maximum before `sm_90`.
#[inline(always)]
pub fn clamp_or_nan(x: f32, bound: f32) -> f32 {
    #[cfg(all(target_arch = "nvptx64", target_feature = "sm_90"))]
    return arithmetic!("min.NaN.xorsign.abs.f32 {}, {}, {};", reg32, [reg32 x, reg32 bound], cpu => ());
    #[cfg(not(all(target_arch = "nvptx64", target_feature = "sm_90")))]
    return max_or_nan(min_or_nan(x, bound), -bound);
}

/// `|x|`, with no promise about a NaN's bits. Unlike Rust's `abs`, it costs no instruction where
/// arithmetic uses the result. PTX: `abs.f32`.
#[inline(always)]
pub fn magnitude(x: f32) -> f32 {
    arithmetic!("abs.f32 {}, {};", reg32, [reg32 x], cpu => x.abs())
}

/// `-x`, with no promise about a NaN's bits. Unlike Rust's `-`, it costs no instruction where [`fma`] uses
/// the result. PTX: `neg.f32`.
#[inline(always)]
pub fn negated(x: f32) -> f32 {
    arithmetic!("neg.f32 {}, {};", reg32, [reg32 x], cpu => -x)
}

/// The whole product. LLVM would multiply in 64 bits if a factor is a kernel's parameter. PTX: `mul.wide.u32`.
#[inline(always)]
pub fn wide_product(a: u32, b: u32) -> u64 {
    arithmetic!("mul.wide.u32 {}, {}, {};", reg64, [reg32 a, reg32 b], cpu => u64::from(a) * u64::from(b))
}

#[cfg(not(target_arch = "nvptx64"))]
const CANONICAL_NAN: f32 = f32::from_bits(0x7FFF_FFFF);

/// The larger of `|x|` and `floor`, skipping NaN. PTX: `abs.f32` and `max.f32`.
#[inline(always)]
pub fn max_magnitude(x: f32, floor: f32) -> f32 {
    arithmetic!("{{ .reg .f32 a; abs.f32 a, {1}; max.f32 {0}, a, {2}; }}", reg32,
        [reg32 x, reg32 floor], cpu => x.abs().max(floor))
}

macro_rules! max_magnitudes {
    ($($(#[$doc:meta])* $name:ident: $ptx:literal, $older:literal, $skipped_above:literal;)*) => {$(
        $(#[$doc])*
        ///
        /// PTX: `max.xorsign.abs`, or plain `max` before `sm_90`.
        #[inline(always)]
        pub fn $name(a: u32, b: u32) -> u32 {
            #[cfg(all(target_arch = "nvptx64", not(target_feature = "sm_90")))]
            return arithmetic!($older, reg32, [reg32 a & 0x7FFF_7FFF, reg32 b & 0x7FFF_7FFF], cpu => ());
            #[cfg(any(not(target_arch = "nvptx64"), target_feature = "sm_90"))]
            return arithmetic!($ptx, reg32, [reg32 a, reg32 b], cpu => {
                // Magnitudes are ordered as their bits are, and NaN is above infinity.
                let half = |shift: u32| {
                    let both = [a, b].map(|pair| pair >> shift & 0x7FFF).into_iter();
                    both.filter(|&bits| bits <= $skipped_above).max().unwrap_or(0x7FFF) << shift
                };
                half(0) | half(16) | (a ^ b) & 0x8000_8000
            });
        }
    )*};
}

max_magnitudes! {
    /// For each half of the words, the larger magnitude, skipping NaN. Its sign is unspecified. Two
    /// NaNs give NaN.
    max_magnitude_bf16x2: "max.xorsign.abs.bf16x2 {}, {}, {};", "max.bf16x2 {}, {}, {};", 0x7F80;
    /// For each half of the words, the larger magnitude, skipping NaN. Its sign is unspecified. Two
    /// NaNs give NaN.
    max_magnitude_f16x2: "max.xorsign.abs.f16x2 {}, {}, {};", "max.f16x2 {}, {}, {};", 0x7C00;
    /// For each half of the words, the larger magnitude, or some NaN if either is NaN. Its sign is
    /// unspecified.
    max_magnitude_or_nan_bf16x2:
        "max.NaN.xorsign.abs.bf16x2 {}, {}, {};", "max.NaN.bf16x2 {}, {}, {};", 0x7FFF;
    /// For each half of the words, the larger magnitude, or some NaN if either is NaN. Its sign is
    /// unspecified.
    max_magnitude_or_nan_f16x2:
        "max.NaN.xorsign.abs.f16x2 {}, {}, {};", "max.NaN.f16x2 {}, {}, {};", 0x7FFF;
}

macro_rules! finite_or_nan {
    ($($name:ident: $ptx:literal, $infinity:literal;)*) => {$(
        /// Keeps each half that is finite, and turns any other into `0x7FFF`. PTX: `fma.rn`, as
        /// `x * 0 + x`.
        #[inline(always)]
        pub fn $name(pair: u32) -> u32 {
            arithmetic!($ptx, reg32, [reg32 pair, reg32 0u32], cpu => {
                let half = |bits: u32| if bits & $infinity == $infinity { 0x7FFF } else { bits };
                half(pair & 0xFFFF) | half(pair >> 16) << 16
            })
        }
    )*};
}

finite_or_nan! {
    finite_or_nan_bf16x2: "fma.rn.bf16x2 {0}, {1}, {2}, {1};", 0x7F80;
    finite_or_nan_f16x2: "fma.rn.f16x2 {0}, {1}, {2}, {1};", 0x7C00;
}

macro_rules! on_pairs {
    ($($mul:ident, $relu:ident: $fma:literal, $max:literal, $widen:ident, $round:ident;)*) => {$(
        /// For each half of the words, `a * b`, rounded once. Every NaN is `0x7FFF`. PTX: `fma.rn`,
        /// with an addend of -0.
        #[inline(always)]
        pub fn $mul(a: u32, b: u32) -> u32 {
            arithmetic!($fma, reg32, [reg32 a, reg32 b, reg32 0x8000_8000u32], cpu => {
                let [a, b] = [a, b].map(crate::convert::$widen);
                crate::convert::$round(a[0] * b[0], a[1] * b[1])
            })
        }

        /// For each half of the word, the larger of it and +0, or `0x7FFF` for NaN. PTX: `max.NaN`.
        #[inline(always)]
        pub fn $relu(pair: u32) -> u32 {
            arithmetic!($max, reg32, [reg32 pair, reg32 0u32], cpu => {
                let [low, high] = crate::convert::$widen(pair).map(|x| max_or_nan(x, 0.0));
                crate::convert::$round(low, high)
            })
        }
    )*};
}

macro_rules! add_pairs {
    ($($name:ident: $fma:literal, $ones:literal, $widen:ident, $round:ident;)*) => {$(
        /// For each half of the words, `a + b`, rounded once. Adding in `f32` and rounding again gives the
        /// same bits. Every NaN is `0x7FFF`. PTX: `fma.rn`, with a factor of 1.
        #[inline(always)]
        pub fn $name(a: u32, b: u32) -> u32 {
            arithmetic!($fma, reg32, [reg32 a, reg32 $ones, reg32 b], cpu => {
                let [a, b] = [a, b].map(crate::convert::$widen);
                crate::convert::$round(a[0] + b[0], a[1] + b[1])
            })
        }
    )*};
}

add_pairs! {
    add_bf16x2: "fma.rn.bf16x2 {}, {}, {}, {};", 0x3F80_3F80u32, from_bf16x2, bf16x2;
    add_f16x2: "fma.rn.f16x2 {}, {}, {}, {};", 0x3C00_3C00u32, from_f16x2, f16x2;
}

on_pairs! {
    mul_bf16x2, relu_bf16x2:
        "fma.rn.bf16x2 {}, {}, {}, {};", "max.NaN.bf16x2 {}, {}, {};", from_bf16x2, bf16x2;
    mul_f16x2, relu_f16x2:
        "fma.rn.f16x2 {}, {}, {}, {};", "max.NaN.f16x2 {}, {}, {};", from_f16x2, f16x2;
}
