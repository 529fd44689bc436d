//! Runs quantizers in CUDA graphs, and behind kernels that are still running.

use std::time::Duration;

use anyhow::Result;
use warpweld::{Format, ScaleLayout, bf16};

use super::FORMATS;
use super::call::{UploadedCase, image};
use super::case::{Case, PerTensorScale, Scope};
use super::expected::Expected;
use crate::harness::{Machine, Rank, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("quant/graphs", graphs),
        Test::threads("quant/late_operands", &[1], late_operands),
    ]
}

/// Each replay finds new input, new row counts and stale scales.
fn graphs(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let stream = device.stream()?;
    let scopes = [Scope::Entry, Scope::Row].map(|scope| (Format::Nvfp4, scope));
    for (format, scope) in FORMATS.map(|format| (format, Scope::Tensor)).into_iter().chain(scopes) {
        device.prepare_format::<bf16>(format)?;
        let layout = match format {
            Format::Nvfp4 | Format::Mxfp8 => ScaleLayout::Tiles128x4,
            Format::Mxfp4 => ScaleLayout::Tiles8x4,
            _ => ScaleLayout::Linear,
        };
        let replays = [vec![31, 31], vec![0, 7], vec![31, 1]].into_iter().zip(1..);
        let (columns, padded_columns) =
            if scope == Scope::Tensor { (96, None) } else { (88, Some(128)) };
        let plain = Case { layout, scope, padded_columns, ..Case::new(format, [2, 31, columns]) };
        let cases: Vec<_> = replays
            .map(|(counts, seed)| Case { counts: Some(counts), seed, ..plain.clone() })
            .collect();
        let expected = |case: &Case| Expected::<bf16>::new(case, &case.sample());
        let mut uploaded = UploadedCase::new(&device, &cases[0], &expected(&cases[0]))?;
        let graph = stream.capture(|| uploaded.launch(&stream))?;
        for case in &cases {
            uploaded.memory.replace(&stream, image(case, &expected(case)).0)?;
            // SAFETY: `uploaded` owns the graph's memory, and outlives the check, which waits.
            unsafe { graph.launch(&stream) }?;
            uploaded.memory.check(&stream)?;
        }
    }
    Ok(())
}

/// Under PDL, a slow kernel lets the quantizer start, and only then writes one of its operands.
fn late_operands(rank: &Rank) -> Result<()> {
    let counted = |format| Case { counts: Some(vec![3]), ..Case::new(format, [1, 4, 128]) };
    let nvfp4 = Case { scale: PerTensorScale::Encode(40.0), ..counted(Format::Nvfp4) };
    let from_fp8 = Case { fp8_input: Some(PerTensorScale::Decode(0.3)), ..nvfp4.clone() };
    let clamped = Case { clamp: Some([-1.0, 1.0]), ..counted(Format::Int8PerToken) };
    for (case, operands) in [
        (Case { scope: Scope::Row, ..nvfp4.clone() }, &["scale"][..]),
        (
            Case { scope: Scope::Row, padded_columns: Some(160), ..counted(Format::Nvfp4) },
            &["x", "counts"],
        ),
        (nvfp4, &["x", "scale", "counts"]),
        (from_fp8, &["x", "input_scale"]),
        (clamped, &["x", "clamp", "counts"]),
        (counted(Format::Nvfp4), &["x"]),
        (counted(Format::Fp8PerToken), &["x", "counts"]),
        (Case { norm: true, ..Case::new(Format::Mxfp8, [1, 1, 2048]) }, &["x", "gamma"]),
    ] {
        let expected = Expected::<bf16>::new(&case, &case.sample());
        let blank = rank.device.upload(&[0x7E7E_7E7Eu32])?;
        for operand in operands {
            let [uploaded, spare] =
                [(); 2].map(|()| UploadedCase::new(&rank.device, &case, &expected));
            let (uploaded, spare) = (uploaded?, spare?);
            let [to, from] = [&uploaded, &spare].map(|uploaded| uploaded.call.addresses[operand].0);
            // SAFETY: each range is the first word of a tensor that outlives the check.
            unsafe {
                rank.copy_late(blank.view([1])?.address(), to, 4, Duration::ZERO)?;
                rank.stream.synchronize()?;
                rank.copy_late(from, to, 4, Duration::from_millis(2))?;
            }
            uploaded.launch(&rank.stream)?;
            uploaded.memory.check(&rank.stream)?;
        }
    }
    Ok(())
}
