//! Runs small kernels whose behaviour is known on the simulator, above all faulty ones.

use std::time::Duration;

use warpweld_sim::{Allocation, Config, Gpu, Launch, Machine, Order, Scope, Semantics, thread};

const STRONG: Semantics = (Order::Relaxed, Scope::System);

fn machine(seed: u64) -> Machine {
    let mut config = Config::default();
    config.seed = seed;
    // These kernels let whole warps store to one word, which is a race.
    config.checks_races = false;
    config.deadlock_timeout = Duration::from_millis(50);
    config.start_delay = Duration::from_secs(3600);
    Machine::new(config).unwrap()
}

fn words(gpu: &Gpu, memory: &Allocation, count: usize) -> Vec<u32> {
    let mut bytes = vec![0; count * 4];
    gpu.read(memory.address(), &mut bytes).unwrap();
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}

/// Runs a kernel on 64 bytes of memory, checks that its fault is sticky, and returns the report.
fn fault_of(blocks: u32, threads: u32, body: impl Fn(u64) + Send + Sync + 'static) -> String {
    let gpu = machine(7).add_gpu();
    let (memory, stream) = (gpu.allocate(64).unwrap(), gpu.stream());
    let address = memory.address();
    stream.launch(Launch::new("faulty", blocks, threads, move || body(address))).unwrap();
    let fault = stream.synchronize().unwrap_err();
    assert_eq!(stream.launch(Launch::new("next", 1, 32, || ())), Err(fault.clone()));
    fault.to_string()
}

#[track_caller]
fn assert_mentions(report: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| report.contains(part)), "{parts:?} not all in: {report}");
}

fn await_nonzero(address: u64) {
    while thread::load(address, 4, STRONG) == 0 {
        thread::poll();
    }
}

#[test]
fn a_seed_replays_its_schedule_and_another_seed_differs() {
    let tickets = |seed| {
        let gpu = machine(seed).add_gpu();
        let (memory, streams) = (gpu.allocate(4 * 257).unwrap(), [gpu.stream(), gpu.stream()]);
        let address = memory.address();
        for (stream, first) in streams.iter().zip([1, 129]) {
            let body = move || {
                let at = thread::position();
                let slot = u64::from(first + at.block * at.threads + at.thread);
                thread::store(
                    address + 4 * slot,
                    4,
                    thread::update(address, STRONG, |n| n + 1).into(),
                    STRONG,
                );
            };
            stream.launch(Launch::new("ticket", 2, 64, body)).unwrap();
        }
        gpu.synchronize().unwrap();
        words(&gpu, &memory, 257)
    };
    assert_eq!(tickets(1)[0], 256);
    assert_eq!(tickets(1), tickets(1));
    assert_ne!(tickets(1), tickets(2));
}

#[test]
fn bad_accesses_are_reported_with_thread_and_seed() {
    let past_the_end = fault_of(1, 32, |at| {
        thread::store(at + 4 * u64::from(thread::position().thread.min(16)), 4, 0, STRONG);
    });
    assert_mentions(&past_the_end, &["`faulty`", "block 0", "out of bounds", "64-byte", "seed 7"]);
    assert_mentions(&fault_of(1, 32, |at| _ = thread::load(at + 8, 16, STRONG)), &["misaligned"]);
    assert_mentions(&fault_of(1, 32, |_| _ = thread::load(0, 4, STRONG)), &["no live allocation"]);
    let shared = fault_of(1, 32, |_| thread::shared::<4, _>(None, 0, |_| ()));
    assert_mentions(&shared, &["shared memory", "out of bounds"]);
    assert_mentions(&fault_of(1, 32, |_| panic!("planted")), &["panicked", "planted"]);
}

