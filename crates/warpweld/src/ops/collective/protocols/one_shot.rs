//! The one-shot all-reduce with barriers: every rank sums all rows.

use super::stage::{Sums, area_capacity, stage_input};
use crate::error::Result;
use crate::ops::collective::addressing::{PeerPtrsExt, aliases, local};
use crate::ops::collective::algorithm::Algorithm;
use crate::ops::collective::call::Call;
use crate::ops::collective::launcher::{BarrierConfig, Launcher};

pub(super) fn launch(launcher: &Launcher<'_>, call: &Call) -> Result<()> {
    // An input that the call overwrites must be staged, because peers would still be reading it.
    let in_place = call.rows.outputs().into_iter().any(|output| aliases(output, call.input));
    let input = launcher.symmetric(call, call.addend()).filter(|_| !in_place);
    let launcher =
        &launcher.signed([Algorithm::OneShot as u64]).signed_with_addresses([input, None]);
    call.in_pieces(area_capacity(launcher, call.row_bytes(), input.is_none()), |piece| {
        let (addends, entry) = stage_input(launcher, piece, input, Sums::AllPacks)?;
        // Peers read a symmetric input directly, so the call must last until they have finished.
        let barriers = BarrierConfig { entry, exit: input.is_some() };
        if piece.rows.is_plain() {
            let output = local(piece.rows.output).stored_to(1);
            launcher.sum(barriers, piece, 0..piece.packs(), addends, output)
        } else {
            launcher.sum_rows(barriers, piece, addends, None)
        }
    })
}
