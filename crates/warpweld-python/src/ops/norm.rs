//! The operator `norm`.

use std::cmp::Reverse;

use pyo3::prelude::*;
use warpweld::untyped::NormArgs;

use super::epilogue::{Epilogue, IN_PLACE};
use super::quantizer::Quantizer;
use crate::error::raise;
use crate::operator::{self, Call, arguments};
use crate::tensor::{Input, Output};

arguments! {
    struct Norm<'a> {
        input: Input<'a>,
        epilogue: Epilogue<'a>,
        quantizer: Quantizer<'a>,
        row_counts: Option<Input<'a>>,
        dependent_launch: Option<bool>,
    }
}

fn norm(call: &mut Call<'_>, given: Norm<'_>) -> PyResult<()> {
    let mut args = NormArgs::new(given.input.get());
    given.epilogue.fill(&mut args.epilogue)?;
    given.quantizer.fill(&mut args.quantized)?;
    args.row_counts = given.row_counts.map(Input::get);
    args.dependent_launch = given.dependent_launch.unwrap_or(true);
    if let Some(out) = given.epilogue.out
        && has_one_output(&args)
        && let Some(order) = memory_order(given.input, out)
    {
        args.input = Some(given.input.get().permute(&order).map_err(raise)?);
        args.epilogue.output = Some(out.get().permute(&order).map_err(raise)?);
    }
    call.launch(|device, stream| args.launch(device, stream))
}

/// Whether the input and the output are all that depends on the order of the rows.
fn has_one_output(args: &NormArgs<'_>) -> bool {
    let steps = &args.epilogue;
    args.quantized.is_none()
        && args.row_counts.is_none()
        && steps.branch.is_none()
        && steps.residual.is_none()
        && steps.residual_out.is_none()
}

/// The order in which both tensors' leading axes lie in memory, if they agree and are more than two.
///
/// The library takes two strides between rows. Attention's `[batch, heads, tokens, d]` has three, unless
/// its transpose is undone.
fn memory_order(input: Input<'_>, out: Output<'_>) -> Option<Vec<usize>> {
    let (input, out) = (&input.0.view, &out.0.view);
    let shape = input.shape();
    if shape.len() < 4 || shape != out.shape() {
        return None;
    }
    let order = |strides: &[usize]| {
        let mut order = Vec::from_iter(0..shape.len());
        order[..shape.len() - 1]
            .sort_by_key(|&axis| (shape[axis] > 1).then_some(Reverse(strides[axis])));
        order
    };
    Some(order(input.strides())).filter(|of_input| *of_input == order(out.strides()))
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    operator::register!(module, "norm", Norm, norm, IN_PLACE)
}
