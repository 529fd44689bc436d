//! Hazards in shared memory: `cp.async`, TMA and `wgmma`, whose results must be waited for.

use warpweld_sim::Launch;
use warpweld_simt::bulk::{TILE_BYTES, TensorMap, copy_tile};
use warpweld_simt::global::DevPtr;
use warpweld_simt::matrix::{self, Operand};
use warpweld_simt::mbarrier::MBarrier;
use warpweld_simt::shared::{SharedPtr, proxy_fence};
use warpweld_simt::warpgroup::{self, InFlight, WARPGROUP_SIZE};
use warpweld_simt::{async_copy, thread};

use crate::rig::{Rig, faults, passes};

#[derive(Clone, Copy, PartialEq)]
enum Step {
    WaitForCopies,
    WaitForLatestCopy,
    Fence,
    WaitForBulk,
    WaitForProduct,
}

/// Copies one tile by `cp.async` and one by TMA, and multiplies them. The `omitted` step is left
/// out.
fn multiply(rig: &Rig, omitted: Option<Step>) {
    let (page, takes) = (rig.pages[0], move |step| omitted != Some(step));
    let body = move || {
        let (me, tile) =
            (thread::thread_idx_x(), |index| SharedPtr::base().offset(index * TILE_BYTES));
        let barrier = MBarrier(tile(2));
        // SAFETY: the simulator checks every access.
        unsafe {
            for line in (me..TILE_BYTES / 16).step_by(WARPGROUP_SIZE as usize) {
                async_copy::copy_or_zero(
                    tile(0).offset(16 * line),
                    DevPtr::new(page).at(line),
                    true,
                );
                async_copy::commit();
            }
            match omitted {
                Some(Step::WaitForCopies) => (),
                Some(Step::WaitForLatestCopy) => async_copy::wait::<1>(),
                _ => async_copy::wait::<0>(),
            }
            if takes(Step::Fence) {
                proxy_fence();
            }
            if me == 0 {
                barrier.init();
                barrier.arrive_expecting(TILE_BYTES);
                copy_tile::<0>(
                    tile(1),
                    &TensorMap::simulated(page, [64, 1, 64], [128, 0]),
                    [0; 3],
                    barrier,
                );
            }
            thread::sync_threads();
            if takes(Step::WaitForBulk) {
                barrier.wait(0);
            }
            let mut sums = InFlight::new([0.0; 32]);
            sums.add_product::<true>(
                Operand::F16,
                [matrix::load::<false>(tile(1).offset(16 * me)); 4],
                tile(0),
            );
            if takes(Step::WaitForProduct) {
                warpgroup::wait::<0>();
            }
            sums.landed();
        }
    };
    let mut launch = Launch::new("multiply", 1, WARPGROUP_SIZE, body);
    (launch.specific, launch.shared_bytes) = (true, 2 * TILE_BYTES + 8);
    rig.launch(0, launch);
}

#[test]
fn a_tile_is_read_only_after_its_copy_was_waited_for() {
    passes(|rig| multiply(rig, None));
    for step in [Step::WaitForCopies, Step::WaitForLatestCopy, Step::WaitForBulk] {
        faults(&["copy that has not been waited for"], |rig| multiply(rig, Some(step)));
    }
}

#[test]
fn tensor_cores_need_a_proxy_fence_and_their_sums_a_wait() {
    faults(&["no proxy fence"], |rig| multiply(rig, Some(Step::Fence)));
    faults(&["before their `wgmma` was waited for"], |rig| {
        multiply(rig, Some(Step::WaitForProduct))
    });
}

/// The first warp writes a line, the last warp reads it, and the first writes it again. `barriers`
/// says which of the two gaps have a block barrier.
fn message_passing(rig: &Rig, barriers: [bool; 2]) {
    let body = move || {
        let (me, line) = (thread::thread_idx_x(), SharedPtr::base());
        // SAFETY: the simulator checks every access.
        unsafe {
            let barrier_if = |wanted| {
                if wanted {
                    thread::sync_threads();
                }
            };
            if me == 0 {
                line.store_line([1; 4]);
            }
            barrier_if(barriers[0]);
            if me == WARPGROUP_SIZE - 1 {
                line.load_line();
            }
            barrier_if(barriers[1]);
            if me == 0 {
                line.store_line([2; 4]);
            }
        }
    };
    let mut launch = Launch::new("message_passing", 1, WARPGROUP_SIZE, body);
    launch.shared_bytes = 16;
    rig.launch(0, launch);
}

#[test]
fn warps_share_a_line_only_across_a_barrier() {
    passes(|rig| message_passing(rig, [true, true]));
    for barriers in [[false, true], [true, false]] {
        faults(&["by another warp, with no barrier since"], |rig| message_passing(rig, barriers));
    }
}
