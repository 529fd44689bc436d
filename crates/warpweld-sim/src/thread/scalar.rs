//! The indivisible parts of an access: where they land, and the traffic that they cause.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::{fault, maybe_yield, with_current};
use crate::memory::{AddressSpace, Home, Region};
use crate::{Access, Order};

#[derive(Clone, Copy)]
pub(super) struct Scalar<'a> {
    pub(super) access: &'a Access,
    /// Its distance from the access's first byte.
    pub(super) offset: usize,
    pub(super) bytes: usize,
}

/// Visits an access's scalars in any order, as a GPU may.
#[inline]
pub(super) fn for_each(access: Access, bytes: usize, mut visit: impl FnMut(Scalar<'_>)) {
    let size = access.bytes;
    if !size.is_power_of_two() || size > 16 || access.address & (size as u64 - 1) != 0 {
        refuse(&access, "misaligned");
    }
    let mut order = [0, 1, 2, 3];
    let order = &mut order[..size >> bytes.trailing_zeros()];
    if order.len() > 1 {
        with_current(|scheduler, _, _| scheduler.rng.shuffle(order));
    }
    for &mut index in order {
        visit(Scalar { access: &access, offset: index * bytes, bytes });
    }
}

#[cold]
pub(super) fn refuse(access: &Access, why: &str) -> ! {
    let Access { bytes, kind, address, .. } = access;
    fault(format_args!("{bytes}-byte {kind} at {address:#x} is {why}"))
}

/// `copy` picks one of the allocations behind a multicast address.
impl Scalar<'_> {
    #[inline]
    pub(super) fn load(self, copy: Option<usize>) -> u64 {
        let pointer = self.reach(copy);
        // SAFETY: the pointer is in bounds and aligned, and its region is alive.
        unsafe {
            match self.bytes {
                1 => u64::from(AtomicU8::from_ptr(pointer).load(Acquire)),
                2 => u64::from(AtomicU16::from_ptr(pointer.cast()).load(Acquire)),
                4 => u64::from(AtomicU32::from_ptr(pointer.cast()).load(Acquire)),
                _ => AtomicU64::from_ptr(pointer.cast()).load(Acquire),
            }
        }
    }

    #[inline]
    pub(super) fn store(self, copy: Option<usize>) {
        let (pointer, value) = (self.reach(copy), (self.access.value >> (8 * self.offset)) as u64);
        // SAFETY: as in `load`.
        unsafe {
            match self.bytes {
                1 => AtomicU8::from_ptr(pointer).store(value as u8, Release),
                2 => AtomicU16::from_ptr(pointer.cast()).store(value as u16, Release),
                4 => AtomicU32::from_ptr(pointer.cast()).store(value as u32, Release),
                _ => AtomicU64::from_ptr(pointer.cast()).store(value, Release),
            }
        }
    }

    /// Finds the scalar and accounts for it. The pointer is good until the thread next yields.
    pub(super) fn reach(self, copy: Option<usize>) -> *mut u8 {
        maybe_yield();
        let (Access { kind, order, .. }, address) =
            (*self.access, self.access.address + self.offset as u64);
        let pointer: Result<_, String> = with_current(|scheduler, index, thread| {
            let (region, offset) = locate(&scheduler.memory, address, copy)?;
            let pointer = region.span(offset, self.bytes)?;
            let cluster = &mut scheduler.clusters[index];
            let thread = &mut cluster.threads[thread];
            let traffic = &mut scheduler.traffic[cluster.gpu];
            let foreign = ![Home::Gpu(cluster.gpu), Home::Host].contains(&region.home);
            // Even its own copy is reached through the switch, but the bytes count only once.
            let remote = foreign || kind.is_multicast();
            let remote_bytes = if foreign && !kind.is_multicast() { self.bytes as u64 } else { 0 };
            let trips = region.trips(offset);
            if kind.reads() {
                thread.last_load = Some(address);
                let behind = trips.map_or(0, |trips| trips.load(Relaxed));
                // A remote acquire is a wait, so what follows it cannot be in flight beside it.
                if remote && order != Order::Acquire {
                    thread.trips.pull(behind);
                } else {
                    thread.trips.see(behind + u32::from(remote));
                }
                traffic.remote_bytes_read += remote_bytes;
            }
            if kind.writes() {
                if let Some(trips) = trips {
                    trips.store(thread.trips.longest() + u32::from(remote), Relaxed);
                }
                traffic.remote_bytes_written += remote_bytes;
                scheduler.changes += 1;
            }
            Ok(pointer)
        });
        pointer.unwrap_or_else(|why| refuse(self.access, &why))
    }
}

#[inline]
fn locate(
    memory: &AddressSpace,
    address: u64,
    copy: Option<usize>,
) -> Result<(&Region, usize), &'static str> {
    let Some(copy) = copy else { return memory.find_unicast(address) };
    let (view, offset) = memory.find_multicast(address)?;
    let found = memory.find_unicast(view.copies[copy]);
    Ok((found.map_err(|_| "in a multicast view of which a copy has been freed")?.0, offset))
}
