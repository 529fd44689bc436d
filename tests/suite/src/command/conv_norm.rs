//! Tests the engines' conventions in the kind `conv_norm` of `warpweld run ssd`.

use anyhow::{Error, Result, ensure};
use safetensors::Dtype;
use warpweld::bf16;
use warpweld_reference::compare;
use warpweld_reference::mixer::gated_norm;

use super::tensors::Tensors;
use super::{Files, once};
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("command/conv_norm/window", window).only(once),
        Test::alone("command/conv_norm/channel_first", channel_first).only(once),
    ]
}

fn narrow<const N: usize>(values: [u8; N]) -> [bf16; N] {
    values.map(|value| bf16::from_f32(value.into()))
}

fn with_params(tensors: &Tensors, more: &str) -> Tensors {
    tensors.noted("params", &format!(r#"{{"kind": "conv_norm", "activation": null, {more}}}"#))
}

/// vLLM's speculative call, in place, with a row of padding. Each filter adds its two inputs.
fn window(machine: Machine) -> Result<()> {
    let pool = [9.0f32, 9.0, 9.0, 9.0, 1.0, 2.0, 3.0, 4.0];
    let tensors = Tensors::default()
        .with("conv_in", Dtype::BF16, &[3, 2], &narrow([10, 20, 30, 40, 7, 7]))
        .with("conv_weight", Dtype::BF16, &[2, 2], &narrow([1; 4]))
        .with("conv_state_before", Dtype::F32, &[2, 2, 2], &pool)
        .with("cu_seqlens", Dtype::I32, &[3], &[0, 2, 3])
        .with("slots", Dtype::I64, &[2, 2], &[1i64, 5, 0, 0])
        .with("num_accepted_tokens", Dtype::I32, &[2], &[2, 1]);
    let tensors =
        with_params(&tensors, r#""conv_state_layout": "SD", "null_slot": 0, "in_place": true"#);
    let found = Files::new(machine, &tensors)?.run("ssd", None)?;
    let (output, after) =
        (found.values::<bf16>("conv_out")?, found.values::<f32>("conv_state_after")?);
    ensure!(output == narrow([13, 24, 40, 60, 0, 0]), "the output is {output:?}");
    ensure!(after == [9.0, 9.0, 9.0, 9.0, 10.0, 20.0, 30.0, 40.0], "the pool is {after:?}");

    let too_many = tensors.with("num_accepted_tokens", Dtype::I32, &[2], &[3, 1]);
    Files::new(machine, &too_many)?.refuses("ssd", &["`num_accepted_tokens`", "3"])?;
    let unknown = with_params(&tensors, r#""conv_state_layout": "NHD""#);
    Files::new(machine, &unknown)?.refuses("ssd", &["`conv_state_layout`", "SD"])
}

/// PyTorch's `[batch, channels, length]` in `f32`, and a norm whose two groups share their weights.
fn channel_first(machine: Machine) -> Result<()> {
    let count = |len: u8| Vec::from_iter((1..=len).map(f32::from));
    let (x, y, weight) = (count(12), count(16), count(8));
    let tensors = Tensors::default()
        .with("conv_in", Dtype::F32, &[2, 2, 3], &x)
        .with("conv_weight", Dtype::BF16, &[2, 1, 2], &narrow([1, 1, 2, 0]))
        .with("norm_in", Dtype::F32, &[1, 16], &y)
        .with("norm_z", Dtype::F32, &[1, 16], &y)
        .with("norm_weight", Dtype::F32, &[8], &weight);
    Files::new(
        machine,
        &with_params(
            &tensors.with("conv_in", Dtype::F32, &[2, 2, 2], &x[..8]),
            r#""group_size": 8"#,
        ),
    )?
    .refuses("ssd", &["`channel_first`"])?;
    let tensors = with_params(&tensors, r#""channel_first": true, "group_size": 8"#);
    let found = Files::new(machine, &tensors)?.run("ssd", None)?;
    let (output, after) =
        (found.values::<f32>("conv_out")?, found.values::<f32>("conv_state_after")?);
    let expected = [1, 3, 5, 0, 8, 10, 7, 15, 17, 0, 20, 22].map(|it: u8| f32::from(it));
    ensure!(
        output == expected && after == [3.0, 6.0, 9.0, 12.0],
        "it gave {output:?} and {after:?}"
    );
    let expected = Vec::from_iter(y.chunks(8).flat_map(|y| gated_norm(y, y, &weight, 1e-5, true)));
    compare::near("norm", &found.values("norm_out_gate_last")?, &expected, 1e-5).map_err(Error::msg)
}
