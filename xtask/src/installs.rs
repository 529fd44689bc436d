//! `cargo xtask installs`: gets the library and the command as a user would, outside the checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::cargo::Features;
use crate::checkout::workspace;
use crate::packages::Packages;
use crate::process::run;

pub fn check() -> Result<()> {
    let packages = Packages::unpack()?;
    let [library, command] = ["warpweld", "warpweld-cli"].map(|name| packages.folder(name));
    let user = User { home: packages.home().into(), target: packages.home().join("target") };
    user.try_out(&["--path", &library.to_string_lossy()], &["--path", &command.to_string_lossy()])?;
    println!("the library and the command work from their packages");

    let home = tempfile::tempdir()?;
    let url = format!("file://{}", snapshot(home.path())?.display());
    let user = User { home: home.path().into(), ..user };
    user.try_out(&["--git", &url], &["--git", &url, "warpweld-cli"])?;
    println!("the library and the command work from a git URL");
    Ok(())
}

/// A new repository of the working tree, whether or not that is committed.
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
    /// Users share this, so that other people's crates are built once.
    target: PathBuf,
}

impl User {
    /// Takes the arguments of `cargo add` and of `cargo install` that name a source.
    fn try_out(&self, library: &[&str], command: &[&str]) -> Result<()> {
        let project = self.home.join("engine");
        run(self.cargo(&self.home, "new --vcs=none engine")?.arg("--quiet"))?;
        run(self.cargo(&project, "add warpweld")?.args(library))?;
        fs::write(project.join("src/main.rs"), readme_program()?)?;
        run(&mut self.cargo(&project, "run")?)?;

        run(self.cargo(&self.home, "install --debug --root .")?.args(command))?;
        self.run_command()
    }

    /// Stable Rust, with nothing that would give it the standard library's source.
    fn cargo(&self, folder: &Path, words: &str) -> Result<Command> {
        let mut cargo = Features::NONE.command(crate::cargo::program())?;
        cargo.current_dir(folder).args(words.split(' ')).env("CARGO_TERM_QUIET", "true");
        cargo.env_remove("RUSTC_BOOTSTRAP").env_remove("RUST_SRC_PATH");
        cargo.env("CARGO_TARGET_DIR", &self.target);
        Ok(cargo)
    }

    /// Two ranks add 1 and 2 to a residual of 4. A constant row's norm is `gamma`, which is 448 scales.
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
