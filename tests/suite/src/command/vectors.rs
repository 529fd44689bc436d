//! Runs the all-reduce on a real model's layer outputs, and compares with PyTorch's results.

use anyhow::{Context, Error, Result, bail, ensure};
use bytemuck::Pod;
use safetensors::Dtype;
use warpweld::{bf16, f16};
use warpweld_reference::{Storage, compare};

use super::Files;
use super::tensors::Tensors;
use crate::harness::{Machine, Test, shared};

const RUN: &str = "all-reduce --quant fp8-token --keep-plain";

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("command/real_layers", |machine| real_layers(machine, false)),
        Test::alone("command/mpi/real_layers", |machine| real_layers(machine, true)),
    ]
}

fn real_layers(machine: Machine, under_mpi: bool) -> Result<()> {
    let mut checked = 0;
    for file in shared("vectors/collectives")?.read_dir()? {
        let path = file?.path();
        if path.extension().is_some_and(|extension| extension == "safetensors") {
            let layer = Tensors::read(&path)?;
            match layer.get("x")?.dtype {
                Dtype::BF16 => check::<bf16>(machine, &layer, under_mpi),
                Dtype::F16 => check::<f16>(machine, &layer, under_mpi),
                _ => check::<f32>(machine, &layer, under_mpi),
            }
            .with_context(|| path.display().to_string())?;
            checked += 1;
        }
    }
    ensure!(checked > 0, "there are no vectors");
    Ok(())
}

fn check<T: Storage + Pod>(machine: Machine, layer: &Tensors, under_mpi: bool) -> Result<()> {
    let x = layer.get("x")?;
    let [ranks, tokens, hidden] = x.shape[..] else { bail!("`x` has shape {:?}", x.shape) };
    let processes = under_mpi.then_some(ranks);
    let run = |input: &Tensors, words: &str| Files::new(machine, input)?.run(words, processes);
    let exact = |name, found: Vec<T>, expected: Vec<T>| {
        compare::same_floats(name, &found, &expected.repeat(ranks)).map_err(Error::msg)
    };

    let found = run(layer, &format!("{RUN} --algorithm lamport-one-shot"))?;
    exact("residual_out", found.values("residual_out")?, layer.values("residual_out")?)?;
    let (y, expected) = (found.values::<T>("y")?, layer.values::<f32>("y")?.repeat(ranks));
    compare::all("y", &y, &expected, |&y, &expected| is_near(y, expected)).map_err(Error::msg)?;
    let sum = run(&Tensors::default().with("x", x.dtype, &x.shape, &x.bytes), "all-reduce")?;
    exact("sum", sum.values("y")?, layer.values("sum")?)?;

    ensure!(run(layer, &format!("{RUN} --algorithm two-shot"))? == found, "the algorithms differ");
    let simulator = Files::new(Machine { simulated: true, ..machine }, layer)?;
    ensure!(
        simulator.run(&format!("{RUN} --target sm_80"), None)? == found,
        "the simulator differs"
    );

    let last_rows = |all: Vec<T>| -> Vec<T> {
        all.chunks(hidden).skip(tokens - 1).step_by(tokens).flatten().copied().collect()
    };
    let alone = layer.with("x", x.dtype, &[ranks, 1, hidden], &last_rows(layer.values("x")?)).with(
        "residual",
        x.dtype,
        &[1, hidden],
        &last_rows(layer.values("residual")?),
    );
    let alone = run(&alone, RUN)?.values("y")?;
    compare::same_floats("a row alone", &alone, &last_rows(y)).map_err(Error::msg)
}

/// Whether a value is within one ulp in a half type, or within a relative 1e-6 in `f32`.
fn is_near<T: Storage>(found: T, expected: f32) -> bool {
    if size_of::<T>() == size_of::<f32>() {
        return (found.widen() - expected).abs() <= 1e-6 * expected.abs();
    }
    let step = (T::with_bits(found.bits() + 1).widen() - found.widen()).abs();
    (found.widen() - expected).abs() <= step
}
