//! Ordering between kernels that run at the same time, and within one.

use warpweld_sim::Order::{AcqRel, Acquire, Relaxed, Release};
use warpweld_sim::Scope::{Gpu, System};
use warpweld_sim::{Fence, Launch, Order, Scope, Semantics, thread as sim};
use warpweld_simt::thread;

use crate::rig::*;

/// One side of message passing: an optional fence, and the semantics of the access to the flag.
type Side = (Option<Scope>, Semantics);

/// A thread of GPU 0 passes a word to a thread of GPU `to`.
fn message_passing(to: usize, sender: Side, receiver: Side) -> impl Fn(&Rig) {
    let fence = |scope: Option<Scope>| scope.map(Fence::AcqRel).into_iter().for_each(sim::fence);
    move |rig| {
        let (data, flag) = (rig.pages[to], rig.pages[to] + 64);
        rig.single_thread(0, "sender", move || {
            write(data);
            fence(sender.0);
            set_flag(flag, sender.1);
        });
        let receive = one_thread_per_block("receiver", 1, move |_| {
            await_count(flag, 1, receiver.1);
            fence(receiver.0);
            read(data);
        });
        rig.gpus[to].stream().launch(receive).unwrap();
    }
}

#[test]
fn message_passing_needs_a_release_and_an_acquire() {
    let fenced = (Some(System), RELAXED);
    for sender in [(None, RELEASE), fenced] {
        for receiver in [(None, ACQUIRE), fenced] {
            passes(message_passing(1, sender, receiver));
        }
        faults(&["has not acquired"], message_passing(1, sender, (None, RELAXED)));
    }
    let report = [
        "`receiver` on GPU 1, block 0, thread 0: its 4-byte weak load at 0x",
        "races with the 4-byte weak store at 0x",
        "of `sender` on GPU 0, block 0, thread 0: no release and acquire at system scope",
    ];
    faults(&report, message_passing(1, (None, RELAXED), (None, ACQUIRE)));
    faults(&["weak store", "acquire.sys load"], message_passing(1, (None, WEAK), (None, ACQUIRE)));
}

#[test]
fn gpu_scope_stops_at_the_gpu() {
    let (release, acquire) = ((None, (Release, Gpu)), (None, (Acquire, Gpu)));
    let fenced = (Some(Gpu), RELAXED);
    passes(message_passing(0, release, acquire));
    passes(message_passing(0, fenced, fenced));
    faults(&["need system scope"], message_passing(1, release, (None, ACQUIRE)));
    faults(&["need system scope"], message_passing(1, (None, RELEASE), acquire));
    faults(&["at system scope"], message_passing(1, fenced, (None, ACQUIRE)));
    faults(&["has not acquired"], message_passing(1, (None, RELEASE), fenced));
}

#[test]
fn a_release_passes_on_what_was_acquired_and_nothing_later() {
    let relay = |middle: Semantics, writes_late: bool| {
        move |rig: &Rig| {
            let [data, first, second] = rig.pages;
            rig.single_thread(0, "origin", move || {
                set_flag(data + 4, WEAK);
                set_flag(first, RELEASE);
                if writes_late {
                    set_flag(data + 4, WEAK);
                }
            });
            rig.single_thread(1, "relay", move || {
                await_count(first, 1, middle);
                set_flag(second, RELEASE);
            });
            rig.single_thread(2, "end", move || {
                await_count(second, 1, ACQUIRE);
                read(data + 4);
            });
        }
    };
    passes(relay(ACQUIRE, false));
    faults(&["`origin`", "`end`"], relay(RELAXED, false));
    faults(&["`origin`", "`end`"], relay(ACQUIRE, true));
}

