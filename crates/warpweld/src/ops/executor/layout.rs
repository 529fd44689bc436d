//! An executor's workspace, as byte offsets that are the same on every rank.
//!
//! Plans share only the staging areas, which like a caller's buffers are a rank's own between calls.

use warpweld_kernels::plan::{CALLS_STRIDE, COUNTER_BYTES, HEADER_BYTES, MAILBOX_BYTES, Var};
use warpweld_plan::program::{Action, Area, Pipeline, Rank, Step};

use super::{ExecutorOptions, Plan, survey};
use crate::{Error, Result};

/// Few enough that the kernel reaches every counter by an offset of 32 bits.
const MAX_PLANS: usize = 64;
const MAX_BYTES: u64 = 1 << Var::OFFSET_BITS;
const ALIGNMENT: u64 = 256;

#[derive(Clone)]
pub(super) struct Layout {
    pub plans: Vec<PlanLayout>,
    /// For the input and for the output.
    pub staging: [u64; 2],
    pub bytes: u64,
}

#[derive(Clone, Copy, Default)]
pub(super) struct PlanLayout {
    pub calls: u64,
    /// Where each kind of counter starts.
    pub channels: u64,
    pub semaphores: u64,
    pub barriers: u64,
    /// A counter for each rank. This rank's counts its blocks, and the others those ranks' sweeps.
    pub sweeps: u64,
    pub letters: Halves,
    pub scratch: Halves,
    pub packets: Halves,
}

/// What calls may alternate between two copies of. They stay where they are at every size.
#[derive(Clone, Copy, Default)]
pub(super) struct Halves {
    pub start: u64,
    /// 0 if there is one copy.
    pub stride: u64,
}

impl Layout {
    pub fn new(plans: &[Plan], options: &ExecutorOptions) -> Result<Self> {
        check_set(plans)?;
        let mut layout = Self { plans: Vec::new(), staging: [0; 2], bytes: HEADER_BYTES };
        let mut all: Vec<_> = plans.iter().map(|plan| layout.add_state(plan)).collect();
        let mut staged = [0; 2];
        for (plan, own) in plans.iter().zip(&mut all) {
            let program = plan.program();
            check_rounds(plan, options.max_message)?;
            let bytes = |area: Area, message: usize| {
                u64::from(program.chunks[area as usize]) * longest_chunk(plan, message)
            };
            own.scratch =
                layout.halves(bytes(Area::Scratch, options.max_message), program.doubles_scratch);
            own.packets = layout.halves(2 * bytes(Area::Packets, options.max_message), true);
            for area in [Area::Input, Area::Output] {
                let (home, _) = program.home(0, area);
                let needed = bytes(home, options.staging_limit.min(options.max_message));
                staged[home as usize] = needed.max(staged[home as usize]);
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
            sweeps: self.take(ranks.len() as u64 * COUNTER_BYTES),
            calls: self.take(plan.blocks() as u64 * CALLS_STRIDE),
            letters: self.halves(2 * ranks.len() as u64 * MAILBOX_BYTES, true),
            ..PlanLayout::default()
        }
    }

    fn take(&mut self, bytes: u64) -> u64 {
        let start = self.bytes;
        self.bytes = (start + bytes).min(MAX_BYTES).next_multiple_of(ALIGNMENT);
        start
    }

    fn halves(&mut self, bytes: u64, is_doubled: bool) -> Halves {
        let start = self.take(bytes);
        Halves { start, stride: if is_doubled { self.take(bytes) - start } else { 0 } }
    }
}

/// For messages of up to this size, as far as any workspace could hold them.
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
    if survey::blocks(plan.program()).any(|(_, _, steps)| steps.iter().any(is_too_long)) {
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
