//! Checks a call of the delta rule, and enqueues its kernels.

use warpweld_kernels::batch::Divisor;
use warpweld_kernels::delta::layer::Layer;
use warpweld_kernels::recurrent::states::States;

use super::args::{DeltaRuleArgs, StateLayout};
use super::ring::check_rings;
use super::sizes::Sizes;
use super::step::Step;
use crate::device::{Device, StreamRef, Uses};
use crate::error::{Error, Result};
use crate::ops::operands::Operands;
use crate::ops::recurrent::args::ScanMode;
use crate::ops::recurrent::tensors::{
    float_type, float_vector, head_input, head_output, head_scalars,
};

impl DeltaRuleArgs<'_> {
    /// Checks the call and enqueues it, as [`DeltaRule::launch`](crate::DeltaRule::launch) does.
    pub fn launch<'s>(&mut self, device: &Device, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.check_and_launch(device, stream.into())
    }

    fn check_and_launch(&self, device: &Device, stream: StreamRef<'_>) -> Result<()> {
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        let sizes = Sizes::of(&self.k, &self.v)?;
        let operands = &Operands::new(uses, "v", self.v.shape())?;
        let layer = self.check_layer(device, operands, &sizes)?;
        let check_ring = |ring| check_rings(operands, (ring, &self.states), &sizes, &layer);
        let (rings, dependent) =
            (self.state_ring.as_ref().map(check_ring).transpose()?, self.dependent_launch);
        if let (Some(rings), ScanMode::Decode) = (rings, self.mode) {
            self.sequences.check_drafts(&layer.sequences)?;
            return Step::deferred(device, &layer, rings, dependent)?.enqueue(device, stream);
        }
        // Everything is planned before the flush, so that a refused call has touched nothing.
        let flush = rings.map(|rings| Step::flush(&layer, rings, dependent)).transpose()?;
        let flush = || flush.as_ref().map_or(Ok(()), |flush| flush.enqueue(device, stream));
        if let Some(prefill) = self.plan_prefill(device, operands, sizes, &layer)? {
            return flush().and_then(|()| prefill.enqueue(device, stream));
        }
        let step = Step::plain(device, &layer, self.mode, dependent)?;
        flush().and_then(|()| step.enqueue(device, stream))
    }

    /// Checks the operands that both modes share.
    fn check_layer(
        &self,
        device: &Device,
        operands: &Operands<'_>,
        sizes: &Sizes,
    ) -> Result<Layer> {
        let (of_keys, of_values @ [tokens, heads, _]) = (sizes.of_keys(), sizes.of_values());
        let dtype = self.v.dtype();
        if self.dt_bias.is_some() && self.a_log.is_none() {
            let problem =
                "needs `a_log`; leave it out if `g` is the logarithm of the decay already";
            return Err(Error::argument("dt_bias", problem));
        }
        self.sequences.check_mode(self.mode, "delta_rule_step")?;
        let scale = self.scale.unwrap_or_else(|| f64::from(sizes.key_size).sqrt().recip() as f32);
        let mut layer = Layer {
            activations: float_type("v", dtype)?,
            g_type: float_type("g", self.g.dtype())?,
            beta_type: float_type("beta", self.beta.dtype())?,
            q: head_input(operands, "q", Some(&self.q), dtype, of_keys)?,
            k: head_input(operands, "k", Some(&self.k), dtype, of_keys)?,
            v: head_input(operands, "v", Some(&self.v), dtype, of_values)?,
            g: head_scalars(operands, "g", &self.g, self.g.dtype(), [tokens, heads])?,
            beta: head_scalars(operands, "beta", &self.beta, self.beta.dtype(), [tokens, heads])?,
            o: head_output(operands, "o", &self.o, dtype, of_values)?,
            a_log: float_vector(operands, "a_log", self.a_log.as_ref(), [heads])?,
            dt_bias: float_vector(operands, "dt_bias", self.dt_bias.as_ref(), [heads])?,
            sequences: self.sequences.check(device, operands, sizes.tokens)?,
            states: self.check_states(operands, sizes)?,
            heads: sizes.heads,
            key_size: sizes.key_size,
            value_size: sizes.value_size,
            heads_per_key: Divisor::new(sizes.heads / sizes.key_heads),
            k_by_v: (self.layout == Some(StateLayout::KByV)).into(),
            l2_norm: self.l2_norm.into(),
            beta_sigmoid: self.beta_sigmoid.into(),
            beta_scale: finite("beta_scale", self.beta_scale)?,
            scale: finite("scale", scale)?,
        };
        if self.sequences.num_accepted_tokens.is_some() && self.state_ring.is_none() {
            self.sequences.speculate(&layer.sequences, &mut layer.states)?;
        }
        Ok(layer)
    }

    fn check_states(&self, operands: &Operands<'_>, sizes: &Sizes) -> Result<States> {
        let ([_, _, keys], [_, heads, values]) = (sizes.of_keys(), sizes.of_values());
        let is_k_by_v = self.layout == Some(StateLayout::KByV);
        if let Some((name, _)) = self.states.roles().into_iter().flatten().next() {
            if self.layout.is_none() {
                let problem = "needs a `layout`: `KByV` as FLA and transformers keep states, or `VByK` as vLLM does";
                return Err(Error::argument(name, problem));
            } else if self.mixes_layouts {
                let problem = "is `KByV` for some states and `VByK` for others; give all of them in one layout";
                return Err(Error::argument("layout", problem));
            }
        }
        let shape = [heads, values, keys];
        self.states.check_dense(operands, &self.sequences, &self.scales, shape, is_k_by_v)
    }
}

fn finite(argument: &'static str, value: f32) -> Result<f32> {
    if !value.is_finite() {
        return Err(Error::argument(
            argument,
            format!("is {value}, but a finite number is needed"),
        ));
    }
    Ok(value)
}
