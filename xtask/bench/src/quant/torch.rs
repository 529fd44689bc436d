//! torch.compile, through torch_compile.py.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::Case;
use crate::python;

const SCRIPT: &str = include_str!("../../torch_compile.py");

/// The peer's name and its microseconds, for each case. Without PyTorch there are none.
pub fn measure(cases: impl Iterator<Item = Case>) -> Result<Vec<(String, f64)>> {
    let describe = |case: Case| {
        let ([format, layout], [rows, columns]) = (case.names(), case.shape);
        format!("{format}:{layout}:{rows}:{columns}:{}:{}", case.buffers(), case.calls())
    };
    let cases: Vec<String> = cases.map(describe).collect();
    if cases.is_empty() {
        return Ok(Vec::new());
    }
    if python::torch_version("torch.compile").is_none() {
        return Ok(Vec::new());
    }
    let folder = tempfile::tempdir()?;
    let script = folder.path().join("torch_compile.py");
    std::fs::write(&script, SCRIPT)?;
    // With this process's many hardware queues each, the script's workers would use them all up.
    let mut python = Command::new("python3");
    python.env_remove("CUDA_DEVICE_MAX_CONNECTIONS");
    let done = python.arg(script).args(&cases).stderr(Stdio::inherit()).output()?;
    ensure!(done.status.success(), "torch_compile.py failed; `--without-torch` leaves it out");
    let printed = String::from_utf8(done.stdout)?;
    let (version, times) = printed.split_once('\n').context("torch_compile.py printed nothing")?;
    let timed = |line: &str| Ok((format!("torch.compile {version}"), line.parse()?));
    let times = times.lines().map(timed).collect::<Result<Vec<_>>>()?;
    ensure!(times.len() == cases.len(), "torch_compile.py printed: {printed}");
    Ok(times)
}
