//! Which part of a tile a lane takes, and how the lanes of one channel add up their sums.
//!
//! Adjacent lanes take adjacent memory. In `[V, K]` those share their channels, so shuffles suffice. In
//! `[K, V]` they belong to different lane groups, and a group spans all the CTA's warps.

use core::ops::Range;

use bytemuck::cast;
use warpweld_simt::hint::no_unroll;
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::thread::{sync_threads, thread_idx_x};
use warpweld_simt::warp::{WARP_SIZE, lane_id, warp_shuffle_idx, warp_shuffle_xor};

use super::params::{DecodeParams, GROUPS, SUM_BYTES, TILE_CHANNELS};
use crate::delta::layer::Layer;
use crate::element::{Floats, PACK};
use crate::recurrent::floats::{FloatType, QUAD};
use crate::recurrent::lane::{Lane, ROWS, RecurrentLayer, sum_over_eight};
use crate::recurrent::lane_state::LaneState;
use crate::recurrent::states::StateType;
use crate::recurrent::tensor::HeadTensor;

impl RecurrentLayer for Layer {
    #[cfg_attr(gpu, inline(always))]
    fn state(&self) -> (StateType, [u32; 2]) {
        (self.states.element, [self.value_size, self.key_size])
    }

    #[cfg_attr(gpu, inline(always))]
    fn is_transposed(&self) -> bool {
        self.k_by_v != 0
    }

    #[cfg_attr(gpu, inline(always))]
    fn output(&self) -> (FloatType, &HeadTensor) {
        (self.activations, &self.o)
    }
}

/// One lane's view of its CTA's tile, in a state of `[K, V]` or else of `[V, K]`.
pub(super) struct Tile<'a, const K_BY_V: bool> {
    pub params: &'a DecodeParams,
    /// The tile's position among all those of a state.
    pub position: u32,
    pub lane: Lane,
    pub state: LaneState,
    /// The first key column of each of the lane's two quads.
    pub keys: [u32; 2],
    /// Whether the kernel knows that every lane has a part of the state.
    pub is_whole: bool,
    /// Whether the lane has a part, and belongs to the first group. Together such lanes have a whole key.
    pub leads: bool,
    /// The tile's value channels within its head.
    pub channels: Range<u32>,
}

impl<'a, const K_BY_V: bool> Tile<'a, K_BY_V> {
    /// The distance between the lanes of a group.
    const SPACING: u32 = if K_BY_V { GROUPS } else { 1 };

    /// The tile at this position among those of a sequence, as this thread sees it. If it `is_whole`, every
    /// lane has a part.
    #[cfg_attr(gpu, inline(always))]
    pub fn new(params: &'a DecodeParams, [position, thread]: [u32; 2], is_whole: bool) -> Self {
        let DecodeParams { ref layer, log2_group_lanes, .. } = *params;
        let (head, within) = params.tiles_per_head.split(position);
        let start = within * TILE_CHANNELS;
        let end = start
            + if is_whole { TILE_CHANNELS } else { TILE_CHANNELS.min(layer.value_size - start) };
        let (index, group) = match K_BY_V {
            true => (thread / GROUPS, thread % GROUPS),
            false => (thread & ((1 << log2_group_lanes) - 1), thread >> log2_group_lanes),
        };
        let has_keys = is_whole | (index * (PACK as u32) < layer.key_size);
        let has_channels = is_whole | (start + group * (ROWS as u32) < end);
        // A lane that has nothing to do repeats the first lane's loads, so that it can stay in the shuffles.
        let (part, group) =
            (if has_keys { index } else { 0 }, if has_channels { group } else { 0 });
        let (exists, writes) = (has_keys & has_channels, has_channels & (index < ROWS as u32));
        let channel = start + group * ROWS as u32;
        let mut lane = Lane { log2_group_lanes, index, head, channel, part, exists, writes };
        let (state, keys);
        if K_BY_V {
            let (element, key, quad) = (layer.states.element, part * ROWS as u32, QUAD as u32);
            let first_row = head * layer.key_size + key;
            state =
                LaneState::within(element, first_row, layer.value_size, start..end, group, exists);
            keys = [key, key + quad];
            // The two quads may lie apart, so `channel` is right only for the lane's own channel.
            lane.channel =
                if index & quad == 0 { state.columns[0] } else { state.columns[1] - quad };
        } else {
            state = LaneState::new(layer, &lane);
            keys = state.columns;
        }
        Self {
            params,
            position,
            lane,
            state: state.with_fixed_rows(is_whole),
            keys,
            is_whole,
            leads: exists & (group == 0),
            channels: start..end,
        }
    }

