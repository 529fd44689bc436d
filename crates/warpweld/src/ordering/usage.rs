//! Tracks which streams may still be using a buffer or a group, and orders the next use behind them.
//!
//! A write is ordered behind every earlier use, and a read behind the last write. On the host, no
//! other launch of a buffer runs while one writes it: Rust's borrows see to that, or, for the parts
//! of a split view, [`with_split_buffers_locked`]. So relaxed atomics suffice here.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use super::timeline::{Epoch, Timeline};
use crate::backend::{Backend, DeviceId, RawStream};
use crate::error::Result;
use crate::sync::lock;

/// Up to this many streams can read a buffer at once without taking its lock.
const SLOTS: usize = 16;
/// The bit of an entry in [`Usage::noted`] that lets its stream write again without the lock.
const WROTE: u64 = 1;

/// Records whose buffers are gone. They are reused and never freed, so that a view's layout can
/// point to one without a lifetime.
static FREE_RECORDS: Mutex<Vec<&'static Usage>> = Mutex::new(Vec::new());

/// The record of one buffer's or one group's uses.
#[derive(Default)]
struct Usage {
    device: AtomicU64,
    /// The number of buffers that have had this record and are gone.
    generation: AtomicU64,
    /// For each stream, the epoch of its use in `history`, with or without [`WROTE`]. A launch that
    /// finds its own epoch here has nothing to wait for, and nothing to record.
    noted: [AtomicU64; SLOTS],
    /// Whether `history` holds a use that a read must follow, and whether one that a write must.
    has_conflicts: [AtomicBool; 2],
    history: Mutex<History>,
    /// Held throughout each launch that uses a part of a split mutable view.
    split_launch: Mutex<()>,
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

/// Holds the usage record of a buffer or a group, and frees it for reuse when dropped.
pub(crate) struct Tracker(&'static Usage);

/// The buffer that a view was made from, and whether the view may write it.
#[derive(Clone, Copy)]
pub(crate) struct Owner {
    usage: &'static Usage,
    writes: bool,
    /// Whether the view is a part of a split mutable view, so that another thread may be launching
    /// with the other part.
    is_split: bool,
}

/// The buffers and groups that a graph uses, each with its record's generation at the capture.
#[derive(Default)]
pub(crate) struct GraphUses(BTreeMap<usize, (Owner, u64)>);

impl Default for Tracker {
    fn default() -> Self {
        let spare = lock(&FREE_RECORDS).pop();
        Self(spare.unwrap_or_else(|| {
            let usage: &Usage = Box::leak(Box::default());
            // Reserving now spares the first launch an allocation.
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
        Owner { usage: self.0, writes: false, is_split: false }
    }

    pub fn writing(&self) -> Owner {
        Owner { usage: self.0, writes: true, is_split: false }
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        self.0.generation.fetch_add(1, Relaxed);
        self.0.forget(&mut lock(&self.0.history));
        lock(&FREE_RECORDS).push(self.0);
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
    /// The unfinished uses that a new read, or a new write, must follow.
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
    pub fn device(self) -> DeviceId {
        DeviceId(self.usage.device.load(Relaxed))
    }

    pub fn read_only(self) -> Self {
        Self { writes: false, ..self }
    }

    /// Whether a launch with this view counts as a write of the buffer.
    pub fn writes(self) -> bool {
        self.writes
    }

    /// Marks the view as one of several that may write the buffer.
    pub fn split(self) -> Self {
        Self { is_split: true, ..self }
    }

    /// Identifies the buffer, by the address of its record.
    fn key(self) -> usize {
        std::ptr::from_ref(self.usage).addr()
    }

    /// Orders `stream` behind the earlier uses that conflict with this use, and records this use.
    #[inline]
    pub fn use_on(self, backend: &dyn Backend, stream: &Arc<Timeline>, epoch: Epoch) -> Result<()> {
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
                // The writer's next write must follow this read, so it cannot skip the lock.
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

    /// Orders an engine's stream as [`Self::use_on`] does. The use is not recorded, because that
    /// stream may be gone by the time that another needs an event from it.
    #[inline]
    pub fn use_on_borrowed(self, backend: &dyn Backend, stream: RawStream) -> Result<()> {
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

/// Runs a launch while no other thread launches with a part of a buffer that it has a part of.
///
/// Otherwise the other thread could record its event between this launch's bookkeeping and the launch
/// itself, and later readers of the buffer would not wait for this launch.
#[inline]
pub(crate) fn with_split_buffers_locked<R>(
    owners: impl Iterator<Item = Owner> + Clone,
    launch: impl FnOnce() -> R,
) -> R {
    /// Takes the locks in the order of their keys, so that two launches cannot deadlock.
    fn lock_after<R>(
        key: usize,
        owners: impl Iterator<Item = Owner> + Clone,
        launch: impl FnOnce() -> R,
    ) -> R {
        let later = owners.clone().filter(|owner| owner.key() > key);
        let Some(next) = later.min_by_key(|owner| owner.key()) else { return launch() };
        let _locked = lock(&next.usage.split_launch);
        lock_after(next.key(), owners, launch)
    }
    let split = owners.filter(|owner| owner.is_split);
    if split.clone().next().is_none() { launch() } else { lock_after(0, split, launch) }
}

impl std::fmt::Debug for Owner {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.device().fmt(formatter)
    }
}

impl GraphUses {
    pub fn add(&mut self, owner: Owner) {
        let generation = owner.usage.generation.load(Relaxed);
        self.0.entry(owner.key()).or_insert((owner, generation)).0.writes |= owner.writes;
    }

    /// The graph's buffers and groups, or `None` if one has been dropped since the capture.
    pub fn owners(&self) -> Option<impl Iterator<Item = Owner>> {
        let lives = |(owner, then): &(Owner, u64)| owner.usage.generation.load(Relaxed) == *then;
        self.0.values().all(lives).then(|| self.0.values().map(|(owner, _)| *owner))
    }
}
