//! `cargo xtask vllm`: runs vLLM's own kernel tests on warpweld.

use anyhow::Result;

use crate::checkout::workspace;
use crate::process::run;
use crate::python::Python;
use crate::tools;

/// Installs the wheel, and leaves the rest to a Python program, which a host with no Rust can also run.
pub fn test(pytest_arguments: &[String]) -> Result<()> {
    let installed = Python::for_tests()?.install_wheel("release")?;
    let mut python = installed.command(&[workspace().join("tests/python")])?;
    run(python.args(["-m", "vllm_harness"]).arg(tools::vllm_sources()).args(pytest_arguments))
}
