//! Every entry of an input file is used, refused by name, or listed.

use anyhow::{Context, Result, ensure};
use safetensors::Dtype::{BF16, F32, F64, I32};
use warpweld::bf16;
use warpweld_reference::{fused, sample};

use super::tensors::Tensors;
use super::{Files, once};
use crate::harness::{Machine, Test, mentions, process};

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("command/operands/residual_without_a_norm", residual_without_a_norm),
        Test::alone("command/operands/eps_anywhere", eps_anywhere).only(once),
        Test::alone("command/operands/limits_of_dt", limits_of_dt).only(once),
        Test::alone("command/operands/activation", activation).only(once),
        Test::alone("command/operands/refused", refused).only(once),
        Test::alone("command/operands/bad_tables", bad_tables).only(once),
        Test::alone("command/operands/listed", listed).only(once),
    ]
}

pub fn values(seed: u64, len: usize) -> Vec<bf16> {
    sample::activations(seed, len)
}

/// An all-reduce input for two ranks, each with 6 tokens of 32 elements.
pub fn addends() -> Tensors {
    Tensors::default().with("x", BF16, &[2, 6, 32], &values(0, 384))
}

/// A scan input with four tokens of ones and no decay, so that every element of the state is the sum of `dt`.
pub fn scan_of_ones() -> Tensors {
    let ones = [bf16::ONE; 32];
    let of = |tensors: Tensors, name| tensors.with(name, BF16, &[4, 1, 8], &ones);
    let scan = ["x", "B", "C"].into_iter().fold(Tensors::default(), of);
    scan.with("dt", BF16, &[4, 1], &ones[..4]).with("A", F32, &[1], &[0.0f32])
}

