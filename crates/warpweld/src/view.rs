//! Typed, strided windows on device memory.

use std::marker::PhantomData;
use std::ops::Range;

use crate::check::product;
use crate::device::Owner;
use crate::{Error, Result};

/// Device memory to be read, as an `N`-dimensional tensor. Strides count elements.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T, const N: usize> {
    pub(crate) layout: Layout<N>,
    borrow: PhantomData<&'a [T]>,
}

/// Device memory to be written, as an `N`-dimensional tensor. Strides count elements.
#[derive(Debug)]
pub struct ViewMut<'a, T, const N: usize> {
    pub(crate) layout: Layout<N>,
    borrow: PhantomData<&'a mut [T]>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout<const N: usize> {
    pub address: u64,
    pub shape: [usize; N],
    pub strides: [usize; N],
    /// Unknown for memory that the library did not allocate.
    pub owner: Option<Owner>,
}

macro_rules! views {
    ($($view:ident),*) => {$(
        impl<'a, T, const N: usize> $view<'a, T, N> {
            pub(crate) fn new(layout: Layout<N>) -> Self {
                Self { layout, borrow: PhantomData }
            }

            /// Borrows a contiguous, row-major tensor at a device address.
            ///
            /// # Safety
            /// As for [`Self::from_raw_strided`].
            pub unsafe fn from_raw(address: u64, shape: [usize; N]) -> Self {
                Self::new(Layout::contiguous(address, shape, None))
            }

            /// Borrows a tensor at a device address.
            ///
            /// # Safety
            /// The memory must be reachable from the device that is given the view, and stay so
            /// until that work is done. Meanwhile nothing else may write it, nor read it if it is
            /// being written. Two arguments of one call may share elements only where that
            /// operation allows it.
            pub unsafe fn from_raw_strided(
                address: u64,
                shape: [usize; N],
                strides: [usize; N],
            ) -> Self {
                Self::new(Layout { address, shape, strides, owner: None })
            }

            /// The device address of the first element.
            pub fn address(&self) -> u64 {
                self.layout.address
            }

            /// The length of each axis.
            pub fn shape(&self) -> [usize; N] {
                self.layout.shape
            }

            /// The distance between neighbours on each axis.
            pub fn strides(&self) -> [usize; N] {
                self.layout.strides
            }

            /// Keeps only `range` of one axis.
            pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
                self.layout.narrow(axis, range, size_of::<T>()).map(Self::new)
            }

            /// Gives the same elements, in the same order, another shape. Any axis can be split;
            /// axes can be joined if there are no gaps between them.
            pub fn reshape<const M: usize>(self, shape: [usize; M]) -> Result<$view<'a, T, M>> {
                self.layout.reshape(shape).map($view::new)
            }
        }
    )*};
}

views!(View, ViewMut);

impl<T, const N: usize> ViewMut<'_, T, N> {
    /// Lends the view for reading.
    pub fn as_view(&self) -> View<'_, T, N> {
        View::new(Layout { owner: self.layout.owner.map(Owner::read_only), ..self.layout })
    }

    /// Lends the view for one use, so that it can be used again.
    pub fn reborrow(&mut self) -> ViewMut<'_, T, N> {
        ViewMut::new(self.layout)
    }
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

    fn narrow(mut self, axis: usize, range: Range<usize>, element_bytes: usize) -> Result<Self> {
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

    fn reshape<const M: usize>(self, shape: [usize; M]) -> Result<Layout<M>> {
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

#[cfg(test)]
mod tests {
    use super::*;

    fn matrix() -> View<'static, f32, 2> {
        View::new(Layout::contiguous(1000, [4, 6], None))
    }

    #[test]
    fn narrowing_moves_the_start_and_keeps_the_strides() {
        let window = matrix().narrow(0, 1..3).unwrap().narrow(1, 2..5).unwrap();
        assert_eq!((window.address(), window.shape(), window.strides()), (1032, [2, 3], [6, 1]));
        assert!(matrix().narrow(1, 2..7).is_err() && matrix().narrow(2, 0..0).is_err());
    }

    #[test]
    fn reshaping_keeps_the_elements_and_their_order() {
        assert_eq!(matrix().reshape([2, 3, 4]).unwrap().strides(), [12, 4, 1]);
        assert!(matrix().reshape([25]).is_err() && matrix().reshape([usize::MAX, 2]).is_err());
        assert!(matrix().narrow(1, 0..3).unwrap().reshape([12]).is_err());
        let columns = matrix().narrow(1, 2..6).unwrap();
        assert_eq!(columns.reshape([2, 2, 2, 2]).unwrap().strides(), [12, 6, 2, 1]);
        assert_eq!(columns.reshape([4, 1, 4]).unwrap().strides(), [6, 4, 1]);
        assert!(columns.reshape([2, 8]).is_err());
        assert_eq!(matrix().reshape([3, 8]).unwrap().strides(), [8, 1]);
        let (flat, column) =
            (matrix().reshape([24]), matrix().narrow(1, 0..1).unwrap().reshape([4]));
        assert_eq!(flat.unwrap().reshape([2, 1, 12]).unwrap().strides(), [12, 12, 1]);
        assert_eq!(column.unwrap().reshape([2, 2]).unwrap().strides(), [12, 6]);
    }
}
