//! Checks that every call leaves its signals, semaphores and barriers balanced.

use std::collections::BTreeMap;

use super::trace::{Event, Trace};
use crate::error::{ErrorKind, Result};
use crate::program::Action;

pub(super) fn validate(trace: &Trace) -> Result<()> {
    validate_counters(trace)?;
    validate_barriers(trace)
}

fn validate_counters(trace: &Trace) -> Result<()> {
    let takes = |event: &Event| matches!(event.action(), Action::Wait(_) | Action::Acquire(_));
    let uses = || {
        let counting = trace.events.iter().filter(|e| !matches!(e.action(), Action::Flush(_)));
        counting.flat_map(|event| event.action().ids().iter().map(move |&id| (event, id)))
    };
    let mut counts = vec![[0u32; 2]; trace.counter_count()];
    for (event, id) in uses() {
        if let Some(counter) = trace.counter(event, id) {
            counts[counter][usize::from(takes(event))] += 1;
        }
    }
    for (event, id) in uses().rev() {
        let place = || trace.describe_counter(event, id);
        let Some(counter) = trace.counter(event, id) else {
            let message = format_args!("signals {}, which has no other end", place());
            return Err(event.location.error(ErrorKind::Invalid, message));
        };
        let [added, taken] = counts[counter];
        if added != taken && takes(event) == (taken > added) {
            let message =
                format_args!("uses {}, where a call adds {added} and takes {taken}", place());
            return Err(event.location.error(ErrorKind::Invalid, message));
        }
    }
    Ok(())
}

fn validate_barriers(trace: &Trace) -> Result<()> {
    // For each barrier, this lists the blocks that reach it, with each block's first event there
    // and its number of arrivals.
    let mut visits = BTreeMap::<_, Vec<(&Event, u32)>>::new();
    for event in &trace.events {
        if let Action::Barrier(id) = *event.action() {
            let blocks = visits.entry((event.location.rank, id)).or_default();
            match blocks.last_mut() {
                Some((first, times)) if first.thread == event.thread => *times += 1,
                _ => blocks.push((event, 1)),
            }
        }
    }
    for ((rank, id), blocks) in visits {
        let (count, (first, times)) =
            (trace.program.ranks[rank as usize].barriers[id as usize], blocks[0]);
        if blocks.len() != count as usize {
            let message = format_args!("is for {count} blocks, but {} reach it", blocks.len());
            return Err(first.location.error(ErrorKind::Invalid, message));
        }
        if let Some((other, others)) = blocks.iter().find(|(_, others)| *others != times) {
            let message = format_args!("is reached {times} times, but {} {others}", other.location);
            return Err(first.location.error(ErrorKind::Invalid, message));
        }
    }
    Ok(())
}
