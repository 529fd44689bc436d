//! The builders of reduce-scatter, all-gather and the barrier.

use std::ops::Range;

use bytemuck::Pod;

use super::residual::ShardedResidual;
use crate::device::StreamRef;
use crate::dtype::{DType, Element};
use crate::error::Result;
use crate::group::Group;
use crate::ops::collective::args::{
    AllGatherArgs, BarrierArgs, GatherResidualArgs, OpaqueElement, ReduceScatterArgs, ResidualShard,
};
use crate::ops::collective::launch;
use crate::ops::collective::shards::shard_rows;
use crate::tensor::{TensorMut, TensorRef, View, ViewMut};

/// The builder of a collective that has no epilogue. Nothing happens before [`launch`](Self::launch),
/// which returns an `R`.
#[must_use = "nothing happens before `launch`"]
pub struct CollectiveCall<'a, R = ()> {
    group: &'a mut Group,
    operation: Operation<'a>,
    dependent: bool,
    result: R,
}

enum Operation<'a> {
    Barrier,
    ReduceScatter(ReduceScatterArgs<'a>),
    AllGather(AllGatherArgs<'a>),
    GatherResidual(TensorMut<'a>, ResidualShard),
}

impl Group {
    /// This rank's rows out of `tokens`. Shards are consecutive, and the first `tokens % size` ranks
    /// have one row more than the others.
    pub fn shard(&self, tokens: usize) -> Range<usize> {
        shard_rows(tokens, self.rank(), self.size())
    }

    /// Makes a sharded residual replicated again, in place. The launch returns its view. If the launch is
    /// refused, nothing has changed, and [`Self::shard_residual`] gives the same shard again.
    pub fn gather_residual<'r, T: Element>(
        &mut self,
        residual: ShardedResidual<'r, T>,
    ) -> CollectiveCall<'_, ViewMut<'r, T, 2>> {
        // The call holds the view as its result, so the tensor stays borrowed until the launch.
        let tensor = TensorMut(TensorRef::new(residual.view.layout, T::DTYPE));
        CollectiveCall::new(self, Operation::GatherResidual(tensor, residual.shard), residual.view)
    }

    /// Gives every rank's `output` the rows of all ranks' [shards](Self::shard), bit for bit.
    /// Through raw views, `shard` may be this rank's rows of `output`.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let simulator = Simulator::new(0)?;
    /// # ThreadBootstrap::run(2, |bootstrap| {
    /// # let device = simulator.device();
    /// # let mut group = Group::new(&device, &bootstrap, &GroupOptions::new::<f32>(2, 2))?;
    /// # let stream = device.stream()?;
    /// // On each of two ranks:
    /// let (own, mut all) = (device.upload(&[group.rank() as u8; 2])?, device.zeros::<u8>(4)?);
    /// group.all_gather(own.view([1, 2])?, all.view_mut([2, 2])?).launch(&stream)?;
    /// group.synchronize(&stream)?;
    /// assert_eq!(all.read(&stream)?, [0, 0, 1, 1]);
    /// # Ok(()) })?.into_iter().collect::<Result<()>>()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn all_gather<'a, T: Pod>(
        &'a mut self,
        shard: View<'a, T, 2>,
        output: ViewMut<'a, T, 2>,
    ) -> CollectiveCall<'a> {
        // `T` may have no `DType`, so `element` describes it, and the tensors' own type is not used.
        let [shard, output] = [shard.layout, output.layout].map(|it| TensorRef::new(it, DType::U8));
        let mut args = AllGatherArgs::new(shard, TensorMut(output));
        args.element = Some(OpaqueElement::of::<T>());
        CollectiveCall::new(self, Operation::AllGather(args), ())
    }

    /// Gives this rank's `shard` its [rows](Self::shard) of the sum of every rank's `input`, with the
    /// bits of [`Self::all_reduce`]. Through raw views, `shard` may be those rows of `input`.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let simulator = Simulator::new(0)?;
    /// # ThreadBootstrap::run(2, |bootstrap| {
    /// # let device = simulator.device();
    /// # let mut group = Group::new(&device, &bootstrap, &GroupOptions::new::<f32>(2, 2))?;
    /// # let stream = device.stream()?;
    /// // On each of two ranks:
    /// let (x, mut own) = (device.upload(&[1.0f32, 2.0, 3.0, 4.0])?, device.zeros::<f32>(2)?);
    /// group.reduce_scatter(x.view([2, 2])?, own.view_mut([1, 2])?).launch(&stream)?;
    /// group.synchronize(&stream)?;
    /// assert_eq!(own.read(&stream)?, [[2.0, 4.0], [6.0, 8.0]][group.rank()]);
    /// # Ok(()) })?.into_iter().collect::<Result<()>>()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn reduce_scatter<'a, T: Element>(
        &'a mut self,
        input: View<'a, T, 2>,
        shard: ViewMut<'a, T, 2>,
    ) -> CollectiveCall<'a> {
        let args = ReduceScatterArgs::new(input.into(), shard.into());
        CollectiveCall::new(self, Operation::ReduceScatter(args), ())
    }

    /// Holds the stream until every rank's stream has got this far, and makes what those streams wrote to
    /// symmetric buffers visible.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let simulator = Simulator::new(0)?;
    /// # ThreadBootstrap::run(2, |bootstrap| {
    /// # let device = simulator.device();
    /// # let mut group = Group::new(&device, &bootstrap, &GroupOptions::new::<f32>(2, 2))?;
    /// # let stream = device.stream()?;
    /// group.barrier().launch(&stream)?;
    /// group.synchronize(&stream)?; // Every rank's stream has now got there.
    /// # Ok(()) })?.into_iter().collect::<Result<()>>()?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn barrier(&mut self) -> CollectiveCall<'_> {
        CollectiveCall::new(self, Operation::Barrier, ())
    }
}

