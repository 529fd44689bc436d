//! The address, shape and strides of a tensor, apart from its type and its borrow.

use std::ops::Range;

use crate::device::Owner;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout<const N: usize> {
    pub address: u64,
    pub shape: [usize; N],
    pub strides: [usize; N],
    /// Unknown for memory that the library did not allocate.
    pub owner: Option<Owner>,
}

impl<const N: usize> Layout<N> {
    pub(crate) fn contiguous(address: u64, shape: [usize; N], owner: Option<Owner>) -> Self {
        let mut strides = [1usize; N];
        for axis in (1..N).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
        }
        Self { address, shape, strides, owner }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The address after the last element, unless that overflows.
    pub(crate) fn end(&self, element_bytes: usize) -> Option<u64> {
        let mut elements = 1usize;
        for (length, stride) in self.shape.into_iter().zip(self.strides) {
            elements = elements.checked_add(length.saturating_sub(1).checked_mul(stride)?)?;
        }
        self.address.checked_add(elements.checked_mul(element_bytes)? as u64)
    }

    pub(super) fn narrow(
        mut self,
        axis: usize,
        range: Range<usize>,
        element_bytes: usize,
    ) -> Result<Self> {
        let shape = self.shape;
        if shape.get(axis).is_none_or(|&length| range.start > range.end || range.end > length) {
            let problem = format!("is {range:?} on axis {axis}, which is not within {shape:?}");
            return Err(Error::argument("range", problem));
        }
        let skipped = range.start.saturating_mul(self.strides[axis]).saturating_mul(element_bytes);
        self.address = self.address.saturating_add(skipped as u64);
        self.shape[axis] = range.len();
        Ok(self)
    }

    pub(super) fn reshape<const M: usize>(self, shape: [usize; M]) -> Result<Layout<M>> {
        let (has, needs) = (product(&self.shape), product(&shape));
        if has != needs {
            let problem = format!("is {shape:?}, which has {needs} elements, but there are {has}");
            return Err(Error::argument("shape", problem));
        }
        let mut reshaped = Layout::contiguous(self.address, shape, self.owner);
        // Each view of a buffer comes this way, and is spared the divisions below.
        if self.is_empty() || self.strides[..] == [1] {
            return Ok(reshaped);
        }
        let mut axes = (0..N).rev().filter(|&axis| self.shape[axis] > 1);
        // The equally spaced elements that no new axis has taken yet.
        let (mut run, mut stride) = (1usize, 1usize);
        for (length, new_stride) in shape.into_iter().zip(&mut reshaped.strides).rev() {
            while let Some(axis) = (!run.is_multiple_of(length)).then(|| axes.next()).flatten() {
                if run == 1 {
                    stride = self.strides[axis];
                } else if self.strides[axis] != stride.saturating_mul(run) {
                    let problem = format!(
                        "has strides {:?}, with gaps that shape {shape:?} cannot express",
                        self.strides
                    );
                    return Err(Error::layout("view", problem));
                }
                run = run.saturating_mul(self.shape[axis]);
            }
            *new_stride = stride;
            (run, stride) = (run / length, stride.saturating_mul(length));
        }
        Ok(reshaped)
    }

    /// All elements as one axis, if they are contiguous.
    pub(crate) fn flat(self, name: &'static str) -> Result<Layout<1>> {
        let (len, strides) = (product(&self.shape), self.strides);
        let dense = Self::contiguous(self.address, self.shape, self.owner).strides;
        if len > 0 && (0..N).any(|axis| self.shape[axis] > 1 && strides[axis] != dense[axis]) {
            let problem = format!("has strides {strides:?}, but must be contiguous: {dense:?}");
            return Err(Error::layout(name, problem));
        }
        Ok(Layout::contiguous(self.address, [len], self.owner))
    }
}

/// The number of elements in a tensor of this shape. It saturates.
pub(crate) fn product(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &axis| count.saturating_mul(axis))
}
