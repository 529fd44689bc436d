use mpi::traits::{Communicator, CommunicatorCollectives};

use super::{Bootstrap, BootstrapError};

/// The ranks of an MPI communicator.
///
/// ```no_run
/// # use warpweld::{Device, Group, GroupOptions, MpiBootstrap, bf16};
/// let universe = mpi::initialize().unwrap();
/// let world = universe.world();
/// let options = GroupOptions::new::<bf16>(8192, 4096);
/// let group = Group::new(&Device::cuda(0)?, &MpiBootstrap::new(&world), &options)?;
/// # Ok::<(), warpweld::Error>(())
/// ```
pub struct MpiBootstrap<'a, C>(&'a C);

impl<'a, C: Communicator> MpiBootstrap<'a, C> {
    /// Uses any intra-communicator, from the thread that MPI allows.
    pub fn new(communicator: &'a C) -> Self {
        Self(communicator)
    }
}

impl<C: Communicator> Bootstrap for MpiBootstrap<'_, C> {
    fn rank(&self) -> usize {
        self.0.rank() as usize
    }

    fn size(&self) -> usize {
        self.0.size() as usize
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>, BootstrapError> {
        let mut all = vec![0; bytes.len() * self.size()];
        self.0.all_gather_into(bytes, &mut all[..]);
        Ok(all)
    }
}

impl<C> std::fmt::Debug for MpiBootstrap<'_, C> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("MpiBootstrap").finish_non_exhaustive()
    }
}
