//! `cargo xtask bundle`: builds the tests and the benchmark into a folder for a GPU host with no Rust.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::bench::peers;
use crate::cargo::{Features, program};
use crate::checkout::{commit, shared, target, workspace};
use crate::packages::Packages;
use crate::process::run;
use crate::ptx::PtxChoice;

const MAX_BYTES: u64 = 35_000_000;
/// Each package, and the file that it builds.
const PROGRAMS: [(&str, &str); 4] = [
    ("warpweld-cli", "warpweld"),
    ("warpweld-suite", "warpweld-suite"),
    ("warpweld-bench", "warpweld-bench"),
    ("warpweld-mock-driver", "libwarpweld_mock_driver.so"),
];
/// The shared vectors that tests on a GPU read.
const VECTORS: [&str; 4] = ["vectors/collectives", "vectors/quant", "vectors/ssd", "plans"];

#[derive(clap::Args)]
pub struct Options {
    /// Builds without MPI, for a host that does not have this machine's MPI library.
    #[arg(long)]
    without_mpi: bool,
    /// Adds the shared test vectors, which are not in the repository. The size limit leaves them out.
    #[arg(long)]
    vectors: bool,
    /// Builds the `warpweld` command from the crates' packages, as a user would install it.
    #[arg(long)]
    packaged: bool,
    #[command(flatten)]
    peers: peers::Options,
}

pub fn write(options: &Options) -> Result<()> {
    PtxChoice::detect().require()?;
    let features = Features::require(!options.without_mpi)?;
    run(features.cargo("build", &PROGRAMS.map(|(package, _)| package))?.arg("--profile=bundle"))?;

    let bundle = workspace().join("bundle");
    let mut files = vec![workspace().join("xtask/run.sh")];
    files.extend(PROGRAMS.map(|(_, name)| target().join("bundle").join(name)));
    if options.packaged {
        files[1] = install_command(&features)?;
    }
    files.extend(peers::build(&options.peers));
    let bytes = files.iter().map(|from| copy(from, &bundle)).sum::<Result<u64>>()?;
    fs::write(bundle.join("commit"), commit())?;
    ensure!(bytes < MAX_BYTES, "the bundle has {bytes} bytes, but must stay under {MAX_BYTES}");
    if options.vectors {
        for vectors in VECTORS {
            let folder = bundle.join("shared").join(vectors).with_file_name("");
            copy(&shared().join(vectors), &folder)?;
        }
    }
    println!(
        "{} has {:.1} MB; on a GPU host, run its run.sh",
        bundle.display(),
        bytes as f64 / 1e6
    );
    Ok(())
}

/// Builds the command from the packages. A package has no profiles, so this restates the settings
/// that keep the bundle small.
fn install_command(features: &Features) -> Result<PathBuf> {
    let (packages, root) = (Packages::unpack()?, target().join("packaged"));
    let settings = [
        "lto=true",
        "strip=true",
        "codegen-units=1",
        "opt-level='s'",
        "package.warpweld-kernels.opt-level='z'",
    ];
    let mut cargo = features.command(program())?;
    cargo.current_dir(packages.home()).args(["install", "--force", "--root"]).arg(&root);
    cargo.args(settings.map(|setting| format!("--config=profile.release.{setting}")));
    cargo.args(features.names().map(|feature| format!("--features={feature}")));
    run(cargo.env("CARGO_TARGET_DIR", &root).arg("--path").arg(packages.folder("warpweld-cli")))?;
    Ok(root.join("bin/warpweld"))
}

/// Copies a file or a whole folder into `folder`, and counts its bytes.
fn copy(from: &Path, folder: &Path) -> Result<u64> {
    let to = folder.join(from.file_name().unwrap_or_default());
    if from.is_dir() {
        return fs::read_dir(from)?.map(|file| copy(&file?.path(), &to)).sum();
    }
    fs::create_dir_all(folder)?;
    // An earlier copy may be read-only, like its source.
    let _ = fs::remove_file(&to);
    fs::copy(from, to).with_context(|| format!("cannot copy {}", from.display()))
}
