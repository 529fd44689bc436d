//! `warpweld run ssd`.

mod conv_norm;
mod job;
mod scan;
mod stage;

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use safetensors::Dtype;
use warpweld::{Half, bf16, f16};

use crate::devices::options::DeviceOptions;
use crate::files::{Input, Paths, Tensor, Value};
use job::{Job, Output};

type Run = fn(&Job) -> Result<Vec<Output>>;

/// The tensor that gives a kind's type, and what runs it.
fn kind<T: Half>(name: &str) -> Result<(&'static str, Run)> {
    Ok(match name {
        "scan" => ("x", scan::scan::<T>),
        "decode" => ("x", scan::decode::<T>),
        "stage" => ("xBC", stage::run::<T>),
        "conv_norm" => ("conv_in", conv_norm::run::<T>),
        _ => bail!("`kind` is `{name}`, not `scan`, `stage`, `decode` or `conv_norm`"),
    })
}

/// A file that names no kind is a scan, unless its tensors show that it was meant for another.
fn default_kind(input: &Input) -> Result<String> {
    let is_scan = input.has_tensor("x") && !input.has_tensor("pool_before");
    for (tensor, kind) in [("pool_before", "decode"), ("xBC", "stage"), ("conv_in", "conv_norm")] {
        ensure!(
            is_scan || !input.has_tensor(tensor),
            "the input has `{tensor}`, which a scan does not read; set the parameter `kind` to `{kind}`"
        );
    }
    Ok("scan".into())
}

pub fn run(choice: &DeviceOptions, paths: &Paths) -> Result<()> {
    let files = paths.open(None)?;
    let input = &files.input;
    let name = input.parameter("kind", "a string", Value::text)?;
    let name = name.map_or_else(|| default_kind(input), Ok)?;
    let typed = input.required(kind::<f16>(&name)?.0)?;
    let (_, run) = match typed.dtype {
        Dtype::BF16 => kind::<bf16>(&name)?,
        Dtype::F16 => kind::<f16>(&name)?,
        other => bail!("`{}` has type {other}, but BF16 or F16 is needed", typed.name),
    };
    let device = choice.open_one()?;
    let outputs = run(&Job { stream: device.stream()?, device, input, half: typed.dtype })?;
    let outputs: Vec<_> = outputs
        .iter()
        .map(|Output { name, dtype, shape, bytes }| Tensor { name, dtype: *dtype, shape, bytes })
        .collect();
    let notes = [("operation".into(), "ssd".into()), ("kind".into(), name)];
    files.write(&outputs, HashMap::from(notes))
}
