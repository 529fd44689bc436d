//! Which streams may still be using a buffer or a group, and the ordering of the next use.
//!
//! A write is ordered behind every earlier use, and a read behind the last write. Rust's borrows
//! already keep a write's launch apart from any other on the host, so relaxed atomics suffice here.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use super::DeviceId;
use super::timeline::{Epoch, Timeline};
use crate::backend::{Backend, RawStream};
use crate::{Result, lock};

/// Up to this many streams can read a buffer at once without taking its lock.
const SLOTS: usize = 16;
const WROTE: u64 = 1;

/// Records whose buffers are gone. They are reused and never freed, so that a view's layout can
/// point to one without a lifetime.
static SPARE: Mutex<Vec<&'static Usage>> = Mutex::new(Vec::new());

#[derive(Default)]
struct Usage {
    device: AtomicU64,
    /// Counts the buffers that have had this record and are gone.
    generation: AtomicU64,
    /// By stream, the epoch in which `history` has its use, plus [`WROTE`] if it may write again.
    noted: [AtomicU64; SLOTS],
    /// Whether `history` has a use that a read has to follow, and one that a write has to.
    has_conflicts: [AtomicBool; 2],
    history: Mutex<History>,
}

#[derive(Default)]
struct History {
    writer: Option<Use>,
    /// The last read of each stream since that write.
    readers: Vec<Use>,
}

struct Use {
    stream: Arc<Timeline>,
    epoch: Epoch,
}

/// Holds the record of a buffer or a group, for as long as that lives.
pub(super) struct Tracker(&'static Usage);

/// The buffer that a view was made from, and whether the view may write it.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    usage: &'static Usage,
    writes: bool,
}

/// What a graph uses, each with its generation at the time of the capture.
#[derive(Default)]
pub(super) struct Captured(BTreeMap<usize, (Owner, u64)>);

impl Default for Tracker {
    fn default() -> Self {
        let spare = lock(&SPARE).pop();
        Self(spare.unwrap_or_else(|| {
            let usage: &Usage = Box::leak(Box::default());
            // A launch then has nothing to allocate.
            lock(&usage.history).readers.reserve(1);
            usage
        }))
    }
}

impl Tracker {
    pub fn on(device: DeviceId) -> Self {
        let tracker = Self::default();
        tracker.0.device.store(device.0, Relaxed);
        tracker
    }

    pub fn reading(&self) -> Owner {
        Owner { usage: self.0, writes: false }
    }

    pub fn writing(&self) -> Owner {
        Owner { usage: self.0, writes: true }
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        self.0.generation.fetch_add(1, Relaxed);
        self.0.forget(&mut lock(&self.0.history));
        lock(&SPARE).push(self.0);
    }
}

impl Use {
    fn is_on(&self, stream: &Arc<Timeline>) -> bool {
        Arc::ptr_eq(&self.stream, stream)
    }

    fn has_finished(&self) -> bool {
        self.stream.has_finished(self.epoch)
    }
}

impl History {
    /// The unfinished uses that a new one has to follow.
    fn conflicts(&self, writes: bool) -> impl Iterator<Item = &Use> {
        let readers = if writes { &self.readers[..] } else { &[] };
        self.writer.iter().chain(readers).filter(|earlier| !earlier.has_finished())
    }
}

impl Usage {
    fn slot(&self, stream: &Timeline) -> &AtomicU64 {
        &self.noted[stream.number % SLOTS]
    }

    fn forget(&self, history: &mut History) {
        for earlier in history.writer.take().into_iter().chain(history.readers.drain(..)) {
            self.slot(&earlier.stream).store(0, Relaxed);
        }
        self.has_conflicts.iter().for_each(|flag| flag.store(false, Relaxed));
    }
}

impl Owner {
    pub(super) fn device(self) -> DeviceId {
        DeviceId(self.usage.device.load(Relaxed))
    }

    pub fn read_only(self) -> Self {
        Self { writes: false, ..self }
    }

    /// Orders a stream behind the uses that this one conflicts with, and notes this one.
    #[inline]
    pub(super) fn use_on(
        self,
        backend: &dyn Backend,
        stream: &Arc<Timeline>,
        epoch: Epoch,
    ) -> Result<()> {
        let noted = self.usage.slot(stream).load(Relaxed);
        if noted == epoch | WROTE || noted == epoch && !self.writes {
            return Ok(());
        }
        self.first_use_on(backend, stream, epoch)
    }

    fn first_use_on(
        self,
        backend: &dyn Backend,
        stream: &Arc<Timeline>,
        epoch: Epoch,
    ) -> Result<()> {
        let (usage, history) = (self.usage, &mut *lock(&self.usage.history));
        for earlier in history.conflicts(self.writes) {
            if earlier.is_on(stream) || stream.follows(&earlier.stream, earlier.epoch) {
                continue;
            }
            if backend.is_capturing(stream.raw)? {
                // The engine captures the stream itself, and so orders its replays itself.
                return Ok(());
            }
            stream.wait(backend, &*earlier.stream.event_after(backend, earlier.epoch)?)?;
        }
        let this = || Use { stream: Arc::clone(stream), epoch };
        if self.writes {
            usage.forget(history);
            history.writer = Some(this());
            usage.has_conflicts[0].store(true, Relaxed);
        } else {
            if let Some(writer) = &history.writer {
                // Its next write has this read to follow.
                usage.slot(&writer.stream).fetch_and(!WROTE, Relaxed);
            }
            if let Some(earlier) = history.readers.iter_mut().find(|it| it.is_on(stream)) {
                earlier.epoch = epoch;
            } else {
                history.readers.retain(|earlier| !earlier.has_finished());
                history.readers.push(this());
            }
        }
        usage.has_conflicts[1].store(true, Relaxed);
        usage.slot(stream).store(epoch | u64::from(self.writes), Relaxed);
        Ok(())
    }

    /// Orders an engine's stream likewise. The use is not noted, because that stream may be gone by
    /// the time that an event would be needed from it.
    #[inline]
    pub(super) fn use_on_borrowed(self, backend: &dyn Backend, stream: RawStream) -> Result<()> {
        let has_conflicts = &self.usage.has_conflicts[usize::from(self.writes)];
        if !has_conflicts.load(Relaxed) {
            return Ok(());
        }
        let history = &mut *lock(&self.usage.history);
        if history.conflicts(self.writes).next().is_none() {
            has_conflicts.store(false, Relaxed);
        } else if !backend.is_capturing(stream)? {
            for earlier in history.conflicts(self.writes) {
                backend
                    .wait(stream, &*earlier.stream.event_after(backend, earlier.epoch)?.event)?;
            }
            if self.writes {
                self.usage.forget(history);
            }
        }
        Ok(())
    }
}

impl std::fmt::Debug for Owner {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.device().fmt(formatter)
    }
}

impl Captured {
    pub fn add(&mut self, owner: Owner) {
        let (key, generation) = (std::ptr::from_ref(owner.usage).addr(), &owner.usage.generation);
        self.0.entry(key).or_insert((owner, generation.load(Relaxed))).0.writes |= owner.writes;
    }

    /// `None` if one of them has been dropped since.
    pub fn owners(&self) -> Option<impl Iterator<Item = Owner>> {
        let lives = |(owner, then): &(Owner, u64)| owner.usage.generation.load(Relaxed) == *then;
        self.0.values().all(lives).then(|| self.0.values().map(|(owner, _)| *owner))
    }
}
