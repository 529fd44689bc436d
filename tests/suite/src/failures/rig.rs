//! A group that can make every kind of call, and the checks that a failed one must pass.

use std::time::Duration;

use anyhow::{Result, ensure};
use num_traits::Float;
use warpweld::Algorithm::{LamportOneShot, LamportTwoShot, OneShot, TwoShot, TwoShotPull};
use warpweld::internals::{self, read_unchecked};
use warpweld::plan::{Builder, Executor, ExecutorOptions, Plan, Reducible};
use warpweld::{Algorithm, Buffer, Element, Error, Group, GroupOptions, Sharing, View, ViewMut};

use crate::harness::Rank;

pub const COLUMNS: usize = 256;
const ROWS_OF_EACH_RANK: usize = 2;

/// A kind of call that takes part in the handshakes of a group.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Sum(Algorithm),
    SymmetricSum(Algorithm),
    Deferred,
    ReduceScatter,
    AllGather,
    PacketPlan,
    MemoryPlan,
    PlanAcrossHosts,
}

pub const KINDS: [Kind; 13] = [
    Kind::Sum(LamportOneShot),
    Kind::Sum(LamportTwoShot),
    Kind::Sum(OneShot),
    Kind::Sum(TwoShot),
    Kind::Sum(TwoShotPull),
    Kind::SymmetricSum(OneShot),
    Kind::SymmetricSum(TwoShot),
    Kind::Deferred,
    Kind::ReduceScatter,
    Kind::AllGather,
    Kind::PacketPlan,
    Kind::MemoryPlan,
    Kind::PlanAcrossHosts,
];

pub trait Number: Element + Reducible + Float {}
impl<T: Element + Reducible + Float> Number for T {}

/// A group with the buffers and executors that some kinds of call need.
pub struct Rig<'a> {
    rank: &'a Rank<'a>,
    /// The executors are declared before the group, which they must not outlive.
    pub executors: Vec<(Kind, Executor)>,
    x: Buffer<u32>,
    pub y: Buffer<u32>,
    pub group: Group,
}

impl<'a> Rig<'a> {
    pub fn new(rank: &'a Rank, kinds: &[Kind], timeout: Option<Duration>) -> Result<Self> {
        let (world, len) = (rank.world, rank.world * ROWS_OF_EACH_RANK * COLUMNS);
        let mut options = rank.routed(Rank::options(4 * len));
        if kinds.contains(&Kind::PlanAcrossHosts) {
            let unshared = options.sharing(Sharing::Auto).transport(warpweld::Transport::Auto);
            options = internals::on_host(unshared, &rank.index.to_string());
        }
        let options = timeout.into_iter().fold(options, GroupOptions::timeout);
        let mut group = match kinds[0] {
            Kind::PlanAcrossHosts => Group::new(&rank.device, rank.bootstrap, &options)?,
            _ => rank.group_with(&options)?,
        };
        let mut executors = Vec::new();
        for &kind in kinds {
            let builder = match kind {
                Kind::PacketPlan => Builder::all_reduce_packets(world, 2),
                Kind::MemoryPlan => Builder::all_reduce(world, 2),
                Kind::PlanAcrossHosts => {
                    Builder::all_reduce_across_hosts(&Vec::from_iter(0..world), 1)
                }
                _ => continue,
            };
            let (plans, options) = ([Plan::new(builder)?], ExecutorOptions::new(4 * len));
            executors.push((kind, group.executor(rank.bootstrap, &plans, &options)?));
        }
        let mut allocate = || match kinds[0] {
            Kind::SymmetricSum(_) => group.symmetric_zeros(rank.bootstrap, len),
            _ => rank.device.zeros(len),
        };
        let (mut x, y) = (allocate()?, allocate()?);
        x.write(&rank.stream, &vec![1f32.to_bits(); len])?;
        rank.host_barrier().map(|()| Self { rank, executors, x, y, group })
    }

    pub fn rows(&self) -> usize {
        self.rank.world * ROWS_OF_EACH_RANK
    }

