//! Who reaches into whose memory in a plan.

use std::collections::BTreeSet;
use std::slice;

use warpweld_plan::program::{Action, Area, Extent, Owner, Program, Run, Step};

/// Every step of a block, a pipeline's after the pipeline itself.
pub(super) fn flat(steps: &[Step]) -> impl Iterator<Item = &Step> {
    steps.iter().flat_map(|step| {
        let inner = match &step.action {
            Action::Pipeline(pipeline) => &pipeline.steps[..],
            _ => &[],
        };
        std::iter::once(step).chain(inner)
    })
}

/// Every block, with its rank and its number.
pub(super) fn blocks(program: &Program) -> impl Iterator<Item = (u32, u32, &[Step])> {
    (0..).zip(&program.ranks).flat_map(|(rank, part)| {
        (0..).zip(&part.blocks).map(move |(block, steps)| (rank, block, &steps[..]))
    })
}

/// A run in one rank's memory, in the area where it really lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Place {
    pub owner: u32,
    pub area: Area,
    pub chunk: u32,
}

impl Place {
    pub fn is_callers(self) -> bool {
        matches!(self.area, Area::Input | Area::Output)
    }
}

/// What some runs stand for, in order.
pub(super) fn places<'a>(program: &'a Program, runs: &'a [Run]) -> impl Iterator<Item = Place> {
    runs.iter().flat_map(move |run| {
        let owners = match &run.owner {
            Owner::Rank(rank) => slice::from_ref(rank),
            Owner::Group(group) => &program.groups[*group as usize][..],
        };
        owners.iter().map(move |&owner| {
            let (area, first) = program.home(owner, run.area);
            Place { owner, area, chunk: first + run.chunk }
        })
    })
}

/// What a step loads, what it stores, and how much, unless that is nothing at every size.
pub(super) fn runs(action: &Action) -> Option<([&[Run]; 2], Extent)> {
    let (sides, extent) = match action {
        Action::Move(data) => ([&data.sources[..], &data.destinations], data.extent),
        Action::Send(copy) => ([&copy.from, &copy.to].map(slice::from_ref), copy.extent),
        _ => return None,
    };
    (extent.chunks > 0).then_some((sides, extent))
}

/// Other steps are not compiled.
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

/// Each pair is a rank, and another whose memory it uses.
#[derive(Default)]
pub(super) struct Survey {
    /// With its blocks' own loads and stores.
    pub mapped: BTreeSet<(u32, u32)>,
    /// By storing packets.
    pub sends_packets: BTreeSet<(u32, u32)>,
    /// For the input and for the output.
    pub visits: [BTreeSet<(u32, u32)>; 2],
    pub has_ports: bool,
    /// Whether blocks wait for anything but packets.
    pub has_counters: bool,
    /// Whether any plain data crosses between ranks.
    pub shares_plain_data: bool,
}

impl Survey {
    pub fn new(program: &Program) -> Self {
        let mut survey = Self::default();
        for (rank, _, steps) in blocks(program) {
            flat(steps).for_each(|step| survey.add(program, rank, &step.action));
        }
        survey
    }

    fn add(&mut self, program: &Program, rank: u32, action: &Action) {
        let is_send = matches!(action, Action::Send(_));
        self.has_ports |= is_send;
        self.has_counters |=
            matches!(action, Action::Wait(_) | Action::Acquire(_) | Action::Barrier(_));
        if let Action::Signal(ids) = action {
            for &id in ids {
                let channel = program.ranks[rank as usize].channels[id as usize];
                self.has_ports |= channel.is_port;
            }
        }
        let Some((sides, _)) = runs(action) else { return };
        let all = sides.into_iter().flat_map(|runs| places(program, runs));
        for place in all.filter(|place| place.owner != rank) {
            let pair = (rank, place.owner);
            if !is_send {
                self.mapped.insert(pair);
            }
            self.shares_plain_data |= place.area != Area::Packets;
            match place.area {
                Area::Packets => _ = self.sends_packets.insert(pair),
                Area::Scratch => {}
                area => _ = self.visits[area as usize].insert(pair),
            }
        }
    }

    /// Whether peers use a rank's input, and its output.
    pub fn is_visited(&self, rank: u32) -> [bool; 2] {
        self.visits.each_ref().map(|pairs| pairs.iter().any(|&(_, owner)| owner == rank))
    }
}
