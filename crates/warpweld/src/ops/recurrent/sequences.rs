//! Checks the shapes of a batch's tables. Only the kernels can check their entries.

use warpweld_kernels::recurrent::sequences::Sequences;
use warpweld_simt::global::DevPtr;

use super::args::{Checkpoints, SequenceArgs, SequenceBounds};
use super::errors::error_records;
use super::tensors::{contiguous, kernel_count};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ops::operands::Operands;

impl SequenceArgs<'_> {
    /// The number of sequences.
    pub(crate) fn count(&self) -> usize {
        match &self.bounds {
            SequenceBounds::Equal(count) => *count,
            SequenceBounds::Offsets(offsets) => {
                offsets.shape().first().map_or(0, |len| len.saturating_sub(1))
            }
        }
    }

    /// The length that all sequences have, if the host knows it.
    pub(crate) fn common_length(&self, tokens: u32) -> Option<u32> {
        match self.bounds {
            SequenceBounds::Equal(count) => Some((tokens as usize / count.max(1)) as u32),
            SequenceBounds::Offsets(_) => None,
        }
    }

    /// Checks the tables for a batch of `tokens`, and returns them as a kernel takes them.
    pub(crate) fn check(
        &self,
        device: &Device,
        operands: &Operands<'_>,
        tokens: u32,
    ) -> Result<Sequences> {
        let count = self.count();
        let offsets = match &self.bounds {
            SequenceBounds::Offsets(offsets) => Some(offsets),
            SequenceBounds::Equal(_) if (tokens as usize).is_multiple_of(count) => None,
            SequenceBounds::Equal(_) => {
                let problem = format!("are {count} of equal length, but there are {tokens} tokens");
                return Err(Error::argument("sequences", problem));
            }
        };
        let narrow_count = kernel_count("sequences", "sequences", count)?;
        // The offsets give the count, so they are checked before the tables that must match it.
        let offsets = contiguous(operands, "offsets", offsets, DType::I32, [count + 1])?;
        let (entries, [checkpoint_lengths, checkpoint_slots]) = match &self.checkpoints {
            Some(checkpoints) => checkpoints.check(operands, count)?,
            None => (0, [DevPtr::NULL; 2]),
        };
        let (slots, write_slots) = (self.slots.as_ref(), self.write_slots.as_ref());
        Ok(Sequences {
            count: narrow_count,
            offsets,
            read_slots: contiguous(operands, "slots", slots, DType::I32, [count])?,
            write_slots: contiguous(
                operands,
                "write_slots",
                write_slots.or(slots),
                DType::I32,
                [count],
            )?,
            resumed: contiguous(operands, "resumed", self.resumed.as_ref(), DType::U8, [count])?,
            checkpoint_lengths,
            checkpoint_slots,
            errors: error_records(device)?,
            length: self.common_length(tokens).unwrap_or(0),
            tokens,
            checkpoints: entries,
        })
    }
}

impl Checkpoints<'_> {
    /// Returns the number of entries for each sequence, and the addresses of the two tables.
    fn check(&self, operands: &Operands<'_>, sequences: usize) -> Result<(u32, [DevPtr<u32>; 2])> {
        let [_, entries] = self.lengths.layout("checkpoint lengths", DType::I32)?.shape;
        kernel_count("checkpoints", "entries", entries.saturating_mul(sequences.max(1)))?;
        let table =
            |name, table| contiguous(operands, name, Some(table), DType::I32, [sequences, entries]);
        let lengths = table("checkpoint lengths", &self.lengths)?;
        Ok((entries as u32, [lengths, table("checkpoint slots", &self.slots)?]))
    }
}
