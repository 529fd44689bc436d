//! Narrowing, splitting, permuting and reshaping, written once for typed and untyped tensors.
//!
//! No transform reaches an element outside the tensor that it starts from, and none gives a mutable
//! tensor two indices for one element. That is why they are safe.

use std::array::from_fn;
use std::ops::Range;

use super::layout::{Layout, product};
use crate::error::{Error, Result};
use crate::ordering::Owner;

/// A layout, with the facts about its tensor that a transform needs.
#[derive(Clone, Copy)]
pub(super) struct Transform<const N: usize> {
    /// The tensor's layout. Its axes from `axes` on are padding, of length 1.
    pub layout: Layout<N>,
    /// The number of axes that the user sees.
    pub axes: usize,
    pub element_bytes: usize,
    /// Whether kernels may write the tensor.
    pub is_mutable: bool,
}

/// The error for an argument of the method `call`.
#[cold]
fn refuse<T>(call: &str, argument: &'static str, problem: String) -> Result<T> {
    Err(Error::argument(argument, format!("of `{call}` {problem}")))
}

/// Pads a shape or its strides with ones. More than `N` values are an error of the method `call`.
#[inline]
pub(super) fn padded<const N: usize>(call: &str, values: &[usize]) -> Result<[usize; N]> {
    if values.len() > N {
        let problem = format!("has {} axes, but the most is {N}; join some axes", values.len());
        return refuse(call, "shape", problem);
    }
    Ok(from_fn(|axis| values.get(axis).copied().unwrap_or(1)))
}

/// Pads a shape and its strides, which must be equally long.
// A binding comes here for each tensor of each call, and the result is too large to return cheaply.
#[inline(always)]
pub(super) fn padded_pair<const N: usize>(
    call: &str,
    shape: &[usize],
    strides: &[usize],
) -> Result<[[usize; N]; 2]> {
    if strides.len() != shape.len() {
        let problem = format!("is {strides:?}, but shape {shape:?} needs a stride for each axis");
        return refuse(call, "strides", problem);
    }
    Ok([padded(call, shape)?, padded(call, strides)?])
}

impl<const N: usize> Transform<N> {
    fn shape(&self) -> &[usize] {
        &self.layout.shape[..self.axes]
    }

    fn strides(&self) -> &[usize] {
        &self.layout.strides[..self.axes]
    }

    /// The length of an axis that the user has named.
    #[inline]
    fn length(&self, call: &str, axis: usize) -> Result<usize> {
        let Some(&length) = self.shape().get(axis) else {
            let (shape, axes) = (self.shape(), self.axes);
            let problem = format!("is {axis}, but shape {shape:?} has the axes 0..{axes}");
            return refuse(call, "axis", problem);
        };
        Ok(length)
    }

    /// The address that lies `elements` after the first element.
    #[inline]
    fn address_after(&self, elements: usize) -> u64 {
        self.layout.address.saturating_add(elements.saturating_mul(self.element_bytes) as u64)
    }

    /// Keeps a range that is known to lie within the axis.
    #[inline]
    fn slice(&self, axis: usize, range: Range<usize>) -> Layout<N> {
        let address = self.address_after(range.start.saturating_mul(self.layout.strides[axis]));
        let mut layout = Layout { address, ..self.layout };
        layout.shape[axis] = range.len();
        layout
    }

    #[inline]
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Layout<N>> {
        let length = self.length("narrow", axis)?;
        if range.start > range.end || range.end > length {
            let shape = self.shape();
            let problem =
                format!("is {range:?}, but must lie in 0..{length}: axis {axis} of {shape:?}");
            return refuse("narrow", "range", problem);
        }
        Ok(self.slice(axis, range))
    }

    pub fn split_at(mut self, axis: usize, index: usize) -> Result<[Layout<N>; 2]> {
        let length = self.length("split_at", axis)?;
        if index > length {
            let shape = self.shape();
            let problem =
                format!("is {index}, but must be at most {length}: axis {axis} of {shape:?}");
            return refuse("split_at", "index", problem);
        }
        if self.is_mutable {
            // Only a raw tensor can overlap itself. Its two parts might then share elements.
            if self.layout.may_overlap() {
                return Err(overlap("split_at", "self", self.shape(), self.strides()));
            }
            self.layout.owner = self.layout.owner.map(Owner::split);
        }
        Ok([self.slice(axis, 0..index), self.slice(axis, index..length)])
    }

    pub fn transpose(self, first: usize, second: usize) -> Result<Layout<N>> {
        self.length("transpose", first)?;
        self.length("transpose", second)?;
        let mut layout = self.layout;
        layout.shape.swap(first, second);
        layout.strides.swap(first, second);
        Ok(layout)
    }

