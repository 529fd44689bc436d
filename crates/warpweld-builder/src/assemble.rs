//! Runs `ptxas` on a module, for its registers and spills or for its machine code.

use std::path::Path;
use std::process::Command;

use crate::{Error, Target, run};

/// The resources that a kernel needs for each thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resources {
    /// The number of registers.
    pub registers: u32,
    /// The size of the stack frame in bytes.
    pub stack_bytes: u32,
    /// The bytes that are stored to local memory for lack of registers.
    pub spill_bytes: u32,
    /// Whether the assembler had to make `wgmma` instructions wait for each other.
    pub serialized: bool,
}

/// Assembles a module of one kernel with the `ptxas` at that path.
pub fn assemble(ptxas: &Path, target: Target, module: &str) -> Result<Resources, Error> {
    let folder = tempfile::tempdir()?;
    let cubin = folder.path().join("module.cubin");
    parse(&write_cubin(ptxas, &["--verbose", "--gpu-name", target.name], module, &cubin)?)
}

/// Fails unless a module assembles with no warning for a chip such as `sm_86`, as that chip's driver must
/// assemble it. This skips some optimisations, and so says nothing of registers.
pub fn validate(ptxas: &Path, chip: &str, module: &str) -> Result<(), Error> {
    let folder = tempfile::tempdir()?;
    let cubin = folder.path().join("module.cubin");
    // The level `max` takes longer, because it leaves more code to assemble.
    let options = ["--warning-as-error", "--Ofast-compile=mid", "--gpu-name", chip];
    write_cubin(ptxas, &options, module, &cubin)?;
    // On `sm_120` some instructions become calls into the driver, which then reserves gigabytes for them.
    if String::from_utf8_lossy(&std::fs::read(cubin)?).contains("__cuda_syscall") {
        return Err(Error::Ptx(format!("{chip} leaves one of its instructions to the driver")));
    }
    Ok(())
}

/// Returns the machine code (SASS) of a module, as the `nvdisasm` at that path lists it.
pub fn disassemble(
    ptxas: &Path,
    nvdisasm: &Path,
    target: Target,
    module: &str,
) -> Result<String, Error> {
    let folder = tempfile::tempdir()?;
    let cubin = folder.path().join("module.cubin");
    write_cubin(ptxas, &["--gpu-name", target.name], module, &cubin)?;
    run(Command::new(nvdisasm).arg("--print-code").arg(cubin))
}

/// Assembles a module into the file `cubin`, and returns what `ptxas` reported.
fn write_cubin(
    ptxas: &Path,
    options: &[&str],
    module: &str,
    cubin: &Path,
) -> Result<String, Error> {
    let source = cubin.with_extension("ptx");
    std::fs::write(&source, module)?;
    run(Command::new(ptxas).args(options).arg("--output-file").arg(cubin).arg(source))
}

fn parse(report: &str) -> Result<Resources, Error> {
    let number_before = |what: &str| {
        let number = report.split_once(what).and_then(|(head, _)| head.split_whitespace().last());
        let missing = || Error::Ptx(format!("ptxas did not report {what}: {report}"));
        number.and_then(|number| number.parse().ok()).ok_or_else(missing)
    };
    Ok(Resources {
        registers: number_before("registers, used")?,
        stack_bytes: number_before("bytes stack frame")?,
        spill_bytes: number_before("bytes spill stores")?,
        serialized: ["instructions are serialized", "wait is injected"]
            .iter()
            .any(|it| report.contains(it)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_registers_stack_and_spills() {
        let report = "    16 bytes stack frame, 12 bytes spill stores, 8 bytes spill loads\n\
            ptxas info    : Used 64 registers, used 1 barriers";
        let expected =
            Resources { registers: 64, stack_bytes: 16, spill_bytes: 12, serialized: false };
        assert_eq!(parse(report).unwrap(), expected);
        assert!(parse("").is_err());
    }
}
