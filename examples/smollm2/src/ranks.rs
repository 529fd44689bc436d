//! Runs the ranks, as threads of this process or as the processes of an MPI job.

use std::io::{self, ErrorKind::BrokenPipe};
use std::ops::Range;

use anyhow::{Result, ensure};
#[cfg(feature = "mpi")]
use warpweld::mpi::traits::Communicator;
use warpweld::{Bootstrap, ThreadBootstrap};
use warpweld_candle::{Error, Kernels};

const DEFAULT_THREADS: usize = 3;

/// Whether Open MPI, MPICH or a PMIx launcher such as `srun` started this process.
pub fn under_launcher() -> bool {
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"].iter().any(|v| std::env::var_os(v).is_some())
}

pub enum Ranks {
    Threads(usize),
    /// `MPI_Finalize` waits for every process, so a process that fails just exits, and the launcher
    /// ends the job.
    #[cfg(feature = "mpi")]
    Processes(std::mem::ManuallyDrop<warpweld::mpi::environment::Universe>),
}

impl Ranks {
    pub fn detect(wanted: Option<usize>) -> Result<Self> {
        if !under_launcher() {
            return Ok(Self::Threads(wanted.unwrap_or(DEFAULT_THREADS)));
        }
        let ranks = Self::processes()?;
        let (launched, wanted) = (ranks.count(), wanted.unwrap_or(ranks.count()));
        ensure!(wanted == launched, "--ranks is {wanted}, but {launched} were launched");
        Ok(ranks)
    }

    #[cfg(feature = "mpi")]
    fn processes() -> Result<Self> {
        use anyhow::Context;
        // candle and the simulator have threads, but only this one calls MPI.
        let started = warpweld::mpi::initialize_with_threading(warpweld::mpi::Threading::Funneled);
        let (universe, _) = started.context("MPI was already started")?;
        Ok(Self::Processes(std::mem::ManuallyDrop::new(universe)))
    }

    #[cfg(not(feature = "mpi"))]
    fn processes() -> Result<Self> {
        anyhow::bail!("this runs under an MPI launcher, but was built without `--features mpi`")
    }

    pub fn count(&self) -> usize {
        match self {
            Self::Threads(count) => *count,
            #[cfg(feature = "mpi")]
            Self::Processes(universe) => universe.world().size() as usize,
        }
    }

    /// The ranks in this process.
    pub fn local(&self) -> Range<usize> {
        match self {
            Self::Threads(count) => 0..*count,
            #[cfg(feature = "mpi")]
            Self::Processes(universe) => {
                let rank = universe.world().rank() as usize;
                rank..rank + 1
            }
        }
    }

    /// Runs `body` as each [local](Self::local) rank, with its device. Returns the result of rank 0,
    /// if that rank is in this process.
    pub fn run<T: Send>(
        self,
        devices: &[Kernels],
        body: impl Fn(&Kernels, &dyn Bootstrap) -> Result<T> + Sync,
    ) -> Result<Option<T>> {
        match self {
            Self::Threads(count) => {
                let mut outcomes =
                    ThreadBootstrap::run(count, |rank| body(&devices[rank.rank()], &rank))?;
                outcomes.sort_by_key(|outcome| outcome.as_ref().is_err_and(is_a_consequence));
                Ok(outcomes.into_iter().collect::<Result<Vec<_>>>()?.into_iter().next())
            }
            #[cfg(feature = "mpi")]
            Self::Processes(universe) => {
                let world = universe.world();
                let result = body(&devices[0], &warpweld::MpiBootstrap::new(&world))?;
                let result = (world.rank() == 0).then_some(result);
                drop(std::mem::ManuallyDrop::into_inner(universe));
                Ok(result)
            }
        }
    }
}

/// Waits on the host for all other ranks.
pub fn meet(bootstrap: &dyn Bootstrap) -> Result<()> {
    bootstrap.all_gather(&[0]).map(drop).map_err(|cause| io::Error::new(BrokenPipe, cause).into())
}

/// Whether another rank's failure can cause this error. That rank's own error is the one to show.
fn is_a_consequence(error: &anyhow::Error) -> bool {
    use warpweld::Error::{Bootstrap, Timeout};
    error.downcast_ref().is_some_and(|error: &io::Error| error.kind() == BrokenPipe)
        || matches!(error.downcast_ref(), Some(Error::Warpweld(Bootstrap { .. } | Timeout { .. })))
}
