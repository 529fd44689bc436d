//! IEEE operations that `core` lacks. Rust's own `+`, `*` and `/` are IEEE too, and never fused.

/// `a * b + c`, rounded once. PTX: `fma.rn.f32`.
#[inline(always)]
pub fn fma(a: f32, b: f32, c: f32) -> f32 {
    arithmetic!("fma.rn.f32 {}, {}, {}, {};", reg32, [reg32 a, reg32 b, reg32 c],
        cpu => a.mul_add(b, c))
}

/// The correctly rounded square root. PTX: `sqrt.rn.f32`.
#[inline(always)]
pub fn sqrt(x: f32) -> f32 {
    arithmetic!("sqrt.rn.f32 {}, {};", reg32, [reg32 x], cpu => x.sqrt())
}
