//! What tests are written against, and what runs them.

pub mod files;
pub mod image;
mod kernels;
mod machine;
mod missing;
pub mod mpi;
pub mod process;
mod rank;
pub mod runner;

pub use kernels::load;
pub use machine::Machine;
pub use missing::{Missing, shared};
pub use rank::Rank;

use anyhow::Result;

#[derive(Clone, Copy)]
pub struct Test {
    name: &'static str,
    body: Body,
    /// Whether it makes sense on a machine.
    applies: fn(Machine) -> bool,
    /// Whether it also runs by multicast and over legacy IPC.
    every_route: bool,
}

#[derive(Clone, Copy)]
enum Body {
    Alone(fn(Machine) -> Result<()>),
    Ranks { run: fn(&Rank) -> Result<()>, worlds: &'static [usize], under_mpi: bool },
}

impl Test {
    /// Runs once on each device, with its own code.
    pub fn alone(name: &'static str, run: fn(Machine) -> Result<()>) -> Self {
        Self {
            name,
            body: Body::Alone(run),
            applies: |machine| !machine.forced_sm80,
            every_route: false,
        }
    }

    /// Runs as each rank of these numbers of threads, and with `sm_80` code for the first number.
    pub fn threads(
        name: &'static str,
        worlds: &'static [usize],
        run: fn(&Rank) -> Result<()>,
    ) -> Self {
        Self {
            name,
            body: Body::Ranks { run, worlds, under_mpi: false },
            applies: |_| true,
            every_route: false,
        }
    }

    /// As [`Self::threads`], and also as each rank of the [`mpi::worlds`].
    pub fn ranks(
        name: &'static str,
        worlds: &'static [usize],
        run: fn(&Rank) -> Result<()>,
    ) -> Self {
        Self {
            name,
            body: Body::Ranks { run, worlds, under_mpi: true },
            applies: |_| true,
            every_route: false,
        }
    }

    /// Runs once on each device, and again with `sm_80` code.
    pub fn on_each_target(name: &'static str, run: fn(Machine) -> Result<()>) -> Self {
        Self::alone(name, run).only(|_| true)
    }

    pub fn only(self, applies: fn(Machine) -> bool) -> Self {
        Self { applies, ..self }
    }

    pub fn on_every_route(self) -> Self {
        Self { every_route: true, ..self }
    }

    fn runs_on(&self, machine: Machine) -> bool {
        (self.applies)(machine) && (self.every_route || !(machine.multicast || machine.legacy_ipc))
    }
}

/// Succeeds if `outcome` is an error whose message has all of `words`.
pub fn refused<T>(outcome: Result<T, impl std::fmt::Display>, words: &[&str]) -> Result<()> {
    let Err(error) = outcome else { anyhow::bail!("no error, where one should say {words:?}") };
    mentions(&error.to_string(), words)
}

pub fn mentions(text: &str, words: &[&str]) -> Result<()> {
    anyhow::ensure!(words.iter().all(|word| text.contains(word)), "{words:?} is not in: {text}");
    Ok(())
}
