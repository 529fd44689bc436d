//! The caller's strided matrices, read and written a pack at a time.

use core::array::from_fn;

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::hint;

use crate::element::{Element, Floats, PACK};

/// Where a pack lies in a matrix.
#[derive(Clone, Copy)]
pub struct PackCoord {
    /// The index of the row.
    pub row: u32,
    /// The index among the row's packs.
    pub pack: u32,
    /// A part of `pack` that is a constant. It becomes the immediate offset of an access, so that packs which
    /// differ only in it share their address. It is at most `pack`.
    pub constant: u32,
    /// The index among the packs of all rows. Only collectives keep this from wrapping.
    pub pack_index: u32,
    /// Whether the pack exists. A pack past the end of its row loads as zeros, and must not be stored.
    pub exists: bool,
    /// The number of elements, if they must be moved one by one. That is so at the ragged end of a row,
    /// and when some matrix is not aligned.
    pub elementwise: Option<u32>,
}

impl PackCoord {
    /// Sets the elements past the end of a ragged pack to +0.
    #[cfg_attr(gpu, inline(always))]
    pub fn zero_past_end(self, values: Floats) -> Floats {
        match self.elementwise {
            Some(count) => from_fn(|i| if (i as u32) < count { values[i] } else { 0.0 }),
            None => values,
        }
    }
}

/// A matrix with a row stride. A vector that serves every row has a stride of 0.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Matrix {
    /// The first element, or null for an argument that was not given.
    pub base: DevPtr<u8>,
    /// The distance from one row to the next.
    pub row_bytes: u64,
}

impl Matrix {
    /// The matrix whose every row is the vector at `base`.
    #[cfg_attr(gpu, inline(always))]
    pub fn vector(base: DevPtr<u8>) -> Self {
        Self { base, row_bytes: 0 }
    }

    /// Whether the argument was given.
    #[cfg_attr(gpu, inline(always))]
    pub fn is_given(&self) -> bool {
        !self.base.is_null()
    }

    /// The matrix that starts `rows` rows down and `bytes` bytes along. A matrix that was not given
    /// stays so.
    pub fn shifted(self, rows: u32, bytes: usize) -> Self {
        let offset = u64::from(rows) * self.row_bytes + bytes as u64;
        if self.is_given() { Self { base: self.base.offset(offset), ..self } } else { self }
    }

    /// The matrix whose row stride reaches the rows of `entry`, if each entry of a batch adds `gap` bytes.
    #[cfg_attr(gpu, inline(always))]
    pub fn of_entry(self, entry: u32, gap: u64) -> Self {
        Self { base: self.base.offset(gap.wrapping_mul(entry.into())), ..self }
    }

    /// The address of a pack of `T`s.
    #[cfg_attr(gpu, inline(always))]
    pub fn address<T>(&self, at: PackCoord) -> DevPtr<T> {
        let row = self.base.offset::<[T; PACK]>(u64::from(at.row) * self.row_bytes);
        if at.constant == 0 {
            return row.at(at.pack).cast();
        }
        // LLVM would otherwise add the constant first.
        hint::opaque_address(row.at(at.pack - at.constant)).at(at.constant).cast()
    }

    /// Loads a pack, or gives zeros if the pack does not exist.
    ///
    /// # Safety
    /// The matrix holds `T`s. If the pack exists, the matrix has it, and it is aligned to 16 bytes unless it is
    /// elementwise.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load<T: Element>(&self, at: PackCoord) -> T::Pack {
        let from = self.address::<T>(at);
        // SAFETY: only a pack that exists is read, and it is read in vectors only if it is aligned.
        unsafe {
            match at.elementwise {
                Some(count) if at.exists => T::load_some(from, count),
                _ => pack_from::<T>(|line| from.cast::<Line>().at(line).load_if(at.exists)),
            }
        }
    }

    /// Loads a pack, or gives zeros if the matrix was not given.
    ///
    /// # Safety
    /// If the matrix was given, the conditions of [`Self::load`] hold.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_if_given<T: Element>(&self, at: PackCoord) -> T::Pack {
        // SAFETY: the matrix is read only if it was given, and then it has the pack.
        unsafe { self.load::<T>(PackCoord { exists: at.exists & self.is_given(), ..at }) }
    }

    /// Stores a pack, if the matrix was given.
    ///
    /// # Safety
    /// If the matrix was given, the conditions of [`Self::store`] hold.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_if_given<T: Element>(&self, at: PackCoord, pack: T::Pack) {
        if self.is_given() {
            // SAFETY: the matrix was given, so it has the pack, which is this thread's.
            unsafe { self.store::<T>(at, pack) }
        }
    }

    /// Stores a pack.
    ///
    /// # Safety
    /// The pack exists, the conditions of [`Self::load`] hold, and no other thread touches the pack.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store<T: Element>(&self, at: PackCoord, pack: T::Pack) {
        let to = self.address::<T>(at);
        // SAFETY: the pack is this thread's, and it is stored in vectors only if it is aligned.
        unsafe {
            match at.elementwise {
                Some(count) => T::store_some(to, count, pack),
                None => for_lines::<T>(pack, |line, bits| to.cast::<Line>().at(line).store(bits)),
            }
        }
    }
}

/// Builds a pack from its 16-byte lines.
#[cfg_attr(gpu, inline(always))]
pub fn pack_from<T: Element>(mut line: impl FnMut(u32) -> Line) -> T::Pack {
    let mut pack = T::Pack::zeroed();
    for index in 0..T::LINES {
        pack[index] = line(index as u32);
    }
    pack
}

/// The same pack, hidden from the compiler, which therefore keeps nothing that it has computed from it.
#[cfg_attr(gpu, inline(always))]
pub fn settled<T: Element>(pack: T::Pack) -> T::Pack {
    let settle = |word: u32| hint::settle(f32::from_bits(word)).to_bits();
    pack_from::<T>(|line| pack[line as usize].map(settle))
}

/// Visits a pack's 16-byte lines.
#[cfg_attr(gpu, inline(always))]
pub fn for_lines<T: Element>(pack: T::Pack, mut visit: impl FnMut(u32, Line)) {
    for index in 0..T::LINES {
        visit(index as u32, pack[index]);
    }
}
