//! Refuses tensors that share memory in a way that a kernel cannot take.
//!
//! Rust's borrows rule that out for the library's users, so the library does not check it. Views of one
//! tensor often interleave and share no element, so their address ranges do not decide.

use std::cmp::Reverse;
use std::ops::Range;

use pyo3::prelude::*;
use warpweld::TensorRef;

use super::operand::Operand;
use crate::error::refuse;

/// Each written argument may be the very same view as any argument beside it. Nothing else may overlap.
pub(crate) type InPlace = &'static [(&'static [&'static str], &'static [&'static str])];

/// After this many steps the search gives up, and the tensors count as overlapping. Slices, splits and
/// transposes of one tensor take a few.
const MAX_STEPS: usize = 10_000;

/// The addresses from a tensor's first byte to its last.
pub(crate) fn span(tensor: &TensorRef<'_>) -> Range<usize> {
    let start = tensor.address() as usize;
    if tensor.shape().contains(&0) {
        return start..start;
    }
    let axes = tensor.shape().iter().zip(tensor.strides());
    let last: usize = axes.map(|(length, stride)| (length - 1) * stride).sum();
    start..start + (last + 1) * tensor.dtype().bytes()
}

/// The stride in bytes and the largest index of each axis that has several elements, and of an element's bytes.
fn steps<'a>(tensor: &'a TensorRef<'_>) -> impl Iterator<Item = (usize, usize)> + 'a {
    let bytes = tensor.dtype().bytes();
    let axes = tensor.strides().iter().zip(tensor.shape()).filter(|(_, length)| **length > 1);
    axes.map(move |(stride, length)| (stride * bytes, length - 1)).chain([(1, bytes - 1)])
}

/// Whether some byte belongs to both tensors, of which neither is empty.
fn share_a_byte(first: &TensorRef<'_>, second: &TensorRef<'_>) -> bool {
    // Walking forwards from the first's start, and backwards from the second's end, must cover the distance.
    let Some(distance) = (span(second).end - 1).checked_sub(span(first).start) else {
        return false;
    };
    let mut steps =
        Vec::from_iter(steps(first).chain(steps(second)).filter(|&(stride, _)| stride > 0));
    steps.sort_unstable_by_key(|&step| Reverse(step));
    steps.dedup_by(|next, kept| {
        let is_same = next.0 == kept.0;
        kept.1 += if is_same { next.1 } else { 0 };
        is_same
    });
    can_cover(distance, &steps, &mut { MAX_STEPS })
}

/// Whether `distance` is a sum of the strides, each taken at most as often as the number beside it.
fn can_cover(distance: usize, steps: &[(usize, usize)], budget: &mut usize) -> bool {
    let Some((&(stride, most), rest)) = steps.split_first() else { return distance == 0 };
    let reach: usize = rest.iter().map(|(stride, most)| stride * most).sum();
    (distance.saturating_sub(reach).div_ceil(stride)..=most.min(distance / stride)).any(|count| {
        *budget = budget.saturating_sub(1);
        *budget == 0 || can_cover(distance - count * stride, rest, budget)
    })
}

fn intersect(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

/// Whether two tensors share memory.
pub(crate) fn overlap(first: &TensorRef<'_>, second: &TensorRef<'_>) -> bool {
    intersect(&span(first), &span(second)) && share_a_byte(first, second)
}

/// Whether two tensors have the same elements in the same places.
pub(crate) fn is_same_view(first: &TensorRef<'_>, second: &TensorRef<'_>) -> bool {
    first.address() == second.address()
        && first.shape() == second.shape()
        && first.dtype() == second.dtype()
        && (first.strides() == second.strides() || steps(first).eq(steps(second)))
}

/// Refuses a call in which one of the operands that `written` marks overlaps another operand.
pub(crate) fn refuse_overlaps(
    operands: &[Operand<'_>],
    written: impl Iterator<Item = bool>,
    in_place: InPlace,
) -> PyResult<()> {
    let spans = Vec::from_iter(operands.iter().map(|operand| span(&operand.view)));
    let pairs = |one, other| {
        in_place.iter().any(|(written, beside)| written.contains(one) && beside.contains(other))
    };
    for (index, _) in written.enumerate().filter(|&(_, is_written)| is_written) {
        for near in
            (0..spans.len()).filter(|&it| it != index && intersect(&spans[index], &spans[it]))
        {
            let (own, other) = (&operands[index], &operands[near]);
            let may_be_same = pairs(&own.name, &other.name) || pairs(&other.name, &own.name);
            let is_in_place = may_be_same && is_same_view(&own.view, &other.view);
            if !is_in_place && share_a_byte(&own.view, &other.view) {
                let or_same = if may_be_same { ", or the very same view" } else { "" };
                let problem =
                    format!("overlaps `{}`; give it memory of its own{or_same}", other.name);
                return Err(refuse(own.name, problem));
            }
        }
    }
    Ok(())
}
