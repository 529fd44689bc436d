//! The project's own commands. Each chooses its features by what the machine has.

mod bundle;
mod cargo;
mod machine;
mod peers;
mod ptx;
mod tools;

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use clap::Parser;

use cargo::{Features, run};
use machine::Driver;

#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Runs the fused all-reduce on the GPU, or else on the simulator, and checks it.
    Demo,
    /// Runs every test that this machine allows, and names the others.
    Test {
        /// Runs only the device suite, with these: filters, `--skip PART`, `--seed N`.
        #[arg(allow_hyphen_values = true)]
        suite_arguments: Vec<String>,
    },
    /// Times warpweld beside its peers on this machine's GPU.
    Bench {
        /// Also writes the rows to this file.
        #[arg(long)]
        json: Option<PathBuf>,
        /// Runs only the rows whose family and case contain this.
        filter: Option<String>,
        #[command(flatten)]
        peers: peers::Options,
    },
    /// Writes `bundle/`: tests and benchmarks for a GPU host that has no Rust.
    Bundle(bundle::Options),
    /// Compiles the kernels to the PTX that the library embeds.
    Ptx {
        /// Writes nothing, and fails if the PTX is stale, is rejected, or spills.
        #[arg(long)]
        check: bool,
    },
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
        Task::Demo => demo(),
        Task::Test { suite_arguments } => test(&suite_arguments),
        Task::Bench { json, filter, peers } => bench(json, filter, &peers),
        Task::Bundle(options) => bundle::write(&options),
        Task::Ptx { check } => ptx::run(check),
        Task::Lint => lint(),
        Task::Tools { peers } => tools::install(peers),
    }
}

fn demo() -> Result<()> {
    let driver = Driver::find().filter(|driver| !driver.is_stub);
    let mut cargo = Features { driver, mpi: false }.cargo("run", &["warpweld"])?;
    run(cargo.args(["--quiet", "--profile=quick", "--example", "demo"]))
}

fn test(suite_arguments: &[String]) -> Result<()> {
    let features = Features::detect();
    run(features.on_workspace("build")?.arg("--all-targets"))?;
    let mut units = features.on_workspace("test")?;
    let units = if suite_arguments.is_empty() { run(units.arg("--no-fail-fast")) } else { Ok(()) };
    let suite = || -> Result<Command> {
        let mut suite = features.command(machine::target().join("debug/warpweld-suite"))?;
        suite.env("WARPWELD_CUDA_INCLUDE", tools::cuda_include());
        Ok(suite)
    };
    if !suite_arguments.is_empty() {
        return run(suite()?.args(suite_arguments));
    }
    // A simulator uses one core, so two halves of the suite run side by side.
    let (mut first, mut second) = (suite()?, suite()?);
    let (first, second) = std::thread::scope(|scope| {
        let second =
            scope.spawn(|| second.args(["--skip", "sim/"]).stderr(Stdio::inherit()).output());
        (run(first.arg("sim/")), second.join())
    });
    let second = second.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    print!("\n{}", String::from_utf8_lossy(&second.stdout));
    ensure!(second.status.success(), "the second half of the suite failed");
    units.and(first)
}

fn bench(json: Option<PathBuf>, filter: Option<String>, peers: &peers::Options) -> Result<()> {
    let driver = Driver::find().filter(|driver| !driver.is_stub);
    ensure!(driver.is_some(), "there is no CUDA driver; take `cargo xtask bundle` to a GPU host");
    let mut cargo = Features { driver, mpi: false }.cargo("run", &["warpweld-bench"])?;
    cargo.args(["--release", "--", "--commit", &commit()]).args(filter);
    if let Some(json) = json {
        cargo.arg("--json").arg(std::path::absolute(json)?);
    }
    peers::build(peers);
    run(cargo.arg("--peers").arg(peers.folder()))
}

fn lint() -> Result<()> {
    let (all, none) = (Features::require(true)?, Features { driver: None, mpi: false });
    run(none.cargo("fmt", &[])?.args(["--all", "--check"]))?;
    for features in [&all, &none] {
        run(features.on_workspace("clippy")?.args(["--all-targets", "--", "-D", "warnings"]))?;
    }
    run(none.cargo("clippy", &["xtask"])?.args(["--", "-D", "warnings"]))?;
    ptx::lint()?;
    for words in ["ruff format --check", "ruff check", "mypy --strict --ignore-missing-imports"] {
        let (program, arguments) = words.split_once(' ').unwrap_or_default();
        let mut command = Command::new(tools::python_linter(program)?);
        run(command.current_dir(machine::workspace()).args(arguments.split(' ')).arg("xtask"))?;
    }
    run(&mut none.cargo("check", &["warpweld", "warpweld-cli"])?)?;
    run(all.on_workspace("doc")?.arg("--no-deps").env("RUSTDOCFLAGS", "-D warnings"))
}

/// The commit that the working tree is at, marked if it has changes.
fn commit() -> String {
    let mut git = Command::new("git");
    git.current_dir(machine::workspace()).args(["describe", "--always", "--dirty", "--exclude=*"]);
    machine::printed(&mut git).unwrap_or("unknown".into())
}
