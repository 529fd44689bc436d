//! Tests of what dropping a group frees, keeps and waits for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::comm::farewell::Departures;
use crate::comm::teardown::free_orphans;
use crate::{Bootstrap, Group, GroupOptions, Sharing, Simulator, ThreadBootstrap, Transport};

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
            let workspace = Arc::downgrade(&group.comm.shared.as_ref().unwrap().memory.own);
            let device = group.comm.device.clone();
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
            (group.comm.device.clone(), &mut group.comm.shared.as_mut().unwrap().memory);
        workspaces.farewell.as_mut().unwrap().departures = Departures::Nowhere;
        let workspace = Arc::downgrade(&workspaces.own);
        assert!(drop_in_turn(group, bootstrap) < options.comm.timeout);
        free_orphans(&device);
        assert!(workspace.upgrade().is_some());
    });
}

#[test]
fn counted_memory_is_let_go_at_once() {
    let options = GroupOptions::new::<f32>(1, 8).transport(Transport::PeerToPeer);
    two_ranks(&options.clone().sharing(Sharing::Descriptors), |group, bootstrap| {
        let workspace = Arc::downgrade(&group.comm.shared.as_ref().unwrap().memory.own);
        assert!(drop_in_turn(group, bootstrap) < options.comm.timeout);
        assert!(workspace.upgrade().is_none());
    });
}

#[test]
fn a_poisoned_group_waits_for_nobody() {
    let timeout = Duration::from_secs(1);
    let options = GroupOptions::new::<f32>(1, 8).sharing(Sharing::LegacyIpc).timeout(timeout);
    two_ranks(&options, |mut group, bootstrap| {
        if bootstrap.rank() == 0 {
            let (device, stream) = (group.comm.device.clone(), group.comm.device.stream().unwrap());
            let (x, mut y) = (device.zeros::<f32>(8).unwrap(), device.zeros(8).unwrap());
            let call = group.all_reduce(x.view([1, 8]).unwrap());
            call.output(y.view_mut([1, 8]).unwrap()).launch(&stream).unwrap();
            group.synchronize(&stream).unwrap_err();
        }
        assert!(drop_in_turn(group, bootstrap) < timeout);
    });
}
