//! The handshake of a Lamport kernel. Its tags travel beside the data, and are polled in the same
//! loop, so they cost no round trip of their own.

use core::cell::Cell;

use warpweld_simt::global::DevPtr;
use warpweld_simt::warp::WARP_SIZE;
use warpweld_simt::{hint, thread};

use super::super::header::{Header, Tag};
use super::super::link::DeviceComm;
use super::super::outputs::NAN_LINE;
use crate::element::Element;
use crate::matrix::pack_from;

/// One thread's part in it. In every block, thread `r` watches the flag of rank `r`.
///
/// Its `unsafe` methods need what those of [`DeviceComm`] do.
pub(super) struct Handshake {
    /// Where this thread sends the tag, or null.
    peer: Header,
    count: u32,
    tag: Tag,
    /// What the watched flag last held. For a thread that watches none, it is the tag.
    seen: Cell<u32>,
    failed: Cell<bool>,
}

impl Handshake {
    /// Works out what it can while the kernel before still runs.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn new(link: &DeviceComm, world: u32) -> Self {
        let (me, mut peer) = (thread::thread_idx_x(), Header(DevPtr::NULL));
        if (thread::block_idx_x() == 0) & (me < world - 1) {
            // SAFETY: the step names a peer, and no kernel writes the table of peers.
            peer = unsafe { link.peer(me) };
        }
        Self { peer, count: 0, tag: Tag(0), seen: Cell::new(0), failed: Cell::new(false) }
    }

    /// Block 0 sends the tag, unless an earlier kernel of the same call has.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn begin(&mut self, link: &DeviceComm, world: u32, signature: u32, sends: bool) {
        let (me, peer) = (thread::thread_idx_x(), self.peer);
        // SAFETY: see the type. A step below `world - 1` names a peer.
        unsafe {
            let state = link.header().block_state(thread::block_idx_x());
            let count = state.count.wrapping_add(1);
            let (tag, step) = (Tag::new(count, signature), me + thread::block_dim_x());
            if sends & !peer.0.is_null() & !state.poisoned {
                peer.flag(tag, link.rank).store_relaxed_sys(tag.0);
                // A block has a warp or more, and so a thread for every two ranks.
                if world > WARP_SIZE && step < world - 1 {
                    link.peer(step).flag(tag, link.rank).store_relaxed_sys(tag.0);
                }
            }
            let watches = (me < world) & (me != link.rank);
            let seen = Cell::new(if watches { !tag.0 } else { tag.0 });
            *self = Self { peer, count, tag, seen, failed: Cell::new(state.poisoned) };
        }
    }

    /// Calls use the two slots in turn.
    #[cfg_attr(gpu, inline(always))]
    pub fn slot(&self, [even, odd]: [u64; 2]) -> u64 {
        if self.tag.0.is_multiple_of(2) { even } else { odd }
    }

    /// Whether this thread knows that the call has failed. It then sends nothing more.
    #[cfg_attr(gpu, inline(always))]
    pub fn has_failed(&self) -> bool {
        self.failed.get()
    }

    /// The whole grid calls this once, after a block barrier.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn count_it(&self, link: &DeviceComm) {
        // SAFETY: see the type. Past the barrier, this block has read its state.
        unsafe { link.header().advance_with_whole_grid(self.count) }
    }

    /// Waits for the tags of ranks that a narrow block has no thread for.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn await_unwatched(&self, link: &DeviceComm) {
        let sender = thread::thread_idx_x() + thread::block_dim_x();
        if (sender < link.world) & (sender != link.rank) {
            let other = Self { seen: Cell::new(!self.tag.0), failed: self.failed.clone(), ..*self };
            // SAFETY: see the type. A block has a warp or more, and so a thread for every two ranks.
            unsafe { other.await_tag(link, sender) };
            self.failed.set(other.has_failed());
        }
    }

    /// Starts a load of the watched flag, unless its tag has come.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn look(&self, link: &DeviceComm) {
        // SAFETY: see the type.
        unsafe { self.look_at(link, thread::thread_idx_x()) }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn look_at(&self, link: &DeviceComm, sender: u32) {
        if !self.tag.has_arrived(self.seen.get()) {
            // The flag's address would otherwise take two registers from the polls for data.
            let sender = hint::afresh(sender, self.seen.get() & 1);
            // SAFETY: see the type. Only a thread that watches a rank gets here.
            self.seen.set(unsafe { link.header().flag(self.tag, sender).load_relaxed_sys() });
        }
    }

    #[cfg_attr(gpu, inline(always))]
    fn objection(&self, sender: u32) -> Option<u32> {
        let (tag, seen) = (self.tag, self.seen.get());
        (tag.has_arrived(seen) & (seen != tag.0)).then(|| tag.status(seen, sender))
    }

    /// [`DeviceComm::wait`] for data, which also ends if the watched rank has made another call.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn wait<Seen>(
        &self,
        link: &DeviceComm,
        seen: &mut Seen,
        awaited: impl Fn(&Seen) -> Option<u32>,
        poll: impl Fn(&mut Seen),
    ) {
        // SAFETY: see the type.
        unsafe {
            let poll = |seen: &mut Seen| {
                poll(seen);
                self.look(link);
            };
            if !link.wait(seen, awaited, poll, || self.objection(thread::thread_idx_x())) {
                self.failed.set(true);
            }
        }
    }

    #[cfg_attr(gpu, inline(always))]
    unsafe fn await_tag(&self, link: &DeviceComm, sender: u32) {
        let awaited = |(): &()| (self.seen.get() != self.tag.0).then_some(sender);
        // SAFETY: see the type.
        let poll = |(): &mut ()| unsafe { self.look_at(link, sender) };
        // SAFETY: see the type.
        if !unsafe { link.wait(&mut (), awaited, poll, || self.objection(sender)) } {
            self.failed.set(true);
        }
    }

    /// Waits for the watched tag, and tells all threads whether any has failed. The whole block calls
    /// this, and it is a block barrier.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn confirm(&self, link: &DeviceComm) {
        // SAFETY: see the type. The caller brings the whole block.
        unsafe {
            self.await_tag(link, thread::thread_idx_x());
            self.failed.set(thread::sync_threads_or(self.has_failed()));
        }
    }

    /// The sum, or NaN if the call has failed. The epilogue takes that to every output.
    #[cfg_attr(gpu, inline(always))]
    pub fn or_nan<T: Element>(&self, sum: T::Pack) -> T::Pack {
        pack_from::<T>(|line| if self.has_failed() { NAN_LINE } else { sum[line as usize] })
    }
}
