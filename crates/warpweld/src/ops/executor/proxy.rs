//! The thread that serves a rank's port channels.
//!
//! A kernel waits for it, so it must not wait for a kernel: once started it only queues copies of
//! device and pinned memory on a stream of its own, and waits for that stream.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use warpweld_kernels::collective::Header;
use warpweld_kernels::plan::queue::{LENGTH, RING, Request, TAGS};

use super::alarm::Alarm;
use super::relay::Relay;
use crate::backend::{HostWords, RawStream};
use crate::comm::islands::P2pDomains;
use crate::device::failures::Watched;
use crate::{Device, Error, Messenger, Result, Stream, StreamRef};

/// After a request or a launch it polls for this long before it starts to sleep.
const SPIN: Duration = Duration::from_micros(500);
/// It then sleeps for this fraction of the time that it has been idle,
const SLEEP_DIVISOR: u32 = 16;
/// up to this. A replayed graph does not wake it, so its first request may wait that long.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);
const WARM_UP_BYTES: [u64; 4] = [16, 4 << 10, 256 << 10, 16 << 20];

const REQUEST_WORDS: usize = size_of::<Request>() / size_of::<u32>();
const RING_WORD: usize = RING as usize / size_of::<u32>();
/// After the ring lies a word for each place, from which its signal's count is copied.
const COUNTS_WORD: usize = RING_WORD + LENGTH as usize * REQUEST_WORDS;

pub(super) struct Proxy {
    /// Its address.
    pub queue: u64,
    orders: Arc<Orders>,
    /// It gives back its pinned memory, because freeing that waits for kernels.
    thread: Option<JoinHandle<Server>>,
}

#[derive(Default)]
struct Orders {
    stop: AtomicBool,
    expect_work: AtomicBool,
}

/// A stream of copies.
#[derive(Clone)]
pub(super) struct Engine {
    pub device: Device,
    raw: RawStream,
    _stream: Arc<Stream>,
}

impl Engine {
    /// # Safety
    /// Both ranges are device or pinned memory, and live until [`Self::finish`].
    pub unsafe fn copy(&self, to: u64, from: u64, bytes: u64) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.device.backend().copy(self.raw, to, from, bytes as usize) }
    }

    pub fn finish(&self) -> Result<()> {
        self.device.backend().synchronize(self.raw)
    }
}

struct Server {
    engine: Engine,
    queue: Box<dyn HostWords>,
    rank: usize,
    /// By rank.
    is_near: Vec<bool>,
    relay: Option<Relay>,
    /// The signals sent so far, by rank and counter.
    counts: HashMap<(u32, u64), u32>,
    /// How many requests have been begun, and how much of the next has been sent.
    begun: u32,
    sent_bytes: u64,
    /// For each that has not taken effect, the rank and the receipt that it waits for, if any.
    unfinished: VecDeque<Option<(usize, u64)>>,
}

impl Proxy {
    /// No rank may use the workspaces, which are of `bytes`, before this has returned.
    pub fn start(
        device: &Device,
        stream: &Arc<Stream>,
        (islands, bytes): (&P2pDomains, u64),
        messenger: Option<(Box<dyn Messenger>, Header)>,
        alarm: &Arc<Watched<Alarm>>,
    ) -> Result<Self> {
        let raw = StreamRef::from(&**stream).on(device)?;
        let engine = Engine { device: device.clone(), raw, _stream: Arc::clone(stream) };
        let (workspace, ranks) = (islands.own()..islands.own() + bytes, islands.addresses.len());
        let relay =
            messenger.map(|messenger| Relay::new(&engine, messenger, workspace.clone(), ranks));
        let mut server = Server {
            queue: device.backend().host_words(COUNTS_WORD + LENGTH as usize)?,
            rank: alarm.rank,
            is_near: islands.addresses.iter().map(Option::is_some).collect(),
            relay: relay.transpose()?,
            engine,
            counts: HashMap::new(),
            begun: 0,
            sent_bytes: 0,
            unfinished: VecDeque::new(),
        };
        server.warm_up(workspace.start, bytes / 2)?;
        let (queue, orders) = (server.queue.address(), Arc::<Orders>::default());
        let (alarm, own_orders) = (Arc::clone(alarm), Arc::clone(&orders));
        let thread = thread::Builder::new().name("warpweld-proxy".into()).spawn(move || {
            if let Err(error) = server.serve(&own_orders, &alarm) {
                alarm.broken.get_or_init(|| error);
            }
            server
        });
        let thread =
            thread.map_err(|error| Error::argument("plans", format!("need a thread: {error}")))?;
        Ok(Self { queue, orders, thread: Some(thread) })
    }

