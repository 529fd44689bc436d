//! Loads a lane's part of a state into `f32`, and stores it.

use core::array::from_fn;
use core::ops::Range;

use bytemuck::cast;
use half::{bf16, f16};
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::hint::{afresh, settle};
use warpweld_simt::math::wide_product;

use super::dither::{Digest, Dither};
use super::lane::{Lane, ROWS, RecurrentLayer};
use super::states::StateType;
use crate::element::{Element, Floats, PACK};

/// Where a lane's part of a state lies, in any slot.
pub(crate) struct LaneState {
    element: StateType,
    /// The first column of each quad.
    pub columns: [u32; 2],
    first_row: u32,
    row_bytes: u32,
    exists: bool,
    /// Always [`ROWS`], but the compiler may not know that.
    rows: u32,
    /// Whether `row_bytes` is a constant of the kernel.
    has_fixed_rows: bool,
}

impl LaneState {
    #[cfg_attr(gpu, inline(always))]
    pub fn new(layer: &impl RecurrentLayer, lane: &Lane) -> Self {
        let (element, [_, columns]) = layer.state();
        Self::within(element, lane.first_row(layer), columns, 0..columns, lane.part, lane.exists)
    }

    /// The `part`th of the lanes that share these `columns` of eight rows. Rows are counted as they lie in
    /// the slot, where each has `row_len` elements. The quads are placed so that those lanes' accesses
    /// coalesce.
    #[cfg_attr(gpu, inline(always))]
    pub fn within(
        element: StateType,
        first_row: u32,
        row_len: u32,
        columns: Range<u32>,
        part: u32,
        exists: bool,
    ) -> Self {
        let Range { start, end } = columns;
        Self {
            element,
            columns: if element == StateType::F32 {
                [start + 4 * part, start + 4 * part + (end - start) / 2]
            } else {
                [start + 8 * part, start + 8 * part + 4]
            },
            first_row,
            row_bytes: row_len * element.bytes(),
            exists,
            rows: ROWS as u32,
            has_fixed_rows: false,
        }
    }

    /// Says whether the length of a row is a constant of the kernel. All rows then share one address, and
    /// differ only in their immediates.
    #[cfg_attr(gpu, inline(always))]
    pub fn with_fixed_rows(self, has_fixed_rows: bool) -> Self {
        Self { has_fixed_rows, ..self }
    }

    /// Makes the compiler recompute the rows' addresses, because there are no registers to keep
    /// them in.
    #[cfg_attr(gpu, inline(always))]
    pub fn afresh(&self, counter: u32) -> Self {
        Self { row_bytes: afresh(self.row_bytes, counter), ..*self }
    }

    /// Puts a branch between the rows of a rounded store. If the state lives on, ptxas would otherwise round
    /// all of them at once, and spill.
    #[cfg_attr(gpu, inline(always))]
    pub fn row_by_row(&self) -> Self {
        Self { rows: self.row_bytes.min(ROWS as u32), ..*self }
    }

    #[cfg_attr(gpu, inline(always))]
    fn quad(&self, slot: DevPtr<u8>, row: usize, quad: usize) -> DevPtr<Line> {
        let (down, across) =
            (row as u32 * self.row_bytes, self.columns[quad] * self.element.bytes());
        let first = slot.offset::<u8>(u64::from(self.first_row) * u64::from(self.row_bytes));
        if self.has_fixed_rows { first.at(across).at(down) } else { first.at(down + across) }.cast()
    }

