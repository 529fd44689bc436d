//! Tests of `run quantize` and `run dequantize`.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype::{self, BF16, F8_E4M3, F32, I8, I32, U8};
use warpweld::{Format, ScaleLayout, ScaleRule, bf16};

use super::tensors::Tensors;
use super::{Files, once};
use crate::harness::{Machine, Test};
use crate::quantize::{Case, Expected, PerTensorScale, Scope};

const SHAPE: [usize; 3] = [2, 5, 160];

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("command/quantize", quantize),
        Test::alone("command/quantize_fp8_input", fp8_input),
        Test::alone("command/quantize_version_2", version_2),
        Test::alone("command/quantize_refusals", refusals).only(once),
        Test::alone("command/quantize_version_1", version_1).only(once),
    ]
}

fn input() -> Tensors {
    let x = Case::new(Format::Fp8, SHAPE).sample::<bf16>();
    Tensors::default().with("x", BF16, &SHAPE, &x).with("multiplier", F32, &[], &[23.5f32])
}

fn quantize(machine: Machine) -> Result<()> {
    let new = |format| Case::new(format, SHAPE);
    let token = |format| Case { clamp: Some([-1.0, 2.0]), ..new(format) };
    let packed = Case { in_bytes: true, layout: ScaleLayout::Packed, ..new(Format::Fp8PerGroup) };
    let rows: [(&str, Case, [Dtype; 2], &[usize]); 10] = [
        ("int8", new(Format::Int8), [I8, F32], &[1]),
        ("fp8", new(Format::Fp8), [F8_E4M3, F32], &[1]),
        (
            "int8-token --sum",
            Case { sums: true, ..token(Format::Int8PerToken) },
            [I8, F32],
            &[2, 5],
        ),
        (
            "fp8-token --min-scale",
            Case { min_scale: true, ..token(Format::Fp8PerToken) },
            [F8_E4M3, F32],
            &[2, 5],
        ),
        (
            "fp8-group --ue8m0",
            Case { power_of_two: true, ..new(Format::Fp8PerGroup) },
            [F8_E4M3, F32],
            &[2, 5, 2],
        ),
        ("fp8-group --ue8m0 --layout packed", packed, [F8_E4M3, U8], &[64]),
        (
            "fp8-block --eps 100",
            Case { eps: Some(100.0), ..new(Format::Fp8PerBlock) },
            [F8_E4M3, F32],
            &[2, 1, 2],
        ),
        (
            "nvfp4 --layout 128x4",
            Case { layout: ScaleLayout::Tiles128x4, ..new(Format::Nvfp4) },
            [U8, F8_E4M3],
            &[3072],
        ),
        (
            "mxfp4 --rule even",
            Case { rule: Some(ScaleRule::Even), ..new(Format::Mxfp4) },
            [U8, U8],
            &[2, 5, 5],
        ),
        (
            "mxfp8 --layout 8x4",
            Case { layout: ScaleLayout::Tiles8x4, ..new(Format::Mxfp8) },
            [F8_E4M3, U8],
            &[128],
        ),
    ];
    for (words, case, [codes_type, scales_type], scales_shape) in rows {
        let reference = Expected::<bf16>::new(&case, &case.sample());
        let (codes, decode) =
            (reference.code.pack(&reference.codes), (1.0f32 / 23.5).to_le_bytes());
        let scales = if reference.scales.is_empty() { &decode[..] } else { &reference.scales };
        let mut expected = Tensors::default()
            .with("q", codes_type, &case.format.codes_shape(SHAPE)?, &codes)
            .with("scale", scales_type, scales_shape, scales);
        if case.sums {
            expected = expected.with("sum", F32, scales_shape, &reference.sums);
        }
        if case.format == Format::Nvfp4 {
            expected = expected.with("global_scale", F32, &[1], &[reference.global_scale]);
        }
        let given = case.clamp.map_or_else(input, |clamp| input().with("clamp", F32, &[2], &clamp));
        let found =
            Files::new(machine, &given)?.run(&format!("quantize --format {words}"), None)?;
        ensure!(found.by_name == expected.by_name, "`{words}` is not as expected");
        ensure!(version(&found) == Some("1"), "an older release would refuse `{words}`");
        let back =
            Files::new(machine, &found)?.run("dequantize --dtype bf16", None).context(words)?;
        let expected = Tensors::default().with("x", BF16, &SHAPE, &reference.decoded);
        ensure!(back.by_name == expected.by_name, "`{words}` does not decode as expected");
    }
    Ok(())
}

