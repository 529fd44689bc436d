//! A row count that is out of range is an error, and its entry is NaN.

use anyhow::{Context, Result, ensure};
use warpweld::{DecodeScale, Format, Quantized, bf16};

use super::FORMATS;
use super::call::UploadedCase;
use super::case::{Case, Scope};
use super::expected::Expected;
use crate::harness::image::Misalignment;
use crate::harness::{Machine, Test, refused};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("quant/bad_row_counts/quantize", quantize),
        Test::on_each_target("quant/bad_row_counts/dequantize", dequantize),
    ]
}

/// The middle entry has a bad count, so the outputs must be those of an input whose middle entry is all
/// NaN. The call is replayed from a graph.
fn quantize(machine: Machine) -> Result<()> {
    const SHAPE: [usize; 3] = [3, 3, 160];
    let device = machine.device(0)?;
    let stream = device.stream()?;
    let mut bad_counts = [4, -1, i32::MAX, i32::MIN].into_iter().cycle();
    let scopes = [Scope::Entry, Scope::Row].map(|scope| (Format::Nvfp4, scope));
    for (format, scope) in FORMATS.map(|format| (format, Scope::Tensor)).into_iter().chain(scopes) {
        device.prepare_format::<bf16>(format)?;
        for (fused, shift) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
            let (fused, skews) =
                (fused && format != Format::Fp8PerBlock, [Misalignment { shift, padding: 0 }; 2]);
            let plain =
                Case { skews, scope, counts: Some(vec![2, 3, 0]), ..Case::new(format, SHAPE) };
            let good = Case { residual: fused, norm: fused, plain: fused, ..plain };
            let (x, entry_len) = (good.sample::<bf16>(), good.len() / 3);
            let mut nan = x.clone();
            nan[entry_len..][..entry_len].fill(bf16::NAN);
            let mut expected = Expected { x, ..Expected::new(&good, &nan) };
            expected.decoded[entry_len..][..entry_len].fill(bf16::NAN);

            let count = bad_counts.next().unwrap_or_default();
            let bad = Case { counts: Some(vec![2, count, 0]), ..good };
            let uploaded = UploadedCase::new(&device, &bad, &expected)?;
            let graph = stream.capture(|| uploaded.launch(&stream))?;
            // SAFETY: `uploaded` owns the graph's memory, and outlives the wait below.
            unsafe { graph.launch(&stream) }?;
            let outcome = stream.synchronize();
            device.clear_error();
            refused(outcome, &["`row_counts`", &format!("{count} for entry 1")])?;
            uploaded.memory.check(&stream).with_context(|| format!("{bad:?}"))?;
        }
    }
    Ok(())
}

fn dequantize(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let (codes, scale) = (device.upload(&[3i8; 4])?, device.upload(&[DecodeScale(0.5)])?);
    let (counts, mut y, stream) =
        (device.upload(&[-2, 1])?, device.zeros::<f32>(4)?, device.stream()?);
    let from = Quantized::int8(codes.view([2, 2, 1])?, scale.view([1])?);
    device
        .dequantize(from, y.view_mut([2, 2, 1])?)
        .row_counts(counts.view([2])?)
        .launch(&stream)?;
    let (read, checked) = (y.read(&stream), device.check());
    device.clear_error();
    refused(read, &["`row_counts`", "-2 for entry 0", "negative"])?;
    refused(checked, &["clear_error"])?;
    let y = y.read(&stream)?;
    ensure!(y[0].is_nan() && y[1].is_nan() && y[2..] == [1.5, 0.0], "it gave {y:?}");
    Ok(())
}
