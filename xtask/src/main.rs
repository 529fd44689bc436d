//! The project's own commands. Each chooses its features by what the machine has.

mod bundle;
mod cargo;
mod checkout;
mod compare;
mod examples;
mod installs;
mod machine;
mod packages;
mod peers;
mod plots;
mod process;
mod ptx;
mod test;
mod tools;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use clap::Parser;

use cargo::Features;
use checkout::{commit, workspace};
use machine::Driver;
use process::run;

#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Runs a family's example on the GPU, or else on the simulator, and checks its result.
    Demo {
        #[arg(default_value = examples::FAMILIES[0], value_parser = examples::FAMILIES)]
        example: String,
    },
    /// Runs every test that this machine allows, and names the others.
    Test {
        /// Runs only the device suite, with these: filters, `--skip PART`, `--seed N`.
        #[arg(allow_hyphen_values = true)]
        suite_arguments: Vec<String>,
    },
    /// Downloads SmolLM2, and tests the example that splits it over three ranks.
    Model,
    /// Times warpweld beside its peers on this machine's GPU.
    Bench {
        /// Also writes the rows to this file, and a plot of each family beside it.
        #[arg(long)]
        json: Option<PathBuf>,
        /// Times nothing, and draws the plots of the rows in this file.
        #[arg(long, value_name = "JSON", conflicts_with_all = ["json", "filter"])]
        draw: Option<PathBuf>,
        /// Times nothing, and prints each family's change between the runs in these two files.
        #[arg(long, num_args = 2, value_names = ["BEFORE", "AFTER"], conflicts_with_all = ["json", "draw", "filter"])]
        compare: Option<Vec<PathBuf>>,
        /// Runs only the rows whose family and case contain this.
        filter: Option<String>,
        #[command(flatten)]
        peers: peers::Options,
    },
    /// Writes `bundle/`: tests and benchmarks for a GPU host that has no Rust.
    Bundle(bundle::Options),
    /// Installs the library and the command from their packages and from a git URL, and runs both.
    Installs,
    /// Compiles the kernels to PTX in target/ptx, and checks their registers and spills.
    Ptx(ptx::Options),
    /// Runs rustfmt, clippy for the host and the GPU, `cargo check`, `cargo doc`, ruff and mypy.
    Lint,
    /// Installs, with micromamba, what `ptx`, `lint` and the check against `cuda.h` need.
    Tools {
        /// Adds nvcc, which builds the benchmark's peers.
        #[arg(long)]
        peers: bool,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo { example } => examples::demo(&example),
        Task::Test { suite_arguments } => test::all(&suite_arguments),
        Task::Bench { draw: Some(json), .. } => draw(&json),
        Task::Bench { compare: Some(runs), .. } => compare::print(&runs[0], &runs[1]),
        Task::Bench { json, filter, peers, .. } => bench(json, filter, &peers),
        Task::Bundle(options) => bundle::write(&options),
        Task::Model => examples::test_model(),
        Task::Installs => installs::check(),
        Task::Ptx(options) => ptx::run(&options),
        Task::Lint => lint(),
        Task::Tools { peers } => tools::install(peers),
    }
}

fn bench(json: Option<PathBuf>, filter: Option<String>, peers: &peers::Options) -> Result<()> {
    let driver = Driver::real();
    ensure!(driver.is_some(), "there is no CUDA driver; take `cargo xtask bundle` to a GPU host");
    let mut cargo =
        Features { driver, mpi: false }.ready_to_run()?.cargo("run", &["warpweld-bench"])?;
    cargo.args(["--release", "--", "--commit", &commit()]).args(filter);
    if let Some(json) = &json {
        cargo.arg("--json").arg(std::path::absolute(json)?);
    }
    peers::build(peers);
    run(cargo.arg("--peers").arg(peers.folder()))?;
    json.as_deref().map_or(Ok(()), draw)
}

fn draw(json: &Path) -> Result<()> {
    println!("furthest behind their peer or floor:\n  {}", plots::draw(json)?.join("\n  "));
    Ok(())
}

fn lint() -> Result<()> {
    let (all, none) = (Features::require(true)?, Features::NONE);
    run(none.cargo("fmt", &[])?.args(["--all", "--check"]))?;
    run(none.cargo("fmt", &[])?.current_dir(examples::model_folder()).arg("--check"))?;
    for features in [&all, &none] {
        run(features.on_workspace("clippy")?.args(["--all-targets", "--", "-D", "warnings"]))?;
    }
    run(none.cargo("clippy", &["xtask"])?.args([
        "--profile=quick",
        "--all-targets",
        "--",
        "-D",
        "warnings",
    ]))?;
    ptx::lint()?;
    for words in ["ruff format --check", "ruff check", "mypy --strict --ignore-missing-imports"] {
        let (program, arguments) = words.split_once(' ').unwrap_or_default();
        let mut command = Command::new(tools::python_linter(program)?);
        run(command.current_dir(workspace()).args(arguments.split(' ')).arg("xtask"))?;
    }
    run(&mut all.on_workspace("check")?)?;
    run(all.on_workspace("doc")?.arg("--no-deps").env("RUSTDOCFLAGS", "-D warnings"))
}
