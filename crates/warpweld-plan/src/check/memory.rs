//! Shadow memory: the symbolic value and the latest accesses of every segment. It detects the races
//! among those accesses.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;

use super::budget::Budget;
use super::clock::{ClockJoiner, Epoch, ThreadClock};
use super::trace::Trace;
use super::value::Value;
use crate::error::{Error, ErrorKind, Result};
use crate::program::BufferType;

/// An event's access to the segment at one offset in each of its ranges.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Access {
    pub event: u32,
    /// The logical thread of the block or of the port queue.
    pub thread: u32,
    pub offset: u32,
    /// If the event stores packets, the logical thread that stands for its loads. Seeing the
    /// packets proves that those loads are complete.
    pub lane: Option<u32>,
}

impl Access {
    fn is_done(&self, view: &ThreadClock) -> bool {
        view.knows(Epoch::through(self.thread, self.event))
    }

    fn has_loaded(&self, view: &ThreadClock) -> bool {
        self.is_done(view) || self.lane.is_some_and(|lane| view.knows(Epoch::through(lane, 0)))
    }
}

#[derive(Clone, Copy)]
struct Segment {
    value: Value,
    /// An index into [`ShadowMemory::accesses`]: the last store, or the first store if the segment holds
    /// packets.
    store: Option<u32>,
    /// An index into [`ShadowMemory::loads`]: the last load since that store.
    load: Option<u32>,
}

pub(super) struct ShadowMemory<'a> {
    trace: &'a Trace<'a>,
    segments: Vec<Segment>,
    /// Every access, with the clock that its packets publish if it stores any.
    accesses: Vec<(Access, Option<ThreadClock>)>,
    /// Linked lists of loads. An entry holds an access, and the segment's previous load.
    loads: Vec<(u32, Option<u32>)>,
    /// For each segment of packets, the stores after the first.
    repeats: BTreeMap<u32, Vec<Access>>,
    /// The segments of packets that have unordered stores. A reader cannot tell which store it has
    /// seen.
    pub unordered_packets: BTreeSet<u32>,
    /// The first load of an unwritten segment. It is reported only at the end, because a store that
    /// is met later would make it a race.
    first_uninitialized_load: Option<(u32, u32)>,
}

impl<'a> ShadowMemory<'a> {
    pub fn new(trace: &'a Trace<'a>, unordered_packets: BTreeSet<u32>) -> Self {
        let blank = Segment { value: Value::Unwritten, store: None, load: None };
        let mut segments = vec![blank; trace.segment_count()];
        for rank in 0..trace.program.ranks.len() as u32 {
            for chunk in 0..trace.program.chunks[BufferType::Input as usize] {
                let first = trace.segment(rank, BufferType::Input, chunk) as usize;
                let of_chunk = &mut segments[first..][..trace.segments_per_chunk as usize];
                of_chunk.fill(Segment { value: Value::input(rank, chunk), ..blank });
            }
        }
        Self {
            trace,
            segments,
            accesses: Vec::new(),
            loads: Vec::new(),
            repeats: BTreeMap::new(),
            unordered_packets,
            first_uninitialized_load: None,
        }
    }

    pub fn value(&self, segment: u32) -> Value {
        self.segments[segment as usize].value
    }

    /// Returns the event that gave a segment its value.
    pub fn writer(&self, segment: u32) -> Option<u32> {
        self.stored(segment).map(|(store, _)| store.event)
    }

    /// Returns whether some load of the segment must have seen the store by `event`.
    pub fn has_received(&self, segment: u32, event: u32) -> bool {
        self.writer(segment) == Some(event)
            && self.segments[segment as usize].load.is_some()
            && !self.unordered_packets.contains(&segment)
    }

    fn stored(&self, segment: u32) -> Option<&(Access, Option<ThreadClock>)> {
        self.segments[segment as usize].store.map(|store| &self.accesses[store as usize])
    }

    fn readers(&self, segment: u32) -> impl Iterator<Item = &Access> {
        let at = |load: Option<u32>| load.map(|load| self.loads[load as usize]);
        iter::successors(at(self.segments[segment as usize].load), move |&(_, earlier)| at(earlier))
            .map(|(access, _)| &self.accesses[access as usize].0)
    }

    /// Adds to `join` the clock that a reader acquires by seeing a segment's packets.
    pub fn receive(&self, segment: u32, join: &mut ClockJoiner) {
        if let Some((Access { lane: Some(lane), .. }, Some(view))) = self.stored(segment)
            && !self.unordered_packets.contains(&segment)
        {
            join.view(view);
            join.epoch(Epoch::through(*lane, 0));
        }
    }

