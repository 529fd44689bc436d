//! Tests of where the command writes, where it refuses to write, and how it ends when interrupted.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use safetensors::Dtype::{BF16, U32};
use warpweld::bf16;
use warpweld_reference::fused;

use super::operands::{addends, values};
use super::plan::write_plan;
use super::tensors::Tensors;
use super::{Files, fails, once};
use crate::harness::process::{self, Ended};
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("command/outputs/inputs_are_kept", inputs_are_kept).only(once),
        Test::alone("command/outputs/standard_output", standard_output).only(once),
        Test::alone("command/outputs/repeatable", repeatable).only(once),
        Test::alone("command/outputs/signals", signals).only(once),
        Test::alone("command/outputs/limits", limits).only(once),
    ]
}

/// Runs a line of `sh` in the files' folder, where `warpweld` is the command on the simulator.
fn shell(files: &Files, line: &str) -> Result<Ended> {
    let script = format!("warpweld() {{ \"$0\" --device sim \"$@\"; }}; {line}");
    let mut command = Command::new("sh");
    command.args(["-c", &script]).arg(process::sibling("warpweld")?);
    process::run(command.current_dir(files.folder.path()))
}

fn repeatable(machine: Machine) -> Result<()> {
    let run = "warpweld run quantize --format nvfp4 in.safetensors -o";
    let line = format!("{run} a && {run} b && {run} /dev/stdout > c && cmp a b && cmp a c");
    shell(&Files::new(machine, &addends())?, &line)?.success().map(drop)
}

fn inputs_are_kept(machine: Machine) -> Result<()> {
    let files = Files::new(machine, &Tensors::default().with("x", U32, &[2, 1], &[1u32, 2]))?;
    let at = |name| files.folder.path().join(name);
    let plan = write_plan(files.folder.path(), true)?;
    symlink(files.input(), at("soft"))?;
    symlink("new", at("dangling"))?;
    fs::hard_link(files.input(), at("hard"))?;
    fs::write(at("locked"), "earlier")?;
    fs::set_permissions(at("locked"), Permissions::from_mode(0o444))?;
    let contents = || [files.input(), plan.clone(), at("locked")].map(|path| fs::read(path).ok());
    let before = contents();
    for (flags, cause) in [
        ("-o in.safetensors", "is the input"),
        ("-o \"$PWD/./in.safetensors\"", "is the input"),
        ("-o soft", "is the input"),
        ("-o hard", "is the input"),
        ("-o /dev/stdout >> in.safetensors", "is the input"),
        ("-o true.json", "is the input"),
        ("-o new --trace soft", "is the input"),
        ("-o new --trace true.json", "is the input"),
        ("-o new --trace dangling", "same file"),
        ("-o locked", "read-only"),
        ("-o new --trace locked", "read-only"),
    ] {
        let ended = shell(&files, &format!("warpweld plan run true.json in.safetensors {flags}"))?;
        fails(ended, 1, &[cause]).context(flags)?;
        ensure!(contents() == before && !at("new").exists(), "`{flags}` wrote something");
    }
    for operation in ["all-reduce", "quantize --format mxfp8", "dequantize", "ssd"] {
        fails(
            shell(&files, &format!("warpweld run {operation} soft -o hard"))?,
            1,
            &["is the input"],
        )?;
    }
    shell(&files, "warpweld plan run true.json soft -o dangling")?.success()?;
    ensure!(Tensors::read(&at("new"))?.values::<u32>("y")? == [3, 3], "the link was not followed");
    Ok(())
}

fn standard_output(machine: Machine) -> Result<()> {
    let files = Files::new(machine, &addends().noted("note", "to be listed"))?;
    let sum = fused::sum(values(0, 384).chunks(192)).repeat(2);
    for line in [
        "warpweld run all-reduce in.safetensors -o /dev/stdout > out.safetensors",
        "cat in.safetensors | warpweld run all-reduce /dev/stdin -o /dev/stdout | cat > out.safetensors",
        "warpweld run all-reduce in.safetensors -o /dev/fd/3 3>&1 > /dev/null | cat > out.safetensors",
    ] {
        shell(&files, line)?.success()?;
        ensure!(Tensors::read(&files.output()).context(line)?.values::<bf16>("y")? == sum, line);
    }
    Ok(())
}

/// Sends each signal as soon as the temporary file is there.
fn signals(machine: Machine) -> Result<()> {
    // Rows past the row count cost the simulator nothing, and still make a large output.
    let shape = [1, 64, 1 << 17];
    let input = Tensors::default().with("x", BF16, &shape, &vec![0u16; shape.iter().product()]);
    let files = Files::new(machine, &input.with("row_counts", U32, &[1], &[0u32]))?;
    let count = || files.folder.path().read_dir().map(Iterator::count);
    for signal in [Signal::TERM, Signal::INT] {
        let mut was_stopped = false;
        // On a busy machine the file can be finished before this thread sees it.
        for _ in 0..10 {
            fs::write(files.output(), "earlier")?;
            let mut command = files.command("quantize --format mxfp8")?;
            let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
            while child.try_wait()?.is_none() {
                if count()? > 2 {
                    kill_process(Pid::from_child(&child), signal)?;
                    break;
                }
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
            let status = child.wait()?;
            ensure!(count()? == 2, "a file was left behind after {status}");
            was_stopped = fs::read(files.output())? == b"earlier";
            if was_stopped {
                ensure!(status.signal() == Some(signal.as_raw()), "it ended with {status}");
                break;
            }
        }
        ensure!(was_stopped, "no signal arrived during the write");
    }
    Ok(())
}

fn limits(machine: Machine) -> Result<()> {
    let files = Files::new(machine, &addends())?;
    let [sum, quantize] = ["all-reduce", "quantize --format fp8-token"]
        .map(|words| format!("warpweld run {words} in.safetensors -o out.safetensors"));
    fails(shell(&files, &format!("ulimit -f 1; {quantize} > /dev/null"))?, 1, &["cannot write"])?;
    // The file is sparse, so its 300 MB take no disk space.
    let header = r#"{"x":{"dtype":"F32","shape":[2,37500,1000],"data_offsets":[0,300000000]}}"#;
    fs::write(files.input(), [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())?;
    let input = fs::File::options().append(true).open(files.input())?;
    input.set_len(input.metadata()?.len() + 300_000_000)?;
    for run in [sum, quantize] {
        fails(shell(&files, &format!("ulimit -v 524288; {run}"))?, 1, &["memory"])?;
    }
    ensure!(files.folder.path().read_dir()?.count() == 1, "a file was left behind");
    Ok(())
}
