//! Typed, strided windows on device memory.

use std::marker::PhantomData;
use std::ops::Range;

use super::Layout;
use crate::Result;
use crate::device::Owner;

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
