//! The sets of the epilogue's steps that have kernels of their own.

use crate::fused::steps::{StepSet, Steps};

const RESIDUAL: Steps = Steps::RESIDUAL.with(Steps::STORE_Z);

/// No step at all.
pub struct NoSteps;

impl StepSet for NoSteps {
    const POSSIBLE: Steps = Steps::NONE;
}

/// RMSNorm, with or without a residual and a weight bias.
pub struct Rms;

impl StepSet for Rms {
    const POSSIBLE: Steps = Steps::NORM.with(Steps::WEIGHT_BIAS).with(RESIDUAL);
    const CERTAIN: Steps = Steps::NORM;
}

/// RMSNorm with no residual, and with a weight bias if `BIASED`. It is for kernels that run out of
/// instructions before they run out of bandwidth.
pub struct BareRms<const BIASED: bool>;

impl<const BIASED: bool> StepSet for BareRms<BIASED> {
    const POSSIBLE: Steps = Steps::NORM.with(Steps::WEIGHT_BIAS.only_if(BIASED));
    const CERTAIN: Steps = Self::POSSIBLE;
    const EARLY: Steps = Steps::NONE;
}

/// RMSNorm with no residual, and with or without a weight bias.
pub struct PlainRms;

impl StepSet for PlainRms {
    const POSSIBLE: Steps = BareRms::<true>::POSSIBLE;
    const CERTAIN: Steps = Steps::NORM;
    const EARLY: Steps = Steps::NONE;
}

/// The sandwich norm, a residual and RMSNorm, with or without a weight bias.
pub struct Sandwich;

impl StepSet for Sandwich {
    const POSSIBLE: Steps = Rms::POSSIBLE.with(Steps::SANDWICH);
    const CERTAIN: Steps = Steps::SANDWICH.with(Steps::RESIDUAL).with(Steps::NORM);
    const EARLY: Steps = Steps::SANDWICH.with(Steps::NORM);
}

/// LayerNorm, with or without a residual and a bias after the norm.
pub struct Layer;

impl StepSet for Layer {
    const POSSIBLE: Steps = Self::CERTAIN.with(Steps::BETA).with(RESIDUAL);
    const CERTAIN: Steps = Steps::NORM.with(Steps::LAYER_NORM);
    const EARLY: Steps = Steps::NONE;
}

/// LayerNorm with no residual, and with or without a bias after the norm.
pub struct PlainLayer;

impl StepSet for PlainLayer {
    const POSSIBLE: Steps = Self::CERTAIN.with(Steps::BETA);
    const CERTAIN: Steps = Layer::CERTAIN;
    const EARLY: Steps = Steps::NONE;
}
