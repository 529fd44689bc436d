//! Accesses to global memory at unicast addresses, and fences.

use std::sync::atomic::Ordering::{AcqRel, Acquire, SeqCst};
use std::sync::atomic::{self, AtomicU32};

use super::scalar::{self, Scalar};
use crate::access::{Access, Fence, Kind, Semantics};
use crate::exec::current::with_current;
use crate::injector::{FaultInjector, Step};

/// Loads 1, 2, 4, 8 or 16 aligned bytes. A strong load of 16 bytes is two separate loads.
pub fn load(address: u64, bytes: usize, semantics: Semantics) -> u128 {
    load_scalars(Access::new(Kind::Load, address, bytes, semantics), bytes.min(8))
}

/// Loads 8 or 16 aligned bytes as separate 32-bit words.
pub fn load_words(address: u64, bytes: usize, semantics: Semantics) -> u128 {
    load_scalars(Access::new(Kind::Load, address, bytes, semantics), bytes.min(4))
}

/// Stores the low 1, 2, 4, 8 or 16 bytes of `value`. A strong store of 16 bytes is two separate
/// stores.
pub fn store(address: u64, bytes: usize, value: u128, semantics: Semantics) {
    let access = Access { value, ..Access::new(Kind::Store, address, bytes, semantics) };
    scalar::for_each(access, bytes.min(8), |scalar| scalar.store(None));
}

/// Stores the low 8 or 16 bytes of `value` as separate 32-bit words.
pub fn store_words(address: u64, bytes: usize, value: u128, semantics: Semantics) {
    let access = Access { value, ..Access::new(Kind::Store, address, bytes, semantics) };
    scalar::for_each(access, bytes.min(4), |scalar| scalar.store(None));
}

/// Replaces a word atomically, and returns its old value.
pub fn update(address: u64, semantics: Semantics, change: impl Fn(u32) -> u32) -> u32 {
    let mut old = 0;
    scalar::for_each(Access::new(Kind::Update, address, 4, semantics), 4, |scalar| {
        // SAFETY: `for_each` checked the alignment, and `resolve` returns a pointer that is in
        // bounds of a live region.
        let word = unsafe { AtomicU32::from_ptr(scalar.resolve(None).cast()) };
        old = word.update(AcqRel, Acquire, &change);
    });
    old
}

/// Executes a fence.
pub fn fence(fence: Fence) {
    with_current(|scheduler, index, thread| {
        let (cluster, mut fence) = (&mut scheduler.clusters[index], Some(fence));
        if let Some(FaultInjector(hook)) = &scheduler.config.injector {
            hook(cluster.origin(thread), Step::Fence(&mut fence));
        }
        if let Some(fence) = fence.filter(|_| scheduler.config.checks_races) {
            cluster.threads[thread].thread_clock.fence(fence);
        }
    });
    // Another process may share the memory, so the CPU needs a real fence too.
    atomic::fence(SeqCst);
}

#[inline]
fn load_scalars(access: Access, scalar_bytes: usize) -> u128 {
    let mut value = 0;
    scalar::for_each(access, scalar_bytes, |scalar: Scalar<'_>| {
        value |= scalar.load(None);
    });
    value
}
