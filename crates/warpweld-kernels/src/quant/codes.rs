//! Converts packs of codes to and from floats, and loads and stores them.

use core::array::from_fn;

use bytemuck::cast;
use warpweld_simt::convert::{e4m3x4, from_e4m3x2, i8x4, scaled_e2m1x8, software};
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::hint::{opaque_address, settle};

use super::format::{Code, Quantized};
use crate::element::{Floats, PACK};
use crate::matrix::PackCoord;

/// A pack's codes. FP4 fills only the first word.
pub(crate) type Words = [u32; 2];

impl Code {
    /// The number of bytes that hold this many codes.
    #[cfg_attr(gpu, inline(always))]
    fn bytes(self, codes: u32) -> u32 {
        if self == Self::E2M1 { (codes + 1) >> 1 } else { codes }
    }

    #[cfg_attr(gpu, inline(always))]
    fn encode(self, y: Floats, multiplier: f32) -> Words {
        if self == Self::E2M1 {
            return [scaled_e2m1x8(y, multiplier), 0];
        }
        let scaled: Floats = from_fn(|i| y[i] * multiplier);
        let [low, high]: [[f32; 4]; 2] = cast(scaled);
        if self == Self::INT8 { [i8x4(low), i8x4(high)] } else { [e4m3x4(low), e4m3x4(high)] }
    }

    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn decode(self, words: Words) -> Floats {
        // Settling keeps each arm behind its branch. LLVM would otherwise run them all, and select.
        let settled = |word: u32| settle(f32::from_bits(word)).to_bits();
        match self {
            Self::E2M1 => {
                let word = settled(words[0]);
                from_fn(|i| software::from_e2m1(word >> (4 * i)))
            }
            Self::INT8 => {
                let words = [settled(words[0]), settled(words[1])];
                from_fn(|i| f32::from((words[i / 4] >> (i % 4 * 8)) as i8))
            }
            _ => cast(cast::<_, [u16; 4]>(words).map(from_e4m3x2)),
        }
    }
}

impl Quantized {
    #[cfg_attr(gpu, inline(always))]
    fn address(&self, at: PackCoord) -> DevPtr<u8> {
        let row = u64::from(at.row) * self.codes.row_bytes;
        let bytes = |packs: u32| u64::from(packs) * u64::from(self.code.bytes(PACK as u32));
        let first: DevPtr<u8> = self.codes.base.offset(row + bytes(at.pack - at.constant));
        // LLVM would otherwise add the constant first.
        if at.constant == 0 { first } else { opaque_address(first).offset(bytes(at.constant)) }
    }

    /// Scales and encodes `N` neighbouring packs, and stores their codes.
    ///
    /// # Safety
    /// `N` is 1 or 2, and the packs exist and are this thread's. Unless they are elementwise, their codes
    /// are aligned to their total size.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn store_codes<const N: usize>(
        &self,
        at: PackCoord,
        y: [Floats; N],
        multiplier: f32,
    ) {
        let (to, is_fp4) = (self.address(at), self.code == Code::E2M1);
        let first = self.code.encode(y[0], multiplier);
        // SAFETY: each store covers only the codes of these packs, and is bytewise unless they are aligned.
        unsafe {
            if N == 2 {
                let second = self.code.encode(y[N - 1], multiplier);
                match is_fp4 {
                    true => to.cast::<Words>().store([first[0], second[0]]),
                    false => to.cast::<Line>().store(cast([first, second])),
                }
            } else if let Some(count) = at.elementwise {
                let bytes: [u8; PACK] = cast(first);
                for i in 0..PACK {
                    if (i as u32) < self.code.bytes(count) {
                        to.at(i as u32).store(bytes[i]);
                    }
                }
            } else if is_fp4 {
                to.cast::<u32>().store(first[0]);
            } else {
                to.cast::<Words>().store(first);
            }
        }
    }

    /// Loads the codes of a pack.
    ///
    /// # Safety
    /// The pack exists. Unless it is elementwise, its codes are aligned to their size.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn load_codes(&self, at: PackCoord) -> Words {
        let from = self.address(at);
        // SAFETY: each load covers only the codes of this pack, and is bytewise unless they are aligned.
        unsafe {
            if let Some(count) = at.elementwise {
                let mut bytes = [0u8; PACK];
                for i in 0..PACK {
                    if (i as u32) < self.code.bytes(count) {
                        bytes[i] = from.at(i as u32).load();
                    }
                }
                cast(bytes)
            } else if self.code == Code::E2M1 {
                [from.cast::<u32>().load(), 0]
            } else {
                from.cast::<Words>().load()
            }
        }
    }
}
