//! The rows of Mamba-2, all in bf16.

mod mamba_ssm;
mod recurrence;
mod stage;

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};
use warpweld::{Buffer, Device, bf16};

use crate::report::Row;

/// The reference's, for bf16.
const TOLERANCE: f64 = 1e-2;

#[derive(Clone, Copy)]
struct Model {
    name: &'static str,
    /// H, P, G and N.
    sizes: [usize; 4],
    chunk: usize,
}

const MAMBA2: Model = Model { name: "2.7B", sizes: [80, 64, 1, 128], chunk: 256 };
const NEMOTRON: Model = Model { name: "Nemotron-H 8B", sizes: [128, 64, 8, 128], chunk: 128 };
const NANO: Model = Model { name: "Nano 9B (P = 80)", sizes: [128, 80, 8, 128], chunk: 128 };
const FALCON: Model = Model { name: "Falcon-H1 3B", sizes: [32, 128, 1, 256], chunk: 128 };
const FEW_HEADS: Model = Model { name: "16 heads", sizes: [16, 64, 1, 128], chunk: 256 };

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Scan,
    /// A scan that has no peer.
    Probe(Probe),
    Stage,
    Decode {
        wide: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Probe {
    Default,
    Gated,
    Unsplit,
    WithoutWgmma,
}

#[derive(Clone)]
pub struct Case {
    work: Work,
    model: Model,
    lengths: Vec<usize>,
}

pub fn cases() -> Vec<Case> {
    let case = |work, model, count, length| Case { work, model, lengths: vec![length; count] };
    let usual = [
        (MAMBA2, 1, 2048),
        (MAMBA2, 1, 16_384),
        (MAMBA2, 8, 4096),
        (NEMOTRON, 1, 2048),
        (NEMOTRON, 1, 16_384),
        (NANO, 1, 16_384),
    ];
    let mut cases = Vec::new();
    for work in [Work::Scan, Work::Stage] {
        cases.extend(usual.map(|(model, count, length)| case(work, model, count, length)));
        let lengths = (0..64).map(|index| 17 + (index * 613 + 300) % 991).collect();
        cases.push(Case { work, model: MAMBA2, lengths });
    }
    let probes = [
        (Probe::Default, MAMBA2, 1, 163_840),
        (Probe::Default, FEW_HEADS, 1, 65_536),
        (Probe::Default, FEW_HEADS, 8, 8192),
        (Probe::Unsplit, FEW_HEADS, 8, 8192),
        (Probe::Default, FALCON, 1, 16_384),
        (Probe::Gated, MAMBA2, 1, 16_384),
        (Probe::WithoutWgmma, MAMBA2, 1, 16_384),
    ];
    cases.extend(
        probes.map(|(probe, model, count, length)| case(Work::Probe(probe), model, count, length)),
    );
    for wide in [true, false] {
        let batches = [(MAMBA2, 64), (MAMBA2, 256), (NEMOTRON, 64)];
        cases.extend(batches.map(|(model, rows)| case(Work::Decode { wide }, model, rows, 1)));
    }
    cases
}

impl Case {
    pub fn family(&self) -> &'static str {
        match self.work {
            Work::Scan => "ssd-scan",
            Work::Probe(_) => "ssd-probe",
            Work::Stage => "ssd-stage",
            Work::Decode { .. } => "ssd-decode",
        }
    }

    fn tokens(&self) -> usize {
        self.lengths.iter().sum()
    }

    fn is_ragged(&self) -> bool {
        self.lengths.iter().any(|&length| length != self.lengths[0])
    }

    /// Sets of states that calls take in turn, which together are far beyond the cache.
    fn copies(&self) -> usize {
        if matches!(self.work, Work::Decode { .. }) { (256 / self.lengths.len()).max(2) } else { 1 }
    }

    fn calls(&self) -> usize {
        if self.tokens() <= 2048 { 20 } else { 4 }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, count, length) = (self.model.name, self.lengths.len(), self.lengths[0]);
        match self.work {
            _ if self.is_ragged() => {
                write!(formatter, "{name}, {count} ragged, {} in all", self.tokens())
            }
            Work::Decode { wide } => {
                write!(
                    formatter,
                    "{name}, {count} rows, {} states",
                    if wide { "f32" } else { "bf16" }
                )
            }
            Work::Probe(probe) if probe != Probe::Default => {
                write!(formatter, "{name}, {count} x {length}, {probe:?}")
            }
            _ => write!(formatter, "{name}, {count} x {length}"),
        }
    }
}

struct Measured {
    microseconds: f64,
    least_bytes: usize,
    scratch_bytes: usize,
}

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

/// `pattern` over and over, as bf16.
fn repeated(device: &Device, pattern: &[f32], len: usize) -> Result<Buffer<bf16>> {
    let pattern: Vec<_> = pattern.iter().map(|&value| bf16::from_f32(value)).collect();
    Ok(device.upload(&pattern.repeat(len.div_ceil(pattern.len()))[..len])?)
}

/// The last head's part of some tokens of `y`.
fn last_head(y: &[bf16], [heads, channels, ..]: [usize; 4]) -> Vec<f32> {
    let own = y.chunks(channels).skip(heads - 1).step_by(heads);
    own.flatten().map(|value| value.to_f32()).collect()
}
