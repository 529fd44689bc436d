//! The address, shape and strides of a tensor, without its element type or its borrow.

use crate::error::{Error, Result};
use crate::ordering::Owner;

/// Where the elements of a tensor with `N` axes lie in device memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout<const N: usize> {
    /// The device address of the first element.
    pub address: u64,
    /// The length of each axis.
    pub shape: [usize; N],
    /// The distance, in elements, between neighbours on each axis.
    pub strides: [usize; N],
    /// The buffer that holds the elements, or `None` for memory that the library did not allocate.
    pub owner: Option<Owner>,
}

impl<const N: usize> Layout<N> {
    /// Lays a tensor out in row-major order, with no gaps.
    #[inline]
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

    /// Whether the elements lie in row-major order, with no gaps.
    pub(crate) fn is_contiguous(&self) -> bool {
        let dense = Self::contiguous(self.address, self.shape, None).strides;
        self.is_empty()
            || (0..N).all(|axis| self.shape[axis] == 1 || self.strides[axis] == dense[axis])
    }

    /// Whether two indices may name one element. The test is conservative: it passes a tensor only if
    /// each stride steps over all the elements that the smaller strides reach.
    pub(crate) fn may_overlap(&self) -> bool {
        if self.is_empty() {
            return false;
        }
        let mut axes: [_; N] = std::array::from_fn(|axis| (self.strides[axis], self.shape[axis]));
        axes.sort_unstable();
        let mut reached = 1usize;
        for (stride, length) in axes.into_iter().filter(|&(_, length)| length > 1) {
            if stride < reached {
                return true;
            }
            reached = reached.saturating_add(stride.saturating_mul(length - 1));
        }
        false
    }

    /// The number of elements from the first to the last, gaps included, unless that overflows.
    pub(super) fn span(&self) -> Option<usize> {
        let mut elements = 1usize;
        for (length, stride) in self.shape.into_iter().zip(self.strides) {
            // Most of an untyped tensor's axes are padding, and every launch comes here for each operand.
            if length > 1 {
                elements = elements.checked_add((length - 1).checked_mul(stride)?)?;
            }
        }
        Some(elements)
    }

    /// The address after the last element, unless that overflows.
    pub(crate) fn end(&self, element_bytes: usize) -> Option<u64> {
        self.address.checked_add(self.span()?.checked_mul(element_bytes)? as u64)
    }

    /// Joins all axes into one. The argument `name` is refused unless it is contiguous.
    pub(crate) fn flat(self, name: &'static str) -> Result<Layout<1>> {
        if !self.is_contiguous() {
            let (strides, dense) = (self.strides, Self::contiguous(0, self.shape, None).strides);
            let problem = format!("has strides {strides:?}, but must be contiguous: {dense:?}");
            return Err(Error::layout(name, problem));
        }
        Ok(Layout::contiguous(self.address, [product(&self.shape)], self.owner))
    }
}

/// The number of elements in a tensor of this shape, or `usize::MAX` if that overflows.
#[inline]
pub(crate) fn product(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &axis| count.saturating_mul(axis))
}
