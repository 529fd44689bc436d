//! The types that tensors hold.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use num_traits::{AsPrimitive, Float};

pub(crate) use sealed::ElementType;

/// A type in which activations are stored: [`f16`](struct@f16), [`bf16`] or `f32`.
pub trait Element: sealed::Sealed + Pod + Float + AsPrimitive<f32> + Send + Sync {}

mod sealed {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum ElementType {
        F16,
        Bf16,
        F32,
    }

    pub trait Sealed {
        const TYPE: ElementType;
    }
}

macro_rules! elements {
    ($($type:ty => $variant:ident),*) => {
        $(
            impl Element for $type {}

            impl sealed::Sealed for $type {
                const TYPE: ElementType = ElementType::$variant;
            }
        )*

        impl ElementType {
            pub(crate) fn bytes(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),*
                }
            }

            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($type)),*
                }
            }
        }
    };
}

elements!(f16 => F16, bf16 => Bf16, f32 => F32);

/// The bits of an FP8 number with 4 exponent and 3 mantissa bits: PyTorch's `float8_e4m3fn`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct E4m3(pub u8);

/// What values are multiplied by to quantize them: `code = cast(value * scale)`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct EncodeScale(pub f32);

/// What codes are multiplied by to get values back, as checkpoints store it: `value = code * scale`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct DecodeScale(pub f32);
