//! Rows that are dealt to the ranks, the operations between shards and wholes, and the barrier.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use warpweld_kernels::collective::{Output, Outputs};
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::row::RowParams;

use super::ShardedResidual;
use super::residual::StaleGuard;
use crate::comm::signature::{Operation, digest};
use crate::device::Uses;
use crate::ops::check::{Access, Checker};
use crate::ops::collective::call::{Call, around, check_size, output};
use crate::ops::collective::chain::CallInfo;
use crate::ops::collective::gather::Gather;
use crate::ops::collective::places::LINE_BYTES;
use crate::ops::collective::settings::row_bytes;
use crate::ops::refusals::counted_call;
use crate::tensor::Layout;
use crate::{Element, Group, Result, StreamRef, View, ViewMut};

pub(super) fn shard(tokens: usize, [rank, size]: [usize; 2]) -> Range<usize> {
    let start = |rank: usize| rank * (tokens / size) + rank.min(tokens % size);
    start(rank)..start(rank + 1)
}

/// A call that is being described. Nothing happens before [`launch`](Self::launch), which gives `R`.
#[must_use = "nothing happens before `launch`"]
pub struct CollectiveCall<'a, R = ()> {
    group: &'a mut Group,
    uses: Uses,
    work: Result<(Work, CallInfo)>,
    /// That of a residual which this call makes whole.
    guard: Option<StaleGuard>,
    dependent: bool,
    result: R,
}

#[expect(clippy::large_enum_variant, reason = "a launch must not allocate")]
enum Work {
    /// A barrier, or a call with no elements.
    Handshake,
    ReduceScatter(Call),
    Gather(Gather),
}

impl Group {
    /// This rank's rows out of `tokens`. Shards are consecutive, and the first `tokens % size` ranks
    /// have one row more than the others.
    pub fn shard(&self, tokens: usize) -> Range<usize> {
        shard(tokens, [self.rank(), self.size()])
    }

