//! `warpweld run ssd`.

mod conv_norm;
mod job;
mod scan;
mod stage;

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Result, bail};
use safetensors::Dtype;
use warpweld::{Half, bf16, f16};

use crate::devices::Choice;
use crate::tensors::{self, Input, Tensor};
use job::{Job, Output, Params};

#[derive(clap::Args)]
pub struct Arguments {
    /// Its metadata's `params` give the `kind`: `scan`, `stage`, `decode` or `conv_norm`.
    input: PathBuf,
    /// Receives that kind's results.
    #[arg(short, long)]
    output: PathBuf,
}

type Run = fn(&Job) -> Result<Vec<Output>>;

/// The tensor that gives a kind's type, and what runs it.
fn kind<T: Half>(name: &str) -> Result<(&'static str, Run)> {
    Ok(match name {
        "scan" => ("x", scan::scan::<T>),
        "decode" => ("x", scan::decode::<T>),
        "stage" => ("xBC", stage::run::<T>),
        "conv_norm" => ("conv_in", conv_norm::run::<T>),
        _ => bail!("`kind` in `params` is `{name}`, not `scan`, `stage`, `decode` or `conv_norm`"),
    })
}

pub fn run(choice: &Choice, arguments: &Arguments) -> Result<()> {
    let input = Input::read(&arguments.input)?;
    let params = Params::read(&input)?;
    let name = params.get("kind", "a string", |kind| kind.as_str().map(String::from))?;
    let name = name.unwrap_or("scan".into());
    let typed = input.required(kind::<f16>(&name)?.0)?;
    let (_, run) = match typed.dtype {
        Dtype::BF16 => kind::<bf16>(&name)?,
        Dtype::F16 => kind::<f16>(&name)?,
        other => bail!("`{}` has type {other}, but BF16 or F16 is needed", typed.name),
    };
    let device = choice.open_one()?;
    let outputs =
        run(&Job { stream: device.stream()?, device, input: &input, params, half: typed.dtype })?;
    let outputs: Vec<_> = outputs
        .iter()
        .map(|Output { name, dtype, shape, bytes }| Tensor { name, dtype: *dtype, shape, bytes })
        .collect();
    let notes = [("operation".into(), "ssd".into()), ("kind".into(), name)];
    tensors::write(&arguments.output, &outputs, HashMap::from(notes))
}
