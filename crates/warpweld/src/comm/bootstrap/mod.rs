//! How ranks talk while they set up a group.

#[cfg(feature = "mpi")]
mod mpi;
mod threads;

#[cfg(feature = "mpi")]
pub use self::mpi::MpiBootstrap;
pub use threads::ThreadBootstrap;

/// Whatever went wrong in a [`Bootstrap`].
pub type BootstrapError = Box<dyn std::error::Error + Send + Sync>;

/// A way for ranks to exchange a few bytes. Only the calls that are given it use it, and none keeps it.
///
/// An engine can implement it on whatever connects its ranks already.
pub trait Bootstrap {
    /// This rank, from 0.
    fn rank(&self) -> usize;

    /// How many ranks there are.
    fn size(&self) -> usize;

    /// Waits for every rank's bytes, and returns them joined in rank order. All ranks pass the same
    /// number of bytes.
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>, BootstrapError>;

    /// Opens a new line between all ranks, which call this together. Only a [plan](crate::plan) whose
    /// ranks do not all share memory needs one.
    fn messenger(&self) -> Result<Box<dyn Messenger>, BootstrapError> {
        Err("it has no messenger, which ranks that share no memory need; implement `Bootstrap::messenger`".into())
    }
}

/// Carries messages of up to about a MiB between ranks, for a thread of the library.
///
/// Those from one rank to another arrive in order. Neither method waits for another rank.
pub trait Messenger: Send {
    /// Starts a message on its way.
    fn send(&mut self, rank: usize, message: Vec<u8>) -> Result<(), BootstrapError>;

    /// The next message and its sender, if one has come. It is called often, so sends can make
    /// progress in it.
    fn receive(&mut self) -> Result<Option<(usize, Vec<u8>)>, BootstrapError>;
}
