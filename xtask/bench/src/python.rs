//! Finding PyTorch.

use std::process::Command;

/// Its version, or `None` after saying that the `peer` is left out.
pub fn torch_version(peer: &str) -> Option<String> {
    let probe =
        "from importlib.metadata import version; version('triton'); print(version('torch'))";
    let done = Command::new("python3").args(["-c", probe]).output();
    let version = done.ok().filter(|done| done.status.success());
    if version.is_none() {
        println!("{peer} is left out: python3 lacks it; run `pip install torch`");
    }
    version.map(|done| String::from_utf8_lossy(&done.stdout).trim().into())
}
