//! A plan under construction, and its conversion to a [`Program`].

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use super::chunks::narrow;
use crate::error::{Error, ErrorKind};
use crate::limits::{MAX_RANKS, MAX_THREADS};
use crate::program::{Action, ChunkRef, Collective, Move, Owner, Program, Rank, Reduction, Step};

/// Builds a plan in Rust. No method fails: the first mistake is recorded, and reported when the
/// plan is checked.
///
/// Scratch and packet buffers are as large as the ops need, and calls alternate between two copies
/// of each. You may leave out handshakes and flushes that only separate one call from the next,
/// because the checker adds them.
///
/// ```
/// # use warpweld_plan::{Builder, Chunks, Collective};
/// let mut plan = Builder::new("swap", Collective::SendReceive, 2, 1);
/// for (rank, peer) in [(0, 1), (1, 0)] {
///     plan.block(rank, 0)
///         .copy(Chunks::input(0..1), [Chunks::packets(0..1).on(peer)])
///         .copy(Chunks::packets(0..1), [Chunks::output(0..1)]);
/// }
/// # assert!(warpweld_plan::check(plan.try_into()?)?.added().is_empty());
/// # Ok::<(), warpweld_plan::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    pub(super) program: Program,
    pub(super) hosts: Vec<usize>,
    reduction: Reduction,
    /// The index of each channel, by rank, block and peer.
    pub(super) channels: BTreeMap<[u32; 3], u32>,
    pub(super) steps: usize,
    pub(super) mistake: Option<Error>,
}

impl Builder {
    /// Starts an empty plan for `ranks` ranks that can access each other's memory. The input is cut
    /// into `input_chunks` chunks.
    ///
    /// The collective determines the output's length. The output of [`Collective::Custom`] is as
    /// long as the input, or longer if the ops refer to more chunks.
    pub fn new(name: &str, collective: Collective, ranks: usize, input_chunks: usize) -> Self {
        let hosts = vec![0; ranks.min(MAX_RANKS as usize + 1)];
        Self::across_hosts(name, collective, &hosts, input_chunks)
    }

    /// Like [`new`](Self::new), but rank `r` is on host `hosts[r]`. Ranks on different hosts are
    /// connected by port channels.
    pub fn across_hosts(
        name: &str,
        collective: Collective,
        hosts: &[usize],
        input_chunks: usize,
    ) -> Self {
        let (ranks, input_chunks) = (hosts.len().min(MAX_RANKS as usize), narrow(input_chunks));
        let output_chunks = collective.output_chunks(input_chunks, ranks as u32).unwrap_or(0);
        let mut builder = Self {
            program: Program {
                name: name.into(),
                collective,
                in_place: false,
                sizes: 0..=u64::MAX,
                threads: MAX_THREADS,
                chunks: [input_chunks, output_chunks, 0, 0],
                doubles_scratch: false,
                groups: Vec::new(),
                ranks: vec![Rank::default(); ranks],
            },
            hosts: hosts[..ranks].into(),
            reduction: Reduction::Sum,
            channels: BTreeMap::new(),
            steps: 0,
            mistake: None,
        };
        if hosts.len() > ranks {
            builder
                .refuse(ErrorKind::TooLarge, format_args!("ranks are over the limit of {ranks}"));
        }
        builder
    }

    /// Sets whether the input and the output alias, as in NCCL's in-place collectives. By default
    /// they do not.
    pub fn in_place(mut self, in_place: bool) -> Self {
        self.program.in_place = in_place;
        self
    }

    /// Sets the operator of all the plan's reductions. The default is the sum.
    pub fn reduction(mut self, reduction: Reduction) -> Self {
        self.reduction = reduction;
        self
    }

    /// Sets the message sizes that the plan is meant for, in bytes. The default is every size.
    pub fn message_sizes(mut self, bytes: RangeInclusive<u64>) -> Self {
        self.program.sizes = bytes;
        self
    }

    pub(super) fn refuse(&mut self, kind: ErrorKind, message: impl Display) {
        self.mistake.get_or_insert_with(|| Error::new(kind, message));
    }
}

/// Finishes the plan. The program has not been checked yet.
impl TryFrom<Builder> for Program {
    type Error = Error;

    fn try_from(builder: Builder) -> Result<Self, Error> {
        let Builder { mut program, reduction, mistake, .. } = builder;
        mistake.map_or(Ok(()), Err)?;
        let mut ranks = std::mem::take(&mut program.ranks);
        for Rank { barriers, blocks, .. } in &mut ranks {
            barriers.fill(blocks.len() as u32);
            for steps in blocks {
                steps.retain_mut(|Step { action, .. }| {
                    let Action::Move(data) = action else { return true };
                    data.reduction = reduction;
                    remove_self_copies(&program, data)
                });
            }
        }
        Ok(Self { ranks, ..program })
    }
}

/// Removes the destinations of a copy that alias its source in an in-place plan. Returns whether
/// the move is still needed.
fn remove_self_copies(program: &Program, data: &mut Move) -> bool {
    let place = |range: &ChunkRef| {
        let (Owner::Rank(rank) | Owner::Group(rank)) = range.owner;
        let (buffer_type, first) = program.resolve_alias(rank, range.buffer_type);
        (range.owner, buffer_type, first.saturating_add(range.chunk))
    };
    let (&[source], false) = (&data.sources[..], data.destinations.is_empty()) else { return true };
    data.destinations
        .retain(|range| range.buffer_type == source.buffer_type || place(range) != place(&source));
    !data.destinations.is_empty()
}
