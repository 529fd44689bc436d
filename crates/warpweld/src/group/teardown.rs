//! Dropping symmetric memory without hanging, and without taking it from a peer that may use it.
//!
//! The driver counts references to memory that was shared by descriptor or fabric handle, so each
//! rank just lets go. It does not for legacy IPC, nor for a copy's place in a multicast view. There
//! a copy is freed only after every other rank has said [goodbye](Farewell).

use std::mem::{forget, replace, take};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::Group;
use super::farewell::Farewell;
use super::symmetric::{Replica, Symmetric};
use crate::{Device, Error, lock};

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
pub(super) fn free_orphans(device: &Device) {
    let on_device = |orphan: &mut Orphan| orphan.replica.device.is(device);
    // The driver is not called under the lock, which every device's drops need.
    let orphans: Vec<_> = lock(&ORPHANS).extract_if(.., on_device).collect();
    let kept: Vec<_> = orphans.into_iter().filter(|it| it.is_deserted() != Some(true)).collect();
    lock(&ORPHANS).extend(kept);
}

impl Symmetric {
    /// Lets go of the other ranks' copies, and waits this long for them to let go of this one.
    fn leave(&mut self, patience: Duration) {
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

impl Group {
    /// Moves all that needs a teardown into a new value.
    fn hollow_out(&mut self) -> Self {
        Self {
            shared: replace(&mut self.shared, Err(Error::argument("group", "has been dropped"))),
            holds: take(&mut self.holds),
            executors: take(&mut self.executors),
            refusals: take(&mut self.refusals),
            stale: std::sync::Arc::clone(&self.stale),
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
        let is_idle = self.device.backend().synchronize_device().is_ok();
        // Unlike `check`, this leaves a failure that nobody has seen for the next wait to report.
        let collectives = self.shared.as_ref().is_ok_and(|shared| shared.collectives.has_failed());
        let is_poisoned = collectives || self.executors.has_failed();
        if is_poisoned {
            self.stale.waive();
        }
        let waits = is_idle && !is_poisoned;
        if let (true, Ok(shared)) = (waits && !std::thread::panicking(), &mut self.shared) {
            shared.workspaces.leave(self.options.timeout);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::farewell::Departures;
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
    fn legacy_memory_is_kept_if_no_goodbye_can_come() {
        let options = GroupOptions::new::<f32>(1, 8).sharing(Sharing::LegacyIpc);
        two_ranks(&options, |mut group, bootstrap| {
            let (device, workspaces) =
                (group.device.clone(), &mut group.shared.as_mut().unwrap().workspaces);
            workspaces.farewell.as_mut().unwrap().departures = Departures::Nowhere;
            let workspace = Arc::downgrade(&workspaces.own);
            assert!(drop_in_turn(group, bootstrap) < options.timeout);
            free_orphans(&device);
            assert!(workspace.upgrade().is_some());
        });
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
