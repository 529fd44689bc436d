//! Runs `cargo package` on the published crates, and unpacks the result outside the checkout.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::cargo::Features;
use crate::checkout::{target, workspace};
use crate::process::run;

/// The largest package that crates.io takes.
const MAX_BYTES: u64 = 10_000_000;
/// The first is published as a wheel. The second belongs to the workspace that `cargo xtask model` builds.
const ELSEWHERE: [&str; 2] = ["warpweld-python", "warpweld-candle"];
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Packages(TempDir);

impl Packages {
    pub fn unpack() -> Result<Self> {
        let mut names = Vec::new();
        for folder in fs::read_dir(workspace().join("crates"))? {
            names.push(folder?.file_name().to_string_lossy().into_owned());
        }
        names.retain(|name| !ELSEWHERE.contains(&name.as_str()));
        let names = Vec::from_iter(names.iter().map(String::as_str));
        // The caller builds the packages, so cargo need not.
        run(Features::NONE.cargo("package", &names)?.args(["-q", "--no-verify", "--allow-dirty"]))?;

        let packages = Self(tempfile::tempdir()?);
        let mut config = String::from("[patch.crates-io]\n");
        for name in names {
            let file = target().join(format!("package/{name}-{VERSION}.crate"));
            let bytes = fs::metadata(&file)?.len();
            println!("{name:20}{bytes:9} bytes");
            ensure!(bytes < MAX_BYTES, "a package must stay under {MAX_BYTES} bytes");
            run(Command::new("tar").current_dir(packages.home()).arg("-xzf").arg(file))?;
            writeln!(config, "{name}.path = {:?}", packages.folder(name))?;
        }
        fs::create_dir(packages.home().join(".cargo"))?;
        fs::write(packages.home().join(".cargo/config.toml"), config)?;
        Ok(packages)
    }

    /// Below this folder, cargo takes these packages in place of the registry's.
    pub fn home(&self) -> &Path {
        self.0.path()
    }

    pub fn folder(&self, name: &str) -> PathBuf {
        self.home().join(format!("{name}-{VERSION}"))
    }
}
