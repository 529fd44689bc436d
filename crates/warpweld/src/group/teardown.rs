//! Dropping symmetric memory without hanging, and without taking it from a peer that may use it.
//!
//! The driver counts references to memory that was shared by descriptor or fabric handle, so each
//! rank just lets go. It does not for legacy IPC, nor for a copy's place in a multicast view. There
//! ranks say goodbye through the memory itself, because only that wait can be given a deadline.

use std::mem::{forget, replace, take};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use warpweld_kernels::collective::workspace::MAX_RANKS;

use super::Group;
use super::symmetric::{Mapping, Replica, Symmetric};
use crate::device::backend::DEFAULT_STREAM;
use crate::{Device, Error, lock};

/// A word from each rank, set when it will touch this copy no more.
pub(super) const DEPARTURE_BYTES: usize = 4 * MAX_RANKS as usize;

const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// Legacy IPC wants a mapping closed before its memory is freed, but the goodbye has to go through
/// it. The peer closes it next, and is given this long.
const CLOSING_TIME: Duration = Duration::from_millis(20);

/// Copies that were dropped before all peers had said goodbye.
static ORPHANS: Mutex<Vec<Orphan>> = Mutex::new(Vec::new());

pub(super) struct Farewell {
    /// The offset of the departure words in every copy.
    pub departures: u64,
    pub rank: usize,
    /// The ranks in other address spaces.
    pub awaited: Vec<usize>,
    pub must_close_first: bool,
}

struct Orphan {
    replica: Arc<Replica>,
    farewell: Farewell,
}

impl Orphan {
    /// Whether all have said goodbye, or `None` if the device cannot tell.
    fn is_deserted(&self) -> Option<bool> {
        let Replica { memory, device, .. } = &*self.replica;
        let mut words = [0u32; MAX_RANKS as usize];
        let address = memory.address() + self.farewell.departures;
        let bytes = bytemuck::cast_slice_mut(&mut words);
        // SAFETY: the copy is still allocated.
        unsafe { device.backend().read(DEFAULT_STREAM, address, bytes) }.ok()?;
        Some(self.farewell.awaited.iter().all(|&rank| words[rank] != 0))
    }
}

/// Frees the device's orphans that no peer uses any more. Those of another device are left alone,
/// because a borrowed context may be gone.
pub(super) fn free_orphans(device: &Device) {
    let on_device = |orphan: &mut Orphan| orphan.replica.device.is(device);
    // The driver is not called under the lock, which every device's drops need.
    let orphans: Vec<_> = lock(&ORPHANS).extract_if(.., on_device).collect();
    let (freed, kept): (Vec<_>, _) =
        orphans.into_iter().partition(|orphan| orphan.is_deserted() == Some(true));
    lock(&ORPHANS).extend(kept);
    if freed.iter().any(|orphan| orphan.farewell.must_close_first) {
        std::thread::sleep(CLOSING_TIME);
    }
}

