//! The traits by which an engine lends its own channel between ranks.

/// Any error of a [`Bootstrap`] or a [`Messenger`].
pub type BootstrapError = Box<dyn std::error::Error + Send + Sync>;

/// An out-of-band all-gather of a few bytes, by which ranks exchange their settings and memory handles.
///
/// An engine can implement it on whatever connects its ranks already, such as a Gloo process group.
/// Only the calls that are given a bootstrap use it, and none of them keeps it.
pub trait Bootstrap {
    /// This rank's index, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Waits for every rank's bytes, and returns them joined in rank order. All ranks pass the same
    /// number of bytes.
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>, BootstrapError>;

    /// Opens a new point-to-point channel between all ranks, which call this together. Only a
    /// [plan](crate::plan) whose ranks cannot all map each other's memory needs one.
    fn messenger(&self) -> Result<Box<dyn Messenger>, BootstrapError> {
        Err("it has no messenger, which ranks that share no memory need; implement `Bootstrap::messenger`".into())
    }
}

/// Carries messages of up to about a MiB between ranks, for the library's proxy thread.
///
/// Messages from one rank to another arrive in order. Neither method waits for another rank.
pub trait Messenger: Send {
    /// Starts sending a message to `rank`.
    fn send(&mut self, rank: usize, message: Vec<u8>) -> Result<(), BootstrapError>;

    /// Returns the next message and its sender, if one has arrived. The proxy polls this method, so
    /// an implementation can drive its sends from here.
    fn receive(&mut self) -> Result<Option<(usize, Vec<u8>)>, BootstrapError>;
}
