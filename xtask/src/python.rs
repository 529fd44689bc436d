//! Builds the Python package's wheel, installs it outside the checkout, and tests it there.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::bench::peers;
use crate::checkout::{shared, target, workspace};
use crate::process::{folders_in, run, stdout_of};
use crate::ptx::PtxChoice;
use crate::tools;

/// With this feature, the workspace's build and the wheel's share one build of the kernels.
pub const SHARED_BUILD: &str = "warpweld-python/shared-build";

/// An interpreter that has PyTorch.
pub struct Python(PathBuf);

impl Python {
    /// Takes `python3` if it has PyTorch and `modules`, because its PyTorch may be one for GPUs, and
    /// otherwise the interpreter of `cargo xtask tools`. `WARPWELD_PYTHON` replaces both.
    pub fn with(modules: &[&str]) -> Result<Self> {
        let probe = "import sys, importlib.util as u; assert all(map(u.find_spec, sys.argv[1:])); \
                     print(sys.executable)";
        let find =
            |python| stdout_of(Command::new(python).args(["-c", probe, "torch"]).args(modules));
        let found = match env::var_os("WARPWELD_PYTHON") {
            Some(chosen) => find(PathBuf::from(chosen)),
            None => ["python3".into(), tools::python()].into_iter().find_map(find),
        };
        found.map(|path| Self(path.into())).with_context(|| {
            let modules = [&["torch"], modules].concat().join(", ");
            format!("no Python has {modules}; install them for `python3`, or {}", tools::INSTALL)
        })
    }

    pub fn for_tests() -> Result<Self> {
        Self::with(&["maturin", "pip", "pytest"])
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns a command for the interpreter, whose `PATH` has the programs that were installed with it.
    fn command(&self) -> Result<Command> {
        let mut python = Command::new(&self.0);
        let path = self.0.parent().map(PathBuf::from).into_iter().chain(folders_in("PATH"));
        python.env("PATH", env::join_paths(path)?).env("PYTHONDONTWRITEBYTECODE", "1");
        Ok(python)
    }

    /// Builds the wheel in a profile of cargo's, and installs it in a temporary folder.
    pub fn install_wheel(self, profile: &str) -> Result<Installed> {
        let installed = Installed { python: self, home: tempfile::tempdir()? };
        let wheels = installed.home.path().join("wheels");
        let mut maturin = installed.python.command()?;
        maturin.current_dir(workspace()).env("CARGO_TARGET_DIR", target());
        // The audit fails if the wheel links a library that not every Linux has, such as libcuda.
        maturin.args("-m maturin build --auditwheel check --compression-method stored".split(' '));
        maturin.args(["--features", "driver,shared-build", "--profile", profile, "--out"]);
        PtxChoice::detect().apply(&mut maturin);
        run(maturin.arg(&wheels))?;

        let wheel = fs::read_dir(wheels)?.next().context("maturin has made no wheel")??.path();
        let mut pip = installed.python.command()?;
        pip.args("-m pip install --quiet --no-deps --no-index --target".split(' '));
        run(pip.arg(installed.site()).arg(wheel).env("PIP_ROOT_USER_ACTION", "ignore"))?;
        Ok(installed)
    }
}

/// The wheel, installed where nothing of the checkout can be imported in its place.
pub struct Installed {
    python: Python,
    home: TempDir,
}

impl Installed {
    fn site(&self) -> PathBuf {
        self.home.path().join("site")
    }

    /// Returns a command for the interpreter, which imports the wheel, and then from `folders`.
    pub fn command(&self, folders: &[PathBuf]) -> Result<Command> {
        let mut python = self.python.command()?;
        let paths = [&[self.site()], folders].concat();
        python.current_dir(self.home.path()).env("PYTHONPATH", env::join_paths(paths)?);
        Ok(python)
    }

    pub fn pytest(&self) -> Result<Command> {
        let mut pytest = self.command(&Vec::from_iter(peers::built_for_python()))?;
        pytest
            .args("-m pytest -q -p no:cacheprovider".split(' '))
            .arg(workspace().join("tests/python"));
        // The simulator and the ranks need the cores more than PyTorch's threads do.
        pytest.env("OMP_NUM_THREADS", "1");
        pytest.env("WARPWELD_PEER_SOURCES", tools::peer_sources());
        if tools::vllm_sources().join("fetched.txt").exists() {
            pytest.env("WARPWELD_VLLM_SOURCES", tools::vllm_sources());
        }
        // The tests run outside the checkout, where a relative path would miss.
        pytest.env("WARPWELD_SHARED", shared());
        Ok(pytest)
    }
}

/// `cargo xtask pytest`.
pub fn test(arguments: &[String]) -> Result<()> {
    run(Python::for_tests()?.install_wheel("dev")?.pytest()?.args(arguments))
}

/// Names the test files, and what they need. In CI that is an error.
pub fn list_as_skipped(why: anyhow::Error) -> Result<()> {
    if env::var_os("WARPWELD_SKIP_ONLY_GPU").is_some() {
        return Err(why);
    }
    let files = fs::read_dir(workspace().join("tests/python"))?.map(|file| Ok(file?.file_name()));
    let mut files = files.collect::<Result<Vec<_>>>()?;
    files.retain(|name| name.as_encoded_bytes().starts_with(b"test_"));
    files.sort();
    files.iter().for_each(|name| println!("skipped: tests/python/{}", name.display()));
    println!("those tests are skipped because {why}");
    Ok(())
}