impl Symmetric {
    /// Lets go of the other ranks' copies, and waits this long for them to let go of this one.
    fn leave(&mut self, patience: Duration) {
        if self.mappings.is_empty() {
            return;
        }
        let backend = self.own.device.backend();
        if let Err(error) = backend.synchronize_device() {
            // As during a capture. Unmapping what a kernel still uses would fault the whole context.
            tracing::warn!(%error, "kernels may still use shared memory, so it is kept");
            return forget((take(&mut self.mappings), Arc::clone(&self.own)));
        }
        let farewell = self.farewell.take();
        for mapping in self.mappings.drain(..) {
            if let (Mapping::Imported(memory), Some(farewell)) = (&mapping, &farewell) {
                let word = memory.address() + farewell.departures + 4 * farewell.rank as u64;
                // SAFETY: that rank keeps its copy until it has seen this word.
                let _ = unsafe { backend.write(DEFAULT_STREAM, word, &[1; 4]) };
            }
        }
        let Some(farewell) = farewell else { return };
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

impl Group {
    /// Moves all that needs a teardown into a new value.
    fn hollow_out(&mut self) -> Self {
        Self {
            shared: replace(&mut self.shared, Err(Error::argument("group", "has been dropped"))),
            holds: take(&mut self.holds),
            executors: take(&mut self.executors),
            device: self.device.clone(),
            roster: self.roster.clone(),
            options: self.options.clone(),
            passed_over: Vec::new(),
            no_multicast: None,
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if self.device.has_open_capture() {
            return self.device.clone().drop_outside_captures(self.hollow_out());
        }
        // A call in flight may yet poison the group.
        let waits = self.device.backend().synchronize_device().and_then(|()| self.check()).is_ok();
        if let (true, Ok(shared)) = (waits && !std::thread::panicking(), &mut self.shared) {
            shared.workspaces.leave(self.options.timeout);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Bootstrap, GroupOptions, Sharing, Simulator, ThreadBootstrap, Transport};

    /// Each rank has a simulator of its own, as if it were a process.
    fn two_ranks(options: &GroupOptions, body: impl Fn(Group, &ThreadBootstrap) + Sync) {
        let rank = |bootstrap| {
            let device = Simulator::with_multicast(0).unwrap().device();
            body(Group::new(&device, &bootstrap, options).unwrap(), &bootstrap);
        };
        ThreadBootstrap::run(2, rank).unwrap();
    }

    /// Gives the time of this rank's drop.
    fn drop_in_turn(group: Group, bootstrap: &ThreadBootstrap) -> Duration {
        let (mut group, mut time) = (Some(group), Duration::ZERO);
        for turn in 0..2 {
            let start = Instant::now();
            group.take_if(|_| turn == bootstrap.rank());
            time += start.elapsed();
            bootstrap.all_gather(&[0]).unwrap();
        }
        time
    }

    #[test]
    fn a_workspace_that_a_peer_still_had_is_freed_with_the_next_group() {
        let usual = GroupOptions::new::<f32>(1, 8).timeout(Duration::from_millis(10));
        let mut multicast = usual.clone().transport(Transport::Multicast);
        multicast.tests_multicast = false;
        for options in [usual.sharing(Sharing::LegacyIpc), multicast] {
            two_ranks(&options, |group, bootstrap| {
                let workspace = Arc::downgrade(&group.shared.as_ref().unwrap().workspaces.own);
                let device = group.device.clone();
                drop_in_turn(group, bootstrap);
                assert_eq!(workspace.upgrade().is_some(), bootstrap.rank() == 0);
                let _next = Group::new(&device, bootstrap, &options).unwrap();
                assert!(workspace.upgrade().is_none());
            });
        }
    }

    #[test]
    fn counted_memory_is_let_go_at_once() {
        let options = GroupOptions::new::<f32>(1, 8).transport(Transport::PeerToPeer);
        two_ranks(&options.clone().sharing(Sharing::Descriptors), |group, bootstrap| {
            let workspace = Arc::downgrade(&group.shared.as_ref().unwrap().workspaces.own);
            assert!(drop_in_turn(group, bootstrap) < options.timeout);
            assert!(workspace.upgrade().is_none());
        });
    }

    #[test]
    fn a_poisoned_group_waits_for_nobody() {
        let timeout = Duration::from_secs(1);
        let options = GroupOptions::new::<f32>(1, 8).sharing(Sharing::LegacyIpc).timeout(timeout);
        two_ranks(&options, |mut group, bootstrap| {
            if bootstrap.rank() == 0 {
                let (device, stream) = (group.device.clone(), group.device.stream().unwrap());
                let (x, mut y) = (device.zeros::<f32>(8).unwrap(), device.zeros(8).unwrap());
                let call = group.all_reduce(x.view([1, 8]).unwrap());
                call.output(y.view_mut([1, 8]).unwrap()).launch(&stream).unwrap();
                group.synchronize(&stream).unwrap_err();
            }
            assert!(drop_in_turn(group, bootstrap) < timeout);
        });
    }
}
