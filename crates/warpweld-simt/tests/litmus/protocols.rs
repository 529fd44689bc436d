//! Whole all-reduce protocols, written as the real kernels are, and then broken by the fault
//! injector.

use warpweld_sim::{Access, FaultInjector, Fence, Kind, Launch, Order, Scope, Step};
use warpweld_simt::global::{DevPtr, Line};
use warpweld_simt::{grid, multimem, thread};

use crate::rig::*;

const CALLS: u32 = 4;
const BLOCKS: u32 = 2;
const THREADS: u32 = 32;

const ARRIVALS: u64 = 0;
const FLAGS: u64 = 64;
const INPUT: u64 = 1024;
const OUTPUT: u64 = 2048;
const SLOTS: u64 = 4096;
const SLOT_BYTES: u64 = 2048;

/// One rank's addresses. The whole block must call its `unsafe` methods together.
#[derive(Clone, Copy)]
struct Rank {
    index: usize,
    pages: [u64; RANKS],
    view: u64,
}

impl Rank {
    fn local<T>(self, offset: u64) -> DevPtr<T> {
        DevPtr::new(self.pages[self.index] + offset)
    }

    /// Thread `k` signals barrier `number` to rank `k` if the block `signals`, and then waits for
    /// that rank's signal.
    unsafe fn exchange_flags(self, number: u64, signals: bool) {
        let (peer, flags) = (thread::thread_idx_x(), FLAGS + number % 2 * 64);
        // SAFETY: the flags lie in the pages, and the whole block is here.
        unsafe {
            if let Some(&page) = self.pages.get(peer as usize) {
                if signals {
                    thread::alias_fence();
                    DevPtr::<u64>::new(page + flags)
                        .at(self.index as u32)
                        .store_release_sys(number);
                }
                while self.local::<u64>(flags).at(peer).load_acquire_sys() != number {
                    thread::spin_loop();
                }
            }
            thread::sync_threads();
        }
    }

    /// Returns whether this block finished last. Only that block waits for the other ranks.
    unsafe fn exit_barrier(self, number: u64) -> bool {
        // SAFETY: the counter lies in the page, and the whole block gets one answer.
        unsafe {
            thread::sync_threads();
            let count = || self.local::<u32>(ARRIVALS).increment_acq_rel_gpu(BLOCKS - 1);
            let last =
                thread::sync_threads_or(thread::thread_idx_x() == 0 && count() == BLOCKS - 1);
            if last {
                self.exchange_flags(number, true);
            }
            last
        }
    }
}

/// Queues `CALLS` PDL kernels on each rank, each after a kernel that writes the rank's input.
fn calls(rig: &Rig, body: impl Fn(Rank, u32) + Copy + Send + Sync + 'static) {
    for index in 0..RANKS {
        let rank = Rank { index, pages: rig.pages, view: rig.view };
        for call in 0..CALLS {
            let input = [((call + 1) as f32).to_bits(); 4];
            // SAFETY: each thread has a line of the page to itself.
            let produce =
                move || unsafe { rank.local::<Line>(INPUT).at(thread::index_1d()).store(input) };
            rig.launch(index, Launch::new("producer", BLOCKS, THREADS, produce));
            let mut launch = Launch::new("collective", BLOCKS, THREADS, move || {
                grid::follow_predecessor();
                body(rank, call);
            });
            launch.dependent = true;
            rig.launch(index, launch);
        }
    }
}

