//! Checks a call's tensors, and turns them into the operands of a kernel.

use bytemuck::Zeroable;
use warpweld_kernels::element::PACK;
use warpweld_kernels::fused::Shape;
use warpweld_kernels::matrix::Matrix;
use warpweld_simt::global::{DevPtr, Line};

use crate::device::Uses;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::tensor::{MAX_AXES, TensorRef, product};

/// What a kernel does to an operand.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// Checks the tensors of a call whose matrices all have one shape. The last axis is a row.
pub(crate) struct Operands<'a> {
    uses: &'a Uses,
    shape: [usize; MAX_AXES],
    axes: usize,
    /// Whether every pack so far can be moved with vector accesses.
    aligned: bool,
    /// The size of an element that has no [`DType`], if the call only copies such elements.
    opaque_bytes: Option<usize>,
}

impl<'a> Operands<'a> {
    /// Starts checking a call whose matrices have `shape`, which is that of `argument`.
    #[inline]
    pub fn new(uses: &'a Uses, argument: &'static str, shape: &[usize]) -> Result<Self> {
        if !(1..=MAX_AXES).contains(&shape.len()) {
            let problem = format!("has {} axes, but needs 1 to {MAX_AXES}", shape.len());
            return Err(Error::argument(argument, problem));
        }
        let padded = std::array::from_fn(|axis| shape.get(axis).copied().unwrap_or(1));
        Ok(Self { uses, shape: padded, axes: shape.len(), aligned: true, opaque_bytes: None })
    }

    /// Takes every element to have `element_bytes` bytes, whatever its dtype, and lets it lie at any
    /// address. This serves kernels that only copy.
    pub fn opaque(self, element_bytes: usize) -> Self {
        Self { opaque_bytes: Some(element_bytes), ..self }
    }

