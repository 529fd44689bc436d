//! A lane's part of an [8-bit state](super::eight_bits), for a kernel that computes on a pack of columns
//! in each row.

use bytemuck::cast;
use warpweld_simt::convert::permute_bytes;
use warpweld_simt::global::DevPtr;
use warpweld_simt::hint::settle;

use super::dither::Digest;
use super::lane::{Lane, ROWS, RecurrentLayer};
use super::states::Slot;
use crate::element::{Floats, PACK};

/// The codes and the scale, as they lie in a slot.
#[derive(Clone, Copy)]
pub(crate) struct LaneCodes {
    rows: [[u32; 2]; ROWS],
    /// The scale of the row that the lane finishes.
    pub scale: f32,
}

/// The index among a state's elements of the lane's first in one row.
#[cfg_attr(gpu, inline(always))]
fn first_code(layer: &impl RecurrentLayer, lane: &Lane, row: usize) -> u32 {
    let (_, [_, columns]) = layer.state();
    (lane.first_row(layer) + row as u32) * columns + lane.part * PACK as u32
}

/// The address of one of the lane's rows, or in a transposed slot of one of its columns.
#[cfg_attr(gpu, inline(always))]
fn address(layer: &impl RecurrentLayer, lane: &Lane, slot: Slot, row: usize) -> DevPtr<[u32; 2]> {
    let (_, [rows, columns]) = layer.state();
    let column = lane.head * columns + lane.part * PACK as u32;
    let (first, step) = match layer.is_transposed() {
        true => (column * rows + lane.channel, rows),
        false => (first_code(layer, lane, 0), columns),
    };
    slot.elements.at(first + row as u32 * step).cast()
}

/// Converts a lane's codes between its rows and the order of the slot, either way.
#[cfg_attr(gpu, inline(always))]
fn reordered(layer: &impl RecurrentLayer, codes: [[u32; 2]; ROWS]) -> [[u32; 2]; ROWS] {
    if !layer.is_transposed() {
        return codes;
    }
    let mut transposed = codes;
    for down in 0..2 {
        for across in 0..2 {
            let [a, b, c, d] = [0, 1, 2, 3].map(|row| codes[4 * down + row][across]);
            let pairs = [
                [permute_bytes::<0x5140>(a, b), permute_bytes::<0x5140>(c, d)],
                [permute_bytes::<0x7362>(a, b), permute_bytes::<0x7362>(c, d)],
            ];
            for half in 0..2 {
                let ([upper, lower], column) = (pairs[half], 4 * across + 2 * half);
                transposed[column][down] = permute_bytes::<0x5410>(upper, lower);
                transposed[column + 1][down] = permute_bytes::<0x7632>(upper, lower);
            }
        }
    }
    transposed
}

impl LaneCodes {
    /// Starts the loads. A null slot gives zeros.
    ///
    /// # Safety
    /// `slot` is null, or holds a readable state of this layer.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load(layer: &impl RecurrentLayer, lane: &Lane, slot: Slot) -> Self {
        let mut rows = [[0; 2]; ROWS];
        // SAFETY: only what the slot has is loaded.
        unsafe {
            if lane.exists & !slot.is_null() {
                for row in 0..ROWS {
                    rows[row] = address(layer, lane, slot, row).load();
                }
            }
            Self { rows, scale: lane.own_scale(layer, slot).map_or(0.0, |from| from.load()) }
        }
    }

    /// The values that the codes stand for.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn widen(&self, layer: &impl RecurrentLayer, lane: &Lane) -> [Floats; ROWS] {
        let ((element, _), mut state) = (layer.state(), [[0.0; PACK]; ROWS]);
        let rows = reordered(layer, self.rows);
        for row in 0..ROWS {
            // SAFETY: the whole warp calls this function, as the shuffle needs.
            let ([low, high], scale) = (rows[row], unsafe { lane.of_row(row, self.scale) });
            let codes: Floats = cast([element.widen_codes(low), element.widen_codes(high)]);
            state[row] = codes.map(|code| code * scale);
        }
        state
    }

    /// Rounds the lane's part of a state stochastically.
    ///
    /// # Safety
    /// The whole warp calls this.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn round(
        layer: &impl RecurrentLayer,
        lane: &Lane,
        state: &[Floats; ROWS],
        digest: Digest,
    ) -> Self {
        let ((element, _), mut rounded) =
            (layer.state(), Self { rows: [[0; 2]; ROWS], scale: 0.0 });
        // SAFETY: the whole warp calls this function, as the reductions need.
        unsafe {
            let dither = digest.dither();
            for row in 0..ROWS {
                // Without `settle`, every row would be started before it is known that one is needed.
                let part = state[row].map(|value| if lane.exists { settle(value) } else { 0.0 });
                let scale = element.row_scale(lane.row_amax(&part));
                let (quads, first): ([[f32; 4]; 2], _) = (cast(part), first_code(layer, lane, row));
                for quad in 0..2 {
                    let dither = dither.after(first + 4 * quad as u32);
                    let offsets = [0, 1, 2, 3].map(|at| element.rounding_offset(dither.after(at)));
                    rounded.rows[row][quad] = element.round_codes(quads[quad], scale, offsets);
                }
                rounded.scale = if lane.index == row as u32 { scale.value } else { rounded.scale };
            }
        }
        Self { rows: reordered(layer, rounded.rows), ..rounded }
    }

    /// Stores the codes and the scale, unless the slot is null.
    ///
    /// # Safety
    /// `slot` is null, or holds a writable state of this layer.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store(&self, layer: &impl RecurrentLayer, lane: &Lane, slot: Slot) {
        // SAFETY: only what the slot has is stored.
        unsafe {
            if let Some(to) = lane.own_scale(layer, slot) {
                to.store(self.scale);
            }
            if lane.exists & !slot.is_null() {
                for row in 0..ROWS {
                    address(layer, lane, slot, row).store(self.rows[row]);
                }
            }
        }
    }
}
