//! The `warpweld` command. `docs/cli.md` is its manual.

mod all_reduce;
mod bench;
mod devices;
mod info;
mod plan;
mod quantize;
mod ranks;
mod route;
mod ssd;
mod tensors;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs and times warpweld's operations, on a GPU or on the CPU simulator.
#[derive(Parser)]
#[command(name = "warpweld", version)]
struct Arguments {
    #[command(flatten)]
    devices: devices::Choice,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Describes the devices and the driver, and says why anything is off.
    Info {
        /// Prints JSON.
        #[arg(long)]
        json: bool,
    },
    /// Runs an operation on the tensors in a safetensors file.
    #[command(subcommand)]
    Run(Operation),
    /// Checks or runs an MSCCL++ execution plan.
    #[command(subcommand)]
    Plan(plan::Action),
    /// Times an operation over a range of sizes, as nccl-tests does.
    Bench(bench::Arguments),
}

#[derive(Subcommand)]
enum Operation {
    /// Sums `x` over its first axis, which is the ranks. With `gamma`, also adds `residual` and
    /// applies RMSNorm.
    AllReduce(all_reduce::Arguments),
    /// Quantizes `x` to INT8, FP8 or FP4.
    Quantize(quantize::encode::Arguments),
    /// Decodes what `quantize` wrote.
    Dequantize(quantize::decode::Arguments),
    /// Runs the Mamba-2 scan, its last stage, its decode step, or its convolution and norm.
    Ssd(ssd::Arguments),
}

fn main() -> ExitCode {
    let Arguments { devices, command } = Arguments::parse();
    devices::widen_connections();
    let outcome = match command {
        Command::Info { json } => info::run(&devices, json),
        Command::Run(Operation::AllReduce(arguments)) => all_reduce::run(&devices, &arguments),
        Command::Run(Operation::Quantize(arguments)) => quantize::encode::run(&devices, &arguments),
        Command::Run(Operation::Dequantize(arguments)) => {
            quantize::decode::run(&devices, &arguments)
        }
        Command::Run(Operation::Ssd(arguments)) => ssd::run(&devices, &arguments),
        Command::Plan(action) => plan::run(&devices, &action),
        Command::Bench(arguments) => bench::run(&devices, &arguments),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // One write, so that the messages of several ranks do not interleave.
    let _ = std::io::stderr().write_all(format!("error: {error:#}\n").as_bytes());
    ExitCode::FAILURE
}

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone.
fn say(line: impl std::fmt::Display) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{line}")?)
}
