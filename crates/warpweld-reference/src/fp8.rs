//! Shorthands for the two FP8 outputs of the all-reduce.

use crate::Storage;
use crate::casts::Code;
use crate::quant::{Recipe, amax_floor};

/// Quantizes to E4M3 with a static multiplier.
pub fn quantize<T: Storage>(values: &[T], multiplier: f32) -> Vec<u8> {
    let wide: Vec<f32> = values.iter().map(|value| value.widen()).collect();
    Recipe::Static { code: Code::E4m3, multiplier }.quantize(&wide, [1, wide.len()]).0
}

/// Quantizes each row to E4M3 by its own amax. Returns the codes and the decode scales.
pub fn quantize_per_token<T: Storage>(values: &[T], hidden: usize) -> (Vec<u8>, Vec<f32>) {
    let recipe = Recipe::PerToken { code: Code::E4m3, floor: amax_floor::<T>(), min_scale: false };
    let wide: Vec<f32> = values.iter().map(|value| value.widen()).collect();
    let (codes, scales) = recipe.quantize(&wide, [values.len() / hidden, hidden]);
    (codes, scales.into_iter().map(f32::from_bits).collect())
}
