//! The sharded residual, and the report of one that is dropped with stale rows.

use std::marker::PhantomData;
use std::sync::Arc;

use super::shards::shard;
use crate::comm::stale::{StaleResiduals, Tensor};
use crate::device::failures::Watched;
use crate::tensor::Layout;
use crate::{Element, Error, Group, Result, ViewMut};

/// A residual of which only this rank's [shard](Group::shard) of the rows is kept up to date.
///
/// Calls that [add it](crate::AllReduce::add_sharded_residual) send no residual across a link. It is
/// no view, so it cannot be taken for a whole one before [`Group::gather_residual`]:
///
/// ```compile_fail,E0308
/// # use warpweld::*;
/// fn call(group: &mut Group, x: View<'_, f32, 2>, residual: ShardedResidual<'_, f32>) {
///     group.all_reduce(x).add_residual(residual);
/// }
/// ```
///
/// End it with that gather, or with [`discard`](Self::discard). If it is dropped after an update, the
/// group's next call and every wait give [`Error::StaleResidual`].
#[derive(Debug)]
pub struct ShardedResidual<'a, T> {
    pub(super) whole: ViewMut<'a, T, 2>,
    /// The rank and the size of the group that it was sharded for.
    place: [usize; 2],
    pub(super) guard: StaleGuard,
    _loan: Loan<'a>,
}

/// Its `Drop` makes the borrow of the tensor last until the guard beside it has been dropped.
#[derive(Debug)]
struct Loan<'a>(PhantomData<&'a mut ()>);

impl Drop for Loan<'_> {
    fn drop(&mut self) {}
}

/// Reports its tensor when it is dropped, if that has stale rows.
pub(super) struct StaleGuard {
    pub is_stale: bool,
    tensor: Tensor,
    dropped: Arc<Watched<StaleResiduals>>,
}

impl Drop for StaleGuard {
    fn drop(&mut self) {
        if self.is_stale {
            self.dropped.edit(|tensors| tensors.push(self.tensor));
        }
    }
}

impl std::fmt::Debug for StaleGuard {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("StaleGuard").field("is_stale", &self.is_stale).finish()
    }
}

impl<T> ShardedResidual<'_, T> {
    /// That of the whole residual.
    pub fn shape(&self) -> [usize; 2] {
        self.whole.shape()
    }

    /// Lends this rank's rows.
    pub fn own_rows(&mut self) -> Result<ViewMut<'_, T, 2>> {
        self.guard.is_stale |= self.has_others();
        let rows = shard(self.shape()[0], self.place);
        self.whole.reborrow().narrow(0, rows)
    }

    /// Ends it without a gather, as after a model's last layer. The caller thereby promises to overwrite
    /// the other ranks' rows before reading them.
    pub fn discard(mut self) {
        self.guard.is_stale = false;
    }

    /// Whether an update leaves rows stale. All ranks agree on that.
    pub(super) fn has_others(&self) -> bool {
        self.place[1] > 1 && !self.whole.layout.is_empty()
    }

    pub(super) fn layout_for(&self, group: &Group) -> Result<Layout<2>> {
        let ([rank, size], here) = (self.place, [group.rank(), group.size()]);
        if self.place != here {
            let problem = format!(
                "is the shard of rank {rank} of {size}, not of rank {} of {}",
                here[0], here[1]
            );
            return Err(Error::argument("residual", problem));
        }
        Ok(self.whole.layout)
    }
}

impl Group {
    /// From now on, only this rank's rows of `residual` are read and written. It launches nothing.
    ///
    /// Sharding a tensor again whose [`ShardedResidual`] was dropped carries on where that left off, and
    /// takes back its error.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let simulator = Simulator::new(0)?;
    /// # ThreadBootstrap::run(2, |bootstrap| {
    /// # let device = simulator.device();
    /// # let mut group = Group::new(&device, &bootstrap, &GroupOptions::new::<f32>(2, 2))?;
    /// # let stream = device.stream()?;
    /// // On each of two ranks:
    /// let (x, mut residual) = (device.upload(&[1.0f32; 4])?, device.upload(&[10.0f32; 4])?);
    /// let mut sharded = group.shard_residual(residual.view_mut([2, 2])?);
    /// for _layer in 0..3 {
    ///     group.all_reduce(x.view([2, 2])?).add_sharded_residual(&mut sharded).launch(&stream)?;
    /// }
    /// group.gather_residual(sharded).launch(&stream)?;
    /// group.synchronize(&stream)?;
    /// assert_eq!(residual.read(&stream)?, [16.0; 4]);
    /// # Ok(()) })?.into_iter().collect::<Result<()>>()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn shard_residual<'r, T: Element>(
        &self,
        residual: ViewMut<'r, T, 2>,
    ) -> ShardedResidual<'r, T> {
        let tensor = (residual.address(), residual.shape());
        let is_stale = self
            .comm
            .stale
            .edit(|tensors| tensors.extract_if(.., |known| *known == tensor).count() > 0);
        ShardedResidual {
            whole: residual,
            place: [self.rank(), self.size()],
            guard: StaleGuard { is_stale, tensor, dropped: Arc::clone(&self.comm.stale) },
            _loan: Loan(PhantomData),
        }
    }
}
