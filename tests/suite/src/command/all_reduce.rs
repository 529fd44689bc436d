//! `warpweld run all-reduce` on files that are made here.

use anyhow::{Result, ensure};
use safetensors::Dtype::{BF16, F8_E4M3, F16, F32, I16};
use warpweld::bf16;
use warpweld_reference::{fp8, fused, sample};

use super::tensors::Tensors;
use super::{Files, fails};
use crate::harness::{Machine, Test, mpi, process};

const SHAPE: [usize; 3] = [3, 5, 100];
const LEN: usize = SHAPE[1] * SHAPE[2];

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("command/all_reduce", |machine| outputs(machine, None)),
        Test::alone("command/mpi/all_reduce", |machine| outputs(machine, Some(SHAPE[0]))),
        Test::alone("command/bad_files", bad_files),
        Test::alone("command/mpi/wrong_process_count", wrong_process_count),
    ]
}

fn values(seed: u64, len: usize) -> Vec<bf16> {
    sample::activations(seed, len)
}

fn only_x() -> Tensors {
    Tensors::default().with("x", BF16, &SHAPE, &values(0, SHAPE[0] * LEN))
}

fn outputs(machine: Machine, processes: Option<usize>) -> Result<()> {
    let [ranks, tokens, hidden] = SHAPE;
    let (residual, gamma, beta) = (values(1, LEN), values(2, hidden), values(3, hidden));
    let mut input = only_x()
        .with("residual", BF16, &[tokens, hidden], &residual)
        .with("gamma", BF16, &[hidden], &gamma)
        .with("beta", BF16, &[hidden], &beta)
        .with("multiplier", F32, &[], &[8.0f32])
        .with("unrelated", I16, &[1], &[7i16]);
    input.metadata = Some([("params".into(), r#"{"eps": 0.25}"#.into())].into());

    let sum = fused::sum(input.values::<bf16>("x")?.chunks(LEN));
    let z = fused::add_residual(&sum, &residual);
    let y = |eps| fused::rms_norm(&z, &gamma, Some(&beta), eps);
    let with_z = Tensors::default().with("residual_out", BF16, &SHAPE, &z.repeat(ranks));
    let fixed = with_z.with("q", F8_E4M3, &SHAPE, &fp8::quantize(&y(0.5), 8.0).repeat(ranks)).with(
        "scale",
        F32,
        &[ranks, 1],
        &[0.125f32; SHAPE[0]],
    );
    let (codes, scales) = fp8::quantize_per_token(&y(0.25), hidden);
    let per_token = with_z
        .with("y", BF16, &SHAPE, &y(0.25).repeat(ranks))
        .with("q", F8_E4M3, &SHAPE, &codes.repeat(ranks))
        .with("scale", F32, &[ranks, tokens], &scales.repeat(ranks));
    let plain = Tensors::default().with("y", BF16, &SHAPE, &sum.repeat(ranks));
    for (input, flags, expected) in [
        (&only_x(), "", plain),
        (&input, "--quant fp8 --eps 0.5 --algorithm two-shot", fixed),
        (&input, "--quant fp8-token --keep-plain --transport p2p", per_token),
    ] {
        let found = Files::new(machine, input)?.run(&format!("all-reduce {flags}"), processes)?;
        ensure!(found.by_name == expected.by_name, "the output of `{flags}` is wrong");
    }
    Ok(())
}

fn bad_files(machine: Machine) -> Result<()> {
    let (good, hidden, none) = (only_x(), SHAPE[2], Tensors::default());
    let with_gamma = good.with("gamma", BF16, &[hidden], &values(1, hidden));
    let cases: [(Tensors, &str, &[&str]); _] = [
        (none.with("z", BF16, &[1], &values(0, 1)), "", &["no tensor `x`"]),
        (none.with("x", BF16, &[2, 3], &values(0, 6)), "", &["`x`", "[2, 3]"]),
        (none.with("x", I16, &[1, 1, 1], &[0i16]), "", &["`x`", "I16"]),
        (none.with("x", BF16, &[65, 1, 1], &values(0, 65)), "", &["65", "64"]),
        (
            none.with("x", BF16, &[2, 1 << 29, 0], &values(0, 0)),
            "--quant fp8-token",
            &["empty row"],
        ),
        (good.with("gamma", F16, &[hidden], &values(0, hidden)), "", &["`gamma`", "F16", "BF16"]),
        (good.with("gamma", BF16, &[7], &values(0, 7)), "", &["`gamma`", "[7]", "[100]"]),
        (with_gamma.with("residual", BF16, &[1], &values(0, 1)), "", &["`residual`", "[5, 100]"]),
        (with_gamma.clone(), "--eps -1", &["`eps`", "-1"]),
        (with_gamma, "--quant fp8", &["`multiplier`"]),
    ];
    for (input, flags, cause) in cases {
        Files::new(machine, &input)?.refuses(&format!("all-reduce {flags}"), cause)?;
    }
    let files = Files::new(machine, &good)?;
    let whole = std::fs::read(files.input())?;
    for len in [0, 5, 20, whole.len() / 2, whole.len() - 1] {
        std::fs::write(files.input(), &whole[..len])?;
        files.refuses("all-reduce", &["in.safetensors", "truncated"])?;
    }
    Ok(())
}

fn wrong_process_count(machine: Machine) -> Result<()> {
    let files = Files::new(machine, &only_x())?;
    let ended = process::run(&mut mpi::mpirun(2, &files.command("all-reduce")?)?)?;
    fails(ended, 1, &["3 ranks", "2 processes"])?;
    ensure!(!files.output().exists(), "there is an output");
    Ok(())
}
