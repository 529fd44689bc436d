//! The types that plans reduce.

use bytemuck::Pod;
use half::{bf16, f16};
use warpweld_kernels::plan::Operator;

/// What a plan can move and reduce: `i32`, `u32`, [`f16`](struct@f16), [`bf16`] or `f32`.
pub trait Reducible: sealed::Operators + Pod + Send + Sync {}

pub(super) mod sealed {
    pub trait Operators {
        /// Of the sum, the least and the greatest.
        const OPERATORS: [super::Operator; 3];
    }
}

macro_rules! reducible {
    ($($type:ty: $($operator:ident),*;)*) => {$(
        impl Reducible for $type {}

        impl sealed::Operators for $type {
            const OPERATORS: [Operator; 3] = [$(Operator::$operator),*];
        }
    )*};
}

reducible! {
    i32: ADD_INTEGER, MIN_I32, MAX_I32;
    u32: ADD_INTEGER, MIN_U32, MAX_U32;
    f16: ADD_F16, MIN_F16, MAX_F16;
    bf16: ADD_BF16, MIN_BF16, MAX_BF16;
    f32: ADD_F32, MIN_F32, MAX_F32;
}
