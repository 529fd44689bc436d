//! Dropping a group without hanging, and without freeing memory that a peer may still write.
//!
//! Ranks say goodbye through the workspaces, not through the bootstrap, because only this wait can
//! be given a deadline.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use warpweld_kernels::collective::workspace::{DEPARTURES, MAX_RANKS};

use super::Group;
use super::symmetric::Replica;
use crate::device::backend::DEFAULT_STREAM;
use crate::{Device, lock};

const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// CUDA wants a mapping closed before its memory is freed, but the goodbye has to go through it.
/// The peer closes it next, and is given this long.
const CLOSING_TIME: Duration = Duration::from_millis(20);

/// Workspaces whose groups were dropped before all peers had said goodbye.
static ORPHANS: Mutex<Vec<Orphan>> = Mutex::new(Vec::new());

struct Orphan {
    workspace: Arc<Replica>,
    /// The ranks in other address spaces.
    awaited: Vec<usize>,
}

impl Orphan {
    /// Whether all have said goodbye, or `None` if the device cannot tell.
    fn is_deserted(&self) -> Option<bool> {
        let Replica { memory, device } = &*self.workspace;
        let mut flags = [0u32; MAX_RANKS as usize];
        let (address, bytes) =
            (memory.address() + DEPARTURES, bytemuck::cast_slice_mut(&mut flags));
        // SAFETY: the workspace is still allocated.
        unsafe { device.backend().read(DEFAULT_STREAM, address, bytes) }.ok()?;
        Some(self.awaited.iter().all(|&rank| flags[rank] != 0))
    }
}

/// Frees the device's orphans that no peer uses any more. Those of another device are left alone,
/// because a borrowed context may be gone.
pub(super) fn free_orphans(device: &Device) {
    let deserted = |orphan: &mut Orphan| {
        orphan.workspace.device.is(device) && orphan.is_deserted() == Some(true)
    };
    let freed: Vec<_> = lock(&ORPHANS).extract_if(.., deserted).collect();
    if !freed.is_empty() {
        std::thread::sleep(CLOSING_TIME);
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let (backend, awaited) = (self.device.backend(), self.workspaces.distant_ranks());
        let idle = backend.synchronize_device().is_ok();
        let own_flag = DEPARTURES + 4 * self.rank as u64;
        self.workspaces.unmap_peers(|workspace| {
            if idle {
                // SAFETY: that rank keeps its workspace until it has seen this flag.
                let _ = unsafe { backend.write(DEFAULT_STREAM, workspace + own_flag, &[1; 4]) };
            }
        });
        if awaited.is_empty() {
            return;
        }
        let orphan = Orphan { workspace: self.workspaces.own(), awaited };
        let patience = if self.check().is_ok() { self.timeout } else { Duration::ZERO };
        let start = Instant::now();
        while start.elapsed() < patience && orphan.is_deserted() == Some(false) {
            std::thread::sleep(POLL_INTERVAL);
        }
        if orphan.is_deserted() != Some(true) {
            tracing::warn!(rank = self.rank(), "a peer may still use the workspace, so it is kept");
        }
        lock(&ORPHANS).push(orphan);
        free_orphans(&self.device);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Bootstrap, GroupOptions, Simulator, ThreadBootstrap};

    #[test]
    fn a_workspace_that_a_peer_still_had_is_freed_with_the_next_group() {
        let options = GroupOptions::new::<f32>(1, 8).timeout(Duration::from_millis(10));
        ThreadBootstrap::run(2, |bootstrap| {
            let device = Simulator::new(0).unwrap().device();
            let mut group = Some(Group::new(&device, &bootstrap, &options).unwrap());
            let workspace = Arc::downgrade(&group.as_ref().unwrap().workspaces.own());
            for turn in 0..2 {
                if turn == bootstrap.rank() {
                    group.take();
                }
                bootstrap.all_gather(&[0]).unwrap();
            }
            assert_eq!(workspace.upgrade().is_some(), bootstrap.rank() == 0);
            let _next = Group::new(&device, &bootstrap, &options).unwrap();
            assert!(workspace.upgrade().is_none());
        })
        .unwrap();
    }
}
