//! Passes accesses to the simulator, with the order and scope that their instructions name.

use bytemuck::Pod;
use warpweld_sim::{Order, Scope, Semantics};

use super::DevPtr;
use crate::sim;

/// The qualifiers of an instruction. They are parsed from its PTX text, so that the model cannot
/// differ from it.
#[derive(Clone, Copy)]
pub(crate) struct Qualifiers {
    pub(crate) semantics: Semantics,
    moves_words: bool,
}

impl Qualifiers {
    pub(super) const WEAK: Self = Self::of("");
    pub(super) const RELAXED_GPU: Self = Self::of(".relaxed.gpu");

    pub(crate) const fn of(ptx: &str) -> Self {
        let order = match () {
            () if contains(ptx, ".relaxed") => Order::Relaxed,
            () if contains(ptx, ".acquire") => Order::Acquire,
            () if contains(ptx, ".release") => Order::Release,
            () if contains(ptx, ".acq_rel") => Order::AcqRel,
            () => Order::Weak,
        };
        let scope = if contains(ptx, ".sys") { Scope::System } else { Scope::Gpu };
        Self { semantics: (order, scope), moves_words: contains(ptx, ".v4.b32") }
    }
}

const fn contains(text: &str, part: &str) -> bool {
    let (text, part) = (text.as_bytes(), part.as_bytes());
    let (mut start, mut matched) = (0, 0);
    while matched < part.len() && start + part.len() <= text.len() {
        let agrees = text[start + matched] == part[matched];
        (start, matched) = if agrees { (start, matched + 1) } else { (start + 1, 0) };
    }
    matched == part.len()
}

/// The value in the low bytes of `bits`.
#[inline]
pub(crate) fn from_bits<T: Pod>(bits: u128) -> T {
    bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()])
}

#[inline]
pub(crate) fn to_bits<T: Pod>(value: T) -> u128 {
    let mut bytes = [0; 16];
    bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    u128::from_le_bytes(bytes)
}

#[inline]
pub(super) fn load<T: Pod>(from: DevPtr<T>, qualifiers: Qualifiers) -> T {
    let load = if qualifiers.moves_words { sim::load_words } else { sim::load };
    from_bits(load(from.0, size_of::<T>(), qualifiers.semantics))
}

#[inline]
pub(super) fn store<T: Pod>(to: DevPtr<T>, value: T, qualifiers: Qualifiers) {
    let store = if qualifiers.moves_words { sim::store_words } else { sim::store };
    store(to.0, size_of::<T>(), to_bits(value), qualifiers.semantics);
}

pub(super) fn update(at: DevPtr<u32>, qualifiers: Qualifiers, change: impl Fn(u32) -> u32) -> u32 {
    sim::update(at.0, qualifiers.semantics, change)
}
