//! The text of race reports. Addresses are unicast ones, so that both accesses name the same bytes
//! alike.

use super::boundaries::Kernels;
use super::host_copy::HostCopy;
use super::kernel::Kernel;
use super::record::{GRANULE_BYTES, Record};
use super::rules::{Missing, RaceRules};
use crate::access::{Access, Kind, Order, Scope};

pub(super) fn race(
    rules: &RaceRules<'_>,
    access: &Access,
    old: &Record,
    missing: Missing,
) -> String {
    let why = match missing {
        Missing::AliasFence => "no alias fence lies on the path between them",
        Missing::SystemScope => "they are on different GPUs, so both need system scope",
        Missing::OrderOfStores => "the second store neither follows the first nor has read it",
        Missing::Synchronization => likely_cause(rules, old),
    };
    let (new, old) = (describe(access), earlier(rules.kernels, access.address, old));
    format!("{}: its {new} races with the {old}: {why}", running_thread(rules))
}

pub(super) fn after_copy(rules: &RaceRules<'_>, access: &Access, copy: HostCopy) -> String {
    let (thread, access, copy) = (running_thread(rules), describe(access), describe_copy(copy));
    format!("{thread}: its {access} races with {copy}: the kernel was queued before that copy")
}

pub(super) fn by_copy(kernels: &Kernels, copy: HostCopy, address: u64, old: &Record) -> String {
    let (copy, old) = (describe_copy(copy), earlier(kernels, address, old));
    format!("{copy} races with the {old}: the host had not waited for that kernel")
}

pub(super) fn running_thread(RaceRules { kernels, thread_clock }: &RaceRules<'_>) -> String {
    describe_thread(kernels[thread_clock.grid], thread_clock.block, thread_clock.thread)
}

fn describe_thread(Kernel { name, gpu, .. }: Kernel, block: u32, thread: u16) -> String {
    format!("`{name}` on GPU {gpu}, block {block}, thread {thread}")
}

fn likely_cause(RaceRules { kernels, thread_clock }: &RaceRules<'_>, old: &Record) -> &'static str {
    let stream = kernels[old.grid].stream;
    let was_released =
        thread_clock.unacquired.iter().any(|(read, _)| old.is_in(read, stream, false));
    if stream == thread_clock.stream && old.grid != thread_clock.grid {
        "the later kernel has not waited for the one before it"
    } else if was_released {
        "the thread has read a release of it, but has not acquired that"
    } else if (old.grid, old.block) == (thread_clock.grid, thread_clock.block) {
        "no block barrier lies between them"
    } else if kernels[old.grid].gpu == thread_clock.gpu {
        "no release and acquire lie between them"
    } else {
        "no release and acquire at system scope lie between them"
    }
}

fn earlier(kernels: &Kernels, address: u64, old: &Record) -> String {
    let address = address - address % GRANULE_BYTES as u64 + u64::from(old.bytes.trailing_zeros());
    let bytes = old.bytes.count_ones() as usize;
    let access = describe(&Access::new(old.kind, address, bytes, (old.order, old.scope)));
    format!("{access} of {}", describe_thread(kernels[old.grid], old.block, old.thread))
}

fn describe(Access { kind, address, bytes, order, scope, .. }: &Access) -> String {
    let scope = if *scope == Scope::System { "sys" } else { "gpu" };
    let order = match order {
        Order::Weak => return format!("{bytes}-byte weak {kind} at {address:#x}"),
        Order::Relaxed => "relaxed",
        Order::Acquire => "acquire",
        Order::Release => "release",
        Order::AcqRel => "acq_rel",
    };
    format!("{bytes}-byte {order}.{scope} {kind} at {address:#x}")
}

fn describe_copy(HostCopy { kind, address, bytes, .. }: HostCopy) -> String {
    let direction = if kind == Kind::Store { "to" } else { "from" };
    format!("the host's copy of {bytes} bytes {direction} {address:#x}")
}
