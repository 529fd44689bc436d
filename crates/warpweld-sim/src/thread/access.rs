//! Accesses to device memory at ordinary addresses, and fences.

use std::sync::atomic::Ordering::{AcqRel, Acquire, SeqCst};
use std::sync::atomic::{self, AtomicU32};

use super::scalar::{self, Scalar};
use crate::{Access, Fence, Kind, Semantics};

/// Loads 1, 2, 4, 8 or 16 aligned bytes. Sixteen are two separate loads.
pub fn load(address: u64, bytes: usize, semantics: Semantics) -> u128 {
    load_scalars(Access::new(Kind::Load, address, bytes, semantics), bytes.min(8))
}

/// Loads 8 or 16 aligned bytes as separate 32-bit words.
pub fn load_words(address: u64, bytes: usize, semantics: Semantics) -> u128 {
    load_scalars(Access::new(Kind::Load, address, bytes, semantics), bytes.min(4))
}

/// Stores the low 1, 2, 4, 8 or 16 bytes of `value`. Sixteen are two separate stores.
pub fn store(address: u64, bytes: usize, value: u128, semantics: Semantics) {
    let access = Access { value, ..Access::new(Kind::Store, address, bytes, semantics) };
    scalar::for_each(access, bytes.min(8), |scalar| scalar.store(None));
}

/// Stores the low 8 or 16 bytes of `value` as separate 32-bit words.
pub fn store_words(address: u64, bytes: usize, value: u128, semantics: Semantics) {
    let access = Access { value, ..Access::new(Kind::Store, address, bytes, semantics) };
    scalar::for_each(access, bytes.min(4), |scalar| scalar.store(None));
}

/// Replaces a word atomically, and returns what it held.
pub fn update(address: u64, semantics: Semantics, change: impl Fn(u32) -> u32) -> u32 {
    let mut old = 0;
    scalar::for_each(Access::new(Kind::Update, address, 4, semantics), 4, |scalar| {
        // SAFETY: the pointer is in bounds and aligned, and its region is alive.
        let word = unsafe { AtomicU32::from_ptr(scalar.reach(None).cast()) };
        old = word.update(AcqRel, Acquire, &change);
    });
    old
}

/// Orders the thread's accesses.
pub fn fence(_: Fence) {
    atomic::fence(SeqCst);
}

#[inline]
fn load_scalars(access: Access, scalar_bytes: usize) -> u128 {
    let mut value = 0;
    scalar::for_each(access, scalar_bytes, |scalar: Scalar<'_>| {
        value |= u128::from(scalar.load(None)) << (8 * scalar.offset);
    });
    value
}
