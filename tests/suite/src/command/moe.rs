//! Tests of `warpweld run moe-finalize`.

use anyhow::{Result, ensure};
use safetensors::Dtype::{BF16, F8_E4M3, F32, F64, I32, I64};
use warpweld::bf16;
use warpweld_reference::{fp8, fused, moe, sample};

use super::tensors::Tensors;
use super::{Files, once};
use crate::harness::{Machine, Test};

const SHAPE: [usize; 2] = [2, 24];
const LEN: usize = SHAPE[0] * SHAPE[1];
const ROWS: usize = 4;
const INDICES: [i32; 4] = [3, -1, 0, 2];
const WEIGHTS: [f32; 4] = [0.5, 7.0, 0.1, 1.25];
const GATE: [f32; 2] = [0.25, 2.0];

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("command/moe/alone", alone),
        Test::alone("command/moe/all_reduce", |machine| all_reduce(machine, None)),
        Test::alone("command/mpi/moe", |machine| all_reduce(machine, Some(2))),
        Test::alone("command/moe/bad_files", bad_files).only(once),
    ]
}

fn values(seed: u64, len: usize) -> Vec<bf16> {
    sample::activations(seed, len)
}

/// The tables have the types that PyTorch and numpy give them by default, and serve all ranks.
fn input(ranks: &[usize]) -> Tensors {
    let (count, shape) =
        (ranks.iter().product::<usize>(), |own: [usize; 2]| [ranks, &own].concat());
    Tensors::default()
        .with("x", BF16, &shape([ROWS, SHAPE[1]]), &values(0, count * ROWS * SHAPE[1]))
        .with("shared", BF16, &shape(SHAPE), &values(1, count * LEN))
        .with("indices", I64, &[2, 2], &INDICES.map(i64::from))
        .with("weights", F64, &[2, 2], &[0.5f64, 7.0, 0.1, 1.25])
        .with("shared_gate", F32, &[2, 1], &GATE)
        .noted("routed_factor", "2.5")
}

fn finalized(input: &Tensors, rank: usize) -> Result<Vec<bf16>> {
    Ok(moe::finalize(&moe::Experts {
        shape: SHAPE,
        outputs: &input.values("x")?[rank * ROWS * SHAPE[1]..][..ROWS * SHAPE[1]],
        indices: &INDICES,
        weights: Some(&WEIGHTS),
        factor: 2.5,
        shared: Some(&input.values("shared")?[rank * LEN..][..LEN]),
        gate: Some(&GATE),
    }))
}

fn alone(machine: Machine) -> Result<()> {
    let indexed = input(&[]);
    let found = Files::new(machine, &indexed)?.run("moe-finalize", None)?;
    ensure!(found.values::<bf16>("y")? == finalized(&indexed, 0)?, "`y` is wrong");

    // The sigmoid of 0 is exactly a half.
    let (x, shared) = (values(2, 2 * LEN), values(3, LEN));
    let by_token = Tensors::default()
        .with("x", BF16, &[SHAPE[0], 2, SHAPE[1]], &x)
        .with("shared", BF16, &SHAPE, &shared)
        .with("shared_gate_logits", F32, &[2], &[0f32; 2]);
    let expected = moe::finalize(&moe::Experts {
        shape: SHAPE,
        outputs: &x,
        indices: &[0, 1, 2, 3],
        weights: None,
        factor: 1.0,
        shared: Some(&shared),
        gate: Some(&[0.5; 2]),
    });
    let found = Files::new(machine, &by_token)?.run("moe-finalize --quant fp8-token", None)?;
    ensure!(
        found.values::<u8>("q")? == fp8::quantize_per_token(&expected, SHAPE[1]).0,
        "`q` is wrong"
    );
    Ok(())
}

fn all_reduce(machine: Machine, processes: Option<usize>) -> Result<()> {
    let (residual, gamma) = (values(4, LEN), values(5, SHAPE[1]));
    let input = input(&[2]).with("residual", BF16, &SHAPE, &residual).with(
        "gamma",
        BF16,
        &[SHAPE[1]],
        &gamma,
    );
    let z =
        fused::add_residual(&fused::sum([finalized(&input, 0)?, finalized(&input, 1)?]), &residual);
    let y = fused::rms_norm(&z, &gamma, None, 1e-6);
    let (codes, scales) = fp8::quantize_per_token(&y, SHAPE[1]);
    let expected = Tensors::default()
        .with("y", BF16, &SHAPE, &y)
        .with("residual_out", BF16, &SHAPE, &z)
        .with("q", F8_E4M3, &SHAPE, &codes)
        .with("scale", F32, &SHAPE[..1], &scales);
    for route in ["", "--algorithm two-shot --symmetric"] {
        let words = format!("moe-finalize --all-reduce --quant fp8-token --keep-plain {route}");
        let found = Files::new(machine, &input)?.run(&words, processes)?;
        ensure!(found.by_name == expected.by_name, "the output of `{words}` is wrong");
    }
    Ok(())
}

fn bad_files(machine: Machine) -> Result<()> {
    let good = input(&[]);
    for (input, flags, cause) in [
        (good.with("indices", I32, &[2, 2], &[0, 1, 4, 2]), "", "holds 4 for token 1"),
        (good.with("weights", F32, &[4], &WEIGHTS), "", "`weights` has shape [4]"),
        (good.with("shared_gate_logits", F32, &[2], &GATE), "", "not both"),
        (good.with("topk_ids", I32, &[2, 2], &INDICES), "", "--ignore topk_ids"),
        (good.noted("routed_scaling_factor", "2"), "", "`routed_factor`"),
        (input(&[2]), "", "`--all-reduce`"),
        (input(&[2]).with("shared", BF16, &SHAPE, &values(1, LEN)), "--all-reduce", "[2, 2, 24]"),
        (input(&[]), "--algorithm two-shot", "need `--all-reduce`"),
    ] {
        Files::new(machine, &input)?.refuses(&format!("moe-finalize {flags}"), &[cause])?;
    }
    Ok(())
}
