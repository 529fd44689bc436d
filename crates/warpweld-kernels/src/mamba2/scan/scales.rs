//! The scales of a chunk's three rounded operands. In bf16 they are all 1, and cost nothing.

use warpweld_simt::warp::lane_id;

use super::decays::Decays;
use crate::element::Half;
use crate::tile::{Accumulator, FragA, Pair, PerColumn, Scale, has_narrow_range};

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
    pub unscale: [f32; 2],
    /// Of the weighted `x`, and of the state from now on.
    pub update: [Scale; 2],
    /// The factor that decays the state, and takes it from its old scale to the new.
    pub decay: [f32; 2],
}

impl Scales {
    /// For a state that has the scales `state_scales`, and that the chunk multiplies by `decay`. `tokens`
    /// loads the chunk's `xᵀ` and its weights.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn new<T: Half, const N_TILES: usize>(
        (state, state_scales): (&[Accumulator; N_TILES], [Scale; 2]),
        decay: f32,
        tokens: impl FnOnce() -> (FragA<T>, PerColumn<8>),
    ) -> Self {
        let ones = [Scale::ONE; 2];
        let mut scales = Self { state: ones, unscale: [1.0; 2], update: ones, decay: [decay; 2] };
        if !has_narrow_range::<T>() {
            return scales;
        }
        let (x, weights) = tokens();
        // SAFETY: the caller's duty.
        let (state_amax, update_amax) = unsafe {
            (Accumulator::row_amax(state), Accumulator::row_amax(&[weighted(&x, weights)]))
        };
        for row_half in 0..2 {
            let (largest, undo) = (state_amax[row_half], state_scales[row_half].inverse());
            scales.state[row_half] = Scale::fitting(largest);
            scales.unscale[row_half] = scales.state[row_half].inverse() * undo;
            // However little the tokens add, the scaled state stays below 2^65, and its scale grows by
            // less than f32 can hold. An infinite element hides the others, which keep their scale.
            let largest = if largest == f32::INFINITY { power_of_two(64) } else { largest };
            let floor = (largest * undo * decay * power_of_two(-50)).max(undo * power_of_two(-86));
            scales.update[row_half] = Scale::fitting(update_amax[row_half].max(floor));
            scales.decay[row_half] = scales.update[row_half].0 * decay * undo;
        }
        scales
    }
}

/// What the tokens add to the state is this times `B`.
#[cfg_attr(gpu, inline(always))]
pub(super) fn weighted<T: Half>(x: &FragA<T>, weights: PerColumn<8>) -> Accumulator {
    x.widen().map(|pair, at, x| x * weights.of(pair)[at])
}

/// Masks and scales the strip of `M` that starts at token `first`, and leaves the scales for the
/// carrier. The mask comes first, so that no token's scale depends on later ones.
///
/// # Safety
/// The whole warp calls this, and nobody is reading the scales of `decays`.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn scale_m(m_values: Accumulator, first: u32, decays: Decays) -> Accumulator {
    let lower = m_values.map(|pair, at, value| if pair.is_lower(at, first) { value } else { 0.0 });
    // SAFETY: the caller's duty. One lane of each row stores its scale.
    unsafe {
        // The state's part of `y` takes the scale too, and must stay within f32. A row that is small enough
        // for this floor to cost it any bits adds nothing that an f16 could hold.
        let scales = Accumulator::row_amax(&[lower])
            .map(|largest| Scale::fitting(largest.max(power_of_two(-46))));
        if lane_id().is_multiple_of(4) {
            for row_half in 0..2 {
                let token = 4 * (first + Pair(row_half).row());
                let state_decays = decays.state_decays().offset(token).load_f32();
                decays
                    .scaled_state_decays()
                    .offset(token)
                    .store_f32(state_decays * scales[row_half].0);
                decays.inverse_scales().offset(token).store_f32(scales[row_half].inverse());
            }
        }
        lower.scale_rows(scales.map(|scale| scale.0))
    }
}
