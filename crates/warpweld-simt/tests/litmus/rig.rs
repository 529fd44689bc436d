//! The test fixture: a few GPUs with a stream and a page of memory each, and assertions on programs
//! that run there.

use std::time::Duration;

use warpweld_sim::{
    Allocation, Config, Fault, FaultInjector, Gpu, Launch, Machine, Order, Scope, Semantics,
    Stream, thread as sim,
};
use warpweld_simt::thread;

pub const RANKS: usize = 3;
pub const SEEDS: std::ops::Range<u64> = 0..8;
pub const PAGE_BYTES: usize = 8192;

pub const WEAK: Semantics = (Order::Weak, Scope::Gpu);
pub const RELAXED: Semantics = (Order::Relaxed, Scope::System);
pub const ACQUIRE: Semantics = (Order::Acquire, Scope::System);
pub const RELEASE: Semantics = (Order::Release, Scope::System);

pub struct Rig {
    pub gpus: [Gpu; RANKS],
    pub streams: [Stream; RANKS],
    /// The address of each GPU's page.
    pub pages: [u64; RANKS],
    /// The multicast address of all the pages.
    pub view: u64,
    pub allocations: Vec<Allocation>,
}

impl Rig {
    pub fn new(seed: u64, configure: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config::default();
        config.seed = seed;
        config.deadlock_timeout = Duration::from_millis(200);
        config.start_delay = Duration::from_secs(3600);
        configure(&mut config);
        let machine = Machine::new(config).unwrap();
        let gpus = [(); RANKS].map(|()| machine.add_gpu());
        let page = |gpu: &Gpu| gpu.allocate_shareable(PAGE_BYTES).unwrap();
        let mut allocations: Vec<_> = gpus.iter().map(page).collect();
        let pages = std::array::from_fn(|rank| allocations[rank].address());
        allocations.push(gpus[0].map_multicast(&pages).unwrap());
        let (streams, view) = (gpus.each_ref().map(Gpu::stream), allocations[RANKS].address());
        Self { gpus, streams, pages, view, allocations }
    }

    /// Queues a kernel. Any fault is left for [`Self::finish`] to return.
    pub fn launch(&self, rank: usize, launch: Launch) {
        let _ = self.streams[rank].launch(launch);
    }

    /// Queues a kernel in which only one thread runs `body`.
    pub fn single_thread(
        &self,
        rank: usize,
        name: &'static str,
        body: impl Fn() + Send + Sync + 'static,
    ) {
        self.launch(rank, one_thread_per_block(name, 1, move |_| body()));
    }

    pub fn finish(&self) -> Result<(), Fault> {
        self.gpus.iter().try_for_each(Gpu::synchronize)
    }

    pub fn words<const N: usize>(&self, address: u64) -> [u32; N] {
        let mut words = [0; N];
        self.gpus[0].read(address, bytemuck::cast_slice_mut(&mut words)).unwrap();
        words
    }
}

/// A kernel in which the first thread of each block runs `body` with its block's index.
pub fn one_thread_per_block(
    name: &'static str,
    blocks: u32,
    body: impl Fn(u32) + Send + Sync + 'static,
) -> Launch {
    Launch::new(name, blocks, 32, move || {
        if thread::thread_idx_x() == 0 {
            body(thread::block_idx_x());
        }
    })
}

pub fn read(address: u64) {
    sim::load(address, 4, WEAK);
}

pub fn write(address: u64) {
    sim::store(address, 4, 7, WEAK);
}

pub fn set_flag(flag: u64, semantics: Semantics) {
    sim::store(flag, 4, 1, semantics);
}

pub fn await_count(word: u64, count: u32, semantics: Semantics) {
    while sim::load(word, 4, semantics) < count.into() {
        thread::spin_loop();
    }
}

#[track_caller]
pub fn passes(program: impl Fn(&Rig)) {
    for seed in SEEDS {
        let rig = Rig::new(seed, |_| ());
        program(&rig);
        assert_eq!(rig.finish(), Ok(()));
    }
}

/// Asserts that the program is reported under every seed, with a report that contains all `parts`.
#[track_caller]
pub fn faults(parts: &[&str], program: impl Fn(&Rig)) {
    faults_under(None, parts, program);
}

#[track_caller]
pub fn faults_under(injector: Option<FaultInjector>, parts: &[&str], program: impl Fn(&Rig)) {
    for seed in SEEDS {
        let rig = Rig::new(seed, |config| config.injector = injector.clone());
        program(&rig);
        let Err(fault) = rig.finish() else { panic!("seed {seed} gave no fault") };
        let report = fault.to_string();
        assert_mentions(&report, parts);
    }
}

#[track_caller]
pub fn assert_mentions(report: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| report.contains(part)), "{parts:?} not all in: {report}");
}
