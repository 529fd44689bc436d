//! The whole scan, with the state in registers.
//!
//! A block takes one *unit*, which is up to 64 channels of a head, through a run of tokens in chunks
//! of 64. With `a` the running sum of `A d` in the chunk, and `S` the state that enters it:
//!
//! ```text
//! M[i, j] = (C Bᵀ)[i, j] exp(a[i] - a[j]) d[j]    for j <= i, else 0
//! yᵀ      = (S Cᵀ) exp(a) + D xᵀ + xᵀ Mᵀ
//! S       = S exp(a[63]) + (xᵀ exp(a[63] - a) d) B
//! ```
//!
//! Three parts work side by side, each on its own chunk, and meet once a chunk. The *loader* moves tiles
//! and makes `a` and `d`. The *mixer* makes `M`, which does not depend on the state. The *carrier* does
//! the rest. Each is a warpgroup on `sm_90a`, where the first two can give registers to the carrier;
//! elsewhere the loader mixes too.
//!
//! `y` is made transposed so that `S` is always a left operand, which never has to leave registers.
//!
//! Three operands are rounded to the activations' type: `S`, the weighted `xᵀ`, and `M`. In f16 each
//! of their rows is first [scaled](crate::tile::Scale) by a power of two, anew in every chunk.
//!
//! A long sequence of few heads is split into segments. A first pass, without outputs, finds what each
//! segment adds to the state; the second starts each segment from the sum of those before it.

mod carrier;
mod decays;
mod loader;
mod mixer;
mod room;
mod scales;
mod state;
mod work;

pub use room::Room;
pub use work::{SHORTEST_SEGMENT, segments};

use bytemuck::{Pod, Zeroable};
use warpweld_simt::arch::has_sm90a;
use warpweld_simt::bulk::TensorMap;
use warpweld_simt::global::DevPtr;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::thread::{sync_threads, thread_idx_x};
use warpweld_simt::warpgroup::{claim_registers, release_registers};

use super::layer::Layer;
use super::states::Pool;
use crate::batch::Divisor;
use crate::element::Half;
use crate::tile::{STRIPS, has_narrow_range, warp_index};
use room::Places;
use work::Work;

/// Whether the mixer is a warpgroup of its own.
#[cfg_attr(gpu, inline(always))]
fn has_mixer() -> bool {
    has_sm90a()
}

/// The parameters of [`scan`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct ScanParams {
    /// Those of `x`, `B` and `C`, if `bulk` is nonzero. They must come first, to be aligned.
    pub maps: [TensorMap; 3],
    /// The operands.
    pub layer: Layer,
    /// A state in `f32` for each segment: the sequence's starting state for its first, and for each
    /// other what the segment before it adds.
    pub partial_states: Pool,
    /// For each segment and unit, by how much the state decays over the segment before it.
    pub partial_decays: DevPtr<u32>,
    /// Units in a head.
    pub units_in_head: Divisor,
    /// Units in all heads.
    pub units: Divisor,
    /// The most segments in a sequence.
    pub ways: u32,
    /// Chunks that shared memory holds at once.
    pub stages: u32,
    /// Nonzero if whole chunks come by bulk copies.
    pub bulk: u32,
    /// Zero for the first pass.
    pub outputs: u32,
}

/// Runs one pass, for states of up to `64 * SLABS` columns.
///
/// # Safety
/// The operands are as their types say. There is a block of two warpgroups, or three on `sm_90a`,
/// with [`Room::bytes`] for each unit of each partial state, and then, with `outputs`, for each unit
/// of each sequence.
#[cfg_attr(gpu, inline(always))]
pub unsafe fn scan<T: Half, const SLABS: usize>(params: &ScanParams) {
    let outputs = params.outputs != 0;
    let gated = outputs && params.layer.z.is_given();
    let room = Room { slabs: SLABS as u32, outputs, gated, stages: params.stages };
    // SAFETY: the caller's duty. All threads of the block find the same work.
    unsafe {
        let room = Places::new(room);
        if has_sm90a() && thread_idx_x() < Room::MOST_STAGES {
            room.barrier(thread_idx_x()).init();
        }
        sync_threads();
        follow_predecessor();
        let batch = params.layer.sequences.batch();
        let Some(work) = Work::find(params, batch, outputs) else { return };
        let work = work.checked(params, batch);
        let warp = warp_index();
        let (warpgroup, strip) = (warp / STRIPS as u32, warp % STRIPS as u32);
        // Three warpgroups start with 168 registers each. The largest state needs the most, and
        // so does the scaling of the next largest.
        let is_large = SLABS > 2 || SLABS == 2 && has_narrow_range::<T>();
        if warpgroup == 0 {
            if is_large {
                release_registers::<128>()
            } else {
                release_registers::<144>()
            }
            loader::run::<T, SLABS>(params, room, work, strip);
        } else if has_mixer() && warpgroup == 1 {
            if is_large {
                release_registers::<120>()
            } else {
                release_registers::<128>()
            }
            mixer::run::<T, SLABS>(params, room, work, strip);
        } else {
            if is_large {
                claim_registers::<256>()
            } else {
                claim_registers::<232>()
            }
            carrier::run::<T, SLABS>(params, room, work, strip);
        }
    }
}
