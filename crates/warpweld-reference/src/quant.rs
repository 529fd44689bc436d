//! The quantizers, on one row-major matrix of `f32`.

use crate::Storage;
use crate::casts::{Code, e8m0, e8m0_up, from_e8m0};

/// How an MX scale is rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Rule {
    Up,
    Floor,
    Even,
    Ceil,
}

/// A quantization format, with every option that affects its bytes. `docs/quantization.md` has the
/// arithmetic.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Recipe {
    Static { code: Code, multiplier: f32 },
    PerToken { code: Code, floor: f32, min_scale: bool },
    Group { height: usize, eps: f32, power_of_two: bool, in_bytes: bool },
    Nvfp4 { global: f32 },
    Mx { code: Code, rule: Rule },
}

/// The least amax from which a per-token scale is computed.
pub fn amax_floor<T: Storage>() -> f32 {
    T::round_from(1e-6).widen()
}

/// The largest magnitude, skipping NaN.
pub fn amax(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().map(f32::abs).fold(0.0, f32::max)
}

/// NVFP4's global encode scale for a tensor. Only finite values count.
pub fn global_scale(values: impl IntoIterator<Item = f32>) -> f32 {
    let global = 2688.0 / amax(values.into_iter().filter(|value| value.is_finite()));
    if global.is_finite() && global > 0.0 { global } else { 1.0 }
}

/// Clamps a value to bounds that are first rounded to its type. NaN passes through. Bounds that are
/// NaN or in the wrong order give NaN.
pub fn clamp<T: Storage>(value: T, bounds: [f32; 2]) -> T {
    let [low, high] = bounds.map(T::round_from);
    if low.is_nan() || high.is_nan() || low > high {
        return T::nan();
    }
    let raised = if value < low { low } else { value };
    if raised > high { high } else { raised }
}

impl Recipe {
    /// The type of the quantized elements.
    pub fn code(self) -> Code {
        match self {
            Self::Static { code, .. } | Self::PerToken { code, .. } | Self::Mx { code, .. } => code,
            Self::Group { .. } => Code::E4m3,
            Self::Nvfp4 { .. } => Code::E2m1,
        }
    }

    /// The shape of a matrix's scales.
    pub fn scales_shape(self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        let [height, width] = self.block();
        match self {
            Self::Static { .. } => [0, 0],
            Self::PerToken { .. } => [rows, 1],
            _ => [rows.div_ceil(height), columns.div_ceil(width)],
        }
    }

    /// Returns a code for each element and the bits of each scale, both in row-major order.
    pub fn quantize(self, x: &[f32], shape @ [rows, columns]: [usize; 2]) -> (Vec<u8>, Vec<u32>) {
        assert_eq!(x.len(), rows * columns);
        if let Self::Static { code, multiplier } = self {
            let can_be_undone = multiplier.is_finite() && multiplier != 0.0;
            let encode = |x: &f32| {
                let is_number = can_be_undone && (x.is_finite() || code == Code::Int8);
                code.encode(if is_number { x * multiplier } else { f32::NAN })
            };
            return (x.iter().map(encode).collect(), Vec::new());
        }
        let (mut codes, mut scales) = (vec![0; x.len()], Vec::new());
        let ([down, across], [height, width]) = (self.scales_shape(shape), self.block());
        for (top, left) in (0..down).flat_map(|m| (0..across).map(move |c| (m * height, c * width)))
        {
            let right = columns.min(left + width);
            let block = || {
                (top..rows.min(top + height)).flat_map(|m| m * columns + left..m * columns + right)
            };
            let (scale, multiplier) = match block().all(|index| self.can_encode(x[index])) {
                true => self.scale(amax(block().map(|index| x[index]))),
                false => (self.nan_scale(), f32::NAN),
            };
            block().for_each(|index| codes[index] = self.code().encode(x[index] * multiplier));
            scales.push(scale);
        }
        (codes, scales)
    }

