//! The operators of a group's collectives.

use pyo3::prelude::*;
use warpweld::untyped::{
    AllGatherArgs, AllReduceArgs, BarrierArgs, GatherResidualArgs, ReduceScatterArgs, Residual,
    ResidualShard,
};
use warpweld::{Group, ScaleLayout, StreamRef, TensorMut, TensorRef};

use super::options::ALGORITHMS;
use super::shared::Member;
use crate::error::{raise, refuse};
use crate::operator::{self, Call, arguments, choose};
use crate::ops::epilogue::{Epilogue, IN_PLACE};
use crate::ops::moe::Experts;
use crate::ops::quantizer::Quantizer;
use crate::tensor::overlap::{is_same_view, overlap};
use crate::tensor::{Input, Operand, Output};

arguments! {
    /// What follows an all-reduce's input, whether that is a tensor or experts.
    struct Sum<'a> {
        epilogue: Epilogue<'a>,
        quantizer: Quantizer<'a>,
        /// Whether only this rank's rows of `residual` are read and updated.
        is_sharded: Option<bool>,
        algorithm: Option<&'a str>,
        dependent_launch: Option<bool>,
    }
}

impl<'a> Sum<'a> {
    fn fill<'b>(&self, mut args: AllReduceArgs<'b>) -> PyResult<AllReduceArgs<'b>>
    where
        'a: 'b,
    {
        self.epilogue.fill(&mut args.epilogue)?;
        self.quantizer.fill(&mut args.quantized)?;
        args.algorithm = choose("algorithm", self.algorithm.unwrap_or("auto"), ALGORITHMS)?;
        args.dependent_launch = self.dependent_launch.unwrap_or(true);
        Ok(args)
    }

    fn launch(
        &self,
        call: &Call<'_>,
        member: &Member<'_>,
        args: AllReduceArgs<'_>,
    ) -> PyResult<()> {
        let missing = || refuse("residual", "is missing, but `is_sharded` needs it");
        let is_sharded = self.is_sharded == Some(true);
        let sharded = is_sharded.then(|| self.epilogue.residual.ok_or_else(missing)).transpose()?;
        member.launch(call, |owned, stream| {
            let mut args = args;
            match sharded {
                None => Ok(args.launch(&mut owned.group, stream)),
                Some(residual) => with_shard(&mut owned.group, residual, |group, shard| {
                    launch_sharded(args, shard, group, stream)
                }),
            }
        })
    }
}

fn launch_sharded<'a>(
    mut args: AllReduceArgs<'a>,
    shard: &'a mut ResidualShard,
    group: &mut Group,
    stream: StreamRef<'_>,
) -> warpweld::Result<()> {
    args.residual_shard = Some(shard);
    args.launch(group, stream)
}

/// Runs `launch` with a record of the residual that lasts for this one call.
///
/// The library's record names an address, which `torch.compile` may change between calls. The package
/// hides the stale rows from its user instead.
fn with_shard(
    group: &mut Group,
    residual: Output<'_>,
    launch: impl FnOnce(&mut Group, &mut ResidualShard) -> warpweld::Result<()>,
) -> PyResult<warpweld::Result<()>> {
    let mut shard = ResidualShard::new(group, &residual.get()).map_err(raise)?;
    let launched = launch(group, &mut shard);
    shard.discard();
    Ok(launched)
}

arguments! {
    struct AllReduce<'a> {
        member: Member<'a>,
        input: Input<'a>,
        sum: Sum<'a>,
    }
}

fn all_reduce(call: &mut Call<'_>, given: AllReduce<'_>) -> PyResult<()> {
    let mut args = given.sum.fill(AllReduceArgs::new(given.input.get()))?;
    if let [leading @ .., _] = given.input.0.view.shape()
        && leading.len() != 1
    {
        args = join_rows(args, leading)?;
    }
    given.sum.launch(call, &given.member, args)
}

/// Makes matrices of the tensors, which all start with the axes `leading`.
fn join_rows<'a>(mut args: AllReduceArgs<'a>, leading: &[usize]) -> PyResult<AllReduceArgs<'a>> {
    let join = |name, view: TensorRef<'a>| Operand { name, view }.joined(leading).map(Operand::get);
    let join_mut = |name, tensor: TensorMut<'a>| {
        let shape = Operand { name, view: tensor.as_ref() }.joined(leading)?.view.shape().to_vec();
        tensor.reshape(&shape).map_err(raise)
    };
    let steps = &mut args.epilogue;
    args.input = args.input.map(|input| join("input", input)).transpose()?;
    steps.output = steps.output.take().map(|out| join_mut("out", out)).transpose()?;
    steps.residual_out =
        steps.residual_out.take().map(|z| join_mut("residual_out", z)).transpose()?;
    steps.residual = match steps.residual.take() {
        Some(Residual::InPlace(z)) => Some(Residual::InPlace(join_mut("residual", z)?)),
        Some(Residual::ReadOnly(z)) => Some(Residual::ReadOnly(join("residual_from", z)?)),
        None => None,
    };
    if let Some(branch) = &mut steps.branch {
        branch.values = join("branch", branch.values)?;
    }
    if let Some(mut to) = args.quantized.take() {
        let is_batch = leading.iter().rev().skip(1).any(|&entries| entries != 1);
        if is_batch && to.layout != ScaleLayout::Linear {
            let problem =
                "is a batch, whose entries this `layout` would pad one by one; flatten it";
            return Err(refuse("input", problem));
        }
        to.codes = join_mut("codes", to.codes)?;
        args.quantized = Some(to);
    }
    Ok(args)
}

