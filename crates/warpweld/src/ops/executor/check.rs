//! Checks the arguments of a call, and chooses the plan that serves it.

use std::ops::Range;

use warpweld_kernels::plan::Operator;

use super::args::ExecuteArgs;
use super::operators::operators;
use super::setup::Executor;
use crate::device::Uses;
use crate::error::{Error, Result};
use crate::ops::operands::Operands;
use crate::tensor::{TensorRef, product};

/// A call whose arguments have passed every check.
pub(super) struct CheckedCall {
    /// The index of the chosen plan in the executor.
    pub plan: usize,
    /// The addresses of the caller's input and output.
    pub buffers: [Range<u64>; 2],
    /// The size of the message, in bytes.
    pub message: u64,
    /// The operators for the sum, the minimum and the maximum of the element type.
    pub operators: [Operator; 3],
}

/// Checks the call of this `rank`, and adds its tensors to `uses`.
pub(super) fn check(args: &ExecuteArgs<'_>, rank: usize, uses: &Uses) -> Result<CheckedCall> {
    let (executor, output) = (&*args.executor, &args.output.0);
    let (names, tensors) = match &args.input {
        Some(input) => (["input", "output"], [input, output]),
        None => (["buffer"; 2], [output; 2]),
    };
    let dtype = tensors[0].dtype();
    let operators = operators(names[0], dtype)?;
    let checker = Operands::new(uses, names[0], &[0])?;
    let len_of = |side: usize| {
        require_contiguous(names[side], tensors[side])?;
        checker.tensor(names[side], tensors[side], dtype, tensors[side].shape())?;
        Ok::<_, Error>(product(tensors[side].shape()))
    };
    let (input_len, is_in_place) = (len_of(0)?, args.input.is_none());
    let lens = [input_len, if is_in_place { input_len } else { len_of(1)? }];

    let side = executor.plans[0].plan.message_side();
    let message = lens[side].saturating_mul(dtype.bytes());
    let index = choose_plan(executor, names[side], message, is_in_place)?;
    let plan = &executor.plans[index].plan;
    let elements = if is_in_place {
        plan.split_in_place(input_len, rank)?
    } else {
        let needed = plan.output_len(input_len)?;
        if lens[1] != needed {
            return Err(Error::shape("output", &[lens[1]], &[needed]));
        }
        lens.map(|len| 0..len)
    };
    let buffers = [0, 1].map(|side| {
        let address = |element: usize| tensors[side].address() + (element * dtype.bytes()) as u64;
        address(elements[side].start)..address(elements[side].end)
    });
    Ok(CheckedCall { plan: index, buffers, message: message as u64, operators })
}

fn require_contiguous(name: &'static str, tensor: &TensorRef<'_>) -> Result<()> {
    let (shape, strides) = (tensor.shape(), tensor.strides());
    let dense = |axis: usize| product(&shape[axis + 1..]);
    let is_dense = |axis: usize| shape[axis] == 1 || strides[axis] == dense(axis);
    if shape.contains(&0) || (0..shape.len()).all(is_dense) {
        return Ok(());
    }
    let dense = Vec::from_iter((0..shape.len()).map(dense));
    Err(Error::layout(name, format!("has strides {strides:?}, but must be contiguous: {dense:?}")))
}

/// Returns the first plan whose sizes cover the message, and prefers one that is in place exactly if
/// the call is. `name` is the argument that holds the message.
fn choose_plan(
    executor: &Executor,
    name: &'static str,
    message: usize,
    is_in_place: bool,
) -> Result<usize> {
    let refused = |why: String| {
        Error::argument(name, format!("makes a message of {message} bytes, but {why}"))
    };
    let most = executor.options.max_message;
    if message > most {
        return Err(refused(format!(
            "the executor takes {most}; make it with `ExecutorOptions::new({message})` on every rank"
        )));
    }
    let plans = || executor.plans.iter().map(|compiled| &compiled.plan);
    let chosen = plans()
        .enumerate()
        .filter(|(_, plan)| message == 0 || plan.message_sizes().contains(&(message as u64)))
        .min_by_key(|(_, plan)| plan.is_in_place() != is_in_place);
    chosen.map(|(index, _)| index).ok_or_else(|| {
        let sizes = Vec::from_iter(plans().map(|plan| plan.message_sizes()));
        refused(format!("the plans are for {sizes:?}; add one for this size"))
    })
}
