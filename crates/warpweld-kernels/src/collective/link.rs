//! What a kernel knows of its group, and the one way in which it waits for another rank.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::{no_unroll, opaque, opaque_address};
use warpweld_simt::{arch, thread};

use super::workspace::{BLOCK_STATES, MAX_BLOCKS, PROGRESS, WORKSPACES};

/// Peers whose addresses travel in the parameters, which saves the first store a load.
pub const NEAR_PEERS: usize = 7;
/// Marks a [`Link::status`] whose rank was not late, but made another call.
pub const OUT_OF_STEP: u32 = 1 << 16;
/// A healthy wait ends before it first looks at the clock.
const POLLS_PER_CLOCK_READ: u32 = 32;

/// One rank's view of its group.
///
/// Its `unsafe` methods need these addresses to be live, and the kernel before to have finished.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Link {
    /// This rank's workspace.
    pub local: DevPtr<u8>,
    /// The multicast view of all workspaces, or null.
    pub multicast: DevPtr<u8>,
    /// The workspaces of the next ranks. After the last comes this one.
    pub near: [DevPtr<u8>; NEAR_PEERS],
    /// A word of host memory: 0, or one more than the rank that a wait failed on.
    pub status: DevPtr<u32>,
    /// How long one wait may last.
    pub timeout_ns: u64,
    /// This rank.
    pub rank: u32,
    /// Ranks in the group.
    pub world: u32,
}

/// What earlier calls left for a block.
#[derive(Clone, Copy, Default)]
pub(super) struct BlockState {
    /// Which of its two slots the next Lamport call uses.
    pub slot: u32,
    /// Whether a wait has expired. Such a rank sends nothing more, so that a late peer cannot take
    /// one call's data for another's. It may change during a call: never let a barrier depend on it.
    pub poisoned: bool,
}

impl BlockState {
    #[cfg_attr(gpu, inline(always))]
    pub fn pick(self, [even, odd]: [u64; 2]) -> u64 {
        if self.slot == 0 { even } else { odd }
    }
}

impl Link {
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn has_multicast(&self) -> bool {
        arch::has_sm90() && !self.multicast.is_null()
    }

    /// The rank `step + 1` places after this one, where `step` is less than twice the group.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn rank_after(&self, step: u32) -> u32 {
        let wrap = |rank: u32| rank.min(rank.wrapping_sub(self.world));
        wrap(wrap(self.rank + 1 + step))
    }

    /// See [`PROGRESS`].
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn progress(&self) -> [u32; 2] {
        // SAFETY: see the type.
        unsafe { self.local.offset::<[u32; 2]>(PROGRESS).load_relaxed_gpu() }
    }

    #[cfg_attr(gpu, inline(always))]
    fn state_words(&self, block: u32) -> DevPtr<[u32; 2]> {
        self.local.offset::<[u32; 2]>(BLOCK_STATES).at(block)
    }

    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn block_state(&self) -> BlockState {
        // SAFETY: see the type. The host keeps grids within `MAX_BLOCKS`.
        let [slot, poisoned] =
            unsafe { self.state_words(thread::block_idx_x()).load_relaxed_gpu() };
        BlockState { slot, poisoned: poisoned != 0 }
    }

    /// Tells every block of the next call, however many there are, to use `slot`.
    /// The whole grid calls this, once each block has read its state.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn set_next_slot(&self, slot: u32) {
        let mut block = thread::block_idx_x() + thread::thread_idx_x() * thread::grid_dim_x();
        while block < MAX_BLOCKS {
            no_unroll();
            // SAFETY: see the type. Thread 0 writes its own block's word, and the others write
            // those of blocks that this grid does not have.
            unsafe { self.state_words(block).cast::<u32>().store_relaxed_gpu(slot) };
            block += thread::num_threads();
        }
    }

    /// The workspace of a rank of the group.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn workspace(&self, rank: u32) -> DevPtr<u8> {
        let after = rank.wrapping_sub(self.rank + 1);
        // SAFETY: see the type.
        unsafe { self.peer(after.min(after.wrapping_add(self.world))) }
    }

    /// The workspace of [`Self::rank_after`], for a step within the group.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn peer(&self, step: u32) -> DevPtr<u8> {
        let mut peer = self.near[0];
        for near in 1..NEAR_PEERS {
            peer = if step == near as u32 { opaque_address(self.near[near]) } else { peer };
        }
        // SAFETY: see the type.
        if step < NEAR_PEERS as u32 { peer } else { unsafe { self.far_peer(step) } }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn far_peer(&self, step: u32) -> DevPtr<u8> {
        let entry = self.local.offset::<u64>(WORKSPACES).at(self.rank_after(step));
        // SAFETY: see the type. The table has `world` entries.
        DevPtr::new(unsafe { entry.load() })
    }

    /// Visits the workspaces of the other `world - 1` ranks. Each rank starts with its successor,
    /// so that they do not all store to one link at once.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn for_each_peer(&self, world: u32, mut visit: impl FnMut(DevPtr<u8>)) {
        for step in 0..NEAR_PEERS {
            if step as u32 + 1 < world {
                visit(self.near[step]);
            }
        }
        for step in NEAR_PEERS as u32..world - 1 {
            no_unroll();
            // SAFETY: see the type.
            visit(unsafe { self.far_peer(step) });
        }
    }

    /// Polls until nothing that was `seen` names an `awaited` rank. Returns false if the deadline
    /// passed or the group was already poisoned; the caller then carries on with what it has, so
    /// that its block is not left at a barrier.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn wait<Seen>(
        &self,
        seen: &mut Seen,
        awaited: impl Fn(&Seen) -> Option<u32>,
        poll: impl Fn(&mut Seen),
    ) -> bool {
        let (mut polls_left, mut first_read) = (opaque(POLLS_PER_CLOCK_READ), u64::MAX);
        while let Some(awaited) = awaited(seen) {
            polls_left -= 1;
            if polls_left == 0 {
                polls_left = opaque(POLLS_PER_CLOCK_READ);
                let now = thread::global_timer();
                first_read = first_read.min(now);
                // SAFETY: see the type.
                unsafe {
                    if self.progress()[1] != 0 {
                        return false;
                    }
                    if now - first_read > self.timeout_ns {
                        self.poison(awaited);
                        return false;
                    }
                }
            }
            thread::spin_loop();
            poll(seen);
        }
        true
    }

    /// The first thread to get here tells the host and every block.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn poison(&self, awaited: u32) {
        // SAFETY: see the type.
        unsafe {
            if self.local.offset::<u32>(PROGRESS).at(1).increment_relaxed_gpu(u32::MAX) == 0 {
                self.status.store_relaxed_sys(awaited + 1);
                for block in 0..opaque(MAX_BLOCKS) {
                    no_unroll();
                    self.state_words(block).cast::<u32>().at(1).store_relaxed_gpu(1);
                }
            }
        }
    }
}
