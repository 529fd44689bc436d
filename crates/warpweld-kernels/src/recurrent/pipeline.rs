//! The ring of shared-memory stages that a chunked, warp-specialized kernel streams its chunks through.

/// The ring.
#[derive(Clone, Copy)]
pub struct Pipeline {
    /// From 1 to [`Self::MAX_STAGES`].
    pub stages: u32,
}

impl Pipeline {
    /// One each to drain, to carry and to mix, and two on their way.
    pub const MAX_STAGES: u32 = 5;

    /// Whether the carrier works at the same time as the others. With one stage they take turns.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn overlaps(&self) -> bool {
        self.stages > 1
    }

    /// How many chunks the copies start ahead of the mixer. It has one stage, and the carrier another.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn prefetch_distance(&self) -> u32 {
        self.stages.saturating_sub(2)
    }

    /// The stage after this one.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn next_stage(&self, stage: u32) -> u32 {
        if stage + 1 == self.stages { 0 } else { stage + 1 }
    }
}
