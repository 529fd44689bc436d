//! What every operation checks of its views, on their way to becoming a kernel's operands.

use bytemuck::Zeroable;
use warpweld_kernels::element::PACK;
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::row::Shape;
use warpweld_simt::global::{DevPtr, Line};

pub(crate) use super::operands::{Access, shape};
use crate::device::Uses;
use crate::tensor::Layout;
pub(crate) use crate::tensor::product;
use crate::{Error, Result};

/// For a call on tensors of one shape, whose last axis is a row.
pub(crate) struct Checker<'a, const N: usize> {
    uses: &'a Uses,
    pub shape: [usize; N],
    /// Whether every pack so far can be moved in wide accesses.
    aligned: bool,
    /// Whether elements are only copied, and so may lie at any address.
    bytewise: bool,
}

impl<'a, const N: usize> Checker<'a, N> {
    pub fn new(uses: &'a Uses, shape: [usize; N]) -> Self {
        const { assert!(N > 0, "a tensor needs an axis") };
        Self { uses, shape, aligned: true, bytewise: false }
    }

    pub fn bytewise(self) -> Self {
        Self { bytewise: true, ..self }
    }

    pub fn columns(&self) -> usize {
        self.shape[N - 1]
    }

    /// In all axes but the last.
    pub fn rows(&self) -> usize {
        product(&self.shape[..N - 1])
    }

    /// The extent of the matrices that were checked. Counts beyond 32 bits saturate.
    pub fn walked(&self) -> Shape {
        shape(self.rows(), self.columns(), self.aligned)
    }

    pub fn matrix<E>(
        &mut self,
        name: &'static str,
        view: Option<Layout<N>>,
        access: Access,
    ) -> Result<Matrix> {
        view.map_or(Ok(Matrix::zeroed()), |view| self.packed::<E>(name, view, 1, access))
    }

    /// A matrix with `per_element` values in each `E`.
    pub fn packed<E>(
        &mut self,
        name: &'static str,
        view: Layout<N>,
        per_element: usize,
        access: Access,
    ) -> Result<Matrix> {
        let mut shape = self.shape;
        shape[N - 1] /= per_element;
        self.tensor(name, &view, shape, size_of::<E>())?;
        let stride = row_stride(name, &view, access)?;
        Ok(self.strided(view.address, stride * size_of::<E>(), PACK * size_of::<E>() / per_element))
    }

    /// A vector that serves every row.
    pub fn weights<E>(&mut self, name: &'static str, view: Option<Layout<1>>) -> Result<Matrix> {
        let Some(view) = view else { return Ok(Matrix::zeroed()) };
        self.tensor(name, &view, [self.columns()], size_of::<E>())?;
        Ok(self.strided(view.address, 0, PACK * size_of::<E>()))
    }

    /// A vector of 32-bit elements, or null if it is not given.
    pub fn words(
        &self,
        name: &'static str,
        view: Option<Layout<1>>,
        len: usize,
    ) -> Result<DevPtr<u32>> {
        let Some(view) = view else { return Ok(DevPtr::NULL) };
        self.tensor(name, &view, [len], size_of::<u32>()).map(|()| DevPtr::new(view.address))
    }

    /// What holds for every argument: its device, its shape, and a dense last axis at a real address.
    /// This is also where the call learns which buffers it uses.
    pub fn tensor<const M: usize>(
        &self,
        name: &'static str,
        view: &Layout<M>,
        shape: [usize; M],
        element_bytes: usize,
    ) -> Result<()> {
        self.uses.add(name, view.owner)?;
        if view.shape != shape {
            return Err(Error::shape(name, &view.shape, &shape));
        }
        let (address, strides, bytes) = (view.address, view.strides, element_bytes);
        let problem = if view.is_empty() {
            return Ok(());
        } else if shape[M - 1] > 1 && strides[M - 1] != 1 {
            format!("has strides {strides:?}, but the last must be 1; make it contiguous")
        } else if address == 0 {
            "is a null pointer".into()
        } else if !self.bytewise && !address.is_multiple_of(bytes as u64) {
            format!("starts at {address:#x}, which is not a multiple of its element size, {bytes}")
        } else if view.end(bytes).is_none() {
            format!("has strides {strides:?}, which reach beyond the address space")
        } else {
            return Ok(());
        };
        Err(Error::layout(name, problem))
    }

    fn strided(&mut self, address: u64, row_bytes: usize, pack_bytes: usize) -> Matrix {
        let (row_bytes, widest) = (row_bytes as u64, pack_bytes.min(size_of::<Line>()) as u64);
        self.aligned &= (address | row_bytes).is_multiple_of(widest);
        Matrix { base: DevPtr::new(address), row_bytes }
    }
}

/// The one distance between all neighbouring rows, or 0 if there are none.
fn row_stride<const N: usize>(
    name: &'static str,
    view: &Layout<N>,
    access: Access,
) -> Result<usize> {
    let (columns, strides) = (view.shape[N - 1], view.strides);
    let mut axes = (0..N - 1).rev().filter(|&axis| view.shape[axis] > 1 && !view.is_empty());
    let Some(inner) = axes.next() else { return Ok(0) };
    let (stride, mut below) = (strides[inner], inner);
    if access == Access::Write && stride < columns {
        let problem = format!("has a row stride of {stride}, so its rows of {columns} overlap");
        return Err(Error::layout(name, problem));
    }
    for axis in axes {
        let needed = strides[below].saturating_mul(view.shape[below]);
        if strides[axis] != needed {
            let problem = format!(
                "has strides {strides:?}, but that of axis {axis} must be {needed}, so that all \
                 rows are equally far apart"
            );
            return Err(Error::layout(name, problem));
        }
        below = axis;
    }
    Ok(stride)
}