/// A convolution input with three tokens of ones and weights of one, so that the sums are 1, 2 and 2.
pub fn convolution() -> Tensors {
    Tensors::default()
        .with("conv_in", BF16, &[3, 8], &[bf16::ONE; 24])
        .with("conv_weight", BF16, &[8, 2], &[bf16::ONE; 16])
        .noted("params", r#"{"kind": "conv_norm"}"#)
}

fn residual_without_a_norm(machine: Machine) -> Result<()> {
    let residual = values(1, 192);
    let files = Files::new(machine, &addends().with("residual", BF16, &[6, 32], &residual))?;
    let z = fused::add_residual(&fused::sum(values(0, 384).chunks(192)), &residual).repeat(2);
    for words in ["all-reduce", "all-reduce --algorithm two-shot"] {
        let found = files.run(words, None)?;
        ensure!(
            found.values::<bf16>("y")? == z && found.values::<bf16>("residual_out")? == z,
            words
        );
    }
    Ok(())
}

fn eps_anywhere(machine: Machine) -> Result<()> {
    let gamma = values(2, 32);
    let layer = addends().with("gamma", BF16, &[32], &gamma);
    let y = fused::rms_norm(&fused::sum(values(0, 384).chunks(192)), &gamma, None, 0.3).repeat(2);
    let inputs = [
        layer.noted("eps", "0.3"),
        layer.noted("config", r#"{"eps": 3e-01}"#),
        layer.with("eps", F64, &[], &[0.3f64]),
        layer.with("eps", F32, &[1], &[0.3f32]).noted("params", r#"{"eps": "0.3"}"#),
    ];
    for (index, input) in inputs.iter().enumerate() {
        let found = Files::new(machine, input)?.run("all-reduce", None)?;
        ensure!(found.values::<bf16>("y")? == y, "input {index} had another `eps`");
    }
    Files::new(machine, &inputs[0].noted("params", r#"{"eps": 0.5}"#))?
        .refuses("all-reduce", &["`eps` in the metadata", "`eps` in `params` is 0.5"])
}

fn limits_of_dt(machine: Machine) -> Result<()> {
    let scan = scan_of_ones();
    for (input, state) in [
        (scan.noted("params", r#"{"dt_limit": [0.0, 0.5]}"#), 2.0),
        (scan.noted("dt_limit", "(2.0, inf)"), 8.0),
        (scan.with("dt_limit", F64, &[2], &[0.0, 0.25]), 1.0),
        (scan.noted("params", r#"{"dt_min": 3, "dt_max": Infinity}"#), 12.0),
        (scan.noted("dt_max", "None").noted("dt_softplus", "False"), 4.0),
    ] {
        let found = Files::new(machine, &input)?.run("ssd", None)?.values::<f32>("final_states")?;
        ensure!(found == [state; 64], "the state is {}, not {state}", found[0]);
    }
    Files::new(machine, &scan.noted("params", r#"{"dt_limit": [0, 1], "dt_max": 2}"#))?
        .refuses("ssd", &["`dt_limit`", "`dt_max`"])
}

fn activation(machine: Machine) -> Result<()> {
    let found =
        Files::new(machine, &convolution().noted("activation", "None"))?.run("ssd", None)?;
    let sums = [1.0, 2.0, 2.0].map(|sum| [bf16::from_f32(sum); 8]).concat();
    ensure!(found.values::<bf16>("conv_out")? == sums, "there was an activation");
    Files::new(machine, &convolution().noted("activation", "gelu"))?.refuses("ssd", &["gelu"])
}

fn refused(machine: Machine) -> Result<()> {
    let cases = [
        ("all-reduce", addends(), "weight bias beta Gamma residuals norm.weight clamp"),
        ("quantize --format nvfp4", addends(), "weight bias beta clamp input_scale weight_scale_2"),
        ("ssd", scan_of_ones(), "seq_idx query_start_loc initial_state d Z delta_bias slots"),
        ("activation --activation relu2", addends(), "clamp input_scale beta branch sum_scale"),
        ("ssd", convolution(), "num_accepted bias conv_state seq_idx norm_weight norm_z"),
    ];
    for (words, input, names) in cases {
        for name in names.split(' ') {
            Files::new(machine, &input.with(name, BF16, &[32], &values(1, 32)))?
                .refuses(words, &[&format!("`{name}`")])
                .with_context(|| format!("`{words}` with `{name}`"))?;
        }
    }
    let layer = addends().with("gamma", BF16, &[32], &values(2, 32));
    for (words, input, name) in [
        ("all-reduce", layer.noted("rms_norm_eps", "1e-5"), "`rms_norm_eps`"),
        ("all-reduce", layer.noted("params", r#"{"EPS": 1e-5}"#), "`EPS` in `params`"),
        ("all-reduce", addends().noted("params", "{'a': True}"), "json.dumps"),
        ("all-reduce", addends().noted("params", &"[".repeat(100_000)), "`params`"),
        ("quantize --format mxfp4", addends().noted("rule", "floor"), "`rule`"),
        ("quantize --format fp8-group", addends().noted("group_size", "64"), "`group_size`"),
        ("norm", layer.noted("is_rms_norm", "false"), "`is_rms_norm`"),
        ("norm", layer.noted("head_dim", "8"), "`head_dim`"),
        ("ssd", convolution().noted("silu", "false"), "`silu`"),
        ("ssd", convolution().noted("pad_slot_id", "0"), "`pad_slot_id`"),
        ("ssd", convolution().noted("state_dtype", "f32"), "`state_dtype`"),
        ("ssd", scan_of_ones().noted("params", r#"{"cu_seqlens": [0, 2, 4]}"#), "a tensor"),
    ] {
        Files::new(machine, &input)?.refuses(words, &[name]).context(name)?;
    }
    Ok(())
}

fn bad_tables(machine: Machine) -> Result<()> {
    let (scan, counts) = (scan_of_ones(), "quantize --format fp8-token");
    let step = scan.noted("kind", "decode").with("pool_before", F32, &[2, 1, 8, 8], &[0f32; 128]);
    for (words, input, name, table) in [
        ("ssd", &step, "slots", &[5, -1, -1, -1][..]),
        ("ssd", &step, "slots", &[1, 1, -1, -1]),
        ("ssd", &scan, "checkpoint_lens", &[5]),
        ("ssd", &scan, "cu_seqlens", &[4, 0]),
        (counts, &addends(), "row_counts", &[6, 7]),
        (counts, &addends(), "row_counts", &[-1, 0]),
    ] {
        Files::new(machine, &input.with(name, I32, &[table.len()], table))?
            .refuses(words, &[name])
            .with_context(|| format!("`{name}` of {table:?}"))?;
    }
    Ok(())
}

fn listed(machine: Machine) -> Result<()> {
    let notes = |input: &Tensors, words| -> Result<String> {
        let files = Files::new(machine, input)?;
        let ended = process::run(&mut files.command(words)?)?;
        let notes = ended.stderr.clone();
        ended.success().map(|_| notes)
    };
    ensure!(notes(&addends(), "all-reduce")?.is_empty(), "a clean file has something to list");
    mentions(&notes(&addends(), "all-reduce --eps 0.1")?, &["`--eps`", "`gamma`"])?;
    let input = addends()
        .with("expected", I32, &[1], &[0])
        .with("weight", I32, &[1], &[0])
        .noted("producer", "torch")
        .noted("params", r#"{"layer": 3, "eps": 1e-5}"#);
    let names = ["`expected`", "`weight`", "`producer`", "`layer` in `params`", "`eps`"];
    mentions(&notes(&input, "all-reduce --ignore weight")?, &names)
}
