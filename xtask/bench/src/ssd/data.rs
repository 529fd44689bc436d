//! Makes the inputs of a Mamba-2 case, and picks the outputs that are checked.

use anyhow::Result;
use warpweld::{Buffer, Device, bf16};

/// The relative error that the reference allows in bf16.
pub const TOLERANCE: f64 = 1e-2;

/// Uploads `len` elements of bf16 that repeat `pattern`.
pub fn repeated(device: &Device, pattern: &[f32], len: usize) -> Result<Buffer<bf16>> {
    let pattern: Vec<_> = pattern.iter().map(|&value| bf16::from_f32(value)).collect();
    Ok(device.upload(&pattern.repeat(len.div_ceil(pattern.len()))[..len])?)
}

/// Returns the last head's channels of each token in `y`.
pub fn last_head(y: &[bf16], [heads, channels, ..]: [usize; 4]) -> Vec<f32> {
    let own = y.chunks(channels).skip(heads - 1).step_by(heads);
    own.flatten().map(|value| value.to_f32()).collect()
}
