//! Explains a call that does not finish, by finding the chain of blocks that wait for one another.

use std::fmt::Write;

use super::trace::{Event, Trace};
use crate::error::{Error, ErrorKind, Result};
use crate::program::{Action, BufferType};

/// The search follows at most this many links of a chain, and the message shows only the first few.
const MAX_LINKS: usize = 64;
const SHOWN_LINKS: usize = 4;

/// The thing that a block is waiting for.
#[derive(Clone, Copy)]
pub(super) enum BlockedOn {
    /// One of the channels or semaphores that the block's event lists.
    Count(u32),
    Barrier(u32),
    /// A segment of packets.
    Packets(u32),
}

/// The event at which a block has stopped, and the reason. It is `None` if the block has finished.
type Stall = Option<(u32, BlockedOn)>;

pub(super) fn require_none(trace: &Trace, stalls: &[Stall], is_contended: bool) -> Result<()> {
    let mut chain = Vec::new();
    let mut next = stalls.iter().flatten().next();
    while let Some(&(index, blocked_on)) = next.filter(|_| chain.len() < MAX_LINKS) {
        if let Some(start) = chain.iter().position(|&(earlier, _)| earlier == index) {
            chain.drain(..start);
            break;
        }
        chain.push((index, blocked_on));
        let event = trace.event(index);
        next = find_unblocker(trace, stalls, event, blocked_on);
        if let (None, BlockedOn::Packets(segment)) = (next, blocked_on) {
            let message =
                format_args!("waits for {}, which nothing writes", trace.describe(segment));
            return Err(event.location.error(ErrorKind::Deadlock, message));
        }
    }
    if chain.is_empty() {
        return Ok(());
    }
    let mut message = String::from(if is_contended {
        "possible deadlock, as blocks compete for one count"
    } else {
        "deadlock"
    });
    for (&(index, blocked_on), lead) in chain.iter().zip([":", ";", ";", ";"]) {
        let event = trace.event(index);
        let what = match blocked_on {
            BlockedOn::Count(id) => trace.describe_counter(event, id),
            BlockedOn::Barrier(_) => "its barrier".into(),
            BlockedOn::Packets(segment) => trace.describe(segment),
        };
        _ = write!(message, "{lead} {} waits on {what}", event.location);
    }
    if chain.len() > SHOWN_LINKS {
        message += "; and so on";
    }
    Err(Error::new(ErrorKind::Deadlock, message))
}

/// Finds a stopped block that would unblock `waiter` if it could continue.
fn find_unblocker<'a>(
    trace: &Trace,
    stalls: &'a [Stall],
    waiter: &Event,
    blocked_on: BlockedOn,
) -> Option<&'a (u32, BlockedOn)> {
    let clears = |event: &Event| match (blocked_on, event.action()) {
        (BlockedOn::Count(id), Action::Signal(ids) | Action::Release(ids)) => {
            ids.iter().any(|&other| trace.counter(event, other) == trace.counter(waiter, id))
        }
        (BlockedOn::Barrier(id), Action::Barrier(other)) => {
            let stall = stalls[event.thread as usize];
            (id, waiter.location.rank) == (*other, event.location.rank)
                && !matches!(stall, Some((_, BlockedOn::Barrier(at))) if at == id)
        }
        (BlockedOn::Packets(segment), action) if !event.span.is_empty() => {
            let ranges =
                action.ranges().1.iter().filter(|range| range.buffer_type == BufferType::Packets);
            let mut firsts = ranges.flat_map(|range| trace.segments(range));
            firsts.any(|first| event.span.contains(&segment.wrapping_sub(first)))
        }
        _ => false,
    };
    let mut stopped = stalls.iter().zip(&trace.blocks).filter_map(|x| Some((x.0.as_ref()?, x.1)));
    let can_help = |(stall, events): &(&(u32, _), &std::ops::Range<u32>)| {
        (stall.0..events.end).any(|index| clears(trace.event(index)))
    };
    stopped.find(can_help).map(|(stall, _)| stall)
}
