//! Checks the tensors of a recurrent layer, which have strides by token and by head.

use bytemuck::Zeroable;
use warpweld_kernels::recurrent::floats::{FloatType, FloatVector};
use warpweld_kernels::recurrent::tensor::HeadTensor;
use warpweld_simt::global::DevPtr;

use crate::dtype::{DType, ElementType};
use crate::error::{Error, Result};
use crate::ops::operands::Operands;
use crate::tensor::{Layout, TensorMut, TensorRef};

/// The most tokens, rows, slots or CTAs in a call. Kernels count in 31 bits, and need a margin to round up.
const MAX_COUNT: usize = (1 << 31) - 1024;
/// The size in bytes of a vector access, to which states and other dense operands must be aligned.
pub(crate) const ALIGNMENT: u64 = 16;

/// Narrows a count for a kernel, or refuses it. `what` says what `argument` has too many of.
#[inline]
pub(crate) fn kernel_count(argument: &'static str, what: &str, count: usize) -> Result<u32> {
    if count > MAX_COUNT {
        let problem = format!("needs {count} {what}, but the most is {MAX_COUNT}; split the batch");
        return Err(Error::argument(argument, problem));
    }
    Ok(count as u32)
}

/// Refuses activations of a type that tensor cores do not multiply.
#[inline]
pub(crate) fn require_half(argument: &'static str, dtype: DType) -> Result<DType> {
    match dtype {
        DType::F16 | DType::Bf16 => Ok(dtype),
        _ => Err(dtype.unexpected(argument, &[DType::F16, DType::Bf16])),
    }
}

/// Names a float type to a kernel, and refuses any other type.
#[inline]
pub(crate) fn float_type(argument: &'static str, dtype: DType) -> Result<FloatType> {
    Ok(match ElementType::of(argument, dtype)? {
        ElementType::F32 => FloatType::F32,
        ElementType::Bf16 => FloatType::BF16,
        ElementType::F16 => FloatType::F16,
    })
}

/// Checks a contiguous tensor of any float type. One that is not given becomes a null vector.
#[inline]
pub(crate) fn float_vector<const N: usize>(
    operands: &Operands<'_>,
    name: &'static str,
    tensor: Option<&TensorRef<'_>>,
    shape: [usize; N],
) -> Result<FloatVector> {
    let dtype = tensor.map_or(DType::F32, TensorRef::dtype);
    let element = float_type(name, dtype)?;
    Ok(FloatVector { base: contiguous(operands, name, tensor, dtype, shape)?, element, padding: 0 })
}

/// Checks a tensor that may have any strides, even on its last axis.
pub(crate) fn strided<const N: usize>(
    operands: &Operands<'_>,
    name: &'static str,
    layout: &Layout<N>,
    dtype: DType,
    shape: [usize; N],
) -> Result<()> {
    if layout.end(dtype.bytes()).is_none() {
        let problem =
            format!("has strides {:?}, which reach beyond the address space", layout.strides);
        return Err(Error::layout(name, problem));
    }
    let dense = Layout::contiguous(layout.address, layout.shape, layout.owner);
    operands.tensor(name, &TensorRef::new(dense, dtype), dtype, &shape)
}

/// Checks a contiguous tensor. One that is not given becomes a null pointer.
#[inline]
pub(crate) fn contiguous<E, const N: usize>(
    operands: &Operands<'_>,
    name: &'static str,
    tensor: Option<&TensorRef<'_>>,
    dtype: DType,
    shape: [usize; N],
) -> Result<DevPtr<E>> {
    let Some(tensor) = tensor else { return Ok(DevPtr::NULL) };
    operands.tensor(name, tensor, dtype, &shape)?;
    Ok(DevPtr::new(tensor.layout::<N>(name, dtype)?.flat(name)?.address))
}

/// Checks an input of `[tokens, heads, channels]` whose last axis is dense. One that is not given becomes
/// a null tensor.
#[inline]
pub(crate) fn head_input(
    operands: &Operands<'_>,
    name: &'static str,
    tensor: Option<&TensorRef<'_>>,
    dtype: DType,
    shape: [usize; 3],
) -> Result<HeadTensor> {
    let Some(tensor) = tensor else { return Ok(HeadTensor::zeroed()) };
    operands.tensor(name, tensor, dtype, &shape)?;
    let [token_bytes, head_bytes, _] = byte_strides(&tensor.layout(name, dtype)?, dtype);
    Ok(HeadTensor { base: DevPtr::new(tensor.address()), token_bytes, head_bytes })
}

/// Checks an output as [`head_input`] does, and also that its elements do not overlap.
pub(crate) fn head_output(
    operands: &Operands<'_>,
    name: &'static str,
    tensor: &TensorMut<'_>,
    dtype: DType,
    shape: [usize; 3],
) -> Result<HeadTensor> {
    let output = head_input(operands, name, Some(&tensor.0), dtype, shape)?;
    require_disjoint(name, &tensor.0.layout::<3>(name, dtype)?).map(|()| output)
}

/// Checks an input of `[tokens, heads]`, which may have any strides.
pub(crate) fn head_scalars(
    operands: &Operands<'_>,
    name: &'static str,
    tensor: &TensorRef<'_>,
    dtype: DType,
    shape: [usize; 2],
) -> Result<HeadTensor> {
    let layout = tensor.layout(name, dtype)?;
    strided(operands, name, &layout, dtype, shape)?;
    let [token_bytes, head_bytes] = byte_strides(&layout, dtype);
    Ok(HeadTensor { base: DevPtr::new(layout.address), token_bytes, head_bytes })
}

/// The strides in bytes of a tensor that has been checked. An axis with no second element gets 0.
pub(crate) fn byte_strides<const N: usize>(layout: &Layout<N>, dtype: DType) -> [u64; N] {
    std::array::from_fn(|axis| match layout.shape[axis] > 1 && !layout.is_empty() {
        true => (layout.strides[axis] * dtype.bytes()) as u64,
        false => 0,
    })
}

/// Refuses an output whose elements overlap.
pub(crate) fn require_disjoint<const N: usize>(
    name: &'static str,
    layout: &Layout<N>,
) -> Result<()> {
    if layout.may_overlap() {
        let (shape, strides) = (layout.shape, layout.strides);
        let problem = format!("has shape {shape:?} and strides {strides:?}, which overlap");
        return Err(Error::layout(name, problem));
    }
    Ok(())
}

/// Refuses an address, or a distance in bytes, that is not a multiple of [`ALIGNMENT`].
pub(crate) fn require_aligned(name: &'static str, what: &str, bytes: u64) -> Result<()> {
    if !bytes.is_multiple_of(ALIGNMENT) {
        let problem =
            format!("has {what} of {bytes:#x}, which is not a multiple of {ALIGNMENT} bytes");
        return Err(Error::layout(name, problem));
    }
    Ok(())
}

/// Whether every row of a tensor starts at a multiple of `bytes`.
pub(crate) fn rows_aligned(tensor: &HeadTensor, bytes: u64) -> bool {
    (tensor.base.address() | tensor.token_bytes | tensor.head_bytes).is_multiple_of(bytes)
}
