//! Decides whether a plan runs on the caller's buffers or on the workspace, and what is copied.

use std::ops::Range;

use warpweld_kernels::plan::{PlanCopyParams, Var};
use warpweld_plan::program::{Area, GRANULE};
use warpweld_simt::global::DevPtr;

use super::executor::Prepared;
use super::{Collective, Executor};
use crate::comm::Communicator;
use crate::{Error, Result};

/// Where the plan finds its input or its output. The fields are those of the kernel's slots.
#[derive(Clone, Copy, Default)]
pub(super) struct Home {
    pub address: u64,
    pub multicast: Option<u64>,
    pub views: u64,
    pub place: u64,
}

#[derive(Default)]
pub(super) struct Operands {
    /// A plan in place has only one.
    pub homes: [Option<Home>; 2],
    pub before: [Option<PlanCopyParams>; 2],
    pub after: Option<PlanCopyParams>,
    /// Where the plan leaves its result.
    pub output: Range<u64>,
}

pub(super) struct Placer<'a> {
    pub comm: &'a Communicator,
    pub executor: &'a Executor,
    pub prepared: &'a Prepared,
    /// The caller's input and output.
    pub buffers: [Range<u64>; 2],
    pub message: u64,
    pub chunk_bytes: u64,
}

impl Placer<'_> {
    pub fn place(&self) -> Result<Operands> {
        let (plan, [input, output]) = (&self.prepared.plan, &self.buffers);
        // No letter would tell this rank that a peer has refused to stage so much.
        if self.prepared.has_visits && self.comm.sharing().is_none() {
            self.may_stage(plan.message_side(), "a group that shares memory")?;
        }
        let overlap = input.start < output.end && output.start < input.end;
        let [(source, from), (target, to)] = [Area::Input, Area::Output].map(|area| {
            let (home, chunk) = plan.program().home(self.comm.rank() as u32, area);
            (home as usize, u64::from(chunk) * self.chunk_bytes)
        });
        let mut homes = [None; 2];
        if plan.is_in_place() {
            // Such a plan may overwrite its input, which only a call in place allows.
            let is_aliased = input.start.wrapping_sub(from) == output.start.wrapping_sub(to);
            let is_larger = input.end - input.start > output.end - output.start;
            let is_free = is_aliased || !overlap && !is_larger;
            homes[source] = Some(self.home(source, usize::from(!is_larger), is_free)?);
        } else {
            homes = [Some(self.home(0, 0, !overlap)?), Some(self.home(1, 1, true)?)];
        }
        let address = |area: usize| homes[area].map_or(0, |home| home.address);
        let (read_at, written_at) = (address(source) + from, address(target) + to);
        // Only a custom plan may leave some of its output as it was.
        let keeps_output = plan.collective() == Collective::Custom && !plan.is_in_place();
        let before =
            [self.copy_in(0, read_at), self.copy_in(1, written_at).filter(|_| keeps_output)];
        let after = self.copy_in(1, written_at).map(|copy| PlanCopyParams {
            from: copy.to,
            to: copy.from,
            from_stride: copy.to_stride,
            to_stride: copy.from_stride,
            ..copy
        });
        let output = written_at..written_at + plan.parts()[1] * self.part_bytes()[1];
        Ok(Operands { homes, before, after, output })
    }

    /// The bytes of a part, as the caller has it and as the plan does.
    fn part_bytes(&self) -> [u64; 2] {
        let (plan, input) = (&self.prepared.plan, &self.buffers[0]);
        let padded = u64::from(plan.program().chunks[0]) * self.chunk_bytes;
        [input.end - input.start, padded].map(|bytes| bytes / plan.parts()[0])
    }

    fn copy_in(&self, buffer: usize, to: u64) -> Option<PlanCopyParams> {
        let (from, [bytes, padded]) = (self.buffers[buffer].start, self.part_bytes());
        let (parts, from_stride, to_stride) = (self.prepared.plan.parts()[buffer], bytes, padded);
        let (parts, bytes) = if bytes == padded { (1, parts * bytes) } else { (parts, bytes) };
        (from != to).then_some(PlanCopyParams {
            from: DevPtr::new(from),
            to: DevPtr::new(to),
            from_stride,
            to_stride,
            bytes,
            parts,
        })
    }

    fn may_stage(&self, buffer: usize, remedy: &str) -> Result<()> {
        let (message, limit) = (self.message, self.executor.options.staging_limit);
        if message > limit as u64 {
            let problem = format!(
                "makes a message of {message} bytes that has to be staged, but the executor's \
                 `staging_limit` is {limit}; raise that, or use {remedy}"
            );
            return Err(Error::argument(["input", "output"][buffer], problem));
        }
        Ok(())
    }

    /// For an area: one of the caller's buffers if it `is_free` and will do, and else the workspace.
    fn home(&self, area: usize, buffer: usize, is_free: bool) -> Result<Home> {
        let (bytes, [part, padded]) = (self.buffers[buffer].clone(), self.part_bytes());
        let (address, is_visited) = (bytes.start, self.prepared.is_visited[area]);
        // A rank reaches its own buffer through the switch too.
        let is_shown = is_visited || self.executor.switch.is_some();
        let region = || self.comm.region_of(bytes);
        let remedy = if part != padded {
            "an input whose size is a multiple of `Plan::input_multiple`"
        } else if !address.is_multiple_of(GRANULE) {
            "buffers at multiples of 16 bytes"
        } else if !is_free {
            "a call that is in place if the plan is, and only then"
        } else if let Some((number, region)) = is_shown.then(region).flatten() {
            let offset = address - region.bytes.start;
            return Ok(Home {
                address,
                multicast: region.multicast.map(|view| view + offset),
                views: region.table + (self.comm.size() * size_of::<u64>()) as u64,
                place: number << Var::OFFSET_BITS | offset,
            });
        } else if !is_visited {
            return Ok(Home { address, ..Home::default() });
        } else {
            "symmetric buffers"
        };
        self.may_stage(buffer, remedy)?;
        let (islands, offset) = (&self.executor.islands, self.executor.layout.staging[area]);
        let multicast = islands.multicast().map(|view| view + offset);
        Ok(Home {
            address: islands.own() + offset,
            multicast,
            views: islands.views(),
            place: offset,
        })
    }
}