    /// Launches a call, and returns the number of elements in its output. A `surplus` of columns gives the
    /// output the wrong shape.
    pub fn launch<T: Number>(
        &mut self,
        kind: Kind,
        shape: [usize; 2],
        surplus: usize,
    ) -> Result<usize, Error> {
        let (group, executors, stream) = (&mut self.group, &mut self.executors, &self.rank.stream);
        let own = [group.shard(shape[0]).len(), shape[1]];
        let (from, to) = match kind {
            Kind::ReduceScatter => (shape, own),
            Kind::AllGather => (own, shape),
            _ => (shape, shape),
        };
        let (x, y) =
            (self.x.view([self.x.len()])?.address(), self.y.view([self.y.len()])?.address());
        // SAFETY: both buffers hold the full matrix, and dropping them waits for the device.
        let (x, y) = unsafe {
            (View::<T, 2>::from_raw(x, from), ViewMut::from_raw(y, [to[0], to[1] + surplus]))
        };
        match kind {
            Kind::Sum(algorithm) | Kind::SymmetricSum(algorithm) => {
                group.all_reduce(x).output(y).algorithm(algorithm).launch(stream)
            }
            Kind::Deferred => group.all_reduce(x).output(y).launch_deferred(stream)?.finish(),
            Kind::ReduceScatter => group.reduce_scatter(x, y).launch(stream),
            Kind::AllGather => group.all_gather(x, y).launch(stream),
            _ => {
                let executor = executors.iter_mut().find(|(known, _)| *known == kind);
                group.execute(&mut executor.expect("the rig has this plan").1, x, y).launch(stream)
            }
        }
        .map(|()| to[0] * to[1])
    }

    /// Launches a valid call on the full matrix.
    pub fn usual<T: Number>(&mut self, kind: Kind) -> Result<usize, Error> {
        self.launch::<T>(kind, [self.rows(), COLUMNS], 0)
    }

    /// Makes one call, which must fail with NaN in all its output.
    pub fn fails<T: Number>(
        &mut self,
        kind: Kind,
        shape: [usize; 2],
        wanted: fn(&Error) -> bool,
    ) -> Result<()> {
        let len = match self.launch::<T>(kind, shape, 0) {
            // The first half of a deferred call can fail before the second is launched.
            Err(error) if kind == Kind::Deferred && wanted(&error) => shape[0] * shape[1],
            launched => launched?,
        };
        self.reports(wanted)?;
        self.is_nan::<T>(len)
    }

    /// Checks that every wait, every read and a later call give the `wanted` error.
    pub fn reports(&mut self, wanted: fn(&Error) -> bool) -> Result<()> {
        let stream = &self.rank.stream;
        for (way, outcome) in [
            ("Stream::synchronize", stream.synchronize()),
            ("Buffer::read", self.y.read(stream).map(drop)),
            ("Event::synchronize", stream.record()?.synchronize()),
            ("Device::check", self.rank.device.check()),
            ("Group::check", self.group.check()),
            ("Group::synchronize", self.group.synchronize(stream)),
            ("a later call", self.group.barrier().launch(stream)),
        ] {
            ensure!(outcome.as_ref().is_err_and(wanted), "{way} gave {outcome:?}");
        }
        Ok(())
    }

    /// Checks that the first `len` elements of the output are NaN.
    pub fn is_nan<T: Number>(&self, len: usize) -> Result<()> {
        let words = read_unchecked(&self.y, &self.rank.stream)?;
        let values: &[T] = &bytemuck::cast_slice(&words)[..len];
        let found = values.iter().position(|value| !value.is_nan());
        ensure!(found.is_none(), "element {found:?} of {len} is a number");
        Ok(())
    }

    /// Drops the rig once no rank's kernel can need its memory, and waits until all ranks have done so.
    pub fn end(self, outcome: Result<()>) -> Result<()> {
        let rank = self.rank;
        rank.host_barrier()?;
        drop(self);
        rank.host_barrier().and(outcome)
    }
}

pub fn is_out_of_step(error: &Error) -> bool {
    matches!(error, Error::OutOfStep { .. })
}

pub fn is_timeout(error: &Error) -> bool {
    matches!(error, Error::Timeout { .. } | Error::PlanTimeout { .. })
}
