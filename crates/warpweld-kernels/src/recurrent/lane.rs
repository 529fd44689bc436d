//! How the kernels that run token by token deal a state to lanes, and what those lanes do together.
//!
//! A state has a row for each channel of the output. A *lane group* takes eight rows, and each of its
//! first eight lanes finishes the output of one row.

use core::array::from_fn;
use core::ops::Range;

use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::{afresh, no_unroll};
use warpweld_simt::math::max_magnitude_or_nan;
use warpweld_simt::thread::thread_idx_x;
use warpweld_simt::warp::{lane_id, warp_shuffle_idx, warp_shuffle_xor};

use super::floats::FloatType;
use super::sequences::{Batch, Sequences};
use super::states::{Slot, StateType};
use super::tensor::HeadTensor;
use crate::batch::Divisor;
use crate::element::PACK;

/// The number of state rows that a lane group takes. With fewer, a 16-bit state would have too few
/// bytes in flight.
pub const ROWS: usize = 8;

/// The number of lanes in a group, if each takes `columns` columns of a row.
pub fn group_lanes(state_size: u32, columns: usize) -> u32 {
    (state_size / columns as u32).max(ROWS as u32).next_power_of_two()
}

/// What a lane must know of a layer's operands.
pub(crate) trait RecurrentLayer {
    /// The type of the states, and the numbers of rows and of columns in one head's.
    fn state(&self) -> (StateType, [u32; 2]);

    /// Whether a slot holds a head's state column by column.
    #[cfg_attr(gpu, inline(always))]
    fn is_transposed(&self) -> bool {
        false
    }

    /// The output and its type.
    fn output(&self) -> (FloatType, &HeadTensor);
}

impl Sequences {
    /// A CTA's sequence, and its position among that sequence's CTAs. `later_ctas` is the number of CTAs
    /// for each sequence besides its first, or 1 if there are none.
    ///
    /// A sequence's first CTA takes the longest, because it compares the slots. So the grid starts with
    /// those, and none of them delays the kernel's end.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn find_cta(&self, later_ctas: Divisor, block: u32) -> (u32, u32) {
        let Some(later) = block.checked_sub(self.count) else {
            return (block, 0);
        };
        let (sequence, cta) = later_ctas.split(later);
        (sequence, cta + 1)
    }
}

/// One lane's place in a state.
#[derive(Clone, Copy)]
pub(crate) struct Lane {
    pub log2_group_lanes: u32,
    /// The lane's position in its group.
    pub index: u32,
    pub head: u32,
    /// The channel of the group's first row.
    pub channel: u32,
    /// Which part of each row the lane has.
    pub part: u32,
    /// Whether the state has the lane's columns.
    pub exists: bool,
    /// Whether the lane finishes one row: it stores that row's output and its scale.
    pub writes: bool,
}

impl Lane {
    /// Finds this lane's place in a CTA that takes these `rows` of one head, with a pack of columns for
    /// each lane.
    #[cfg_attr(gpu, inline(always))]
    pub fn in_head(
        layer: &impl RecurrentLayer,
        log2_group_lanes: u32,
        head: u32,
        rows: Range<u32>,
    ) -> Self {
        let (_, [_, columns]) = layer.state();
        let index = thread_idx_x() & ((1 << log2_group_lanes) - 1);
        let channel = rows.start + (thread_idx_x() >> log2_group_lanes) * ROWS as u32;
        let (has_rows, has_columns) = (channel < rows.end, index * (PACK as u32) < columns);
        Self {
            log2_group_lanes,
            index,
            head,
            channel: if has_rows { channel } else { rows.start },
            part: if has_columns { index } else { 0 },
            exists: has_rows & has_columns,
            writes: has_rows & (index < ROWS as u32),
        }
    }

    /// Makes the compiler recompute what follows from the head, because there are no registers to
    /// keep it in.
    #[cfg_attr(gpu, inline(always))]
    pub fn afresh(&self, counter: u32) -> Self {
        Self { head: afresh(self.head, counter), ..*self }
    }

    /// The number of lanes in the lane's group.
    #[cfg_attr(gpu, inline(always))]
    pub fn group_lanes(&self) -> u32 {
        1 << self.log2_group_lanes
    }

    /// The channel of the row that the lane finishes.
    #[cfg_attr(gpu, inline(always))]
    pub fn own_channel(&self) -> u32 {
        self.channel + self.index % ROWS as u32
    }

    /// The index among all of a state's rows of the group's first.
    #[cfg_attr(gpu, inline(always))]
    pub fn first_row(&self, layer: &impl RecurrentLayer) -> u32 {
        let (_, [rows, _]) = layer.state();
        self.head * rows + self.channel
    }

