//! Which steps of the epilogue a call uses, and which a kernel is compiled for.

use bytemuck::{Pod, Zeroable};

/// A set of the epilogue's steps.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Steps(u32);

impl Steps {
    /// No step.
    pub const NONE: Self = Self(0);
    /// A residual is added.
    pub const RESIDUAL: Self = Self(1);
    /// `z` is stored.
    pub const STORE_Z: Self = Self(1 << 1);
    /// `z` is normalised, by RMSNorm unless a kind such as [`Self::LAYER_NORM`] is there too.
    pub const NORM: Self = Self(1 << 2);
    /// A bias is added after the norm.
    pub const BETA: Self = Self(1 << 3);
    /// A number is added to the weights of both norms.
    pub const WEIGHT_BIAS: Self = Self(1 << 4);
    /// A bias is added to the sum.
    pub const BIAS: Self = Self(1 << 5);
    /// The sum is normalised before the residual is added.
    pub const SANDWICH: Self = Self(1 << 6);
    /// A second branch is added, with a factor for each.
    pub const BRANCH: Self = Self(1 << 7);
    /// The sum is scaled.
    pub const SCALE: Self = Self(1 << 8);
    /// Some weights or biases are `f32`, beside 16-bit activations.
    pub const F32_WEIGHTS: Self = Self(1 << 9);
    /// `z` is `f32`, beside 16-bit activations.
    pub const F32_Z: Self = Self(1 << 10);
    /// Every step.
    pub const ALL: Self = Self(u32::MAX);

    /// The step that stands for kind number `index` of norm.
    pub(super) const fn norm_kind(index: u32) -> Self {
        Self(1 << (16 + index))
    }

    /// The steps of either set.
    #[inline(always)]
    pub const fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The steps that `other` lacks.
    #[inline(always)]
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// These steps if `condition` holds, and otherwise none.
    #[inline(always)]
    pub const fn only_if(self, condition: bool) -> Self {
        if condition { self } else { Self::NONE }
    }

    /// Whether this set has every step of `other`.
    #[inline(always)]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(super) const fn bits(self) -> u32 {
        self.0
    }
}

/// The steps that a kernel is compiled for. It has no code for the others, so the host must ask
/// [`Self::serves`] before it chooses the kernel.
pub trait StepSet {
    /// The steps that the kernel has.
    const POSSIBLE: Steps;
    /// The steps that it runs without a test.
    const CERTAIN: Steps = Steps::NONE;
    /// The steps whose vectors are loaded ahead of their use, out of `BIAS`, `SANDWICH`, `NORM` and `BETA`.
    /// Each hides a trip to the cache, and holds registers meanwhile.
    const EARLY: Steps = Steps::NORM;
    /// Whether the residual, the branch and the bias are loaded only once the transport has delivered. That
    /// costs a trip to the cache, and leaves their registers to the transport's polls.
    const LATE_INPUTS: bool = false;
    /// Whether the residual is added without widening. The bits are the same and the instructions fewer, but
    /// it costs most kernels with the basic steps registers.
    const ADDS_NARROW: bool = !Basic::POSSIBLE.contains(Self::POSSIBLE);

    /// Whether the kernel computes a call that uses these steps.
    #[inline(always)]
    fn serves(steps: Steps) -> bool {
        Self::POSSIBLE.contains(steps) && steps.contains(Self::CERTAIN)
    }
}

/// The residual and RMSNorm, with operands of the activations' type.
pub struct Basic;

impl StepSet for Basic {
    const POSSIBLE: Steps =
        Steps::RESIDUAL.with(Steps::STORE_Z).with(Steps::NORM).with(Steps::BETA);
}

/// The residual and RMSNorm with no bias, in the fewest instructions.
pub struct Brief;

impl StepSet for Brief {
    const POSSIBLE: Steps = Basic::POSSIBLE.without(Steps::BETA);
    const ADDS_NARROW: bool = true;
}

/// Every step, in the fewest registers.
pub struct All;

impl StepSet for All {
    const POSSIBLE: Steps = Steps::ALL;
    const EARLY: Steps = Steps::NONE;
}

/// Gemma's steps after a sum: both RMSNorms with a weight bias, and the residual between them.
pub struct Gemma;

impl StepSet for Gemma {
    const POSSIBLE: Steps = Self::CERTAIN.with(Steps::STORE_Z);
    const CERTAIN: Steps =
        Steps::SANDWICH.with(Steps::RESIDUAL).with(Steps::NORM).with(Steps::WEIGHT_BIAS);
}

/// The residual and RMSNorm, with any of the steps that need neither a further sum nor an `f32` operand.
pub struct Pointwise;

impl StepSet for Pointwise {
    const POSSIBLE: Steps = Brief::POSSIBLE
        .with(Steps::BIAS)
        .with(Steps::BRANCH)
        .with(Steps::SCALE)
        .with(Steps::WEIGHT_BIAS);
    const CERTAIN: Steps = Steps::RESIDUAL.with(Steps::NORM);
}

/// RMSNorm with a residual that is kept in `f32`.
pub struct WideResidual;

impl StepSet for WideResidual {
    const POSSIBLE: Steps = Brief::POSSIBLE.with(Self::CERTAIN);
    const CERTAIN: Steps = Steps::NORM.with(Steps::F32_Z);
}

/// LayerNorm, with or without the residual and the biases before and after.
pub struct BiasedLayer;

impl StepSet for BiasedLayer {
    const POSSIBLE: Steps = Basic::POSSIBLE.with(Steps::LAYER_NORM).with(Steps::BIAS);
    const CERTAIN: Steps = Steps::NORM.with(Steps::LAYER_NORM);
}

/// The steps of `E`, with the least latency: every vector is loaded early.
pub struct Early<E>(E);

impl<E: StepSet> StepSet for Early<E> {
    const POSSIBLE: Steps = E::POSSIBLE;
    const CERTAIN: Steps = E::CERTAIN;
    const EARLY: Steps = Steps::ALL;
    const LATE_INPUTS: bool = E::LATE_INPUTS;
}

/// The steps of `E`, in a kernel whose producer or transport leaves no registers for the epilogue's inputs.
pub struct LateInputs<E>(E);

impl<E: StepSet> StepSet for LateInputs<E> {
    const POSSIBLE: Steps = E::POSSIBLE;
    const CERTAIN: Steps = E::CERTAIN;
    const EARLY: Steps = E::EARLY;
    const LATE_INPUTS: bool = true;
}
