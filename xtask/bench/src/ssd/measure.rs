//! Times each case of Mamba-2, ours and mamba_ssm's.

use std::path::Path;

use anyhow::{Context, Result};
use warpweld::{Device, bf16};

use super::case::{Case, Work};
use super::{mamba_ssm, recurrence, stage};
use crate::report::Row;

/// Prints each row as it is done. `peers` is the folder that has mamba_ssm, if that is wanted.
pub fn measure(
    device: &Device,
    cases: &[Case],
    peers: Option<&Path>,
    bandwidth: f64,
) -> Result<Vec<Row>> {
    let has_peer = |case: &&Case| !matches!(case.work, Work::Probe(_));
    let compared: Vec<_> = cases.iter().filter(has_peer).collect();
    let mut peer =
        peers.map_or(Ok(Vec::new()), |folder| mamba_ssm::measure(folder, &compared))?.into_iter();
    let mut rows = Vec::new();
    for case in cases {
        let ours = match case.work {
            Work::Stage => stage::measure(device, case),
            Work::Decode { wide: false } => recurrence::measure::<bf16>(device, case),
            _ => recurrence::measure::<f32>(device, case),
        };
        let ours = ours.with_context(|| format!("{} {case}", case.family()))?;
        let mut row = Row::new(
            case.family(),
            case.to_string(),
            ours.microseconds,
            ours.least_bytes as f64 / bandwidth,
        );
        let mut note = format!("{} bytes of scratch", ours.scratch_bytes);
        if let Some(timed) = has_peer(&case).then(|| peer.next()).flatten() {
            note += &format!(" against {}", timed.intermediate_bytes);
            row.peer = Some((timed.name, timed.microseconds));
        }
        row.note = matches!(case.work, Work::Scan | Work::Probe(_)).then_some(note);
        row.print();
        rows.push(row);
    }
    Ok(rows)
}
