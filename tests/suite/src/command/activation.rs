//! Tests of `run activation`.

use anyhow::{Error, Result, ensure};
use safetensors::Dtype::{BF16, I32};
use warpweld::bf16;
use warpweld_reference::activation::Function::{GeluErf, GeluTanh, ReluSquared, Sigmoid, Silu};
use warpweld_reference::activation::{add_bias, apply, clamped_swiglu, gated, halves, scale};
use warpweld_reference::{compare, sample};

use super::tensors::Tensors;
use super::{Files, once};
use crate::activation::is_near;
use crate::harness::{Machine, Test};

const SHAPE: [usize; 3] = [2, 3, 64];

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("command/activation", functions).only(once),
        Test::alone("command/activation_quantized", quantized),
        Test::alone("command/activation_refusals", refusals).only(once),
    ]
}

fn values(seed: u64) -> Vec<bf16> {
    sample::activations(seed, SHAPE.iter().product())
}

fn input() -> Tensors {
    Tensors::default().with("x", BF16, &SHAPE, &values(1))
}

fn functions(machine: Machine) -> Result<()> {
    let (x, other, plain) = (values(1), values(2), input());
    let ([gate, up], bias) = (halves(&x, 32), &other[..64]);
    let noted = |params| plain.noted("params", params);
    for (flags, input, expected) in [
        ("swiglu", noted(r#"{"gate_factor": 0.3}"#), gated(Silu, &scale(&gate, 0.3), &up)),
        ("clamped-swiglu", plain.clone(), clamped_swiglu(&x, 1.702, 7.0)),
        ("clamped-swiglu", noted(r#"{"alpha": 1, "limit": 0.5}"#), clamped_swiglu(&x, 1.0, 0.5)),
        ("geglu-tanh", plain.clone(), gated(GeluTanh, &gate, &up)),
        ("geglu-erf", plain.clone(), gated(GeluErf, &gate, &up)),
        ("sigmoid-gate", plain.with("up", BF16, &SHAPE, &other), gated(Sigmoid, &x, &other)),
        ("gelu-tanh", plain.with("bias", BF16, &[64], bias), apply(GeluTanh, &add_bias(&x, bias))),
        ("gelu-erf", plain.clone(), apply(GeluErf, &x)),
        ("relu2", plain.clone(), apply(ReluSquared, &x)),
    ] {
        let words = format!("activation --activation {flags}");
        let output = Files::new(machine, &input)?.run(&words, None)?;
        ensure!(output.get("y")?.shape == [2, 3, expected.len() / 6], "{flags} has another shape");
        compare::all(flags, &output.values::<bf16>("y")?, &expected, |a, b| is_near(*a, *b, 2))
            .map_err(Error::msg)?;
    }
    Ok(())
}

/// The output is the file that `run quantize` makes of the reference's result, which for ReLU² is exact.
fn quantized(machine: Machine) -> Result<()> {
    let counted = input().with("row_counts", I32, &[2], &[3, 1]);
    let y = counted.with("x", BF16, &SHAPE, &apply(ReluSquared, &values(1)));
    let flags = "nvfp4 --layout 128x4 --global-scale row";
    let fused = Files::new(machine, &counted.noted("activation", "relu2"))?;
    let found = fused.run(&format!("activation --quant {flags}"), None)?;
    let expected = Files::new(machine, &y)?.run(&format!("quantize --format {flags}"), None)?;
    ensure!(found == expected, "the fused file differs");
    Ok(())
}

fn refusals(machine: Machine) -> Result<()> {
    let plain = input();
    let with = |name| plain.with(name, BF16, &SHAPE, &values(2));
    for (flags, input, cause) in [
        ("", plain.clone(), &["--activation"][..]),
        ("", plain.noted("activation", "mish"), &["activation", "mish"]),
        ("--activation swiglu", plain.noted("activation", "relu2"), &["differs"]),
        ("--activation swiglu", plain.noted("limit", "7"), &["limit", "no use"]),
        ("--activation swiglu", plain.noted("swiglu_limit", "7"), &["swiglu_limit", "no use"]),
        ("--activation swiglu", with("gate"), &["gate", "no use"]),
        ("--activation swiglu", with("up_proj"), &["up_proj", "`up`"]),
        ("--activation relu2", with("up"), &["up", "not for ReluSquared"]),
        ("--activation swiglu", plain.viewed("x", BF16, &[128, 3]), &["even"]),
        ("--activation swiglu --layout 128x4", plain.clone(), &["--quant"]),
    ] {
        Files::new(machine, &input)?.refuses(&format!("activation {flags}"), cause)?;
    }
    Ok(())
}
