//! Tests of `warpweld run norm`, and of the epilogue's steps in the other subcommands.

use anyhow::{Result, ensure};
use safetensors::Dtype::{BF16, F32};
use warpweld::bf16;
use warpweld_reference::{fp8, fused, sample};

use super::operands::values;
use super::tensors::Tensors;
use super::{Files, once};
use crate::harness::{Machine, Test};

const SHAPE: [usize; 3] = [2, 3, 32];
const HIDDEN: usize = SHAPE[2];
const LEN: usize = SHAPE[0] * SHAPE[1] * HIDDEN;

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("command/norm/every_step", every_step),
        Test::alone("command/norm/heads", heads).only(once),
        Test::alone("command/norm/bad_files", bad_files).only(once),
    ]
}

fn only_x() -> Tensors {
    Tensors::default().with("x", BF16, &SHAPE, &values(0, LEN))
}

fn every_step(machine: Machine) -> Result<()> {
    let wide = |seed, len| sample::activations::<f32>(seed, len);
    let widened = |seed, len| values(seed, len).into_iter().map(bf16::to_f32).collect::<Vec<_>>();
    let steps = fused::Epilogue {
        bias: Some(widened(1, HIDDEN)),
        sandwich_norm: Some((wide(2, HIDDEN), 0.25)),
        branch: Some((widened(3, LEN), 0.3, -0.7)),
        scale: Some(0.22),
        residual: Some(wide(4, LEN)),
        f32_z: true,
        norm: Some((wide(5, HIDDEN), 0.125)),
        layer_norm: true,
        weight_bias: 1.0,
        beta: Some(widened(6, HIDDEN)),
    };
    let factors = r#""own_factor": 0.3, "branch_factor": -0.7, "sum_scale": 0.22"#;
    let input = only_x()
        .with("input_bias", BF16, &[HIDDEN], &values(1, HIDDEN))
        .with("sandwich_gamma", F32, &[HIDDEN], &wide(2, HIDDEN))
        .with("branch", BF16, &SHAPE, &values(3, LEN))
        .with("residual", F32, &SHAPE, &wide(4, LEN))
        .with("gamma", F32, &[HIDDEN], &wide(5, HIDDEN))
        .with("beta", BF16, &[HIDDEN], &values(6, HIDDEN))
        .noted("params", &format!(r#"{{"eps": 0.125, "sandwich_eps": 0.25, {factors}}}"#));
    let flags = "--layer-norm --weight-bias 1 --f32-residual";
    let noted =
        input.noted("layer_norm", "True").noted("weight_bias", "1").noted("f32_residual", "1");
    let one_rank = noted.viewed("x", BF16, &[&[1], &SHAPE[..]].concat());

    let (z, y) = steps.apply(&values(0, LEN));
    let (codes, scales) = fp8::quantize_per_token(&y, HIDDEN);
    for (input, words, [has_y, has_q]) in [
        (&input, format!("norm {flags}"), [true, false]),
        (&noted, "norm --quant fp8-token --keep-plain".into(), [true, true]),
        (&input, format!("quantize --format fp8-token {flags}"), [false, true]),
        (&one_rank, "all-reduce --algorithm two-shot".into(), [true, false]),
    ] {
        let found = Files::new(machine, input)?.run(&words, None)?;
        ensure!(found.values::<f32>("residual_out")? == z, "`residual_out` of `{words}`");
        ensure!(found.values::<bf16>("y").ok() == has_y.then(|| y.clone()), "`y` of `{words}`");
        let quantized = found.values::<u8>("q").ok().zip(found.values::<f32>("scale").ok());
        ensure!(quantized == has_q.then(|| (codes.clone(), scales.clone())), "`q` of `{words}`");
    }
    Ok(())
}

fn heads(machine: Machine) -> Result<()> {
    let gamma = values(1, 8);
    let files = Files::new(machine, &only_x().with("gamma", BF16, &[8], &gamma))?;
    let (mut qkv, mut selected) = (values(0, LEN), Vec::new());
    for row in qkv.chunks_mut(HIDDEN) {
        let heads = fused::rms_norm(&row[8..24], &gamma, None, 1e-6);
        row[8..24].copy_from_slice(&heads);
        selected.extend(heads);
    }
    let some = "norm --head-size 8 --heads 1..3";
    ensure!(
        files.run(some, None)?.by_name == Tensors::default().with("y", BF16, &SHAPE, &qkv).by_name,
        "`y` is wrong"
    );
    let found = files.run(&format!("{some} --quant fp8-token"), None)?;
    let codes = found.get("q")?;
    ensure!(codes.shape == [2, 3, 2, 8], "`q` has shape {:?}", codes.shape);
    ensure!(codes.bytes == fp8::quantize_per_token(&selected, 8).0, "`q` is wrong");
    let all = files.run("norm --head-size 8", None)?.values::<bf16>("y")?;
    ensure!(all == fused::rms_norm(&values(0, LEN), &gamma, None, 1e-6), "some head is wrong");
    Ok(())
}

fn bad_files(machine: Machine) -> Result<()> {
    let vector = |name| only_x().with(name, BF16, &[HIDDEN], &values(1, HIDDEN));
    let wide_residual = only_x().with("residual", F32, &SHAPE, &[0.1f32; LEN]);
    let cases: [(Tensors, &str, &[&str]); _] = [
        (vector("bias"), "", &["`input_bias`", "`beta`"]),
        (vector("weight"), "", &["`weight`", "`gamma`"]),
        (vector("branch"), "", &["`branch`", "[2, 3, 32]"]),
        (wide_residual, "", &["`residual`", "`--f32-residual`"]),
        (only_x(), "--layer-norm", &["`gamma`"]),
        (only_x(), "--weight-bias 1", &["`gamma`"]),
        (only_x().noted("own_factor", "0.5"), "", &["`own_factor`"]),
        (only_x().noted("residual_multiplier", "0.22"), "", &["`sum_scale`"]),
        (only_x().noted("sum_scale", "inf"), "", &["finite"]),
        (only_x(), "--head-size 5", &["32", "`--heads`"]),
        (only_x(), "--head-size 8 --heads 2..5", &["2..5", "4 heads"]),
    ];
    for (input, flags, cause) in cases {
        Files::new(machine, &input)?.refuses(&format!("norm {flags}"), cause)?;
    }
    Ok(())
}
