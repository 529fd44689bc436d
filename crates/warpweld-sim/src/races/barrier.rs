//! What barriers pass between the threads that meet at them.

use std::rc::Rc;

use super::clock::{Clock, join};
use super::viewpoint::{Route, Viewpoint};
use crate::numbered::Numbered;

/// By stream, the messages from other GPUs that its last block barrier gathered, and their union.
/// A grid's blocks mostly poll the same flags, so one of them can do the work for all.
#[derive(Default)]
pub(crate) struct BlockBarriers(Numbered<(Vec<Rc<Clock>>, Rc<Clock>)>);

impl BlockBarriers {
    /// Orders every thread of a block after what any of them has done or is ordered after.
    pub(crate) fn pass<T>(&mut self, threads: &mut [T], view: impl Fn(&mut T) -> &mut Viewpoint) {
        let (mut near, mut far, mut time) = (Vec::<Rc<Clock>>::new(), Vec::new(), 0);
        for view in threads.iter_mut().map(&view) {
            time = time.max(view.time + 1);
            if !near.last().is_some_and(|last| Rc::ptr_eq(last, &view.clock)) {
                near.push(Rc::clone(&view.clock));
            }
            while let Some((message, route)) = view.acquired.pop() {
                if route == Route::OtherGpu { &mut far } else { &mut near }.push(message);
            }
        }
        if !far.is_empty() {
            near.push(self.union_from_afar(view(&mut threads[0]).stream, distinct(far)));
        }
        let clock = union(&distinct(near));
        for view in threads.iter_mut().map(&view) {
            (view.time, view.barrier_time) = (time, time);
            if !Rc::ptr_eq(&view.clock, &clock) {
                view.clock = Rc::clone(&clock);
            }
        }
    }

    fn union_from_afar(&mut self, stream: u32, messages: Vec<Rc<Clock>>) -> Rc<Clock> {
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

/// A cluster's barrier. Arrivals are relaxed, so it passes on only what fences have released.
pub(crate) struct ClusterBarrier {
    /// What all its threads were ordered after from the start.
    common: Rc<Clock>,
    arrived: Vec<Rc<Clock>>,
    passed: Rc<Clock>,
}

impl ClusterBarrier {
    pub(super) fn new(common: &Rc<Clock>) -> Self {
        Self { common: Rc::clone(common), arrived: Vec::new(), passed: Rc::clone(common) }
    }

    pub(crate) fn arrive(&mut self, view: &Viewpoint) {
        let released = &view.fenced.near;
        if !self.arrived.last().is_some_and(|last| Rc::ptr_eq(last, released)) {
            self.arrived.push(Rc::clone(released));
        }
    }

    pub(crate) fn complete_phase(&mut self) {
        self.passed = union(&distinct(std::mem::take(&mut self.arrived)));
    }

    pub(crate) fn leave(&self, view: &mut Viewpoint) {
        if !Rc::ptr_eq(&self.passed, &self.common) {
            join(&mut view.clock, &self.passed);
        }
    }
}
