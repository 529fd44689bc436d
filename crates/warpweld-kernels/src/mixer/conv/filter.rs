//! A channel's filter, and the sum that it makes of its inputs.

use core::array::from_fn;

use warpweld_simt::math::fma;

use super::params::ConvParams;
use crate::recurrent::math::silu;

/// One channel's weights, oldest first, and its bias.
#[derive(Clone, Copy)]
pub(super) struct Filter<const TAPS: usize> {
    pub weights: [f32; TAPS],
    pub bias: f32,
}

impl ConvParams {
    /// Loads the filters of `N` channels from `first` on. A channel past the last repeats the last.
    ///
    /// # Safety
    /// The operands are valid.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn filters<const N: usize, const TAPS: usize>(
        &self,
        first: u32,
    ) -> [Filter<TAPS>; N] {
        let channel = |at: u32| u64::from((first + at).min(self.channels - 1));
        let mut taps = [[0; N]; TAPS];
        // SAFETY: the channels exist, and only a tap that the filter has, or a bias that was given, is read.
        let biases = unsafe {
            for tap in 0..TAPS {
                let index = (tap as u32 + self.width).wrapping_sub(TAPS as u32);
                taps[tap] = self.weight_type.load(|at, bytes| {
                    let offset = channel(at) * self.weights.row_bytes + u64::from(index) * bytes;
                    (index < self.width).then_some(self.weights.base.offset(offset))
                });
            }
            self.bias_type.load::<N>(|at, bytes| {
                (!self.bias.is_null()).then_some(self.bias.offset(channel(at) * bytes))
            })
        };
        let mut weights = [[0.0; N]; TAPS];
        for tap in 0..TAPS {
            weights[tap] = self.weight_type.widen(taps[tap]);
        }
        let biases = self.bias_type.widen(biases);
        from_fn(|at| Filter { weights: from_fn(|tap| weights[tap][at]), bias: biases[at] })
    }

    /// The sum of a filter's bias and its products, oldest first.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn sum<const TAPS: usize>(&self, filter: &Filter<TAPS>, inputs: [f32; TAPS]) -> f32 {
        let mut sum = filter.bias;
        for tap in 0..TAPS {
            // Missing taps are skipped, because zero times an infinite input would be NaN.
            if tap as u32 + self.width >= TAPS as u32 {
                sum = fma(filter.weights[tap], inputs[tap], sum);
            }
        }
        sum
    }

    /// One output.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn apply<const TAPS: usize>(
        &self,
        filter: &Filter<TAPS>,
        inputs: [f32; TAPS],
    ) -> f32 {
        let sum = self.sum(filter, inputs);
        if self.silu != 0 { silu(sum) } else { sum }
    }
}
