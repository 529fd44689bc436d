//! A warp's 16 rows of the state, on their way from and to a slot.

use bytemuck::cast;
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::opaque;
use warpweld_simt::math::fma;

use super::work::Work;
use crate::ssd::layer::Layer;
use crate::ssd::states::StateType;
use crate::tile::{Pair, STRIP, Sums, TILE};

/// The channel of each of a lane's two rows. It may be past the head's last.
#[cfg_attr(gpu, inline(always))]
pub(super) fn channels(work: &Work, strip: u32) -> [u32; 2] {
    [0, 1].map(|side| work.first_channel + STRIP * strip + Pair(side).row())
}

/// Where a lane's two rows lie in one slot.
pub(super) struct Rows {
    /// Of the lane's first pair in each.
    addresses: [DevPtr<u8>; 2],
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
        let address = |channel: u32| {
            let row = work.head * layer.channels + channel;
            let index = u64::from(row) * u64::from(layer.state_size) + u64::from(Pair(0).column());
            slot.offset(index * u64::from(element.bytes()))
        };
        Self {
            addresses: channels.map(address),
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

    /// # Safety
    /// The slot is writable.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store<const SLABS: usize>(&self, state: &[Sums; SLABS]) {
        for slab in 0..SLABS {
            let values = |pair| state[slab].get(pair);
            // SAFETY: the caller's duty.
            unsafe {
                match self.element {
                    StateType::F32 => {
                        self.for_pairs::<[u32; 2]>(slab, |pair, to| to.store(cast(values(pair))))
                    }
                    half => self
                        .for_pairs::<u32>(slab, |pair, to| to.store(half.round_pair(values(pair)))),
                }
            }
        }
    }
}
