//! Seeded test data.

use crate::Storage;

/// Values of both signs over several binades, with the odd outlier, as activations have.
pub fn activations<T: Storage>(seed: u64, len: usize) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut next = || {
        let scale = if rng.u8(..) == 0 { 64.0 } else { 2.0 };
        T::round_from((rng.f32() - 0.5) * (rng.f32() + 0.1) * scale)
    };
    (0..len).map(|_| next()).collect()
}
