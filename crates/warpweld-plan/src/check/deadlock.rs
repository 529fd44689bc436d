//! Explains a call that does not finish, by the chain of blocks that wait for one another.

use std::fmt::Write;

use super::trace::{Event, Trace};
use crate::error::{Error, ErrorKind, Result};
use crate::program::{Action, Area};

/// Links of a chain that are followed, and that are shown.
const MOST_LINKS: usize = 64;
const SHOWN_LINKS: usize = 4;

/// What a block waits for.
#[derive(Clone, Copy)]
pub(super) enum Obstacle {
    /// One of the channels or semaphores that its event lists.
    Count(u32),
    Barrier(u32),
    /// A cell.
    Packets(u32),
}

/// The event at which a block has stopped, and why, unless it has finished.
type Stop = Option<(u32, Obstacle)>;

pub(super) fn require_none(trace: &Trace, stops: &[Stop], is_contended: bool) -> Result<()> {
    let mut chain = Vec::new();
    let mut next = stops.iter().flatten().next();
    while let Some(&(index, obstacle)) = next.filter(|_| chain.len() < MOST_LINKS) {
        if let Some(start) = chain.iter().position(|&(earlier, _)| earlier == index) {
            chain.drain(..start);
            break;
        }
        chain.push((index, obstacle));
        let event = trace.event(index);
        next = helper(trace, stops, event, obstacle);
        if let (None, Obstacle::Packets(cell)) = (next, obstacle) {
            let message = format_args!("waits for {}, which nothing writes", trace.describe(cell));
            return Err(event.site.error(ErrorKind::Deadlock, message));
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
    for (&(index, obstacle), lead) in chain.iter().zip([":", ";", ";", ";"]) {
        let event = trace.event(index);
        let what = match obstacle {
            Obstacle::Count(id) => trace.describe_counter(event, id),
            Obstacle::Barrier(_) => "its barrier".into(),
            Obstacle::Packets(cell) => trace.describe(cell),
        };
        _ = write!(message, "{lead} {} waits on {what}", event.site);
    }
    if chain.len() > SHOWN_LINKS {
        message += "; and so on";
    }
    Err(Error::new(ErrorKind::Deadlock, message))
}

/// The stop of a block that would clear the obstacle, if it could go on.
fn helper<'a>(
    trace: &Trace,
    stops: &'a [Stop],
    waiter: &Event,
    obstacle: Obstacle,
) -> Option<&'a (u32, Obstacle)> {
    let clears = |event: &Event| match (obstacle, event.action()) {
        (Obstacle::Count(id), Action::Signal(ids) | Action::Release(ids)) => {
            ids.iter().any(|&other| trace.counter(event, other) == trace.counter(waiter, id))
        }
        (Obstacle::Barrier(id), Action::Barrier(other)) => {
            let stop = stops[event.thread as usize];
            (id, waiter.site.rank) == (*other, event.site.rank)
                && !matches!(stop, Some((_, Obstacle::Barrier(at))) if at == id)
        }
        (Obstacle::Packets(cell), action) if !event.span.is_empty() => {
            let runs = action.runs().1.iter().filter(|run| run.area == Area::Packets);
            let mut firsts = runs.flat_map(|run| trace.cells(run));
            firsts.any(|first| event.span.contains(&cell.wrapping_sub(first)))
        }
        _ => false,
    };
    let mut stopped = stops.iter().zip(&trace.blocks).filter_map(|x| Some((x.0.as_ref()?, x.1)));
    let can_help = |(stop, events): &(&(u32, _), &std::ops::Range<u32>)| {
        (stop.0..events.end).any(|index| clears(trace.event(index)))
    };
    stopped.find(can_help).map(|(stop, _)| stop)
}
