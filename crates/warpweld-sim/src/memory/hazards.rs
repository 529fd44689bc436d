//! Finds two warps' accesses to the same word of shared memory that no block barrier orders.

use std::ops::Range;

const WORD_BYTES: usize = 4;

/// The warps that have read and written a word since block barrier number `barriers`, with a bit
/// for each warp.
#[derive(Clone, Copy, Default)]
struct WordUses {
    barriers: u32,
    readers: u32,
    writers: u32,
}

#[derive(Default)]
pub(crate) struct Hazards {
    barriers: u32,
    words: Vec<WordUses>,
}

fn words_of(bytes: &Range<usize>) -> Range<usize> {
    bytes.start / WORD_BYTES..bytes.end.div_ceil(WORD_BYTES)
}

impl Hazards {
    pub(crate) fn new(bytes: usize) -> Self {
        Self { barriers: 0, words: vec![WordUses::default(); bytes.div_ceil(WORD_BYTES)] }
    }

    pub(crate) fn pass_barrier(&mut self) {
        self.barriers += 1;
    }

    #[inline]
    pub(crate) fn read(&mut self, bytes: &Range<usize>, warp: usize) -> Result<(), &'static str> {
        for uses in &mut self.words[words_of(bytes)] {
            if uses.barriers != self.barriers {
                *uses = WordUses { barriers: self.barriers, ..WordUses::default() };
            }
            uses.readers |= 1 << warp;
            if uses.writers & !(1 << warp) != 0 {
                return Err("written by another warp, with no barrier since");
            }
        }
        Ok(())
    }

    /// Records a write. If it is `awaited`, an mbarrier orders it before later accesses, so those
    /// need no block barrier.
    #[inline]
    pub(crate) fn write(
        &mut self,
        bytes: &Range<usize>,
        warp: usize,
        awaited: bool,
    ) -> Result<(), &'static str> {
        self.read(bytes, warp)?;
        for uses in &mut self.words[words_of(bytes)] {
            if uses.readers != 1 << warp {
                return Err("read by another warp, with no barrier since");
            }
            uses.writers = u32::from(!awaited) << warp;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warps_may_share_a_line_but_not_a_word() {
        let mut hazards = Hazards::new(16);
        assert_eq!(hazards.write(&(0..4), 0, false), Ok(()));
        assert_eq!(hazards.write(&(4..8), 1, false), Ok(()));
        assert!(hazards.read(&(0..16), 0).is_err());
        hazards.pass_barrier();
        assert_eq!(hazards.read(&(0..16), 0), Ok(()));
        assert!(hazards.write(&(12..16), 1, false).is_err());
    }
}
