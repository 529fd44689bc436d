//! Multicast views: their faults, their aliasing and the sums that they give.

use std::collections::BTreeSet;

use half::{bf16, f16};
use warpweld_sim::thread as sim;
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::{multimem, thread};

use crate::rig::*;

fn broadcast(address: u64) {
    // SAFETY: the simulator checks the address and the target.
    unsafe { multimem::store_word(DevPtr::new(address), 7) }
}

#[test]
fn a_store_reaches_every_copy_bit_for_bit() {
    const LINE: Line = [0x7F80_0001, 0x8000_0000, 1, u32::MAX];
    let rig = Rig::new(0, |_| ());
    let view = DevPtr::<Line>::new(rig.view);
    // SAFETY: the lines lie in the view.
    rig.single_thread(1, "store", move || unsafe {
        multimem::store_line(view, LINE);
        multimem::store_line_relaxed_sys(view.at(1), LINE);
        broadcast(view.address() + 36);
    });
    rig.finish().unwrap();
    for page in rig.pages {
        assert_eq!(rig.words::<12>(page), [LINE, LINE, [0, 7, 0, 0]].as_flattened());
    }
}

#[test]
fn each_kind_of_address_admits_only_its_own_instructions() {
    let kernel = |body: fn(u64), at: fn(&Rig) -> u64| {
        move |rig: &Rig| {
            let address = at(rig);
            rig.single_thread(0, "stray", move || body(address));
        }
    };
    faults(&["multimem store", "is a unicast address"], kernel(broadcast, |rig| rig.pages[0]));
    faults(&["4-byte load", "is a multicast address"], kernel(read, |rig| rig.view));
    faults(&["4-byte store", "is a multicast address"], kernel(write, |rig| rig.view));
    faults(&["out of bounds"], kernel(broadcast, |rig| rig.view + PAGE_BYTES as u64));
    let rig = Rig::new(0, |_| ());
    for copy in [rig.gpus[0].write(rig.view, &[0]), rig.gpus[0].read(rig.view, &mut [0])] {
        assert!(copy.unwrap_err().to_string().contains("is a multicast address"));
    }
}

#[test]
fn multimem_needs_sm_90_and_every_copy() {
    faults(&["sm_80 has no `multimem`"], |rig| {
        let view = rig.view;
        let mut launch = one_thread_per_block("old", 1, move |_| broadcast(view));
        launch.sm = 80;
        rig.launch(0, launch);
    });
    let mut rig = Rig::new(0, |_| ());
    rig.allocations.remove(2);
    let view = rig.view;
    rig.single_thread(0, "late", move || broadcast(view));
    assert!(rig.finish().unwrap_err().to_string().contains("a copy has been freed"));
}

