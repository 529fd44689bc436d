//! What the host knows of a stream's progress, and of its order among other streams.
//!
//! An event after every launch would cost a driver call, and would break chains of dependent
//! launches. So a stream's work is only numbered, in *epochs*. An epoch ends when the host records
//! an event on the stream or waits for it, and an event is recorded only when another stream turns
//! out to need one.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use super::usage::Captured;
use crate::backend::{Backend, RawEvent, RawStream, Replay};
use crate::{Error, Result, lock};

/// Epochs rise, and no two streams share one. They are even, which leaves a bit for a flag.
pub(super) type Epoch = u64;

/// The state of one [`Stream`](super::Stream). Buffers that it used keep this after it is dropped.
pub(super) struct Timeline {
    pub raw: RawStream,
    /// Counts the streams that were made before this one.
    pub number: usize,
    /// A launch holds this for reading, so that no epoch ends and no capture begins or ends between
    /// the noting of its operands and the launch itself.
    current: RwLock<Current>,
    /// All work up to the end of this epoch is known to have finished.
    finished: AtomicU64,
    past: Mutex<Past>,
}

pub(super) struct Current {
    pub epoch: Epoch,
    /// While the stream is captured, what the graph uses.
    pub capture: Option<Mutex<Captured>>,
}

#[derive(Default)]
struct Past {
    /// What the end of the stream's queue is ordered after.
    clock: Clock,
    /// The last event that was recorded for other streams.
    event: Option<Arc<Recorded>>,
    is_destroyed: bool,
}

/// A vector clock: for some streams, the last epoch that lies wholly before a point.
#[derive(Clone, Default)]
pub(super) struct Clock(Vec<(Weak<Timeline>, Epoch)>);

/// An event, and the work that it is known to follow.
pub(super) struct Recorded {
    pub event: Box<dyn RawEvent>,
    pub clock: Clock,
}

impl Clock {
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

    /// Notes that the host has waited for this point.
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
            current: RwLock::new(Current { epoch: next_epoch(), capture: None }),
            finished: AtomicU64::new(0),
            past: Mutex::default(),
        })
    }

    pub fn current(&self) -> RwLockReadGuard<'_, Current> {
        self.current.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn exclusive(&self) -> RwLockWriteGuard<'_, Current> {
        self.current.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// As [`Self::current`], for what would invalidate a capture or pull another stream into it.
    pub fn uncaptured(&self) -> Result<RwLockReadGuard<'_, Current>> {
        Some(self.current()).filter(|current| current.capture.is_none()).ok_or_else(being_captured)
    }

    pub fn has_finished(&self, epoch: Epoch) -> bool {
        self.finished.load(Ordering::Acquire) >= epoch
    }

    /// Ends the epoch, and gives the clock of the end of the queue.
    fn end_epoch(self: &Arc<Self>, current: &mut Current, past: &mut Past) -> Clock {
        let ended = std::mem::replace(&mut current.epoch, next_epoch());
        past.clock.advance(&Arc::downgrade(self), ended);
        past.clock.clone()
    }

    /// Runs `wait`, which waits for the stream, and notes what has finished by then.
    pub fn synchronize(self: &Arc<Self>, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let clock = {
            let mut current = self.exclusive();
            if current.capture.is_some() {
                return Err(being_captured());
            }
            self.end_epoch(&mut current, &mut lock(&self.past))
        };
        wait().map(|()| clock.finish())
    }

    pub fn record(self: &Arc<Self>, backend: &dyn Backend) -> Result<Recorded> {
        let mut current = self.exclusive();
        if current.capture.is_some() {
            return Err(being_captured());
        }
        let clock = self.end_epoch(&mut current, &mut lock(&self.past));
        Ok(Recorded { event: backend.record(self.raw)?, clock })
    }

    pub fn wait(&self, backend: &dyn Backend, recorded: &Recorded) -> Result<()> {
        backend.wait(self.raw, &*recorded.event)?;
        lock(&self.past).clock.join(&recorded.clock);
        Ok(())
    }

    /// Whether work that is queued now is known to run after that epoch of another stream.
    pub fn follows(&self, other: &Arc<Self>, epoch: Epoch) -> bool {
        lock(&self.past).clock.follows(other, epoch)
    }

    /// An event behind a launch that was made in this epoch, and has returned.
    pub fn event_after(
        self: &Arc<Self>,
        backend: &dyn Backend,
        epoch: Epoch,
    ) -> Result<Arc<Recorded>> {
        let mut past = lock(&self.past);
        if let Some(event) = past.event.as_ref().filter(|it| it.clock.follows(self, epoch)) {
            return Ok(Arc::clone(event));
        }
        if past.is_destroyed || backend.is_capturing(self.raw)? {
            let problem = "must wait for an operand's last stream, on which no event can be \
                           recorded; synchronize that stream before it is captured or dropped";
            return Err(Error::argument("stream", problem));
        }
        // Blocking could deadlock with a launch there that needs an event from the caller's stream.
        // The event is then still behind the launch in question, but is known to follow less.
        let clock = match self.current.try_write() {
            Ok(mut current) => self.end_epoch(&mut current, &mut past),
            Err(_) => past.clock.clone(),
        };
        let event = Arc::new(Recorded { event: backend.record(self.raw)?, clock });
        Ok(Arc::clone(past.event.insert(event)))
    }

    /// Records the event that other streams may need while none can be recorded.
    fn leave_event(
        self: &Arc<Self>,
        backend: &dyn Backend,
        current: &mut Current,
        past: &mut Past,
    ) -> Result<()> {
        let clock = self.end_epoch(current, past);
        past.event = Some(Arc::new(Recorded { event: backend.record(self.raw)?, clock }));
        Ok(())
    }

    pub fn begin_capture(self: &Arc<Self>, backend: &dyn Backend) -> Result<()> {
        let (mut current, mut past) = (self.exclusive(), lock(&self.past));
        if current.capture.is_some() {
            return Err(being_captured());
        }
        self.leave_event(backend, &mut current, &mut past)?;
        backend.begin_capture(self.raw)?;
        current.capture = Some(Mutex::default());
        Ok(())
    }

    pub fn end_capture(&self, backend: &dyn Backend) -> Result<(Box<dyn Replay>, Captured)> {
        let mut current = self.exclusive();
        let captured = current.capture.take().unwrap_or_default().into_inner();
        Ok((backend.end_capture(self.raw)?, captured.unwrap_or_else(PoisonError::into_inner)))
    }

    /// Destroys the stream. Its queued work still runs, and can still be waited for.
    pub fn destroy(self: &Arc<Self>, backend: &dyn Backend) {
        let (mut current, mut past) = (self.exclusive(), lock(&self.past));
        // Only the buffers and groups that it used have other references, and ask for events.
        if Arc::strong_count(self) > 1
            && let Err(error) = self.leave_event(backend, &mut current, &mut past)
        {
            tracing::warn!(%error, "no other stream can wait for a dropped stream's work");
        }
        past.is_destroyed = true;
        backend.destroy_stream(self.raw);
    }
}
