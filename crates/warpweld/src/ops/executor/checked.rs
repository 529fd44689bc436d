//! A plan that the checker has passed.

use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use warpweld_plan::Checked;
use warpweld_plan::limits::MAX_FILE_BYTES;
use warpweld_plan::program::{Area, GRANULE, Program};

use super::{Additions, Builder, Collective, Flaw, SizeLimit};
use crate::tensor::Layout;
use crate::{Error, Result};

/// What every block of every rank does in one collective. It finishes and has no race, on every
/// schedule and at every one of its [sizes](Self::message_sizes). It gives its collective's result,
/// unless that is [not known](Self::is_result_checked).
///
/// It needs no device. Clones are cheap, and plans with the same content are equal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Plan(Arc<Checked>);

impl From<warpweld_plan::Error> for Error {
    fn from(error: warpweld_plan::Error) -> Self {
        Self::Plan { kind: error.kind(), cause: error.to_string() }
    }
}

impl Plan {
    /// Checks a plan that was written in Rust, or a built-in one such as [`Builder::all_reduce`].
    pub fn new(builder: Builder) -> Result<Self> {
        Self::checking(builder.try_into()?)
    }

    /// Loads and checks a plan in either of MSCCL++'s formats.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        Self::checking(warpweld_plan::load(json)?)
    }

    /// The same, from a file.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut json) = (path.as_ref(), Vec::new());
        let read = |file: File| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut json);
        File::open(path).and_then(read).map_err(|error| Error::Plan {
            kind: Flaw::Unreadable,
            cause: format!("{} cannot be read: {error}", path.display()),
        })?;
        Self::from_json(&json)
    }

    pub(crate) fn checking(program: Program) -> Result<Self> {
        Ok(Self(Arc::new(warpweld_plan::check(program)?)))
    }

    /// Its label, which need not be unique.
    pub fn name(&self) -> &str {
        &self.program().name
    }

    /// What it computes.
    pub fn collective(&self) -> Collective {
        self.program().collective
    }

    /// Whether the checker compared the outputs with the collective's. It cannot for
    /// [`Collective::Custom`], which is also what a file with an unknown `collective` gets.
    pub fn is_result_checked(&self) -> bool {
        self.collective() != Collective::Custom
    }

    /// How many ranks it is for.
    pub fn ranks(&self) -> usize {
        self.program().ranks.len()
    }

    /// The most blocks on a rank.
    pub fn blocks(&self) -> usize {
        self.program().ranks.iter().map(|rank| rank.blocks.len()).max().unwrap_or(0)
    }

    /// Whether it works on one buffer. It can be called either way, at the price of a copy.
    pub fn is_in_place(&self) -> bool {
        self.program().in_place
    }

    /// The messages that it takes, in bytes. A message is the output of an all-gather, and else the
    /// input. These are the sizes that the plan gave, as far as they were proved.
    pub fn message_sizes(&self) -> RangeInclusive<u64> {
        self.program().sizes.clone()
    }

    /// Why it takes fewer sizes than it gave, if it does. Only a plan with a pipeline can.
    pub fn size_limit(&self) -> Option<&SizeLimit> {
        self.0.limit()
    }

    /// Inputs of a multiple of this many bytes need no padding.
    pub fn input_multiple(&self) -> usize {
        GRANULE as usize * self.program().chunks[Area::Input as usize] as usize
    }

    /// The elements of the output, for an input of `input_len`.
    pub fn output_len(&self, input_len: usize) -> Result<usize> {
        let [input, output] = self.parts().map(|parts| parts as usize);
        part_len("input", input_len, input)?
            .checked_mul(output)
            .ok_or_else(|| Error::too_long(input_len))
    }

    /// The handshakes and flushes that it lacked, and now has.
    pub fn additions(&self) -> Additions {
        self.0.added()
    }

    pub(crate) fn program(&self) -> &Program {
        self.0.program()
    }

    /// How many equal parts the input and the output have. Each part is padded by itself.
    pub(super) fn parts(&self) -> [u64; 2] {
        let (ranks, [input, output, ..]) = (self.ranks() as u64, self.program().chunks);
        match self.collective() {
            Collective::AllReduce | Collective::SendReceive | Collective::Broadcast => [1, 1],
            Collective::AllGather => [1, ranks],
            Collective::ReduceScatter => [ranks, 1],
            Collective::AllToAll => [ranks, ranks],
            _ => [input.into(), output.into()],
        }
    }

    /// The input and the output of a call in place.
    pub(super) fn split<T>(&self, buffer: Layout<1>, rank: usize) -> Result<[Layout<1>; 2]> {
        let (parts, [len]) = (self.parts().map(|parts| parts as usize), buffer.shape);
        let whole = parts[0].max(parts[1]);
        if self.collective() == Collective::Custom && parts[0] != parts[1] {
            return Err(Error::argument(
                "buffer",
                "cannot be both the input and the output of this plan",
            ));
        }
        let part = part_len("buffer", len, whole)?;
        let own = Layout {
            address: buffer.address.wrapping_add((rank * part * size_of::<T>()) as u64),
            shape: [part],
            ..buffer
        };
        Ok(parts.map(|parts| if parts == whole { buffer } else { own }))
    }

    /// 1 if a message is the output, and 0 if it is the input.
    pub(super) fn message_side(&self) -> usize {
        usize::from(self.collective() == Collective::AllGather)
    }

    /// The length of the chunks that hold a message.
    pub(super) fn chunk_bytes(&self, message: u64) -> u64 {
        let chunks = self.program().chunks[self.message_side()];
        message.div_ceil(chunks.into()).next_multiple_of(GRANULE)
    }
}

fn part_len(name: &'static str, len: usize, parts: usize) -> Result<usize> {
    let uneven =
        || Error::argument(name, format!("has {len} elements, which is not {parts} equal parts"));
    len.is_multiple_of(parts).then(|| len / parts).ok_or_else(uneven)
}

/// Stands for the content of some plans, among ranks.
pub(super) fn digest(plans: &[Plan]) -> u64 {
    warpweld_plan::digest(&plans.iter().map(Plan::program).collect::<Vec<_>>())
}

impl std::fmt::Debug for Plan {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "Plan({:?}: {} on {} ranks)",
            self.name(),
            self.collective(),
            self.ranks()
        )
    }
}
