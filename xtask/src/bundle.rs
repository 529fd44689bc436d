//! `cargo xtask bundle`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::cargo::{Features, run};
use crate::machine::{target, workspace};
use crate::{commit, peers};

const MAX_BYTES: u64 = 25_000_000;
/// Each package, and the file that it builds.
const PROGRAMS: [(&str, &str); 4] = [
    ("warpweld-cli", "warpweld"),
    ("warpweld-suite", "warpweld-suite"),
    ("warpweld-bench", "warpweld-bench"),
    ("warpweld-mock-driver", "libwarpweld_mock_driver.so"),
];
/// The shared vectors that tests on a GPU read.
const VECTORS: [&str; 2] = ["vectors/collectives", "vectors/quant"];

#[derive(clap::Args)]
pub struct Options {
    /// For a host that does not have this machine's MPI library.
    #[arg(long)]
    without_mpi: bool,
    #[command(flatten)]
    peers: peers::Options,
}

pub fn write(options: &Options) -> Result<()> {
    let features = Features::require(!options.without_mpi)?;
    run(features.cargo("build", &PROGRAMS.map(|(package, _)| package))?.arg("--release"))?;

    let mut files: Vec<(PathBuf, PathBuf)> =
        vec![(workspace().join("xtask/run.sh"), "run.sh".into())];
    files.extend(PROGRAMS.map(|(_, name)| (target().join("release").join(name), name.into())));
    for library in peers::build(&options.peers) {
        files.push((library.clone(), library.file_name().unwrap_or_default().into()));
    }
    let shared =
        workspace().join(std::env::var_os("WARPWELD_SHARED").unwrap_or("../shared".into()));
    let mut folders = VECTORS.map(PathBuf::from).to_vec();
    while let Some(folder) = folders.pop() {
        for file in fs::read_dir(shared.join(&folder)).into_iter().flatten() {
            let name = folder.join(file?.file_name());
            match shared.join(&name) {
                from if from.is_dir() => folders.push(name),
                from => files.push((from, Path::new("shared").join(name))),
            }
        }
    }

    let (bundle, mut bytes) = (workspace().join("bundle"), 0);
    for (from, to) in files {
        let to = bundle.join(to);
        fs::create_dir_all(to.parent().unwrap_or(&bundle))?;
        // It may be read-only, as its source is.
        let _ = fs::remove_file(&to);
        bytes += fs::copy(&from, to).with_context(|| format!("cannot copy {}", from.display()))?;
    }
    fs::write(bundle.join("commit"), commit())?;
    ensure!(bytes < MAX_BYTES, "the bundle has {bytes} bytes, but must stay under {MAX_BYTES}");
    println!(
        "{} has {:.1} MB; on a GPU host, run its run.sh",
        bundle.display(),
        bytes as f64 / 1e6
    );
    Ok(())
}