arguments! {
    struct AllReduceMoe<'a> {
        member: Member<'a>,
        experts: Experts<'a>,
        sum: Sum<'a>,
    }
}

fn all_reduce_moe(call: &mut Call<'_>, given: AllReduceMoe<'_>) -> PyResult<()> {
    let experts = given.experts.args()?;
    given.sum.launch(call, &given.member, given.sum.fill(AllReduceArgs::of_experts(&experts))?)
}

arguments! {
    struct ReduceScatter<'a> {
        member: Member<'a>,
        input: Input<'a>,
        out: Output<'a>,
        dependent_launch: Option<bool>,
    }
}

fn reduce_scatter(call: &mut Call<'_>, given: ReduceScatter<'_>) -> PyResult<()> {
    let mut args = ReduceScatterArgs::new(given.input.get(), given.out.get());
    args.dependent_launch = given.dependent_launch.unwrap_or(true);
    given.member.launch(call, |owned, stream| {
        refuse_overlap(&owned.group, given.out.0, given.input.0)?;
        Ok(args.launch(&mut owned.group, stream))
    })
}

/// Refuses a shard that shares memory with the whole matrix, unless it is this rank's rows of that.
fn refuse_overlap(group: &Group, shard: &Operand<'_>, whole: &Operand<'_>) -> PyResult<()> {
    let is_own_rows = |&tokens: &usize| {
        let rows = whole.view.narrow(0, group.shard(tokens));
        rows.is_ok_and(|rows| is_same_view(&rows, &shard.view))
    };
    if overlap(&shard.view, &whole.view) && !whole.view.shape().first().is_some_and(is_own_rows) {
        let problem = format!("overlaps `{}`, but is not this rank's rows of it", whole.name);
        return Err(refuse(shard.name, problem));
    }
    Ok(())
}

arguments! {
    struct AllGather<'a> {
        member: Member<'a>,
        shard: Input<'a>,
        out: Output<'a>,
        dependent_launch: Option<bool>,
    }
}

fn all_gather(call: &mut Call<'_>, given: AllGather<'_>) -> PyResult<()> {
    // On its way through the dispatcher, an output of one-byte floats is viewed as bytes.
    let out = given.out.0.bytes_as(given.shard.get().dtype())?;
    let mut args = AllGatherArgs::new(given.shard.get(), out.get_mut());
    args.dependent_launch = given.dependent_launch.unwrap_or(true);
    given.member.launch(call, |owned, stream| {
        refuse_overlap(&owned.group, given.shard.0, &out)?;
        Ok(args.launch(&mut owned.group, stream))
    })
}

arguments! {
    struct GatherResidual<'a> {
        member: Member<'a>,
        residual: Output<'a>,
        dependent_launch: Option<bool>,
    }
}

fn gather_residual(call: &mut Call<'_>, given: GatherResidual<'_>) -> PyResult<()> {
    given.member.launch(call, |owned, stream| {
        with_shard(&mut owned.group, given.residual, |group, shard| {
            let mut args = GatherResidualArgs::new(given.residual.get(), shard);
            args.dependent_launch = given.dependent_launch.unwrap_or(true);
            args.launch(group, stream)
        })
    })
}

arguments! {
    struct Barrier<'a> {
        member: Member<'a>,
        dependent_launch: Option<bool>,
    }
}

fn barrier(call: &mut Call<'_>, given: Barrier<'_>) -> PyResult<()> {
    let mut args = BarrierArgs::new();
    args.dependent_launch = given.dependent_launch.unwrap_or(true);
    given.member.launch(call, |owned, stream| Ok(args.launch(&mut owned.group, stream)))
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    operator::register!(module, "all_reduce", AllReduce, all_reduce, IN_PLACE)?;
    operator::register!(module, "all_reduce_moe", AllReduceMoe, all_reduce_moe, IN_PLACE)?;
    operator::register!(module, "reduce_scatter", ReduceScatter, reduce_scatter)?;
    operator::register!(module, "all_gather", AllGather, all_gather)?;
    operator::register!(module, "gather_residual", GatherResidual, gather_residual)?;
    operator::register!(module, "barrier", Barrier, barrier)
}
