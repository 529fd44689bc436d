//! Copies that run beside the kernels.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::Gpu;

impl Gpu {
    /// Copies whole, aligned words now, as a copy engine would that kernels tell what to do through
    /// host memory. Each aligned 64 bits move as one. It is not checked for races.
    pub fn transfer(&self, to: u64, from: u64, bytes: usize) -> io::Result<()> {
        let memory = Arc::clone(&self.machine.board().memory);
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
        written.fed.store(true, Relaxed);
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
