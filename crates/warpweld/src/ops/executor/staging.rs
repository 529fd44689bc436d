//! Decides whether a plan runs directly on the caller's buffers or on the workspace's staging
//! buffers, and which copies that takes.

use std::ops::Range;

use warpweld_kernels::plan::{PlanCopyParams, Var};
use warpweld_plan::program::{BufferType, CHUNK_ALIGNMENT, Collective};
use warpweld_simt::global::DevPtr;

use super::setup::{CompiledPlan, Executor};
use crate::comm::Communicator;
use crate::error::{Error, Result};

/// The memory that a plan uses as its input or its output. The fields are the values of the
/// kernel's [`Var`]s.
#[derive(Clone, Copy, Default)]
pub(super) struct Binding {
    pub address: u64,
    pub multicast: Option<u64>,
    pub peer_mappings: u64,
    pub location: u64,
}

/// The buffers of one call, and the staging copies before and after the plan.
#[derive(Default)]
pub(super) struct Staging {
    /// The input and the output. An in-place plan has only the larger of the two.
    pub bindings: [Option<Binding>; 2],
    pub before: [Option<PlanCopyParams>; 2],
    pub after: Option<PlanCopyParams>,
    /// The memory in which the plan leaves its result.
    pub output: Range<u64>,
}

/// Everything that decides the [`Staging`] of one call.
pub(super) struct Binder<'a> {
    pub comm: &'a Communicator,
    pub executor: &'a Executor,
    pub compiled: &'a CompiledPlan,
    /// The caller's input and output.
    pub buffers: &'a [Range<u64>; 2],
    pub message: u64,
    pub chunk_bytes: u64,
}

impl Binder<'_> {
    pub fn bind(&self) -> Result<Staging> {
        let (plan, [input, output]) = (&self.compiled.plan, self.buffers);
        // Between hosts no addresses are exchanged, so this rank would not learn that a peer has
        // refused to stage this much. Every rank therefore applies the limit.
        if self.compiled.has_peer_accesses && self.comm.sharing().is_none() {
            self.may_stage(plan.message_side(), "a group with peer access")?;
        }
        let overlap = input.start < output.end && output.start < input.end;
        let [(source, from), (target, to)] =
            [BufferType::Input, BufferType::Output].map(|buffer_type| {
                let (holder, chunk) =
                    plan.program().resolve_alias(self.comm.rank() as u32, buffer_type);
                (holder as usize, u64::from(chunk) * self.chunk_bytes)
            });
        let mut bindings = [None; 2];
        if plan.is_in_place() {
            // An in-place plan may overwrite its input, which only an in-place call allows.
            let is_aliased = input.start.wrapping_sub(from) == output.start.wrapping_sub(to);
            let is_larger = input.end - input.start > output.end - output.start;
            let is_free = is_aliased || !overlap && !is_larger;
            bindings[source] = Some(self.bind_buffer(source, usize::from(!is_larger), is_free)?);
        } else {
            bindings =
                [Some(self.bind_buffer(0, 0, !overlap)?), Some(self.bind_buffer(1, 1, true)?)];
        }
        let address =
            |buffer_type: usize| bindings[buffer_type].map_or(0, |binding| binding.address);
        let (read_at, written_at) = (address(source) + from, address(target) + to);
        // Only a custom plan may leave part of its output unwritten.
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
        Ok(Staging { bindings, before, after, output })
    }

    /// Returns the size of one rank's part, without and with padding.
    fn part_bytes(&self) -> [u64; 2] {
        let (plan, input) = (&self.compiled.plan, &self.buffers[0]);
        let padded = u64::from(plan.program().chunks[0]) * self.chunk_bytes;
        [input.end - input.start, padded].map(|bytes| bytes / plan.parts()[0])
    }

    fn copy_in(&self, buffer: usize, to: u64) -> Option<PlanCopyParams> {
        let (from, [bytes, padded]) = (self.buffers[buffer].start, self.part_bytes());
        let (parts, from_stride, to_stride) = (self.compiled.plan.parts()[buffer], bytes, padded);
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

    /// Binds the plan's buffer `buffer_type` to the caller's `buffer` if that is suitable and may be used
    /// (`is_free`). Otherwise it binds it to a staging buffer.
    fn bind_buffer(&self, buffer_type: usize, buffer: usize, is_free: bool) -> Result<Binding> {
        let (bytes, [part, padded]) = (self.buffers[buffer].clone(), self.part_bytes());
        let (address, is_peer_accessed) =
            (bytes.start, self.compiled.is_peer_accessed[buffer_type]);
        // With NVLS, a rank reaches its own buffer through a multicast address too.
        let needs_symmetric = is_peer_accessed || self.executor.nvls.is_some();
        let region = || self.comm.region_of(bytes);
        let remedy = if part != padded {
            "an input whose size is a multiple of `Plan::input_multiple`"
        } else if !address.is_multiple_of(CHUNK_ALIGNMENT) {
            "buffers at multiples of 16 bytes"
        } else if !is_free {
            "a call that is in place if the plan is, and only then"
        } else if let Some((number, region)) = needs_symmetric.then(region).flatten() {
            let offset = address - region.bytes.start;
            return Ok(Binding {
                address,
                multicast: region.multicast.map(|view| view + offset),
                peer_mappings: region.table + (self.comm.size() * size_of::<u64>()) as u64,
                location: number << Var::OFFSET_BITS | offset,
            });
        } else if !is_peer_accessed {
            return Ok(Binding { address, ..Binding::default() });
        } else {
            "symmetric buffers"
        };
        self.may_stage(buffer, remedy)?;
        let (domains, offset) = (&self.executor.domains, self.executor.layout.staging[buffer_type]);
        let multicast = domains.multicast().map(|view| view + offset);
        Ok(Binding {
            address: domains.own() + offset,
            multicast,
            peer_mappings: domains.views(),
            location: offset,
        })
    }
}
