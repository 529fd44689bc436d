//! Finds two warps' accesses to the same 16 bytes of shared memory that no block barrier orders.

/// The warps that have read and written a line since block barrier number `barriers`, with a bit
/// for each warp.
#[derive(Clone, Copy, Default)]
struct LineUses {
    barriers: u32,
    readers: u32,
    writers: u32,
}

#[derive(Default)]
pub(crate) struct Hazards {
    barriers: u32,
    lines: Vec<LineUses>,
}

impl Hazards {
    pub(crate) fn new(lines: usize) -> Self {
        Self { barriers: 0, lines: vec![LineUses::default(); lines] }
    }

    pub(crate) fn pass_barrier(&mut self) {
        self.barriers += 1;
    }

    #[inline]
    pub(crate) fn read(&mut self, line: usize, warp: usize) -> Result<(), &'static str> {
        let line_uses = &mut self.lines[line];
        if line_uses.barriers != self.barriers {
            *line_uses = LineUses { barriers: self.barriers, ..LineUses::default() };
        }
        line_uses.readers |= 1 << warp;
        if line_uses.writers & !(1 << warp) != 0 {
            return Err("written by another warp, with no barrier since");
        }
        Ok(())
    }

    /// Records a write. If it is `awaited`, an mbarrier orders it before later accesses, so those
    /// need no block barrier.
    #[inline]
    pub(crate) fn write(
        &mut self,
        line: usize,
        warp: usize,
        awaited: bool,
    ) -> Result<(), &'static str> {
        self.read(line, warp)?;
        let line_uses = &mut self.lines[line];
        if line_uses.readers != 1 << warp {
            return Err("read by another warp, with no barrier since");
        }
        line_uses.writers = u32::from(!awaited) << warp;
        Ok(())
    }
}
