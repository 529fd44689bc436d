//! How block and cluster barriers merge the clocks of their threads.

use std::rc::Rc;

use super::clock::{Clock, join};
use super::thread_clock::{Route, ThreadClock};
use crate::util::map::IdMap;

/// Caches for each stream the remote messages that its last block barrier merged, and their union.
/// A grid's blocks mostly poll the same flags, so one block can compute the union for all.
#[derive(Default)]
pub(crate) struct BlockBarriers(IdMap<(Vec<Rc<Clock>>, Rc<Clock>)>);

impl BlockBarriers {
    /// Orders every thread of a block after all that any of those threads has done or is ordered
    /// after.
    pub(crate) fn pass<T>(
        &mut self,
        threads: &mut [T],
        thread_clock: impl Fn(&mut T) -> &mut ThreadClock,
    ) {
        let (mut same_gpu, mut other_gpus, mut time) = (Vec::<Rc<Clock>>::new(), Vec::new(), 0);
        for thread_clock in threads.iter_mut().map(&thread_clock) {
            time = time.max(thread_clock.time + 1);
            if !same_gpu.last().is_some_and(|last| Rc::ptr_eq(last, &thread_clock.clock)) {
                same_gpu.push(Rc::clone(&thread_clock.clock));
            }
            while let Some((message, route)) = thread_clock.acquired.pop() {
                if route == Route::OtherGpu { &mut other_gpus } else { &mut same_gpu }
                    .push(message);
            }
        }
        if !other_gpus.is_empty() {
            same_gpu.push(
                self.union_of_remote(thread_clock(&mut threads[0]).stream, distinct(other_gpus)),
            );
        }
        let clock = union(&distinct(same_gpu));
        for thread_clock in threads.iter_mut().map(&thread_clock) {
            (thread_clock.time, thread_clock.barrier_time) = (time, time);
            if !Rc::ptr_eq(&thread_clock.clock, &clock) {
                thread_clock.clock = Rc::clone(&clock);
            }
        }
    }

    fn union_of_remote(&mut self, stream: u32, messages: Vec<Rc<Clock>>) -> Rc<Clock> {
        let (last, last_union) = self.0.entry(stream.into()).or_default();
        if !last.iter().map(Rc::as_ptr).eq(messages.iter().map(Rc::as_ptr)) {
            (*last_union, *last) = (union(&messages), messages);
        }
        Rc::clone(last_union)
    }
}

fn distinct(mut clocks: Vec<Rc<Clock>>) -> Vec<Rc<Clock>> {
    clocks.sort_unstable_by_key(Rc::as_ptr);
    clocks.dedup_by_key(|clock| Rc::as_ptr(clock));
    clocks
}

fn union(clocks: &[Rc<Clock>]) -> Rc<Clock> {
    match clocks {
        [only] => Rc::clone(only),
        _ => Rc::new(Clock::union(clocks.iter().map(Rc::as_ref))),
    }
}

/// A cluster's barrier. Arrivals are relaxed, so the barrier passes on only what fences have
/// released.
pub(crate) struct ClusterBarrier {
    /// The clock with which all the cluster's threads started.
    common: Rc<Clock>,
    arrived: Vec<Rc<Clock>>,
    passed: Rc<Clock>,
}

impl ClusterBarrier {
    pub(super) fn new(common: &Rc<Clock>) -> Self {
        Self { common: Rc::clone(common), arrived: Vec::new(), passed: Rc::clone(common) }
    }

    pub(crate) fn arrive(&mut self, thread_clock: &ThreadClock) {
        let released = &thread_clock.fenced.same_gpu;
        if !self.arrived.last().is_some_and(|last| Rc::ptr_eq(last, released)) {
            self.arrived.push(Rc::clone(released));
        }
    }

    pub(crate) fn complete_phase(&mut self) {
        self.passed = union(&distinct(std::mem::take(&mut self.arrived)));
    }

    pub(crate) fn leave(&self, thread_clock: &mut ThreadClock) {
        if !Rc::ptr_eq(&self.passed, &self.common) {
            join(&mut thread_clock.clock, &self.passed);
        }
    }
}