    /// # Safety
    /// The slot is writable, and the state has this lane's columns.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store_line(&self, slot: DevPtr<u8>, row: usize, quad: usize, line: Line) {
        let to = self.quad(slot, row, quad);
        // `store` takes pairs of words, which ptxas moves through the same four registers, so each store
        // waits for the one before it. `store_if` takes single words.
        // SAFETY: the slot has the line.
        unsafe { if self.has_fixed_rows { to.store_if(true, line) } else { to.store(line) } }
    }

    /// Loads 16 bytes of each row, or 32 for `f32`, as they lie in the slot. A null slot gives
    /// zeros.
    ///
    /// # Safety
    /// `slot` is null, or holds a readable state of this layer.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load(&self, slot: DevPtr<u8>) -> [[Line; ROWS]; 2] {
        // SAFETY: the load is predicated on the slot not being null, and on the state having this
        // lane's columns.
        let line = |row, quad, wanted: bool| unsafe {
            self.quad(slot, row, quad).load_if(wanted & self.exists & !slot.is_null())
        };
        [
            from_fn(|row| line(row, 0, true)),
            from_fn(|row| line(row, 1, self.element == StateType::F32)),
        ]
    }

    /// [`Self::load`] in fewer instructions. A lane that has no part of the state repeats another's loads.
    ///
    /// # Safety
    /// The conditions of [`Self::load`] hold.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_repeating(&self, slot: DevPtr<u8>) -> [[Line; ROWS]; 2] {
        let mut lines = [[[0; 4]; ROWS]; 2];
        if slot.is_null() {
            core::hint::cold_path();
            // `settle` keeps the zeros out of the other branch.
            return [[[settle(0.0).to_bits(); 4]; ROWS]; 2];
        }
        let firsts = [0, 1].map(|quad| self.quad(slot, 0, quad));
        for row in 0..ROWS {
            for quad in 0..if self.element == StateType::F32 { 2 } else { 1 } {
                let from = firsts[quad].offset::<Line>(wide_product(self.row_bytes, row as u32));
                // SAFETY: the slot is readable, and has the rows and the columns that any lane names.
                lines[quad][row] = unsafe { from.load() };
            }
        }
        lines
    }

    #[cfg_attr(gpu, inline(always))]
    pub fn widen(&self, [firsts, seconds]: [[Line; ROWS]; 2]) -> [Floats; ROWS] {
        let mut state = [[0.0; PACK]; ROWS];
        match self.element {
            StateType::F32 => state = from_fn(|row| cast([firsts[row], seconds[row]])),
            StateType::BF16 => {
                for row in 0..ROWS {
                    state[row] = bf16::widen([firsts[row]]);
                }
            }
            _ => {
                for row in 0..ROWS {
                    state[row] = f16::widen([firsts[row]]);
                }
            }
        }
        state
    }

    /// Widens the lane's part of a deferred tile. If the part starts where the tile does, its `first_word`
    /// takes the place of what the slot holds.
    #[cfg_attr(gpu, inline(always))]
    pub fn widen_deferred(
        &self,
        mut lines: [[Line; ROWS]; 2],
        first_word: Option<u32>,
    ) -> [Floats; ROWS] {
        lines[0][0][0] = first_word.unwrap_or(lines[0][0][0]);
        self.widen(lines)
    }

    /// [`Self::store`], with a dither that follows from the unrounded state.
    ///
    /// # Safety
    /// The conditions of [`Self::store`] hold.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_deferred(&self, slot: DevPtr<u8>, state: &[Floats; ROWS]) {
        let digest = digest_of(state);
        // SAFETY: the caller meets the same conditions.
        unsafe { self.store(slot, state, digest, true) }
    }

    /// Stores the lane's part of the state, unless the slot is null.
    ///
    /// # Safety
    /// The whole warp calls this with the same slot, which is null or holds a writable state of
    /// this layer.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store(
        &self,
        slot: DevPtr<u8>,
        state: &[Floats; ROWS],
        digest: Digest,
        may_be_nan: bool,
    ) {
        if slot.is_null() {
            return;
        }
        // SAFETY: the slot is not null, so it is writable, and only lanes whose columns exist
        // store. The whole warp has the same type, so it reaches `store_rounded` together.
        unsafe {
            match self.element {
                StateType::F32 if self.exists => {
                    for row in 0..ROWS {
                        let lines: [Line; 2] = cast(state[row]);
                        self.store_line(slot, row, 0, lines[0]);
                        self.store_line(slot, row, 1, lines[1]);
                    }
                }
                StateType::F32 => (),
                StateType::BF16 => {
                    self.store_rounded(StateType::BF16, slot, state, digest, may_be_nan)
                }
                _ => self.store_rounded(StateType::F16, slot, state, digest, true),
            }
        }
    }

    /// Stores the lane's part in 16 bits, rounded stochastically.
    ///
    /// # Safety
    /// The whole warp calls this with the same slot, which holds a writable state of this layer.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store_rounded(
        &self,
        element: StateType,
        slot: DevPtr<u8>,
        state: &[Floats; ROWS],
        digest: Digest,
        may_be_nan: bool,
    ) {
        // SAFETY: no lane has left yet, so the whole warp takes part in the reduction.
        let dither = unsafe { digest.dither() };
        if !self.exists {
            return;
        }
        // SAFETY: the slot is writable, and the state has this lane's columns.
        unsafe {
            // The test for NaN is a third of the rounding's instructions.
            if may_be_nan {
                self.store_pairs(
                    slot,
                    state,
                    dither,
                    #[cfg_attr(gpu, inline(always))]
                    |dither, pair| dither.round_pair(element, pair),
                );
            } else {
                self.store_pairs(slot, state, dither, Dither::round_numbers_to_bf16);
            }
        }
    }

    /// Stores the state in 16 bits, as `round` makes them of each pair and its dither.
    ///
    /// # Safety
    /// The slot is writable, and the state has this lane's columns.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn store_pairs(
        &self,
        slot: DevPtr<u8>,
        state: &[Floats; ROWS],
        dither: Dither,
        round: impl Fn(Dither, [f32; 2]) -> u32,
    ) {
        for row in 0..ROWS {
            if row as u32 >= self.rows {
                break;
            }
            let first = (self.first_row + row as u32) * (self.row_bytes / 2) + self.columns[0];
            let (dither, pairs): (_, [[f32; 2]; 4]) = (dither.after(first), cast(state[row]));
            let mut line = [0; 4];
            for pair in 0..4 {
                line[pair] = round(dither.after(2 * pair as u32), pairs[pair]);
            }
            // SAFETY: the slot is writable, and the state has this lane's columns.
            unsafe { self.store_line(slot, row, 0, line) }
        }
    }
}

/// The hash of a lane's part of an unrounded state.
#[cfg_attr(gpu, inline(always))]
pub(crate) fn digest_of(state: &[Floats; ROWS]) -> Digest {
    Digest::default().with::<{ PACK * ROWS }>(cast(*state))
}