fn version(file: &Tensors) -> Option<&str> {
    file.metadata.as_ref()?.get("version").map(String::as_str)
}

/// Each of these files uses something that a reader of version 1 lacks, and so has a version that it refuses.
fn version_2(machine: Machine) -> Result<()> {
    let new = |format, columns| Case::new(format, [2, 5, columns]);
    let padded = |case, columns| Case { padded_columns: Some(columns), ..case };
    let nvfp4 = |scope, scale| Case { scope, scale, ..new(Format::Nvfp4, 32) };
    let (computed, given) = (PerTensorScale::Computed, PerTensorScale::Encode(40.0));
    let rows: [(&str, Case, &[usize]); 8] = [
        ("nvfp4", new(Format::Nvfp4, 232), &[1]),
        ("mxfp4", new(Format::Mxfp4, 33), &[]),
        ("mxfp8 --pad-to 128", padded(new(Format::Mxfp8, 320), 384), &[]),
        ("fp8-group --pad-to 128", padded(new(Format::Fp8PerGroup, 360), 384), &[]),
        ("nvfp4 --global-scale expert", nvfp4(Scope::Entry, computed), &[2]),
        ("nvfp4 --global-scale row --pad-to 64", padded(nvfp4(Scope::Row, computed), 64), &[2, 5]),
        ("nvfp4", nvfp4(Scope::Entry, given), &[2]),
        ("nvfp4 --global-scale row", nvfp4(Scope::Row, given), &[2, 5]),
    ];
    for (words, case, global_shape) in rows {
        let reference = Expected::<bf16>::new(&case, &case.sample());
        let mut input = Tensors::default().with("x", BF16, &case.shape, &reference.x);
        if let Some(scales) = case.given_scales() {
            input = input.with("global_scale", F32, &[scales.len()], &scales);
        }
        let found =
            Files::new(machine, &input)?.run(&format!("quantize --format {words}"), None)?;
        let (q, scale) = (found.get("q")?, found.get("scale")?);
        ensure!(version(&found) == Some("2"), "an older release would open `{words}`");
        ensure!(
            q.shape == case.format.codes_shape(case.padded_shape())?,
            "`{words}`: {:?}",
            q.shape
        );
        ensure!(q.bytes == reference.code.pack(&reference.codes), "`{words}` has other codes");
        ensure!(scale.bytes == reference.scales, "`{words}` has other scales");
        if case.format == Format::Nvfp4 {
            ensure!(found.get("global_scale")?.shape == global_shape, "`{words}`");
            ensure!(found.values::<f32>("global_scale")? == reference.global_scales, "`{words}`");
        }
        let back =
            Files::new(machine, &found)?.run("dequantize --dtype bf16", None).context(words)?;
        let expected = Tensors::default().with("x", BF16, &case.shape, &reference.decoded);
        ensure!(back.by_name == expected.by_name, "`{words}` does not decode as expected");
    }
    Ok(())
}

fn fp8_input(machine: Machine) -> Result<()> {
    let case = Case {
        scale: PerTensorScale::Encode(3.0),
        fp8_input: Some(PerTensorScale::Decode(0.7)),
        counts: Some(vec![5, 2]),
        ..Case::new(Format::Nvfp4, SHAPE)
    };
    let expected = Expected::<f32>::new(&case, &case.sample());
    let input = Tensors::default()
        .with("x", F8_E4M3, &SHAPE, &expected.fp8_input)
        .with("input_scale", F32, &[1], &[0.7f32])
        .with("global_scale", F32, &[1], &[3.0f32])
        .with("row_counts", I32, &[2], &[5, 2]);
    let found = Files::new(machine, &input)?.run("quantize --format nvfp4", None)?;
    let mut codes = expected.code.pack(&expected.codes);
    codes[7 * SHAPE[2] / 2..].fill(0);
    ensure!(found.get("q")?.bytes == codes && found.get("scale")?.bytes == expected.scales);
    Ok(())
}

