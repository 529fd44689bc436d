//! Checks a scan or a decode step, and enqueues its kernels.

use warpweld_kernels::batch::Divisor;
use warpweld_kernels::mamba2::layer::Layer;

use super::args::{ScanArgs, ScanMode};
use super::decode::step::Step;
use super::heuristics;
use super::prefill::Prefill;
use super::sizes::Sizes;
use crate::device::{Device, StreamRef, Submission, Uses};
use crate::error::{Error, Result};
use crate::ops::operands::Operands;
use crate::ops::recurrent::tensors::{
    float_type, float_vector, head_input, head_output, head_scalars,
};

/// A scan or a decode step that has passed every check.
pub(crate) struct CheckedScan {
    flush: Option<Step>,
    passes: Passes,
}

#[expect(clippy::large_enum_variant, reason = "a launch allocates nothing")]
enum Passes {
    Empty,
    Prefill(Prefill),
    ByToken(Step),
}

impl CheckedScan {
    /// `stream` has the buffers that the check collected.
    pub fn enqueue(&self, device: &Device, stream: Submission<'_>) -> Result<()> {
        self.flush.iter().try_for_each(|flush| flush.enqueue(device, stream))?;
        match &self.passes {
            Passes::Empty => Ok(()),
            Passes::Prefill(prefill) => prefill.enqueue(device, stream),
            Passes::ByToken(step) => step.enqueue(device, stream),
        }
    }
}

impl ScanArgs<'_> {
    /// The size of the [`scratch`](Self::scratch) that this call needs, which is 0 if it splits nothing.
    /// [`Device::scan_scratch_bytes`] gives a bound for many calls.
    pub fn scratch_bytes(&self) -> Result<usize> {
        Ok(self.segments(&Sizes::of(&self.x, &self.c)?).scratch_bytes() as usize)
    }

    /// Checks the call and enqueues it, as [`Scan::launch`](crate::Scan::launch) does.
    pub fn launch<'s>(&mut self, device: &Device, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.check_and_launch(device, stream.into())
    }

    fn check_and_launch(&self, device: &Device, stream: StreamRef<'_>) -> Result<()> {
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        self.check(device, uses)?.enqueue(device, stream)
    }

    /// Checks every argument, and chooses the kernels and their grids.
    pub(crate) fn check(&self, device: &Device, uses: &Uses) -> Result<CheckedScan> {
        let sizes = Sizes::of(&self.x, &self.c)?;
        let n_tiles = heuristics::n_tiles(sizes.state_size as usize)?;
        let operands = &Operands::new(uses, "x", self.x.shape())?;
        let layer = self.check_layer(device, operands, &sizes)?;
        self.sequences.check_mode(self.mode, "decode_step")?;
        let flush = self.plan_flush(operands, &layer)?;
        let passes = if !self.uses_tensor_cores() {
            Passes::ByToken(self.plan_step(device, operands, layer)?)
        } else if layer.sequences.count == 0 {
            Passes::Empty
        } else {
            Passes::Prefill(self.plan_prefill(device, operands, &sizes, &layer, n_tiles)?)
        };
        Ok(CheckedScan { flush, passes })
    }

    /// Checks the operands that both modes share.
    fn check_layer(
        &self,
        device: &Device,
        operands: &Operands<'_>,
        sizes: &Sizes,
    ) -> Result<Layer> {
        let (by_head @ [tokens, heads, channels], by_group) = (sizes.by_head(), sizes.by_group());
        let (dtype, [dt_min, dt_max]) = (self.x.dtype(), self.dt_limits);
        let lowest = if self.mode == ScanMode::Decode { f32::NEG_INFINITY } else { 0.0 };
        if !((lowest..f32::INFINITY).contains(&dt_min) && dt_min <= dt_max) {
            let problem = format!(
                "are {dt_min} and {dt_max}, but {lowest} <= min <= max is needed, with min below inf"
            );
            return Err(Error::argument("dt_limits", problem));
        }
        let d = self.d.as_ref();
        let d_per_channel = d.is_some_and(|d| d.shape().len() > 1);
        Ok(Layer {
            activations: float_type("x", dtype)?,
            dt_type: float_type("dt", self.dt.dtype())?,
            x: head_input(operands, "x", Some(&self.x), dtype, by_head)?,
            dt: head_scalars(operands, "dt", &self.dt, self.dt.dtype(), [tokens, heads])?,
            b: head_input(operands, "b", Some(&self.b), dtype, by_group)?,
            c: head_input(operands, "c", Some(&self.c), dtype, by_group)?,
            z: head_input(operands, "z", self.z.as_ref(), dtype, by_head)?,
            y: head_output(operands, "y", &self.y, dtype, by_head)?,
            a: float_vector(operands, "a", Some(&self.a), [heads])?,
            dt_bias: float_vector(operands, "dt_bias", self.dt_bias.as_ref(), [heads])?,
            d: match d_per_channel {
                true => float_vector(operands, "d", d, [heads, channels])?,
                false => float_vector(operands, "d", d, [heads])?,
            },
            sequences: self.sequences.check(device, operands, sizes.tokens)?,
            states: self.states.check_dense(
                operands,
                &self.sequences,
                &self.scales,
                [heads, channels, by_group[2]],
                false,
            )?,
            heads: sizes.heads,
            channels: sizes.channels,
            state_size: sizes.state_size,
            heads_per_group: Divisor::new(sizes.heads / sizes.groups),
            d_per_channel: d_per_channel.into(),
            softplus: self.dt_softplus.into(),
            dt_min,
            dt_max,
        })
    }
}
