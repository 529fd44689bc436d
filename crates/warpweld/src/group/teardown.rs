//! Dropping a group without hanging, and without freeing memory that a peer may still write.
//!
//! Ranks say goodbye through the workspaces, not through the bootstrap, because only this wait can
//! be given a deadline.

use std::time::{Duration, Instant};

use warpweld_kernels::collective::workspace::{DEPARTURES, MAX_RANKS};

use super::Group;
use crate::Result;
use crate::device::backend::DEFAULT_STREAM;

const POLL_INTERVAL: Duration = Duration::from_micros(200);

impl Drop for Group {
    fn drop(&mut self) {
        if !self.depart().unwrap_or(false) {
            tracing::warn!(
                rank = self.rank(),
                "a peer may still use the workspace, so it is not freed"
            );
            self.workspaces.leak();
        }
    }
}

impl Group {
    /// Returns whether every rank in another address space has departed too.
    fn depart(&mut self) -> Result<bool> {
        let backend = self.device.backend();
        backend.synchronize_device()?;
        let distant = self.workspaces.distant_ranks();
        let own_flag = DEPARTURES + 4 * u64::from(self.link.rank);
        for &rank in &distant {
            let flag = self.workspaces.address(rank) + own_flag;
            // SAFETY: that rank keeps its workspace until it has seen this flag.
            unsafe { backend.write(DEFAULT_STREAM, flag, &1u32.to_ne_bytes()) }?;
        }
        self.workspaces.unmap_peers();

        let patience = if self.check().is_ok() { self.timeout() } else { Duration::ZERO };
        let (start, mut flags) = (Instant::now(), [0u32; MAX_RANKS as usize]);
        while distant.iter().any(|&rank| flags[rank] == 0) {
            let late = start.elapsed() >= patience;
            let address = self.link.local.address() + DEPARTURES;
            // SAFETY: this rank's own workspace is still allocated.
            unsafe { backend.read(DEFAULT_STREAM, address, bytemuck::cast_slice_mut(&mut flags)) }?;
            if late {
                break;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(distant.iter().all(|&rank| flags[rank] != 0))
    }
}
