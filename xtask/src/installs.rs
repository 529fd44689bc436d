//! `cargo xtask installs`: gets the library and the command as a user would, outside the checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use warpweld_ptx::PTX_VARIABLE;

use crate::cargo::Features;
use crate::checkout::workspace;
use crate::packages::Packages;
use crate::process::run;

pub fn check() -> Result<()> {
    let packages = Packages::unpack()?;
    let [library, command] = ["warpweld", "warpweld-cli"].map(|name| packages.folder(name));
    let user = User { home: packages.home().into(), target: packages.home().join("target") };
    // A package can only lack files, which a check finds. The code itself runs below.
    user.start_project(&["--path", &library.to_string_lossy()])?;
    run(&mut user.check_with_cuda()?)?;
    run(&mut user.cargo(&command, "check")?)?;
    user.check_stale_ptx_is_refused(&packages)?;
    println!("the library and the command compile from their packages");

    let home = tempfile::tempdir()?;
    let url = format!("file://{}", snapshot(home.path())?.display());
    let user = User { home: home.path().into(), ..user };
    user.try_out(&url)?;
    println!("the library and the command work from a git URL");
    Ok(())
}

/// Commits the working tree, with its uncommitted changes, to a new repository.
fn snapshot(home: &Path) -> Result<PathBuf> {
    let repository = home.join("warpweld.git");
    run(Command::new("git").args(["init", "--quiet", "--bare"]).arg(&repository))?;
    let commit = "-c user.name=xtask -c user.email= -c commit.gpgsign=false commit -qm snapshot";
    for words in ["add --all", commit] {
        let mut git = Command::new("git");
        git.current_dir(workspace()).arg("--git-dir").arg(&repository).arg("--work-tree=.");
        run(git.args(words.split(' ')))?;
    }
    Ok(repository)
}

struct User {
    home: PathBuf,
    /// Both users share this target folder, so that dependencies are built once.
    target: PathBuf,
}

impl User {
    /// Makes a project of the README's program. `library` tells `cargo add` where to get the library.
    fn start_project(&self, library: &[&str]) -> Result<PathBuf> {
        let project = self.home.join("engine");
        run(self.cargo(&self.home, "new --vcs=none engine")?.arg("--quiet"))?;
        run(self.cargo(&project, "add warpweld")?.args(library))?;
        fs::write(project.join("src/main.rs"), readme_program()?)?;
        Ok(project)
    }

    /// Runs the README's program and the command, both from the repository at `url`.
    fn try_out(&self, url: &str) -> Result<()> {
        run(&mut self.cargo(&self.start_project(&["--git", url])?, "run")?)?;

        let mut install = self.cargo(&self.home, "install --debug --root .")?;
        // The repository's own profile would spend minutes on optimising the kernels.
        install.args(["--config", "profile.dev.package.warpweld-kernels.opt-level=0"]);
        run(install.args(["--git", url, "warpweld-cli"]))?;
        self.run_command()
    }

    /// Returns a command that checks the project with the `cuda` feature, and so with the shipped PTX.
    fn check_with_cuda(&self) -> Result<Command> {
        let mut cargo = Features::require(false)?.command(crate::cargo::program())?;
        cargo.current_dir(self.home.join("engine")).env("CARGO_TARGET_DIR", &self.target);
        cargo.args(["check", "--quiet", "--features=warpweld/cuda"]).env_remove(PTX_VARIABLE);
        Ok(cargo)
    }

    /// Adds a line of code to the unpacked kernels, after which the build must name the remedy.
    fn check_stale_ptx_is_refused(&self, packages: &Packages) -> Result<()> {
        let source = packages.folder("warpweld-kernels").join("src/lib.rs");
        fs::write(&source, fs::read_to_string(&source)? + "const _: () = ();\n")?;
        let output = self.check_with_cuda()?.output()?;
        let message = String::from_utf8_lossy(&output.stderr);
        let is_refused = !output.status.success() && message.contains("the PTX is stale");
        ensure!(is_refused && message.contains("cargo xtask ptx"), "stale PTX gave: {message}");
        Ok(())
    }

    /// Returns a cargo command on stable Rust, with no way to the standard library's source.
    fn cargo(&self, folder: &Path, words: &str) -> Result<Command> {
        let mut cargo = Features::NONE.command(crate::cargo::program())?;
        cargo.current_dir(folder).args(words.split(' ')).env("CARGO_TERM_QUIET", "true");
        cargo.env_remove("RUSTC_BOOTSTRAP").env_remove("RUST_SRC_PATH");
        cargo.env("CARGO_TARGET_DIR", &self.target);
        Ok(cargo)
    }

    /// Two ranks add 1 and 2 to a residual of 4. A constant row normalizes to `gamma`, which is 896, so its
    /// FP8 scale is 896 / 448.
    fn run_command(&self) -> Result<()> {
        let inputs: [(_, &[usize], &[f32]); 3] = [
            ("x", &[2, 1, 2], &[1.0, 1.0, 2.0, 2.0]),
            ("residual", &[1, 2], &[4.0; 2]),
            ("gamma", &[2], &[896.0; 2]),
        ];
        fs::write(self.home.join("in.safetensors"), safetensors(&inputs))?;
        let words =
            "run all-reduce in.safetensors -o out.safetensors --quant fp8-token --device sim";
        let mut warpweld = Command::new(self.home.join("bin/warpweld"));
        run(warpweld.current_dir(&self.home).args(words.split(' ')))?;
        let output = fs::read(self.home.join("out.safetensors"))?;
        for (name, len, expected) in [("residual_out", 4, 7.0), ("scale", 2, 2.0)] {
            let found = floats(&output, name).with_context(|| format!("there is no `{name}`"))?;
            let is_right =
                found.len() == len && found.iter().all(|it| (it - expected).abs() < 1e-5);
            ensure!(is_right, "`{name}` is {found:?}, not {len} times {expected}");
        }
        Ok(())
    }
}

fn readme_program() -> Result<String> {
    let readme = fs::read_to_string(workspace().join("README.md"))?;
    let program = readme.split_once("```rust\n").and_then(|(_, rest)| rest.split_once("```"));
    Ok(program.context("the README has no program")?.0.into())
}

fn safetensors(tensors: &[(&str, &[usize], &[f32])]) -> Vec<u8> {
    let (mut header, mut data) = (json!({}), Vec::new());
    for &(name, shape, values) in tensors {
        let start = data.len();
        data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        header[name] = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

fn floats(file: &[u8], name: &str) -> Option<Vec<f32>> {
    let (length, rest) = file.split_first_chunk()?;
    let (header, data) = rest.split_at_checked(u64::from_le_bytes(*length) as usize)?;
    let header: Value = serde_json::from_slice(header).ok()?;
    let offset = |end: usize| header[name]["data_offsets"][end].as_u64().map(|it| it as usize);
    let (words, _) = data.get(offset(0)?..offset(1)?)?.as_chunks();
    Some(words.iter().copied().map(f32::from_le_bytes).collect())
}
