//! What the machine does after a report. One wait returns a race, and later work runs and is checked.
//! What a GPU would fault or hang on stays.

use std::time::Duration;

use warpweld_sim::{Fault, Launch};
use warpweld_simt::shared::SharedPtr;
use warpweld_simt::thread;

use crate::rig::*;

/// A kernel whose four blocks all write one word.
fn racy(name: &'static str, word: u64) -> Launch {
    one_thread_per_block(name, 4, move |_| write(word))
}

#[track_caller]
fn assert_race(outcome: Result<(), Fault>, parts: &[&str]) {
    let report = outcome.unwrap_err().to_string();
    assert_mentions(&report, parts);
    assert_mentions(&report, &["can still be used"]);
}

#[test]
fn a_race_is_reported_once_and_later_work_is_still_checked() {
    for seed in SEEDS {
        let rig = Rig::new(seed, |_| ());
        let (word, stream) = (rig.pages[0], &rig.streams[0]);
        rig.launch(0, racy("first", word));
        rig.launch(0, racy("also_queued", word));
        assert_race(stream.synchronize(), &["`first`", "races with"]);
        assert_eq!(rig.finish(), Ok(()));

        rig.single_thread(1, "correct", move || set_flag(word, WEAK));
        assert_eq!(rig.finish(), Ok(()));
        assert_eq!(rig.words(word), [1]);

        rig.launch(0, racy("second", word));
        assert_race(stream.synchronize(), &["`second`", "races with"]);
        assert_eq!(rig.finish(), Ok(()));
    }
}

#[test]
fn a_race_goes_to_a_wait_for_its_own_kernel() {
    for seed in SEEDS {
        let rig = Rig::new(seed, |_| ());
        let [first, second, third] = rig.pages;
        rig.launch(0, racy("first", first));
        rig.launch(1, racy("second", second));
        rig.single_thread(2, "correct", move || write(third));
        // Both races have been found by now, and no wait has returned them.
        rig.gpus.iter().for_each(|gpu| gpu.wait_idle().unwrap());
        assert_eq!(rig.streams[2].synchronize(), Ok(()));
        assert_race(rig.streams[1].synchronize(), &["`second`"]);
        assert_race(rig.streams[0].synchronize(), &["`first`"]);
    }
}

#[test]
fn a_race_between_two_streams_is_reported_once() {
    for seed in SEEDS {
        let rig = Rig::new(seed, |_| ());
        let page = rig.pages[0];
        for (rank, name) in [(0, "left"), (1, "right")] {
            let body = move || {
                let word = page + 4 * u64::from(thread::index_1d());
                write(word);
                read(word);
            };
            rig.launch(rank, Launch::new(name, 8, 128, body));
        }
        let outcomes = rig.streams.iter().map(|stream| stream.synchronize());
        let races: Vec<_> = outcomes.filter(Result::is_err).collect();
        assert_eq!(races.len(), 1, "{races:?}");
        assert_race(races[0].clone(), &["`left`", "`right`"]);
    }
}

#[test]
fn a_wait_returns_the_races_behind_an_event() {
    let rig = Rig::new(0, |_| ());
    let (word, [first, second, _]) = (rig.pages[0], &rig.streams);
    let before = first.record().unwrap();
    rig.launch(0, racy("by_event", word));
    let after = first.record().unwrap();
    rig.gpus[0].wait_idle().unwrap();
    assert_eq!(before.synchronize(), Ok(()));
    assert_race(after.synchronize(), &["`by_event`"]);

    rig.launch(0, racy("by_stream", word));
    second.wait(&first.record().unwrap()).unwrap();
    assert_race(second.synchronize(), &["`by_stream`"]);
    assert_eq!(rig.finish(), Ok(()));
}

#[test]
fn freeing_memory_does_not_lose_a_race() {
    let rig = Rig::new(0, |_| ());
    let memory = rig.gpus[0].allocate(4).unwrap();
    rig.launch(0, racy("freed", memory.address()));
    drop(memory);
    assert_race(rig.finish(), &["`freed`"]);
}

#[test]
fn a_race_with_a_host_copy_is_reported_once() {
    let rig = Rig::new(0, |_| ());
    let word = rig.pages[0];
    rig.single_thread(0, "queued", move || write(word));
    rig.words::<1>(word);
    assert_race(rig.finish(), &["`queued`", "the host's copy"]);
    rig.single_thread(0, "later", move || write(word));
    assert_eq!(rig.finish(), Ok(()));
}

#[test]
fn a_race_in_shared_memory_is_reported_once() {
    let rig = Rig::new(0, |_| ());
    // SAFETY: the block has these 16 bytes, and the simulator reports the race between its two warps.
    let mut launch =
        Launch::new("two_warps", 2, 64, || unsafe { SharedPtr::base().store_line([1; 4]) });
    launch.shared_bytes = 16;
    for _ in 0..2 {
        rig.launch(0, launch.clone());
        assert_race(rig.finish(), &["`two_warps`", "by another warp"]);
        assert_eq!(rig.finish(), Ok(()));
    }
}

#[test]
fn a_fault_or_a_hang_after_a_race_is_sticky_and_names_the_race() {
    let out_of_bounds: fn(u64) = |page| read(page + PAGE_BYTES as u64);
    let hang: fn(u64) = |page| await_count(page + 4, 1, RELAXED);
    for (then, what) in [(out_of_bounds, "out of bounds"), (hang, "deadlock")] {
        let rig = Rig::new(0, |config| config.deadlock_timeout = Duration::MAX);
        let page = rig.pages[0];
        rig.launch(0, racy("cause", page));
        rig.single_thread(0, "effect", move || then(page));
        let fault = rig.finish().unwrap_err();
        assert_mentions(
            &fault.to_string(),
            &[what, "`effect`", "`cause`", "stopped the simulator"],
        );
        assert_eq!(rig.streams[1].launch(one_thread_per_block("next", 1, |_| ())), Err(fault));
    }
}

#[test]
fn ranks_that_are_out_of_step_withdraw_only_races_between_their_stores() {
    let program = |second_access: fn(u64)| {
        move |rig: &Rig| {
            let [word, flag, _] = rig.pages;
            rig.single_thread(0, "sender", move || {
                write(word);
                set_flag(flag, RELAXED);
            });
            rig.single_thread(1, "other", move || {
                await_count(flag, 1, RELAXED);
                second_access(word);
                warpweld_simt::hint::stop_race_check();
            });
        }
    };
    passes(program(write));
    faults(&["`sender`", "`other`"], program(read));
}