/// Each rank sums every third line through the multicast view, and stores the sum on all ranks.
fn two_shot(has_exit_barrier: bool) -> impl Fn(&Rig) {
    let body = move |rank: Rank, call: u32| {
        let barriers_per_call = 1 + u64::from(has_exit_barrier);
        let (line, first) = (thread::index_1d(), barriers_per_call * u64::from(call) + 1);
        let shared = |offset| DevPtr::<Line>::new(rank.view + offset).at(line);
        // SAFETY: the whole grid is here, and the lines lie in the pages.
        unsafe {
            rank.exchange_flags(first, thread::block_idx_x() == 0);
            if line as usize % RANKS == rank.index {
                multimem::store_line(shared(OUTPUT), multimem::sum_f32(shared(INPUT)));
            }
            if has_exit_barrier && rank.exit_barrier(first + 1) {
                let sum = rank.local::<Line>(OUTPUT).at(line ^ THREADS).load();
                assert_eq!(sum.map(f32::from_bits), [(RANKS as u32 * (call + 1)) as f32; 4]);
            }
        }
    };
    move |rig| calls(rig, body)
}

/// Each thread of the first block sends a pack to all ranks, polls for the packs that it receives,
/// and resets them to the sentinel, 0.
fn lamport(multicast: bool) -> impl Fn(&Rig) {
    let body = move |rank: Rank, call: u32| {
        let pack = |base: u64, sender: usize| {
            let slot = DevPtr::<Line>::new(base + SLOTS + u64::from(call % 2) * SLOT_BYTES);
            slot.at(sender as u32 * THREADS + thread::thread_idx_x())
        };
        if thread::block_idx_x() > 0 {
            return;
        }
        // SAFETY: the packs lie in the pages.
        unsafe {
            let line = rank.local::<Line>(INPUT).at(thread::index_1d()).load();
            if multicast {
                multimem::store_line_relaxed_sys(pack(rank.view, rank.index), line);
            } else {
                for page in rank.pages {
                    pack(page, rank.index).store_words_relaxed_sys(line);
                }
            }
            for sender in 0..RANKS {
                let pack = pack(rank.pages[rank.index], sender);
                while pack.load_words_relaxed_sys() != line {
                    thread::spin_loop();
                }
                pack.store_words_relaxed_sys([0; 4]);
            }
        }
    };
    move |rig| calls(rig, body)
}

fn inject(change: fn(&mut Access)) -> Option<FaultInjector> {
    Some(FaultInjector::new(move |origin, step| {
        if let (Step::Access(access), "collective") = (step, origin.kernel) {
            change(access);
        }
    }))
}

#[test]
fn the_protocols_pass_as_written() {
    passes(two_shot(true));
    passes(lamport(false));
    passes(lamport(true));
}

#[test]
fn a_release_made_relaxed_is_caught() {
    let flag = inject(|access| {
        if access.order == Order::Release {
            access.order = Order::Relaxed;
        }
    });
    // Without the release, the alias fence before it is on no path either.
    faults_under(flag, &["multimem load", "`producer`", "no alias fence"], two_shot(true));
    let counter = inject(|access| {
        if access.order == Order::AcqRel {
            access.order = Order::Relaxed;
        }
    });
    faults_under(counter, &["multimem store", "no release and acquire"], two_shot(true));
}

#[test]
fn system_scope_made_gpu_scope_is_caught() {
    let narrow = || inject(|access| access.scope = Scope::Gpu);
    faults_under(narrow(), &["release.gpu store", "need system scope"], two_shot(true));
    faults_under(narrow(), &["relaxed.gpu", "need system scope"], lamport(true));
}

#[test]
fn a_dropped_alias_fence_is_caught() {
    let drop_it = FaultInjector::new(|_, step| {
        if let Step::Fence(fence) = step {
            fence.take_if(|fence| *fence == Fence::Alias);
        }
    });
    faults_under(Some(drop_it), &["multimem load", "weak store", "no alias fence"], two_shot(true));
}

#[test]
fn emptying_the_other_slot_is_caught() {
    let other_slot = inject(|access| {
        if (access.kind, access.value) == (Kind::Store, 0) {
            access.address ^= SLOT_BYTES;
        }
    });
    for multicast in [false, true] {
        faults_under(other_slot.clone(), &["neither follows the first"], lamport(multicast));
    }
}

#[test]
fn a_dropped_exit_barrier_is_caught() {
    faults(&["`producer`", "weak store", "`collective`", "multimem load"], two_shot(false));
}
