//! The link traffic of accesses, and how wide accesses can tear.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use warpweld_sim::{Launch, thread as sim};
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::{multimem, thread};

use crate::rig::*;

/// Each rank's bytes written, bytes read and round trips.
fn costs(program: impl Fn(&Rig)) -> [(u64, u64, u32); RANKS] {
    let rig = Rig::new(0, |_| ());
    program(&rig);
    rig.finish().unwrap();
    let traffic = rig.gpus.each_ref().map(|gpu| gpu.traffic());
    traffic.map(|sum| (sum.remote_bytes_written, sum.remote_bytes_read, sum.round_trips))
}

#[test]
fn independent_remote_loads_are_one_exchange_and_follow_a_poll() {
    let program = |polls: bool| {
        move |rig: &Rig| {
            let [own, peers @ ..] = rig.pages;
            rig.single_thread(1, "signal", move || set_flag(own, RELEASE));
            rig.single_thread(0, "pull", move || {
                await_count(if polls { own } else { own + 4 }, polls.into(), ACQUIRE);
                for line in 1..=8 {
                    let value = sim::load(peers[line as usize % 2] + 16 * line, 16, WEAK);
                    sim::store(own + 16 * line, 16, value, WEAK);
                }
            });
        }
    };
    assert_eq!(costs(program(false))[0], (0, 128, 1));
    assert_eq!(costs(program(true))[0], (0, 128, 2));
}

#[test]
fn a_multicast_access_counts_once_and_is_one_exchange() {
    let found = costs(|rig| {
        let (view, pages) = (DevPtr::<Line>::new(rig.view), rig.pages);
        // SAFETY: the lines lie in the view.
        rig.single_thread(0, "reduce", move || unsafe {
            let sums = [1, 2].map(|line| multimem::sum_f32(view.at(line)));
            multimem::store_line_relaxed_sys(view, sums[0].map(|word| word + 1));
        });
        rig.single_thread(1, "poll", move || await_count(pages[1], 1, RELAXED));
    });
    assert_eq!(found, [(16, 32, 1), (0, 0, 2), (0, 0, 0)]);
}

#[test]
fn a_line_tears_into_its_scalars_in_any_order() {
    // Counts the patterns in which an observer finds some words of the line newer than the others.
    let tears = |store: unsafe fn(DevPtr<Line>, Line)| {
        let (rig, tears) = (Rig::new(0, |_| ()), Arc::new(Mutex::new(BTreeSet::new())));
        let (line, seen) = (DevPtr::<Line>::new(rig.pages[0]), Arc::clone(&tears));
        let host = rig.allocations[0].host_pointer().as_ptr() as usize;
        let body = move || {
            for round in 1..2000 {
                if thread::thread_idx_x() == 0 {
                    // SAFETY: the line lies in the page.
                    unsafe { store(line, [round; 4]) };
                }
                // SAFETY: the page is alive, and no other thread runs during this read.
                let words = unsafe { (host as *const Line).read_volatile() };
                seen.lock().unwrap().insert(words.map(|word| Some(&word) > words.iter().min()));
                sim::load(line.address() + 16, 4, RELAXED);
            }
        };
        rig.launch(0, Launch::new("tear", 1, 32, body));
        rig.finish().unwrap();
        tears.lock().unwrap().len()
    };
    assert_eq!(tears(DevPtr::<Line>::store_relaxed_sys), 3);
    assert_eq!(tears(DevPtr::<Line>::store_words_relaxed_sys), 15);
}
