//! Iterates over a plan's steps, and over the memory that they access.

use std::slice;

use warpweld_plan::program::{Action, BufferType, ChunkRef, Extent, Owner, Program, Step};

/// Iterates over a block's steps, with each pipeline followed by its body.
pub(super) fn flatten(steps: &[Step]) -> impl Iterator<Item = &Step> {
    steps.iter().flat_map(|step| {
        let inner = match &step.action {
            Action::Pipeline(pipeline) => &pipeline.steps[..],
            _ => &[],
        };
        std::iter::once(step).chain(inner)
    })
}

/// Iterates over every block, with its rank and its index.
pub(super) fn blocks(program: &Program) -> impl Iterator<Item = (u32, u32, &[Step])> {
    (0..).zip(&program.ranks).flat_map(|(rank, part)| {
        (0..).zip(&part.blocks).map(move |(block, steps)| (rank, block, &steps[..]))
    })
}

/// The start of a chunk range on one rank, with switch groups and in-place aliases resolved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ResolvedChunk {
    pub owner: u32,
    pub buffer_type: BufferType,
    pub chunk: u32,
}

impl ResolvedChunk {
    /// Returns whether the range is in a caller's buffer, and not in the workspace.
    pub fn is_callers(self) -> bool {
        matches!(self.buffer_type, BufferType::Input | BufferType::Output)
    }
}

/// Resolves chunk ranges in order. A switch group's range yields one for each member.
pub(super) fn resolve<'a>(
    program: &'a Program,
    ranges: &'a [ChunkRef],
) -> impl Iterator<Item = ResolvedChunk> {
    ranges.iter().flat_map(move |range| {
        let owners = match &range.owner {
            Owner::Rank(rank) => slice::from_ref(rank),
            Owner::Group(group) => &program.groups[*group as usize][..],
        };
        owners.iter().map(move |&owner| {
            let (buffer_type, first) = program.resolve_alias(owner, range.buffer_type);
            ResolvedChunk { owner, buffer_type, chunk: first + range.chunk }
        })
    })
}

/// Returns the ranges that a step reads and writes, and their extent. Returns `None` if the step
/// moves nothing at any size.
pub(super) fn ranges(action: &Action) -> Option<([&[ChunkRef]; 2], Extent)> {
    let (sides, extent) = match action {
        Action::Move(data) => ([&data.sources[..], &data.destinations], data.extent),
        Action::Send(copy) => ([&copy.from, &copy.to].map(slice::from_ref), copy.extent),
        _ => return None,
    };
    (extent.chunks > 0).then_some((sides, extent))
}

/// Returns whether a step does anything. Steps that do not are left out of the bytecode.
pub(super) fn has_effect(step: &Step) -> bool {
    match &step.action {
        Action::Move(_) | Action::Send(_) => ranges(&step.action).is_some(),
        action => *action != Action::Nop,
    }
}

pub(super) fn has_packets(action: &Action) -> bool {
    let sides = ranges(action).into_iter().flat_map(|(sides, _)| sides);
    sides.flatten().any(|range| range.buffer_type == BufferType::Packets)
}