    /// If padding is to be zeros, stores those that fall to the lane's rows of sequence `index`.
    ///
    /// # Safety
    /// The operands are valid, the batch is theirs, and it has the sequence.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn zero_padding(
        &self,
        layer: &impl RecurrentLayer,
        batch: Batch,
        index: u32,
        is_padding: bool,
    ) {
        // SAFETY: the batch has the sequence, and no other sequence has the tokens that are zeroed.
        unsafe {
            for token in batch.zeroed_tokens(index, is_padding) {
                no_unroll();
                self.store_output(layer, token, || 0.0);
            }
        }
    }

    /// Stores the output of the row that the lane finishes, if there is one.
    ///
    /// # Safety
    /// The operands are valid, and have the token.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_output(
        &self,
        layer: &impl RecurrentLayer,
        token: u32,
        y: impl FnOnce() -> f32,
    ) {
        if self.writes {
            let (y, (element, output)) = (y(), layer.output());
            let to = output.at(
                token,
                afresh(self.head, token),
                element.halves(self.channel + self.index),
            );
            // SAFETY: the output has the token, and only this lane writes this channel of it.
            unsafe { element.store(to, y) }
        }
    }

    /// The address of the scale of the row that the lane finishes, if the slot and the row exist.
    #[cfg_attr(gpu, inline(always))]
    pub fn own_scale(&self, layer: &impl RecurrentLayer, slot: Slot) -> Option<DevPtr<f32>> {
        (self.writes & !slot.is_null())
            .then_some(slot.scales.at(self.first_row(layer) + self.index))
    }

    /// The `value` of the lane that finishes `row`.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn of_row(&self, row: usize, value: f32) -> f32 {
        let lane = lane_id() - self.index + row as u32;
        // SAFETY: the whole warp calls this function, as the shuffle needs.
        f32::from_bits(unsafe { warp_shuffle_idx(value.to_bits(), lane) })
    }

    /// The largest magnitude in a row, or NaN if the row holds any. Each lane passes its own part,
    /// or zeros if it has none.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn row_amax<const N: usize>(&self, part: &[f32; N]) -> f32 {
        let mut halves = [part[0], part[1]];
        for column in 2..N {
            halves[column % 2] = max_magnitude_or_nan(halves[column % 2], part[column]);
        }
        let mut amax = max_magnitude_or_nan(halves[0], halves[1]);
        let mut join = |bit: u32| {
            // SAFETY: the whole warp calls this function, and all lanes make the same number of shuffles.
            amax = max_magnitude_or_nan(amax, unsafe { warp_shuffle_xor(amax, 1 << bit) })
        };
        for bit in 0..ROWS.ilog2() {
            join(bit);
        }
        // This loop also keeps ptxas from starting all the rows at once, which would spill.
        for bit in ROWS.ilog2()..self.log2_group_lanes {
            no_unroll();
            join(bit);
        }
        amax
    }
}

/// Reduces the rows to one value, as a tree. Each node is `choose(even, odd, bit)`, where `bit` is
/// the bit of the row's number that tells its two inputs apart.
#[cfg_attr(gpu, inline(always))]
pub(crate) fn reduce_rows(rows: [f32; ROWS], choose: impl Fn(f32, f32, u32) -> f32) -> f32 {
    let [a, b, c, d] = from_fn(|pair| choose(rows[2 * pair], rows[2 * pair + 1], 1));
    choose(choose(a, b, 2), choose(c, d, 2), 4)
}

/// Gives each of eight lanes their sum for row `index % ROWS`. They lie `spacing` lanes apart, and
/// `index` counts them.
///
/// # Safety
/// The whole warp calls this, with a `spacing` of 1, 2 or 4.
#[cfg_attr(gpu, inline(always))]
pub(crate) unsafe fn sum_over_eight(rows: [f32; ROWS], index: u32, spacing: u32) -> f32 {
    reduce_rows(rows, |even, odd, bit| {
        let (kept, given) = if index & bit == 0 { (even, odd) } else { (odd, even) };
        // SAFETY: the whole warp calls this function, and the partner lies in it.
        kept + unsafe { warp_shuffle_xor(given, bit * spacing) }
    })
}

/// Gives each lane its group's sum for row `lane % ROWS`.
///
/// # Safety
/// The whole warp calls this.
#[cfg_attr(gpu, inline(always))]
pub(crate) unsafe fn sum_over_group(rows: [f32; ROWS], lane: u32, log2_group_lanes: u32) -> f32 {
    // SAFETY: the whole warp calls this function, and all lanes make the same number of shuffles.
    unsafe {
        let mut sum = sum_over_eight(rows, lane, 1);
        for bit in ROWS.ilog2()..log2_group_lanes {
            no_unroll();
            sum += warp_shuffle_xor(sum, 1 << bit);
        }
        sum
    }
}
