//! Which rows belong to a rank, and the record of a residual that is sharded by rows.

use std::ops::Range;
use std::sync::Arc;

use crate::comm::Communicator;
use crate::comm::stale::StaleResiduals;
use crate::device::failures::Watched;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::tensor::{Layout, TensorMut};

/// The rows of `rank`, out of `tokens`. The first `tokens % ranks` ranks have one row more.
pub(crate) fn shard_rows(tokens: usize, rank: usize, ranks: usize) -> Range<usize> {
    let start = |rank: usize| rank * (tokens / ranks) + rank.min(tokens % ranks);
    start(rank)..start(rank + 1)
}

/// Records that only this rank's rows of a residual are kept up to date.
///
/// This is the untyped part of a [`ShardedResidual`](crate::ShardedResidual). It does not borrow the
/// tensor, so each call is given the tensor too, and checks that it is the right one.
///
/// End it with a [gather](crate::untyped::GatherResidualArgs), or with [`discard`](Self::discard). If it
/// is dropped while the other ranks' rows are stale, the group's next call and every wait give
/// [`Error::StaleResidual`].
pub struct ResidualShard {
    address: u64,
    shape: [usize; 2],
    strides: [usize; 2],
    dtype: DType,
    /// The rank that the residual was sharded for, and the size of that rank's group.
    rank: usize,
    ranks: usize,
    /// Whether the other ranks' rows are out of date.
    is_stale: bool,
    /// The group's list of residuals that were dropped with stale rows.
    dropped: Arc<Watched<StaleResiduals>>,
}

impl ResidualShard {
    /// If the group lists this tensor as dropped with stale rows, the new shard takes over from there.
    pub(crate) fn of(comm: &Communicator, layout: &Layout<2>, dtype: DType) -> Self {
        let Layout { address, shape, strides, .. } = *layout;
        let is_stale = comm.stale.edit(|dropped| {
            dropped.extract_if(.., |tensor| *tensor == (address, shape)).count() > 0
        });
        let (rank, ranks) = (comm.rank(), comm.size());
        Self {
            address,
            shape,
            strides,
            dtype,
            rank,
            ranks,
            is_stale,
            dropped: Arc::clone(&comm.stale),
        }
    }

    /// This rank's rows, for the caller to read or change. The other ranks' rows then count as stale.
    pub fn own_rows(&mut self) -> Range<usize> {
        self.mark_updated();
        shard_rows(self.shape[0], self.rank, self.ranks)
    }

    /// Ends the sharding without a gather, as after a model's last layer. The caller thereby promises
    /// to overwrite the other ranks' rows before reading them.
    pub fn discard(mut self) {
        self.is_stale = false;
    }

    /// Notes that each rank has changed its own rows. All ranks agree on whether that leaves any stale.
    pub(super) fn mark_updated(&mut self) {
        self.is_stale |= self.ranks > 1 && !self.shape.contains(&0);
    }

    pub(super) fn mark_gathered(&mut self) {
        self.is_stale = false;
    }

    /// Refuses a shard that was made for another rank or another tensor.
    pub(super) fn check(&self, comm: &Communicator, residual: &TensorMut<'_>) -> Result<()> {
        let (address, shape) = (residual.0.address(), residual.0.shape());
        let problem = if (self.rank, self.ranks) != (comm.rank(), comm.size()) {
            let (rank, ranks) = (comm.rank(), comm.size());
            format!(
                "is the shard of rank {} of {}, not of rank {rank} of {ranks}",
                self.rank, self.ranks
            )
        } else if address != self.address || shape != self.shape {
            format!(
                "is {shape:?} at {address:#x}, but `residual_shard` was made for {:?} at {:#x}; pass that tensor",
                self.shape, self.address
            )
        } else if residual.0.dtype() != self.dtype || residual.0.strides() != self.strides {
            format!(
                "is {} with strides {:?}, but `residual_shard` was made for {} with strides {:?}; pass that tensor",
                residual.0.dtype(),
                residual.0.strides(),
                self.dtype,
                self.strides
            )
        } else {
            return Ok(());
        };
        Err(Error::argument("residual", problem))
    }
}

impl Drop for ResidualShard {
    fn drop(&mut self) {
        if self.is_stale {
            self.dropped.edit(|dropped| dropped.push((self.address, self.shape)));
        }
    }
}

impl std::fmt::Debug for ResidualShard {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("ResidualShard")
            .field("shape", &self.shape)
            .field("rank", &self.rank)
            .field("is_stale", &self.is_stale)
            .finish_non_exhaustive()
    }
}
