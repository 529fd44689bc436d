//! The host's view of a row of the table.

use warpweld_simt::entry::Kernel;

use crate::element::DType;

/// One row of the table: a kernel function, compiled once for each of some input types.
#[derive(Debug)]
pub struct Variant<P: 'static> {
    /// The kernel for each input type.
    pub(super) kernels: &'static [(DType, Kernel<P>)],
    /// How many packs of a row each thread keeps in registers, or 0 if the kernel keeps no rows.
    pub packs: u32,
}

impl<P> Variant<P> {
    /// The kernel for this input type, if the table has one.
    #[inline]
    pub const fn get(&self, dtype: DType) -> Option<&'static Kernel<P>> {
        let mut index = 0;
        while index < self.kernels.len() {
            let (compiled_for, kernel) = &self.kernels[index];
            if *compiled_for as u8 == dtype as u8 {
                return Some(kernel);
            }
            index += 1;
        }
        None
    }

    /// The kernel for an input type that the caller has already checked.
    ///
    /// # Panics
    /// If the row does not list that type, which is a bug in the library.
    #[inline]
    #[track_caller]
    pub const fn of(&self, dtype: DType) -> &'static Kernel<P> {
        self.get(dtype).expect("the table of kernels lacks a type that the host accepts")
    }
}

/// The index of a symbol in a list that has it.
pub(super) const fn index_of(symbol: &str, symbols: &[&str]) -> usize {
    let mut index = 0;
    while !symbols[index].eq_ignore_ascii_case(symbol) {
        index += 1;
    }
    index
}

/// Joins lists that have `N` items in all, and of which the first is not empty.
pub(super) const fn concat<T: Copy, const N: usize>(mut lists: &[&[T]]) -> [T; N] {
    let (mut all, mut len) = ([lists[0][0]; N], 0);
    while let [list, rest @ ..] = lists {
        all.split_at_mut(len).1.split_at_mut(list.len()).0.copy_from_slice(list);
        (len, lists) = (len + list.len(), rest);
    }
    all
}
