//! Checked accesses to device and shared memory, and the traffic that they cause.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use super::{fault, maybe_yield, with_current};
use crate::memory::Home;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Load,
    Store,
    Update,
}

/// Loads 1, 2, 4, 8 or 16 aligned bytes of device memory. Sixteen are two separate loads.
pub fn load(address: u64, bytes: usize) -> u128 {
    let mut value = 0;
    for_each_scalar(Kind::Load, address, bytes, |pointer, bytes, shift| {
        // SAFETY: the pointer is in bounds and aligned, and its region is alive.
        let scalar = unsafe {
            match bytes {
                1 => u64::from(AtomicU8::from_ptr(pointer).load(Acquire)),
                2 => u64::from(AtomicU16::from_ptr(pointer.cast()).load(Acquire)),
                4 => u64::from(AtomicU32::from_ptr(pointer.cast()).load(Acquire)),
                _ => AtomicU64::from_ptr(pointer.cast()).load(Acquire),
            }
        };
        value |= u128::from(scalar) << shift;
    });
    value
}

/// Stores the low 1, 2, 4, 8 or 16 bytes of `value`. Sixteen are two separate stores.
pub fn store(address: u64, bytes: usize, value: u128) {
    for_each_scalar(Kind::Store, address, bytes, |pointer, bytes, shift| {
        let scalar = (value >> shift) as u64;
        // SAFETY: as in `load`.
        unsafe {
            match bytes {
                1 => AtomicU8::from_ptr(pointer).store(scalar as u8, Release),
                2 => AtomicU16::from_ptr(pointer.cast()).store(scalar as u16, Release),
                4 => AtomicU32::from_ptr(pointer.cast()).store(scalar as u32, Release),
                _ => AtomicU64::from_ptr(pointer.cast()).store(scalar, Release),
            }
        }
    });
}

/// Replaces a word of device memory atomically, and returns what it held.
pub fn update(address: u64, change: impl Fn(u32) -> u32) -> u32 {
    let mut old = 0;
    for_each_scalar(Kind::Update, address, 4, |pointer, _, _| {
        // SAFETY: as in `load`.
        let word = unsafe { AtomicU32::from_ptr(pointer.cast()) };
        old = word.update(AcqRel, Acquire, &change);
    });
    old
}

/// Calls `access` with each scalar's pointer, size and bit position, in any order, as a GPU may.
#[inline]
fn for_each_scalar(
    kind: Kind,
    address: u64,
    bytes: usize,
    mut access: impl FnMut(*mut u8, usize, u64),
) {
    let refuse = |why: &str| -> ! {
        let verb = if kind == Kind::Load { "load" } else { "store" };
        fault(format_args!("{bytes}-byte {verb} at {address:#x} is {why}"))
    };
    if !bytes.is_power_of_two() || bytes > 16 || !address.is_multiple_of(bytes as u64) {
        refuse("misaligned");
    }
    let offsets: &[u64] = match bytes {
        16 if with_current(|scheduler, _, _| scheduler.rng.bool()) => &[8, 0],
        16 => &[0, 8],
        _ => &[0],
    };
    for &offset in offsets {
        maybe_yield();
        match resolve(kind, address + offset, bytes.min(8)) {
            Ok(pointer) => access(pointer, bytes.min(8), offset * 8),
            Err(why) => refuse(&why),
        }
    }
}

/// Finds a scalar and accounts for the access. The pointer is good until the thread next yields.
fn resolve(kind: Kind, address: u64, bytes: usize) -> Result<*mut u8, String> {
    with_current(|scheduler, index, thread| {
        let (region, offset) = scheduler.memory.find(address)?;
        let pointer = region.span(offset, bytes)?;
        let cluster = &mut scheduler.clusters[index];
        let (thread, traffic) = (&mut cluster.threads[thread], &mut scheduler.traffic[cluster.gpu]);
        let remote = ![Home::Gpu(cluster.gpu), Home::Host].contains(&region.home);
        let remote_bytes = if remote { bytes as u64 } else { 0 };
        let trips = region.trips(offset);
        if kind != Kind::Store {
            thread.last_load = Some(address);
            let written_after = trips.map_or(0, |trips| trips.load(Relaxed));
            thread.round_trips = thread.round_trips.max(written_after) + u32::from(remote);
            traffic.remote_bytes_read += remote_bytes;
        }
        if kind != Kind::Load {
            if let Some(trips) = trips {
                trips.store(thread.round_trips + u32::from(remote), Relaxed);
            }
            traffic.remote_bytes_written += remote_bytes;
            scheduler.changes += 1;
        }
        Ok(pointer)
    })
}

/// Lets `access` read and change `N` aligned bytes of shared memory as one step.
///
/// `block` is a position in the cluster, or `None` for the thread's own block.
pub fn shared<const N: usize, R>(
    block: Option<u32>,
    offset: u32,
    access: impl FnOnce(&mut [u8; N]) -> R,
) -> R {
    maybe_yield();
    let outcome = with_current(|scheduler, index, thread| {
        let cluster = &mut scheduler.clusters[index];
        cluster.threads[thread].last_load = None;
        let position = block.map_or(cluster.place(thread).0, |block| block as usize);
        let block = cluster.blocks.get_mut(position).ok_or("in no block of the cluster")?;
        if block.live_threads == 0 {
            return Err("in a block that has exited");
        }
        if !(offset as usize).is_multiple_of(N) {
            return Err("misaligned");
        }
        let bytes = block.shared.get_mut(offset as usize..).and_then(<[u8]>::first_chunk_mut);
        let bytes = bytes.ok_or("out of bounds")?;
        let before = *bytes;
        let result = access(bytes);
        scheduler.changes += u64::from(*bytes != before);
        Ok(result)
    });
    outcome.unwrap_or_else(|why| {
        fault(format_args!("{N}-byte access to shared memory at {offset} is {why}"))
    })
}