    /// Starts the access to which the following loads and stores belong. Its packets publish
    /// `view`.
    pub fn begin(&mut self, access: Access, view: &ThreadClock) {
        self.accesses.push((access, access.lane.map(|_| view.clone())));
    }

    fn current(&self) -> (u32, Access) {
        let index = self.accesses.len() - 1;
        (index as u32, self.accesses[index].0)
    }

    /// Records a load that waits for the flags of its packets, and so cannot race.
    pub fn load_awaited(&mut self, segment: u32) -> Value {
        let (index, access) = self.current();
        let state = &mut self.segments[segment as usize];
        self.loads.push((index, state.load.replace(self.loads.len() as u32)));
        if state.store.is_none() && state.value == Value::Unwritten {
            self.first_uninitialized_load.get_or_insert((access.event, segment));
        }
        state.value
    }

    pub fn load(&mut self, segment: u32, view: &ThreadClock, budget: &mut Budget) -> Result<Value> {
        self.require_store_ordered(segment, view, "reads", budget)?;
        Ok(self.load_awaited(segment))
    }

    pub fn store(
        &mut self,
        segment: u32,
        value: Value,
        view: &ThreadClock,
        budget: &mut Budget,
    ) -> Result<()> {
        let (index, access) = self.current();
        let is_open = |load: &&Access| **load != access && !load.has_loaded(view);
        if let Some(load) = self.readers(segment).find(is_open) {
            return Err(self.race(segment, "writes", load, "reads"));
        }
        self.require_store_ordered(segment, view, "writes", budget)?;
        self.segments[segment as usize] = Segment { value, store: Some(index), load: None };
        Ok(())
    }

    /// Records a store of packets. A call may store the same packets again, but only with the same
    /// value.
    pub fn store_packets(
        &mut self,
        segment: u32,
        value: Value,
        view: &ThreadClock,
        budget: &mut Budget,
    ) -> Result<()> {
        let Some(first) = self.writer(segment) else {
            return self.store(segment, value, view, budget);
        };
        if value != self.value(segment) {
            let (place, first) = (self.trace.describe(segment), self.trace.event(first).location);
            let message = format_args!("and {first} give {place} two different values in one call");
            return Err(self
                .trace
                .event(self.current().1.event)
                .location
                .error(ErrorKind::Race, message));
        }
        if self.unknown_store(segment, view, budget)?.is_some() {
            self.unordered_packets.insert(segment);
        }
        let access = self.current().1;
        self.repeats.entry(segment).or_default().push(access);
        budget.hold(4, size_of::<Access>() as u64)
    }

    /// Returns the segment's store, unless `view` knows that it is complete. Knowing of a later
    /// load, or of a repeated store, proves that too.
    fn unknown_store(
        &self,
        segment: u32,
        view: &ThreadClock,
        budget: &mut Budget,
    ) -> Result<Option<&Access>> {
        let access = self.current().1;
        let store = self.stored(segment).map(|(store, _)| store);
        let is_known = |store: &Access| *store == access || store.is_done(view);
        if store.is_none_or(is_known) {
            return Ok(None);
        }
        let loads = self.readers(segment).map(|load| *load == access || load.has_loaded(view));
        for is_proof in self.repeats.get(&segment).into_iter().flatten().map(is_known).chain(loads)
        {
            if is_proof {
                return Ok(None);
            }
            budget.spend(8)?;
        }
        Ok(store)
    }

    fn require_store_ordered(
        &self,
        segment: u32,
        view: &ThreadClock,
        verb: &str,
        budget: &mut Budget,
    ) -> Result<()> {
        let store = self.unknown_store(segment, view, budget)?;
        store.map_or(Ok(()), |store| Err(self.race(segment, verb, store, "writes")))
    }

    fn race(&self, segment: u32, verb: &str, other: &Access, other_verb: &str) -> Error {
        let (event, place) = (self.current().1.event, self.trace.describe(segment));
        let location = self.trace.event(event).location;
        if other.event == event {
            return location
                .error(ErrorKind::Invalid, format_args!("has ranges that overlap in {place}"));
        }
        let other = self.trace.event(other.event).location;
        let message = format_args!(
            "{verb} {place}, which {other} {other_verb}: a race, as nothing orders them"
        );
        location.error(ErrorKind::Race, message)
    }

    pub fn require_no_uninitialized_load(&self) -> Result<()> {
        let Some((event, segment)) = self.first_uninitialized_load else { return Ok(()) };
        let message =
            format_args!("reads {} before anything writes it", self.trace.describe(segment));
        Err(self.trace.event(event).location.error(ErrorKind::WrongResult, message))
    }
}