    fn element_bytes(&self, dtype: DType) -> usize {
        self.opaque_bytes.unwrap_or(dtype.bytes())
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.axes]
    }

    pub fn columns(&self) -> usize {
        self.shape[self.axes - 1]
    }

    /// The product of all axes but the last.
    pub fn rows(&self) -> usize {
        product(&self.shape[..self.axes - 1])
    }

    /// The extent and alignment of the matrices checked so far. Counts beyond 32 bits saturate.
    pub fn kernel_shape(&self) -> Shape {
        shape(self.rows(), self.columns(), self.aligned)
    }

    /// Checks a matrix of the call's shape. One that is not given becomes a null matrix.
    #[inline]
    pub fn matrix(
        &mut self,
        name: &'static str,
        tensor: Option<&TensorRef<'_>>,
        dtype: DType,
        access: Access,
    ) -> Result<Matrix> {
        tensor.map_or(Ok(Matrix::zeroed()), |tensor| self.packed(name, tensor, dtype, 1, access))
    }

    /// Checks a matrix that holds `per_element` values in each element.
    pub fn packed(
        &mut self,
        name: &'static str,
        tensor: &TensorRef<'_>,
        dtype: DType,
        per_element: usize,
        access: Access,
    ) -> Result<Matrix> {
        debug_assert!(
            access == Access::Read || tensor.padded_layout().owner.is_none_or(|it| it.writes()),
            "`{name}` is written, but its buffer would be ordered as if it were only read"
        );
        let mut shape = self.shape;
        shape[self.axes - 1] = self.columns().div_ceil(per_element);
        self.tensor(name, tensor, dtype, &shape[..self.axes])?;
        let (stride, bytes) = (row_stride(name, tensor, access)?, self.element_bytes(dtype));
        Ok(self.strided(tensor.address(), stride * bytes, PACK * bytes / per_element))
    }

    /// Checks a vector that is as long as a row, and serves every row.
    #[inline]
    pub fn weights(
        &mut self,
        name: &'static str,
        tensor: Option<&TensorRef<'_>>,
        dtype: DType,
    ) -> Result<Matrix> {
        let Some(tensor) = tensor else { return Ok(Matrix::zeroed()) };
        self.tensor(name, tensor, dtype, &[self.columns()])?;
        Ok(self.strided(tensor.address(), 0, PACK * dtype.bytes()))
    }

    /// Checks a vector of `len` 32-bit elements. One that is not given becomes a null pointer.
    #[inline]
    pub fn words(
        &self,
        name: &'static str,
        tensor: Option<&TensorRef<'_>>,
        dtype: DType,
        len: usize,
    ) -> Result<DevPtr<u32>> {
        let Some(tensor) = tensor else { return Ok(DevPtr::NULL) };
        self.tensor(name, tensor, dtype, &[len]).map(|()| DevPtr::new(tensor.address()))
    }

    /// Checks what every argument needs: the call's device, this type and shape, and a dense last axis
    /// at a real address. This is also where the call learns which buffers it uses.
    pub fn tensor(
        &self,
        name: &'static str,
        tensor: &TensorRef<'_>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<()> {
        let layout = tensor.padded_layout();
        self.uses.add(name, layout.owner)?;
        tensor.require_dtype(name, dtype)?;
        if tensor.shape() != shape {
            return Err(Error::shape(name, tensor.shape(), shape));
        }
        let (address, strides, bytes) =
            (layout.address, tensor.strides(), self.element_bytes(dtype));
        let problem = if layout.is_empty() {
            return Ok(());
        } else if shape.last() > Some(&1) && strides.last() != Some(&1) {
            format!("has strides {strides:?}, but the last must be 1; make it contiguous")
        } else if address == 0 {
            "is a null pointer".into()
        } else if self.opaque_bytes.is_none() && !address.is_multiple_of(bytes as u64) {
            format!("starts at {address:#x}, which is not a multiple of its element size, {bytes}")
        } else if layout.end(bytes).is_none() {
            format!("has strides {strides:?}, which reach beyond the address space")
        } else {
            return Ok(());
        };
        Err(Error::layout(name, problem))
    }

    /// Describes a checked tensor to a kernel, and takes note if its packs are not aligned.
    pub fn strided(&mut self, address: u64, row_bytes: usize, pack_bytes: usize) -> Matrix {
        let (row_bytes, widest) = (row_bytes as u64, pack_bytes.min(size_of::<Line>()) as u64);
        self.aligned &= (address | row_bytes).is_multiple_of(widest);
        Matrix { base: DevPtr::new(address), row_bytes }
    }
}

/// The extent of a matrix, for a kernel. Counts beyond 32 bits saturate.
pub(crate) fn shape(rows: usize, columns: usize, aligned: bool) -> Shape {
    let narrow = |count: usize| count.try_into().unwrap_or(u32::MAX);
    Shape {
        rows: narrow(rows),
        tail: (columns.wrapping_sub(1) % PACK + 1) as u32,
        packs: narrow(columns.div_ceil(PACK)),
        whole_packs: if aligned { narrow(columns / PACK) } else { 0 },
        ..Shape::zeroed()
    }
}

/// The distance between neighbouring rows, which must be the same for all, or 0 for fewer than two rows.
fn row_stride(name: &'static str, tensor: &TensorRef<'_>, access: Access) -> Result<usize> {
    let (shape, strides) = (tensor.shape(), tensor.strides());
    let (last, is_empty) = (shape.len() - 1, shape.contains(&0));
    let columns = shape[last];
    let mut axes = (0..last).rev().filter(|&axis| shape[axis] > 1 && !is_empty);
    let Some(inner) = axes.next() else { return Ok(0) };
    let (stride, mut below) = (strides[inner], inner);
    if access == Access::Write && stride < columns {
        let problem = format!("has a row stride of {stride}, so its rows of {columns} overlap");
        return Err(Error::layout(name, problem));
    }
    for axis in axes {
        let needed = strides[below].saturating_mul(shape[below]);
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
