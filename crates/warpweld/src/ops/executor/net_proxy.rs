//! Carries port channels between ranks without peer access, over the bootstrap's [`Messenger`].
//!
//! A message is a payload, followed by the offset in the receiver's workspace where it belongs. The
//! receiver acknowledges it with an empty message once the payload is there.

use std::ops::Range;
use std::sync::atomic::Ordering;

use warpweld_kernels::collective::workspace::HEADER_BYTES;
use warpweld_kernels::collective::{Header, flag_offset};

use super::copy_stream::CopyStream;
use crate::backend::HostWords;
use crate::comm::bootstrap::Messenger;
use crate::error::{Error, Result};

const PIECE_BYTES: u64 = 1 << 20;
/// No more pieces are sent to a rank while this many messages to it are unacknowledged.
const WINDOW: u64 = 16;
/// Marks an offset that is in the group's header, and not in the executor's workspace.
const IN_HEADER: u64 = 1 << 63;

pub(super) struct NetProxy {
    copies: CopyStream,
    messenger: Box<dyn Messenger>,
    workspace: Range<u64>,
    header: Range<u64>,
    /// Pinned memory that each piece passes through.
    bounce: Box<dyn HostWords>,
    /// The number of messages sent to each rank.
    sent: Vec<u64>,
    /// The number of messages that each rank has acknowledged.
    acknowledged: Vec<u64>,
}

impl NetProxy {
    pub fn new(
        copies: &CopyStream,
        (messenger, Header(header)): (Box<dyn Messenger>, Header),
        workspace: Range<u64>,
        ranks: usize,
    ) -> Result<Self> {
        let bounce = copies.device.backend().host_words(PIECE_BYTES as usize / size_of::<u32>())?;
        let (sent, acknowledged) = (vec![0; ranks], vec![0; ranks]);
        let header = header.address()..header.address() + HEADER_BYTES;
        Ok(Self {
            copies: copies.clone(),
            messenger,
            workspace,
            header,
            bounce,
            sent,
            acknowledged,
        })
    }

    /// Returns whether `rank` has acknowledged the message with this sequence number.
    pub fn is_acknowledged(&self, rank: usize, sequence: u64) -> bool {
        self.acknowledged[rank] >= sequence
    }

    /// Returns whether every message has been acknowledged.
    pub fn is_idle(&self) -> bool {
        self.sent == self.acknowledged
    }

    /// Sends the tag of this `rank` to all others.
    pub fn send_tag(&mut self, rank: usize, tag: u32) -> Result<()> {
        let offset = IN_HEADER | flag_offset(tag, rank as u32);
        let mut peers = (0..self.sent.len()).filter(|&peer| peer != rank);
        peers.try_for_each(|peer| self.send(peer, offset, tag.to_ne_bytes().into()).map(drop))
    }

    /// Sends a message, and returns its sequence number.
    pub fn send(&mut self, rank: usize, offset: u64, mut message: Vec<u8>) -> Result<u64> {
        message.extend(offset.to_le_bytes());
        self.messenger.send(rank, message).map_err(Error::bootstrap)?;
        self.sent[rank] += 1;
        Ok(self.sent[rank])
    }

    /// Sends the first piece of some device memory, unless the window is full. Returns the piece's
    /// length and its sequence number.
    ///
    /// # Safety
    /// The `bytes` at `from` must be live device memory.
    pub unsafe fn send_piece(
        &mut self,
        rank: usize,
        offset: u64,
        from: u64,
        bytes: u64,
    ) -> Result<Option<(u64, u64)>> {
        if self.sent[rank] >= self.acknowledged[rank] + WINDOW {
            return Ok(None);
        }
        let bytes = bytes.min(PIECE_BYTES);
        // SAFETY: the caller keeps `from` live, and the piece fits in the bounce buffer.
        unsafe { self.copies.copy(self.bounce.address(), from, bytes) }?;
        self.copies.finish()?;
        let mut message = Vec::with_capacity(bytes as usize + size_of_val(&offset));
        let words = &self.bounce.words()[..bytes as usize / size_of::<u32>()];
        message.extend(words.iter().flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes()));
        Ok(Some((bytes, self.send(rank, offset, message)?)))
    }

    /// Handles every message that has arrived, and returns whether there were any.
    pub fn receive(&mut self) -> Result<bool> {
        let mut has_received = false;
        while let Some((rank, message)) = self.messenger.receive().map_err(Error::bootstrap)? {
            let garbled =
                || Error::bootstrap(format!("its messenger garbled a message from rank {rank}"));
            let acknowledged = self.acknowledged.get_mut(rank).ok_or_else(garbled)?;
            has_received = true;
            let Some((bytes, offset)) = message.split_last_chunk() else {
                *acknowledged += 1;
                continue;
            };
            let offset = u64::from_le_bytes(*offset);
            let region = if offset & IN_HEADER == 0 { &self.workspace } else { &self.header };
            let (to, len) = (region.start.saturating_add(offset & !IN_HEADER), bytes.len() as u64);
            let (words, rest) = bytes.as_chunks();
            if len > PIECE_BYTES || !rest.is_empty() || to.saturating_add(len) > region.end {
                return Err(garbled());
            }
            for (pinned, word) in self.bounce.words().iter().zip(words) {
                pinned.store(u32::from_ne_bytes(*word), Ordering::Relaxed);
            }
            // SAFETY: the range is in the workspace or the header, which outlive the proxy.
            unsafe { self.copies.copy(to, self.bounce.address(), len) }?;
            self.copies.finish()?;
            // A failed send is harmless: a rank that has given up and left needs no
            // acknowledgement, and a rank that misses one times out.
            self.messenger.send(rank, Vec::new()).ok();
        }
        Ok(has_received)
    }
}
