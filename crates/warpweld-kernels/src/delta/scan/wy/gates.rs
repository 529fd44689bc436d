//! One head's gates over a chunk, which one warp computes while the keys are being loaded.

use warpweld_simt::shared::SharedPtr;

use crate::delta::layer::Layer;
use crate::recurrent::decays::{cumulative_sums, log2_decay};
use crate::recurrent::scheduler::lane_afresh;
use crate::tile::TILE;

const VECTOR_BYTES: u32 = 4 * TILE;

/// Three vectors in shared memory, each with an `f32` for every token.
#[derive(Clone, Copy)]
pub(super) struct GateVectors(pub SharedPtr);

impl GateVectors {
    pub const BYTES: u32 = 3 * VECTOR_BYTES;

    /// The cumulative sum of the decays' logarithms, to base 2.
    #[cfg_attr(gpu, inline(always))]
    pub fn cumsum(self) -> SharedPtr {
        self.0
    }

    /// One token's cumulative sum, its `beta`, and its own term of that sum.
    ///
    /// # Safety
    /// A barrier has published the vectors, and `row` is below 64.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn of(self, row: u32) -> [f32; 3] {
        // SAFETY: the vectors are complete, and have every token of a chunk.
        [0, 1, 2].map(|vector| unsafe { self.0.offset(vector * VECTOR_BYTES + 4 * row).load_f32() })
    }

    /// The cumulative sum over the whole chunk.
    ///
    /// # Safety
    /// A barrier has published the vectors.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn total(self) -> f32 {
        // SAFETY: the vector is complete.
        unsafe { self.cumsum().offset(4 * (TILE - 1)).load_f32() }
    }

    /// Writes the vectors for the `rows` tokens from `token` on. The others leave the state as it is.
    ///
    /// # Safety
    /// The whole warp calls this, and no other warp is using the vectors. The operands are valid, and have
    /// the head and those tokens, of which there is at least one.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn write(self, layer: &Layer, head: u32, token: u32, rows: u32) {
        let (mut logs, mut betas, lane) = ([0.0; 2], [0.0; 2], lane_afresh(token));
        // SAFETY: each row is clamped to the chunk, the whole warp reaches the sums, and each lane stores its
        // own two tokens.
        unsafe {
            let (weights, last) = (layer.load_weights(head), rows - 1);
            let first = layer.load_gates(token + (2 * lane).min(last), head);
            let second = layer.load_gates(token + (2 * lane + 1).min(last), head);
            for at in 0..2 {
                let gates = layer.gates(weights, [first, second][at]);
                let exists = 2 * lane + at as u32 <= last;
                logs[at] = if exists { log2_decay(gates.log_decay) } else { 0.0 };
                betas[at] = if exists { gates.beta } else { 0.0 };
            }
            let cumsum = cumulative_sums(logs, lane).0;
            for vector in 0..3 {
                let to = self.0.offset(vector * VECTOR_BYTES + 8 * lane);
                to.store_u64(bytemuck::cast([cumsum, betas, logs][vector as usize]));
            }
        }
    }
}
