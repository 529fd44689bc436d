//! What the host knows about a stream's progress, and about which other streams it has waited for.
//!
//! An event after every launch would cost a driver call, and would break PDL chains. So a stream's
//! work is only numbered, in *epochs*. An epoch ends when the host records an event on the stream or
//! synchronizes with it. An event is recorded only when another stream turns out to need one.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use crate::backend::{Backend, RawEvent, RawStream};
use crate::error::{Error, Result};
use crate::sync::lock;

/// The number of an epoch. Numbers rise, and no two streams share one. They are even, which leaves
/// the lowest bit for a flag.
pub(super) type Epoch = u64;

/// The state of one [`Stream`](crate::Stream). It outlives the stream while a buffer refers to it.
pub(crate) struct Timeline {
    pub raw: RawStream,
    /// The number of streams that were made before this one.
    pub(super) number: usize,
    /// A launch holds this lock for reading. So no epoch ends, and no capture begins or ends, between
    /// recording the launch's operands and the launch itself.
    current: RwLock<Current>,
    /// All work up to the end of this epoch is known to have finished.
    finished: AtomicU64,
    dependencies: Mutex<Dependencies>,
}

/// The state in which the stream's next launch is made.
pub(crate) struct Current {
    pub epoch: Epoch,
    /// Whether [`Stream::capture`](crate::Stream::capture) is recording the stream's launches.
    pub is_capturing: bool,
}

#[derive(Default)]
struct Dependencies {
    /// The work that the end of the stream's queue is ordered after.
    clock: VectorClock,
    /// The last event that was recorded for other streams.
    event: Option<Arc<RecordedEvent>>,
    is_destroyed: bool,
}

/// A point in time, given for each stream as the last epoch that lies wholly before it.
#[derive(Clone, Default)]
pub(crate) struct VectorClock(Vec<(Weak<Timeline>, Epoch)>);

/// An event, and the work that it is known to follow.
pub(crate) struct RecordedEvent {
    pub event: Box<dyn RawEvent>,
    pub clock: VectorClock,
}

impl VectorClock {
    fn follows(&self, stream: &Arc<Timeline>, epoch: Epoch) -> bool {
        self.0.iter().any(|(known, last)| known.as_ptr() == Arc::as_ptr(stream) && *last >= epoch)
    }

    fn advance(&mut self, stream: &Weak<Timeline>, epoch: Epoch) {
        match self.0.iter_mut().find(|(known, _)| known.ptr_eq(stream)) {
            Some((_, last)) => *last = epoch.max(*last),
            None => self.0.push((Weak::clone(stream), epoch)),
        }
    }

    fn join(&mut self, other: &Self) {
        other.0.iter().for_each(|(stream, epoch)| self.advance(stream, *epoch));
        self.0
            .retain(|(stream, epoch)| stream.upgrade().is_some_and(|it| !it.has_finished(*epoch)));
    }

    /// Marks all work before this point as finished, because the host has waited for it.
    pub fn finish(&self) {
        for (stream, epoch) in &self.0 {
            if let Some(stream) = stream.upgrade() {
                stream.finished.fetch_max(*epoch, Ordering::Release);
            }
        }
    }
}

fn next_epoch() -> Epoch {
    static NEXT: AtomicU64 = AtomicU64::new(2);
    NEXT.fetch_add(2, Ordering::Relaxed)
}

fn being_captured() -> Error {
    Error::argument("stream", "is being captured, and until that ends it only takes launches")
}

