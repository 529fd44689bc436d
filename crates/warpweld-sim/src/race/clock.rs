//! Vector clocks. A clock is the set of accesses that happen before some point.
//!
//! An entry for every thread would be too slow. So a clock lists whole kernels where it can, then
//! whole blocks, and only then single threads.

use std::rc::Rc;
use std::sync::Arc;

use super::kernel::Kernel;
use super::progress::Progress;

#[derive(Clone, Default)]
pub(crate) struct Clock {
    /// For each stream, the last kernel that the clock contains whole, and the last such kernel
    /// that also has an alias fence on the path from it.
    finished: Vec<[u32; 2]>,
    /// The kernels that the clock contains in part, sorted by grid.
    unfinished: Vec<Arc<Progress>>,
}

impl Clock {
    pub(super) fn of(progress: Arc<Progress>) -> Self {
        Self { finished: Vec::new(), unfinished: vec![progress] }
    }

    #[inline]
    pub(super) fn finished(&self, stream: u32) -> u32 {
        self.finished_if(stream, false)
    }

    #[inline]
    pub(super) fn finished_if(&self, stream: u32, fenced: bool) -> u32 {
        self.finished.get(stream as usize).map_or(0, |last| last[usize::from(fenced)])
    }

    /// Whether the clock contains the whole of `kernel`.
    pub(crate) fn follows(&self, kernel: &Kernel) -> bool {
        kernel.grid <= self.finished(kernel.stream)
    }

    pub(super) fn finish(&mut self, stream: u32, grid: u32) {
        self.finished.resize(self.finished.len().max(stream as usize + 1), [0; 2]);
        self.finished[stream as usize][0] = grid;
    }

    #[inline]
    pub(super) fn progress(&self, grid: u32) -> Option<&Progress> {
        let index = self.unfinished.binary_search_by_key(&grid, |progress| progress.grid).ok()?;
        Some(&self.unfinished[index])
    }

    pub(super) fn fence_aliases(&mut self) {
        self.finished.iter_mut().for_each(|last| last[1] = last[0]);
        self.unfinished.iter_mut().for_each(Progress::fence_aliases);
    }

    /// Merges clocks. Merging many at once is cheaper than merging pairs: if one clock contains a
    /// whole kernel, the other clocks' progress in that kernel need not be merged.
    pub(super) fn union<'a>(clocks: impl IntoIterator<Item = &'a Self> + Clone) -> Self {
        let mut union = Self::default();
        for Self { finished, .. } in clocks.clone() {
            union.finished.resize(union.finished.len().max(finished.len()), [0; 2]);
            union
                .finished
                .iter_mut()
                .zip(finished)
                .for_each(|(all, one)| *all = [0, 1].map(|i| all[i].max(one[i])));
        }
        let progresses = clocks.into_iter().flat_map(|clock| &clock.unfinished);
        let mut progresses: Vec<_> = progresses
            .filter(|progress| progress.grid > union.finished_if(progress.stream, true))
            .collect();
        progresses.sort_by_key(|progress| (progress.grid, Arc::as_ptr(progress)));
        progresses.dedup_by_key(|progress| Arc::as_ptr(progress));
        let kernels = progresses.chunk_by(|first, second| first.grid == second.grid);
        union.unfinished = kernels.map(Progress::union).collect();
        union
    }
}

/// Adds `other` to a shared clock.
#[inline]
pub(super) fn join(clock: &mut Rc<Clock>, other: &Rc<Clock>) {
    if !Rc::ptr_eq(clock, other) {
        *clock = Rc::new(Clock::union([&**clock, other]));
    }
}
