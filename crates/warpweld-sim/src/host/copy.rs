//! Copies to, from and within global memory. They take effect at once, beside any running kernel.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::gpu::Gpu;
use crate::access::Kind;

impl Gpu {
    /// Copies `data` to global memory now, without waiting for queued work. If the copy races with
    /// a kernel, the race is found when the machine next runs.
    pub fn write(&self, address: u64, data: &[u8]) -> io::Result<()> {
        // SAFETY: `with_span` checked the range, and host slices never lie in device memory.
        self.with_span(Kind::Store, address, data.len(), |to| unsafe {
            to.copy_from(data.as_ptr(), data.len())
        })
    }

    /// Copies global memory into `data` now. Races are found as for [`Self::write`].
    pub fn read(&self, address: u64, data: &mut [u8]) -> io::Result<()> {
        let len = data.len();
        // SAFETY: `with_span` checked the range, and host slices never lie in device memory.
        self.with_span(Kind::Load, address, len, |from| unsafe {
            from.copy_to(data.as_mut_ptr(), len)
        })
    }

    fn with_span(
        &self,
        kind: Kind,
        address: u64,
        bytes: usize,
        copy: impl FnOnce(*mut u8),
    ) -> io::Result<()> {
        let refused = |why: &str| io::Error::other(format!("{address:#x} is {why}"));
        let mut state = self.machine.state();
        let memory = Arc::clone(&state.memory);
        let (region, offset) = memory.find_unicast(address).map_err(refused)?;
        let pointer = region.span(offset, bytes).map_err(|why| refused(&why))?;
        if self.machine.config().checks_races && region.is_traced() {
            let busy = !state.queues.is_empty();
            state.host.copies(kind, address, bytes, busy);
        }
        drop(state);
        copy(pointer);
        Ok(())
    }

    /// Copies whole, aligned words now, as a copy engine does for a plan's proxy thread. Each
    /// aligned 64-bit word moves atomically. The copy is not checked for races.
    pub fn transfer(&self, to: u64, from: u64, bytes: usize) -> io::Result<()> {
        let memory = Arc::clone(&self.machine.state().memory);
        let find = |address: u64| {
            let refused = |why: &str| io::Error::other(format!("{address:#x} is {why}"));
            if !(address | bytes as u64).is_multiple_of(4) {
                return Err(refused("misaligned"));
            }
            let (region, offset) = memory.find_unicast(address).map_err(refused)?;
            Ok((region, region.span(offset, bytes).map_err(|why| refused(&why))?))
        };
        let is_wide = (to | from | bytes as u64).is_multiple_of(8);
        let ((written, to), (_, from)) = (find(to)?, find(from)?);
        written.written_by_copy_engine.store(true, Relaxed);
        for at in (0..bytes).step_by(if is_wide { 8 } else { 4 }) {
            // SAFETY: both ranges are aligned and in bounds, and `memory` keeps them mapped.
            unsafe {
                let (to, from) = (to.add(at), from.add(at));
                if is_wide {
                    let value = AtomicU64::from_ptr(from.cast()).load(Acquire);
                    AtomicU64::from_ptr(to.cast()).store(value, Release);
                } else {
                    let value = AtomicU32::from_ptr(from.cast()).load(Acquire);
                    AtomicU32::from_ptr(to.cast()).store(value, Release);
                }
            }
        }
        Ok(())
    }
}
