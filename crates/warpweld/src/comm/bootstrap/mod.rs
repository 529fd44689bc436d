//! The out-of-band channel over which ranks set up a group, with implementations for threads and MPI.

#[cfg(feature = "mpi")]
mod mpi;
mod threads;
mod traits;

#[cfg(feature = "mpi")]
pub use self::mpi::MpiBootstrap;
pub use threads::ThreadBootstrap;
pub use traits::{Bootstrap, BootstrapError, Messenger};
