//! The collectives.

use std::ops::Deref;

use candle_core::Tensor;
use warpweld::untyped::{AllGatherArgs, AllReduceArgs, ReduceScatterArgs};
use warpweld::{Bootstrap, GroupOptions};

use crate::call::Call;
use crate::error::Result;
use crate::kernels::Kernels;
use crate::norm::Epilogue;
use crate::pending::Pending;

/// One rank's [`warpweld::Group`], for candle's tensors. Its rules hold here too: all ranks make the same
/// calls in the same order, and a refused call counts.
#[derive(Debug)]
pub struct Group {
    group: warpweld::Group,
    kernels: Kernels,
}

/// A group's next call, before its launch. Dropping it counts as a refused call, so that a rank
/// which goes on after an error cannot pair its next call with the others' current one.
#[derive(Debug)]
pub struct NextCall<'a> {
    group: &'a mut warpweld::Group,
    is_counted: bool,
}

impl NextCall<'_> {
    /// The group to launch on, which counts the call itself.
    pub fn group(&mut self) -> &mut warpweld::Group {
        self.is_counted = true;
        self.group
    }
}

impl Drop for NextCall<'_> {
    fn drop(&mut self) {
        if !self.is_counted {
            self.group.count_refusal();
        }
    }
}

impl Group {
    /// Joins the ranks of `bootstrap`, as [`warpweld::Group::new`] does. All of them call this together.
    pub fn new(
        kernels: &Kernels,
        bootstrap: &dyn Bootstrap,
        options: &GroupOptions,
    ) -> Result<Self> {
        let group = warpweld::Group::new(&kernels.device, bootstrap, options)?;
        Ok(Self { group, kernels: kernels.clone() })
    }

    /// Sums the ranks' `[tokens, hidden]`, and applies the epilogue in the same kernel.
    pub fn all_reduce<'a>(&'a mut self, input: &'a Tensor, epilogue: Epilogue<'a>) -> Pending<'a> {
        let (kernels, mut next) = self.next_call();
        Pending::new(kernels, input, input.shape(), move |call, (output, quantized)| {
            let mut args = AllReduceArgs::new(call.read("input", input)?);
            (args.epilogue, args.quantized) = (epilogue.lend(call, output)?, quantized);
            Ok(args.launch(next.group(), call.stream())?)
        })
    }

    /// Returns this rank's [rows](warpweld::Group::shard) of the sum of the ranks' `[tokens, hidden]`.
    pub fn reduce_scatter(&mut self, input: &Tensor) -> Result<Tensor> {
        let (kernels, mut next) = self.next_call();
        let (tokens, hidden) = input.dims2()?;
        let shard = kernels.allocate((next.group.shard(tokens).len(), hidden), input.dtype())?;
        kernels.lend(|call| {
            let (input, shard) = (call.read("input", input)?, call.write("shard", &shard)?);
            Ok(ReduceScatterArgs::new(input, shard).launch(next.group(), call.stream())?)
        })?;
        Ok(shard)
    }

    /// Returns `[tokens, hidden]`, of which each rank gives its [rows](warpweld::Group::shard).
    pub fn all_gather(&mut self, shard: &Tensor, tokens: usize) -> Result<Tensor> {
        let (kernels, mut next) = self.next_call();
        let output = kernels.allocate((tokens, shard.dims2()?.1), shard.dtype())?;
        kernels.lend(|call| {
            let (shard, output) = (call.read("shard", shard)?, call.write("output", &output)?);
            Ok(AllGatherArgs::new(shard, output).launch(next.group(), call.stream())?)
        })?;
        Ok(output)
    }

    /// Runs any collective of [`warpweld::untyped`], with any of its options.
    ///
    /// # Safety
    /// `launch` may use the tensors that it borrows only on [`NextCall::group`] and [`Call::stream`],
    /// and must not replace that group.
    pub unsafe fn call(
        &mut self,
        launch: impl FnOnce(&Call<'_>, NextCall<'_>) -> Result<()>,
    ) -> Result<()> {
        let (kernels, next) = self.next_call();
        kernels.lend(|call| launch(call, next))
    }

    /// Announces that the next call repeats a refused one, as [`warpweld::Group::retry`] does.
    pub fn retry(&mut self) {
        self.group.retry();
    }

    fn next_call(&mut self) -> (&Kernels, NextCall<'_>) {
        let Self { group, kernels } = self;
        (kernels, NextCall { group, is_counted: false })
    }
}

impl Deref for Group {
    type Target = warpweld::Group;

    fn deref(&self) -> &Self::Target {
        &self.group
    }
}
