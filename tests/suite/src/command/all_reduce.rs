//! Tests of `warpweld run all-reduce`, on input files that the tests write.

use anyhow::{Result, ensure};
use safetensors::Dtype::{BF16, F8_E4M3, F16, F32, I16};
use warpweld::{Format, ScaleLayout, bf16};
use warpweld_reference::{fp8, fused, sample};

use super::tensors::Tensors;
use super::{Files, fails};
use crate::harness::{Machine, Test, mpi, process};
use crate::quantize::{Case, Expected, PerTensorScale, Scope};

const SHAPE: [usize; 3] = [3, 5, 100];
const LEN: usize = SHAPE[1] * SHAPE[2];

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("command/all_reduce", |machine| outputs(machine, None)),
        Test::alone("command/mpi/all_reduce", |machine| outputs(machine, Some(SHAPE[0]))),
        Test::alone("command/routes", routes)
            .on_every_route()
            .only(|machine| !machine.forced_sm80 && !machine.legacy_ipc),
        Test::alone("command/all_reduce/global_scale_for_each_token", global_scale_for_each_token),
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

/// Tests the flags for algorithm, transport and symmetric memory. The inputs are small integers, so that
/// even a switch gives the reference's sums.
fn routes(machine: Machine) -> Result<()> {
    let shape @ [ranks, tokens, hidden] = [2, 3, 160];
    let x: Vec<bf16> = (0..2 * tokens * hidden)
        .map(|index| bf16::from_f32((index * 7 % 11) as f32 - 4.0))
        .collect();
    let (residual, gamma) = (values(1, tokens * hidden), values(2, hidden));
    let sum = fused::sum(x.chunks(tokens * hidden));
    let plain = Tensors::default().with("x", BF16, &shape, &x);
    let input = plain
        .with("residual", BF16, &[tokens, hidden], &residual)
        .with("gamma", BF16, &[hidden], &gamma)
        .with("global_scale", F32, &[], &[100.0f32]);
    let z = fused::add_residual(&sum, &residual);
    let y = fused::rms_norm(&z, &gamma, None, 1e-6);
    let transport = if machine.multicast { "--transport multicast" } else { "" };
    for (flags, format, layout, scale_shape) in [
        ("one-shot --quant fp8-group", Format::Fp8PerGroup, ScaleLayout::Linear, &[2, 3, 2][..]),
        ("two-shot --quant nvfp4 --symmetric", Format::Nvfp4, ScaleLayout::Linear, &[2, 3, 10]),
        (
            "lamport-two-shot --quant nvfp4 --layout 128x4",
            Format::Nvfp4,
            ScaleLayout::Tiles128x4,
            &[2, 1536],
        ),
    ] {
        let scale = if format == Format::Nvfp4 {
            PerTensorScale::Encode(100.0)
        } else {
            PerTensorScale::Absent
        };
        let expected =
            Expected::new(&Case { layout, scale, ..Case::new(format, [1, tokens, hidden]) }, &y);
        let found = Files::new(machine, &input)?
            .run(&format!("all-reduce {transport} --algorithm {flags}"), None)?;
        ensure!(
            found.get("q")?.bytes == expected.code.pack(&expected.codes).repeat(ranks),
            "`q` of `{flags}`"
        );
        let scales = found.get("scale")?;
        ensure!(
            scales.bytes == expected.scales.repeat(ranks) && scales.shape == scale_shape,
            "`scale` of `{flags}`"
        );
        ensure!(
            found.values::<bf16>("residual_out")? == z.repeat(ranks),
            "the residual of `{flags}`"
        );
    }
    let (files, pull) =
        (Files::new(machine, &plain)?, format!("all-reduce {transport} --algorithm two-shot-pull"));
    if machine.multicast {
        return files.refuses(&pull, &["two-shot-pull", "peer to peer"]);
    }
    ensure!(
        files.run(&pull, None)?.values::<bf16>("y")? == sum.repeat(ranks),
        "the pulled sum is wrong"
    );
    Files::new(machine, &input)?.refuses(&pull, &["TwoShotPull", "plain sum"])
}

/// The rows of 100 also end inside a block.
fn global_scale_for_each_token(machine: Machine) -> Result<()> {
    let ([ranks, tokens, hidden], files) = (SHAPE, Files::new(machine, &only_x())?);
    let case = Case { scope: Scope::Row, ..Case::new(Format::Nvfp4, [1, tokens, hidden]) };
    let expected = Expected::new(&case, &fused::sum(values(0, ranks * LEN).chunks(LEN)));
    let found = files.run("all-reduce --quant nvfp4 --global-scale row", None)?;
    ensure!(found.get("q")?.bytes == expected.code.pack(&expected.codes).repeat(ranks), "`q`");
    ensure!(found.get("scale")?.bytes == expected.scales.repeat(ranks), "`scale`");
    ensure!(found.get("global_scale")?.shape == [ranks, tokens], "the shape of `global_scale`");
    ensure!(found.values::<f32>("global_scale")? == expected.global_scales.repeat(ranks));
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
        (good.clone(), "--quant fp8-token --global-scale row", &["`--global-scale`"]),
        (good.clone(), "--quant fp8-token --layout 128x4", &["`--layout`"]),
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
