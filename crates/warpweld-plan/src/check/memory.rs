//! Every cell's value and latest accesses, and the races among them.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;

use super::budget::Budget;
use super::clock::{Join, Stamp, View};
use super::trace::Trace;
use super::value::Value;
use crate::error::{Error, ErrorKind, Result};
use crate::program::Area;

/// An event's passage over one cell of each of its runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Access {
    pub event: u32,
    /// The block, or the port queue.
    pub thread: u32,
    pub offset: u32,
    /// The thread that stands for its loads, if it stores packets: they prove that it has loaded.
    pub lane: Option<u32>,
}

impl Access {
    fn is_done(&self, view: &View) -> bool {
        view.knows(Stamp::through(self.thread, self.event))
    }

    fn has_loaded(&self, view: &View) -> bool {
        self.is_done(view) || self.lane.is_some_and(|lane| view.knows(Stamp::through(lane, 0)))
    }
}

#[derive(Clone, Copy)]
struct Cell {
    value: Value,
    /// In [`Memory::accesses`]: the last store, or for packets the first.
    store: Option<u32>,
    /// In [`Memory::loads`]: the last since that store.
    load: Option<u32>,
}

pub(super) struct Memory<'a> {
    trace: &'a Trace<'a>,
    cells: Vec<Cell>,
    /// Each with what its packets publish, if it stores any.
    accesses: Vec<(Access, Option<View>)>,
    /// An access, and the cell's load before it.
    loads: Vec<(u32, Option<u32>)>,
    /// For cells of packets, the stores after the first.
    repeats: BTreeMap<u32, Vec<Access>>,
    /// Cells of packets whose stores have no order. A reader cannot tell whose it has seen.
    pub contested: BTreeSet<u32>,
    /// Kept for the end, because a store that is met later makes it a race.
    first_blind_load: Option<(u32, u32)>,
}

impl<'a> Memory<'a> {
    pub fn new(trace: &'a Trace<'a>, contested: BTreeSet<u32>) -> Self {
        let blank = Cell { value: Value::Unwritten, store: None, load: None };
        let mut cells = vec![blank; trace.cell_count()];
        for rank in 0..trace.program.ranks.len() as u32 {
            for chunk in 0..trace.program.chunks[Area::Input as usize] {
                let first = trace.cell(rank, Area::Input, chunk) as usize;
                let pieces = &mut cells[first..][..trace.pieces as usize];
                pieces.fill(Cell { value: Value::input(rank, chunk), ..blank });
            }
        }
        Self {
            trace,
            cells,
            accesses: Vec::new(),
            loads: Vec::new(),
            repeats: BTreeMap::new(),
            contested,
            first_blind_load: None,
        }
    }

    pub fn value(&self, cell: u32) -> Value {
        self.cells[cell as usize].value
    }

    /// The event that gave a cell its value.
    pub fn writer(&self, cell: u32) -> Option<u32> {
        self.stored(cell).map(|(store, _)| store.event)
    }

    /// Whether some load of the cell must have seen `event`'s store.
    pub fn has_received(&self, cell: u32, event: u32) -> bool {
        self.writer(cell) == Some(event)
            && self.cells[cell as usize].load.is_some()
            && !self.contested.contains(&cell)
    }

    fn stored(&self, cell: u32) -> Option<&(Access, Option<View>)> {
        self.cells[cell as usize].store.map(|store| &self.accesses[store as usize])
    }

    fn readers(&self, cell: u32) -> impl Iterator<Item = &Access> {
        let at = |load: Option<u32>| load.map(|load| self.loads[load as usize]);
        iter::successors(at(self.cells[cell as usize].load), move |&(_, earlier)| at(earlier))
            .map(|(access, _)| &self.accesses[access as usize].0)
    }

    /// Adds to `join` what seeing a cell's packets proves.
    pub fn receive(&self, cell: u32, join: &mut Join) {
        if let Some((Access { lane: Some(lane), .. }, Some(view))) = self.stored(cell)
            && !self.contested.contains(&cell)
        {
            join.view(view);
            join.stamp(Stamp::through(*lane, 0));
        }
    }

    /// Starts the access that the following loads and stores belong to. They store knowing `view`.
    pub fn begin(&mut self, access: Access, view: &View) {
        self.accesses.push((access, access.lane.map(|_| view.clone())));
    }

