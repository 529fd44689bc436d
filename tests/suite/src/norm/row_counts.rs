//! Row counts, in kernels whose CTAs hold rows of several entries.

use anyhow::{Context, Result};
use warpweld::internals::tiny;
use warpweld::{Format, bf16};

use super::case::{Case, Steps};
use crate::harness::{Machine, Test, refused};

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("norm/row_counts/leave_other_rows_alone", good_counts),
        Test::alone("norm/row_counts/out_of_range", bad_count),
    ]
}

/// Calls on four entries of five rows, which reduce by shuffles, through shared memory, and in several passes.
fn cases(counts: [i32; 4]) -> impl Iterator<Item = Case> {
    let calls = [
        (Steps::Rms, None),
        (Steps::Layer, Some(Format::Fp8PerToken)),
        (Steps::Gemma, Some(Format::Fp8PerGroup)),
        (Steps::Rms, Some(Format::Nvfp4)),
        (Steps::Sandwich, None),
    ];
    calls.into_iter().flat_map(move |(steps, format)| {
        [128, 768, 20].map(|columns| Case {
            counts: Some(counts.into()),
            residual: true,
            ..Case::new(steps, format, [4, 5, columns])
        })
    })
}

fn good_counts(machine: Machine) -> Result<()> {
    let device = tiny(&machine.device(0)?);
    cases([1, 0, 5, 3]).chain(cases([0; 4])).try_for_each(|case| case.check::<bf16>(&device))
}

/// The bad entry starts in the middle of a CTA, so its first thread is not the one that reports it.
fn bad_count(machine: Machine) -> Result<()> {
    let device = tiny(&machine.device(0)?);
    let stream = device.stream()?;
    for case in cases([2, -1, 0, 5]) {
        let placed = case.place::<bf16>(&device)?;
        placed.launch(&device, &stream)?;
        let outcome = stream.synchronize();
        device.clear_error();
        refused(outcome, &["`row_counts`", "-1 for entry 1"])
            .and_then(|()| placed.memory.check(&stream))
            .with_context(|| format!("{case:?}"))?;
    }
    Ok(())
}