    /// Decodes what [`Self::quantize`] returns. Static formats and NVFP4 also use `tensor_scale`,
    /// which is a decode scale.
    pub fn dequantize(
        self,
        (codes, scales): (&[u8], &[u32]),
        shape @ [_, columns]: [usize; 2],
        tensor_scale: f32,
    ) -> Vec<f32> {
        let ([_, across], [height, width]) = (self.scales_shape(shape), self.block());
        let value = |(index, &code): (usize, &u8)| {
            let bits = || scales[index / columns / height * across + index % columns / width];
            let scale = match self {
                Self::Static { .. } => tensor_scale,
                Self::Nvfp4 { .. } => Code::E4m3.decode(bits() as u8) * tensor_scale,
                Self::Mx { .. } | Self::Group { in_bytes: true, .. } => from_e8m0(bits() as u8),
                _ => f32::from_bits(bits()),
            };
            self.code().decode(code) * scale
        };
        codes.iter().enumerate().map(value).collect()
    }

    fn block(self) -> [usize; 2] {
        match self {
            Self::Static { .. } | Self::PerToken { .. } => [1, usize::MAX],
            Self::Group { height, .. } => [height, 128],
            Self::Nvfp4 { .. } => [1, 16],
            Self::Mx { .. } => [1, 32],
        }
    }

    /// Whether this value can be encoded without making its block's scale NaN.
    fn can_encode(self, value: f32) -> bool {
        match self {
            Self::Nvfp4 { global } if global == f32::INFINITY => value == 0.0,
            Self::Nvfp4 { global } => global > 0.0 && value.is_finite(),
            _ => value.is_finite() || value.is_nan() && self.code() == Code::E4m3,
        }
    }

    /// The bits of a scale that is NaN.
    fn nan_scale(self) -> u32 {
        match self {
            Self::Nvfp4 { .. } => 0x7F,
            Self::Mx { .. } | Self::Group { in_bytes: true, .. } => 0xFF,
            _ => 0x7FC0_0000,
        }
    }

    /// Returns the bits of a block's scale, and the multiplier for its elements.
    fn scale(self, amax: f32) -> (u32, f32) {
        let largest = self.code().largest();
        match self {
            Self::Static { multiplier, .. } => (0, multiplier),
            Self::PerToken { code, floor, min_scale } => {
                let (mut scale, mut multiplier) =
                    (amax.max(floor) / largest, largest / amax.max(floor));
                if min_scale && code == Code::E4m3 {
                    (scale, multiplier) = (scale.max(1.0 / 229_376.0), multiplier.min(229_376.0));
                }
                (scale.to_bits(), multiplier)
            }
            Self::Group { eps, power_of_two, in_bytes, .. } => {
                let exact = amax.max(eps) / largest;
                let scale =
                    if power_of_two || in_bytes { from_e8m0(e8m0_up(exact)) } else { exact };
                (if in_bytes { e8m0_up(exact).into() } else { scale.to_bits() }, 1.0 / scale)
            }
            Self::Nvfp4 { global } => {
                let byte = Code::E4m3.encode(global.min(f32::MAX) * (amax * (1.0 / 6.0)));
                let scale = Code::E4m3.decode(byte);
                let multiplier = (1.0 / (scale * (1.0 / global))).min(f32::MAX);
                (byte.into(), if scale == 0.0 { 0.0 } else { multiplier })
            }
            Self::Mx { code, rule } => {
                let fp4 = code == Code::E2m1;
                let is_raised = |fraction: f64| match rule {
                    Rule::Up => fraction > if fp4 { 1.5 } else { 1.75 },
                    Rule::Floor => false,
                    Rule::Even => fraction >= if fp4 { 1.75 } else { 1.9375 },
                    Rule::Ceil => fraction > 1.0,
                };
                let byte = e8m0(amax, is_raised, if fp4 { 2 } else { 8 });
                (byte.into(), from_e8m0(254 - byte))
            }
        }
    }
}
