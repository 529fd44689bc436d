//! Iterates over a plan's steps, and over the memory that they access.

use std::slice;

use warpweld_plan::program::{Action, Area, Extent, Owner, Program, Run, Step};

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
    pub area: Area,
    pub chunk: u32,
}

impl ResolvedChunk {
    /// Returns whether the range is in a caller's buffer, and not in the workspace.
    pub fn is_callers(self) -> bool {
        matches!(self.area, Area::Input | Area::Output)
    }
}

/// Resolves chunk ranges in order. A switch group's range yields one for each member.
pub(super) fn resolve<'a>(
    program: &'a Program,
    runs: &'a [Run],
) -> impl Iterator<Item = ResolvedChunk> {
    runs.iter().flat_map(move |run| {
        let owners = match &run.owner {
            Owner::Rank(rank) => slice::from_ref(rank),
            Owner::Group(group) => &program.groups[*group as usize][..],
        };
        owners.iter().map(move |&owner| {
            let (area, first) = program.home(owner, run.area);
            ResolvedChunk { owner, area, chunk: first + run.chunk }
        })
    })
}

/// Returns the ranges that a step reads and writes, and their extent. Returns `None` if the step
/// moves nothing at any size.
pub(super) fn runs(action: &Action) -> Option<([&[Run]; 2], Extent)> {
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
        Action::Move(_) | Action::Send(_) => runs(&step.action).is_some(),
        action => *action != Action::Nothing,
    }
}

pub(super) fn has_packets(action: &Action) -> bool {
    let sides = runs(action).into_iter().flat_map(|(sides, _)| sides);
    sides.flatten().any(|run| run.area == Area::Packets)
}
