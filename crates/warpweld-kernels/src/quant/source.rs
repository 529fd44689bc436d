//! Where a lone quantizer's values come from: a plain matrix, or a quantized one.

use core::array::from_fn;

use bytemuck::Zeroable;
use warpweld_simt::convert::{from_e4m3x2, software::from_e8m0};

use super::{Blocking, Quantized, Scaling};
use crate::batch::{Batch, Count};
use crate::element::Element;
use crate::matrix::{Matrix, PackCoord};
use crate::row::Source;

impl<T: Element> Source<T> for Matrix {
    #[cfg_attr(gpu, inline(always))]
    unsafe fn fetch(&self, at: PackCoord) -> T::Pack {
        // SAFETY: the caller vouches for the slot.
        unsafe { self.load::<T>(at) }
    }
}

/// One entry of a plain matrix, for a walk by rows. If its row count is bad, its values are NaN.
pub(super) struct Counted<'a> {
    pub input: Matrix,
    pub batch: &'a Batch,
    pub entry: u32,
    pub count: Count,
}

impl<T: Element> Source<T> for Counted<'_> {
    #[cfg_attr(gpu, inline(always))]
    unsafe fn fetch(&self, at: PackCoord) -> T::Pack {
        // SAFETY: the caller vouches for the slot.
        unsafe { self.input.load::<T>(at) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn complete_all<const N: usize>(
        &self,
        _: [PackCoord; N],
        packs: [T::Pack; N],
    ) -> [T::Pack; N] {
        // SAFETY: `count` is that of this entry.
        if self.count.is_bad { [unsafe { self.batch.reject::<T>(self.entry) }; N] } else { packs }
    }
}

/// A quantized tensor's values, rounded once to the walk's type.
pub(super) struct Decoded {
    from: Quantized,
    /// Divided by the tensor's multiplier, this gives its decode scale.
    numerator: f32,
    tensor_scale: f32,
}

impl Decoded {
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn new(from: Quantized, numerator: f32) -> Self {
        Self { from, numerator, tensor_scale: 1.0 }
    }
}

impl<T: Element> Source<T> for Decoded {
    /// Gives no values yet, but the words of the codes and the bits of their scale.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn fetch(&self, at: PackCoord) -> T::Pack {
        let (from @ Quantized { grid, blocking, .. }, mut raw) = (&self.from, T::Pack::zeroed());
        if at.exists {
            // SAFETY: the caller vouches for the slot, so its scale exists too.
            unsafe {
                let scale = if from.scaling == Scaling::PER_TOKEN {
                    from.scale.at(at.row).load()
                } else if *blocking != Blocking::NONE {
                    grid.load(grid.column(grid.row(at.row), at.pack >> blocking.pack_shift()))
                } else {
                    0
                };
                let [low, high] = from.load_codes(at);
                raw[0] = [low, high, scale, 0];
            }
        }
        raw
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn open(&mut self) {
        // SAFETY: the kernel before has finished.
        let loaded = unsafe { self.from.load() };
        self.tensor_scale = if self.from.scaling == Scaling::DECODE && self.numerator == 1.0 {
            loaded.scale
        } else {
            self.numerator / self.from.given_multiplier(loaded)
        };
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn complete(&self, _at: PackCoord, raw: T::Pack) -> T::Pack {
        let (from, [low, high, bits, _]) = (&self.from, raw[0]);
        let scale = match from.blocking {
            Blocking::NONE if from.scaling != Scaling::PER_TOKEN => self.tensor_scale,
            Blocking::NVFP4 => from_e4m3x2(bits as u16)[0] * self.tensor_scale,
            _ if from.grid.holds_bytes() => from_e8m0(bits as u8),
            _ => f32::from_bits(bits),
        };
        let values = from.code.decode([low, high]);
        T::round(from_fn(|i| values[i] * scale))
    }
}
