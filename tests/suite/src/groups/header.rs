//! Checks the library's declarations of the driver against NVIDIA's `cuda.h`.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use warpweld::internals::driver_assertions;

use crate::harness::{Machine, Missing, Test, process};

/// The variable that names the folder of `cuda.h`. `cargo xtask test` sets it.
const FOLDER_VARIABLE: &str = "WARPWELD_CUDA_INCLUDE";

pub fn tests() -> Vec<Test> {
    let once = |machine: Machine| machine.simulated && !machine.forced_sm80;
    vec![Test::alone("driver_declarations", driver_declarations).only(once)]
}

fn driver_declarations(_: Machine) -> Result<()> {
    let source = driver_assertions().ok_or(Missing::CudaBuild)?;
    let folder = std::env::var_os(FOLDER_VARIABLE).map(PathBuf::from);
    let folder = folder.filter(|it| it.join("cuda.h").exists()).ok_or(Missing::CudaHeader)?;
    let compile = |source: &str| {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, source)?;
        let mut cc = Command::new("cc");
        process::run(cc.args(["-fsyntax-only", "-xc", "-I"]).arg(&folder).arg(file.path()))?
            .success()
    };
    compile(&source)?;
    for (right, wrong) in [
        ("CU_MEM_HANDLE_TYPE_FABRIC == 8", "CU_MEM_HANDLE_TYPE_FABRIC == 4"),
        ("handleTypes) == 16", "handleTypes) == 12"),
        ("(cuMemUnmap), CUresult(CUdeviceptr, size_t)", "(cuMemUnmap), CUresult(CUdeviceptr, int)"),
    ] {
        ensure!(compile(&source.replace(right, wrong)).is_err(), "`{wrong}` went unnoticed");
    }
    Ok(())
}