/// A file of version 1, spelled out so that no later change to the writer can alter it.
fn stored() -> Tensors {
    let notes = [("version", "1"), ("format", "nvfp4"), ("layout", "8x4"), ("shape", "[1, 16]")];
    let metadata = Some(HashMap::from(notes.map(|(key, value)| (key.into(), value.into()))));
    let mut scales = [0u8; 32];
    scales[0] = 0x40;
    Tensors { metadata, ..Default::default() }
        .with("q", U8, &[1, 8], &[0xF2u8; 8])
        .with("scale", F8_E4M3, &[32], &scales)
        .with("global_scale", F32, &[1], &[8.0f32])
}

fn version_1(machine: Machine) -> Result<()> {
    let x = Files::new(machine, &stored())?.run("dequantize", None)?.values::<f32>("x")?;
    ensure!(x == [0.25, -1.5].repeat(8), "{x:?}");
    Ok(())
}

fn refusals(machine: Machine) -> Result<()> {
    let zeros = |dtype, shape: &[usize], bytes| {
        Tensors::default().with("x", dtype, shape, &vec![0u8; bytes])
    };
    let globals = |scales: &[f32]| input().with("global_scale", F32, &[scales.len()], scales);
    let scalar = |name, value: f32| input().with(name, F32, &[1], &[value]);
    let cases: [(Tensors, &str, &[&str]); 17] = [
        (zeros(F32, &[2, 20], 160), "nvfp4 --pad-to 8", &["`--pad-to`", "24", "blocks of 16"]),
        (input(), "fp8-token --pad-to 128", &["`--pad-to`", "no blocks"]),
        (input().noted("padded_n", "256"), "nvfp4", &["`padded_n`"]),
        (input(), "mxfp4 --global-scale row", &["`--global-scale`", "nvfp4"]),
        (globals(&[1.0; 5]), "nvfp4", &["`global_scale`", "[5]", "[2] for each entry", "[2, 5]"]),
        (globals(&[1.0, -1.0]), "nvfp4", &["`global_scale`", "positive"]),
        (globals(&[1.0; 2]), "nvfp4 --global-scale row", &["10 scales", "--ignore global_scale"]),
        (zeros(F32, &[], 4), "mxfp8", &["`x`", "[M, K]"]),
        (zeros(I8, &[2, 32], 64), "mxfp8", &["`x`", "I8"]),
        (zeros(F32, &[2, 32], 256), "int8", &["`multiplier`"]),
        (zeros(F8_E4M3, &[2, 32], 64), "mxfp4", &["`input_scale`"]),
        (scalar("global_scale", 0.0), "nvfp4", &["`global_scale`", "positive"]),
        (scalar("clamp", 1.0), "fp8-token", &["`clamp`", "[2]"]),
        (input(), "fp8-group --layout packed", &["--ue8m0"]),
        (input(), "fp8-token --layout 128x4", &["`layout`"]),
        (input(), "nvfp4 --rule floor", &["`rule`", "MX"]),
        (input(), "mxfp4 --sum", &["per-token"]),
    ];
    for (input, words, cause) in cases {
        Files::new(machine, &input)?
            .refuses(&format!("quantize --format {words}"), cause)
            .context(words)?;
    }
    let noted = |key, value| stored().noted(key, value);
    let cases: [(Tensors, &[&str]); 8] = [
        (input(), &["`format`", "run quantize"]),
        (noted("version", "3"), &["version 3"]),
        (noted("padded_columns", "24"), &["`padded_columns`", "blocks of 16"]),
        (noted("padded_columns", "32"), &["`q`", "[1, 16]"]),
        (noted("format", "fp6"), &["`format`", "fp6"]),
        (noted("shape", "[1, 32]"), &["`q`", "[1, 16]"]),
        (noted("shape", "[-1]"), &["`shape`"]),
        (noted("layout", "128x4"), &["`scale`", "[512]"]),
    ];
    cases
        .iter()
        .try_for_each(|(input, cause)| Files::new(machine, input)?.refuses("dequantize", cause))
}
