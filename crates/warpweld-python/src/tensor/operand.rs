//! The tensors of one call, and the changes of shape between PyTorch's habits and the library's.

use pyo3::prelude::*;
use warpweld::{DType, TensorMut, TensorRef};

use crate::error::{raise, refuse};

/// A tensor that a call keeps alive, with the name of its argument.
// A move of one is a call of `memcpy`, which inlining its methods avoids.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    pub name: &'static str,
    pub view: TensorRef<'a>,
}

impl<'a> Operand<'a> {
    /// The same memory as another type of the same size, or another shape within the same elements.
    fn recast(self, dtype: DType, shape: &[usize], strides: &[usize]) -> PyResult<Self> {
        // SAFETY: every caller names only bytes of `self`.
        let view = unsafe { TensorRef::from_raw(self.view.address(), dtype, shape, strides) };
        Ok(Self { view: view.map_err(raise)?, ..self })
    }

    /// Takes `uint8` for `dtype`, if that is a float of one byte. Many engines store those so.
    #[inline(always)]
    pub fn bytes_as(self, dtype: DType) -> PyResult<Self> {
        let is_float = matches!(dtype, DType::E4m3 | DType::E2m1x2 | DType::E8m0);
        if self.view.dtype() == DType::U8 && is_float {
            return self.recast(dtype, self.view.shape(), self.view.strides());
        }
        Ok(self)
    }

    /// The lengths of the one or two axes that count tokens, which come before those named `inner`.
    pub fn token_axes(&self, inner: &[&str]) -> PyResult<&[usize]> {
        let shape = self.view.shape();
        if let leading @ (1 | 2) = shape.len().saturating_sub(inner.len()) {
            return Ok(&shape[..leading]);
        }
        let inner = inner.join(", ");
        let needed = format!("[tokens, {inner}] or [sequences, tokens, {inner}] is needed");
        Err(refuse(self.name, format!("has shape {shape:?}, but {needed}")))
    }

    /// Joins all axes into one.
    #[inline(always)]
    pub fn flat(self) -> PyResult<Self> {
        self.joined(self.view.shape())
    }

    /// Joins the first axes, which must have the lengths `leading`, into one.
    #[inline(always)]
    pub fn joined(self, leading: &[usize]) -> PyResult<Self> {
        if leading.len() == 1 { Ok(self) } else { self.join_several(leading) }
    }

    fn join_several(self, leading: &[usize]) -> PyResult<Self> {
        let (shape, strides) = (self.view.shape(), self.view.strides());
        let Some(rest) = shape.strip_prefix(leading) else {
            let problem = format!("has shape {shape:?}, but its first axes must be {leading:?}");
            return Err(refuse(self.name, problem));
        };
        let view = self.view.reshape(&[&[leading.iter().product()], rest].concat()).map_err(|_| {
            let axes = leading.len();
            let problem = format!(
                "has shape {shape:?} and strides {strides:?}, so its first {axes} axes cannot be \
                 viewed as one; make it contiguous"
            );
            refuse(self.name, problem)
        })?;
        Ok(Self { view, ..self })
    }

    /// Drops the axes after the first `axes`, if they only repeat an element, as those of `expand` do.
    pub fn unexpanded(self, axes: usize) -> PyResult<Self> {
        let (shape, strides) = (self.view.shape(), self.view.strides());
        let repeats = |axis: usize| shape[axis] == 1 || (shape[axis] > 0 && strides[axis] == 0);
        if shape.len() > axes && (axes..shape.len()).all(repeats) {
            return self.recast(self.view.dtype(), &shape[..axes], &strides[..axes]);
        }
        Ok(self)
    }

    pub fn get(self) -> TensorRef<'a> {
        self.view
    }

    /// The tensor for a kernel to write. The argument must be declared as an [`Output`].
    #[inline(always)]
    pub fn get_mut(self) -> TensorMut<'a> {
        let view = self.view;
        // SAFETY: the call keeps the memory alive, and has refused operands that overlap in a way that
        // its kernels cannot take. Ordering other users of the memory is PyTorch's task.
        unsafe { TensorMut::from_raw(view.address(), view.dtype(), view.shape(), view.strides()) }
            .expect("the shape is that of a tensor")
    }
}

/// An argument that a call reads.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a>(pub &'a Operand<'a>);

impl<'a> Input<'a> {
    pub fn get(self) -> TensorRef<'a> {
        self.0.get()
    }
}

/// An argument that a call writes, and may read too. The operator's schema marks it as mutated.
#[derive(Clone, Copy)]
pub(crate) struct Output<'a>(pub &'a Operand<'a>);

impl<'a> Output<'a> {
    pub fn get(self) -> TensorMut<'a> {
        self.0.get_mut()
    }
}