#[test]
fn a_release_sequence_runs_through_updates_but_not_through_a_store() {
    let sequence = |updates: bool| {
        move |rig: &Rig| {
            let (data, count) = (rig.pages[0], rig.pages[0] + 64);
            let body = move |block| match block {
                0 => {
                    write(data);
                    set_flag(count, RELEASE);
                }
                1 => {
                    await_count(count, 1, RELAXED);
                    if updates {
                        sim::update(count, RELAXED, |old| old + 1);
                    } else {
                        sim::store(count, 4, 2, RELAXED);
                    }
                }
                _ => {
                    await_count(count, 2, RELAXED);
                    await_count(count, 2, ACQUIRE);
                    read(data);
                }
            };
            rig.launch(0, one_thread_per_block("sequence", 3, body));
        }
    };
    passes(sequence(true));
    faults(&["block 2", "block 0"], sequence(false));
}

#[test]
fn a_store_must_follow_every_reader() {
    let last_one_writes = |careless: Option<u32>| {
        move |rig: &Rig| {
            let (data, count) = (rig.pages[0], rig.pages[0] + 64);
            let body = move |block| {
                if block == 4 {
                    await_count(count, 4, (Acquire, Gpu));
                    return write(data);
                }
                read(data);
                let order: Order = if careless == Some(block) { Relaxed } else { AcqRel };
                sim::update(count, (order, Gpu), |old| old + 1);
            };
            rig.launch(0, one_thread_per_block("readers", 5, body));
        }
    };
    passes(last_one_writes(None));
    for block in 0..4 {
        faults(&["weak load", &format!("block {block}")], last_one_writes(Some(block)));
    }
}

#[test]
fn two_strong_stores_need_an_order_or_a_read_between_them() {
    let overwrite = |reads_first: bool| {
        move |rig: &Rig| {
            let word = rig.pages[1];
            rig.single_thread(0, "filler", move || set_flag(word, RELAXED));
            // More threads read the value than the shadow memory remembers, and any of them may
            // then store.
            let body = move || {
                if reads_first {
                    await_count(word, 1, RELAXED);
                }
                sim::warp_exchange([], |_| ());
                if thread::thread_idx_x() == 5 {
                    sim::store(word, 4, 2, RELAXED);
                }
            };
            rig.launch(1, Launch::new("emptier", 1, 32, body));
        }
    };
    passes(overwrite(true));
    faults(&["`filler`", "`emptier`", "neither follows"], overwrite(false));
}

#[test]
fn neighbouring_bytes_are_apart() {
    let bytes = |size: usize| {
        move |rig: &Rig| {
            let page = rig.pages[0];
            let body = move || {
                let own = page + u64::from(thread::index_1d());
                sim::store(own, 1, 1, WEAK);
                sim::load(own - own % size as u64, size, WEAK);
            };
            rig.launch(0, Launch::new("bytes", 2, 32, body));
        }
    };
    passes(bytes(1));
    faults(&["1-byte weak store", "no block barrier"], bytes(2));
}

/// Each thread writes a word, does `between`, and reads the word of the thread `distance` away.
fn swap(distance: u32, between: fn()) -> impl Fn(&Rig) {
    move |rig| {
        let page = rig.pages[0];
        let mut launch = Launch::new("swap", 2, 64, move || {
            write(page + 4 * u64::from(thread::index_1d()));
            between();
            read(page + 4 * u64::from(thread::index_1d() ^ distance));
        });
        launch.cluster = 2;
        rig.launch(0, launch);
    }
}

#[test]
fn a_block_barrier_orders_its_own_block() {
    let barrier = || sim::block_barrier(0, |_| ());
    passes(swap(33, barrier));
    faults(&["block 0", "block 1"], swap(64, barrier));
    faults(&["no block barrier"], swap(1, || sim::warp_exchange([], |_| ())));
}

#[test]
fn a_relaxed_cluster_barrier_orders_only_with_a_fence() {
    fn barrier() {
        sim::cluster_arrive();
        sim::cluster_wait();
    }
    faults(&["block 0", "block 1"], swap(64, barrier));
    passes(swap(64, || {
        thread::system_fence();
        barrier();
    }));
}

#[test]
fn the_check_can_be_turned_off() {
    let rig = Rig::new(0, |config| config.checks_races = false);
    swap(64, || ())(&rig);
    assert_eq!(rig.finish(), Ok(()));
    assert_eq!(rig.words(rig.pages[0]), [7; 128]);
}
