//! The operators `mamba2_mixer` and `mamba2_mixer_step`.

use pyo3::prelude::*;
use warpweld::untyped::Mamba2MixerArgs;

use super::quantizer::Quantizer;
use super::recurrent::launch_recurrence;
use super::sequences::{SCALES, STATES, Sequences, StateScales};
use crate::operator::{self, Call, arguments, together};
use crate::tensor::overlap::InPlace;
use crate::tensor::{Input, Operand, Output};

const CONV_STATES: &[&str] =
    &["conv_state_pool", "conv_initial_states", "conv_last_states", "conv_checkpoint_states"];
const IN_PLACE: InPlace = &[(CONV_STATES, CONV_STATES), (STATES, STATES), (SCALES, SCALES)];

arguments! {
    struct Mixer<'a> {
        xbc: Input<'a>,
        dt: Input<'a>,
        conv_weight: Input<'a>,
        a: Input<'a>,
        out: Option<Output<'a>>,
        groups: Option<usize>,
        conv_bias: Option<Input<'a>>,
        dt_bias: Option<Input<'a>>,
        dt_limits: Option<[f32; 2]>,
        d: Option<Input<'a>>,
        z: Option<Input<'a>>,
        gamma: Option<Input<'a>>,
        eps: Option<f32>,
        norm_groups: Option<usize>,
        gate_last: Option<bool>,
        quantizer: Quantizer<'a>,
        sequences: Sequences<'a>,
        state_scales: StateScales<'a>,
        state_ring: Option<Output<'a>>,
        conv_state_pool: Option<Output<'a>>,
        conv_initial_states: Option<Input<'a>>,
        conv_last_states: Option<Output<'a>>,
        conv_checkpoint_states: Option<Output<'a>>,
        split: Option<bool>,
        dependent_launch: Option<bool>,
    }
}

fn mixer<'a, const DECODES: bool>(call: &mut Call<'_>, given: Mixer<'a>) -> PyResult<()> {
    let tokens = given.xbc.0.token_axes(&["channels"])?;
    let by_token = |tensor: Input<'a>| tensor.0.joined(tokens).map(Operand::get);
    let new = if DECODES { Mamba2MixerArgs::decode_step } else { Mamba2MixerArgs::new };
    let mut args =
        new(by_token(given.xbc)?, by_token(given.dt)?, given.conv_weight.get(), given.a.get());
    args.groups = given.groups.unwrap_or(args.groups);
    [args.conv_bias, args.dt_bias, args.d] =
        [given.conv_bias, given.dt_bias, given.d].map(|vector| vector.map(Input::get));
    args.dt_limits = given.dt_limits.unwrap_or(args.dt_limits);
    args.z = given.z.map(by_token).transpose()?;
    if let Some((gamma, eps)) = together(("gamma", given.gamma), ("eps", given.eps))? {
        (args.gamma, args.eps) = (Some(gamma.get()), eps);
    }
    (args.norm_groups, args.gate_last) = (given.norm_groups, given.gate_last == Some(true));
    args.output = given.out.map(|out| out.0.joined(tokens).map(Operand::get_mut)).transpose()?;
    given.quantizer.fill(&mut args.to)?;

    args.conv_states.state_pool = given.conv_state_pool.map(Output::get);
    args.conv_states.initial_states = given.conv_initial_states.map(Input::get);
    args.conv_states.last_states = given.conv_last_states.map(Output::get);
    args.conv_states.checkpoint_states = given.conv_checkpoint_states.map(Output::get);
    launch_recurrence!(call, args, given.state_scales, tokens, takes_scratch: true)
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    operator::register!(module, "mamba2_mixer", Mixer, mixer::<false>, IN_PLACE)?;
    operator::register!(module, "mamba2_mixer_step", Mixer, mixer::<true>, IN_PLACE)
}
