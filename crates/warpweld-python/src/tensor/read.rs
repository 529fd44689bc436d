//! Reads a tensor's address, type, shape, strides and device.

use std::fmt;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use warpweld::{DType, TensorRef};

use super::dlpack::{self, DataType, Exchange};
use super::operand::Operand;
use crate::error::refuse;
use crate::torch::Torch;

/// The ordinal of a tensor's GPU, or `None` for the CPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Place(pub Option<usize>);

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(ordinal) => write!(formatter, "cuda:{ordinal}"),
            None => formatter.write_str("cpu"),
        }
    }
}

/// Each element type, with its name in PyTorch and its description in DLPack.
const TYPES: [(DType, &str, DataType); 12] = [
    (DType::Bf16, "bfloat16", DataType(4, 16, 1)),
    (DType::F32, "float32", DataType(2, 32, 1)),
    (DType::F16, "float16", DataType(2, 16, 1)),
    (DType::I32, "int32", DataType(0, 32, 1)),
    (DType::E4m3, "float8_e4m3fn", DataType(10, 8, 1)),
    (DType::E5m2, "float8_e5m2", DataType(12, 8, 1)),
    (DType::E2m1x2, "float4_e2m1fn_x2", DataType(17, 4, 2)),
    (DType::E8m0, "float8_e8m0fnu", DataType(14, 8, 1)),
    (DType::I8, "int8", DataType(0, 8, 1)),
    (DType::U8, "uint8", DataType(1, 8, 1)),
    (DType::U8, "bool", DataType(6, 8, 1)),
    (DType::U32, "uint32", DataType(1, 32, 1)),
];

/// Reads the `torch.Tensor` that the argument `name` holds, and appends it to `operands`.
///
/// # Safety
/// `tensor` must be an instance of `torch.Tensor`, and must keep its memory while the operand is used.
#[inline]
pub(crate) unsafe fn read(
    torch: &Torch,
    name: &'static str,
    tensor: &Bound<'_, PyAny>,
    operands: &mut Vec<Operand<'static>>,
) -> PyResult<Place> {
    static EXCHANGE: PyOnceLock<Option<Exchange>> = PyOnceLock::new();
    let py = tensor.py();
    let exchange = EXCHANGE.get_or_init(py, || Exchange::of(torch.tensor.bind(py)));
    // SAFETY: the caller has promised a tensor that stays alive, and the description is copied at once.
    let described = exchange.and_then(|exchange| unsafe {
        let found = exchange.describe(tensor).ok()?;
        let place = match found.device_type {
            dlpack::CUDA => Place(Some(found.device_id as usize)),
            dlpack::CPU => Place(None),
            _ => return None,
        };
        let &(dtype, ..) = TYPES.iter().find(|(.., known)| *known == found.dtype)?;
        let view = TensorRef::from_raw(found.address, dtype, found.shape, found.strides).ok()?;
        operands.push(Operand { name, view });
        Some(place)
    });
    let place = match described {
        Some(place) => place,
        None => {
            // The attributes serve an older PyTorch, and also say what is wrong with a tensor that DLPack refuses.
            // SAFETY: the caller has promised that the memory stays.
            let (view, place) = unsafe { by_attributes(torch, name, tensor) }?;
            operands.push(Operand { name, view });
            place
        }
    };
    let view = &operands[operands.len() - 1].view;
    if view.address() == 0 && !view.shape().contains(&0) {
        return Err(refuse(name, "has no memory"));
    }
    // The imaginary part of a conjugate is negated only by a flag, and its elements are never neighbours.
    if view.strides().last() > Some(&1)
        && tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?
    {
        return Err(refuse(name, "is negated lazily; call `resolve_neg` on it"));
    }
    Ok(place)
}

/// # Safety
/// `tensor` must keep its memory while the result is used.
#[cold]
unsafe fn by_attributes(
    torch: &Torch,
    name: &str,
    tensor: &Bound<'_, PyAny>,
) -> PyResult<(TensorRef<'static>, Place)> {
    static DTYPES: PyOnceLock<Vec<Py<PyAny>>> = PyOnceLock::new();
    let py = tensor.py();
    let dtypes = DTYPES.get_or_try_init(py, || {
        TYPES.iter().map(|(_, name, _)| torch.attribute(py, name).map(Bound::unbind)).collect()
    })?;
    let dtype = tensor.getattr(intern!(py, "dtype"))?;
    let Some(index) = dtypes.iter().position(|known| dtype.is(known)) else {
        let remedy = "tables are int32, and values are float16, bfloat16 or float32";
        return Err(refuse(name, format!("has type {dtype}, which no kernel takes; {remedy}")));
    };
    let place = if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
        Place(Some(tensor.call_method0(intern!(py, "get_device"))?.extract()?))
    } else if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        Place(None)
    } else {
        let device = tensor.getattr("device")?;
        return Err(refuse(name, format!("is on {device}, but must be on a CUDA GPU")));
    };
    let layout = || -> PyResult<(u64, Vec<usize>, Vec<usize>)> {
        Ok((
            tensor.call_method0(intern!(py, "data_ptr"))?.extract()?,
            tensor.getattr(intern!(py, "shape"))?.extract()?,
            tensor.call_method0(intern!(py, "stride"))?.extract()?,
        ))
    };
    let (address, shape, strides) =
        layout().map_err(|error| refuse(name, format!("is not a strided tensor: {error}")))?;
    // SAFETY: the caller has promised that the memory stays.
    let view = unsafe { TensorRef::from_raw(address, TYPES[index].0, &shape, &strides) };
    let too_many = |_| refuse(name, format!("has {} axes, but can have at most 8", shape.len()));
    Ok((view.map_err(too_many)?, place))
}
