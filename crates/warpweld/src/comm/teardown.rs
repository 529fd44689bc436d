//! Dropping symmetric memory without hanging, and without taking it from a peer that may use it.
//!
//! The driver counts references to memory that was shared by descriptor or fabric handle, so each
//! rank just lets go. It does not for legacy IPC, nor for a copy's place in a multicast view. There
//! a copy is freed only after every other rank has said [goodbye](Farewell).

use std::mem::{forget, take};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::farewell::Farewell;
use super::replica::Replica;
use super::symmetric::Symmetric;
use crate::{Device, lock};

const POLL_INTERVAL: Duration = Duration::from_micros(200);

/// Copies that were dropped before all peers had said goodbye.
static ORPHANS: Mutex<Vec<Orphan>> = Mutex::new(Vec::new());

struct Orphan {
    replica: Arc<Replica>,
    farewell: Farewell,
}

impl Orphan {
    /// Whether all have said goodbye, or `None` if that cannot be told.
    fn is_deserted(&self) -> Option<bool> {
        self.farewell.is_over(&self.replica)
    }
}

/// Frees the device's orphans that no peer uses any more. Those of another device are left alone,
/// because a borrowed context may be gone.
pub(crate) fn free_orphans(device: &Device) {
    let on_device = |orphan: &mut Orphan| orphan.replica.device.is(device);
    // The driver is not called under the lock, which every device's drops need.
    let orphans: Vec<_> = lock(&ORPHANS).extract_if(.., on_device).collect();
    let kept: Vec<_> = orphans.into_iter().filter(|it| it.is_deserted() != Some(true)).collect();
    lock(&ORPHANS).extend(kept);
}

impl Symmetric {
    /// Lets go of the other ranks' copies, and waits this long for them to let go of this one.
    pub(super) fn leave(&mut self, patience: Duration) {
        let (mappings, farewell) = (take(&mut self.mappings), self.farewell.take());
        if mappings.is_empty() && farewell.is_none() {
            return;
        }
        if let Err(error) = self.own.device.backend().synchronize_device() {
            // As during an engine's capture. Unmapping what a kernel still uses would fault the whole context.
            tracing::warn!(%error, "kernels may still use shared memory, so it is kept");
            return forget((mappings, Arc::clone(&self.own)));
        }
        let Some(farewell) = farewell else { return };
        farewell.say(&self.own.device, mappings);
        let (orphan, start) = (Orphan { replica: Arc::clone(&self.own), farewell }, Instant::now());
        while start.elapsed() < patience && orphan.is_deserted() == Some(false) {
            std::thread::sleep(POLL_INTERVAL);
        }
        if !patience.is_zero() && orphan.is_deserted() != Some(true) {
            tracing::warn!("a peer may still use the workspace, so it is kept");
        }
        lock(&ORPHANS).push(orphan);
        free_orphans(&self.own.device);
    }
}

impl Drop for Symmetric {
    fn drop(&mut self) {
        // Ranks may drop their buffers in any order, so none can wait for another.
        self.leave(Duration::ZERO);
    }
}
