//! Tests of the `warpweld` command, as a script would use it.

mod all_reduce;
mod forms;
mod general;
mod operands;
mod outputs;
mod plan;
mod quantize;
mod ssd;
pub mod tensors;
mod vectors;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::harness::process::{self, Ended};
use crate::harness::{Machine, Test, mentions, mpi};
use tensors::Tensors;

pub fn tests() -> Vec<Test> {
    [
        general::tests(),
        all_reduce::tests(),
        forms::tests(),
        operands::tests(),
        outputs::tests(),
        plan::tests(),
        quantize::tests(),
        ssd::tests(),
        vectors::tests(),
    ]
    .concat()
}

/// For tests of the command's own work, which is the same on every device.
fn once(machine: Machine) -> bool {
    machine.simulated && !machine.forced_sm80
}

/// The command with these words, and no choice of device.
fn bare(words: &str) -> Result<Command> {
    let mut command = Command::new(process::sibling("warpweld")?);
    command.args(words.split_whitespace());
    Ok(command)
}

fn warpweld(machine: Machine, words: &str) -> Result<Command> {
    bare(&format!("{words} --device {} --seed {}", machine.kind(), machine.seed))
}

/// Checks an exit status and what goes with it on standard error.
fn fails(ended: Ended, status: i32, words: &[&str]) -> Result<()> {
    let Ended { code, stderr, .. } = ended;
    ensure!(code == Some(status), "ended with {code:?}, not {status}: {stderr}");
    mentions(&stderr, words)
}

/// An input file and an output file for `warpweld run` or `warpweld plan run`.
struct Files {
    machine: Machine,
    folder: TempDir,
    plan: Option<PathBuf>,
}

impl Files {
    fn new(machine: Machine, input: &Tensors) -> Result<Self> {
        let files = Self { machine, folder: tempfile::tempdir()?, plan: None };
        input.write(&files.input()).map(|()| files)
    }

    fn input(&self) -> PathBuf {
        self.folder.path().join("in.safetensors")
    }

    fn output(&self) -> PathBuf {
        self.folder.path().join("out.safetensors")
    }

    /// With a plan, the words are only flags.
    fn command(&self, words: &str) -> Result<Command> {
        let verb = if self.plan.is_some() { "plan run" } else { "run" };
        let mut command = warpweld(self.machine, &format!("{verb} {words}"))?;
        command.args(&self.plan);
        command.arg(self.input()).arg("-o").arg(self.output());
        Ok(command)
    }

    /// Runs it in one process, or under mpirun in several.
    fn run(&self, words: &str, processes: Option<usize>) -> Result<Tensors> {
        let command = self.command(words)?;
        let mut command = match processes {
            Some(processes) => mpi::mpirun(processes, &command)?,
            None => command,
        };
        let said = process::run(&mut command)?.success()?;
        ensure!(said.contains("simulator") == self.machine.simulated, "it said: {said}");
        let output = Tensors::read(&self.output())?;
        std::fs::remove_file(self.output())?;
        Ok(output)
    }

    /// Checks that it is refused, and leaves an earlier output and the folder as they were.
    fn refuses(&self, words: &str, cause: &[&str]) -> Result<()> {
        std::fs::write(self.output(), "earlier")?;
        fails(process::run(&mut self.command(words)?)?, 1, cause)?;
        ensure!(std::fs::read(self.output())? == b"earlier", "the output was touched");
        ensure!(self.folder.path().read_dir()?.count() == 2, "a file was left behind");
        Ok(())
    }
}