#[test]
fn a_view_is_of_whole_allocations_of_one_size() {
    let rig = Rig::new(0, |_| ());
    let (page, small) = (rig.pages[0], rig.gpus[1].allocate(16).unwrap());
    for (copies, why) in [
        (&[][..], "needs a copy"),
        (&[page, small.address()], "size"),
        (&[page + 16], "not the start"),
        (&[page, page], "twice"),
        (&[page, 0], "no live allocation"),
        (&[rig.view], "a multicast address"),
    ] {
        let error = rig.gpus[0].map_multicast(copies).err().unwrap().to_string();
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn a_copy_may_belong_to_another_process() {
    let (here, there) = (Rig::new(0, |_| ()), Rig::new(0, |_| ()));
    let imported = here.gpus[0].import(there.allocations[0].share().unwrap()).unwrap();
    let view = here.gpus[0].map_multicast(&[here.pages[0], imported.address()]).unwrap();
    let address = view.address();
    here.single_thread(0, "store", move || broadcast(address));
    here.finish().unwrap();
    assert_eq!([here.words(here.pages[0]), there.words(there.pages[0])], [[7]; 2]);
}

#[test]
fn an_alias_fence_counts_anywhere_on_the_path_and_nowhere_else() {
    let fence_at = |place: u32| {
        move |rig: &Rig| {
            let (view, [_, first, second]) = (rig.view, rig.pages);
            let fence = move |here| (here == place).then(thread::alias_fence);
            rig.single_thread(0, "writer", move || {
                fence(0);
                broadcast(view + 64);
                fence(1);
                set_flag(first, RELEASE);
                fence(2);
            });
            rig.single_thread(1, "relay", move || {
                fence(3);
                await_count(first, 1, ACQUIRE);
                fence(4);
                set_flag(second, RELEASE);
            });
            rig.single_thread(2, "reader", move || {
                await_count(second, 1, ACQUIRE);
                fence(5);
                read(second + 64);
            });
        }
    };
    [1, 4, 5].map(fence_at).into_iter().for_each(passes);
    for place in [0, 2, 3] {
        faults(&["`writer`", "`reader`", "no alias fence"], fence_at(place));
    }
}

#[test]
fn a_flag_that_is_polled_through_an_alias_orders_only_the_next_kernel() {
    let program = |reads_at_once: bool| {
        move |rig: &Rig| {
            let (view, page) = (rig.view, rig.pages[1]);
            rig.single_thread(0, "writer", move || {
                write(page + 64);
                sim::multicast_store(view, 4, 1, RELEASE);
            });
            rig.single_thread(1, "poll", move || {
                await_count(page, 1, ACQUIRE);
                if reads_at_once {
                    read(page + 64);
                }
            });
            rig.single_thread(1, "reader", move || read(page + 64));
        }
    };
    passes(program(false));
    faults(&["`writer`", "`poll`"], program(true));
}

/// Reduces 64 times over copies whose first words are `addends`, and returns each result's first
/// word.
fn sums(seed: u64, addends: [u32; RANKS], sum: unsafe fn(DevPtr<Line>) -> Line) -> [u32; 64] {
    let rig = Rig::new(seed, |_| ());
    for (page, addend) in rig.pages.into_iter().zip(addends) {
        rig.gpus[0].write(page, &addend.to_le_bytes()).unwrap();
    }
    let (view, results) = (DevPtr::new(rig.view), DevPtr::<u32>::new(rig.pages[0] + 64));
    // SAFETY: the line lies in the view, and the results lie in the page.
    let store_sum = move |turn| unsafe { results.at(turn).store(sum(view)[0]) };
    rig.single_thread(0, "sum", move || (0..64).for_each(store_sum));
    rig.finish().unwrap();
    rig.words(results.address())
}

#[test]
fn a_sum_takes_the_copies_in_an_order_that_the_seed_decides() {
    let sums = |seed| sums(seed, [16_777_216.0, 1.0, 1.0].map(f32::to_bits), multimem::sum_f32);
    assert_eq!(BTreeSet::from(sums(1)), [16_777_216.0, 16_777_218.0].map(f32::to_bits).into());
    assert_eq!(sums(1), sums(1));
    assert_ne!(sums(1), sums(2));
}

#[test]
fn a_sum_of_halves_rounds_at_each_step_unless_it_is_in_f32() {
    type Sum = unsafe fn(DevPtr<Line>) -> Line;
    let check = |bits: fn(f32) -> u16, large: f32, stepwise: Sum, in_f32: Sum| {
        let pair = |low, high| u32::from(bits(low)) | u32::from(bits(high)) << 16;
        let addends = [pair(large, -3.0), pair(1.0, 0.5), pair(1.0, 1.0)];
        let (exact, absorbed) = (pair(large + 2.0, -1.5), pair(large, -1.5));
        assert_eq!(BTreeSet::from(sums(0, addends, stepwise)), [exact, absorbed].into());
        assert_eq!(sums(0, addends, in_f32), [exact; 64]);
    };
    // SAFETY: `sums` passes a line of its view.
    unsafe {
        let to_bf16 = |value| bf16::from_f32(value).to_bits();
        check(
            to_bf16,
            256.0,
            |at| multimem::sum_bf16(at, false),
            |at| multimem::sum_bf16(at, true),
        );
        let to_f16 = |value| f16::from_f32(value).to_bits();
        check(to_f16, 2048.0, |at| multimem::sum_f16(at, false), |at| multimem::sum_f16(at, true));
    }
}
