//! What a group becomes on each kind of machine.

use anyhow::{Context, Result};
use warpweld::{Bootstrap, Group, GroupOptions};

use super::{CROWDED, MIXED, PROCESSES, Placing, Player, THREADS, stage};
use crate::groups::{WAYS, alike, copies_are_shared};
use crate::harness::{Machine, Test, mentions};

pub const TRUSTING: &str = "trusting";
const DOUBTING: &str = "doubting";
const EVERYTHING: &str = "multicast,fabric,imex";

/// The words for all processes and for the last, and what the group then says of itself.
type Case = (Placing, [&'static str; 2], &'static [&'static str]);

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("mock/one_host", one_host),
        Test::alone("mock/two_hosts", two_hosts),
        Test::alone("mock/no_peer_access", no_peer_access),
        Test::alone("mock/slow_to_close", slow_to_close),
        Test::alone("mock/idle_multicast_is_found_out", idle_multicast_is_found_out),
    ]
}

fn check(machine: Machine, part: &str, cases: &[Case]) -> Result<()> {
    cases.iter().try_for_each(|&(placing, modes, words)| {
        let report = stage(machine, part, placing, modes)?;
        mentions(&report, words).with_context(|| format!("{placing:?} with {modes:?}"))
    })
}

fn one_host(machine: Machine) -> Result<()> {
    let cases: &[Case] = &[
        (PROCESSES, [EVERYTHING, ""], &["Some(Fabric) Multicast"]),
        (MIXED, [EVERYTHING, ""], &["Some(Fabric) Multicast"]),
        (THREADS, [EVERYTHING, ""], &["Some(InProcess) Multicast"]),
        (THREADS, ["", ""], &["Some(InProcess) PeerToPeer", "has no multicast"]),
        (MIXED, ["multicast", ""], &["Some(Descriptors) Multicast", "no fabric handles"]),
        (PROCESSES, ["multicast,fabric", ""], &["Some(Descriptors) Multicast", "800", "IMEX"]),
        (PROCESSES, ["fabric", "imex,multicast"], &["Some(Descriptors) PeerToPeer", "IMEX"]),
        (PROCESSES, ["multicast", "driver-12.2"], &["PeerToPeer", "rank 2", "12.3"]),
        (CROWDED, ["multicast", ""], &["Some(Descriptors) PeerToPeer", "also rank 0's"]),
        (MIXED, ["multicast", "no-vmm"], &["Some(LegacyIpc) PeerToPeer", "virtual memory"]),
        (CROWDED, ["no-vmm", ""], &["Some(LegacyIpc) PeerToPeer"]),
    ];
    check(machine, TRUSTING, cases)
}

fn two_hosts(machine: Machine) -> Result<()> {
    let cases: &[Case] = &[
        (MIXED, [EVERYTHING, "second-host"], &["Some(Fabric) Multicast"]),
        (PROCESSES, ["", "second-host"], &["ranks 0 and 2 cannot", "no fabric", "hosts differ"]),
        (PROCESSES, [EVERYTHING, "second-host,own-domain"], &["ranks 0 and 2 cannot", "800"]),
    ];
    check(machine, TRUSTING, cases)
}

fn no_peer_access(machine: Machine) -> Result<()> {
    let cases: &[Case] = &[
        (PROCESSES, ["no-peers", ""], &["ranks 0 and 1 cannot", "cuMemSetAccess", "cuIpcOpen"]),
        (THREADS, ["no-peers", ""], &["ranks 0 and 1 cannot", "cuCtxEnablePeerAccess"]),
        (&[&[0], &[0]], ["no-peers", ""], &["Some(Descriptors) PeerToPeer"]),
    ];
    check(machine, TRUSTING, cases)
}

/// The mock ends a process that frees memory whose legacy handle another has yet to close.
fn slow_to_close(machine: Machine) -> Result<()> {
    let cases: &[Case] = &[
        (PROCESSES, ["no-vmm", "slow-close"], &["Some(LegacyIpc)"]),
        (CROWDED, ["no-vmm", "slow-close"], &["Some(LegacyIpc)"]),
    ];
    check(machine, TRUSTING, cases)
}

fn idle_multicast_is_found_out(machine: Machine) -> Result<()> {
    let cases: &[Case] = &[
        (MIXED, ["multicast", ""], &["Some(Descriptors) PeerToPeer", "comparison"]),
        (THREADS, ["multicast", ""], &["Some(InProcess) PeerToPeer", "comparison"]),
    ];
    check(machine, DOUBTING, cases)
}

pub fn describe(group: &Group) -> String {
    let reasons = (WAYS.map(|way| group.why_not(way)), group.why_no_multicast());
    format!("{:?} {:?} {reasons:?}", group.sharing(), group.transport())
}

pub fn play(player: &Player, options: &GroupOptions) -> Result<String> {
    let (device, bootstrap) = (player.device()?, &player.bootstrap);
    let mut group = Group::new(&device, bootstrap, options)?;
    let buffer = group.symmetric_zeros(bootstrap, 100);
    let error = buffer.as_ref().err().map(ToString::to_string);
    let report = format!("{} {}", describe(&group), error.unwrap_or_default());
    alike(bootstrap, &report)?;
    let mut buffer = buffer.ok();
    if let Some(buffer) = &mut buffer {
        copies_are_shared(bootstrap, &device.stream()?, buffer)?;
    }
    // One at a time, so that the mock sees any rank free what another still has.
    for turn in 0..bootstrap.size() {
        buffer.take_if(|_| turn == bootstrap.rank());
        player.meet()?;
    }
    Ok(report)
}
