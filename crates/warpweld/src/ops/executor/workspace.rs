//! Lays out an executor's workspace, as byte offsets that are the same on every rank.
//!
//! Each plan has its own counters, scratch and packets. Plans share only the staging buffers, which
//! no peer touches between calls.

use warpweld_kernels::plan::{CALLS_STRIDE, COUNTER_BYTES, HEADER_BYTES, MAILBOX_BYTES, Var};
use warpweld_plan::program::{Action, BufferType, Pipeline, Rank, Step};

use super::options::ExecutorOptions;
use super::plan::Plan;
use super::steps;
use crate::backend::SHAREABLE_GRANULE;
use crate::error::{Error, Result};

/// With this limit, the kernel can reach every counter by a 32-bit offset.
const MAX_PLANS: usize = 64;
const MAX_BYTES: u64 = 1 << Var::OFFSET_BITS;
const ALIGNMENT: u64 = 256;

#[derive(Clone)]
pub(super) struct WorkspaceLayout {
    pub plans: Vec<PlanLayout>,
    /// The offsets of the staging buffers for the input and for the output.
    pub staging: [u64; 2],
    pub bytes: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct PlanLayout {
    /// The offset of each block's count of calls.
    pub calls: u64,
    /// The offset of the channels' counters. The other kinds of counter follow.
    pub channels: u64,
    pub semaphores: u64,
    pub barriers: u64,
    /// One counter for each rank, for clearing packets. This rank's counts its own blocks, and the
    /// others count the signals of the ranks that have cleared theirs.
    pub clear_counters: u64,
    pub mailboxes: DoubleBuffer,
    pub scratch: DoubleBuffer,
    pub packets: DoubleBuffer,
}

/// A buffer that may have two copies, between which calls alternate. Their offsets do not depend on
/// the message size.
#[derive(Clone, Copy, Default)]
pub(super) struct DoubleBuffer {
    pub start: u64,
    /// The distance between the copies, or 0 if there is only one.
    pub stride: u64,
}

impl ExecutorOptions {
    /// Returns the size of the workspace that each rank will allocate for these plans. Multicast
    /// may round it up further.
    pub fn workspace_bytes(&self, plans: &[Plan]) -> Result<usize> {
        Ok((WorkspaceLayout::new(plans, self)?.bytes as usize).next_multiple_of(SHAREABLE_GRANULE))
    }
}

impl WorkspaceLayout {
    pub fn new(plans: &[Plan], options: &ExecutorOptions) -> Result<Self> {
        check_set(plans)?;
        let mut layout = Self { plans: Vec::new(), staging: [0; 2], bytes: HEADER_BYTES };
        let mut all: Vec<_> = plans.iter().map(|plan| layout.add_state(plan)).collect();
        let mut staged = [0; 2];
        for (plan, own) in plans.iter().zip(&mut all) {
            let program = plan.program();
            check_rounds(plan, options.max_message)?;
            let bytes = |buffer_type: BufferType, message: usize| {
                u64::from(program.chunks[buffer_type as usize]) * longest_chunk(plan, message)
            };
            own.scratch = layout.double_buffer(
                bytes(BufferType::Scratch, options.max_message),
                program.doubles_scratch,
            );
            own.packets =
                layout.double_buffer(2 * bytes(BufferType::Packets, options.max_message), true);
            for buffer_type in [BufferType::Input, BufferType::Output] {
                let (holder, _) = program.resolve_alias(0, buffer_type);
                let needed = bytes(holder, options.staging_limit.min(options.max_message));
                staged[holder as usize] = needed.max(staged[holder as usize]);
            }
        }
        (layout.plans, layout.staging) = (all, staged.map(|bytes| layout.take(bytes)));
        if layout.bytes >= MAX_BYTES {
            let problem =
                format!("is {}, which needs a workspace of a TiB or more", options.max_message);
            return Err(Error::argument("max_message_bytes", problem));
        }
        Ok(layout)
    }

    fn add_state(&mut self, plan: &Plan) -> PlanLayout {
        let ranks = &plan.program().ranks;
        let mut counters = |count: fn(&Rank) -> usize| {
            self.take(ranks.iter().map(count).max().unwrap_or(0) as u64 * COUNTER_BYTES)
        };
        PlanLayout {
            channels: counters(|rank| rank.channels.len()),
            semaphores: counters(|rank| rank.semaphores.len()),
            barriers: counters(|rank| rank.barriers.len()),
            clear_counters: self.take(ranks.len() as u64 * COUNTER_BYTES),
            calls: self.take(plan.blocks() as u64 * CALLS_STRIDE),
            mailboxes: self.double_buffer(2 * ranks.len() as u64 * MAILBOX_BYTES, true),
            ..PlanLayout::default()
        }
    }

    fn take(&mut self, bytes: u64) -> u64 {
        let start = self.bytes;
        self.bytes = (start + bytes).min(MAX_BYTES).next_multiple_of(ALIGNMENT);
        start
    }

    fn double_buffer(&mut self, bytes: u64, is_doubled: bool) -> DoubleBuffer {
        let start = self.take(bytes);
        DoubleBuffer { start, stride: if is_doubled { self.take(bytes) - start } else { 0 } }
    }
}

/// Returns the largest chunk size for messages of up to this size. It saturates beyond the largest
/// workspace.
fn longest_chunk(plan: &Plan, message: usize) -> u64 {
    plan.chunk_bytes((message as u64).min(*plan.message_sizes().end()).min(2 * MAX_BYTES))
}

fn check_rounds(plan: &Plan, message: usize) -> Result<()> {
    let is_too_long = |step: &Step| match step.action {
        Action::Pipeline(Pipeline { unit, chunks, .. }) => {
            u64::from(chunks) * longest_chunk(plan, message) / unit >= u32::MAX.into()
        }
        _ => false,
    };
    if steps::blocks(plan.program()).any(|(_, _, steps)| steps.iter().any(is_too_long)) {
        let problem = format!("is {message}, which takes 2^32 rounds of a pipeline in {plan:?}");
        return Err(Error::argument("max_message_bytes", problem));
    }
    Ok(())
}

fn check_set(plans: &[Plan]) -> Result<()> {
    let kind = |plan: &Plan| (plan.collective(), plan.ranks());
    let problem = if !(1..=MAX_PLANS).contains(&plans.len()) {
        format!("has {} plans, but an executor takes 1 to {MAX_PLANS}", plans.len())
    } else if let Some(other) = plans.iter().find(|plan| kind(plan) != kind(&plans[0])) {
        format!("has both {:?} and {other:?}; make an executor for each", plans[0])
    } else {
        return Ok(());
    };
    Err(Error::argument("plans", problem))
}
