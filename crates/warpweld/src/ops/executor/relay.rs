//! Port channels between ranks that share no memory.
//!
//! A message is some bytes, and then the offset in the receiver's workspace where they belong. The
//! receiver answers with an empty message once they are there.

use std::ops::Range;
use std::sync::atomic::Ordering;

use warpweld_kernels::collective::workspace::HEADER_BYTES;
use warpweld_kernels::collective::{Header, flag_offset};

use super::proxy::Engine;
use crate::backend::HostWords;
use crate::{Error, Messenger, Result};

const PIECE_BYTES: u64 = 1 << 20;
/// With this many messages to a rank unanswered, no more pieces are sent to it.
const WINDOW: u64 = 16;
/// Marks an offset that is in the group's header, and not in the executor's workspace.
const IN_HEADER: u64 = 1 << 63;

pub(super) struct Relay {
    engine: Engine,
    messenger: Box<dyn Messenger>,
    workspace: Range<u64>,
    header: Range<u64>,
    /// Pinned memory that each piece passes through.
    bounce: Box<dyn HostWords>,
    /// By rank.
    sent: Vec<u64>,
    answered: Vec<u64>,
}

impl Relay {
    pub fn new(
        engine: &Engine,
        (messenger, Header(header)): (Box<dyn Messenger>, Header),
        workspace: Range<u64>,
        ranks: usize,
    ) -> Result<Self> {
        let bounce = engine.device.backend().host_words(PIECE_BYTES as usize / size_of::<u32>())?;
        let (sent, answered) = (vec![0; ranks], vec![0; ranks]);
        let header = header.address()..header.address() + HEADER_BYTES;
        Ok(Self { engine: engine.clone(), messenger, workspace, header, bounce, sent, answered })
    }

    /// Whether a message has taken effect.
    pub fn has(&self, rank: usize, receipt: u64) -> bool {
        self.answered[rank] >= receipt
    }

    /// Whether every message has taken effect.
    pub fn is_idle(&self) -> bool {
        self.sent == self.answered
    }

    /// Sends the tag of this `rank` to all others.
    pub fn send_tag(&mut self, rank: usize, tag: u32) -> Result<()> {
        let offset = IN_HEADER | flag_offset(tag, rank as u32);
        let mut peers = (0..self.sent.len()).filter(|&peer| peer != rank);
        peers.try_for_each(|peer| self.send(peer, offset, tag.to_ne_bytes().into()).map(drop))
    }

    /// Gives the message's receipt.
    pub fn send(&mut self, rank: usize, offset: u64, mut message: Vec<u8>) -> Result<u64> {
        message.extend(offset.to_le_bytes());
        self.messenger.send(rank, message).map_err(Error::bootstrap)?;
        self.sent[rank] += 1;
        Ok(self.sent[rank])
    }

    /// Sends the start of some device memory, if there is room. Gives its length and its receipt.
    ///
    /// # Safety
    /// The memory is live.
    pub unsafe fn send_piece(
        &mut self,
        rank: usize,
        offset: u64,
        from: u64,
        bytes: u64,
    ) -> Result<Option<(u64, u64)>> {
        if self.sent[rank] >= self.answered[rank] + WINDOW {
            return Ok(None);
        }
        let bytes = bytes.min(PIECE_BYTES);
        // SAFETY: the caller's duty, and the piece fits.
        unsafe { self.engine.copy(self.bounce.address(), from, bytes) }?;
        self.engine.finish()?;
        let mut message = Vec::with_capacity(bytes as usize + size_of_val(&offset));
        let words = &self.bounce.words()[..bytes as usize / size_of::<u32>()];
        message.extend(words.iter().flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes()));
        Ok(Some((bytes, self.send(rank, offset, message)?)))
    }

    /// Takes in all that has come, and tells whether there was any.
    pub fn receive(&mut self) -> Result<bool> {
        let mut has_received = false;
        while let Some((rank, message)) = self.messenger.receive().map_err(Error::bootstrap)? {
            let garbled =
                || Error::bootstrap(format!("its messenger garbled a message from rank {rank}"));
            let answered = self.answered.get_mut(rank).ok_or_else(garbled)?;
            has_received = true;
            let Some((bytes, offset)) = message.split_last_chunk() else {
                *answered += 1;
                continue;
            };
            let offset = u64::from_le_bytes(*offset);
            let area = if offset & IN_HEADER == 0 { &self.workspace } else { &self.header };
            let (to, len) = (area.start.saturating_add(offset & !IN_HEADER), bytes.len() as u64);
            let (words, rest) = bytes.as_chunks();
            if len > PIECE_BYTES || !rest.is_empty() || to.saturating_add(len) > area.end {
                return Err(garbled());
            }
            for (pinned, word) in self.bounce.words().iter().zip(words) {
                pinned.store(u32::from_ne_bytes(*word), Ordering::Relaxed);
            }
            // SAFETY: the range is in the workspace or the header, which outlive the proxy.
            unsafe { self.engine.copy(to, self.bounce.address(), len) }?;
            self.engine.finish()?;
            // A rank that has given up and left needs no answer, and one that misses it times out.
            self.messenger.send(rank, Vec::new()).ok();
        }
        Ok(has_received)
    }
}
