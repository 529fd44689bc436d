//! `multimem` accesses, which go to every copy behind a multicast address.

use super::scalar::{self, fault_at};
use crate::access::{Access, Kind, Semantics};
use crate::exec::current::with_current;

/// Stores the low 4, 8 or 16 bytes of `value` into every copy. In a strong store, each word reaches
/// each copy separately.
pub fn multicast_store(address: u64, bytes: usize, value: u128, semantics: Semantics) {
    let access = Access { value, ..Access::new(Kind::MulticastStore, address, bytes, semantics) };
    scalar::for_each(access, bytes.min(4), |scalar| {
        for copy in begin_multicast(scalar.access, scalar.bytes) {
            scalar.store(Some(copy));
        }
    });
}

/// Loads 4, 8 or 16 bytes. For each word, `reduce` combines that word of every copy. The order of
/// the copies varies from call to call.
pub fn multicast_reduce(
    address: u64,
    bytes: usize,
    semantics: Semantics,
    reduce: impl Fn(&[u32]) -> u32,
) -> u128 {
    let (access, mut value) = (Access::new(Kind::MulticastLoad, address, bytes, semantics), 0);
    scalar::for_each(access, bytes.min(4), |scalar| {
        let copies = begin_multicast(scalar.access, scalar.bytes).into_iter();
        let loaded: Vec<_> = copies.map(|copy| scalar.load(Some(copy))).collect();
        for byte in (scalar.offset..scalar.offset + scalar.bytes).step_by(4) {
            let words: Vec<_> = loaded.iter().map(|bits| (bits >> (8 * byte)) as u32).collect();
            value |= u128::from(reduce(&words)) << (8 * byte);
        }
    });
    value
}

/// Counts a scalar's bytes as traffic, once for all copies, and returns the copies' indices in a
/// random order.
fn begin_multicast(access: &Access, bytes: usize) -> Vec<usize> {
    let copies = with_current(|scheduler, index, _| {
        let (view, _) = scheduler.memory.find_multicast(access.address)?;
        let traffic = &mut scheduler.traffic[scheduler.clusters[index].gpu];
        if access.kind.writes() {
            traffic.remote_bytes_written += bytes as u64;
        } else {
            traffic.remote_bytes_read += bytes as u64;
        }
        let mut copies: Vec<_> = (0..view.copies.len()).collect();
        scheduler.rng.shuffle(&mut copies);
        Ok(copies)
    });
    copies.unwrap_or_else(|why| fault_at(access, why))
}
