//! Finds accesses of two warps to a cell of shared memory that no barrier orders.

use std::ops::Range;

/// A block's warps each count their barriers from 1, so a time of 0 is before everything.
#[derive(Default)]
pub(crate) struct Hazards {
    warps: usize,
    /// For each warp, the latest time of each warp that it is ordered behind.
    clocks: Vec<Vec<u32>>,
    /// For each cell, who last wrote it, and when.
    writes: Vec<(usize, u32)>,
    /// For each cell and warp, when that last read it.
    reads: Vec<u32>,
}

impl Hazards {
    pub(crate) fn new(cells: usize, warps: usize) -> Self {
        let clock = |own| (0..warps).map(|warp| u32::from(warp == own)).collect();
        let clocks = (0..warps).map(clock).collect();
        Self { warps, clocks, writes: vec![(0, 0); cells], reads: vec![0; cells * warps] }
    }

    pub(crate) fn pass_barrier(&mut self, warps: Range<usize>) {
        let Some(clocks) = self.clocks.get_mut(warps.clone()) else { return };
        for other in 0..self.warps {
            let latest = clocks.iter().map(|clock| clock[other]).max().unwrap_or(0);
            for (clock, own) in clocks.iter_mut().zip(warps.clone()) {
                clock[other] = latest + u32::from(own == other);
            }
        }
    }

    #[inline]
    pub(crate) fn read(&mut self, cell: usize, warp: usize) -> Result<(), &'static str> {
        let (clock, (writer, time)) = (&self.clocks[warp], self.writes[cell]);
        self.reads[cell * self.warps + warp] = clock[warp];
        if time > clock[writer] {
            Err("written by another warp, with no barrier since")
        } else {
            Ok(())
        }
    }

    /// A write that is `awaited` is ordered before later accesses by some other means.
    #[inline]
    pub(crate) fn write(
        &mut self,
        cell: usize,
        warp: usize,
        awaited: bool,
    ) -> Result<(), &'static str> {
        self.read(cell, warp)?;
        let (clock, reads) =
            (&self.clocks[warp], &mut self.reads[cell * self.warps..][..self.warps]);
        if reads.iter().zip(clock).any(|(read, seen)| read > seen) {
            return Err("read by another warp, with no barrier since");
        }
        self.writes[cell] = (warp, if awaited { 0 } else { clock[warp] });
        Ok(())
    }
}
