//! Tensors whose type and number of axes are known only at run time.

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::Range;

use super::{Layout, View, ViewMut};
use crate::{DType, Error, Result, Scalar};

/// The most axes that a tensor can have.
pub(crate) const MAX_AXES: usize = 8;

/// Device memory to be read, with a [`DType`] in place of a [`View`]'s type parameters. Strides count
/// elements.
#[derive(Clone, Copy, Debug)]
pub struct TensorRef<'a> {
    /// The axes from `axes` on have length 1.
    layout: Layout<MAX_AXES>,
    axes: usize,
    dtype: DType,
    borrow: PhantomData<&'a [u8]>,
}

/// Device memory to be written, with a [`DType`] in place of a [`ViewMut`]'s type parameters.
#[derive(Debug)]
pub struct TensorMut<'a>(pub(crate) TensorRef<'a>);

impl<'a> TensorRef<'a> {
    /// Borrows a tensor of up to 8 axes at a device address.
    ///
    /// # Safety
    /// The memory must meet the conditions of [`View::from_raw_strided`].
    pub unsafe fn from_raw(
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        if strides.len() != shape.len() {
            return Err(Error::shape("strides", &[strides.len()], &[shape.len()]));
        }
        let layout =
            Layout { address, shape: padded(shape)?, strides: padded(strides)?, owner: None };
        Ok(Self { layout, axes: shape.len(), dtype, borrow: PhantomData })
    }

    /// The caller chooses the lifetime, which must be that of the layout's borrow.
    #[inline]
    pub(crate) fn new<const N: usize>(layout: Layout<N>, dtype: DType) -> Self {
        const { assert!(N <= MAX_AXES, "a tensor has at most 8 axes") };
        let pad = |values: [usize; N]| from_fn(|axis| values.get(axis).copied().unwrap_or(1));
        let Layout { address, shape, strides, owner } = layout;
        let layout = Layout { address, shape: pad(shape), strides: pad(strides), owner };
        Self { layout, axes: N, dtype, borrow: PhantomData }
    }

    /// The device address of the first element.
    pub fn address(&self) -> u64 {
        self.layout.address
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape[..self.axes]
    }

    /// The distance between neighbouring elements on each axis.
    pub fn strides(&self) -> &[usize] {
        &self.layout.strides[..self.axes]
    }

    /// Keeps only `range` of one axis.
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        if axis >= self.axes {
            let problem = format!("is {axis}, but the tensor has shape {:?}", self.shape());
            return Err(Error::argument("axis", problem));
        }
        Ok(Self { layout: self.layout.narrow(axis, range, self.dtype.bytes())?, ..self })
    }

    /// Gives the same elements another shape, as [`View::reshape`] does.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        Ok(Self { layout: self.layout.reshape(padded(shape)?)?, axes: shape.len(), ..self })
    }

    /// The layout with every axis that a tensor can have. Those that this one lacks come last, and
    /// have length 1.
    pub(crate) fn padded_layout(&self) -> &Layout<MAX_AXES> {
        &self.layout
    }

    /// Refuses a tensor of another type than `dtype`.
    #[inline]
    pub(crate) fn require_dtype(&self, argument: &'static str, dtype: DType) -> Result<()> {
        if self.dtype == dtype { Ok(()) } else { Err(self.dtype.unexpected(argument, &[dtype])) }
    }

    /// The layout of a tensor that must have `N` axes, and elements of `dtype`.
    #[inline]
    pub(crate) fn layout<const N: usize>(
        &self,
        argument: &'static str,
        dtype: DType,
    ) -> Result<Layout<N>> {
        self.require_dtype(argument, dtype)?;
        if self.axes != N {
            let problem = format!("has shape {:?}, but must have {N} axes", self.shape());
            return Err(Error::argument(argument, problem));
        }
        let Layout { address, shape, strides, owner } = self.layout;
        let first = |values: [usize; MAX_AXES]| from_fn(|axis| values[axis]);
        Ok(Layout { address, shape: first(shape), strides: first(strides), owner })
    }
}

impl<'a> TensorMut<'a> {
    /// Borrows a tensor of up to 8 axes at a device address.
    ///
    /// # Safety
    /// The memory must meet the conditions of [`ViewMut::from_raw_strided`].
    pub unsafe fn from_raw(
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        // SAFETY: the caller has promised exclusive access, which is more than a reader needs.
        unsafe { TensorRef::from_raw(address, dtype, shape, strides) }.map(Self)
    }

    /// Lends the tensor for reading, or for a look at its type and shape.
    pub fn as_ref(&self) -> TensorRef<'_> {
        let owner = self.0.layout.owner.map(|owner| owner.read_only());
        TensorRef { layout: Layout { owner, ..self.0.layout }, ..self.0 }
    }

    /// Lends the tensor to one call, so that it can be used again afterwards.
    pub fn reborrow(&mut self) -> TensorMut<'_> {
        TensorMut(self.0)
    }

    /// Keeps only `range` of one axis.
    pub fn narrow(self, axis: usize, range: Range<usize>) -> Result<Self> {
        self.0.narrow(axis, range).map(Self)
    }

    /// Gives the same elements another shape, as [`View::reshape`] does.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.0.reshape(shape).map(Self)
    }
}

impl<'a, T: Scalar, const N: usize> From<View<'a, T, N>> for TensorRef<'a> {
    #[inline]
    fn from(view: View<'a, T, N>) -> Self {
        Self::new(view.layout, T::DTYPE)
    }
}

impl<'a, T: Scalar, const N: usize> From<ViewMut<'a, T, N>> for TensorMut<'a> {
    #[inline]
    fn from(view: ViewMut<'a, T, N>) -> Self {
        Self(TensorRef::new(view.layout, T::DTYPE))
    }
}

fn padded(values: &[usize]) -> Result<[usize; MAX_AXES]> {
    if values.len() > MAX_AXES {
        let problem = format!("has {} axes, but a tensor has at most {MAX_AXES}", values.len());
        return Err(Error::argument("shape", problem));
    }
    Ok(from_fn(|axis| values.get(axis).copied().unwrap_or(1)))
}
