//! The caller's strided matrices, read and written a pack at a time.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::{DevPtr, Line};

use crate::element::{Element, PACK};

/// Where a pack lies in a matrix.
#[derive(Clone, Copy)]
pub struct PackCoord {
    /// Its row.
    pub row: u32,
    /// Its position among the row's packs.
    pub pack: u32,
    /// Its position among the packs of all rows. Only collectives keep this from wrapping.
    pub pack_index: u32,
    /// Whether it exists. A slot past the end of its row loads as zeros, and must not be stored.
    pub exists: bool,
    /// How many elements it has, if they must be moved one by one: at the ragged end of a row, or
    /// when some matrix is not aligned.
    pub elementwise: Option<u32>,
}

/// Rows at a fixed distance. A vector that serves every row has distance 0.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Matrix {
    /// The first element, or null for an argument that was not given.
    pub base: DevPtr<u8>,
    /// Bytes from one row to the next.
    pub row_bytes: u64,
}

impl Matrix {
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

    /// The address of a pack of `T`s.
    #[cfg_attr(gpu, inline(always))]
    pub fn address<T>(&self, at: PackCoord) -> DevPtr<T> {
        let row = self.base.offset::<[T; PACK]>(u64::from(at.row) * self.row_bytes);
        row.at(at.pack).cast()
    }

    /// Loads a pack, or gives zeros if the slot does not exist.
    ///
    /// # Safety
    /// The matrix holds `T`s and has this slot, aligned to 16 bytes unless it is elementwise.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load<T: Element>(&self, at: PackCoord) -> T::Pack {
        let from = self.address::<T>(at);
        // SAFETY: the caller's duty.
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
    /// As for [`Self::load`], if it was given.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load_if_given<T: Element>(&self, at: PackCoord) -> T::Pack {
        // SAFETY: the caller's duty.
        unsafe { self.load::<T>(PackCoord { exists: at.exists & self.is_given(), ..at }) }
    }

    /// Stores a pack, if the matrix was given.
    ///
    /// # Safety
    /// As for [`Self::load`], if it was given, and no other thread touches the slot.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store_if_given<T: Element>(&self, at: PackCoord, pack: T::Pack) {
        if self.is_given() {
            // SAFETY: the caller's duty.
            unsafe { self.store::<T>(at, pack) }
        }
    }

    /// Stores a pack.
    ///
    /// # Safety
    /// As for [`Self::load`], and no other thread touches the slot.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn store<T: Element>(&self, at: PackCoord, pack: T::Pack) {
        let to = self.address::<T>(at);
        // SAFETY: the caller's duty.
        unsafe {
            match at.elementwise {
                Some(count) => T::store_some(to, count, pack),
                None => for_lines::<T>(pack, |line, bits| to.cast::<Line>().at(line).store(bits)),
            }
        }
    }
}

/// Builds a pack from its lines.
#[cfg_attr(gpu, inline(always))]
pub fn pack_from<T: Element>(mut line: impl FnMut(u32) -> Line) -> T::Pack {
    let mut pack = T::Pack::zeroed();
    for index in 0..T::LINES {
        pack[index] = line(index as u32);
    }
    pack
}

/// Visits a pack's lines.
#[cfg_attr(gpu, inline(always))]
pub fn for_lines<T: Element>(pack: T::Pack, mut visit: impl FnMut(u32, Line)) {
    for index in 0..T::LINES {
        visit(index as u32, pack[index]);
    }
}
