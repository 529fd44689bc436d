//! The scales of a chunk's three rounded operands. In bf16 they are all 1, and cost nothing.

use warpweld_simt::warp::lane_id;

use super::decays::Decays;
use crate::element::Half;
use crate::tile::{Halves, Pair, PerColumn, Scale, Sums, has_narrow_range};

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// The carrier's scales in one chunk, for each of a lane's two channels.
///
/// The product of the weighted `x` and `B` is added straight to the state, so the state is carried with
/// the scale of the last chunk's weighted `x`.
#[derive(Clone, Copy)]
pub(super) struct Scales {
    /// Of the carried state, where it meets `C`.
    pub state: [Scale; 2],
    /// The factor that takes both of the state's scales out of that product.
    pub of_product: [f32; 2],
    /// Of the weighted `x`, and of the state from now on.
    pub update: [Scale; 2],
    /// The factor that decays the state, and takes it from its old scale to the new.
    pub decay: [f32; 2],
}

impl Scales {
    /// For a state that has the scales `carried`, and that the chunk multiplies by `decay`. `tokens`
    /// loads the chunk's `xᵀ` and its weights.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn new<T: Half, const SLABS: usize>(
        (state, carried): (&[Sums; SLABS], [Scale; 2]),
        decay: f32,
        tokens: impl FnOnce() -> (Halves<T>, PerColumn<8>),
    ) -> Self {
        let ones = [Scale::ONE; 2];
        let mut scales =
            Self { state: ones, of_product: [1.0; 2], update: ones, decay: [decay; 2] };
        if !has_narrow_range::<T>() {
            return scales;
        }
        let (x, weights) = tokens();
        // SAFETY: the caller's duty.
        let (of_state, of_update) = unsafe {
            (Sums::largest_in_rows(state), Sums::largest_in_rows(&[weighted(&x, weights)]))
        };
        for side in 0..2 {
            let (largest, undo) = (of_state[side], carried[side].inverse());
            scales.state[side] = Scale::fitting(largest);
            scales.of_product[side] = scales.state[side].inverse() * undo;
            // However little the tokens add, the scaled state stays below 2^65, and its scale grows by
            // less than f32 can hold. An infinite element hides the others, which keep their scale.
            let largest = if largest == f32::INFINITY { power_of_two(64) } else { largest };
            let floor = (largest * undo * decay * power_of_two(-50)).max(undo * power_of_two(-86));
            scales.update[side] = Scale::fitting(of_update[side].max(floor));
            scales.decay[side] = scales.update[side].0 * decay * undo;
        }
        scales
    }
}

/// What the tokens add to the state is this times `B`.
#[cfg_attr(gpu, inline(always))]
pub(super) fn weighted<T: Half>(x: &Halves<T>, weights: PerColumn<8>) -> Sums {
    x.widen().map(|pair, at, x| x * weights.of(pair)[at])
}

/// Masks and scales the strip of `M` that starts at token `first`, and leaves the scales for the
/// carrier. The mask comes first, so that no token's scale depends on later ones.
///
/// # Safety
/// The whole warp calls this, and nobody is reading the scales of `decays`.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn scale_mixer(mixed: Sums, first: u32, decays: Decays) -> Sums {
    let lower = mixed.map(|pair, at, value| if pair.is_lower(at, first) { value } else { 0.0 });
    // SAFETY: the caller's duty. One lane of each row stores its scale.
    unsafe {
        // The state's part of `y` takes the scale too, and must stay within f32. A row that is small enough
        // for this floor to cost it any bits adds nothing that an f16 could hold.
        let scales = Sums::largest_in_rows(&[lower])
            .map(|largest| Scale::fitting(largest.max(power_of_two(-46))));
        if lane_id().is_multiple_of(4) {
            for side in 0..2 {
                let token = 4 * (first + Pair(side).row());
                let kept = decays.kept().offset(token).load_f32();
                decays.scaled_kept().offset(token).store_f32(kept * scales[side].0);
                decays.inverse_scales().offset(token).store_f32(scales[side].inverse());
            }
        }
        lower.times_rows(scales.map(|scale| scale.0))
    }
}
