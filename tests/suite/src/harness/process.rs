//! Runs child processes, each with a timeout, so that none can hang the suite.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use super::machine::Machine;
use super::missing::Missing;

pub const QUEUES_VARIABLE: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
const TIMEOUT: Duration = Duration::from_secs(480);

/// Returns the path of a file that was built into the same folder as this program.
pub fn sibling(name: &str) -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name(name);
    ensure!(path.exists(), "{} is not built; use `cargo xtask test`", path.display());
    Ok(path)
}

/// Returns a command that starts this program as a child. `role` selects the function that `main` runs
/// in it, and the caller adds that function's arguments.
pub fn child(machine: Machine, role: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--seed", &machine.seed.to_string(), "--child", &machine.to_string(), role]);
    Ok(command)
}

/// Preloads the mock driver, in one of its modes, in front of the real one.
pub fn mock_driver<'a>(command: &'a mut Command, mode: &str) -> Result<&'a mut Command> {
    ensure!(cfg!(feature = "cuda"), Missing::CudaBuild);
    Ok(command.env("LD_PRELOAD", sibling("libwarpweld_mock_driver.so")?).env("MOCK_DRIVER", mode))
}

pub struct Running {
    child: Child,
    outputs: [File; 2],
}

pub struct Ended {
    /// The exit code, or `None` if a signal ended the process.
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
            if start.elapsed() > TIMEOUT {
                // Unlike SIGKILL, this lets mpirun end its ranks.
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
    /// Returns the standard output, or fails if the process did.
    pub fn success(self) -> Result<String> {
        ensure!(self.code == Some(0), "ended with {:?}: {}{}", self.code, self.stdout, self.stderr);
        Ok(self.stdout)
    }
}