    fn current(&self) -> (u32, Access) {
        let index = self.accesses.len() - 1;
        (index as u32, self.accesses[index].0)
    }

    /// A load that waits for the flags of packets, and so cannot race.
    pub fn load_awaited(&mut self, cell: u32) -> Value {
        let (index, access) = self.current();
        let state = &mut self.cells[cell as usize];
        self.loads.push((index, state.load.replace(self.loads.len() as u32)));
        if state.store.is_none() && state.value == Value::Unwritten {
            self.first_blind_load.get_or_insert((access.event, cell));
        }
        state.value
    }

    pub fn load(&mut self, cell: u32, view: &View, budget: &mut Budget) -> Result<Value> {
        self.follow_store(cell, view, "reads", budget)?;
        Ok(self.load_awaited(cell))
    }

    pub fn store(
        &mut self,
        cell: u32,
        value: Value,
        view: &View,
        budget: &mut Budget,
    ) -> Result<()> {
        let (index, access) = self.current();
        let is_open = |load: &&Access| **load != access && !load.has_loaded(view);
        if let Some(load) = self.readers(cell).find(is_open) {
            return Err(self.race(cell, "writes", load, "reads"));
        }
        self.follow_store(cell, view, "writes", budget)?;
        self.cells[cell as usize] = Cell { value, store: Some(index), load: None };
        Ok(())
    }

    /// Packets may be stored again, with the same value.
    pub fn store_packets(
        &mut self,
        cell: u32,
        value: Value,
        view: &View,
        budget: &mut Budget,
    ) -> Result<()> {
        let Some(first) = self.writer(cell) else { return self.store(cell, value, view, budget) };
        if value != self.value(cell) {
            let (place, first) = (self.trace.describe(cell), self.trace.event(first).site);
            let message = format_args!("and {first} give {place} two different values in one call");
            return Err(self
                .trace
                .event(self.current().1.event)
                .site
                .error(ErrorKind::Race, message));
        }
        if self.unknown_store(cell, view, budget)?.is_some() {
            self.contested.insert(cell);
        }
        let access = self.current().1;
        self.repeats.entry(cell).or_default().push(access);
        budget.hold(4, size_of::<Access>() as u64)
    }

    /// The cell's store, unless it is known to be done, as it is once any load or repeat of it is.
    fn unknown_store(
        &self,
        cell: u32,
        view: &View,
        budget: &mut Budget,
    ) -> Result<Option<&Access>> {
        let access = self.current().1;
        let store = self.stored(cell).map(|(store, _)| store);
        let is_known = |store: &Access| *store == access || store.is_done(view);
        if store.is_none_or(is_known) {
            return Ok(None);
        }
        let loads = self.readers(cell).map(|load| *load == access || load.has_loaded(view));
        for is_proof in self.repeats.get(&cell).into_iter().flatten().map(is_known).chain(loads) {
            if is_proof {
                return Ok(None);
            }
            budget.spend(8)?;
        }
        Ok(store)
    }

    fn follow_store(&self, cell: u32, view: &View, verb: &str, budget: &mut Budget) -> Result<()> {
        let store = self.unknown_store(cell, view, budget)?;
        store.map_or(Ok(()), |store| Err(self.race(cell, verb, store, "writes")))
    }

    fn race(&self, cell: u32, verb: &str, other: &Access, other_verb: &str) -> Error {
        let (event, place) = (self.current().1.event, self.trace.describe(cell));
        let site = self.trace.event(event).site;
        if other.event == event {
            return site
                .error(ErrorKind::Invalid, format_args!("has runs that overlap in {place}"));
        }
        let other = self.trace.event(other.event).site;
        let message = format_args!(
            "{verb} {place}, which {other} {other_verb}: a race, as nothing orders them"
        );
        site.error(ErrorKind::Race, message)
    }

    pub fn require_no_blind_load(&self) -> Result<()> {
        let Some((event, cell)) = self.first_blind_load else { return Ok(()) };
        let message = format_args!("reads {} before anything writes it", self.trace.describe(cell));
        Err(self.trace.event(event).site.error(ErrorKind::WrongResult, message))
    }
}
