//! The checks that the convolution and the gated norm share.

use std::array::from_fn;

use warpweld_kernels::mixer::floats::FloatType;

use crate::dtype::ElementType;
use crate::error::{Error, Result};
use crate::tensor::{Layout, TensorRef};

/// The type of an operand that may have any float type.
#[inline]
pub(super) fn float_type(name: &'static str, tensor: &TensorRef<'_>) -> Result<FloatType> {
    Ok(FloatType::new(ElementType::of(name, tensor.dtype())?.into()))
}

/// Refuses a tensor whose number of axes is not the input's. Either may be the mistaken one.
#[inline]
pub(super) fn require_same_axes(
    name: &'static str,
    tensor: &TensorRef<'_>,
    input: &TensorRef<'_>,
) -> Result<()> {
    let (own, needed) = (tensor.shape().len(), input.shape().len());
    if own != needed {
        return Err(Error::argument(name, format!("has {own} axes, but `input` has {needed}")));
    }
    Ok(())
}

/// Puts an axis of length 1 before a matrix. A tensor of three axes stays as it is.
#[inline]
pub(super) fn with_three_axes<const N: usize>(layout: Layout<N>) -> Layout<3> {
    let padded = |of: [usize; N]| from_fn(|axis| (axis + N).checked_sub(3).map_or(1, |it| of[it]));
    let Layout { address, shape, strides, owner } = layout;
    Layout { address, shape: padded(shape), strides: padded(strides), owner }
}