impl Timeline {
    pub fn new(raw: RawStream) -> Arc<Self> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        Arc::new(Self {
            raw,
            number: MADE.fetch_add(1, Ordering::Relaxed),
            current: RwLock::new(Current { epoch: next_epoch(), is_capturing: false }),
            finished: AtomicU64::new(0),
            dependencies: Mutex::default(),
        })
    }

    pub fn current(&self) -> RwLockReadGuard<'_, Current> {
        self.current.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn exclusive(&self) -> RwLockWriteGuard<'_, Current> {
        self.current.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Like [`Self::current`], but refused during a capture. It guards the calls that would invalidate
    /// a capture, or pull another stream into it.
    pub fn uncaptured(&self) -> Result<RwLockReadGuard<'_, Current>> {
        Some(self.current()).filter(|current| !current.is_capturing).ok_or_else(being_captured)
    }

    pub fn has_finished(&self, epoch: Epoch) -> bool {
        self.finished.load(Ordering::Acquire) >= epoch
    }

    /// Ends the current epoch, and returns the clock at the end of the stream's queue.
    fn end_epoch(
        self: &Arc<Self>,
        current: &mut Current,
        dependencies: &mut Dependencies,
    ) -> VectorClock {
        let ended = std::mem::replace(&mut current.epoch, next_epoch());
        dependencies.clock.advance(&Arc::downgrade(self), ended);
        dependencies.clock.clone()
    }

    /// Runs `wait`, which must wait for the stream, and then marks the stream's work as finished.
    pub fn synchronize(self: &Arc<Self>, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let clock = {
            let mut current = self.exclusive();
            if current.is_capturing {
                return Err(being_captured());
            }
            self.end_epoch(&mut current, &mut lock(&self.dependencies))
        };
        wait().map(|()| clock.finish())
    }

    /// Records an event at the end of the stream's queue.
    pub fn record(self: &Arc<Self>, backend: &dyn Backend) -> Result<RecordedEvent> {
        let mut current = self.exclusive();
        if current.is_capturing {
            return Err(being_captured());
        }
        let clock = self.end_epoch(&mut current, &mut lock(&self.dependencies));
        Ok(RecordedEvent { event: backend.record(self.raw)?, clock })
    }

    /// Makes the stream's later work wait for an event.
    pub fn wait(&self, backend: &dyn Backend, recorded: &RecordedEvent) -> Result<()> {
        backend.wait(self.raw, &*recorded.event)?;
        lock(&self.dependencies).clock.join(&recorded.clock);
        Ok(())
    }

    /// Whether work that is queued now is known to run after `epoch` of the stream `other`.
    pub fn follows(&self, other: &Arc<Self>, epoch: Epoch) -> bool {
        lock(&self.dependencies).clock.follows(other, epoch)
    }

    /// Returns an event that lies behind a launch of `epoch`. That launch call must have returned.
    pub fn event_after(
        self: &Arc<Self>,
        backend: &dyn Backend,
        epoch: Epoch,
    ) -> Result<Arc<RecordedEvent>> {
        let mut dependencies = lock(&self.dependencies);
        if let Some(event) = dependencies.event.as_ref().filter(|it| it.clock.follows(self, epoch))
        {
            return Ok(Arc::clone(event));
        }
        if dependencies.is_destroyed || backend.is_capturing(self.raw)? {
            let problem = "must wait for an operand's last stream, on which no event can be \
                           recorded; synchronize that stream before it is captured or dropped";
            return Err(Error::argument("stream", problem));
        }
        // Blocking could deadlock with a launch on this stream that needs an event from the caller's.
        // Without the lock the event still lies behind the launch, but its clock claims less.
        let clock = match self.current.try_write() {
            Ok(mut current) => self.end_epoch(&mut current, &mut dependencies),
            Err(_) => dependencies.clock.clone(),
        };
        let event = Arc::new(RecordedEvent { event: backend.record(self.raw)?, clock });
        Ok(Arc::clone(dependencies.event.insert(event)))
    }

    /// Records an event in advance, because none can be recorded during a capture or after a drop.
    fn record_last_event(
        self: &Arc<Self>,
        backend: &dyn Backend,
        current: &mut Current,
        dependencies: &mut Dependencies,
    ) -> Result<()> {
        let clock = self.end_epoch(current, dependencies);
        dependencies.event =
            Some(Arc::new(RecordedEvent { event: backend.record(self.raw)?, clock }));
        Ok(())
    }

    pub fn begin_capture(self: &Arc<Self>, backend: &dyn Backend) -> Result<()> {
        let (mut current, mut dependencies) = (self.exclusive(), lock(&self.dependencies));
        if current.is_capturing {
            return Err(being_captured());
        }
        self.record_last_event(backend, &mut current, &mut dependencies)?;
        backend.begin_capture(self.raw)?;
        current.is_capturing = true;
        Ok(())
    }

    /// Leaves capture mode, and runs `collect` before any other launch can be made on the stream.
    pub fn end_capture<T>(&self, collect: impl FnOnce() -> T) -> T {
        let mut current = self.exclusive();
        current.is_capturing = false;
        collect()
    }

    /// Destroys the stream. Its queued work still runs, and can still be waited for.
    pub fn destroy(self: &Arc<Self>, backend: &dyn Backend) {
        let (mut current, mut dependencies) = (self.exclusive(), lock(&self.dependencies));
        // Any other reference is from a buffer or a group that the stream used, which may need an event.
        if Arc::strong_count(self) > 1
            && let Err(error) = self.record_last_event(backend, &mut current, &mut dependencies)
        {
            tracing::warn!(%error, "no other stream can wait for a dropped stream's work");
        }
        dependencies.is_destroyed = true;
        backend.destroy_stream(self.raw);
    }
}