    /// Starts to bring a slot to the L2 cache, if the pool has it. In either layout, each tile of a head takes a
    /// contiguous share.
    ///
    /// # Safety
    /// The operands are valid.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn prefetch(&self, slot: u32) {
        let (layer, Range { start, end }) = (&self.params.layer, &self.channels);
        let (element, pool) = (layer.states.element, &layer.states.initial);
        let channel_bytes = layer.key_size * if element.has_8_bits() { 1 } else { element.bytes() };
        let before =
            u64::from(self.lane.head * layer.value_size + start) * u64::from(channel_bytes);
        if (slot < pool.slots) & (slot != layer.sequences.null_slot) {
            let share = pool.slot(slot).offset::<u8>(before);
            // SAFETY: only whole lines of a slot that the pool has are touched.
            unsafe { share.prefetch_bytes((end - start) * channel_bytes) }
        }
    }

    /// Sums over the lane's group. The first two results are those of `by_channel` for the lane's own
    /// channel, and the other three those of `common`. Every lane of one channel gets the same bits, however
    /// many sums there are.
    ///
    /// # Safety
    /// The whole CTA calls this, with the next `round` each time, and has its shared memory.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn sum<const BY_CHANNEL: usize, const COMMON: usize>(
        &self,
        by_channel: [Floats; BY_CHANNEL],
        common: [f32; COMMON],
        round: u32,
    ) -> [f32; 5] {
        let (mut sums, index) = ([0.0; 5], self.lane.index);
        sums[2..2 + COMMON].copy_from_slice(&common);
        // SAFETY: the whole CTA is here, and all its lanes make the same number of shuffles.
        unsafe {
            for at in 0..BY_CHANNEL {
                sums[at] = sum_over_eight(by_channel[at], index, Self::SPACING);
            }
            for bit in 0..ROWS.ilog2() {
                for at in 2..2 + COMMON {
                    sums[at] += warp_shuffle_xor(sums[at], Self::SPACING << bit);
                }
            }
            if K_BY_V {
                return self.sum_over_warps(sums, COMMON == 3, round);
            }
            for bit in ROWS.ilog2()..self.params.log2_group_lanes {
                no_unroll();
                for at in 0..2 + COMMON {
                    if (at < BY_CHANNEL) | (at >= 2) {
                        sums[at] += warp_shuffle_xor(sums[at], 1 << bit);
                    }
                }
            }
        }
        sums
    }

    /// Adds up what the same lane of every warp passes.
    ///
    /// # Safety
    /// The conditions of [`Self::sum`] hold.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn sum_over_warps(
        &self,
        [a, b, c, d, e]: [f32; 5],
        has_fifth: bool,
        round: u32,
    ) -> [f32; 5] {
        let (threads, mut sums) = (self.params.threads(), [0.0; 5]);
        let place =
            |thread: u32| SharedPtr::base().offset((round % 2 * threads + thread) * SUM_BYTES);
        // SAFETY: the whole CTA reaches the barrier. A thread stores to its own place, which nobody has
        // read since the barrier of the round before.
        unsafe {
            place(thread_idx_x()).store_line(cast([a, b, c, d]));
            if has_fifth {
                place(thread_idx_x()).offset(16).store_f32(e);
            }
            sync_threads();
            for warp in 0..threads / WARP_SIZE {
                no_unroll();
                let from = place(warp * WARP_SIZE + lane_id());
                let [a, b, c, d]: [f32; 4] = cast(from.load_line());
                let theirs = [a, b, c, d, if has_fifth { from.offset(16).load_f32() } else { 0.0 }];
                for at in 0..5 {
                    sums[at] += theirs[at];
                }
            }
        }
        sums
    }

    /// For each of the group's channels, the `value` of a lane whose own channel that is.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn gather(&self, value: f32) -> Floats {
        let (first, mut all) =
            (lane_id() - self.lane.index % ROWS as u32 * Self::SPACING, [0.0; PACK]);
        for channel in 0..PACK {
            let lane = first + channel as u32 * Self::SPACING;
            // SAFETY: the whole warp calls this function, as the shuffle needs.
            all[channel] = f32::from_bits(unsafe { warp_shuffle_idx(value.to_bits(), lane) });
        }
        all
    }
}
