//! How ranks talk while they set up a group.

#[cfg(feature = "mpi")]
mod mpi;
mod threads;

#[cfg(feature = "mpi")]
pub use self::mpi::MpiBootstrap;
pub use threads::ThreadBootstrap;

/// Whatever went wrong in a [`Bootstrap`].
pub type BootstrapError = Box<dyn std::error::Error + Send + Sync>;

/// A way for ranks to exchange a few bytes. Only [`Group::new`](crate::Group::new) and
/// [`Group::symmetric_zeros`](crate::Group::symmetric_zeros) use it.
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
}
