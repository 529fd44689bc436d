//! Builds the benchmark's peers from their packages on PyPI.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::cargo::run;
use crate::machine::{folders_in, target, workspace};
use crate::tools;

const FLASHINFER: &str = "0.6.8.post1";
/// What FlashInfer's own just-in-time compiler passes.
const FLASHINFER_FLAGS: &str = "-std=c++17 -O3 --expt-relaxed-constexpr -use_fast_math -DNDEBUG \
                                -DFLASHINFER_ENABLE_BF16 -DFLASHINFER_ENABLE_FP8_E4M3";
const SMALL_LIBRARY_FLAGS: &str = "-shared -cudart static -Xlinker --gc-sections,-s \
                                   -Xcompiler -fPIC,-fvisibility=default,-ffunction-sections";

#[derive(clap::Args)]
#[group(id = "peer options")]
pub struct Options {
    /// The architecture that nvcc builds the peers for.
    #[arg(long, default_value = "sm_90a")]
    peer_arch: String,
}

/// The library with FlashInfer's kernels. If it cannot be built, this says why.
pub fn flashinfer(options: &Options) -> Option<PathBuf> {
    build_flashinfer(options).inspect_err(|why| eprintln!("FlashInfer is left out: {why:#}")).ok()
}

fn build_flashinfer(Options { peer_arch }: &Options) -> Result<PathBuf> {
    let folder = target().join(format!("peers/flashinfer-{FLASHINFER}"));
    let source = workspace().join("xtask/bench/flashinfer.cu");
    let library = folder.join(format!("{peer_arch}.so"));
    let changed = fs::metadata(&source)?.modified()?;
    if fs::metadata(&library).and_then(|built| built.modified()).is_ok_and(|built| built > changed)
    {
        return Ok(library);
    }
    let nvcc = tools::nvcc()?;
    fs::create_dir_all(&folder)?;
    let python = |arguments: String| {
        run(Command::new("python3").current_dir(&folder).arg("-m").args(arguments.split(' ')))
    };
    python(format!(
        "pip download -q --no-deps --only-binary=:all: flashinfer-python=={FLASHINFER}"
    ))?;
    python(format!("zipfile -e flashinfer_python-{FLASHINFER}-py3-none-any.whl ."))?;

    let path = nvcc.parent().map(PathBuf::from).into_iter().chain(folders_in("PATH"));
    let includes = ["include", "spdlog/include", "cutlass/include"];
    run(Command::new(&nvcc)
        .env("PATH", env::join_paths(path)?)
        .current_dir(&folder)
        .args(FLASHINFER_FLAGS.split_whitespace().chain(SMALL_LIBRARY_FLAGS.split_whitespace()))
        .args(includes.map(|include| format!("-Iflashinfer/data/{include}")))
        .args([&format!("-arch={peer_arch}"), "-o"])
        .args([&library, &source]))?;
    Ok(library)
}
