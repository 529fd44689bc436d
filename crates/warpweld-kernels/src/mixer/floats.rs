//! Operands whose float type is known only at run time.
//!
//! Loading gives an element's bits, and widening is a step of its own. A thread can so issue all its
//! loads before it waits for one. If the type is a constant, the code for the other types is dropped.

use half::{bf16, f16};
use warpweld_simt::global::DevPtr;

use crate::choices;
use crate::element::{DType, Element, Floats, Half, Input};
use crate::matrix::{Matrix, PackCoord};

choices! {
    /// The type in which an operand is stored.
    FloatType {
        /// `f32`.
        F32 = 0,
        /// `bf16`.
        BF16 = 1,
        /// `f16`.
        F16 = 2,
    }
}

/// A pack of any float type as it lies in memory. A 16-bit type fills only the first line.
pub(super) type AnyPack = <f32 as Element>::Pack;

impl FloatType {
    /// The float type that a kernel's input type names.
    #[cfg_attr(gpu, inline(always))]
    pub const fn new(dtype: DType) -> Self {
        match dtype {
            DType::Bf16 => Self::BF16,
            DType::F16 => Self::F16,
            _ => Self::F32,
        }
    }

    #[cfg_attr(gpu, inline(always))]
    pub(super) const fn of<T: Input>() -> Self {
        Self::new(T::DTYPE)
    }

    /// The bits of a NaN.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn nan(self) -> u32 {
        if self == Self::F32 { 0x7FFF_FFFF } else { 0x7FFF }
    }

    /// Loads `N` elements. `address` gets an element's index and its size in bytes, and returns its
    /// address, or `None` for an element that is zero.
    ///
    /// # Safety
    /// Each address holds a readable element of this type.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn load<const N: usize>(
        self,
        address: impl Fn(u32, u64) -> Option<DevPtr<u8>>,
    ) -> [u32; N] {
        let mut bits = [0; N];
        // SAFETY: each address is readable, and the access has the size of this type.
        unsafe {
            if self == Self::F32 {
                for at in 0..N {
                    bits[at] = address(at as u32, 4).map_or(0, |from| from.cast::<u32>().load());
                }
            } else {
                for at in 0..N {
                    let from = address(at as u32, 2);
                    bits[at] = from.map_or(0, |from| from.cast::<u16>().load()).into();
                }
            }
        }
        bits
    }

    /// Stores one element.
    ///
    /// # Safety
    /// `to` is a writable element of this type.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn store(self, to: DevPtr<u8>, bits: u32) {
        // SAFETY: the element is writable, and the access has the size of this type.
        unsafe {
            match self {
                Self::F32 => to.cast::<u32>().store(bits),
                _ => to.cast::<u16>().store(bits as u16),
            }
        }
    }

    /// Widens some elements exactly.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn widen<const N: usize>(self, bits: [u32; N]) -> [f32; N] {
        match self {
            Self::F32 => bits.map(f32::from_bits),
            Self::BF16 => bits.map(|bits| bf16::widen_one(bits as u16)),
            _ => bits.map(|bits| f16::widen_one(bits as u16)),
        }
    }

    /// Rounds one value to nearest, ties to even.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn round(self, value: f32) -> u32 {
        match self {
            Self::F32 => value.to_bits(),
            Self::BF16 => bf16::round_pair([value, 0.0]),
            _ => f16::round_pair([value, 0.0]),
        }
    }

    /// Converts one element to the type `to`. Within one type its bits stay as they are.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn convert(self, bits: u32, to: Self) -> u32 {
        if self == to { bits } else { to.round(self.widen([bits])[0]) }
    }

    /// Loads a pack, or gives zeros if the matrix was not given.
    ///
    /// # Safety
    /// The conditions of [`Matrix::load_if_given`] hold for this type.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn load_pack(self, matrix: &Matrix, at: PackCoord) -> AnyPack {
        // SAFETY: the matrix has the pack, and the two 16-bit types load alike.
        unsafe {
            match self {
                Self::F32 => matrix.load_if_given::<f32>(at),
                _ => [matrix.load_if_given::<bf16>(at)[0], [0; 4]],
            }
        }
    }

    /// Widens a pack exactly.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn widen_pack(self, pack: AnyPack) -> Floats {
        match self {
            Self::F32 => f32::widen(pack),
            Self::BF16 => bf16::widen([pack[0]]),
            _ => f16::widen([pack[0]]),
        }
    }
}
