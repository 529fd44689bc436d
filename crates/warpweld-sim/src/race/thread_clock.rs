//! A thread's clock, and how releases, acquires and fences change it.

use std::rc::Rc;

use super::clock::{Clock, join};
use super::kernel::Kernel;
use super::progress::{Prefix, Progress};
use crate::access::{Fence, Order, Scope};

/// The number of recent messages among which a thread looks for a duplicate. It is also the number
/// of acquired messages that a thread leaves unmerged.
const RECENT_MESSAGES: usize = 8;

/// The clocks that a strong write passes to a thread that reads the write and acquires it.
pub(super) struct Message {
    /// The clock for a reader on the writer's GPU.
    pub(super) same_gpu: Rc<Clock>,
    /// The clock for a reader on another GPU. It has only what was released at system scope.
    pub(super) other_gpus: Rc<Clock>,
}

impl Message {
    pub(super) fn to_all(clock: Rc<Clock>) -> Rc<Self> {
        Rc::new(Self { same_gpu: Rc::clone(&clock), other_gpus: clock })
    }

    pub(super) fn joined(first: &Rc<Self>, second: &Rc<Self>) -> Rc<Self> {
        if Rc::ptr_eq(first, second) {
            return Rc::clone(first);
        }
        let (mut same_gpu, mut other_gpus) =
            (Rc::clone(&first.same_gpu), Rc::clone(&first.other_gpus));
        join(&mut same_gpu, &second.same_gpu);
        join(&mut other_gpus, &second.other_gpus);
        Rc::new(Self { same_gpu, other_gpus })
    }
}

/// How a message reached a thread, which decides what can acquire the message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    /// From the same GPU. Any fence acquires the message.
    SameGpu,
    /// From another GPU. Only a fence at system scope acquires the message.
    OtherGpu,
    /// Between a multicast and a unicast address. Only the end of the kernel acquires the message.
    Alias,
}

/// A thread's identity, and all that happens before its next access.
pub(crate) struct ThreadClock {
    pub(super) gpu: usize,
    pub(super) stream: u32,
    pub(super) grid: u32,
    pub(crate) block: u32,
    pub(crate) thread: u16,
    /// The timestamp of the thread's next access. It advances at each release and each block
    /// barrier.
    pub(super) time: u32,
    /// The block's accesses before this time are ordered by a block barrier, even if `clock` lacks
    /// them.
    pub(super) barrier_time: u32,
    pub(super) clock: Rc<Clock>,
    /// The message that the thread's fences have released, which its relaxed writes carry.
    pub(super) fenced: Rc<Message>,
    /// The messages that the thread has read but not acquired.
    pub(super) unacquired: Vec<(Rc<Clock>, Route)>,
    /// The messages that the thread has acquired but not merged into `clock`. A block barrier
    /// usually comes next, and merges the messages of all its threads at once.
    pub(super) acquired: Vec<(Rc<Clock>, Route)>,
}

impl ThreadClock {
    /// The clock of a thread that has done nothing yet.
    pub(super) fn new(kernel: Kernel, block: u32, thread: u16, start: &Rc<Message>) -> Self {
        Self {
            gpu: kernel.gpu,
            stream: kernel.stream,
            grid: kernel.grid,
            block,
            thread,
            time: 0,
            barrier_time: 0,
            clock: Rc::clone(&start.same_gpu),
            fenced: Rc::clone(start),
            unacquired: Vec::new(),
            acquired: Vec::new(),
        }
    }

    pub(super) fn receive(&mut self, message: &Rc<Clock>, route: Route, order: Order) {
        let acquires = matches!(order, Order::Acquire | Order::AcqRel) && route != Route::Alias;
        let list = if acquires { &mut self.acquired } else { &mut self.unacquired };
        let mut recent = list.iter().rev().take(RECENT_MESSAGES);
        if !recent.any(|(seen, by)| Rc::ptr_eq(seen, message) && *by == route) {
            list.push((Rc::clone(message), route));
            if self.acquired.len() > RECENT_MESSAGES {
                self.merge_acquired();
            }
        }
    }

    /// The message of a strong write that the thread makes now.
    pub(super) fn send(&mut self, order: Order, scope: Scope) -> Rc<Message> {
        if !matches!(order, Order::Release | Order::AcqRel) {
            return Rc::clone(&self.fenced);
        }
        let same_gpu = Rc::new(self.past());
        let other_gpus =
            Rc::clone(if scope == Scope::System { &same_gpu } else { &self.fenced.other_gpus });
        Rc::new(Message { same_gpu, other_gpus })
    }

    pub(crate) fn fence(&mut self, fence: Fence) {
        match fence {
            Fence::AcqRel(scope) => {
                let in_scope = |(_, route): &mut (_, Route)| {
                    matches!((route, scope), (Route::SameGpu, _) | (Route::OtherGpu, Scope::System))
                };
                self.acquired.extend(self.unacquired.extract_if(.., in_scope));
                self.merge_acquired();
                self.fenced = self.send(Order::Release, scope);
            }
            Fence::Alias => {
                let mut past = self.past();
                past.fence_aliases();
                self.clock = Rc::new(past);
                self.acquired.clear();
            }
        }
    }

    /// The clocks whose union the thread is ordered after.
    fn clocks(&self) -> impl Iterator<Item = &Clock> + Clone {
        std::iter::once(&*self.clock).chain(self.acquired.iter().map(|(clock, _)| &**clock))
    }

    /// Whether any of the thread's clocks passes `test`. This is faster than `clocks().any(test)`.
    #[inline]
    pub(super) fn any_clock(&self, test: impl Fn(&Clock) -> bool) -> bool {
        test(&self.clock) || self.acquired.iter().any(|(clock, _)| test(clock))
    }

    /// Whether the thread is ordered after the end of a kernel, or after a copy by the host.
    #[inline]
    pub(super) fn follows_end_of(&self, stream: u32, grid: u32) -> bool {
        self.any_clock(|clock| grid <= clock.finished(stream))
    }

    fn merge_acquired(&mut self) {
        self.clock = Rc::new(Clock::union(self.clocks()));
        self.acquired.clear();
    }

    /// Returns all that the thread has done or is ordered after, and advances its time so that its
    /// next access is not included.
    fn past(&mut self) -> Clock {
        self.time += 1;
        let prefix =
            |thread, before| Prefix { block: self.block, thread, before, fenced_before: 0 };
        let own = vec![prefix(None, self.barrier_time), prefix(Some(self.thread), self.time)];
        let own = Clock::of(Progress::new(self.stream, self.grid, own));
        Clock::union(self.clocks().chain([&own]))
    }
}
