//! Checks a flush of deferred states, and enqueues its kernel.

use crate::device::{Device, StreamRef, Uses};
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::delta::args::StateLayout;
use crate::ops::operands::Operands;
use crate::ops::recurrent::args::{SequenceArgs, SequenceBounds, StateArgs, StateScaleArgs};
use crate::ops::recurrent::ring::Flush;
use crate::ops::recurrent::tensors::{float_type, require_half};
use crate::ops::{delta, mamba2};
use crate::tensor::TensorMut;

/// A flush, which turns deferred states into plain ones. This is the untyped form of
/// [`FlushStates`](crate::FlushStates).
#[derive(Debug)]
#[non_exhaustive]
pub struct FlushArgs<'a> {
    /// The slots to flush are those that these sequences start from. By default that is every slot.
    pub sequences: SequenceArgs<'a>,
    /// Whether to launch with programmatic dependent launch (PDL). The default is `true`.
    pub dependent_launch: bool,
    activations: DType,
    states: StateArgs<'a>,
    state_ring: TensorMut<'a>,
    groups: usize,
    /// The layout of the states, if they are the delta rule's.
    delta_layout: Option<StateLayout>,
}

impl<'a> FlushArgs<'a> {
    /// Describes the flush of a whole pool of Mamba-2's, `[slots, heads, P, N]`. The steps that filled `state_ring`
    /// had this type of `activations`, and this many `groups` of `B`.
    #[inline]
    pub fn new(
        activations: DType,
        state_pool: TensorMut<'a>,
        state_ring: TensorMut<'a>,
        groups: usize,
    ) -> Self {
        let slots = state_pool.shape().first().copied().unwrap_or(0);
        Self {
            sequences: SequenceArgs::new(SequenceBounds::Equal(slots)),
            dependent_launch: true,
            activations,
            states: StateArgs { state_pool: Some(state_pool), ..StateArgs::default() },
            state_ring,
            groups,
            delta_layout: None,
        }
    }

    /// Describes the flush of a whole pool of the delta rule's. The steps that filled `state_ring` had this
    /// type of `activations`, and this many `key_heads`.
    #[inline]
    pub fn delta_rule(
        activations: DType,
        (layout, state_pool): (StateLayout, TensorMut<'a>),
        state_ring: TensorMut<'a>,
        key_heads: usize,
    ) -> Self {
        Self {
            delta_layout: Some(layout),
            ..Self::new(activations, state_pool, state_ring, key_heads)
        }
    }

    /// Checks the call and enqueues one kernel, as [`FlushStates::launch`](crate::FlushStates::launch) does.
    pub fn launch<'s>(&mut self, device: &Device, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.check_and_launch(device, stream.into())
    }

    fn check_and_launch(&self, device: &Device, stream: StreamRef<'_>) -> Result<()> {
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        let pool = self.states.state_pool.as_ref().map(|it| it.0.layout("state_pool", it.dtype()));
        let [_, shape @ ..]: [usize; 4] = pool.transpose()?.map_or([0; 4], |it| it.shape);
        let operands = &Operands::new(uses, "state_pool", &shape)?;
        let scales = &StateScaleArgs::default();
        let flush = &Flush {
            activations: float_type("activations", require_half("activations", self.activations)?)?,
            sequences: self.sequences.check(device, operands, 0)?,
            states: self.states.check_dense(operands, &self.sequences, scales, shape, false)?,
            ring: &self.state_ring,
            tensors: &self.states,
            groups: self.groups,
            dependent: self.dependent_launch,
            operands,
            shape,
        };
        match self.delta_layout {
            None => mamba2::decode::flush::plan_flush(flush)?.enqueue(device, stream),
            Some(layout) => delta::ring::plan_flush(flush, layout)?.enqueue(device, stream),
        }
    }
}
