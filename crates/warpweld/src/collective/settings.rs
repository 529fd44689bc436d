//! What a group is made for, and the workspace that follows from it.

use bytemuck::{Pod, Zeroable};
use warpweld_kernels::collective::workspace::{HEADER_BYTES, MAX_BLOCKS, area_bytes};
use warpweld_kernels::element::PACK;

use crate::device::backend::SHAREABLE_GRANULE;
use crate::element::ElementType;
use crate::group::check_world;
use crate::{Error, GroupOptions, Result};

/// Kernels number a message's packs in 32 bits, with room to spare.
const MAX_MESSAGE_BYTES: usize = 16 << 30;
/// By default the one-shot is used while a rank receives no more than about this from all ranks.
const ONE_SHOT_INBOX_BYTES: usize = 4 << 20;
/// The widest pack, which is that of `f32`.
const PACK_BYTES: usize = PACK * size_of::<f32>();

/// The part of [`GroupOptions`] that shapes the workspace and the calls.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(super) element: ElementType,
    max_message_bytes: usize,
    one_shot_limit: Option<usize>,
    pub(super) max_blocks: u32,
}

/// What all ranks' settings must share.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Summary {
    /// The bytes of each rank's workspace.
    pub workspace: u64,
    message: u64,
    one_shot: u64,
}

impl Summary {
    /// Each setting's name and value.
    pub fn described(&self) -> Vec<(&'static str, String)> {
        vec![
            ("the largest message", format!("{} bytes", self.message)),
            ("the one-shot limit", format!("{} bytes", self.one_shot)),
        ]
    }
}

impl GroupOptions {
    /// The largest message, in bytes, that the one-shot can take and [`Algorithm::Auto`] gives it.
    /// The default is 4 MiB divided by the number of ranks.
    ///
    /// [`Algorithm::Auto`]: crate::Algorithm::Auto
    #[must_use]
    pub fn one_shot_limit(mut self, bytes: usize) -> Self {
        self.collectives.one_shot_limit = Some(bytes);
        self
    }

    /// Caps the blocks of a kernel, all of which must be able to run at once. Set it if the process
    /// has only part of the GPU, or to leave more of it to other streams.
    #[must_use]
    pub fn max_blocks(mut self, blocks: u32) -> Self {
        self.collectives.max_blocks = blocks;
        self
    }

    /// The device memory that each of `ranks` ranks will allocate.
    pub fn workspace_bytes(&self, ranks: usize) -> Result<usize> {
        Ok(self.collectives.layout(ranks)?.bytes.next_multiple_of(SHAREABLE_GRANULE))
    }
}

impl Settings {
    pub fn new(element: ElementType, max_tokens: usize, hidden: usize) -> Self {
        let max_message_bytes = message_bytes(element, max_tokens, hidden);
        Self { element, max_message_bytes, one_shot_limit: None, max_blocks: MAX_BLOCKS }
    }

    /// Checks the settings.
    pub fn summary(&self, ranks: usize) -> Result<Summary> {
        let WorkspaceLayout { bytes, message, one_shot, .. } = self.layout(ranks)?;
        Ok(Summary { workspace: bytes as u64, message: message as u64, one_shot: one_shot as u64 })
    }

    pub(super) fn layout(&self, ranks: usize) -> Result<WorkspaceLayout> {
        check_world(ranks)?;
        let message = self.max_message_bytes;
        if message > MAX_MESSAGE_BYTES {
            let problem =
                format!("gives {message} bytes, but a message has at most {MAX_MESSAGE_BYTES}");
            return Err(Error::argument("max_tokens", problem));
        }
        if self.max_blocks == 0 {
            return Err(Error::argument("max_blocks", "must not be zero"));
        }
        let one_shot = self.one_shot_limit.unwrap_or(ONE_SHOT_INBOX_BYTES / ranks).min(message);
        let mut end = HEADER_BYTES;
        let mut area = |senders: usize, bytes_each: usize| {
            let cells = bytes_each.div_ceil(PACK_BYTES) as u64;
            let start = end;
            end += area_bytes(senders as u32, cells, PACK_BYTES as u64);
            start
        };
        let slots = [area(ranks, one_shot), area(ranks, one_shot)];
        // The largest shard has less than twice its share, or one pack more than it.
        let two_shot = [area(ranks, 2 * message / ranks + PACK_BYTES), area(1, message)];
        Ok(WorkspaceLayout { message, one_shot, slots, two_shot, bytes: end as usize })
    }
}

/// The bytes that a message takes in a workspace.
pub(crate) fn message_bytes(element: ElementType, tokens: usize, hidden: usize) -> usize {
    tokens.saturating_mul(hidden.div_ceil(PACK)).saturating_mul(PACK * element.bytes())
}

/// Where each algorithm's areas start, and what they hold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkspaceLayout {
    /// The bytes of the largest message.
    pub message: usize,
    /// The bytes of the one-shot's largest message.
    pub one_shot: usize,
    /// The one-shot's slots, which end where the two-shot's areas start.
    pub slots: [u64; 2],
    pub two_shot: [u64; 2],
    pub bytes: usize,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use warpweld_kernels::collective::Shards;
    use warpweld_kernels::row::Shape;

    use super::*;
    use crate::{bf16, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_workspace_is_within_its_stated_bound(
            tokens in prop_oneof![0..70usize, 0..20_000usize],
            packs in 0..9000usize,
            ranks in 1..=64usize,
            limit in 0..8usize << 20,
        ) {
            let options = GroupOptions::new::<bf16>(tokens, 8 * packs).one_shot_limit(limit);
            let bound = 3 * (tokens * packs * 16) + 2 * ranks * limit + (3 << 20);
            prop_assert!(options.workspace_bytes(ranks).unwrap() <= bound);
        }

        #[test]
        fn every_message_that_is_accepted_fits_its_areas(
            rows in 1..200u32,
            packs in 1..300u32,
            ranks in 1..=64u32,
            pack_bytes in prop_oneof![Just(16u64), Just(32)],
        ) {
            let cells = u64::from(rows * packs);
            let options = GroupOptions::new::<bf16>(1, (cells * pack_bytes / 2) as usize);
            let layout = options.one_shot_limit(usize::MAX).collectives.layout(ranks as usize).unwrap();
            let shape = Shape { rows, packs, ..bytemuck::Zeroable::zeroed() };
            let largest = Shards::new(&shape, ranks).largest().into();
            let [addends, sums] = layout.two_shot;
            prop_assert!(layout.slots[1] + area_bytes(ranks, cells, pack_bytes) <= addends);
            prop_assert!(addends + area_bytes(ranks, largest, pack_bytes) <= sums);
            prop_assert!(sums + area_bytes(1, cells, pack_bytes) <= layout.bytes as u64);
        }
    }
}
