//! Giving every rank the rows that each has a shard of, bit for bit.

use bytemuck::Zeroable;
use warpweld_kernels::batch::Divisor;
use warpweld_kernels::collective::{EntryBarrier, Order, PeerPtrs, ScaleMove, Shards};
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::quant::Padding;

use super::call::{Call, Room};
use super::chain::{BarrierConfig, Launcher, Moves, Whose};
use super::places::{Adjust, Area, LINE_BYTES, Symmetric, callers, local, staged};
use crate::Result;

const WORD_BYTES: usize = size_of::<u32>();

#[derive(Clone, Copy)]
pub(crate) struct Gather {
    pub rows: u32,
    pub row_bytes: usize,
    /// Has this rank's rows at their place in the whole. It may be `to`.
    pub from: Matrix,
    pub to: Matrix,
}

impl Gather {
    fn of_codes(call: &Call) -> Self {
        let codes = call.rows.quantized.codes;
        Self { rows: call.tokens(), row_bytes: call.code_row_bytes(), from: codes, to: codes }
    }

    fn row_lines(&self) -> u32 {
        self.row_bytes.div_ceil(LINE_BYTES) as u32
    }

    fn scale_words(call: &Call) -> u32 {
        (call.scale_columns * call.rows.quantized.grid.scale_bytes).div_ceil(WORD_BYTES as u32)
    }

    /// What the codes and scales of a call's row take in the workspace.
    pub fn quantized_row_bytes(call: &Call) -> usize {
        let (lines, words) = (Self::of_codes(call).row_lines(), Self::scale_words(call));
        lines as usize * LINE_BYTES + words as usize * WORD_BYTES
    }
}

impl Launcher<'_> {
    pub fn all_gather(&self, gather: Gather) -> Result<()> {
        let target = self.state.symmetric(gather.to, gather.rows, gather.row_bytes);
        let chain = self.signed(Symmetric::words(target));
        let bytes = if target.is_some() { usize::MAX } else { self.config.layout.area };
        let room = Room { bytes, row_bytes: LINE_BYTES, in_slots: false };
        let shards = Shards::deal(gather.rows, self.world()).times(gather.row_lines());
        let entry =
            if target.is_some() { EntryBarrier::AFTER_OWN_STORES } else { EntryBarrier::NONE };
        for lines in self.slices(shards, room).into_iter().flatten() {
            chain.gather(gather, lines, entry, Zeroable::zeroed())?;
        }
        Ok(())
    }

    /// Has the barriers check, before any codes are sent, that the ranks agree on them.
    pub fn signed_for_codes(self, call: &Call) -> Self {
        let (Gather { rows, row_bytes, to, .. }, quantized) =
            (Gather::of_codes(call), call.rows.quantized);
        let format =
            [row_bytes as u64, call.scale_columns.into(), quantized.grid.scale_bytes.into()];
        let options =
            [quantized.restricts_scales, quantized.exponent_carry, quantized.eps.to_bits()];
        let kind = [bytemuck::cast(quantized.code), bytemuck::cast(quantized.blocking)];
        let options = options.into_iter().chain(kind).map(u64::from);
        self.signed(format)
            .signed(options)
            .signed(Symmetric::words(self.state.symmetric(to, rows, row_bytes)))
    }

    /// Gathers the codes and scales of `rows`, once this call has passed a barrier.
    pub fn gather_quantized(&self, call: &Call, rows: Shards) -> Result<()> {
        let (gather, words) = (Gather::of_codes(call), Gather::scale_words(call));
        let scales = ScaleMove {
            parts: rows.times(words),
            grid: call.rows.quantized.grid,
            packed: PeerPtrs::zeroed(),
            row_words: Divisor::new(words.max(1)),
            columns: call.scale_columns,
        };
        self.gather(
            gather,
            rows.times(gather.row_lines()),
            EntryBarrier::NONE,
            (scales, call.padding),
        )
    }

    /// A symmetric target is stored to directly, which needs an `entry` barrier if the call has had
    /// none. Scales are too scattered for that, and always go through the workspace.
    fn gather(
        &self,
        gather @ Gather { rows, row_bytes, from, to }: Gather,
        lines: Shards,
        entry: EntryBarrier,
        (scales, padding): (ScaleMove, Padding),
    ) -> Result<()> {
        let (state, world, row_lines) = (self.state, self.world(), gather.row_lines());
        let (target, padded) =
            (state.symmetric(to, rows, row_bytes), row_lines as usize * LINE_BYTES);
        let in_place = (from.base.address(), from.row_bytes) == (to.base.address(), to.row_bytes);
        let (fan_out, whose) =
            if in_place { (world - 1, Whose::Peers) } else { (world, Whose::All) };
        let moves = |from, to| Moves::of_lines(lines, row_bytes, row_lines, from, to);
        let after_lines = (lines.start(world, Order::PACKED) as usize * LINE_BYTES) as i64;

        let sent = match target {
            // By multicast a rank would store over what it loads, with no fence between.
            Some(target) if in_place => {
                callers(target.copies.unicast().to_ranks(fan_out), row_bytes)
            }
            Some(target) => callers(target.copies.to_ranks(fan_out), row_bytes),
            None => staged(self.areas(Area::Next, padded).to_ranks(fan_out), Order::PACKED),
        };
        if fan_out > 0 {
            let packed = self.areas(Area::Next, 0).moved(after_lines).to_ranks(fan_out);
            let scales = ScaleMove { packed, ..scales };
            let moves = Moves { scales, ..moves(callers(local(from), row_bytes), sent) };
            self.copy(BarrierConfig { entry, exit: true }, Whose::Own, moves)?;
        }
        let landed = staged(self.own_area(Area::Last, padded), Order::PACKED);
        let unpack = match target {
            Some(_) => Moves::zeroed(),
            None => moves(landed, callers(local(to), row_bytes)),
        };
        let scales =
            ScaleMove { packed: self.own_area(Area::Last, 0).moved(after_lines), ..scales };
        self.copy(BarrierConfig::NONE, whose, Moves { scales, padding, ..unpack })
    }
}
