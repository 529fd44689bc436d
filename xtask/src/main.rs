//! The project's own commands. Each chooses its cargo features by what the machine has.

mod bench;
mod bundle;
mod cargo;
mod checkout;
mod examples;
mod installs;
mod lint;
mod machine;
mod packages;
mod process;
mod ptx;
mod python;
mod test;
mod tools;
mod vllm;

use anyhow::Result;
use clap::Parser;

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
        /// Runs only the device suite, with these arguments: filters, `--skip PART`, `--seed N`.
        #[arg(allow_hyphen_values = true)]
        suite_arguments: Vec<String>,
    },
    /// Builds and installs the Python package's wheel, and runs only its tests.
    Pytest {
        /// Arguments for pytest, such as `-k norm`.
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Runs vLLM's own kernel tests on the wheel: on the GPU, or else on the simulator.
    Vllm {
        /// Arguments for pytest, such as `-n 8` or `-k conv1d`.
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Tests warpweld-candle, and the example that runs SmolLM2 on it, which downloads the model.
    Model,
    /// Times warpweld beside other libraries on this machine's GPU.
    Bench(bench::Options),
    /// Writes `bundle/`: tests and benchmarks for a GPU host that has no Rust.
    Bundle(bundle::Options),
    /// Installs the library and the command from their packages and from a git URL, and runs both.
    Installs,
    /// Compiles the kernels to PTX in target/ptx, and checks their registers and spills.
    Ptx(ptx::Options),
    /// Runs rustfmt, cargo-deny, ruff, mypy, clippy for the host and the GPU, and rustdoc.
    Lint,
    /// Installs, with micromamba, what `ptx`, `lint` and the tests need, PyTorch included.
    Tools {
        /// Also installs nvcc, which builds the libraries that the benchmark compares with.
        #[arg(long)]
        peers: bool,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo { example } => examples::demo(&example),
        Task::Test { suite_arguments } => test::all(&suite_arguments),
        Task::Pytest { arguments } => python::test(&arguments),
        Task::Vllm { arguments } => vllm::test(&arguments),
        Task::Model => examples::test_model(),
        Task::Bench(options) => bench::run(&options),
        Task::Bundle(options) => bundle::write(&options),
        Task::Installs => installs::check(),
        Task::Ptx(options) => ptx::run(&options),
        Task::Lint => lint::all(),
        Task::Tools { peers } => tools::install(peers),
    }
}
