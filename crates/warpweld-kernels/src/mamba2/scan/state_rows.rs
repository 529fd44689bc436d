//! A warp's 16 rows of the state, on their way from and to a slot.

use bytemuck::cast;
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::{afresh, no_unroll, opaque};
use warpweld_simt::math::fma;
use warpweld_simt::warp::{WARP_SIZE, lane_id};

use super::scheduler::{Span, Work};
use crate::recurrent::dither::{Digest, Dither};
use crate::mamba2::layer::Layer;
use crate::recurrent::states::StateType;
use crate::tile::{Pair, STRIP, Sums, TILE};

/// The channel of each of a lane's two rows. It may be past the head's last.
#[cfg_attr(gpu, inline(always))]
pub(super) fn channels(work: &Work, strip: u32) -> [u32; 2] {
    [0, 1].map(|side| work.first_channel + STRIP * strip + Pair(side).row())
}

/// What the rounding of the state after a span is keyed on: the state, and the last token's `B` and `C`.
/// Those vary from call to call even while the state hardly does.
///
/// # Safety
/// The span is one of this work's.
#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn digest<const SLABS: usize>(
    layer: &Layer,
    work: &Work,
    span: &Span,
    state: &[Sums; SLABS],
) -> Digest {
    let mut digest = Digest::default();
    for slab in 0..SLABS {
        for pair in Pair::all() {
            digest = digest.with(state[slab].get(pair).map(f32::to_bits));
        }
    }
    let (group, mut column) = (work.group, afresh(lane_id(), span.length));
    let last = (span.start + span.length).checked_sub(1).filter(|&it| it >= work.sequence.start);
    let Some(last) = last else { return digest };
    for _ in 0..layer.state_size.div_ceil(WARP_SIZE) {
        no_unroll();
        let at = column.min(layer.state_size - 1);
        // SAFETY: the sequence has that token, and its rows have that column.
        let [b, c] = [&layer.b, &layer.c].map(|it| unsafe { it.at(last, group, at).load() });
        digest = digest.with([u32::from(b) << 16 | u32::from(c)]);
        column += WARP_SIZE;
    }
    digest
}

/// Where a lane's two rows lie in one slot.
pub(super) struct Rows {
    /// Of the lane's first pair in each.
    addresses: [DevPtr<u8>; 2],
    /// Of the upper of those pairs, among the state's elements.
    index: u32,
    exist: [bool; 2],
    columns: u32,
    element: StateType,
}

impl Rows {
    #[cfg_attr(gpu, inline(always))]
    pub fn new(
        layer: &Layer,
        work: &Work,
        strip: u32,
        slot: DevPtr<u8>,
        element: StateType,
    ) -> Self {
        let channels = channels(work, strip);
        let index = |channel: u32| {
            (work.head * layer.channels + channel) * layer.state_size + Pair(0).column()
        };
        let address = |channel| slot.offset(u64::from(index(channel)) * u64::from(element.bytes()));
        Self {
            addresses: channels.map(address),
            index: index(channels[0]),
            exist: channels.map(|channel| channel < layer.channels),
            columns: layer.state_size,
            element,
        }
    }

    /// Visits the lane's pairs of a slab that exist, each with its address.
    #[cfg_attr(gpu, inline(always))]
    fn for_pairs<U>(&self, slab: usize, mut visit: impl FnMut(Pair, DevPtr<U>)) {
        for side in 0..2 {
            let columns = opaque(if self.exist[side] { self.columns } else { 0 });
            for pair in (0..8).map(|pack| Pair(2 * pack + side)) {
                let column = TILE * slab as u32 + pair.pack_column();
                if column < columns {
                    visit(pair, self.addresses[side].cast::<U>().at(column / 2));
                }
            }
        }
    }

    /// Makes `state` into `state * decay + the slot`.
    ///
    /// # Safety
    /// The slot is readable.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn add_to<const SLABS: usize>(&self, state: &mut [Sums; SLABS], decay: f32) {
        for slab in 0..SLABS {
            let mut loaded = [[0.0; 2]; 16];
            // SAFETY: the caller's duty.
            unsafe {
                if self.element == StateType::F32 {
                    self.for_pairs::<[u32; 2]>(slab, |pair, from| {
                        loaded[pair.0] = cast(from.load())
                    });
                } else {
                    let mut halves = [0; 16];
                    self.for_pairs::<u32>(slab, |pair, from| halves[pair.0] = from.load());
                    loaded = halves.map(|pair| self.element.widen_pair(pair));
                }
            }
            state[slab] = state[slab].map(|pair, at, old| fma(old, decay, loaded[pair.0][at]));
        }
    }

    /// Only a state of 16 bits needs its `digest`.
    ///
    /// # Safety
    /// The whole warp calls this, and the slot is writable.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store<const SLABS: usize>(
        &self,
        state: &[Sums; SLABS],
        digest: impl FnOnce() -> Digest,
    ) {
        // SAFETY: the caller's duty.
        unsafe {
            if self.element == StateType::F32 {
                for slab in 0..SLABS {
                    let values = |pair| cast(state[slab].get(pair));
                    self.for_pairs::<[u32; 2]>(slab, |pair, to| to.store(values(pair)));
                }
                return;
            }
            let upper = digest().dither().after(self.index);
            let dithers = [upper, upper.after(8 * self.columns)];
            for slab in 0..SLABS {
                let dithers = dithers.map(|dither| dither.after(TILE * slab as u32));
                let halves = match self.element {
                    StateType::BF16 => round(StateType::BF16, &state[slab], dithers),
                    _ => round(StateType::F16, &state[slab], dithers),
                };
                self.for_pairs::<u32>(slab, |pair, to| to.store(halves[pair.0]));
            }
        }
    }
}

/// A slab's pairs in 16 bits, given the dither of each row's first.
#[cfg_attr(gpu, inline(always))]
fn round(element: StateType, slab: &Sums, dithers: [Dither; 2]) -> [u32; 16] {
    let mut halves = [0; 16];
    for pair in Pair::all() {
        let dither = dithers[pair.side()].after(pair.pack_column());
        halves[pair.0] = dither.round_pair(element, slab.get(pair));
    }
    halves
}