impl<'a, R> CollectiveCall<'a, R> {
    #[inline]
    fn new(group: &'a mut Group, operation: Operation<'a>, result: R) -> Self {
        Self { group, operation, dependent: true, result }
    }

    /// Sets whether kernels use PDL, as [`AllReduce::dependent_launch`](crate::AllReduce::dependent_launch)
    /// does.
    #[doc(alias = "pdl")]
    #[inline]
    pub fn dependent_launch(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }

    /// Checks the call and enqueues its kernels, as [`AllReduce::launch`](crate::AllReduce::launch) does.
    #[inline]
    pub fn launch<'s>(self, stream: impl Into<StreamRef<'s>>) -> Result<R> {
        let Self { group, operation, dependent: dependent_launch, result } = self;
        match operation {
            Operation::Barrier => BarrierArgs { dependent_launch }.launch(group, stream),
            Operation::ReduceScatter(args) => {
                ReduceScatterArgs { dependent_launch, ..args }.launch(group, stream)
            }
            Operation::AllGather(args) => {
                AllGatherArgs { dependent_launch, ..args }.launch(group, stream)
            }
            Operation::GatherResidual(residual, mut shard) => {
                let residual_shard = &mut shard;
                GatherResidualArgs { residual, residual_shard, dependent_launch }
                    .launch(group, stream)
            }
        }?;
        Ok(result)
    }
}

impl<R> std::fmt::Debug for CollectiveCall<'_, R> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("CollectiveCall").field("group", &self.group).finish_non_exhaustive()
    }
}

impl ReduceScatterArgs<'_> {
    /// Checks the arguments and enqueues the reduce-scatter.
    #[inline]
    pub fn launch<'s>(
        &mut self,
        group: &mut Group,
        stream: impl Into<StreamRef<'s>>,
    ) -> Result<()> {
        launch::reduce_scatter(&mut group.comm, &group.collectives, self, stream.into())
    }
}

impl AllGatherArgs<'_> {
    /// Checks the arguments and enqueues the all-gather.
    #[inline]
    pub fn launch<'s>(
        &mut self,
        group: &mut Group,
        stream: impl Into<StreamRef<'s>>,
    ) -> Result<()> {
        launch::all_gather(&mut group.comm, &group.collectives, self, stream.into())
    }
}

impl GatherResidualArgs<'_> {
    /// Checks the arguments and enqueues the gather.
    #[inline]
    pub fn launch<'s>(
        &mut self,
        group: &mut Group,
        stream: impl Into<StreamRef<'s>>,
    ) -> Result<()> {
        launch::gather_residual(&mut group.comm, &group.collectives, self, stream.into())
    }
}

impl BarrierArgs {
    /// Enqueues the barrier.
    #[inline]
    pub fn launch<'s>(
        &mut self,
        group: &mut Group,
        stream: impl Into<StreamRef<'s>>,
    ) -> Result<()> {
        launch::barrier(&mut group.comm, &group.collectives, self, stream.into())
    }
}
