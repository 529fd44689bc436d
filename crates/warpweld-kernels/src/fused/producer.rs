//! The first part of a fused kernel, which makes this rank's values.

use core::array::from_fn;

use bytemuck::Zeroable;
use warpweld_simt::convert::{from_e4m3x2, software::from_e8m0};

use crate::batch::{Batch, Count};
use crate::element::Element;
use crate::matrix::{Matrix, PackCoord};
use crate::quant::{Blocking, Quantized, Scaling};

/// Makes the packs of `x`.
///
/// Loading and computing are separate phases, so that a schedule can issue all its loads before it uses
/// any. A thread stalls at a value's first use, and each stall costs a round trip to the cache.
pub trait Producer<T: Element> {
    /// What one pack is computed from.
    type Loaded: Copy + Zeroable;

    /// Starts to bring a pack's inputs into the L2 cache, if the pack exists. A schedule may call this before
    /// it waits for the previous kernel. That also makes the compiler compute the addresses before the wait.
    ///
    /// # Safety
    /// Every input has this pack if it exists.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn prefetch(&self, _at: PackCoord) {}

    /// Issues the loads for a pack. A schedule may ask for the same pack several times.
    ///
    /// # Safety
    /// The previous kernel has finished, and every input has this pack if it exists.
    unsafe fn load(&self, at: PackCoord) -> Self::Loaded;

    /// Loads whatever serves all packs, such as a tensor's scale.
    ///
    /// # Safety
    /// The previous kernel has finished.
    #[cfg_attr(gpu, inline(always))]
    unsafe fn open(&mut self) {}

    /// Computes some packs. Elements past the row's end come out as zeros, unless a bad scale or row
    /// count spoils the whole row.
    ///
    /// # Safety
    /// [`Self::open`] has been called.
    unsafe fn produce<const N: usize>(&self, loaded: [Self::Loaded; N]) -> [T::Pack; N];
}

impl<T: Element> Producer<T> for Matrix {
    type Loaded = T::Pack;

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, at: PackCoord) -> T::Pack {
        // SAFETY: the matrix is the only input, so it has this pack.
        unsafe { Matrix::load::<T>(self, at) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn produce<const N: usize>(&self, loaded: [T::Pack; N]) -> [T::Pack; N] {
        loaded
    }
}

/// Produces a matrix, or zeros if the matrix was not given.
pub(crate) struct IfGiven(pub Matrix);

impl<T: Element> Producer<T> for IfGiven {
    type Loaded = T::Pack;

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, at: PackCoord) -> T::Pack {
        // SAFETY: a matrix that was given is the only input, so it has this pack.
        unsafe { self.0.load_if_given::<T>(at) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn produce<const N: usize>(&self, loaded: [T::Pack; N]) -> [T::Pack; N] {
        loaded
    }
}

/// Produces the values of another producer for one entry of a batch, or NaN if that entry's row count is
/// out of range.
pub(crate) struct WithRowCount<'a, P> {
    pub producer: P,
    pub batch: &'a Batch,
    pub entry: u32,
    /// What [`Batch::count`] gave for `entry`.
    pub count: Count,
}

impl<T: Element, P: Producer<T>> Producer<T> for WithRowCount<'_, P> {
    type Loaded = P::Loaded;

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, at: PackCoord) -> P::Loaded {
        // SAFETY: the inner producer has the same inputs, and so has this pack.
        unsafe { self.producer.load(at) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn open(&mut self) {
        // SAFETY: the previous kernel has finished.
        unsafe { self.producer.open() }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn produce<const N: usize>(&self, loaded: [P::Loaded; N]) -> [T::Pack; N] {
        // SAFETY: `count` belongs to this entry, and `open` has opened the inner producer.
        unsafe {
            if self.count.is_bad {
                [self.batch.reject::<T>(self.entry); N]
            } else {
                self.producer.produce(loaded)
            }
        }
    }
}

/// Produces the values of a quantized tensor, rounded once to the kernel's type.
pub(crate) struct Dequantize {
    from: Quantized,
    /// The tensor's decode scale is this number divided by its multiplier.
    numerator: f32,
    /// That decode scale, from [`Producer::open`] on.
    tensor_scale: f32,
}

impl Dequantize {
    #[cfg_attr(gpu, inline(always))]
    pub fn new(from: Quantized, numerator: f32) -> Self {
        Self { from, numerator, tensor_scale: 1.0 }
    }

    #[cfg_attr(gpu, inline(always))]
    fn decode<T: Element>(&self, [low, high, scale_bits]: [u32; 3]) -> T::Pack {
        let from = &self.from;
        let scale = match from.blocking {
            Blocking::NONE if from.scaling != Scaling::PER_TOKEN => self.tensor_scale,
            Blocking::NVFP4 => from_e4m3x2(scale_bits as u16)[0] * self.tensor_scale,
            _ if from.grid.holds_bytes() => from_e8m0(scale_bits as u8),
            _ => f32::from_bits(scale_bits),
        };
        let values = from.code.decode([low, high]);
        T::round(from_fn(|i| values[i] * scale))
    }
}

impl<T: Element> Producer<T> for Dequantize {
    /// Two words of codes, and the bits of their scale.
    type Loaded = [u32; 3];

    #[cfg_attr(gpu, inline(always))]
    unsafe fn load(&self, at: PackCoord) -> [u32; 3] {
        let from @ Quantized { grid, blocking, .. } = &self.from;
        if !at.exists {
            return [0; 3];
        }
        // SAFETY: the pack exists, so the tensor has its codes and their scale.
        unsafe {
            let scale = if from.scaling == Scaling::PER_TOKEN {
                from.scale.at(at.row).load()
            } else if *blocking != Blocking::NONE {
                grid.load(grid.column(grid.row(at.row), at.pack >> blocking.pack_shift()))
            } else {
                0
            };
            let [low, high] = from.load_codes(at);
            [low, high, scale]
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn open(&mut self) {
        // SAFETY: the previous kernel has finished.
        let scales = unsafe { self.from.load_scales() };
        self.tensor_scale = if self.from.scaling == Scaling::DECODE && self.numerator == 1.0 {
            scales.scale
        } else {
            self.numerator / self.from.given_multiplier(scales)
        };
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn produce<const N: usize>(&self, loaded: [[u32; 3]; N]) -> [T::Pack; N] {
        let mut packs = [T::Pack::zeroed(); N];
        for i in 0..N {
            packs[i] = self.decode::<T>(loaded[i]);
        }
        packs
    }
}
