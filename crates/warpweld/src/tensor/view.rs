//! Tensors whose element type and number of axes are type parameters.

use std::marker::PhantomData;
use std::ops::Range;

use super::layout::Layout;
use super::transform::Transform;
use crate::error::Result;
use crate::ordering::Owner;

/// A borrowed tensor in device memory that kernels read. It has `N` axes, and its strides count
/// elements.
///
/// A view comes from [`Buffer::view`](crate::Buffer::view), or from an engine's pointer through
/// [`from_raw`](Self::from_raw). Its methods only compute addresses and strides, and copy no data.
///
/// ```
/// # use warpweld::*;
/// # let device = Simulator::new(0)?.device();
/// let buffer = device.zeros::<bf16>(4 * 6)?;
/// let columns = buffer.view([4, 6])?.narrow(1, 2..5)?.transpose(0, 1)?;
/// assert_eq!((columns.shape(), columns.strides()), ([3, 4], [1, 6]));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T, const N: usize> {
    pub(crate) layout: Layout<N>,
    borrow: PhantomData<&'a [T]>,
}

/// A borrowed tensor in device memory that kernels write. It has the methods of a [`View`].
///
/// ```
/// # use warpweld::*;
/// # let device = Simulator::new(0)?.device();
/// // A mixer's input projection holds z, xBC and dt side by side.
/// let mut projection = device.zeros::<bf16>(3 * 164)?;
/// let (z, rest) = projection.view_mut([3, 164])?.split_at(1, 64)?;
/// let (xbc, dt) = rest.split_at(1, 96)?;
/// assert_eq!([z.shape(), xbc.shape(), dt.shape()], [[3, 64], [3, 96], [3, 4]]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct ViewMut<'a, T, const N: usize> {
    pub(crate) layout: Layout<N>,
    borrow: PhantomData<&'a mut [T]>,
}

macro_rules! view_methods {
    ($view:ident, is_mutable: $is_mutable:literal) => {
        impl<'a, T, const N: usize> $view<'a, T, N> {
            pub(crate) fn new(layout: Layout<N>) -> Self {
                Self { layout, borrow: PhantomData }
            }

            fn transform(self) -> Transform<N> {
                let (layout, element_bytes) = (self.layout, size_of::<T>());
                Transform { layout, axes: N, element_bytes, is_mutable: $is_mutable }
            }

            /// Borrows a contiguous, row-major tensor at a device address.
            ///
            /// # Safety
            /// The memory must meet the conditions of [`Self::from_raw_strided`].
            pub unsafe fn from_raw(address: u64, shape: [usize; N]) -> Self {
                Self::new(Layout::contiguous(address, shape, None))
            }

            /// Borrows a tensor at a device address.
            ///
            /// # Safety
            /// - The device that is given the view must be able to reach the memory until the work
            ///   that uses the view has finished.
            /// - Meanwhile nothing else may write the memory, nor read it if that work writes it.
            /// - Two arguments of one call may share elements only where the operation allows it.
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

            /// The distance, in elements, between neighbours on each axis.
            pub fn strides(&self) -> [usize; N] {
                self.layout.strides
            }

            /// Keeps only `range` of one axis.
            #[doc(alias = "slice")]
            pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
                self.transform().narrow(axis, range).map(Self::new)
            }

            /// Cuts one axis in two: the indices before `index`, and the indices from it on.
            ///
            /// The parts share no element, so one call may read one part and write the other. Streams
            /// are still ordered as if each part were the whole buffer.
            #[doc(alias = "split", alias = "chunk")]
            pub fn split_at(self, axis: usize, index: usize) -> Result<(Self, Self)> {
                Ok(self.transform().split_at(axis, index)?.map(Self::new).into())
            }

            /// Swaps two axes.
            pub fn transpose(self, first: usize, second: usize) -> Result<Self> {
                self.transform().transpose(first, second).map(Self::new)
            }

            /// Reorders the axes. Axis `i` of the result is axis `order[i]` of this view.
            pub fn permute(self, order: [usize; N]) -> Result<Self> {
                self.transform().permute(&order).map(Self::new)
            }

            /// Gives the same elements, in the same order, another shape. Any axis can be split, and
            /// axes can be joined if there are no gaps between them.
            pub fn reshape<const M: usize>(self, shape: [usize; M]) -> Result<$view<'a, T, M>> {
                self.transform().reshape(&shape).map($view::new)
            }

            /// Lays any shape and strides over a contiguous view, starting `offset` elements in.
            ///
            /// The result must lie within this view. A [`View`] may repeat elements, as a stride of 0
            /// does, but a [`ViewMut`] is refused if its elements may overlap.
            pub fn as_strided<const M: usize>(
                self,
                shape: [usize; M],
                strides: [usize; M],
                offset: usize,
            ) -> Result<$view<'a, T, M>> {
                self.transform().as_strided(&shape, &strides, offset).map($view::new)
            }
        }
    };
}

view_methods!(View, is_mutable: false);
view_methods!(ViewMut, is_mutable: true);

impl<T, const N: usize> ViewMut<'_, T, N> {
    /// Lends the view for reading.
    pub fn as_view(&self) -> View<'_, T, N> {
        View::new(Layout { owner: self.layout.owner.map(Owner::read_only), ..self.layout })
    }

    /// Lends the view to one call, so that it can be used again afterwards.
    pub fn reborrow(&mut self) -> ViewMut<'_, T, N> {
        ViewMut::new(self.layout)
    }
}