    pub fn permute(self, order: &[usize]) -> Result<Layout<N>> {
        let axes = self.axes;
        if order.len() != axes || !(0..axes).all(|axis| order.contains(&axis)) {
            let problem = format!("is {order:?}, but must name each of the axes 0..{axes} once");
            return refuse("permute", "order", problem);
        }
        let permuted = |values: [usize; N]| from_fn(|to| values[*order.get(to).unwrap_or(&to)]);
        let Layout { shape, strides, .. } = self.layout;
        Ok(Layout { shape: permuted(shape), strides: permuted(strides), ..self.layout })
    }

    pub fn reshape<const M: usize>(self, shape: &[usize]) -> Result<Layout<M>> {
        let (old_shape, old_strides) = (self.shape(), self.strides());
        let (has, needs) = (product(old_shape), product(shape));
        if has != needs {
            let problem = format!(
                "is {shape:?}, which has {needs} elements, but the tensor's {old_shape:?} has {has}; \
                 to keep only some of them, call `narrow` first"
            );
            return refuse("reshape", "shape", problem);
        }
        let Layout { address, owner, .. } = self.layout;
        let mut reshaped = Layout::contiguous(address, padded("reshape", shape)?, owner);
        if self.layout.is_contiguous() {
            return Ok(reshaped);
        }
        let mut old_axes = (0..self.axes).rev().filter(|&axis| old_shape[axis] > 1);
        // `run` counts the elements, each `stride` from the next, that no new axis has taken yet.
        let (mut run, mut stride) = (1usize, 1usize);
        for (&length, new_stride) in shape.iter().zip(&mut reshaped.strides).rev() {
            while !run.is_multiple_of(length)
                && let Some(axis) = old_axes.next()
            {
                if run == 1 {
                    stride = old_strides[axis];
                } else if old_strides[axis] != stride.saturating_mul(run) {
                    let problem = format!(
                        "has shape {old_shape:?} and strides {old_strides:?}, so `reshape` cannot \
                         join its axes into {shape:?}; reshape it before you narrow or permute it"
                    );
                    return Err(Error::layout("view", problem));
                }
                run = run.saturating_mul(old_shape[axis]);
            }
            *new_stride = stride;
            (run, stride) = (run / length, stride.saturating_mul(length));
        }
        Ok(reshaped)
    }

    pub fn as_strided<const M: usize>(
        self,
        shape: &[usize],
        strides: &[usize],
        offset: usize,
    ) -> Result<Layout<M>> {
        const CALL: &str = "as_strided";
        // The gaps of a tensor may belong to another borrow.
        if !self.layout.is_contiguous() {
            let problem = format!(
                "has shape {:?} and strides {:?}, but `{CALL}` needs a contiguous tensor; call it \
                 before you narrow or permute",
                self.shape(),
                self.strides()
            );
            return Err(Error::layout("self", problem));
        }
        let [new_shape, new_strides] = padded_pair(CALL, shape, strides)?;
        let (address, owner) = (self.address_after(offset), self.layout.owner);
        let layout = Layout { address, shape: new_shape, strides: new_strides, owner };
        // A stride of 0, or an axis of length 1, would let such counts past the test of bounds.
        let is_huge = |count: usize| count.saturating_mul(self.element_bytes) > isize::MAX as usize;
        if is_huge(product(shape)) || strides.iter().any(|&stride| is_huge(stride)) {
            let problem =
                format!("is {shape:?} with strides {strides:?}, more than can be addressed");
            return refuse(CALL, "shape", problem);
        }
        let span = if layout.is_empty() { 0 } else { layout.span().unwrap_or(usize::MAX) };
        let (has, needs) = (product(self.shape()), span.saturating_add(offset));
        if needs > has {
            let problem = format!(
                "is {strides:?}, with which shape {shape:?} at offset {offset} spans {needs} \
                 elements, but the tensor has {has}; start from a larger tensor"
            );
            return refuse(CALL, "strides", problem);
        }
        if self.is_mutable && layout.may_overlap() {
            return Err(overlap(CALL, "strides", shape, strides));
        }
        Ok(layout)
    }
}

#[cold]
fn overlap(call: &str, argument: &'static str, shape: &[usize], strides: &[usize]) -> Error {
    let problem = format!(
        "of `{call}` may let the elements of a mutable tensor overlap, with shape {shape:?} and \
         strides {strides:?}; each stride must step over all that the smaller strides reach"
    );
    Error::layout(argument, problem)
}
