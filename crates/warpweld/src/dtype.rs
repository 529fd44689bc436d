//! The types that tensors hold.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use num_traits::{AsPrimitive, Float};

use crate::{Error, Result};
pub(crate) use sealed::ElementType;

/// The type of a tensor's elements, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// [`f16`](struct@f16).
    F16,
    /// [`bf16`].
    Bf16,
    /// `f32`, also as an [`EncodeScale`] or a [`DecodeScale`].
    F32,
    /// [`E4m3`].
    E4m3,
    /// [`E2m1x2`]. One element holds two numbers.
    E2m1x2,
    /// [`E8m0`].
    E8m0,
    /// `i8`.
    I8,
    /// `u8`.
    U8,
    /// `i32`.
    I32,
    /// `u32`.
    U32,
}

impl DType {
    /// The size of an element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::E4m3 | Self::E2m1x2 | Self::E8m0 | Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
        }
    }

    /// The error for an argument that has this type, and needs one of `allowed`.
    #[cold]
    pub(crate) fn unexpected(self, argument: &'static str, allowed: &[Self]) -> Error {
        let allowed = allowed.iter().map(Self::to_string).collect::<Vec<_>>().join(" or ");
        Error::argument(argument, format!("has type {self}, but {allowed} is needed"))
    }
}

impl std::fmt::Display for DType {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A Rust type that has a [`DType`].
pub trait Scalar: sealed::Scalar + Pod {
    /// The same type as a value.
    const DTYPE: DType;
}

macro_rules! scalars {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Scalar for $type {}

        impl Scalar for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

scalars!(
    f16 => F16, bf16 => Bf16, f32 => F32, EncodeScale => F32, DecodeScale => F32, E4m3 => E4m3,
    E2m1x2 => E2m1x2, E8m0 => E8m0, i8 => I8, u8 => U8, i32 => I32, u32 => U32
);

/// A type in which activations are stored: [`f16`](struct@f16), [`bf16`] or `f32`.
pub trait Element: sealed::Sealed + Scalar + Float + AsPrimitive<f32> + Send + Sync {}

/// An [`Element`] that tensor cores multiply: [`f16`](struct@f16) or [`bf16`].
pub trait Half: Element {}

/// What can be quantized: an [`Element`], or [`E4m3`] on its way to FP4.
pub trait Quantizable: sealed::Input + Scalar {}

/// A scale for a whole tensor. Its type says which way it goes: [`EncodeScale`] or [`DecodeScale`].
pub trait TensorScale: sealed::Direction + Scalar {}

/// How the scales of FP8 groups and blocks are stored: as [`DecodeScale`], or as [`E8m0`].
pub trait GroupScale: sealed::Stored + Scalar {}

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

    pub trait Input {
        /// `None` for FP8.
        const ELEMENT: Option<ElementType>;
    }

    pub trait Direction {
        const DECODES: bool;
    }

    pub trait Stored {}

    pub trait Scalar {}
}

impl Half for f16 {}
impl Half for bf16 {}
impl<T: Element> Quantizable for T {}
impl Quantizable for E4m3 {}
impl TensorScale for EncodeScale {}
impl TensorScale for DecodeScale {}
impl GroupScale for DecodeScale {}
impl GroupScale for E8m0 {}
impl sealed::Stored for DecodeScale {}
impl sealed::Stored for E8m0 {}

impl<T: Element> sealed::Input for T {
    const ELEMENT: Option<ElementType> = Some(T::TYPE);
}

impl sealed::Input for E4m3 {
    const ELEMENT: Option<ElementType> = None;
}

impl sealed::Direction for EncodeScale {
    const DECODES: bool = false;
}

impl sealed::Direction for DecodeScale {
    const DECODES: bool = true;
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
            /// Refuses a type in which activations are not stored.
            #[inline]
            pub(crate) fn of(argument: &'static str, dtype: DType) -> Result<Self> {
                match dtype {
                    $(DType::$variant => Ok(Self::$variant),)*
                    _ => Err(dtype.unexpected(argument, &[$(DType::$variant),*])),
                }
            }

            pub(crate) fn dtype(self) -> DType {
                match self {
                    $(Self::$variant => DType::$variant),*
                }
            }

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

/// The bits of two FP4 numbers, the first in the low half: PyTorch's `float4_e2m1fn_x2`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct E2m1x2(pub u8);

/// The decode scale `2^(byte - 127)`, or NaN for 255: PyTorch's `float8_e8m0fnu`, also called UE8M0.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct E8m0(pub u8);

/// What values are multiplied by to quantize them: `code = cast(value * scale)`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct EncodeScale(pub f32);

/// What codes are multiplied by to get values back, as checkpoints store it: `value = code * scale`.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct DecodeScale(pub f32);
