//! Other processes, none of which may hold up the suite for ever.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::{Machine, Missing};

pub const QUEUES_VARIABLE: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
const PATIENCE: Duration = Duration::from_secs(480);

/// A file that was built into the same folder as this program.
pub fn sibling(name: &str) -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    ensure!(path.exists(), "{} is not built; use `cargo xtask test`", path.display());
    Ok(path)
}

/// A copy of this program that plays a role. Its arguments are still to be added.
pub fn child(machine: Machine, role: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--seed", &machine.seed.to_string(), "--child", &machine.to_string(), role]);
    Ok(command)
}

/// Puts the mock driver, in one of its modes, in front of the real one.
pub fn mock_driver<'a>(command: &'a mut Command, mode: &str) -> Result<&'a mut Command> {
    ensure!(cfg!(feature = "cuda"), Missing::CudaBuild);
    Ok(command.env("LD_PRELOAD", sibling("libwarpweld_mock_driver.so")?).env("MOCK_DRIVER", mode))
}

pub struct Running {
    child: Child,
    outputs: [File; 2],
}

pub struct Ended {
    /// `None` after a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn start(command: &mut Command) -> Result<Running> {
    let outputs = [tempfile::tempfile()?, tempfile::tempfile()?];
    command.stdin(Stdio::null()).stdout(outputs[0].try_clone()?).stderr(outputs[1].try_clone()?);
    command.env_remove(QUEUES_VARIABLE);
    let child = command.spawn().with_context(|| format!("cannot start {command:?}"))?;
    Ok(Running { child, outputs })
}

pub fn run(command: &mut Command) -> Result<Ended> {
    start(command)?.wait()
}

impl Running {
    pub fn wait(mut self) -> Result<Ended> {
        let start = Instant::now();
        while self.child.try_wait()?.is_none() {
            if start.elapsed() > PATIENCE {
                // Unlike a kill, this lets mpirun end its ranks.
                kill_process(Pid::from_child(&self.child), Signal::TERM)?;
                break;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        let code = self.child.wait()?.code();
        let [stdout, stderr] = self.outputs.map(|mut file| {
            let mut text = String::new();
            file.rewind().and_then(|()| file.read_to_string(&mut text)).map(|_| text)
        });
        Ok(Ended { code, stdout: stdout?, stderr: stderr? })
    }
}

impl Ended {
    /// What it printed, if it succeeded.
    pub fn success(self) -> Result<String> {
        ensure!(self.code == Some(0), "ended with {:?}: {}{}", self.code, self.stdout, self.stderr);
        Ok(self.stdout)
    }
}
