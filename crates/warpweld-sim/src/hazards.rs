//! Finds accesses of two warps to a cell of shared memory that no barrier orders.

/// The warps that have used a cell since a barrier, a bit for each.
#[derive(Clone, Copy, Default)]
struct Uses {
    barriers: u32,
    readers: u32,
    writers: u32,
}

#[derive(Default)]
pub(crate) struct Hazards {
    barriers: u32,
    cells: Vec<Uses>,
}

impl Hazards {
    pub(crate) fn new(cells: usize) -> Self {
        Self { barriers: 0, cells: vec![Uses::default(); cells] }
    }

    pub(crate) fn pass_barrier(&mut self) {
        self.barriers += 1;
    }

    #[inline]
    pub(crate) fn read(&mut self, cell: usize, warp: usize) -> Result<(), &'static str> {
        let uses = &mut self.cells[cell];
        if uses.barriers != self.barriers {
            *uses = Uses { barriers: self.barriers, ..Uses::default() };
        }
        uses.readers |= 1 << warp;
        if uses.writers & !(1 << warp) != 0 {
            return Err("written by another warp, with no barrier since");
        }
        Ok(())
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
        let uses = &mut self.cells[cell];
        if uses.readers != 1 << warp {
            return Err("read by another warp, with no barrier since");
        }
        uses.writers = u32::from(!awaited) << warp;
        Ok(())
    }
}
