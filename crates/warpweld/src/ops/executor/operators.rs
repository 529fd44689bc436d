//! The element types that plans reduce, and the interpreter's operators for each.

use warpweld_kernels::plan::Operator;

use crate::dtype::DType;
use crate::error::Result;

const REDUCIBLE: [DType; 5] = [DType::I32, DType::U32, DType::F16, DType::Bf16, DType::F32];

/// Returns the operators for the sum, the minimum and the maximum of `dtype`, which is the type of
/// `argument`.
pub(super) fn operators(argument: &'static str, dtype: DType) -> Result<[Operator; 3]> {
    Ok(match dtype {
        DType::I32 => [Operator::ADD_INTEGER, Operator::MIN_I32, Operator::MAX_I32],
        DType::U32 => [Operator::ADD_INTEGER, Operator::MIN_U32, Operator::MAX_U32],
        DType::F16 => [Operator::ADD_F16, Operator::MIN_F16, Operator::MAX_F16],
        DType::Bf16 => [Operator::ADD_BF16, Operator::MIN_BF16, Operator::MAX_BF16],
        DType::F32 => [Operator::ADD_F32, Operator::MIN_F32, Operator::MAX_F32],
        _ => return Err(dtype.unexpected(argument, &REDUCIBLE)),
    })
}
