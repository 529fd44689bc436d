//! The ring of shared-memory stages through which a warp-specialized kernel streams its chunks.
//!
//! A producer loads a chunk into a stage. The intra-chunk consumer then does the work that needs no
//! state, and the state consumer follows one chunk behind. Last, the producer stores the stage's
//! outputs and loads the next chunk into it.

/// The depth of the ring, and what follows from that depth.
#[derive(Clone, Copy)]
pub struct Pipeline {
    /// The number of stages, from 1 to [`Self::MAX_STAGES`].
    pub stages: u32,
}

impl Pipeline {
    /// The deepest useful ring has a stage each for the output store, the state consumer and the
    /// intra-chunk consumer, and two for loads in flight.
    pub const MAX_STAGES: u32 = 5;

    /// Whether the state consumer runs at the same time as the other roles. With one stage they
    /// alternate.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn overlaps(&self) -> bool {
        self.stages > 1
    }

    /// How many chunks ahead of the intra-chunk consumer the loads start. Each consumer occupies
    /// one stage.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn prefetch_distance(&self) -> u32 {
        self.stages.saturating_sub(2)
    }

    /// The stage that follows `stage` in the ring.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn next_stage(&self, stage: u32) -> u32 {
        if stage + 1 == self.stages { 0 } else { stage + 1 }
    }
}