#[test]
fn deadlocks_say_who_waits_for_what() {
    let barrier = fault_of(1, 64, |_| {
        if thread::position().thread < 40 {
            thread::block_barrier(0, |_| ());
        }
    });
    assert_mentions(&barrier, &["deadlock", "40 threads (first: 0) wait at the block barrier"]);
    assert_mentions(&barrier, &["24 threads (first: 40) have exited"]);
    let too_large = fault_of(5, 1024, await_nonzero);
    assert_mentions(
        &too_large,
        &["1024 threads (first: 0) poll 0x", "1 blocks cannot become resident"],
    );
}

#[test]
fn a_wide_store_can_be_seen_half_done() {
    let gpu = machine(3).add_gpu();
    let (memory, stream) = (gpu.allocate(32).unwrap(), gpu.stream());
    let address = memory.address();
    let body = move || {
        for round in 0..200 {
            if thread::position().thread == 0 {
                thread::store(address, 16, round << 64 | round, STRONG);
            } else if let seen = thread::load(address, 16, STRONG)
                && seen >> 64 != seen & u128::from(u64::MAX)
            {
                thread::store(address + 16, 4, 1, STRONG);
            }
        }
    };
    stream.launch(Launch::new("tear", 1, 32, body)).unwrap();
    stream.synchronize().unwrap();
    assert_eq!(words(&gpu, &memory, 5)[4], 1);
}

#[test]
fn a_dependent_kernel_starts_early_and_its_wait_holds_it_back() {
    let gpu = machine(0).add_gpu();
    let (memory, stream) = (gpu.allocate(12).unwrap(), gpu.stream());
    let (started, produced, consumed) =
        (memory.address(), memory.address() + 4, memory.address() + 8);
    let producer = move || {
        // One thread's call counts for its whole block.
        if thread::position().thread == 0 {
            thread::release_dependents();
        }
        await_nonzero(started);
        thread::store(produced, 4, 42, STRONG);
    };
    let mut consumer = Launch::new("consumer", 1, 32, move || {
        thread::store(started, 4, 1, STRONG);
        thread::wait_for_predecessor();
        thread::store(consumed, 4, thread::load(produced, 4, STRONG), STRONG);
    });
    consumer.dependent = true;
    stream.launch(Launch::new("producer", 1, 32, producer)).unwrap();
    stream.launch(consumer).unwrap();
    stream.synchronize().unwrap();
    assert_eq!(words(&gpu, &memory, 3), [1, 42, 42]);
}

#[test]
fn a_ping_pong_counts_its_bytes_and_round_trips() {
    let machine = machine(0);
    let gpus = [machine.add_gpu(), machine.add_gpu()];
    let inboxes = gpus.each_ref().map(|gpu| gpu.allocate_shareable(4).unwrap());
    let [first, second] = inboxes.each_ref().map(Allocation::address);
    let ping = move || {
        thread::store(second, 4, 1, STRONG);
        await_nonzero(first);
    };
    let pong = move || {
        await_nonzero(second);
        thread::store(first, 4, 1, STRONG);
    };
    gpus[0].stream().launch(Launch::new("ping", 1, 32, ping)).unwrap();
    gpus[1].stream().launch(Launch::new("pong", 1, 32, pong)).unwrap();
    gpus.iter().for_each(|gpu| gpu.synchronize().unwrap());
    let traffic = gpus[0].traffic();
    assert_eq!((traffic.remote_bytes_written, traffic.remote_bytes_read), (128, 0));
    assert!(traffic.round_trips >= 2, "{traffic:?}");
}

#[test]
fn imported_memory_is_the_same_memory() {
    let (owner, guest) = (machine(0).add_gpu(), machine(0).add_gpu());
    let memory = owner.allocate_shareable(8).unwrap();
    let view = guest.import(memory.share().unwrap()).unwrap();
    guest.write(view.address() + 4, &9u32.to_le_bytes()).unwrap();
    assert_eq!(words(&owner, &memory, 2), [0, 9]);
    assert!(guest.write(memory.address(), &[0]).is_err());
}
