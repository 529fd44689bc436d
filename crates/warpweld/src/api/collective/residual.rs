//! The residual of which each rank keeps only its own rows.

use std::marker::PhantomData;

use crate::dtype::{Element, ElementType};
use crate::error::Result;
use crate::group::Group;
use crate::ops::collective::args::ResidualShard;
use crate::tensor::{TensorMut, ViewMut};

/// A residual of which only this rank's [shard](Group::shard) of the rows is kept up to date.
///
/// Calls that [add it](crate::AllReduce::add_sharded_residual) send no residual across a link. It is
/// not a view, so it cannot be mistaken for a replicated residual before [`Group::gather_residual`]:
///
/// ```compile_fail,E0308
/// # use warpweld::*;
/// fn call(group: &mut Group, x: View<'_, f32, 2>, residual: ShardedResidual<'_, f32>) {
///     group.all_reduce(x).add_residual(residual);
/// }
/// ```
///
/// End it with that gather, or with [`discard`](Self::discard). If it is dropped after an update, the
/// group's next call and every wait give [`Error::StaleResidual`](crate::Error::StaleResidual).
#[doc(alias = "sequence_parallel")]
#[derive(Debug)]
pub struct ShardedResidual<'a, T> {
    /// All rows of the residual, the stale ones included.
    pub(super) view: ViewMut<'a, T, 2>,
    pub(super) shard: ResidualShard,
    _loan: Loan<'a>,
}

/// Has a `Drop`, so that the tensor stays borrowed until the shard beside it has been dropped.
#[derive(Debug)]
struct Loan<'a>(PhantomData<&'a mut ()>);

impl Drop for Loan<'_> {
    fn drop(&mut self) {}
}

impl<T> ShardedResidual<'_, T> {
    /// The shape of the full residual.
    pub fn shape(&self) -> [usize; 2] {
        self.view.shape()
    }

    /// Lends this rank's rows.
    pub fn own_rows(&mut self) -> Result<ViewMut<'_, T, 2>> {
        self.view.reborrow().narrow(0, self.shard.own_rows())
    }

    /// Ends the sharding without a gather, as after a model's last layer. The caller thereby promises to
    /// overwrite the other ranks' rows before reading them.
    pub fn discard(self) {
        self.shard.discard();
    }
}

impl ResidualShard {
    /// Shards a `[tokens, hidden]` matrix of f16, bf16 or f32, as [`Group::shard_residual`] does.
    pub fn new(group: &Group, residual: &TensorMut<'_>) -> Result<Self> {
        let element = ElementType::of("residual", residual.0.dtype())?;
        let layout = residual.0.layout::<2>("residual", element.dtype())?;
        Ok(Self::of(&group.comm, &layout, element.dtype()))
    }
}

impl Group {
    /// Shards a residual: from now on, only this rank's rows of it are read and written. This launches
    /// nothing.
    ///
    /// If an earlier [`ShardedResidual`] of this tensor was dropped with stale rows, the new one takes over
    /// from it, and the error is withdrawn.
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
        let shard = ResidualShard::of(&self.comm, &residual.layout, T::DTYPE);
        ShardedResidual { view: residual, shard, _loan: Loan(PhantomData) }
    }
}
