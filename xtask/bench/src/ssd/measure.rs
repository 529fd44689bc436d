//! Times each case of Mamba-2, ours and mamba_ssm's.

use std::path::Path;

use anyhow::Result;
use warpweld::{Device, bf16};

use super::case::{Case, Work};
use super::{conv, mamba_ssm, recurrence, stage};
use crate::report::{Row, Table};

/// Prints each row as it is done. `peers` is the folder that has mamba_ssm, if that is wanted.
pub fn measure(
    device: &Device,
    cases: &[Case],
    peers: Option<&Path>,
    bandwidth: f64,
    table: &mut Table,
) -> Result<()> {
    let has_peer =
        |case: &&Case| matches!(case.work, Work::Scan | Work::Stage | Work::Decode { .. });
    let compared: Vec<_> = cases.iter().filter(has_peer).collect();
    let mut peer =
        peers.map_or(Ok(Vec::new()), |folder| mamba_ssm::measure(folder, &compared))?.into_iter();
    for case in cases {
        let ours = match case.work {
            Work::Stage => stage::measure(device, case),
            Work::Decode { wide: false } => recurrence::measure::<bf16>(device, case),
            Work::DecodeInt8 => recurrence::measure::<i8>(device, case),
            Work::Conv { .. } | Work::GatedNorm => conv::measure(device, case),
            _ => recurrence::measure::<f32>(device, case),
        };
        let timed = has_peer(&case).then(|| peer.next()).flatten();
        let row = ours.map(|ours| {
            let mut note = format!("{} bytes of scratch", ours.scratch_bytes);
            note.extend(timed.as_ref().map(|it| format!(" against {}", it.intermediate_bytes)));
            let floor_us = ours.least_bytes as f64 / bandwidth;
            Row {
                peer: timed.map(|timed| (timed.name, timed.microseconds)),
                note: matches!(case.work, Work::Scan | Work::Probe(_)).then_some(note),
                ..Row::new(case.family(), case.to_string(), ours.microseconds, floor_us)
            }
        });
        table.add(case.family(), case, row);
    }
    Ok(())
}