    pub fn wake(&self) {
        self.orders.expect_work.store(true, Ordering::Relaxed);
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.orders.stop.store(true, Ordering::Release);
        self.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Server {
    /// The driver may make a copy with a kernel of its own, which it loads at its first use. This
    /// copies zeros over zeros, in each way that a request can.
    fn warm_up(&self, workspace: u64, half: u64) -> Result<()> {
        // SAFETY: the workspace has two such halves, and the queue has more than a word.
        unsafe {
            for bytes in WARM_UP_BYTES {
                self.engine.copy(workspace + half, workspace, bytes.min(half))?;
            }
            self.engine.copy(workspace, self.queue.address(), size_of::<u32>() as u64)?;
            self.engine.copy(self.queue.address(), workspace, RING)?;
        }
        self.engine.finish()
    }

    fn serve(&mut self, orders: &Orders, alarm: &Watched<Alarm>) -> Result<()> {
        self.engine.device.backend().ignore_captures()?;
        let mut idle_since = Instant::now();
        // After a failure the caller may free what is still queued.
        while !alarm.is_set() {
            // Read first, so that the turn below sees all that the last kernel has queued.
            let stops = orders.stop.load(Ordering::Acquire);
            if self.turn()? | orders.expect_work.swap(false, Ordering::Relaxed) {
                idle_since = Instant::now();
                continue;
            }
            let idle = idle_since.elapsed();
            let is_done = || {
                self.unfinished.is_empty()
                    && self.next().is_none()
                    && self.relay.as_ref().is_none_or(Relay::is_idle)
            };
            if stops && (is_done() || idle > alarm.timeout) {
                return Ok(());
            }
            if idle < SPIN {
                thread::yield_now();
            } else {
                thread::park_timeout((idle / SLEEP_DIVISOR).min(LONGEST_SLEEP));
            }
        }
        // The peers learn from this rank's last tag that it was out of step, or has given up.
        loop {
            let stops = orders.stop.load(Ordering::Acquire);
            self.send_tags()?;
            if stops || self.relay.is_none() {
                return Ok(());
            }
            thread::park_timeout(LONGEST_SLEEP);
        }
    }

    /// Sends the tags that kernels have left in the queue, and tells whether there were any.
    fn send_tags(&mut self) -> Result<bool> {
        let (Some(relay), mut has_sent) = (&mut self.relay, false) else { return Ok(false) };
        for word in &self.queue.words()[TAGS as usize / size_of::<u32>()..][..2] {
            // A swap is no atomic to the GPU, so it waits until there is a tag that it cannot overwrite.
            if word.load(Ordering::Relaxed) != 0 {
                relay.send_tag(self.rank, word.swap(0, Ordering::Relaxed))?;
                has_sent = true;
            }
        }
        Ok(has_sent)
    }

    /// Does all that can be done now, and tells whether there was any.
    fn turn(&mut self) -> Result<bool> {
        let has_sent = self.send_tags()?;
        let has_received = self.relay.as_mut().map_or(Ok(false), Relay::receive)?;
        let before = (self.begun, self.sent_bytes);
        while let Some(request) = self.next() {
            if !self.begin(request)? {
                break;
            }
            (self.begun, self.sent_bytes) = (self.begun.wrapping_add(1), 0);
        }
        let has_begun = before != (self.begun, self.sent_bytes);
        if has_begun {
            self.engine.finish()?;
        }
        let has_arrived = |&(rank, receipt): &(usize, u64)| {
            self.relay.as_ref().is_some_and(|relay| relay.has(rank, receipt))
        };
        while self
            .unfinished
            .pop_front_if(|awaited| awaited.as_ref().is_none_or(has_arrived))
            .is_some()
        {
            self.queue.words()[0]
                .store(self.begun.wrapping_sub(self.unfinished.len() as u32), Ordering::Release);
        }
        Ok(has_sent || has_received || has_begun)
    }

    fn next(&self) -> Option<Request> {
        let place =
            &self.queue.words()[RING_WORD + (self.begun % LENGTH) as usize * REQUEST_WORDS..];
        let is_there =
            place[REQUEST_WORDS - 1].load(Ordering::Acquire) == self.begun.wrapping_add(1);
        let words = || {
            std::array::from_fn::<_, REQUEST_WORDS, _>(|word| place[word].load(Ordering::Relaxed))
        };
        is_there.then(|| bytemuck::cast(words()))
    }

    /// Tells whether all of the request is on its way.
    fn begin(&mut self, Request { to, from, bytes, peer, .. }: Request) -> Result<bool> {
        let relay = self.relay.as_mut().filter(|_| !self.is_near[peer as usize]);
        let mut count = || {
            let count = self.counts.entry((peer, to)).or_default();
            *count = count.wrapping_add(1);
            *count
        };
        // SAFETY: the kernel names memory of its call, which does not end before its transfers have
        // taken effect. A place's count is not changed before its request has.
        unsafe {
            let receipt = match (relay, from) {
                (None, 0) => {
                    let word = COUNTS_WORD + (self.begun % LENGTH) as usize;
                    self.queue.words()[word].store(count(), Ordering::Release);
                    self.engine
                        .copy(to, self.queue.address() + 4 * word as u64, 4)
                        .map(|()| None)?
                }
                (None, _) => self.engine.copy(to, from, bytes).map(|()| None)?,
                (Some(relay), 0) => {
                    Some(relay.send(peer as usize, to, count().to_ne_bytes().into())?)
                }
                (Some(relay), _) => loop {
                    let done = self.sent_bytes;
                    let Some((piece, receipt)) =
                        relay.send_piece(peer as usize, to + done, from + done, bytes - done)?
                    else {
                        return Ok(false);
                    };
                    self.sent_bytes += piece;
                    if self.sent_bytes == bytes {
                        break Some(receipt);
                    }
                },
            };
            self.unfinished.push_back(receipt.map(|receipt| (peer as usize, receipt)));
        }
        Ok(true)
    }
}
