//! How a batch divides into sequences.

use std::marker::PhantomData;

use warpweld_kernels::recurrent::sequences::Sequences as Params;

use super::errors;
use super::tensors::{Tensors, count};
use crate::tensor::Layout;
use crate::{Device, Error, Result, View};

/// A batch's sequences, and the slots of their states. The same value serves the convolution, the scan
/// and the decode step.
///
/// Its tables are read on the device, so a captured call follows what they hold when it is replayed.
/// They are checked there too. A bad entry makes its sequence's outputs and states NaN, and every wait
/// reports [`Error::TableEntry`] until [`Device::clear_error`].
#[derive(Clone, Copy, Debug)]
pub struct Sequences<'a> {
    count: usize,
    offsets: Option<Layout<1>>,
    slots: Option<Layout<1>>,
    write_slots: Option<Layout<1>>,
    resumed: Option<Layout<1>>,
    checkpoints: Option<[Layout<2>; 2]>,
    borrow: PhantomData<&'a [i32]>,
}

impl<'a> Sequences<'a> {
    /// The tokens divide evenly among `count` sequences, one after the other.
    pub fn equal(count: usize) -> Self {
        let (offsets, slots, write_slots, resumed, checkpoints) = Default::default();
        Self { count, offsets, slots, write_slots, resumed, checkpoints, borrow: PhantomData }
    }

    /// Sequence `i` has the tokens `offsets[i]..offsets[i + 1]`, as with `cu_seqlens`. It may be empty.
    ///
    /// Tokens after the last offset are padding. Offsets that decrease or leave the batch are an error,
    /// which fails every sequence.
    pub fn packed(offsets: View<'a, i32, 1>) -> Self {
        Self { offsets: Some(offsets.layout), ..Self::equal(offsets.shape()[0].saturating_sub(1)) }
    }

    /// The slot that each sequence starts from and ends in. By default that is its own index.
    ///
    /// A negative slot marks padding: such a sequence is skipped, and its outputs are left as they
    /// were. A slot beyond the pool is an error, and so is one that a sequence writes while another
    /// reads or writes it.
    pub fn slots(self, slots: View<'a, i32, 1>) -> Self {
        Self { slots: Some(slots.layout), ..self }
    }

    /// Other slots to end in. A sequence is then padding only if both of its slots are negative.
    /// With one negative slot, it starts from zeros or stores no last state.
    pub fn write_slots(self, slots: View<'a, i32, 1>) -> Self {
        Self { write_slots: Some(slots.layout), ..self }
    }

    /// A flag for each sequence. One with 0 starts from zeros, whatever its slot holds.
    pub fn resumed(self, flags: View<'a, u8, 1>) -> Self {
        Self { resumed: Some(flags.layout), ..self }
    }

    /// Also saves the state of sequence `i` after `lengths[i, k]` of its tokens in `slots[i, k]`.
    ///
    /// Tokens count from the sequence's first in this call, and entries may come in any order. A
    /// negative length or slot pads the tables. A length past the sequence's end is an error, and so is
    /// a slot that is beyond the pool, or that the call uses for another state.
    pub fn checkpoints(self, lengths: View<'a, i32, 2>, slots: View<'a, i32, 2>) -> Self {
        Self { checkpoints: Some([lengths.layout, slots.layout]), ..self }
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    /// Whether slots default to the sequences' indices, for reading and for writing.
    pub(super) fn indexes(&self) -> [bool; 2] {
        [self.slots.is_none(), self.slots.or(self.write_slots).is_none()]
    }

    pub(super) fn has_checkpoints(&self) -> bool {
        self.checkpoints.is_some()
    }

    /// Their common length, if the host knows it.
    pub(super) fn length(&self, tokens: u32) -> Option<u32> {
        self.offsets.is_none().then(|| (tokens as usize / self.count.max(1)) as u32)
    }

    pub(super) fn check(&self, device: &Device, tensors: Tensors, tokens: u32) -> Result<Params> {
        let each = [self.count];
        if self.offsets.is_none() && !(tokens as usize).is_multiple_of(self.count) {
            let problem =
                format!("are {} of equal length, but there are {tokens} tokens", self.count);
            return Err(Error::argument("sequences", problem));
        }
        let entries = self.checkpoints.map_or(0, |[lengths, _]| lengths.shape[1]);
        count("checkpoints", "entries", entries.saturating_mul(self.count.max(1)))?;
        let table = |name, which: usize| {
            tensors.dense(name, self.checkpoints.map(|tables| tables[which]), [self.count, entries])
        };
        Ok(Params {
            count: count("sequences", "sequences", self.count)?,
            offsets: tensors.dense("offsets", self.offsets, [self.count + 1])?,
            read_slots: tensors.dense("slots", self.slots, each)?,
            write_slots: tensors.dense("write_slots", self.write_slots.or(self.slots), each)?,
            resumed: tensors.dense("resumed", self.resumed, each)?,
            checkpoint_lengths: table("checkpoint lengths", 0)?,
            checkpoint_slots: table("checkpoint slots", 1)?,
            errors: errors::records(device)?,
            length: self.length(tokens).unwrap_or(0),
            tokens,
            checkpoints: entries as u32,
        })
    }
}