    /// Makes a residual whole again, in place. The launch gives its view back. If it is refused,
    /// nothing has changed, and [`Self::shard_residual`] gives the same shard again.
    pub fn gather_residual<'r, T: Element>(
        &mut self,
        residual: ShardedResidual<'r, T>,
    ) -> CollectiveCall<'_, ViewMut<'r, T, 2>> {
        let uses = Uses::new(&self.comm.device);
        let work = residual.layout_for(self).and_then(|whole| self.gather::<T>(&uses, None, whole));
        CollectiveCall {
            guard: Some(residual.guard),
            ..self.collective(uses, work, residual.whole)
        }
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
        let uses = Uses::new(&self.comm.device);
        let work = self.gather::<T>(&uses, Some(shard.layout), output.layout);
        self.collective(uses, work, ())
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
        let uses = Uses::new(&self.comm.device);
        let work = self.scatter::<T>(&uses, input.layout, shard.layout);
        self.collective(uses, work, ())
    }

    /// Holds the stream until every rank's stream has got this far, and makes what they wrote to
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
        let info = CallInfo::new(Operation::Barrier, 0, [0, 0], Zeroable::zeroed());
        self.collective(Uses::new(&self.comm.device), Ok((Work::Handshake, info)), ())
    }

    fn collective<R>(
        &mut self,
        uses: Uses,
        work: Result<(Work, CallInfo)>,
        result: R,
    ) -> CollectiveCall<'_, R> {
        CollectiveCall { group: self, uses, work, guard: None, dependent: true, result }
    }

    fn shard_checker<'d>(
        &self,
        uses: &'d Uses,
        [tokens, hidden]: [usize; 2],
    ) -> (Checker<'d, 2>, u32) {
        let rows = self.shard(tokens);
        (Checker::new(uses, [rows.len(), hidden]), rows.start as u32)
    }

    fn gather<T>(
        &self,
        uses: &Uses,
        shard: Option<Layout<2>>,
        whole: Layout<2>,
    ) -> Result<(Work, CallInfo)> {
        let (shape @ [rows, columns], name) = (whole.shape, shard.map_or("residual", |_| "output"));
        let to =
            Checker::new(uses, shape).bytewise().matrix::<T>(name, Some(whole), Access::Write)?;
        let row_bytes = columns.saturating_mul(size_of::<T>());
        check_size(name, rows, row_bytes.div_ceil(LINE_BYTES).saturating_mul(LINE_BYTES))?;
        let (checker, first_row) = self.shard_checker(uses, shape);
        let from = match shard {
            None => to,
            Some(shard) => {
                let from = checker.bytewise().matrix::<T>("shard", Some(shard), Access::Read)?;
                // With at most one row, the stride is free to be the one that shows it is in place.
                let row_bytes = if shard.shape[0] > 1 { from.row_bytes } else { to.row_bytes };
                around(Matrix { row_bytes, ..from }, first_row)
            }
        };
        let gather = Gather { rows: rows as u32, row_bytes, from, to };
        let info = CallInfo::new(
            Operation::AllGather,
            type_digest::<T>(),
            shape,
            only(output(to, rows, row_bytes)),
        );
        Ok((if rows == 0 || row_bytes == 0 { Work::Handshake } else { Work::Gather(gather) }, info))
    }

    fn scatter<T: Element>(
        &self,
        uses: &Uses,
        input: Layout<2>,
        shard: Layout<2>,
    ) -> Result<(Work, CallInfo)> {
        let [tokens, hidden] = input.shape;
        let mut checker = Checker::new(uses, input.shape);
        let matrix = checker.matrix::<T>("input", Some(input), Access::Read)?;
        check_size("input", tokens, row_bytes(T::TYPE, hidden))?;
        let (mut own, first_row) = self.shard_checker(uses, input.shape);
        let to = own.matrix::<T>("shard", Some(shard), Access::Write)?;
        let plain = around(to, first_row);
        let mut rows = RowParams { shape: checker.walked(), plain, ..Zeroable::zeroed() };
        rows.shape.whole_packs = rows.shape.whole_packs.min(own.walked().whole_packs);
        let call = Call::plain(T::TYPE, hidden, matrix, rows);
        let outputs = only(output(to, own.rows(), hidden.saturating_mul(size_of::<T>())));
        let info = CallInfo::new(Operation::ReduceScatter, T::TYPE as u64, input.shape, outputs);
        Ok((if input.is_empty() { Work::Handshake } else { Work::ReduceScatter(call) }, info))
    }
}

fn only(output: Output) -> Outputs {
    [output, Output::zeroed(), Output::zeroed(), Output::zeroed()]
}

/// Stands for any element type, by its size and its name. The name's path is left out, because that may
/// differ between two builds.
fn type_digest<T>() -> u64 {
    let name = std::any::type_name::<T>().bytes().rev().take_while(|&byte| byte != b':');
    digest(name.map(u64::from).chain([size_of::<T>() as u64])).into()
}

impl<R> CollectiveCall<'_, R> {
    /// As [`AllReduce::dependent_launch`](crate::AllReduce::dependent_launch).
    pub fn dependent_launch(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }

    /// As [`AllReduce::launch`](crate::AllReduce::launch).
    pub fn launch<'s>(self, stream: impl Into<StreamRef<'s>>) -> Result<R> {
        let (Self { group, uses, work, guard, dependent, result }, stream) = (self, stream.into());
        counted_call(&mut group.comm, stream, |comm| {
            comm.workspace()?;
            let (work, info) = work?;
            group.collectives.enqueue(comm, (&uses, stream), dependent, &info, |chain| match work {
                Work::Handshake => chain.handshake(),
                Work::ReduceScatter(call) => chain.reduce_scatter(&call),
                Work::Gather(gather) => chain.all_gather(gather),
            })
        })?;
        guard.into_iter().for_each(|mut guard| guard.is_stale = false);
        Ok(result)
    }
}

impl<R> std::fmt::Debug for CollectiveCall<'_, R> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("CollectiveCall").field("group", &self.group).finish_non_exhaustive()
    }
}
