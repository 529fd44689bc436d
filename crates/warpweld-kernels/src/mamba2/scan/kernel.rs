//! The scan's entry point, which gives each warpgroup its role and its registers.

use warpweld_simt::arch::has_sm90a;
use warpweld_simt::grid::follow_predecessor;
use warpweld_simt::thread::{sync_threads, thread_idx_x};
use warpweld_simt::warpgroup::{claim_registers, release_registers};

use super::params::{ScanParams, has_mixer};
use super::scheduler::Work;
use super::smem::{Places, Room};
use super::{intra_chunk, producer, state_consumer};
use crate::element::Half;
use crate::recurrent::pipeline::Pipeline;
use crate::tile::{STRIPS, has_narrow_range, warp_index};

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
    let room = Room { slabs: SLABS as u32, outputs, gated, pipeline: Pipeline { stages: params.stages } };
    // SAFETY: the caller's duty. All threads of the block find the same work.
    unsafe {
        let room = Places::new(room);
        if has_sm90a() && thread_idx_x() < Pipeline::MOST_STAGES {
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
            producer::run::<T, SLABS>(params, room, work, strip);
        } else if has_mixer() && warpgroup == 1 {
            if is_large {
                release_registers::<120>()
            } else {
                release_registers::<128>()
            }
            intra_chunk::run::<T, SLABS>(params, room, work, strip);
        } else {
            if is_large {
                claim_registers::<256>()
            } else {
                claim_registers::<232>()
            }
            state_consumer::run::<T, SLABS>(params, room, work, strip);
        }
    }
}
